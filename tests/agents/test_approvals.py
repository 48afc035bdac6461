import pytest

from callboard import Agent, node, tool
from callboard.testing import ScriptedModel, call
from tests.helpers import assert_paired, calls_then_reports, results_in


@pytest.fixture
def ran():
    return []


@pytest.fixture
def effect(ran):
    def make(name, **options):
        def work(amount: int = 0) -> str:
            ran.append(f"{name} {amount}")
            return ran[-1]

        return tool(work, name=name, **options)

    return make


def calling(*calls, **options):
    return Agent(options.pop("name", "desk"), model=ScriptedModel(calls_then_reports(*calls)), **options)


async def test_approvals_in_one_turn_are_shown_together_and_decided_apart(runner_for, effect, ran):
    agent = calling(*(call("pay", amount=n) for n in (1, 2, 3)), tools=[effect("pay", approval=True)])
    first, second, third = (await runner_for(agent).run("go")).requests
    await runner_for(agent).answer(third.id, True)
    result = await runner_for(agent).answer(first.id, False, reason="重复了")
    assert (result.requests, ran, len(agent.model.prompts)) == ([second], ["pay 3"], 1)
    told = (await runner_for(agent).answer(second.id, True)).output.split(" | ")
    assert "rejected" in told[0] and "重复了" in told[0] and told[1:] == ["pay 2", "pay 3"]


@pytest.mark.parametrize(
    "rule",
    [
        lambda amount: amount > 100,
        lambda arguments: arguments["amount"] > 100,
        lambda ctx, **a: a["amount"] > 100,
    ],
)
async def test_a_predicate_decides_which_calls_need_approval(runner_for, effect, ran, rule):
    agent = calling(call("pay"), call("pay", amount=500), tools=[effect("pay", approval=rule)])
    (request,) = (await runner_for(agent).run("go")).requests
    assert (request.kind, request.payload, ran) == (
        "approval",
        {"tool": "pay", "arguments": {"amount": 500}},
        ["pay 0"],
    )


async def test_a_predicate_that_fails_does_not_let_the_call_through(runner_for, effect, ran):
    agent = calling(call("pay"), tools=[effect("pay", approval=lambda amount: 1 / amount)])
    assert "ZeroDivisionError" in (await runner_for(agent).run("go")).output and ran == []


@pytest.mark.parametrize(("approved", "then"), [(True, ["pay 0", "receipt 0"]), (False, [])])
async def test_later_effects_do_not_overtake_an_approval(runner_for, effect, ran, approved, then):
    tools = [effect("log"), effect("pay", approval=True), effect("read", repeatable=True), effect("receipt")]
    agent = calling(*(call(t.name) for t in tools), tools=tools)
    waiting = await runner_for(agent).run("go")
    assert sorted(ran) == ["log 0", "read 0"]
    assert (await runner_for(agent).answer(waiting.requests[0].id, approved)).status == "done"
    assert ran[2:] == then


@pytest.mark.parametrize("place", ["root", "child", "step"])
@pytest.mark.parametrize("mode", ["chat", "task", "single_turn"])
async def test_every_mode_pauses_twice_and_restarts_in_every_place(runner_for, effect, ran, mode, place):
    def script(prompt):
        paid = [message.text for message in prompt.messages if message.text.startswith("pay ")]
        if len(paid) < 2:
            return call("pay", amount=len(paid))
        return call("finish_task", result="both paid") if mode == "task" else "both paid"

    def build():
        worker = Agent("worker", model=ScriptedModel(script), mode=mode, tools=[effect("pay", approval=True)])

        @node
        async def flow(ctx, text: str):
            return await ctx.call(worker, text)

        return {
            "root": worker,
            "step": flow,
            "child": calling(call("worker", request="x"), sub_agents=[worker]),
        }[place]

    result = await runner_for(build()).run("go")
    for _ in range(2):
        (request,) = await runner_for(build()).inbox()
        result = await runner_for(build()).answer(request.id, True)
    assert (result.status, result.output, ran) == ("done", "both paid", ["pay 0", "pay 1"])


async def test_one_child_called_twice_in_a_turn_pauses_twice(runner_for):
    def script(prompt):
        task, *rest = (message.text for message in prompt.messages)
        return call("finish_task", result=f"{task}={rest[-1]}") if rest else f"{task}?"

    child = Agent("child", model=ScriptedModel(script), mode="task")
    runner = runner_for(calling(call("child", request="a"), call("child", request="b"), sub_agents=[child]))
    assert [(await runner.run(text, session="s")).output for text in ("go", "1", "2")] == [
        "a?",
        "b?",
        "a=1 | b=2",
    ]


@pytest.mark.parametrize("mode", ["chat", "single_turn"])
async def test_a_hand_off_can_need_approval(runner_for, mode):
    def build():
        lawyer = Agent("lawyer", model=ScriptedModel(["Lawyer here."]), mode=mode, approval=True)
        return calling(call("lawyer", request="Advise"), sub_agents=[lawyer])

    (request,) = (await runner_for(build()).run("go")).requests
    assert (await runner_for(build()).answer(request.id, True)).output == "Lawyer here."


async def test_a_message_is_never_taken_as_an_approval(runner_for, effect, ran):
    model = ScriptedModel([call("pay", amount=9), "It is pending.", "Paid.", "Bye."])
    runner = runner_for(Agent("desk", model=model, tools=[effect("pay", approval=True)]))
    parked = await runner.run("Pay me", session="s")
    meanwhile = await runner.run("true", session="s")
    assert (meanwhile.run_id != parked.run_id, ran) == (True, [])
    assert "pending" in model.prompts[1].messages[2].text

    assert (await runner.answer(parked.requests[0].id, True)).output == "Paid."
    assert [m.text for m in model.prompts[2].messages] == ["Pay me", "", "pay 9"]  # its own history
    await runner.run("Thanks", session="s")
    assert [m.text for m in model.prompts[3].messages] == [
        "Pay me",
        "true",
        "It is pending.",
        "",
        "pay 9",
        "Paid.",
        "Thanks",
    ]
    for prompt in model.prompts:
        assert_paired(prompt)
    assert results_in(model.prompts[2]) == ran
