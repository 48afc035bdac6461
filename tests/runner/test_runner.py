import asyncio
import threading
from datetime import datetime

import pytest
from pydantic import BaseModel

from callboard import Agent, Budget, CallboardError, Context, Runner, node, tool
from callboard.base.errors import StoreError
from callboard.models import ModelError
from callboard.telemetry import Telemetry
from callboard.testing import FakeClock, ScriptedModel, call
from callboard.toolbox import file_tools, python_sandbox
from tests.helpers import assert_paired, calls_then_reports, eventually, stored


def echo(text: str) -> str:
    return text


async def test_a_key_makes_a_retried_start_harmless(runner_for):
    ran = []
    runners = [runner_for(tool(ran.append, name="work")) for _ in range(4)]
    results = await asyncio.gather(*(runner.run(1, key="once") for runner in runners))
    assert (len({result.run_id for result in results}), {r.status for r in results}, ran) == (
        1,
        {"done"},
        [1],
    )


async def test_a_key_makes_a_retried_reply_harmless(runner_for):
    @node
    async def flow(ctx, text: str):
        return [await ctx.ask(question, for_user=True) for question in ("From?", "To?")]

    runner = runner_for(flow)
    await runner.run("book", session="s")
    assert [(await runner.run("Wuhan", session="s", key="m2")).output for _ in range(2)] == ["To?", "To?"]


async def test_a_callers_mistakes_raise_and_name_the_cause(runner_for):
    @node
    async def asks(ctx):
        await ctx.ask("?")

    runner, foreign = runner_for(echo), await runner_for(asks).run()
    for mistake, words in [
        (runner.get("run_x"), "no run 'run_x'"),
        (runner.answer("req_x", True), "no request 'req_x'"),
        (runner.resume(foreign.run_id), "belongs to the app 'asks'"),
        (runner.answer(foreign.requests[0].id, "x"), "belongs to the app 'asks'"),
        (runner.resume(foreign.run_id, budget=5), "A budget is given as Budget"),
        (runner.run(5), "Wrong arguments for echo: text"),
        (runner.run("x", session=""), "session must be text"),
        (runner_for(lambda anything: 1).run(datetime.now()), "input cannot be stored"),
        (runner_for(Agent("lonely")).run("hi"), "lonely has no model.*CALLBOARD_MODEL"),
    ]:
        with pytest.raises(CallboardError, match=words):
            await mistake
    assert await runner.inbox() == []


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: Runner(echo, store="memory", telemetry=True), r"takes callboard.telemetry.Telemetry\(\)"),
        (lambda: Runner(echo, store="memory", telemetry=Telemetry), "takes callboard.telemetry"),
        (lambda: Agent("a", max_transfers=None), "1 or more as the max_transfers of a"),
        (lambda: Agent("a", tools=[python_sandbox]), r"Call it, as in python_sandbox\("),
        (lambda: Agent("a", tools=[file_tools]), r"Call it, as in file_tools\("),
        (lambda: tool(echo, timeout=True), "timeout of echo must be a positive number"),
    ],
)
def test_a_wrong_definition_is_refused_at_once(mistake, words):
    with pytest.raises(CallboardError, match=words):
        mistake()


class Order(BaseModel):
    placed: datetime


async def test_a_root_takes_typed_input_or_several_arguments(runner_for):
    def year(order: Order) -> int:
        return order.placed.year

    def add(a: int, b: int) -> int:
        return a + b

    assert (await runner_for(year).run(Order(placed=datetime(2031, 1, 1)))).output == 2031
    assert (await runner_for(add).run({"a": 1, "b": "2"})).output == 3


async def test_tools_see_the_applications_dependencies_and_the_user(runner_for):
    def who(ctx: Context[dict]):
        return [ctx.deps["shop"], ctx.user, ctx.session]

    result = await runner_for(who, deps={"shop": "云销", "lock": threading.Lock()}).run(
        user="u1", session="s1"
    )
    assert result.output == ["云销", "u1", "s1"]


async def test_run_sync_works_inside_a_running_loop(runner_for):
    assert runner_for(echo).run_sync("hi").output == "hi"


def test_one_runner_serves_several_loops_in_turn():
    runner = Runner(Agent("a", model=ScriptedModel(lambda prompt: str(len(prompt.messages)))), store="memory")
    outputs = [asyncio.run(runner.run("x", session="s")).output for _ in range(2)]
    assert [*outputs, runner.run_sync("x", session="s").output] == ["1", "3", "5"]


async def test_another_thread_may_take_a_run_up_the_moment_that_it_parks(runner_for):
    begun, parked = threading.Event(), threading.Event()

    def slow() -> str:
        begun.set()
        parked.wait(20)
        return "done"

    @node
    async def flow(ctx):
        await ctx.ask("Go on?")
        return await ctx.call(slow)

    runner, answers = runner_for(flow), []
    commit = stored(runner).commit

    async def answer_before_the_commit_returns(lease, run, changes):
        written = await commit(lease, run, changes)
        if run.status == "waiting":
            [request] = await runner.inbox()
            answers.append(
                asyncio.create_task(asyncio.to_thread(asyncio.run, runner.answer(request.id, "yes")))
            )
            await asyncio.to_thread(begun.wait, 20)
        return written

    stored(runner).commit = answer_before_the_commit_returns
    await runner.run()
    parked.set()
    assert (await answers[0]).output == "done"


@pytest.mark.parametrize("status", ["done", "waiting"])
async def test_a_last_commit_that_went_through_unheard_is_no_error(runner_for, status):
    @node
    async def flow(ctx):
        return await ctx.ask("Go on?") if status == "waiting" else "done"

    runner = runner_for(flow)
    commit = stored(runner).commit

    async def lose_the_reply(lease, run, changes):
        written = await commit(lease, run, changes)
        if run.status == status:
            raise StoreError("The connection broke.")
        return written

    stored(runner).commit = lose_the_reply
    events = [event async for event in runner.stream()]
    assert events[-1].result.status == status


async def test_messages_to_one_session_queue_up(runner_for):
    async def slowly(prompt):
        await asyncio.sleep(0.02)
        return f"re {prompt.messages[-1].text}"

    model = ScriptedModel(slowly)
    runners = [runner_for(Agent("a", model=model)) for _ in range(2)]
    await asyncio.gather(*(runners[n % 2].run(f"m{n}", session="s") for n in range(6)))
    texts = [message.text for message in model.prompts[-1].messages]
    assert len(texts) == 11 and texts[1::2] == [f"re {text}" for text in texts[:-1:2]]


async def test_a_burst_of_messages_to_one_session_keeps_its_order(runner_for):
    @node
    async def heard(text: str):
        order.append(text)

    order, runner = [], runner_for(heard)
    await asyncio.gather(*(runner.run(f"m{n}", session="s") for n in range(40)))
    assert order == [f"m{n}" for n in range(40)]


async def test_one_agent_serves_fifty_sessions_without_mixing_them(runner_for):
    async def mark(ctx: Context):
        ctx.state["mine"] = ctx.user_messages[-1]
        await asyncio.sleep(0.01)
        return ctx.state["mine"]

    runner = runner_for(Agent("a", model=ScriptedModel(calls_then_reports(call("mark"))), tools=[mark]))
    results = await asyncio.gather(*(runner.run(f"m{n}", session=f"s{n}") for n in range(50)))
    assert [result.output for result in results] == [f"m{n}" for n in range(50)]


async def test_serve_fires_timers_until_it_is_cancelled(runner_for):
    clock, fired = FakeClock(), []

    @node
    async def flow(ctx):
        await ctx.sleep(60)
        await ctx.call(fired.append, 1)

    runner = runner_for(flow, clock=clock)
    serving = asyncio.create_task(runner.serve())
    await runner.run()
    clock.advance(minutes=1)
    await eventually(lambda: fired)
    serving.cancel()
    assert fired == [1]


async def test_closing_lets_a_step_in_flight_finish_and_leaves_the_rest_for_later(runner_for):
    ran = []

    async def step(name: str):
        ran.append(name)
        await asyncio.sleep(0.1)

    @node
    async def flow(ctx):
        await ctx.call(step, "first")
        await ctx.call(step, "second")

    async with runner_for(flow) as runner:
        await runner.start()
        await eventually(lambda: ran)
    assert ran == ["first"]
    assert [result.status for result in await runner_for(flow).run_due()] == ["done"]
    assert ran == ["first", "second"]


async def test_leaving_a_stream_does_not_end_the_run(runner_for):
    runner = runner_for(Agent("a", model=ScriptedModel(["one two three"])))
    async for event in runner.stream("hi"):
        if event.kind == "text":
            break
    assert (await runner.resume(event.run_id)).output == "one two three"


async def test_a_run_that_failed_on_its_model_resumes_without_repeating_its_tools(runner_for):
    paid = []
    script = [call("clerk", request="pay"), call("pay", value=1), ModelError("down"), "paid", "all done"]
    clerk = Agent("clerk", mode="single_turn", tools=[tool(lambda value: paid.append(value), name="pay")])
    runner = runner_for(Agent("desk", model=ScriptedModel(script), sub_agents=[clerk]))
    failed = await runner.run("go")
    assert (failed.status, failed.reason, await runner.run_due()) == ("failed", "down", [])
    assert ((await runner.resume(failed.run_id)).output, paid) == ("all done", [1])


@pytest.mark.parametrize(("repeatable", "status", "attempts"), [(False, "waiting", 1), (True, "done", 2)])
async def test_resuming_retries_a_failed_function_only_if_it_is_repeatable(
    runner_for, repeatable, status, attempts
):
    keys = []

    @tool(repeatable=repeatable)
    def flaky(ctx: Context):
        keys.append(ctx.idempotency_key)
        assert len(keys) > 1

    @node
    async def flow(ctx):
        await ctx.call(flaky)

    runner = runner_for(flow)
    assert (await runner.resume((await runner.run()).run_id)).status == status
    assert (len(keys), len(set(keys))) == (attempts, 1)


async def test_parallel_branches_cannot_overshoot_the_budget_and_a_larger_one_goes_on(runner_for):
    model = ScriptedModel(lambda prompt: prompt.messages[0].text)
    worker = Agent("worker", model=model)

    @node
    async def flow(ctx):
        return await ctx.map(worker, [str(n) for n in range(100)])

    stopped = await runner_for(flow, budget=Budget(model_calls=30)).run()
    assert (stopped.status, stopped.usage.model_calls, len(model.prompts)) == ("stopped", 30, 30)
    assert (await runner_for(flow).resume(stopped.run_id)).status == "stopped"  # the budget is the run's own
    done = await runner_for(flow).resume(stopped.run_id, budget=Budget(model_calls=100))
    assert (done.output, len(model.prompts)) == ([str(n) for n in range(100)], 100)


class Stalling(ScriptedModel):
    async def complete(self, prompt, on_text=None):
        if prompt.messages[-1].text != "stall":
            return await super().complete(prompt, on_text)
        on_text("Half a")
        await asyncio.Event().wait()


async def test_cancelling_mid_stream_keeps_the_text_that_was_shown(runner_for):
    agent = Agent("a", model=Stalling(["ok"]))
    runner = runner_for(agent)
    async for event in runner.stream("stall", session="s"):
        if event.kind == "text":
            await runner_for(agent).cancel(event.run_id)
    assert (event.result.status, event.result.output) == ("cancelled", "Half a")
    await runner.run("next", session="s")
    assert [message.text for message in agent.model.prompts[0].messages] == ["stall", "Half a", "next"]


@pytest.mark.parametrize("kind", ["async", "sync", "gated"])
async def test_cancelling_reaches_a_childs_tool_and_leaves_a_valid_conversation(runner_for, kind):
    began, release, cancelled = threading.Event(), threading.Event(), []

    async def hang():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    def block():
        began.set()
        release.wait(20)

    work = tool(block if kind == "sync" else hang, name="work", approval=kind == "gated")
    model = ScriptedModel([call("child", request="x"), [call("work"), call("work")], "hello again"])
    runner = runner_for(Agent("desk", model=model, sub_agents=[Agent("child", mode="task", tools=[work])]))
    run_id = await runner.start("go", session="s")
    await eventually(runner.inbox if kind == "gated" else began.is_set)
    assert (await runner.cancel(run_id)).status == "cancelled"
    release.set()
    assert (await runner.inbox(), len(cancelled)) == ([], 2 if kind == "async" else 0)
    assert (await runner.resume(run_id)).status == "cancelled"
    assert (await runner.run("hi", session="s")).output == "hello again"
    assert_paired(model.prompts[-1])
    assert "cancelled" in model.prompts[-1].messages[2].text


async def test_cancelling_a_finished_run_changes_nothing(runner_for):
    runner = runner_for(echo)
    done = await runner.run("x")
    assert await runner.cancel(done.run_id) == done
