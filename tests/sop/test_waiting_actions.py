"""A state's events and timers while one of its actions waits for a person."""

import asyncio
import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import SOP, Agent, CallboardError, Context, Runner, node, tool
from callboard.base.errors import LeaseLost
from callboard.people import Assign
from callboard.runner import host_of
from callboard.stores import open_store
from callboard.testing import FakeClock, ScriptedModel, call

END = {"final": True}
CASE = {"order": "A1", "amount": 5000}


class Shop:
    def __init__(self):
        self.done = done = []

        @tool(approval=True, once="order")
        def pay(order: str, amount: int) -> None:
            done.append(("pay", amount))

        def reserve(order: str) -> None:
            done.append(("reserve", order))

        def plain(amount: int) -> None:
            done.append(("pay", amount))

        @node
        async def asks(ctx: Context, amount: int):
            if await ctx.approve("Pay?", amount):
                await ctx.call(plain, amount)

        @node
        async def both(ctx: Context, order: str, amount: int):
            await ctx.call(reserve, order)
            await ctx.call(pay, order, amount)

        choices = {"approve": {"do": plain, "to": "END"}, "reject": "END"}
        states = {"A": {"decide": {"title": "Pay?", "choices": choices}}, "END": END}
        self.actions = {
            "tool": pay,
            "node": asks,
            "both": both,
            "sop": SOP("sub", initial="A", states=states),
        }
        self.actions["agent"] = Agent("clerk", tools=[pay])
        self.model = ScriptedModel(self.reply)

    def reply(self, prompt):
        if prompt.messages[-1].role != "tool":
            return call("pay", **CASE)
        return {"choice": "pay", "reason": "Paid."} if prompt.output_schema else "Paid."

    def sop(self, trigger="event", action="tool", **more):
        way = {"do": self.actions[action], "to": "PAID"}
        events = {"withdraw": "GONE", "amend": {"fields": ["amount"]}, "comment": {}}
        state = {"events": events, "after": {"14d": "LAPSED"}, **more}
        if trigger == "event":
            events["claim"] = way | {"fields": ["amount"]}
        elif trigger == "timer":
            state["after"]["1d"] = way
        elif trigger == "next":
            state["next"] = [way]
        elif trigger == "choice":
            state["decide"] = {"title": "Go?", "assignee": "finance", "choices": {"go": way, "stop": "GONE"}}
        else:
            state["judge"] = {"tools": [self.actions[action]], "choices": {"pay": "PAID", "no": "GONE"}}
        states = {"OPEN": state, "PAID": END, "GONE": END, "LAPSED": END}
        return SOP("claim", initial="OPEN", case={"order": str, "amount": int}, states=states)


@pytest.fixture
def shop():
    return Shop()


async def until_it_waits(runner, clock, trigger="event"):
    result = await runner.run(CASE)
    if trigger == "event":
        result = await runner.send(result.run_id, "claim", {"amount": 5000}, by="ann")
    elif trigger == "timer":
        clock.advance(days=1)
        (result,) = await runner.run_due()
    elif trigger == "choice":
        result = await runner.answer(result.requests[0].id, "go", by="fay")
    (request,) = result.requests
    return result.run_id, request


KINDS = [
    *((trigger, "tool") for trigger in ("event", "timer", "next", "choice", "judge")),
    *(("event", action) for action in ("node", "agent", "sop")),
]


@pytest.mark.parametrize(("trigger", "action"), KINDS)
@pytest.mark.parametrize("ending", ["PAID", "GONE", "LAPSED"])
async def test_the_first_of_an_approval_an_event_and_a_timer_wins(
    shop, runner_for, clock, trigger, action, ending
):
    runner = runner_for(shop.sop(trigger, action), clock=clock, model=shop.model)
    case, request = await until_it_waits(runner, clock, trigger)
    assert (await runner.send(case, "comment")).requests == [request]
    if ending == "GONE":
        await runner.send(case, "withdraw", by="ann", reason="找到了")
    elif ending == "LAPSED":
        clock.advance(days=20)  # and no worker is up
    with contextlib.suppress(CallboardError):
        await runner.answer(request.id, True, by="cfo")
    result, trail = await runner.get(case), await runner.audit(case)
    assert (result.status, result.state, await runner.inbox()) == ("done", ending, [])
    assert shop.done == [("pay", 5000)] * (ending == "PAID")
    assert {effect.status for effect in result.effects} <= {"done" if ending == "PAID" else "declined"}
    withdrawn = [row.actor for row in trail if row.rule == "withdrawn"]
    assert withdrawn == {"PAID": [], "GONE": ["ann"], "LAPSED": ["timer"]}[ending]
    assert ("cfo" in [row.actor for row in trail]) == (ending == "PAID")


async def test_an_approval_that_was_stored_in_time_wins_though_nobody_acted_on_it(shop, runner_for, clock):
    runner = runner_for(shop.sop(), clock=clock)
    case, request = await until_it_waits(runner, clock)
    await host_of(runner).answer(request.id, True, "cfo", None)
    clock.advance(days=20)
    with pytest.raises(CallboardError, match="not legal in state PAID"):
        await runner.send(case, "withdraw")
    assert shop.done == [("pay", 5000)]


@pytest.mark.parametrize("trigger", ["event", "timer", "next", "choice"])
async def test_nobody_approves_the_case_as_it_was_and_nothing_is_done_twice(shop, runner_for, clock, trigger):
    runner = runner_for(shop.sop(trigger, "both"), clock=clock)
    case, request = await until_it_waits(runner, clock, trigger)
    for amount in (900, 1200):
        result = await runner.send(case, "amend", {"amount": amount})
        if trigger == "choice":
            result = await runner.answer(result.requests[0].id, "go")
    (again,) = result.requests
    assert again.payload["arguments"]["amount"] == 1200
    with pytest.raises(CallboardError, match="no longer open"):
        await runner.answer(request.id, True)
    result = await runner.answer(again.id, True)
    assert (result.state, result.output["amount"]) == ("PAID", 1200)
    assert shop.done == [("reserve", "A1"), ("pay", 1200)]
    assert [effect.status for effect in result.effects] == ["done", "declined", "declined", "done"]
    made = [row.values["made"] for row in await runner.audit(case) if row.rule == "withdrawn"]
    assert [[effect["tool"] for effect in each] for each in made] == [["reserve"]] * 2


async def test_an_event_sent_twice_counts_once(shop, runner_for, clock):
    runner = runner_for(shop.sop(action="both"), clock=clock)
    case, request = await until_it_waits(runner, clock)
    assert (await runner.send(case, "claim", {"amount": 5000})).requests == [request]
    (other,) = (await runner.send(case, "claim", {"amount": 70})).requests
    assert (await runner.answer(other.id, True)).state == "PAID"
    assert shop.done == [("reserve", "A1"), ("pay", 70)]


async def test_recurring_timers_go_on_beside_a_waiting_action_and_do_not_pile_up(shop, runner_for, clock):
    fee = tool(lambda order: shop.done.append("fee"), name="fee", approval=True)
    remind = tool(lambda case: {"reminded": case.get("reminded", 0) + 1}, name="remind")
    every = {"1d": {"do": remind}, "2d": {"do": fee}}
    runner = runner_for(shop.sop(every=every), clock=clock)
    _, request = await until_it_waits(runner, clock)
    for _ in range(7):
        clock.advance(days=1)
        (result,) = await runner.run_due()
    assert [r.payload["tool"] for r in result.requests] == ["pay", "fee"]
    assert (await runner.answer(result.requests[1].id, True)).requests == [request]
    clock.advance(days=2)
    await runner.run_due()
    result = await runner.answer(request.id, True)
    assert (result.state, result.output["reminded"], await runner.inbox()) == ("PAID", 8, [])
    assert shop.done == ["fee", ("pay", 5000)]


async def test_a_timer_that_was_overtaken_does_not_come_back(shop, runner_for, clock):
    after = {"1d": {"do": shop.actions["tool"], "to": "END"}, "2d": {"do": shop.actions["node"], "to": "END"}}
    runner = runner_for(SOP("s", initial="A", states={"A": {"after": after}, "END": END}), clock=clock)
    await runner.run(CASE)
    clock.advance(days=3)
    (result,) = await runner.run_due()
    assert [request.title for request in result.requests] == ["Pay?"]


async def test_a_withdrawn_call_frees_its_key_while_its_run_goes_on(shop, runner_for):
    events = {"claim": {"do": shop.actions["tool"], "to": "END"}, "withdraw": "B"}
    states = {"A": {"events": events}, "B": {"events": {"close": "END"}}, "END": END}
    runner = runner_for(SOP("s", initial="A", states=states))
    one, other = [(await runner.run(CASE)).run_id for _ in range(2)]
    await runner.send(one, "claim")
    result = await runner.send(one, "withdraw")
    assert (result.status, [effect.status for effect in result.effects]) == ("waiting", ["declined"])
    assert (await runner.answer((await runner.send(other, "claim")).requests[0].id, True)).state == "END"


async def test_nothing_goes_past_an_effect_in_doubt(shop, runner_for, clock):
    @tool(timeout=0.01)
    async def charge() -> None:
        await asyncio.sleep(5)

    @node
    async def careless(ctx: Context):
        with contextlib.suppress(TimeoutError):
            await ctx.call(charge)
        await ctx.approve("Go on?")

    shop.actions["careless"] = careless
    runner = runner_for(shop.sop(action="careless"), clock=clock)
    case, _ = await until_it_waits(runner, clock)
    result = await runner.send(case, "withdraw")
    assert (result.state, [request.kind for request in result.requests]) == ("OPEN", ["unknown_outcome"])
    with pytest.raises(CallboardError, match="waits for an answer"):
        await runner.send(case, "comment")
    result = await runner.answer(result.requests[0].id, {"result": None}, by="ops")
    assert (result.state, [effect.status for effect in result.effects]) == ("GONE", ["done"])
    settled, withdrawn, _ = (await runner.audit(case))[-3:]
    assert (settled.rule, settled.actor, withdrawn.values["made"][0]["tool"]) == ("settled", "ops", "charge")


async def test_a_case_whose_action_waits_does_not_migrate_but_can_be_forked(shop, runner_for, clock):
    runner = runner_for(shop.sop(action="node"), clock=clock)
    case, request = await until_it_waits(runner, clock)
    changed = runner_for(shop.sop(action="node", description="New"), clock=clock)
    changed_too = runner_for(shop.sop("timer", "node"), clock=clock)
    assert {one.outcome for r in (changed, changed_too) for one in await r.migrate()} == {"blocked"}
    (again,) = (await runner.send(case, "amend", {"amount": 7})).requests
    await runner.send(case, "comment")
    await runner.answer(again.id, False)
    for asked, amount in ((request, 5000), (again, 7)):
        fork = await runner.fork(case, asked.path, answer=True)
        assert (fork.state, shop.done.pop()) == ("PAID", ("pay", amount))


async def test_a_doubt_goes_to_whoever_had_the_decision(shop, runner_for, clock):
    shop.actions["broken"] = tool(lambda: 1 / 0, name="broken")
    runner = runner_for(shop.sop("choice", "broken"), clock=clock)
    result = await runner.run(CASE)
    assert (await runner.answer(result.requests[0].id, "go")).status == "failed"
    (request,) = (await runner.resume(result.run_id)).requests
    assert (request.kind, request.assignee) == ("unknown_outcome", "finance")


def test_events_beside_an_action_that_cannot_wait_are_a_fault(shop):
    shop.actions["plain"] = tool(lambda: None, name="plain")
    with pytest.raises(CallboardError, match="always left at once"):
        shop.sop("next", "plain")


async def test_an_event_from_a_stale_screen_is_refused(shop, runner_for, clock):
    runner = runner_for(shop.sop(every={"1d": {"do": tool(lambda: None, name="remind")}}), clock=clock)
    await runner.run(CASE)
    (seen,) = await runner.cases()
    clock.advance(days=1)
    for _ in range(2):
        await runner.send(seen.run_id, "amend", {"amount": 1}, id="once", move=seen.move)
    with pytest.raises(CallboardError, match=f"moved on since move {seen.move}"):
        await runner.send(seen.run_id, "withdraw", move=seen.move)
    (seen,) = await runner.cases()
    assert (await runner.send(seen.run_id, "withdraw", move=seen.move)).state == "GONE"


async def test_the_trail_tells_who_edited_what_and_who_had_it(shop, runner_for, clock):
    approval = Assign("lead", deadline="1d", then=Assign("cfo"))
    shop.actions["tool"] = tool(lambda amount: None, name="pay", approval=approval)
    runner = runner_for(shop.sop(), clock=clock)
    case, request = await until_it_waits(runner, clock)
    clock.advance(days=2)
    await runner.run_due()
    await runner.answer(request.id, {"edit": {"amount": 1200}}, by="wang", reason="超标")
    _, escalated, edited, move = await runner.audit(case)
    assert (escalated.rule, escalated.values["assignee"], escalated.is_move) == ("escalated", "cfo", False)
    assert (edited.rule, edited.actor, edited.reason, edited.action) == ("edited", "wang", "超标", "pay")
    assert edited.values == {"arguments": {"amount": 1200}, "before": {"amount": 5000}}
    assert move.values == {"edits": [{"by": "wang", "tool": "pay", "arguments": {"amount": 1200}}]}


async def test_the_trail_tells_of_a_cancellation_and_what_it_undid(shop, runner_for, clock):
    book = tool(lambda order: None, name="book", undo=lambda order: None)

    @node
    async def trip(ctx: Context, order: str):
        await ctx.call(book, order)
        await ctx.approve("Fly?")

    shop.actions["trip"] = trip
    runner = runner_for(shop.sop(action="trip"), clock=clock)
    case, _ = await until_it_waits(runner, clock)
    await runner.cancel(case, undo=True, by="ops", reason="重复")
    trail = (await runner.audit(case))[1:]
    assert [(row.rule, row.actor) for row in trail] == [
        (r, "ops") for r in ("undone", "withdrawn", "cancelled")
    ]
    assert (trail[1].values["move"]["actor"], trail[2].reason, trail[2].to) == ("ann", "重复", "OPEN")


async def test_the_trail_tells_of_an_outcome_settled_from_outside(runner_for):
    def pay():
        raise ConnectionError("reset")

    states = {"A": {"next": [{"do": pay, "to": "END", "on_error": "END"}]}, "END": END}
    runner = runner_for(SOP("s", initial="A", states=states))
    result = await runner.run({})
    await runner.settle(result.run_id, result.effects[0].path, {"result": "R1"}, by="ops", reason="银行确认")
    row = (await runner.audit(result.run_id))[-1]
    assert (row.rule, row.actor, row.reason, row.to) == ("settled", "ops", "银行确认", "END")


@pytest.mark.parametrize("guard", ["float(amount) > 100", "max(0, float(amount)) > 100", "amount > 100"])
@pytest.mark.parametrize("amount", ["NaN", "-inf", float("nan")])
@pytest.mark.parametrize("source", ["input", "event", "result"])
async def test_no_guard_lets_nan_through(guard, amount, source):
    first = {"events": {"go": {"fields": ["amount"], "to": "B"}}}
    if source != "event":
        found = tool(lambda: {"amount": amount} if source == "result" else None, name="look")
        first = {"next": [{"do": found, "to": "B"}]}
    states = {
        "A": first,
        "B": {"next": [{"when": guard, "to": "REVIEW"}, "PAID"]},
        "REVIEW": END,
        "PAID": END,
    }
    async with Runner(SOP("s", initial="A", states=states), store="memory") as runner:
        with contextlib.suppress(CallboardError):
            result = await runner.run({"amount": amount if source == "input" else 1})
            result = (
                await runner.send(result.run_id, "go", {"amount": amount}) if source == "event" else result
            )
            assert result.status == "failed"
        assert await runner.cases("PAID") == []


HAPPENINGS = st.tuples(
    st.sampled_from(["claim", "claim", "approve", "approve", "race", "amend", "comment", "withdraw", "wait"]),
    st.sampled_from([1, 2, 9]),
    st.none() | st.tuples(st.integers(0, 7), st.booleans()),  # the commit at which it dies, and if it is kept
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(["event", "next", "timer"]), st.lists(HAPPENINGS, min_size=3, max_size=9))
def test_races_and_kills_have_one_outcome_and_the_trail_explains_it(trigger, happenings):
    asyncio.run(live(trigger, happenings))


async def live(trigger, happenings):
    shop, clock, store, commits = Shop(), FakeClock(), open_store("memory"), None
    sop = shop.sop(trigger, "both", every={"2d": {"do": tool(lambda: None, name="remind", repeatable=True)}})
    commit, began, accepted = store.commit, clock(), set()

    async def dying(*args):
        nonlocal commits
        if commits is not None:
            commits = left, is_kept = commits[0] - 1, commits[1]
            if left == -1 and is_kept:
                await commit(*args)
            if left < 0:
                raise LeaseLost("The process died.")
        return await commit(*args)

    def runner():
        return Runner(sop, store=store, clock=clock)

    async def act(what, number):
        with contextlib.suppress(CallboardError):
            if what == "wait":
                clock.advance(days=number)
            elif what == "approve":
                for request in await runner().inbox():
                    if request.kind == "approval":
                        await runner().answer(request.id, True, by="cfo")
            else:
                await runner().send(case, what, {"amount": number} if what in ("claim", "amend") else {})
                accepted.add(what)

    store.commit = dying
    case = (await runner().run(CASE)).run_id
    for what, number, commits in happenings:  # noqa: B007
        await asyncio.gather(
            *(act(one, number) for one in (["approve", "withdraw"] if what == "race" else [what]))
        )
    commits = None
    clock.advance(days=30)
    while (result := await runner().resume(case)).status != "done":
        (request,) = result.requests
        happened = request.payload["tool"] in dict(shop.done)
        await runner().answer(request.id, {"result": None} if happened else "retry")
    trail = await runner().audit(case)
    paid = [amount for name, amount in shop.done if name == "pay"]
    assert paid == [result.output["amount"]] * (result.state == "PAID")
    assert len(shop.done) == len(dict(shop.done))
    assert [row.values["arguments"]["amount"] for row in trail if row.rule == "approved"] == paid
    assert all(row.time < began + 14 * 86400 for row in trail if row.rule == "approved")
    assert result.state == "GONE" or "withdraw" not in accepted
    assert sorted(e.tool for e in result.effects if e.status != "declined") == sorted(dict(shop.done))
    assert await runner().inbox() == []
    await store.close()
