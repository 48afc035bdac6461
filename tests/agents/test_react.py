import gzip
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from callboard import Agent, Runner
from callboard.models import Message, Reply
from callboard.stores import open_store
from callboard.testing import ScriptedModel
from callboard.trace import trace
from tests.helpers import ROOT

FEVER = ROOT.parent / "shared" / "data" / "react-fever.jsonl.gz"


async def react(*script, **options):
    """The calls that were made, the prompts that were sent, and the result."""
    calls = []

    def search(entity: str) -> str:
        """Look something up."""
        calls.append(entity)
        return f"About {entity}"

    def add(a: int, b: int) -> int:
        calls.append((a, b))
        return a + b

    model = ScriptedModel(script)
    result = await Runner(
        Agent("a", model=model, protocol="react", tools=[search, add], **options), store="memory"
    ).run("Q")
    return calls, model.prompts, result


@pytest.mark.parametrize(
    "step",
    [
        'Thought: Look.\nAction: {"tool_name": "search", "parameters": {"entity": "杭州，西湖"}}',
        'Thought: Look.\n\nAction:\n\n```json\n{\n"tool_name": "search",\n'
        '"parameters": {"entity": "杭州，西湖"}\n}\n```\nDone.',
        '```\nThought: Look.\nAction: {"tool_name": "Search", "parameters": {"entity": "杭州，西湖"}}\n```',
        "思考：Look.\n行动：｛“tool_name”：“search”，“parameters”：｛“entity”：“杭州，西湖”｝｝",
        '**Thought:** Look.\n**Action:** {"tool_name"："search"，"parameters"：{"entity"："杭州，西湖"}}',
        'Look.\n```json\n{"tool_name": "search", "parameters": {"entity": "杭州，西湖"}}\n```',
        "Thought 1: Look.\nAction 1: Search[杭州，西湖]",
        "Thought 1: Look. Action 1: SEARCH[杭州，西湖]",
        "Thought 1：Look.\nAction 1：`search【杭州，西湖】`",
        "Thought 1: Look.\nAction 1: Search[杭州，西湖]\nObservation 1: Made up [sic]\n"
        "Thought 2: So.\nAction 2: Finish[wrong]",
    ],
)
async def test_every_form_of_a_step_is_read(step):
    calls, prompts, result = await react(step, "Thought: Known.\nAction: Finish[Right]")
    assert (calls, result.output) == (["杭州，西湖"], "Right")
    assert prompts[1].messages[-1].text == "Observation: About 杭州，西湖"
    assert "Made up" not in str(prompts[1]) and not prompts[1].tools
    assert '- search: Look something up. Parameters: {"entity": string}' in prompts[0].system


@pytest.mark.parametrize(
    ("step", "told"),
    [
        ("I think it is true.", "No action could be read"),
        ("", "No action could be read"),
        ("Observation: it is true\nAction: Finish[yes]", "No action could be read"),
        ('Action: {"tool_name": "search", "parameters": {"entity": "x"', "No action could be read"),
        ("Action: Search[x] on another site", "No action could be read"),
        ("Action: Add[1, 2]", "No action could be read"),
        ("Action: Login[me]", "no tool named 'Login'"),
        ('Action: {"tool_name": "add", "parameters": {"a": 1}}', "b: Field required"),
    ],
)
async def test_a_faulty_action_gets_a_corrective_observation(step, told):
    calls, prompts, result = await react(step, "Final Answer: fine")
    observation = prompts[1].messages[-1].text
    assert (calls, result.output) == ([], "fine")
    assert observation.startswith("Observation: Error") and told in observation


async def test_an_answer_may_have_lines_and_brackets():
    assert (await react("Action: Finish[See [1]\nand [2]]"))[2].output == "See [1]\nand [2]"


async def test_only_a_cut_through_the_action_counts_as_truncation():
    cut = [
        Reply(Message("assistant", text), truncated=True)
        for text in ("Action: Search[a", "Action: Search[b]\nObservation: bl")
    ]
    calls, prompts, _ = await react(*cut, "Action: Finish[ok]")
    assert calls == ["b"] and "output token limit" in prompts[1].messages[-1].text


class Verdict(BaseModel):
    stars: int


@pytest.mark.parametrize("mode", ["chat", "task"])
@pytest.mark.parametrize("parameters", ['{"answer": {"stars": 4}}', '{"stars": 4}'])
async def test_finish_gives_typed_output(mode, parameters):
    step = f'Action: {{"tool_name": "finish", "parameters": {parameters}}}'
    assert (await react(step, mode=mode, output_schema=Verdict))[2].output == Verdict(stars=4)


async def test_a_task_agent_can_ask_the_user():
    result = (await react("Action: ask_user[Which city?]", mode="task"))[2]
    assert (result.status, result.output) == ("waiting", "Which city?")


async def test_thoughts_are_in_the_trace_and_not_in_the_stream():
    store = open_store("memory")
    model = ScriptedModel(["Thought: 先查一下。\nAction: abs[-1]", "Thought: 好了。\nAction: finish[答案]"])
    events = [
        event
        async for event in Runner(Agent("a", model=model, protocol="react", tools=[abs]), store=store).stream(
            "Q"
        )
    ]
    assert [event.data["text"] for event in events if event.kind == "text"] == ["答案"]
    (root,) = await trace(store, await store.run(events[0].run_id))
    calls = [span for span in root.children if span.type == "model"]
    assert [span.data["output"]["reasoning"] for span in calls] == ["先查一下。", "好了。"]
    assert calls[0].prompt.system == model.prompts[0].system


PIECES = [
    "Action:",
    "Thought 1:",
    "Observation:",
    "\n",
    "{",
    "}",
    "[",
    "]",
    "“",
    "”",
    '"',
    "：",
    "```",
    "finish",
    '"tool_name":',
    '"parameters":',
    "1",
    "\\",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=25).map("".join))
async def test_no_text_breaks_the_loop(text):
    assert (await react(text, "Action: Finish[ok]"))[2].status == "done"


@pytest.mark.skipif(not FEVER.exists(), reason="the outside test data is not beside this checkout")
async def test_the_papers_own_episodes_replay():
    with gzip.open(FEVER, "rt", encoding="utf-8") as file:
        episodes = [json.loads(line) for line in file]
    stopped = 0
    for episode in episodes:
        result, made = await replay(episode)
        actions = (
            re.fullmatch(r"(Search|Lookup)\[(.*)\]", step["action"].strip()) for step in episode["steps"]
        )
        recorded = [(action[1].lower(), action[2]) for action in actions if action]
        if episode["answer"]:
            assert (result.status, result.output, made) == ("done", episode["answer"], recorded)
        else:
            assert result.status == "stopped" and made == recorded[: len(made)]
            stopped += 1
    assert 0 < stopped < len(episodes)


async def replay(episode):
    model, made = ScriptedModel([step["model"] for step in episode["steps"]]), []

    def observe(tool, argument):
        made.append((tool, argument))
        return episode["steps"][len(model.prompts) - 1]["observation"]

    async def search(entity: str):
        return observe("search", entity)

    async def lookup(keyword: str):
        return observe("lookup", keyword)

    agent = Agent("fever", model=model, protocol="react", tools=[search, lookup], max_turns=7)
    return await Runner(agent, store="memory").run(episode["claim"]), made
