import asyncio

import pytest

from callboard import Agent, Context, Join, Tool, Workflow, node, tool
from callboard.models import UnavailableError
from callboard.patterns import Failure
from callboard.testing import FakeClock, ScriptedModel, call
from tests.helpers import results_in


def alone(step, **options):
    return Workflow("flow", [("START", Workflow.step(step, **{"backoff": 0.01, **options}))])


def failing(times, calls):
    def fetch(value, ctx: Context):
        calls.append(ctx.idempotency_key)
        if len(calls) <= times:
            raise ConnectionError("断线")
        return "fetched"

    return fetch


def explain(failure: Failure) -> str:
    return f"{failure.step}({failure.input}): {failure.error}"


async def test_a_short_backoff_is_waited_out_and_every_try_has_one_key(runner_for):
    calls = []
    result = await runner_for(alone(failing(2, calls), retries=2)).run("x")
    assert (result.status, result.output) == ("done", "fetched")
    assert len(calls) == 3 and len(set(calls)) == 1


async def test_a_long_backoff_parks_doubles_and_survives_restarts(runner_for):
    calls, clock = [], FakeClock()
    flow = alone(failing(9, calls), retries=2, backoff=3600, on_error=explain)
    assert (await runner_for(flow, clock=clock).run("x")).status == "waiting"
    for made in (2, 2, 3):
        clock.advance(hours=1)
        results = await runner_for(flow, clock=clock).run_due()
        assert len(calls) == made
    assert results[0].output == "fetch(x): ConnectionError: 断线"


async def test_a_failure_without_an_error_route_fails_the_run(runner_for):
    calls = []
    result = await runner_for(alone(failing(9, calls), retries=1)).run("x")
    assert (result.status, result.reason, len(calls)) == ("failed", "ConnectionError: 断线", 2)


@pytest.mark.parametrize("limit", ["on the step", "on the tool", "on an outer node"])
async def test_a_function_that_timed_out_is_not_retried_without_a_person(runner_for, limit):
    calls = []

    async def pay(amount):
        calls.append(amount)
        await asyncio.sleep(60 if len(calls) == 1 else 0)
        return "paid"

    @node
    async def outer(amount, ctx: Context):
        return await ctx.call(pay, amount)

    flow = {
        "on the step": lambda: alone(pay, timeout=0.5, retries=3),
        "on the tool": lambda: alone(tool(pay, timeout=0.5), retries=3),
        "on an outer node": lambda: alone(outer, timeout=0.5, retries=3),
    }[limit]()
    (request,) = (await runner_for(flow).run(5)).requests
    assert (request.kind, calls) == ("unknown_outcome", [5])
    assert (await runner_for(flow).answer(request.id, "retry")).output == "paid"
    assert calls == [5, 5]


async def test_a_persons_refusal_is_not_retried(runner_for):
    calls = []

    async def pay(amount):
        calls.append(amount)
        await asyncio.sleep(60)

    runner = runner_for(alone(pay, timeout=0.5, retries=3, on_error=explain))
    result = await runner.answer((await runner.run(5)).requests[0].id, "fail")
    assert "marked it as failed" in result.output and calls == [5]
    runner = runner_for(alone(tool(pay, approval=True), retries=3, backoff=3600, on_error=explain))
    assert "rejected" in (await runner.answer((await runner.run(6)).requests[0].id, False)).output


async def test_a_repeatable_function_is_retried_after_a_timeout_and_then_takes_the_error_route(runner_for):
    @tool(repeatable=True)
    async def look(value):
        await asyncio.sleep(60)

    runner = runner_for(alone(look, timeout=0.05, retries=1, on_error=explain))
    events = [event async for event in runner.stream("x")]
    assert events[-1].result.output == "look(x): TimeoutError: look timed out after 0.05 s."
    assert [event.path for event in events if event.kind == "failed"] == ["flow/look"] * 2


async def test_retrying_an_agent_keeps_the_payment_that_it_made(runner_for):
    paid = []
    model = ScriptedModel([call("pay", amount=5), UnavailableError("down"), lambda p: results_in(p)[0]])
    agent = Agent(
        "cashier", model=model, tools=[Tool(lambda amount: paid.append(amount) or "ok", name="pay")]
    )
    assert (await runner_for(alone(agent, retries=1)).run("x")).output == "ok"
    assert paid == [5]


async def test_a_timeout_is_journaled_so_a_replay_takes_the_same_way(runner_for):
    async def hang(prompt):
        await asyncio.sleep(60)

    @node
    async def confirm(failure: Failure, ctx: Context) -> str:
        await ctx.ask("Seen?", bool)
        return failure.error

    def flow(script):
        return alone(Agent("slow", model=ScriptedModel(script)), timeout=0.1, on_error=confirm)

    waiting = await runner_for(flow(hang)).run("x")
    result = await runner_for(flow(["quick now"])).answer(waiting.requests[0].id, True)
    assert "slow timed out" in result.output


async def test_one_resume_mends_every_branch_that_an_outage_failed(runner_for):
    arrived, is_down = asyncio.Barrier(3), True

    async def script(prompt):
        await arrived.wait()
        return UnavailableError("down") if is_down else "up"

    agents = [Agent(name, model=ScriptedModel(script)) for name in "abc"]
    runner = runner_for(Workflow("flow", [("START", agents, Join("all"))]))
    failed = await runner.run("x")
    assert failed.status == "failed"
    is_down = False
    assert (await runner.resume(failed.run_id)).output == dict.fromkeys("abc", "up")


async def test_failures_of_parallel_steps_meet_in_a_join(runner_for):
    both = Join("both")
    steps = [
        Workflow.step(failing(times, []), name=name, on_error=both) for name, times in (("a", 1), ("b", 0))
    ]
    result = await runner_for(Workflow("flow", [("START", steps, both)])).run("x")
    assert result.output == {"a": Failure("a", "ConnectionError: 断线", "x"), "b": "fetched"}
