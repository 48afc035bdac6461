import pytest

from callboard import Blocked, CallboardError, Workflow
from callboard.guardrails import Block
from callboard.people import Assign
from callboard.testing import FakeClock
from tests.effects.common import LARGE, PAY, desk, lose_the_reply, statuses
from tests.helpers import stored


def paying(pay):
    return Workflow("w", [("START", pay)])


async def test_a_key_holds_across_sessions_and_users_and_tells_nothing(runner_for, bank):
    runner = runner_for(desk([bank.guarded(once="order")], PAY, "Paid.", LARGE))
    await runner.run("Refund", user="ann")
    other = await runner.run("Refund", user="bob")
    assert (other.status, statuses(other), bank.paid) == ("done", ["declined"], ["A1"])
    assert "not made" in other.output and "receipt" not in other.output


async def test_nobody_can_approve_a_repeat_past_it(runner_for, bank):
    result = await runner_for(desk([bank.tool(once=True)], PAY, PAY, PAY)).run("Refund")
    assert (result.requests, bank.paid) == ([], ["A1"])


async def test_it_holds_against_code_and_forks_and_outlasts_deletion(runner_for, bank):
    runner = runner_for(paying(bank.tool(once=("order", "amount"))))
    first = await runner.run("A1")
    assert "not made" in (await runner.fork(first.run_id, "w/pay")).reason
    await runner.delete_session(first.session)
    await stored(runner).prune(float("inf"))
    assert "not made" in (await runner.run("A1")).reason
    assert (await runner.run("B2")).status == "done" and bank.paid == ["A1", "B2"]


@pytest.mark.parametrize("ending", ["rejected", "cancelled", "expired", "deleted", "edited"])
async def test_it_is_held_while_a_call_waits_and_free_if_that_ends_unmade(runner_for, bank, ending):
    clock = FakeClock()
    runner = runner_for(bank.tool(once="order", approval=Assign(deadline="1h")), clock=clock)
    waiting = await runner.run("A1")
    assert (await runner.run("A1")).status == "failed"
    clock.advance(hours=2 * (ending == "expired"))
    await {
        "rejected": lambda: runner.answer(waiting.requests[0].id, False),
        "cancelled": lambda: runner.cancel(waiting.run_id),
        "expired": runner.run_due,
        "deleted": lambda: runner.delete_session(waiting.session),
        "edited": lambda: runner.answer(waiting.requests[0].id, {"edit": {"order": "B2"}}),
    }[ending]()
    await runner.answer((await runner.run("A1")).requests[0].id, True)
    assert bank.paid.count("A1") == 1


async def test_an_approver_cannot_edit_a_call_into_a_used_key(runner_for, bank):
    runner = runner_for(bank.tool(once="order", approval=True))
    await runner.answer((await runner.run("A1")).requests[0].id, True)
    result = await runner.answer((await runner.run("B2")).requests[0].id, {"edit": {"order": "A1"}})
    assert (result.status, bank.paid) == ("failed", ["A1"])


@pytest.mark.parametrize(("answer", "is_free"), [("fail", True), ({"result": "r"}, False), ("retry", False)])
async def test_a_call_that_raised_keeps_it_until_a_person_knows(runner_for, bank, answer, is_free):
    bank.fates = [lose_the_reply]
    runner = runner_for(paying(bank.tool(once="order")))
    failed = await runner.run("A1")
    assert "not made" in (await runner.run("A1")).reason
    await runner.answer((await runner.resume(failed.run_id)).requests[0].id, answer)
    assert ((await runner.run("A1")).status == "done") == is_free


async def test_code_can_word_the_refusal(runner_for, bank):
    runner = runner_for(desk([bank.tool(once="order", reply="Paid.", blocked="{order} 已退款。")], PAY, PAY))
    assert [(await runner.run("Refund")).output for _ in range(2)] == ["Paid.", "A1 已退款。"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"once": "order"}, "It has already been requested."),
        ({"approval": True}, "It has already been requested."),
        ({"approval": lambda: Block("We are closed.")}, "We are closed."),
        ({"allow": lambda: {}["secret"]}, "It could not be checked."),
    ],
)
async def test_a_worded_refusal_has_nothing_that_was_meant_for_the_model(runner_for, bank, options, reason):
    again = LARGE if "once" in options else PAY  # an equal call would get the first one's result
    runner = runner_for(desk([bank.tool(reply="Paid.", blocked="No. {result}", **options)], PAY, again))
    await runner.run("Refund", session="s")
    assert (await runner.run("Refund", session="s")).output == f"No. {reason}"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"once": "id"}, r"order, amount"),
        ({"once": ()}, "one or more"),
        ({"undo": "take_back"}, "takes a function"),
        ({"undo": lambda receipt: None}, "can only take order, amount, result, ctx"),
    ],
)
def test_a_wrong_option_is_refused_at_once(bank, options, words):
    with pytest.raises(CallboardError, match=words):
        bank.tool(**options)


async def test_a_retry_that_is_refused_does_not_free_the_key_of_a_try_that_may_have_paid(runner_for, bank):
    def refuse():
        raise Blocked("The bank has this one already.")

    bank.fates = [lose_the_reply, refuse]
    runner = runner_for(paying(Workflow.step(bank.tool(once="order"), retries=1, backoff=0.001)))
    assert statuses(await runner.run("A1")) == ["failed"]
    assert "not made" in (await runner.run("A1")).reason


@pytest.mark.parametrize(("value", "status"), [("fail", "done"), ({"result": "found"}, "declined")])
async def test_a_person_can_settle_a_call_that_its_run_went_past(runner_for, bank, value, status):
    bank.fates = [lose_the_reply]
    runner = runner_for(desk([bank.tool(once="order")], PAY, "Sorry.", PAY))
    result = await runner.run("Refund")
    with pytest.raises(CallboardError, match="are at: desk/turn:1/pay"):
        await runner.settle(result.run_id, "desk/pay", value)
    settled = await runner.settle(result.run_id, result.effects[0].path, value)
    assert statuses(settled) == ["failed" if value == "fail" else "done"]
    assert statuses(await runner.run("Refund")) == [status]


async def test_of_two_that_retry_a_call_that_raised_only_one_may(runner_for, bank):
    bank.fates = [lose_the_reply]
    runner = runner_for(desk([bank.tool(once="order")], PAY, "Sorry.", PAY, PAY))
    first, again = [await runner.run("Refund", session="s") for _ in range(2)]
    assert "not made" in (await runner.fork(again.run_id, "desk")).output
    await runner.answer(again.requests[0].id, True)
    assert len(bank.paid) == 2 and statuses(await runner.get(first.run_id)) == ["failed"]
