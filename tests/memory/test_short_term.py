import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import Agent, Budget, Context, Runner, tool
from callboard.memory import Relevant, Scratchpad, Summary, Window
from callboard.memory.tokens import estimate, estimate_message, pages
from callboard.models import ContextLengthError
from callboard.testing import ScriptedModel, call
from callboard.trace import trace
from tests.helpers import assert_paired, results_in, stored


def size(prompt):
    return estimate(prompt.system) + sum(map(estimate_message, prompt.messages))


def is_summary(prompt):
    return prompt.system.startswith("Update the summary")


def texts(prompt):
    return [message.text for message in prompt.messages if message.text]


def summarising(otherwise):
    """A summariser that keeps only what is marked as MUST, and a model for everything else."""

    def script(prompt):
        if is_summary(prompt):
            return " ".join(dict.fromkeys(re.findall(r"MUST\w+", prompt.messages[0].text))) or "Nothing."
        return otherwise(prompt)

    return ScriptedModel(script)


async def assert_trace_has_the_exact_prompts(runner, run_id, sent):
    def prompts(spans):
        for span in spans:
            yield from [span.prompt] if span.prompt else prompts(span.children)

    traced = list(prompts(await trace(stored(runner), await stored(runner).run(run_id))))
    assert traced and traced == sent[-len(traced) :]


async def test_a_requirement_survives_200_messages_and_restarts_at_a_steady_cost(runner_for):
    model, rows_read = summarising(lambda prompt: "好的，" + "我明白了。" * 10), []
    for number in range(1, 201):
        if number % 20 == 1:
            runner = runner_for(Agent("a", model=model, memory=Summary(tokens=2000)))
            read = stored(runner).conversation

            async def counting(*arguments, read=read):
                rows_read.append(len(rows := await read(*arguments)))
                return rows

            stored(runner).conversation = counting
        said = {1: "预算不能超过五千元。", 3: "MUSTbevegan"}.get(
            number, f"第 {number} 条：" + "随便聊聊。" * 10
        )
        result = await runner.run(said, session="s")
    assert "预算不能超过五千元。" in model.prompts[-1].system and "MUSTbevegan" in model.prompts[-1].system
    assert max(map(size, model.prompts)) <= 2000
    assert max(rows_read[100:]) <= max(rows_read[:100]) < 50
    assert len(model.prompts) < 240
    await assert_trace_has_the_exact_prompts(runner, result.run_id, model.prompts)


async def test_a_child_with_100_large_results_keeps_its_task_and_pays_for_its_summaries(runner_for):
    fetched = []

    def fetch(page: int) -> str:
        fetched.append(page)
        return f"MUST{page} " * (page == 2) + "text " * 200

    def research(prompt):
        return call("fetch", page=len(fetched)) if len(fetched) < 100 else "done"

    child = Agent(
        "child", model=summarising(research), mode="single_turn", tools=[fetch], memory=Summary(tokens=2000)
    )
    desk = Agent(
        "desk", model=ScriptedModel([call("child", request="Read it all"), "ok"]), sub_agents=[child]
    )
    stopped = await runner_for(desk, budget=Budget(model_calls=60)).run("go")
    runner = runner_for(desk)
    result = await runner.resume(stopped.run_id, budget=Budget(model_calls=999))
    prompts = child.model.prompts
    assert (result.output, fetched, result.usage.model_calls) == ("ok", list(range(100)), len(prompts) + 2)
    assert texts(prompts[-1])[0] == "Read it all" and "MUST2" in prompts[-1].system
    assert max(map(size, prompts)) <= 2000
    sent = [desk.model.prompts[0], *prompts, desk.model.prompts[1]]
    await assert_trace_has_the_exact_prompts(runner, result.run_id, sent)


@settings(max_examples=40)
@given(st.integers(1, 14), st.lists(st.lists(st.integers(1, 3), max_size=3), min_size=1, max_size=5))
async def test_a_window_of_any_size_is_valid_and_keeps_the_current_turn_whole(messages, turns):
    script = [
        reply
        for turn in turns
        for reply in [*([call("abs", x=n) for n in range(width)] for width in turn), "ok"]
    ]
    model = ScriptedModel(script)
    runner = Runner(
        Agent("a", model=model, tools=[abs], memory=Window(messages=messages), max_repeats=None),
        store="memory",
    )
    for number, turn in enumerate(turns):
        await runner.run(f"turn {number}", session="s")
        last, own = model.prompts[-1], 1 + sum(width + 1 for width in turn)
        assert last.messages[-own].text == f"turn {number}" and last.messages[0].text.startswith("turn")
        assert len(last.messages) <= max(own, messages)
    for prompt in model.prompts:
        assert_paired(prompt)


async def test_a_wider_window_brings_old_messages_back(runner_for):
    model = ScriptedModel(lambda prompt: "ok")
    for number in range(4):
        await runner_for(Agent("a", model=model, memory=Window(messages=3))).run(str(number), session="s")
    assert texts(model.prompts[-1]) == ["2", "ok", "3"]
    await runner_for(Agent("a", model=model, memory=Window(messages=99))).run("4", session="s")
    assert len(model.prompts[-1].messages) == 9


@pytest.mark.parametrize("others", [[], [Window(messages=3)], [Window(messages=6), Summary(tokens=500)]])
async def test_relevant_turns_come_back_in_chinese_too(runner_for, others):
    model = summarising(lambda prompt: "ok")
    runner = runner_for(Agent("a", model=model, memory=[*others, Relevant(turns=1)]))
    for text in ["hello", "我对花生过敏", *(f"topic {n}" for n in range(12)), "这道菜里有花生吗"]:
        result = await runner.run(text, session="s")
    assert "user: 我对花生过敏\nassistant: ok" in texts(model.prompts[-1])[-2]
    assert "topic 3" not in str(model.prompts[-1])
    await assert_trace_has_the_exact_prompts(runner, result.run_id, model.prompts)


async def test_a_parked_run_keeps_its_own_history_while_the_session_is_trimmed(runner_for):
    def script(prompt):
        return call("pay") if prompt.messages[-1].text == "pay" else "ok"

    agent = Agent(
        "a",
        model=ScriptedModel(script),
        tools=[tool(lambda: "paid", name="pay", approval=True)],
        memory=Window(messages=6),
    )
    runner = runner_for(agent)
    await runner.run("before", session="s")
    parked = await runner.run("pay", session="s")
    for number in range(9):
        await runner.run(str(number), session="s")
    await runner.answer(parked.requests[0].id, True)
    assert texts(agent.model.prompts[-1]) == ["before", "ok", "pay", "paid"]
    await runner.run("after", session="s")
    assert_paired(agent.model.prompts[-1])


async def test_a_parked_run_keeps_the_summary_that_it_began_with(runner_for):
    model = summarising(lambda prompt: call("pay") if prompt.messages[-1].text == "pay" else "ok")
    pay = tool(lambda: "paid", name="pay", approval=True)
    runner = runner_for(Agent("a", model=model, tools=[pay], memory=[Window(messages=6), Summary()]))
    for text in ["hi", "MUSTearly", *"12345", "pay", "MUSTlate", *"123456"]:
        await runner.run(text, session="s")
    await runner.answer((await runner.inbox())[0].id, True)
    assert "MUSTearly" in model.prompts[-1].system and "MUSTlate" not in str(model.prompts[-1])


async def test_pinned_facts_are_never_dropped(runner_for):
    def note(fact: str, keep: bool, ctx: Context):
        (ctx.pin if keep else ctx.unpin)(fact)

    script = [
        [call("note", fact="发票抬头是云销", keep=True), call("note", fact="Old", keep=True)],
        call("note", fact="Old", keep=False),
        *["ok"] * 6,
    ]
    agent = Agent("a", model=ScriptedModel(script), tools=[note], memory=Window(messages=1))
    for _ in range(6):
        await runner_for(agent).run("hi", session="s")
    assert "Always keep in mind:\n- 发票抬头是云销\n<" in texts(agent.model.prompts[-1])[0]


@pytest.mark.parametrize("mode", ["chat", "single_turn"])
async def test_a_scratchpad_outlives_summarising(runner_for, mode):
    steps = iter(
        [
            call("update_plan", plan="1. Read"),
            call("add_note", note="页码 7"),
            *(call("fetch", page=n) for n in range(12)),
            "done",
            "hello",
        ]
    )
    model = summarising(lambda prompt: next(steps))

    def fetch(page: int) -> str:
        return "text " * 100

    agent = Agent("a", model=model, mode=mode, tools=[fetch], memory=[Summary(tokens=1000), Scratchpad()])
    await runner_for(agent).run("go", session="s")
    assert "Your plan:\n1. Read\n\nYour notes:\n- 页码 7" in texts(model.prompts[-1])[0]
    assert "update_plan" not in str(model.prompts[-1].messages)
    await runner_for(agent).run("later", session="s")
    assert ("页码 7" in "".join(texts(model.prompts[-1]))) == (mode == "chat")


class Small(ScriptedModel):
    context_window = 1000


async def test_by_default_a_conversation_stays_inside_the_models_window(runner_for):
    agent = Agent("a", model=Small(lambda prompt: "好" * 50))
    for number in range(30):
        await runner_for(agent).run(f"{number}" + "问" * 50, session="s")
    assert 500 < max(map(size, agent.model.prompts)) <= 750 and len(agent.model.prompts) == 30


async def test_an_unknown_window_is_trimmed_to_only_when_the_model_complains(runner_for):
    def script(prompt):
        return ContextLengthError("Too long.") if size(prompt) > 1000 else "ok"

    agent = Agent("a", model=ScriptedModel(script))
    results = [await runner_for(agent).run(f"{number}" + "问" * 100, session="s") for number in range(25)]
    assert {result.output for result in results} == {"ok"}
    assert [len(prompt.messages) for prompt in agent.model.prompts[:9]] == list(range(1, 19, 2))
    assert len(agent.model.prompts) < 32
    hopeless = await runner_for(agent).run("问" * 2000, session="s")
    assert (hopeless.status, hopeless.reason) == ("failed", "Too long.")
    assert (await runner_for(agent).run("short", session="s")).output == "ok"


async def test_an_oversized_result_is_stored_whole_shown_clipped_and_read_in_pages(runner_for):
    document, seen = "".join(f"第{n}行。" for n in range(200)), []

    def script(prompt):
        if not results_in(prompt):
            assert [spec.name for spec in prompt.tools] == ["fetch"]
            return call("fetch")
        text, page, total = re.match(r"(.*)\n\[Page (\d+) of (\d+)", results_in(prompt)[0]).groups()
        seen.extend([*re.findall(r'id="(\w+)"', results_in(prompt)[0]), text])
        assert "read_result" in [spec.name for spec in prompt.tools]
        return "done" if page == total else call("read_result", id=seen[0], page=int(page) + 1)

    def fetch() -> str:
        return document

    agent = Agent("a", model=Small(script), tools=[fetch])
    events = [event async for event in runner_for(agent).stream("go")]
    assert (events[-1].result.output, "".join(seen[1:])) == ("done", document), events[-1].result.reason
    assert document in [event.data.get("output") for event in events]
    assert max(map(size, agent.model.prompts)) <= 750


def test_chinese_is_not_counted_as_if_it_were_english():
    assert estimate("我在杭州用电脑写代码") == 10
    assert 10 <= estimate("The quick brown fox jumps over the lazy dog.") <= 13


@given(st.text(), st.integers(1, 9))
def test_pages_lose_nothing(text, tokens):
    assert "".join(pages(text, tokens)) == text
