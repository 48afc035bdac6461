"""A long run waits in memory, and comes to just what a replay of its journal would."""

import asyncio
import contextvars
import gc
import weakref

import pytest
from pydantic import BaseModel, model_validator

from callboard import Agent, Budget, Context, Runner, node, tool
from callboard.limits import AskPerson, supervised
from callboard.memory import Window
from callboard.patterns import chain
from callboard.people import Assign, ask_user
from callboard.policies import keeping
from callboard.runner import host_of
from callboard.testing import FakeClock, ScriptedModel, call

tenant = contextvars.ContextVar("tenant", default=None)


class Shop:
    """Its `flow` has a long past, and then pays once for each answer."""

    def __init__(self):
        self.paid, self.entered, self.left = [], 0, 0

        async def pay(number: int, ctx: Context) -> int:
            self.paid.append((number, ctx.state.get("rate"), tenant.get()))
            return number

        @node
        async def flow(rate: int, ctx: Context) -> int:
            if rate:
                ctx.state["rate"] = rate
                return rate
            self.entered += 1
            try:
                await ctx.map(tool(abs, repeatable=True), range(keeping.LONG))
                for number in range(6):
                    await ctx.ask("Pay?", bool)
                    await ctx.call(pay, number)
            finally:
                self.left += 1
            return number

        self.flow = flow


async def answer(runner, result, times=1):
    for _ in range(times):
        result = await runner.answer(result.requests[0].id, True)
    return result


async def test_it_is_not_replayed_and_unwinds_when_the_runner_closes(runner_for):
    shop = Shop()
    runner = runner_for(shop.flow)
    result = await answer(runner, await runner.run(0), 4)
    assert (shop.entered, shop.left, len(result.effects)) == (1, 0, 4)
    await runner.close()
    assert shop.left == 1
    assert (await answer(runner_for(shop.flow), result, 2)).output == 5
    assert [paid[0] for paid in shop.paid] == list(range(6))


async def test_whatever_else_has_happened_meanwhile_counts(runner_for):
    shop = Shop()
    one, other = runner_for(shop.flow), runner_for(shop.flow)
    result = await answer(one, await one.run(0, session="s"))
    result = await answer(other, result)  # another process takes it further
    result = await answer(one, result)
    await other.run(7, session="s")  # another run changes the state
    result = await answer(one, result)
    tenant.set("b")  # another caller has other context variables
    result = await answer(one, result)
    assert (await one.cancel(result.run_id)).status == "cancelled"
    assert shop.paid == [(0, None, None), (1, None, None), (2, None, None), (3, 7, None), (4, 7, "b")]
    await other.close()
    assert shop.entered == shop.left


async def test_only_so_many_are_kept(runner_for, monkeypatch):
    monkeypatch.setattr(keeping, "_MOST_RUNS", 2)
    shop = Shop()
    runner = runner_for(shop.flow, store="memory")
    results = [await answer(runner, await runner.run(0)) for _ in range(4)]
    await runner.inbox()
    assert shop.entered - shop.left == 2
    assert [(await answer(runner, result, 5)).output for result in results] == [5] * 4
    assert len(shop.paid) == 24


async def test_a_runner_that_is_thrown_away_lets_go_of_its_runs_and_its_store(store):
    shop = Shop()
    runner = Runner(shop.flow, store=store)
    await runner.run(0)
    opened = weakref.ref(host_of(runner).store)
    del runner
    async with asyncio.timeout(20):
        while opened():
            gc.collect()
            await asyncio.sleep(0.01)
    assert (shop.entered, shop.left) == (1, 1)


def test_each_call_may_come_from_a_new_event_loop(runner_for):
    shop = Shop()
    runner = runner_for(shop.flow)
    result = asyncio.run(runner.run(0))
    for _ in range(6):
        result = asyncio.run(answer(runner, result))
    assert (result.output, len(shop.paid), shop.entered) == (5, 6, shop.left)


def after_a_long_past(step):
    @node
    async def flow(ctx: Context):
        await ctx.map(tool(abs, repeatable=True), range(keeping.LONG))
        return await step(ctx)

    return flow


@pytest.mark.parametrize("how", ["call", "map", "model", "confirm"])
async def test_a_price_that_has_changed_during_the_wait_is_put_to_a_person_again(runner_for, how):
    prices, paid = {"kettle": 10}, []

    class Order(BaseModel):
        item: str
        price: int = 0

        @model_validator(mode="after")
        def look_up(self):
            self.price = prices[self.item]
            return self

    @tool(**{"confirm": "Buy {order}?"} if how == "confirm" else {"approval": True})
    async def buy(order: Order) -> None:
        paid.append(order.price)

    def step(ctx):
        if how == "model":
            return ctx.call(Agent("buyer", tools=[buy]), "A kettle")
        return ctx.map(buy, [order, order]) if how == "map" else ctx.call(buy, order)

    def agree(result):
        return runner.run("yes", session="s") if how == "confirm" else answer(runner, result)

    order = {"item": "kettle"}
    runner = runner_for(after_a_long_past(step), model=ScriptedModel([call("buy", order=order), "Done."]))
    result = await runner.run(session="s")
    prices["kettle"] = 20
    result = await agree(result)
    assert paid == []
    assert "20" in result.requests[-1].title
    while result.requests:
        result = await agree(result)
    assert (result.status, set(paid)) == ("done", {20})


async def test_validating_again_after_a_wait_converts_nothing_twice(runner_for):
    tries = []

    class Sum(BaseModel):
        cents: int

        @model_validator(mode="after")
        def add_fee(self):
            self.cents += 1
            return self

    @tool(once=True, timeout=0.01)
    async def pay(money: Sum) -> None:
        tries.append(money.cents)
        if len(tries) == 1:
            await asyncio.Event().wait()

    paying = supervised(pay, on_failure=AskPerson())
    runner = runner_for(after_a_long_past(lambda ctx: ctx.call(paying, Sum(cents=100))))
    [doubt] = (await runner.run()).requests
    assert (await runner.answer(doubt.id, "retry")).status == "done"
    assert tries == tries[:1] * 2


@pytest.mark.parametrize("how", ["map", "nested map", "chain"])
async def test_a_branch_that_uses_its_argument_up_is_given_it_whole_again(runner_for, how):
    paid = []

    async def pay(amount: int) -> None:
        paid.append(amount)

    @node
    async def each(ctx: Context, amounts) -> None:
        while amounts:
            amount = amounts.pop(0)
            if await ctx.ask("Go on?", bool):
                await ctx.call(pay, amount)

    def step(ctx):
        mapping = ctx.map(chain(each) if how == "chain" else each, [[1, 2, 3], [4, 5]])
        return ctx.parallel(mapping, ctx.sleep(0)) if how == "nested map" else mapping

    runner = runner_for(after_a_long_past(step))
    result = await answer(runner, await runner.run(), 5)
    assert (result.status, sorted(paid)) == ("done", [1, 2, 3, 4, 5])


async def test_a_fork_is_asked_again_once_its_original_has_paid(runner_for):
    paid = []
    pay = tool(lambda: paid.append(1), name="pay", approval=True)
    runner = runner_for(after_a_long_past(lambda ctx: ctx.call(pay)))
    original = await runner.run()
    fork = await runner.fork(original.run_id, "flow/pay")
    await answer(runner, original)
    [request] = (await answer(runner, fork)).requests
    assert request.title.startswith("This is a repeat: ")
    assert paid == [1]


async def test_its_requests_show_the_votes_and_what_the_user_has_said(runner_for):
    @node
    async def later(ctx: Context) -> None:
        await ctx.sleep("1h")
        await ctx.ask("Anything else?", for_user=True)

    def step(ctx):
        return ctx.parallel(ctx.ask("Go on?", bool, assign=Assign(["a", "b", "c"], need=3)), ctx.call(later))

    clock = FakeClock()
    runner = runner_for(after_a_long_past(step), clock=clock)
    result = await runner.run(session="s")
    result = await runner.answer(result.requests[0].id, True, by="a")
    assert [len(request.votes["cast"]) for request in result.requests] == [1, 1]
    clock.advance(hours=1)
    await host_of(runner).driver.run_due(runner.app)  # as `serve` does it, without reading a result
    result = await runner.run("Call it off", session="s")
    assert [request.said_since for request in result.requests] == [["Call it off"]] * 2


async def test_its_agent_hears_of_a_call_that_was_settled_during_the_wait(runner_for, monkeypatch):
    async def pay() -> None:
        await asyncio.Event().wait()

    monkeypatch.setattr(keeping, "LONG", 1)
    model = ScriptedModel([call("pay"), "Unsure.", call("ask_user", question="And?"), "Paid."])
    runner = runner_for(Agent("desk", tools=[tool(pay, timeout=0.01), ask_user]), model=model)
    first = await runner.run("Pay", session="s")
    await runner.run("Well?", session="s")
    await runner.settle(first.run_id, first.effects[0].path, {"result": None})
    await runner.run("Was it paid?", session="s")
    assert "pay() succeeded" in model.prompts[-1].system


async def approvals(make):
    @tool(approval=True)
    async def pay(number: int) -> int:
        if number == 25:
            raise ValueError("No such account")
        return number

    @node
    async def payroll(ctx: Context) -> int:
        return len(await ctx.map(pay, range(30), on_error="collect"))

    runner = make(payroll)
    yield (first := await runner.run(key="k"))
    for number, request in enumerate(first.requests):
        yield await runner.answer(request.id, number % 7 > 0, by="ann")


async def sleeps(make):
    @node
    async def watch(ctx: Context) -> None:
        for number in range(20):
            ctx.state["n"] = await ctx.call(abs, number)
            await ctx.sleep("1h")

    clock = FakeClock()
    runner = make(watch, clock=clock, budget=Budget(seconds=60))  # waiting is not work
    yield await runner.run()
    for _ in range(20):
        clock.advance(hours=1)
        yield (await runner.run_due())[0]


async def task(make):
    def reply(prompt):
        is_desk = any(spec.name == "intake" for spec in prompt.tools)
        return call("intake", request="x") if is_desk else " ".join(m.text[-2:] for m in prompt.messages)

    intake = Agent("intake", mode="task", description="Asks.", memory=Window(8), budget=Budget(seconds=60))
    clock = FakeClock()
    runner = make(Agent("desk", sub_agents=[intake]), model=ScriptedModel(reply), clock=clock)
    for number in range(25):
        clock.advance(hours=1)
        yield await runner.run(f"message {number}", session="s")


@pytest.mark.parametrize("story", [approvals, sleeps, task])
async def test_it_gives_the_results_and_the_journal_that_replays_give(runner_for, monkeypatch, story):
    async def told(long):
        def make(root, **options):
            runners.append(runner_for(root, store="memory", **options))
            return runners[-1]

        monkeypatch.setattr(keeping, "LONG", long)
        runners, seen = [], []
        async for result in story(make):
            effects = [(each.path, each.status, each.arguments, each.result) for each in result.effects]
            seen.append((result.status, result.output, [each.path for each in result.requests], effects))
        entries = await host_of(runners[0]).store.entries(result.run_id)
        return seen, [(entry.path, entry.kind, entry.data.get("output")) for entry in entries]

    assert await told(20) == await told(10**6)
