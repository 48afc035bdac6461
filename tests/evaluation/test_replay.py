import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import Agent, CallboardError, Context, Workflow, node
from callboard.evaluation import evaluate, record
from callboard.evaluation.reading import as_yaml, read_yaml
from callboard.patterns import vote
from callboard.testing import FakeClock, ScriptedModel, call
from tests.evaluation.apps import problems, shop, ticket


@pytest.fixture(params=["cases.yaml", "cases.jsonl"])
async def recorded(request, tmp_path, store, runner_for):
    runner = runner_for(shop([]))
    for message in ("break", "你好", "order", "007"):
        await runner.run(message, session="s", user="安")
    result = await runner.run("refund 500", session="s", user="安")
    await runner.answer(result.requests[0].id, True, by="boss")
    await runner.run("later", session="s", user="安")
    await record(result.run_id, store=store, out=tmp_path / request.param)
    return tmp_path / request.param


async def test_a_replay_calls_no_model_and_pays_nothing(recorded):
    app = shop(paid := [])
    report = await evaluate(app, recorded, replay=True)
    report.check()
    assert (report.attempts[0].output, report.attempts[0].notes) == ("Paid 500.", [])
    assert paid == app.model.prompts == app.sub_agents[0].model.prompts == []
    (await evaluate(dataclasses.replace(app, model=None), recorded, replay=True, live=["refund"])).check()
    assert paid == [500]


async def test_a_replay_says_where_behaviour_differs(recorded):
    async def differences(app, **options):
        return problems(await evaluate(app, recorded, replay=True, **options))[0]

    assert await differences(shop([], wording="Sent {result}.")) == [
        'run 4: desk/turn:1/refund: the reply was "Paid 500.", and is now "Sent 500."',
        'run 4: the output was "Paid 500.", and is now "Sent 500."',
    ]
    unguarded = await differences(shop([], limit=1000))
    assert unguarded[0] == "run 4: desk/turn:1/refund (approval) no longer happens"
    changed = await differences(shop([]), replace={"refund": 1})
    assert changed[0] == "run 4: desk/turn:1/refund: the result was 500, and is now 1"
    without = await differences(dataclasses.replace(shop([]), tools=[]))
    assert "run 4: desk/turn:2/model is new" in without


async def test_a_changed_instruction_is_noted(recorded):
    report = await evaluate(shop([], instruction="Be brief."), recorded, replay=True)
    report.check()
    assert "The instruction at desk/turn:1/model changed since the recording" in str(report)


async def test_a_recorded_case_also_runs_live(store, runner_for):
    runner = runner_for(shop([]))
    await runner.run("order", session="s")
    case = await record((await runner.run("A1", session="s")).run_id, store=store, name="lookup")
    assert {key: value for key, value in case.items() if key != "recording"} == {
        "name": "lookup",
        "turns": [{"input": "order"}, {"input": "A1"}],
        "expected": "Result: A1 shipped",
        "status": "done",
        "agent": "orders",
    }
    (await evaluate(shop([]), [case])).check()


async def test_a_procedure_is_recorded_with_its_events_and_timers(store, runner_for):
    runner = runner_for(ticket([]), clock=(clock := FakeClock()))
    run_id = (await runner.run({"user": "安"})).run_id
    clock.advance(hours=60)  # one reminder makes up for two
    await runner.run_due()
    clock.advance(hours=1)
    await runner.send(run_id, "resolved", {"note": "ok"}, by="li")
    clock.advance(hours=73)
    await runner.run_due()
    case = await record(run_id, store=store)
    assert case["turns"][1:] == [
        {"wait": 60 * 3600},
        {"wait": 3600},
        {"event": "resolved", "data": {"note": "ok"}, "by": "li"},
        {"wait": 73 * 3600},
    ]
    (await evaluate(ticket(sent := []), [case], replay=True)).check()
    assert sent == []
    slower = await evaluate(ticket([], closes_after="96h"), [case], replay=True)
    assert 'the state was "CLOSED", and is now "RESOLVED"' in problems(slower)[0]


async def test_parallel_branches_get_their_own_replies_and_answers(store, runner_for):
    def app(script, suffix=""):
        writer = Agent("writer", model=ScriptedModel(script), protocol="native")

        @node
        async def one(topic: str, ctx: Context) -> str:
            return await ctx.call(writer, topic + suffix) + await ctx.ask(f"Add to {topic}?")

        @node
        async def fan(topics: list[str], ctx: Context) -> list[str]:
            return await ctx.map(one, topics)

        return fan

    runner = runner_for(app(lambda prompt: prompt.messages[-1].text.upper()))
    result = await runner.run(list("abcdef"))
    for request in reversed(result.requests):
        await runner.answer(request.id, request.title[-2])
    case = await record(result.run_id, store=store)
    assert case["expected"] == ["Aa", "Bb", "Cc", "Dd", "Ee", "Ff"]
    (await evaluate(app([]), [case], replay=True)).check()
    first = problems(await evaluate(app([], "!"), [case], replay=True))[0][0]
    assert first == 'fan/map:one/one/writer/input: the input was "a", and is now "a!"'


async def test_react_votes_and_failed_tools_replay(store, runner_for):
    def look(word: str) -> str:
        raise KeyError(word)

    def app(*script):
        react = Agent("react", model=ScriptedModel(script[:2]), tools=[look], protocol="react")
        return Workflow(
            name="flow", edges=[("START", react, vote(Agent("v", model=ScriptedModel(script[2:]))))]
        )

    action = 'Thought: t\nAction: {"tool_name": "look", "parameters": {"word": "x"}}'
    result = await runner_for(app(action, "Final Answer: none", "a", "b", "b")).run("go")
    case = await record(result.run_id, store=store)
    assert any("KeyError" in step.get("error", {}).get("text", "") for step in case["recording"])
    report = await evaluate(app(), [case], replay=True)
    report.check()
    assert (report.attempts[0].output, report.attempts[0].notes) == ("b", [])


async def test_recording_adds_to_a_file_and_never_damages_one(tmp_path, store, runner_for):
    run_id = (await runner_for(Agent("a", model=ScriptedModel([[call("x")], "no"]))).run("yes")).run_id
    file = tmp_path / "cases.yml"
    file.write_text("# Mine\n- {input: a, expected: b}", encoding="utf-8")
    case = await record(run_id, store=store, out=file)
    assert read_yaml(file.read_text(encoding="utf-8")) == [(2, {"input": "a", "expected": "b"}), (3, case)]
    file.write_text("[{input: a}]", encoding="utf-8")
    with pytest.raises(CallboardError, match="Name another file"):
        await record(run_id, store=store, out=file)
    assert file.read_text(encoding="utf-8") == "[{input: a}]"


TEXTS = st.text() | st.sampled_from(["no", "TRUE", "1e+3", "007", "~", "<<", "12:30", "2030-01-01", "1.50"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS | st.just("contains"), inner),
    max_leaves=8,
)


@settings(max_examples=150)
@given(VALUES)
def test_any_recorded_value_comes_back_from_yaml(value):
    assert read_yaml(as_yaml({"input": value})) == [(1, {"input": value})]
