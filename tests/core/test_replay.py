"""Orchestration is replayed; what it has finished is not."""

import asyncio
import dataclasses
import enum
import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, field_validator

from callboard import CallboardError, Context, Rejected, Runner, node, tool
from callboard.testing import FakeClock
from tests.helpers import eventually, stored


async def test_a_review_loop_repeats_no_finished_step(runner_for):
    drafts = []

    def write(round: int) -> None:  # None is a result like any other
        drafts.append(round)

    @node
    async def review(ctx: Context) -> int:
        for round in range(9):
            await ctx.call(write, round)
            if await ctx.ask("Good enough?", bool):
                return round

    result = await runner_for(review).run()
    for verdict in (False, False, True):
        assert result.status == "waiting"
        result = await runner_for(review).answer(result.requests[0].id, verdict)
    assert (result.status, result.output, drafts) == ("done", 2, [0, 1, 2])


class Tier(enum.Enum):
    GOLD = "金"


class Invoice(BaseModel):
    tier: Tier
    issued: datetime
    lines: dict[int, Decimal]


@dataclasses.dataclass
class Parcel:
    size: tuple[int, int]
    tags: set[str]


INVOICE = Invoice(tier=Tier.GOLD, issued=datetime(2030, 1, 2, tzinfo=UTC), lines={1: Decimal("0.10")})


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Invoice, INVOICE),
        (Parcel, Parcel((1, 2), {"易碎"})),
        (list[Tier], [Tier.GOLD]),
        (Decimal, Decimal("1.10")),
    ],
)
async def test_values_come_back_as_their_annotated_types(runner_for, annotation, value):
    def make() -> annotation:
        return value

    @node
    async def flow(ctx: Context) -> annotation:
        made = await ctx.call(make)
        await ctx.ask("Go on?", bool)
        assert type(made) is type(value) and made == value
        return made

    waiting = await runner_for(flow).run()
    assert (await runner_for(flow).answer(waiting.requests[0].id, True)).output == value


@pytest.mark.parametrize("value", [{1: "a"}, {"at": date(2030, 1, 1)}, {"mean": float("nan")}])
async def test_what_tables_give_comes_back_the_same_in_a_dict(runner_for, value):
    def make() -> dict:
        return value

    assert repr((await runner_for(make).run()).output) == repr(value)


@pytest.mark.parametrize(
    "value", [(1, 2), {1: "a"}, {"at": date(2030, 1, 1)}, INVOICE, float("nan"), object()]
)
async def test_a_value_that_would_come_back_changed_is_refused(runner_for, value):
    def make():
        return value

    result = await runner_for(make).run()
    assert result.status == "failed"
    assert "make ran, but its result cannot be stored" in result.reason


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(JSON)
def test_any_json_value_passes_through_unchanged(value):
    output = Runner(lambda given: given, store="memory").run_sync(value).output
    assert repr(output) == repr(value)


class OutOfStock(Exception):
    def __init__(self, product, count):
        super().__init__(f"only {count} of {product}")
        self.count = count


async def test_an_exception_is_caught_the_same_way_on_replay(runner_for):
    calls, caught = [], []

    def reserve():
        calls.append(1)
        raise OutOfStock("kettle", 3)

    @node
    async def flow(ctx):
        try:
            await ctx.call(reserve)
        except OutOfStock as error:
            caught.append((str(error), error.count))
        return await ctx.ask("Instead?")

    waiting = await runner_for(flow).run()
    assert (await runner_for(flow).answer(waiting.requests[0].id, "toaster")).output == "toaster"
    assert (calls, caught) == ([1], [("only 3 of kettle", 3)] * 2)


async def test_our_own_errors_are_still_caught_after_their_module_has_moved(runner_for, monkeypatch):
    @node
    async def flow(ctx):
        try:
            await ctx.call(tool(lambda: "paid", name="pay", approval=True))
        except Rejected:
            return await ctx.ask("Instead?")

    with monkeypatch.context() as older_release:
        older_release.setattr(Rejected, "__module__", "callboard.gone")
        waiting = await runner_for(flow).run()
        waiting = await runner_for(flow).answer(waiting.requests[0].id, False)
    assert (await runner_for(flow).answer(waiting.requests[0].id, "a voucher")).output == "a voucher"


async def test_changing_a_result_in_place_does_not_change_the_journal(runner_for):
    @node
    async def flow(ctx):
        items = await ctx.call(lambda: [1])
        items.append(2)
        await ctx.ask("Go on?", bool)
        return items

    waiting = await runner_for(flow).run()
    assert (await runner_for(flow).answer(waiting.requests[0].id, True)).output == [1, 2]


async def test_parallel_branches_get_their_own_results_on_replay(runner_for):
    ran = []

    async def work(label: str) -> str:
        await asyncio.sleep(random.random() / 50)
        ran.append(label)
        return label

    @node
    async def branch(ctx, number: int):
        first = await ctx.call(work, f"{number}a")
        second = await ctx.call(work, f"{number}b")
        return [first, second, await ctx.ask(f"Name {number}", payload=number)]

    @node
    async def flow(ctx):
        return await ctx.map(branch, range(10), concurrency=3)

    requests = (await runner_for(flow).run()).requests
    assert len(requests) == 10  # a waiting branch gives up its slot
    for request in random.Random(1).sample(requests, 10):
        result = await runner_for(flow).answer(request.id, f"n{request.payload}")
    assert result.output == [[f"{n}a", f"{n}b", f"n{n}"] for n in range(10)]
    assert len(ran) == 20


async def test_map_keeps_to_its_concurrency(runner_for):
    running, peak = set(), []

    async def work(item: int) -> int:
        running.add(item)
        peak.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(item)
        return item * 2

    @node
    async def flow(ctx) -> tuple[list[int], list[int]]:
        return await ctx.map(work, range(20), concurrency=4), await ctx.map(work, [])

    assert (await runner_for(flow).run()).output == (list(range(0, 40, 2)), [])
    assert max(peak) == 4


async def test_a_failing_branch_lets_its_siblings_finish_and_starts_no_more(runner_for):
    finished = []

    async def work(item: int):
        if item == 0:
            raise ValueError("bad item")
        await asyncio.sleep(0.1)
        finished.append(item)

    @node
    async def flow(ctx):
        await ctx.parallel(ctx.ask("Never mind"), ctx.map(work, range(9), concurrency=2))

    result = await runner_for(flow).run()
    assert (result.status, result.reason, finished) == ("failed", "ValueError: bad item", [1])
    assert await runner_for(flow).inbox() == []


@pytest.mark.parametrize("spawn", [asyncio.gather, asyncio.create_task, asyncio.ensure_future])
async def test_an_effect_from_a_foreign_task_is_refused(runner_for, spawn):
    paid = []

    @node
    async def flow(ctx):
        await spawn(ctx.call(paid.append, 1))

    result = await runner_for(flow).run()
    assert (result.status, paid) == ("failed", [])
    assert "Use ctx.parallel or ctx.map" in result.reason


async def test_a_call_that_is_never_awaited_fails_the_run(runner_for):
    def pay(): ...

    @node
    async def flow(ctx):
        ctx.call(pay)

    assert "pay was never awaited" in (await runner_for(flow).run()).reason


@pytest.mark.parametrize("use", [lambda c: c.ask("?"), lambda c: c.call(print), lambda c: c.sleep(1)])
async def test_a_plain_function_cannot_orchestrate(runner_for, use):
    async def plain(ctx: Context):
        await use(ctx)

    assert "Make it an async function marked @node" in (await runner_for(plain).run()).reason


async def test_cleanup_code_does_not_run_just_because_the_run_parks(runner_for):
    released = []

    @node
    async def flow(ctx):
        try:
            await ctx.ask("Ship it?", bool)
        finally:
            await ctx.call(released.append, "hold")

    waiting = await runner_for(flow).run()
    assert (waiting.status, released) == ("waiting", [])
    await runner_for(flow).answer(waiting.requests[0].id, True)
    assert released == ["hold"]


async def test_a_timer_waits_as_rows_and_catches_up_after_downtime(runner_for):
    clock = FakeClock()

    @node
    async def flow(ctx) -> float:
        began = ctx.now()
        await ctx.sleep(timedelta(days=3))
        return (ctx.now() - began) / timedelta(days=1)

    tasks = asyncio.all_tasks()
    assert (await runner_for(flow, clock=clock).run()).status == "waiting"
    assert {task for task in asyncio.all_tasks() if not task.cancelling()} == tasks
    clock.advance(days=2)
    assert await runner_for(flow, clock=clock).run_due() == []
    clock.advance(days=8)
    assert await runner_for(flow, clock=clock, app="another").run_due() == []
    assert [result.output for result in await runner_for(flow, clock=clock).run_due()] == [10]


@pytest.mark.parametrize(("duration", "early"), [("2h", "waiting"), (7200, "waiting"), (-5, "done")])
async def test_a_timer_takes_text_seconds_or_a_time_that_has_passed(runner_for, duration, early):
    clock = FakeClock()

    @node
    async def flow(ctx):
        await ctx.sleep(duration)

    runner = runner_for(flow, clock=clock)
    run_id = (await runner.run()).run_id
    for minutes, status in ((119, early), (1, "done")):
        clock.advance(minutes=minutes)
        await runner.run_due()
        assert (await runner.get(run_id)).status == status


async def test_answers_and_timers_reach_a_run_whose_siblings_are_still_working(runner_for):
    clock, woken = FakeClock(), []

    async def slow():
        while len(woken) < 2:
            await asyncio.sleep(0.01)

    @node
    async def waits(ctx, how: str):
        await (ctx.sleep(60) if how == "timer" else ctx.ask("Now?", bool))
        await ctx.call(woken.append, how)

    @node
    async def flow(ctx):
        await ctx.parallel(ctx.call(slow), ctx.map(waits, ["timer", "person"]))

    runner, elsewhere = runner_for(flow, clock=clock), runner_for(flow, clock=clock)
    await runner.start()
    requests = await eventually(elsewhere.inbox)
    clock.advance(60)
    assert (await elsewhere.answer(requests[0].id, True)).status == "done"
    assert sorted(woken) == ["person", "timer"]


async def test_a_wrong_answer_is_refused_and_a_good_one_still_works(runner_for):
    @node
    async def flow(ctx) -> date:
        return await ctx.ask("When?", date)

    runner = runner_for(flow)
    (request,) = (await runner.run()).requests
    for wrong in (5, "tomorrow"):
        with pytest.raises(CallboardError, match="still open"):
            await runner.answer(request.id, wrong)
    assert (await runner.answer(request.id, date(2030, 5, 1))).output == date(2030, 5, 1)


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def check(cls, value):
        assert value % 2 == 0, "must be even"
        return value


async def test_an_answer_that_only_a_validator_refuses_is_asked_for_again(runner_for):
    @node
    async def flow(ctx):
        return (await ctx.ask("Pick", Even)).number

    runner = runner_for(flow)
    again = await runner.answer((await runner.run()).requests[0].id, {"number": 3})
    assert "must be even" in again.requests[0].title
    assert (await runner.answer(again.requests[0].id, {"number": 4})).output == 4


async def test_a_repeated_answer_does_not_approve_the_next_question(runner_for):
    @node
    async def flow(ctx):
        return [await ctx.ask("Sure?", bool), await ctx.ask("Sure?", bool)]

    runner = runner_for(flow)
    (first,) = (await runner.run()).requests
    await runner.answer(first.id, True)
    with pytest.raises(CallboardError, match="already answered"):
        await runner.answer(first.id, True)
    assert [request.id != first.id for request in await runner.inbox()] == [True]


async def test_code_cannot_skip_a_tools_approval(runner_for):
    paid = []
    pay = tool(paid.append, name="pay", approval=True)

    @node
    async def flow(ctx):
        try:
            await ctx.call(pay, 5)
        except Rejected as rejection:
            return str(rejection)

    runner = runner_for(flow)
    result = await runner.answer((await runner.run()).requests[0].id, False, reason="too much")
    assert "too much" in result.output and paid == []


async def test_only_a_question_for_the_user_takes_their_next_message(runner_for):
    @node
    async def flow(ctx, text: str):
        return await ctx.ask("City?", for_user=text == "chat")

    runner = runner_for(flow)
    for_staff = await runner.run("staff", session="s")
    asked = await runner.run("chat", session="s")
    answered = await runner.run("杭州", session="s")
    assert (for_staff.output, asked.output) == (None, "City?")
    assert (answered.run_id, answered.output) == (asked.run_id, "杭州")
    assert (await runner.get(for_staff.run_id)).status == "waiting"


async def test_a_finished_scope_is_not_entered_or_read_again(runner_for):
    entered = []

    @node
    async def inner(ctx):
        entered.append(1)
        ctx.state["seen"] = ctx.state.get("seen", 0) + 1
        return sum(await ctx.map(lambda n: n, range(50)))

    @node
    async def flow(ctx):
        total = await ctx.call(inner)
        await ctx.ask("Go on?", bool)
        return [total, ctx.state["seen"]]

    waiting = await runner_for(flow).run()
    runner, read = runner_for(flow), []
    entries = stored(runner).entries

    async def counting(*arguments):
        read.extend(found := await entries(*arguments))
        return found

    stored(runner).entries = counting
    assert (await runner.answer(waiting.requests[0].id, True)).output == [1225, 1]
    assert entered == [1] and len(read) < 10


async def test_commits_are_shared_between_a_result_and_the_next_intent_and_among_branches(runner_for):
    async def step(n: int) -> int:
        return n

    @node
    async def flow(ctx, wide: bool):
        if wide:
            await ctx.map(step, range(2000))
        for n in range(0 if wide else 50):
            await ctx.call(step, n)

    for wide, most in ((False, 53), (True, 100)):
        runner, commits = runner_for(flow), []
        commit = stored(runner).commit
        stored(runner).commit = lambda *a, commit=commit, commits=commits: commits.append(1) or commit(*a)
        assert (await runner.run(wide)).status == "done"
        assert len(commits) <= most
