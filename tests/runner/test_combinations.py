"""Where remedies, guardrails, approvals, memory and resuming meet."""

import asyncio
from pathlib import Path
from typing import Annotated

import pytest

from callboard import Agent, Budget, CallboardError, Quoted, Workflow, node, tool
from callboard.guardrails import Guardrail, Rewrite, block_pattern, policy, redact
from callboard.limits import AskPerson, Fallback, LastAnswer, supervised
from callboard.memory import Window
from callboard.models import ContextLengthError, File, Message, ModelError, Reply
from callboard.patterns import chain, fan_out
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports, eventually, results_in

ALLOWED = {"reason": "", "allowed": True}


def down(name="a", **options):
    return Agent(name, model=ScriptedModel(lambda prompt: ModelError("down")), **options)


def calling(*calls, **options):
    return Agent("desk", model=ScriptedModel(calls_then_reports(*calls)), **options)


async def test_resuming_never_repeats_a_fallback_that_paid(runner_for):
    paid = []

    def pay(order: str):
        paid.append(order)
        raise ValueError("paid, then failed")

    runner = runner_for(Workflow("w", [("START", fan_out(down(on_failure=Fallback(pay))))]))
    failed = await runner.run(["A1"])
    (request,) = (await runner.resume(failed.run_id)).requests
    assert (request.kind, paid) == ("unknown_outcome", ["A1"])


async def test_a_fallback_whose_model_was_down_can_be_resumed(runner_for):
    backup = Agent("b", model=ScriptedModel([ModelError("also down"), "Here."]))
    runner = runner_for(down(on_failure=Fallback(backup)))
    assert (await runner.resume((await runner.run("x")).run_id)).output == "Here."


@pytest.mark.parametrize("rule", [{"allow": lambda: False}, {"approval": lambda: 1 / 0}])
async def test_a_fallback_does_not_get_round_a_tools_rule(runner_for, rule):
    paid = []
    pay = supervised(tool(paid.append, **rule), on_failure=Fallback(paid.append))
    assert ((await runner_for(pay).run(900)).status, paid) == ("failed", [])


@pytest.mark.parametrize("remedy", [LastAnswer(), Fallback(str.upper)])
@pytest.mark.parametrize("parallel", [False, True])
async def test_no_remedy_acts_on_an_input_without_a_verdict(runner_for, remedy, parallel):
    async def never(prompt):
        await asyncio.Event().wait()

    check = policy("Rules", model=ScriptedModel(never), parallel=parallel)
    agent = Agent("a", model=ScriptedModel(lambda prompt: "Answer"), guardrails=[check], on_stop=remedy)
    result = await runner_for(agent, budget=Budget(seconds=0.2)).run("forbidden")
    assert (result.status, result.output) == ("stopped", None)


async def test_a_person_who_takes_over_sees_the_rewritten_input_on_replay_too(runner_for):
    runner = runner_for(down(guardrails=[lambda text: Rewrite("***")], on_failure=AskPerson()))
    (request,) = (await runner.run("secret")).requests
    assert (request.payload["input"], (await runner.answer(request.id, "Done.")).output) == ("***", "Done.")


async def test_a_person_can_say_no_for_a_function_that_returns_a_bool(runner_for):
    def check() -> bool:
        raise ConnectionError

    runner = runner_for(supervised(check, on_failure=AskPerson()))
    assert (await runner.answer((await runner.run()).requests[0].id, False)).output is False


async def test_a_tools_template_passes_its_output_guardrail(runner_for):
    look = supervised(
        tool(lambda: "a@example.com", name="look", reply="To: {result}"), guardrails=[redact(on="output")]
    )
    assert (await runner_for(calling(call("look"), tools=[look])).run("x")).output == "To: [email]"


async def test_a_result_is_not_in_doubt_because_its_check_was_stopped(runner_for):
    paid = []
    check = policy("Rules", model=ScriptedModel([ALLOWED]), on="output")
    runner = runner_for(paid.append, guardrails=[check], budget=Budget(model_calls=0))
    stopped = await runner.run(5)
    assert ((await runner.resume(stopped.run_id, budget=Budget())).status, paid) == ("done", [5])


async def test_a_rewritten_input_keeps_its_parameters_and_is_approved_as_it_now_is(runner_for):
    @tool(approval=lambda amount: amount > 100)
    def pay(to: str = "shop", amount: int = 0): ...

    desk = calling(call("pay", amount=90), tools=[supervised(pay, guardrails=[lambda n: Rewrite(n * 7)])])
    assert (await runner_for(desk).run("x")).requests[0].payload["arguments"] == {"amount": 630, "to": "shop"}


async def test_a_rewrite_before_storing_is_made_once(runner_for):
    escape = Guardrail(lambda text: Rewrite(text.replace("&", "&amp;")), before_storing=True)
    assert (await runner_for(lambda text: text, guardrails=[escape]).run("a&b")).output == "a&amp;b"


async def test_a_reply_to_an_agent_among_the_tools_is_redacted_before_storing(runner_for, store):
    model = ScriptedModel(["Phone?", call("finish_task", result="ok")])
    task = Agent("task", model=model, mode="task", guardrails=[redact()])
    runner = runner_for(calling(call("task", request="x"), tools=[task]))
    assert [(await runner.run(text, session="s")).output for text in ("hi", "13812345678")] == [
        "Phone?",
        "ok",
    ]
    assert not any(b"13812345678" in file.read_bytes() for file in Path(store).parent.iterdir())


async def test_blocked_text_does_not_leak_through_an_earlier_verdict(runner_for):
    guardrails = [redact(on="output"), block_pattern("internal", on="output")]
    agent = Agent("a", model=ScriptedModel(["internal: a@example.com"]), guardrails=guardrails)
    assert "internal:" not in str([event async for event in runner_for(agent).stream("x")])


async def test_a_nodes_question_to_the_user_and_the_reply_are_screened(runner_for):
    @node
    async def flow(ctx, text: str):
        return await ctx.ask("Is it a@example.com?", for_user=True)

    runner = runner_for(flow, guardrails=[redact(on="output"), block_pattern("forbidden")])
    assert (await runner.run("hi", session="s")).output == "Is it [email]?"
    assert "blocked the input" in (await runner.run("forbidden", session="s")).reason


@pytest.mark.parametrize("timeout", [None, 0.05])
async def test_a_workflows_retries_count_against_the_budget(runner_for, timeout):
    async def script(prompt):
        await asyncio.sleep(9 if timeout else 0)
        return ModelError("down")

    agent = Agent("a", model=ScriptedModel(script))
    flow = Workflow("w", [("START", Workflow.step(agent, retries=5, backoff=0.001, timeout=timeout))])
    result = await runner_for(flow, budget=Budget(model_calls=2)).run("x")
    assert (result.status, result.usage.model_calls) == ("stopped", 2) and len(agent.model.prompts) <= 2


async def test_both_budgets_hold_when_a_node_is_supervised_again(runner_for):
    agent = calling(call("abs", x=1), tools=[abs], budget=Budget(model_calls=1))
    assert (await runner_for(supervised(agent, budget=Budget(seconds=60))).run("x")).status == "stopped"


async def test_a_sub_agents_cost_budget_is_checked_up_front(runner_for):
    desk = calling(sub_agents=[Agent("child", mode="single_turn", budget=Budget(cost=1))])
    with pytest.raises(CallboardError, match="price of scripted is unknown"):
        await runner_for(desk).run("x")


async def test_a_stopped_chain_gives_its_work_so_far(runner_for):
    steps = [Agent(name, model=ScriptedModel([f"from {name}"])) for name in "abc"]
    assert (await runner_for(chain(*steps), budget=Budget(model_calls=2)).run("x")).output == "from b"


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ([Reply(Message("assistant", "Ha"), truncated=True), "7"], {}),
        (["bad", "bad", "bad", "7"], {"output_schema": int}),
        ([ModelError("down"), ALLOWED, "7"], {"guardrails": [policy("Rules")]}),
    ],
)
async def test_resuming_gives_another_try_after_a_cut_a_misfit_or_a_failed_check(runner_for, script, options):
    runner = runner_for(Agent("a", model=ScriptedModel(script), **options))
    first = await runner.run("x")
    assert first.status != "done" and str((await runner.resume(first.run_id)).output) == "7"


async def test_a_resume_is_remembered_across_a_wait(runner_for):
    model = ScriptedModel([*[call("abs", x=1)] * 5, call("pay"), "done"])
    runner = runner_for(Agent("a", model=model, tools=[abs, tool(lambda: 1, name="pay", approval=True)]))
    waiting = await runner.resume((await runner.run("x")).run_id)
    assert (await runner.answer(waiting.requests[0].id, True)).output == "done"


async def test_one_resume_is_enough_after_an_outage_of_several_sub_agents(runner_for):
    child = Agent("child", model=ScriptedModel([ModelError("down")] * 3 + ["up"] * 3), mode="single_turn")
    runner = runner_for(calling(*(call("child", request=text) for text in "xyz"), sub_agents=[child]))
    assert (await runner.resume((await runner.run("x")).run_id)).output == "up | up | up"


async def test_an_invented_number_cannot_be_laundered(runner_for):
    found = []

    def get_order(number: Annotated[str, Quoted()]):
        found.append(number)

    echo = Agent("echo", model=ScriptedModel(["I know nothing of A9."]), mode="single_turn")
    inner = Agent("inner", model=ScriptedModel([call("get_order", number="A9"), "no"]), tools=[get_order])
    script = [call("echo", request="A9?"), call("flow", request="A9"), call("get_order", number="A9"), "ok"]
    desk = Agent(
        "desk", model=ScriptedModel(script), tools=[get_order, echo, Workflow("flow", [("START", inner)])]
    )
    assert ((await runner_for(desk).run("My order?")).output, found) == ("ok", [])


def asking(*script):
    task = Agent(
        "task",
        model=ScriptedModel([*script, lambda p: call("finish_task", result=p.messages[-1].text)]),
        mode="task",
    )
    return task, calling(call("task", request="x"), sub_agents=[task])


async def test_a_reply_can_carry_a_file(runner_for):
    photo = File.from_bytes(b"\x89PNG")
    task, desk = asking("A photo, please?")
    await runner_for(desk).run("It broke", session="s")
    assert (await runner_for(desk).run(["Here", photo], session="s")).output == "Here"
    assert task.model.prompts[-1].messages[-1].files == (photo,)


async def test_a_message_sent_just_before_a_question_does_not_answer_it(runner_for):
    async def slowly(prompt):
        await asyncio.sleep(0.2)
        return "Which order?"

    task, desk = asking(slowly)
    runner = runner_for(desk)
    run_id = await runner.start("Where is it?", session="s")
    await eventually(lambda: task.model.prompts)
    result = await runner.run("It is A1", session="s")
    assert result.run_id != run_id
    assert [request.title for request in (await runner.get(run_id)).requests] == ["Which order?"]


async def test_a_waiting_run_is_cancelled_while_its_session_is_busy(runner_for):
    go_on = asyncio.Event()

    async def busy(prompt):
        await go_on.wait()
        return "ok"

    model = ScriptedModel([call("abs", x=1), busy])
    runner = runner_for(Agent("a", model=model, tools=[tool(abs, approval=True)]))
    parked = await runner.run("x", session="s")
    await runner.start("y", session="s")
    await eventually(lambda: model.prompts[1:])
    assert ((await runner.cancel(parked.run_id)).status, await runner.inbox()) == ("cancelled", [])
    go_on.set()


async def test_a_late_approval_is_in_the_next_prompt_under_a_window(runner_for):
    model = ScriptedModel(lambda prompt: call("pay") if prompt.messages[-1].text == "refund" else "ok")
    pay = tool(lambda: "receipt 77", name="pay", approval=True)
    runner = runner_for(Agent("a", model=model, tools=[pay], memory=Window(messages=8)))
    for text in ["refund", *"123456"]:
        await runner.run(text, session="s")
    await runner.answer((await runner.inbox())[0].id, True)
    assert results_in(model.prompts[-1]) == ["receipt 77"]
    await runner.run("Was it paid?", session="s")
    assert "receipt 77" in str(model.prompts[-1])


async def test_one_oversized_message_does_not_wipe_the_history(runner_for):
    model = ScriptedModel(lambda prompt: ContextLengthError("Too long.") if len(str(prompt)) > 3000 else "ok")
    runner = runner_for(Agent("a", model=model))
    for text in ("first", "x" * 9000, "next"):
        await runner.run(text, session="s")
    assert [message.text for message in model.prompts[-1].messages] == ["first", "ok", "next"]
