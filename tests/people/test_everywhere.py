"""The approval scenarios, for each mode of a sub-agent and for workflow steps. Each call is a restart."""

import asyncio

import pytest

from callboard import Agent, CallboardError, Join, Workflow, node, tool
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports, eventually, stored


class Scene:
    def __init__(self, place, runner_for):
        self.place, self.runner_for, self.ran = place, runner_for, []
        self.may_finish = asyncio.Event()
        self.may_finish.set()

    def effect(self, name):
        async def work() -> None:
            self.ran.append(name)
            await self.may_finish.wait()

        return tool(work, name=name, approval=name.startswith("pay"))

    def plan(self, *turns):
        """Each turn names the effects that are called together."""
        self.turns = [[self.effect(name) for name in turn.split()] for turn in turns]

    @property
    def runner(self):
        return self.runner_for(self._workflow() if self.place == "workflow" else self._team())

    def _workflow(self):
        steps = []
        for number, turn in enumerate(self.turns):
            steps += [tuple(turn), Join(f"join{number}")] if turn[1:] else turn
        return Workflow(name="flow", edges=[("START", *steps)])

    def _team(self):
        def script(prompt):
            made = {one.name for message in prompt.messages for one in message.calls}
            if prompt.messages[-1].text == "true":
                return "Still waiting."
            if turn := next((turn for turn in self.turns if turn[0].name not in made), None):
                return [call(effect.name) for effect in turn]
            return call("finish_task", result="done") if self.place == "task" else "done"

        def lead(prompt):
            said = prompt.messages[-1].text
            return (
                "Still waiting." if said == "true" else calls_then_reports(call("clerk", request="x"))(prompt)
            )

        tools = [effect for turn in self.turns for effect in turn]
        clerk = Agent("clerk", model=ScriptedModel(script), mode=self.place, tools=tools)
        return Agent("desk", model=ScriptedModel(lead), sub_agents=[clerk])


@pytest.fixture(params=["chat", "task", "single_turn", "workflow"])
def scene(request, runner_for):
    return Scene(request.param, runner_for)


async def test_work_before_a_pause_is_not_repeated_however_often_it_pauses(scene):
    scene.plan("count", "pay1", "pay2", "pay3")
    result = await scene.runner.run("go")
    for _ in range(3):
        (request,) = await scene.runner.inbox()
        result = await scene.runner.answer(request.id, True)
    assert (result.status, scene.ran) == ("done", ["count", "pay1", "pay2", "pay3"])


async def test_parallel_approvals_are_shown_together_and_answered_apart(scene):
    scene.plan("pay1 pay2 pay3")
    first, second, third = (await scene.runner.run("go")).requests
    await scene.runner.answer(third.id, True)
    assert (await scene.runner.answer(first.id, True)).requests == [second]
    await scene.runner.answer(second.id, False)
    assert scene.ran == ["pay3", "pay1"]


async def test_a_receipt_does_not_overtake_its_payment(scene):
    scene.plan(*(["pay", "receipt"] if scene.place == "workflow" else ["pay receipt"]))
    (request,) = (await scene.runner.run("go")).requests
    assert scene.ran == []
    await scene.runner.answer(request.id, True)
    assert scene.ran == ["pay", "receipt"]


async def test_a_wrong_or_repeated_answer_decides_nothing(scene):
    scene.plan("pay1", "pay2")
    (first,) = (await scene.runner.run("go")).requests
    with pytest.raises(CallboardError, match="still open"):
        await scene.runner.answer(first.id, "maybe")
    (second,) = (await scene.runner.answer(first.id, True)).requests
    with pytest.raises(CallboardError, match="already answered"):
        await scene.runner.answer(first.id, True)
    assert (await scene.runner.inbox(), scene.ran) == ([second], ["pay1"])


async def test_a_message_neither_approves_nor_restarts_the_waiting_run(scene):
    scene.plan("pay")
    waiting = await scene.runner.run("go", session="s")
    assert (await scene.runner.run("true", session="s")).run_id != waiting.run_id
    waiting.requests[0].said_since.append("true")
    assert (await scene.runner.get(waiting.run_id), scene.ran) == (waiting, [])


async def test_a_second_approver_is_refused_while_the_action_runs(scene):
    scene.plan("pay")
    (request,) = (await scene.runner.run("go")).requests
    scene.may_finish.clear()
    first = asyncio.create_task(scene.runner.answer(request.id, True))
    await eventually(lambda: scene.ran)
    with pytest.raises(CallboardError, match="already answered"):
        await scene.runner.answer(request.id, True)
    scene.may_finish.set()
    assert ((await first).status, scene.ran) == ("done", ["pay"])


async def test_who_answered_and_when_is_in_the_journal(runner_for):
    @node
    async def gate(ctx):
        return await ctx.ask("ok?", bool)

    runner = runner_for(gate, clock=lambda: 1234.0)
    (request,) = (await runner.run()).requests
    await runner.answer(request.id, True, by="主管")
    (entry,) = [entry for entry in await stored(runner).entries(request.run_id) if entry.kind == "answer"]
    assert (entry.data["by"], entry.data["at"]) == ("主管", 1234.0)
