import os

import pytest
from pydantic import BaseModel

from callboard import Agent, Budget, CallboardError, Context, node
from callboard.models import File, Message, Reply
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports


class Verdict(BaseModel):
    stars: int


class Review(BaseModel):
    text: str


async def test_plain_streamed_and_resumed_runs_send_the_same_prompts(runner_for):
    def build():
        return Agent("a", model=ScriptedModel(calls_then_reports(call("abs", x=-2))), tools=[abs])

    plain, streamed, resumed = build(), build(), build()
    await runner_for(plain).run("go")
    events = [event async for event in runner_for(streamed).stream("go")]
    stopped = await runner_for(resumed, budget=Budget(model_calls=1)).run("go")
    await runner_for(resumed).resume(stopped.run_id, budget=Budget())
    assert plain.model.prompts == streamed.model.prompts == resumed.model.prompts
    assert "".join(e.data["text"] for e in events if e.kind == "text") == events[-1].result.output == "2"
    assert [e.seq for e in events] == sorted(e.seq for e in events)
    assert [e.result is not None for e in events] == [False] * (len(events) - 1) + [True]


async def test_typed_output_is_validated_and_asked_for_again(runner_for):
    model = ScriptedModel(["five stars", {"stars": "many"}, {"stars": 5}])
    agent = Agent("a", model=model, input_schema=Review, output_schema=Verdict)
    result = await runner_for(agent).run(Review(text="很好"))
    assert result.output == (await runner_for(agent).get(result.run_id)).output == Verdict(stars=5)
    assert model.prompts[0].messages[0].text == '{"text":"很好"}'
    assert model.prompts[0].output_schema["required"] == ["stars"]
    assert "stars: Input should be a valid integer" in model.prompts[2].messages[-1].text


@pytest.mark.parametrize(
    ("mode", "reply"), [("chat", "no"), ("task", call("finish_task", stars="x")), ("task", "")]
)
async def test_retries_for_a_typed_output_are_bounded(runner_for, mode, reply):
    agent = Agent("a", model=ScriptedModel(lambda prompt: reply), mode=mode, output_schema=Verdict)
    result = await runner_for(agent).run("x")
    assert (result.status, result.usage.model_calls) == ("failed", 3)


async def test_an_output_type_without_fields_is_wrapped_for_finish_task(runner_for):
    model = ScriptedModel([call("finish_task", result=[1, "2"])])
    assert (
        await runner_for(Agent("a", model=model, mode="task", output_schema=list[int])).run("x")
    ).output == [1, 2]


async def test_input_that_does_not_fit_is_refused_before_any_run(runner_for):
    with pytest.raises(CallboardError, match="input_schema of a: text: Field required"):
        await runner_for(Agent("a", model=ScriptedModel([]), input_schema=Review)).run({})


@pytest.mark.parametrize(
    ("options", "budget", "calls"),
    [({}, None, 25), ({"max_turns": 3}, None, 3), ({}, Budget(model_calls=40), 40)],
)
async def test_a_model_that_never_stops_is_stopped_with_its_work(runner_for, options, budget, calls):
    model = ScriptedModel(lambda prompt: call("abs", x=-len(prompt.messages)))
    result = await runner_for(Agent("a", model=model, tools=[abs], **options), budget=budget).run("go")
    assert (result.status, result.usage.model_calls, result.output) == ("stopped", calls, 2 * calls - 1)
    assert str(calls) in result.reason


async def test_text_that_was_cut_off_is_not_passed_off_as_whole(runner_for):
    model = ScriptedModel([Reply(Message("assistant", "Once upon"), truncated=True)])
    result = await runner_for(Agent("a", model=model)).run("go")
    assert (result.status, result.output) == (
        "stopped",
        "Once upon",
    ) and "output token limit" in result.reason


async def test_an_instruction_can_be_a_function_of_the_context(runner_for):
    def upgrade(ctx: Context):
        ctx.state["tier"] = "gold"

    model = ScriptedModel([call("upgrade"), "ok"])
    agent = Agent(
        "a", model=model, tools=[upgrade], instruction=lambda c: f"{c.user} is {c.state.get('tier')}"
    )
    await runner_for(agent).run("go", user="u1")
    assert [prompt.system for prompt in model.prompts] == ["u1 is None", "u1 is gold"]


async def test_a_call_written_as_prose_is_not_an_execution(runner_for):
    agent = Agent("a", model=ScriptedModel(["Action: abs(-1)\nObservation: 1"]), tools=[abs])
    assert (await runner_for(agent).run("go")).usage.tool_calls == 0


async def test_an_agent_called_by_code_sees_only_its_input(runner_for):
    model = ScriptedModel(lambda prompt: f"{len(prompt.messages)}:{prompt.messages[0].text}")
    agent = Agent("a")

    @node
    async def flow(ctx, text: str):
        return await ctx.call(agent, await ctx.call(agent, text))

    runner = runner_for(flow, model=model)
    assert [(await runner.run("x", session="s")).output for _ in range(2)] == ["1:1:x"] * 2


async def test_usage_is_summed_once_per_call_and_unknown_is_not_zero(runner_for):
    model = ScriptedModel(
        [
            call("child", request="1"),
            "a",
            call("child", request="2"),
            "b",
            "done",
            Reply(Message("assistant", "?")),
        ]
    )
    runner = runner_for(Agent("desk", model=model, sub_agents=[Agent("child", mode="single_turn")]))
    events = [event async for event in runner.stream("go")]
    usage = events[-1].result.usage
    assert (usage.model_calls, usage.tool_calls) == (5, 2)
    assert usage.input_tokens == sum(e.data["usage"]["input_tokens"] for e in events if "usage" in e.data)
    second = (await runner.run("again")).usage
    assert (second.model_calls, second.input_tokens, second.cost) == (1, None, None)


@pytest.mark.parametrize("shape", ["one run", "one session"])
async def test_storage_grows_in_line_with_the_turns(runner_for, tmp_path, shape):
    def fetch(page: int) -> str:
        return os.urandom(500).hex()

    async def size_after(turns):
        per_run = turns if shape == "one run" else 1
        script = [*(call("fetch", page=page) for page in range(per_run)), "done"] * (turns // per_run)
        agent = Agent("a", model=ScriptedModel(script), tools=[fetch])
        async with runner_for(
            agent, store=tmp_path / f"{turns}.db", budget=Budget(model_calls=999)
        ) as runner:
            for _ in range(turns // per_run):
                assert (await runner.run("go", session="s")).status == "done"
        return (tmp_path / f"{turns}.db").stat().st_size

    small, large = await size_after(100), await size_after(200)
    assert large < 2.1 * small
    assert shape != "one run" or large < 2.5 * 200 * 1000


async def test_a_message_can_carry_files(runner_for):
    picture = File.from_bytes(b"\x89PNG screenshot", "屏幕.png")
    agent = Agent("a", model=ScriptedModel(["A bug.", "Red."]))
    await runner_for(agent).run(["What is this?", picture], session="s")
    await runner_for(agent).run("Which colour?", session="s")
    assert agent.model.prompts[-1].messages[0] == Message("user", "What is this?", files=(picture,))
