"""The tests of procedures whose queries differ on PostgreSQL."""

from callboard.sop.stats import stats_of
from tests.helpers import stored
from tests.sop.test_failed_cases import claim, paid, test_nobody_is_asked_to_approve_what_has_been_paid  # noqa: F401
from tests.sop.test_office import (  # noqa: F401
    CLAIM,
    clock,
    done,
    expense,
    reserve,
    test_a_clock_that_was_ahead_stalls_no_timer,
    test_stats_say_where_open_cases_stick,
    test_two_of_three_approve_and_it_is_paid_at_midnight,
)


async def test_stats_read_a_case_that_holds_a_nul(runner_for, expense):  # noqa: F811
    runner = runner_for(expense(("amount: float", "amount: any")))
    await runner.run(CLAIM | {"amount": "\0 \\u0000"})
    assert len((await stats_of(stored(runner), "expense", 0))["assignees"]) == 3
