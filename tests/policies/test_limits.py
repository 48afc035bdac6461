import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from callboard import Agent, Budget, CallboardError, Runner, node, tool
from callboard.journal.budget import Usage
from callboard.limits import Alert, AskPerson, Fallback, LastAnswer, supervised
from callboard.memory import Window
from callboard.models import Message, ModelError, Reply
from callboard.testing import FakeClock, ScriptedModel, call
from tests.helpers import assert_paired, calls_then_reports, eventually, results_in, stored


class Priced(ScriptedModel):
    priced = True


def endless(usage=None, **options):
    """An agent that works until it is stopped, and answers only when it has no tools."""

    def script(prompt):
        calls = (call("abs", x=-len(prompt.messages)),) if prompt.tools else ()
        return Reply(
            Message("assistant", "" if calls else "Best effort.", calls),
            usage or Usage(0, 0, 60, 40, cost=0.25),
        )

    return Agent(options.pop("name", "worker"), model=Priced(script), tools=[abs], **options)


@pytest.mark.parametrize(
    ("budget", "words"),
    [
        (Budget(model_calls=4), "4 model calls"),
        (Budget(tool_calls=3), "3 tool calls"),
        (Budget(tokens=350), "350 tokens"),
        (Budget(cost=1), "$1"),
    ],
)
@pytest.mark.parametrize("whose", ["run", "agent"])
async def test_each_limit_stops_gracefully_and_holds_after_a_restart(runner_for, budget, words, whose):
    def build():
        return runner_for(endless(), budget=budget) if whose == "run" else runner_for(endless(budget=budget))

    result = await build().run("go")
    assert (result.status, result.usage.model_calls, words in result.reason) == ("stopped", 4, True)
    assert isinstance(result.output, int)  # the last thing that it found
    assert await build().resume(result.run_id) == result


async def test_a_subtree_goes_on_once_its_budget_is_raised_in_the_code(runner_for):
    stopped = await runner_for(endless(budget=Budget(model_calls=2))).run("go")
    assert (
        await runner_for(endless(budget=Budget(model_calls=5))).resume(stopped.run_id)
    ).usage.model_calls == 5


async def test_a_cost_limit_with_an_unpriced_model_is_refused_before_any_call(runner_for):
    child = Agent("child", model=ScriptedModel([], name="mystery"), mode="single_turn")
    desk = Agent("desk", model=Priced([]), sub_agents=[child])
    with pytest.raises(CallboardError, match="price of mystery is unknown"):
        await runner_for(desk, budget=Budget(cost=1)).run("go")

    @node
    async def hidden(ctx):
        return await ctx.call(child, "x")

    assert "price of mystery" in (await runner_for(hidden, budget=Budget(cost=1)).run()).reason
    assert desk.model.prompts == child.model.prompts == []


async def test_usage_that_is_not_reported_does_not_count_as_free(runner_for):
    result = await runner_for(endless(Usage(input_tokens=None)), budget=Budget(tokens=10**6)).run("go")
    assert (result.usage.model_calls, "did not report its usage" in result.reason) == (1, True)


@pytest.mark.parametrize("whose", ["run", "node"])
async def test_working_time_adds_up_across_restarts_and_leaves_out_waiting(runner_for, whose):
    clock, done = FakeClock(), []

    def work(n: int):
        clock.advance(40)
        done.append(n)

    @node
    async def flow(ctx):
        for n in range(9):
            await ctx.call(work, n)
            if n == 0:
                await ctx.ask("Go on?", bool)

    budget = Budget(seconds=100)
    root, options = (flow, {"budget": budget}) if whose == "run" else (supervised(flow, budget=budget), {})
    waiting = await runner_for(root, clock=clock, **options).run()
    clock.advance(days=5)
    result = await runner_for(root, clock=clock).answer(waiting.requests[0].id, True)
    assert (result.status, done, "100 s of working time" in result.reason) == ("stopped", [0, 1, 2], True)


async def test_running_out_of_time_interrupts_a_model_but_never_a_payment(runner_for):
    paid = []

    async def pay():
        await asyncio.sleep(0.6)
        paid.append(1)

    async def hang(prompt):
        await asyncio.Event().wait()

    @node
    async def flow(ctx):
        await ctx.parallel(ctx.call(pay), ctx.call(Agent("a", model=ScriptedModel(hang)), "x"))

    assert ((await runner_for(flow, budget=Budget(seconds=0.5)).run()).status, paid) == ("stopped", [1])


TREES = st.recursive(
    st.integers(1, 3),
    lambda inner: st.tuples(st.none() | st.integers(0, 8), st.lists(inner, min_size=1, max_size=4)),
    max_leaves=10,
)


@settings(max_examples=60)
@given(TREES, st.integers(0, 15))
async def test_no_tree_of_parallel_nodes_exceeds_a_call_budget(tree, limit):
    calls, limits = [], {"": limit}

    def build(shape, path):
        if isinstance(shape, int):

            async def script(prompt):
                calls.append(path)
                await asyncio.sleep(0)
                return call("abs", x=len(prompt.messages)) if len(prompt.messages) < 2 * shape - 1 else "ok"

            return Agent("leaf", model=ScriptedModel(script), tools=[abs])
        children = [build(child, f"{path}{index}.") for index, child in enumerate(shape[1])]

        @node
        async def branch(ctx, text: str):
            await ctx.parallel(*(ctx.call(child, text) for child in children))

        if shape[0] is not None:
            limits[path] = shape[0]
        return supervised(branch, budget=None if shape[0] is None else Budget(model_calls=shape[0]))

    runner = Runner(build(tree, "root."), store="memory", budget=Budget(model_calls=limit))
    result = await runner.resume((await runner.run("go")).run_id)
    assert result.status in ("done", "stopped") and result.usage.model_calls == len(calls)
    for prefix, most in limits.items():
        assert sum(path.startswith(prefix) for path in calls) <= most


async def test_a_model_that_repeats_itself_is_warned_at_three_and_stopped_at_five(runner_for):
    model = ScriptedModel(lambda prompt: [call("abs", x=1)] * 9)
    runner = runner_for(Agent("a", model=model, tools=[abs]))
    result = await runner.run("go", session="s")
    assert (result.status, result.usage.model_calls, "made no progress" in result.reason) == (
        "stopped",
        5,
        True,
    )
    assert ["Do something different" in p.messages[-1].text for p in model.prompts] == [False] * 3 + [
        True,
        False,
    ]
    assert (await runner.resume(result.run_id)).usage.model_calls == 6  # one more try
    assert (await runner.run("again", session="s")).usage.model_calls == 5  # a new run counts afresh


@pytest.mark.parametrize(("results", "options"), [(range(99), {}), ([0] * 99, {"max_repeats": None})])
async def test_polling_is_not_a_loop_if_results_change_or_the_check_is_off(runner_for, results, options):
    values = iter(results)
    agent = Agent(
        "a",
        model=ScriptedModel([call("poll")] * 8 + ["ready"]),
        tools=[tool(lambda: next(values), name="poll")],
        **options,
    )
    assert (await runner_for(agent).run("go")).output == "ready"


async def test_a_transfer_cycle_is_warned_of_and_stopped(runner_for):
    child = Agent("child", model=ScriptedModel(lambda prompt: call("transfer_to_agent", agent_name="desk")))
    desk = Agent(
        "desk", model=ScriptedModel(lambda prompt: call("child")), sub_agents=[child], max_transfers=99
    )
    result = await runner_for(desk).run("go")
    assert (result.status, result.usage.model_calls) == ("stopped", 9)
    assert "3 times" in str(desk.model.prompts[3])


@pytest.mark.parametrize("limit", ["run", "agent", "turns"])
async def test_a_last_answer_is_reserved_inside_the_budget(runner_for, limit):
    three = Budget(model_calls=3)
    agent = endless(
        on_stop=LastAnswer(), **{"agent": {"budget": three}, "turns": {"max_turns": 3}, "run": {}}[limit]
    )
    events = [
        event async for event in runner_for(agent, budget=three if limit == "run" else None).stream("go")
    ]
    result = events[-1].result
    assert (result.status, result.output, result.usage.model_calls) == ("stopped", "Best effort.", 3)
    assert "".join(event.data["text"] for event in events if event.kind == "text") == "Best effort."
    assert len([message for message in agent.model.prompts[-1].messages if message.role == "tool"]) == 2


async def test_a_run_goes_on_after_its_last_answer(runner_for):
    agent = endless()
    runner = runner_for(agent, budget=Budget(tool_calls=1), on_stop=LastAnswer())
    stopped = await runner.run("go")
    again = await runner.resume(stopped.run_id, budget=Budget(model_calls=6))
    assert (stopped.output, again.output, again.usage.model_calls) == ("Best effort.", "Best effort.", 6)
    for prompt in agent.model.prompts:
        assert_paired(prompt)
        assert prompt.messages[-1].role != "assistant"


async def test_a_specialists_last_answer_goes_to_its_parent_but_not_for_the_parents_limit(runner_for):
    def team():
        child = endless(mode="single_turn", budget=Budget(model_calls=3), on_stop=LastAnswer())
        return Agent(
            "desk", model=Priced(calls_then_reports(call("worker", request="x"))), sub_agents=[child]
        )

    done = await runner_for(team()).run("go")
    assert (done.status, done.output) == ("done", "Best effort.")
    stopped = await runner_for(team(), budget=Budget(model_calls=2)).run("go")
    assert (stopped.status, stopped.usage.model_calls) == ("stopped", 2)


async def test_any_node_can_give_a_last_answer(runner_for):
    @node
    async def flow(ctx, topic: str):
        return await ctx.call(endless(), topic)

    writer = ScriptedModel(["A summary."])
    result = await runner_for(flow, model=writer, budget=Budget(model_calls=3), on_stop=LastAnswer()).run(
        "tea"
    )
    assert (result.status, result.output, result.usage.model_calls) == ("stopped", "A summary.", 3)
    assert '"input":"tea","work_so_far":3' in writer.prompts[0].messages[0].text


def troubled(trouble, remedy):
    if trouble == "stopped":
        return endless(budget=Budget(seconds=0), on_stop=remedy)
    return Agent("worker", model=ScriptedModel(lambda prompt: ModelError("down")), on_failure=remedy)


@pytest.mark.parametrize("trouble", ["stopped", "failed"])
async def test_a_fallback_takes_the_same_input(runner_for, trouble):
    result = await runner_for(troubled(trouble, Fallback(lambda text: f"Sorry about {text}"))).run("that")
    assert (result.status, result.output) == ("done", "Sorry about that")
    assert ("working time" if trouble == "stopped" else "down") in result.reason


@pytest.mark.parametrize("trouble", ["stopped", "failed"])
async def test_a_person_can_take_over_and_an_alert_is_sent_once(runner_for, trouble):
    incidents = []

    def build():
        return runner_for(troubled(trouble, [Alert(incidents.append), AskPerson()]))

    (request,) = (await build().run("Help", session="s")).requests
    assert request.payload["input"] == "Help"
    assert (await build().answer(request.id, "人工回复")).output == "人工回复"
    assert [(incident.status, incident.path) for incident in incidents] == [(trouble, "worker")]
    model = ScriptedModel(["ok"])
    await runner_for(Agent("worker", model=model)).run("Thanks", session="s")
    assert model.prompts[0].messages[-2].text == "人工回复"


async def test_a_person_can_take_over_when_the_whole_run_is_out_of_time(runner_for):
    runner = runner_for(endless(), budget=Budget(seconds=0), on_stop=AskPerson())
    assert (await runner.answer((await runner.run("go")).requests[0].id, "Here.")).output == "Here."


async def test_an_alert_changes_nothing_even_if_it_fails(runner_for):
    result = await runner_for(troubled("failed", Alert(lambda incident: 1 / 0))).run("go")
    assert (result.status, result.reason) == ("failed", "down")


class Price(BaseModel):
    amount: int


async def test_a_failed_function_is_not_run_again_while_a_person_supplies_its_typed_result(runner_for):
    attempts = []

    def quote() -> Price:
        attempts.append(1)
        raise ConnectionError("no route")

    runner = runner_for(supervised(quote, on_failure=AskPerson()))
    result = await runner.answer((await runner.run()).requests[0].id, {"amount": 3})
    assert (result.output, attempts) == (Price(amount=3), [1])


async def test_a_rejection_does_not_set_off_a_fallback(runner_for):
    paid = []
    runner = runner_for(tool(paid.append, approval=True), on_failure=Fallback(paid.append))
    assert ((await runner.answer((await runner.run(5)).requests[0].id, False)).status, paid) == ("failed", [])


async def test_supervising_a_node_strands_no_waiting_run(runner_for):
    paid = []

    @node
    async def flow(ctx):
        await ctx.call(paid.append, 1)
        return await ctx.ask("Sure?", bool)

    options = {"budget": Budget(seconds=99), "guardrails": [lambda value: True], "on_stop": AskPerson()}
    for old, new in [(flow, supervised(flow, **options)), (supervised(flow, **options), flow)]:
        assert (
            await runner_for(new).answer((await runner_for(old).run()).requests[0].id, True)
        ).output is True
    assert paid == [1, 1]


async def test_an_instruction_from_elsewhere_is_seen_before_the_next_turn_in_children_too(runner_for):
    working, go_on = asyncio.Event(), asyncio.Event()

    async def research():
        working.set()
        await go_on.wait()

    child = Agent(
        "child", model=ScriptedModel([call("research"), "found"]), mode="single_turn", tools=[research]
    )
    desk = Agent("desk", model=ScriptedModel([call("child", request="x"), "done"]), sub_agents=[child])
    run = asyncio.create_task(runner_for(desk).run("go", key="k"))
    await working.wait()
    elsewhere = runner_for(desk)
    run_id = await stored(elsewhere).keyed("desk", "k")
    await elsewhere.instruct(run_id, "只看 2029 年")
    go_on.set()
    await run
    assert [agent.model.prompts[1].messages[-1].text for agent in (child, desk)] == ["只看 2029 年"] * 2
    with pytest.raises(CallboardError, match="has ended"):
        await elsewhere.instruct(run_id, "Too late")


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["ok", "raise", "gated", "cancel", "down", "stop"]), min_size=1, max_size=5),
    st.integers(1, 8),
)
async def test_no_trimming_cancelling_or_failure_leaves_a_call_without_its_result(fates, window):
    hanging = []

    @tool(approval=lambda fate: fate == "gated", once=False)
    async def work(fate: str):
        assert fate != "raise"
        if fate == "cancel":
            hanging.append(1)
            await asyncio.Event().wait()

    def script(prompt):
        assert_paired(prompt)
        assert prompt.messages[0].role == "user"
        fate = prompt.messages[-1].text
        more = {"down": [call("child", request="x")], "stop": [call("abs", x=1)] * 9}.get(fate, [])
        return "ok" if results_in(prompt) else [call("abs", x=1), call("work", fate=fate), *more]

    child = Agent("child", model=ScriptedModel(lambda prompt: ModelError("down")), mode="single_turn")
    agent = Agent(
        "a",
        model=ScriptedModel(script),
        tools=[abs, work],
        sub_agents=[child],
        memory=Window(messages=window),
    )
    runner = Runner(agent, store="memory", budget=Budget(tool_calls=5))
    for fate in fates:
        run_id = await runner.start(fate, session="s")
        if fate == "cancel":
            await eventually(lambda: hanging)
            await runner.cancel(run_id)
            hanging.clear()
        await runner.resume(run_id)
    for request in await runner.inbox():
        assert (await runner.answer(request.id, True)).output == "ok"
    assert (await runner.run("ok", session="s")).output == "ok"


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Budget(tokens=-1), "0 or more"),
        (lambda: Budget(cost="1"), "must be a number"),
        (lambda: Agent("a", budget=5), "given as Budget"),
        (lambda: Agent("a", on_stop="last"), "takes LastAnswer"),
        (lambda: Agent("a", on_stop=[LastAnswer(), AskPerson()]), "only one of"),
        (
            lambda: Agent("a", sub_agents=[Agent("b", budget=Budget(tokens=1))]),
            "shares the conversation of a",
        ),
    ],
)
def test_faulty_limits_are_refused_when_built(build, words):
    with pytest.raises(CallboardError, match=words):
        build()


async def test_an_instruction_during_the_last_model_call_gets_a_turn_that_a_replay_keeps(runner_for):
    @tool(approval=True)
    def send():
        return "sent"

    async def script(prompt):
        if prompt.messages[-1].text == "go":
            await runner.instruct(await stored(runner).keyed("desk", "k"), "Send it too")
            return "Written."
        return call("send") if prompt.messages[-1].text == "Send it too" else "Sent."

    runner = runner_for(desk := Agent("desk", model=ScriptedModel(script), tools=[send]))
    waiting = await runner.run("go", key="k")
    result = await runner_for(desk).answer(waiting.requests[0].id, True)
    assert (result.output, len(desk.model.prompts)) == ("Sent.", 3)
