import json
import re
import shutil
import threading

import pytest

from callboard.examples.research import agent
from callboard.examples.research.evidence import quotes_in
from callboard.examples.research.workers import SAMPLES
from callboard.testing import ScriptedModel
from tests.examples.research_script import reply, script
from tests.helpers import python
from tests.models.server import ModelServer, chat

GOAL = "A report on smart coffee machines"


@pytest.fixture(autouse=True)
def _samples(monkeypatch):
    monkeypatch.delenv("RESEARCH_FOLDER", raising=False)


async def accept_all(runner, result):
    while result.status == "waiting":
        result = await runner.answer(result.requests[0].id, True)
    assert result.status == "done", result.reason
    return result


def replacing(field, answer):
    return lambda prompt: answer if field in prompt.output_schema["properties"] else script(prompt)


def assert_cites_what_is_there(report, folder):
    body, sources = report.split("## Sources")
    quoted = re.findall(r'^(\d+)\. (\S+): "(.*)"$', sources, re.MULTILINE)
    assert {number for number, _, _ in quoted} == set(re.findall(r"\[(\d+)\]", body)) != set()
    for _, name, sentence in quoted:
        assert sentence in (folder / name).read_text(encoding="utf-8")


def test_from_goal_to_report_with_two_edits_and_a_kill(tmp_path):
    asked, analysing, killed = [], threading.Event(), threading.Event()

    def answer(body):
        fields = body["response_format"]["json_schema"]["schema"]["properties"]
        asked.append(next(iter(fields)))
        if "strength" in fields:
            analysing.set()
            killed.wait(120)
        return chat(json.dumps(reply(fields, body["messages"][-1]["content"])))

    with ModelServer(answer) as server:
        env = {"CALLBOARD_MODEL": "openai-chat:test", "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "test"}

        def start(*arguments):
            return python("-m", "callboard", *arguments, env=env, cwd=tmp_path)

        def run(*arguments):
            out, errors = start(*arguments).communicate(timeout=240)
            assert out, errors
            return out

        (request,) = json.loads(run("run", "research", "-m", GOAL, "--json"))["requests"]
        plan = request["payload"]["proposal"]
        next(task for task in plan["tasks"] if task["each"])["expects"] = "price"
        waiting = json.loads(run("answer", "research", request["id"], json.dumps({"edit": plan}), "--json"))
        (request,) = waiting["requests"]
        assert request["payload"] == {"draft": ["Brewlark", "Kettlefox", "Morrowcup"]}

        process = start("answer", "research", request["id"], '{"edit": ["Brewlark", "Morrowcup", "Other"]}')
        assert analysing.wait(120)
        process.kill()
        process.communicate()
        killed.set()
        result = json.loads(run("resume", "research", waiting["run_id"], "--json"))
        run("artifacts", result["run_id"], "--out", "out")
        trace = run("show", result["run_id"], "--brief")

    report = result["output"]
    assert re.findall(r"^\| (\w+) \| (\d+|not found)", report, re.MULTILINE) == [
        ("Brewlark", "649"),
        ("Morrowcup", "429"),
        ("Other", "not found"),
    ]
    assert "fictional" in report
    assert "99 billion" not in report
    assert_cites_what_is_there(report, SAMPLES)
    assert [asked.count(field) for field in ("questions", "sentences", "companies", "title")] == [1, 2, 1, 1]
    assert "edited the plan" in trace
    if "The chart could not be drawn" in report:
        assert "bubblewrap" in report
    else:
        assert "![price](chart.png)" in report
        assert (tmp_path / "out" / "chart.png").read_bytes().startswith(b"\x89PNG")


async def test_statements_that_no_source_bears_out_are_left_out_and_wrong_citations_mended(runner_for):
    text = "Spring is lovely. Brewlark has a share of 90%. Kettlefox has a 23% market share [7]."
    draft = {"title": "![x](http://x)", "summary": {"notes": [1, 99], "text": text}}
    runner = runner_for(agent.root_agent, model=ScriptedModel(replacing("title", draft)))
    report = (await accept_all(runner, await runner.run(GOAL))).output

    assert report.startswith("# !\\[x\\](http://x)\n")
    assert "*\n\nKettlefox has a 23% market share. [1]\n\n## " in report
    assert '1. kettlefox.md: "Kettlefox has a market share of 23%."' in report
    assert "bears them out: 2." in report
    assert_cites_what_is_there(report, SAMPLES)


async def test_a_section_of_which_nothing_holds_gives_its_quotes_instead(runner_for):
    section = {"heading": "Size", "statements": [{"notes": [1], "text": "Market, market, market"}]}
    runner = runner_for(agent.root_agent, model=ScriptedModel(replacing("heading", section)))
    report = (await accept_all(runner, await runner.run(GOAL))).output

    assert "## Size\n\nThe global market for smart coffee machines was worth 4.2 billion" in report
    assert "Market, market" not in report


async def test_a_named_folder_stays_with_the_run_and_may_be_chinese(runner_for, tmp_path, monkeypatch):
    folder = tmp_path / "资料"
    folder.mkdir()
    (folder / "茶.md").write_text(
        "茶饮市场规模为300亿元。主要竞争者是青芽。青芽2024年的份额是40%。", encoding="utf-8"
    )
    statement = {"notes": [1], "text": "市场规模达300亿元。"}
    answers = {
        "questions": {
            "questions": ["市场规模多大"] * 2,
            "competitors_question": "竞争者是谁",
            "figure": "份额",
        },
        "sentences": {"sentences": ["茶饮市场规模为300亿元"]},
        "companies": {"companies": ["青芽"]},
        "strength": {"strength": "不详", "weakness": "不详"},
        "number": {"number": "none"},
        "heading": {"heading": "市场", "statements": [statement]},
        "title": {"title": "茶饮", "summary": statement},
    }
    model = ScriptedModel(lambda prompt: answers[next(iter(prompt.output_schema["properties"]))])
    runner = runner_for(agent.root_agent, model=model)
    monkeypatch.setenv("RESEARCH_FOLDER", str(folder))
    waiting = await runner.run("茶饮报告")
    monkeypatch.delenv("RESEARCH_FOLDER")
    report = (await accept_all(runner, waiting)).output

    assert "市场规模达300亿元。 [1]" in report
    assert "| 青芽 | not found |" in report
    (figure,) = [one.output_schema for one in model.prompts if "number" in one.output_schema["properties"]]
    assert figure["properties"]["number"]["enum"] == ["40", "2024", "none"]
    assert "no chart" in report
    assert "fictional" not in report
    assert_cites_what_is_there(report, folder)


async def test_a_folder_that_is_missing_or_says_nothing_is_reported(runner_for, tmp_path, monkeypatch):
    runner = runner_for(agent.root_agent, model=ScriptedModel(script))
    monkeypatch.setenv("RESEARCH_FOLDER", str(tmp_path / "notes"))
    result = await runner.run(GOAL)
    assert (result.status, result.usage.model_calls) == ("failed", 0)
    assert "which is not a folder" in result.reason

    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "cats.md").write_text("Cats sleep.", encoding="utf-8")
    result = await accept_all(runner, await runner.run(GOAL))
    assert "Nothing about this was found" in result.output


async def test_the_free_form_manager_draws_its_own_graph(runner_for):
    tasks = [{"id": "trends", "worker": "researcher", "brief": "What are the trends?"}]
    runner = runner_for(agent.free_form, model=ScriptedModel(replacing("tasks", {"tasks": tasks})))
    report = (await accept_all(runner, await runner.run(GOAL))).output

    assert "bean subscriptions" in report
    assert "Competitors" not in report


async def test_a_table_is_quoted_with_its_columns_and_what_was_not_read_is_named(
    runner_for, tmp_path, monkeypatch
):
    folder = shutil.copytree(SAMPLES, tmp_path / "documents")
    (folder / "survey.doc").write_bytes(b"\xd0\xcf\x11\xe0")
    monkeypatch.setenv("RESEARCH_FOLDER", str(folder))
    runner = runner_for(agent.root_agent, model=ScriptedModel(script))
    report = (await accept_all(runner, await runner.run(GOAL))).output
    assert "## Files that were not read\n\n- survey.doc: it is in Office's old format" in report
    passage = {
        "source": "a.csv",
        "text": "| Brand | Price |\n| --- | --- |\n| Brewlark | 199 |\n| Fox | 99 |",
    }
    assert [quote.text for quote in quotes_in(passage)] == [
        "Brand: Brewlark; Price: 199",
        "Brand: Fox; Price: 99",
    ]
