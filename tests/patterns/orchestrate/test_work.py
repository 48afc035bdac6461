"""Carrying a plan out: order, failures, replanning, budgets and crashes."""

import asyncio
import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import Agent, Budget, Runner, tool
from callboard.models import UnavailableError
from callboard.patterns import Brief, chain, orchestrate
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports, eventually, lines, python
from tests.patterns.orchestrate.team import (
    crashing_team,
    manager_saying,
    plan,
    recording,
    results,
    task,
    told,
    versions,
)


def parse(brief: Brief) -> dict | list:
    """Gives its brief, read as JSON."""
    return json.loads(brief.text)


def giving(id, value, **fields):
    return task(id, "parse", json.dumps(value), **fields)


def team_of(calls, *plans, workers=(), **options):
    manager, model = manager_saying(*plans)
    return orchestrate(manager, [recording(calls), parse, *workers], writer=results, **options), model


async def test_a_task_does_not_wait_for_an_unrelated_slow_one(runner_for):
    calls = []

    async def slow(brief: str) -> str:
        return await eventually(lambda: "do c" in calls and "after c")

    team, _ = team_of(calls, plan(task("a", "slow"), task("b"), task("c", needs=["b"])), workers=[slow])

    assert (await runner_for(team).run("goal")).output["a"] == "after c"


async def test_a_worker_sees_only_its_brief_and_its_dependencies(runner_for):
    model = ScriptedModel(["done"])
    tasks = plan(task("a"), task("b"), task("c", "agent", "Sum up.", needs=["b"], expects="One word"))
    team, _ = team_of([], tasks, workers=[Agent("agent", model=model)])
    await runner_for(team).run("the goal")

    assert [message.text for message in model.prompts[0].messages] == [
        "Result of b:\ndo b()\n\nSum up.\n\nGive back: One word"
    ]


async def test_fan_outs_and_conditions(runner_for):
    tasks = plan(
        giving("facts", {"names": ["x", "y"], "none": [], "big": False}),
        task("each", each="facts.names"),
        task("empty", each="facts.none"),
        task("if_big", when="facts.big"),
        task("after_big", needs=["if_big"]),
        task("if_small", when="not facts.big"),
        task("join", needs=["after_big", "if_small"]),
    )
    output = (await runner_for(team_of([], tasks)[0]).run("goal")).output

    assert list(output) == ["facts", "each", "empty", "if_small", "join"]
    assert (output["each"], output["empty"], output["join"]) == (["x()", "y()"], [], "do join(do if_small())")


async def test_an_agent_is_asked_for_the_list_or_the_verdict_that_later_tasks_need(runner_for):
    model = ScriptedModel(lambda prompt: '["x"]' if prompt.output_schema["type"] == "array" else "false")
    tasks = plan(task("list", "agent"), task("ok", "agent"), task("a", each="list"), task("b", when="ok"))
    team, _ = team_of([], tasks, workers=[Agent("agent", model=model)])

    assert (await runner_for(team).run("goal")).output == {"list": ["x"], "ok": False, "a": ["x()"]}


@pytest.mark.parametrize(
    ("value", "problem"),
    [({}, "has no field names"), ({"names": "x"}, "is not a list"), ({"names": [1, 2, 3]}, "the limit is 2")],
)
async def test_a_list_that_cannot_be_fanned_out_is_news_for_the_manager(runner_for, value, problem):
    team, model = team_of(
        [], plan(giving("a", value), task("b", each="a.names")), plan(task("c")), max_items=2
    )

    assert list((await runner_for(team).run("goal")).output) == ["a", "c"]
    assert problem in told(model)


async def test_after_a_failure_finished_work_is_kept_and_changed_work_is_redone(runner_for):
    calls = []
    first = plan(
        task("a"), task("b"), task("c", needs=["b"]), task("d", brief="fail"), task("e", needs=["d"])
    )
    team, model = team_of(calls, first, plan(task("b", brief="new b"), task("f", needs=["a"])))
    runner = runner_for(team)
    result = await runner.run("goal")

    assert "- a: do a()" in told(model)
    assert Counter(calls) == Counter(["do a", "do b", "do c", "fail", "new b", "do c", "do f"])
    assert result.output == {"a": "do a()", "b": "new b()", "c": "do c(new b())", "f": "do f(do a())"}
    assert (await versions(runner, result.run_id))[1]["why"] == "d failed: ValueError: no luck"


async def test_only_the_failed_items_of_a_fan_out_run_again(runner_for):
    calls = []

    def flaky(brief: Brief) -> str:
        calls.append(brief.item)
        return brief.item if brief.item != "y" or calls.count("y") > 1 else 1 / 0

    tasks = plan(giving("list", ["x", "y", "z"]), task("each", "flaky", each="list"))
    team, model = team_of([], tasks, plan(), workers=[flaky])

    assert (await runner_for(team).run("goal")).output["each"] == ["x", "y", "z"]
    assert "each for y failed: ZeroDivisionError" in told(model)
    assert sorted(calls) == ["x", "y", "y", "z"]


@pytest.mark.parametrize("nested", [False, True])
async def test_when_replans_run_out_the_work_is_kept_and_resuming_tries_again(runner_for, nested):
    calls, mended = [], []

    @tool(repeatable=True)
    def service(brief: str) -> str:
        return mended[0]

    tasks = plan(task("a"), task("b", "service"), task("c", needs=["b"]))
    team, model = team_of(calls, tasks, plan(), workers=[service], replans=1)
    runner = runner_for(chain(team) if nested else team)
    result = await runner.run("goal")

    assert (result.status, result.output) == (("failed", None) if nested else ("stopped", {"a": "do a()"}))
    assert "b failed: IndexError" in result.reason
    assert "No replans are left" in result.reason
    mended.append("up")
    assert (await runner.resume(result.run_id)).output["c"] == "do c(up)"
    assert (calls, len(model.prompts)) == (["do a", "do c"], 2)


async def test_a_model_outage_fails_the_run_and_costs_no_replan(runner_for):
    worker = Agent("agent", model=ScriptedModel([UnavailableError("down")] * 2 + ["up"] * 2))
    team, model = team_of([], plan(task("a", "agent"), task("b", "agent")), workers=[worker])
    runner = runner_for(team)
    result = await runner.run("goal")

    assert (result.status, result.reason) == ("failed", "down")
    assert (await runner.resume(result.run_id)).output == {"a": "up", "b": "up"}
    assert len(model.prompts) == 1


@pytest.mark.parametrize(("replans", "done"), [(1, ["a", "other"]), (0, ["a", "b"])])
async def test_a_surprise_holds_back_dependents_while_the_manager_can_still_replan(runner_for, replans, done):
    tasks = plan(giving("a", {"surprise": "It is banned."}), task("b", needs=["a"]))
    team, model = team_of([], tasks, plan(task("other", needs=["a"])), replans=replans)

    assert list((await runner_for(team).run("goal")).output) == done
    assert ("a met a surprise: It is banned." in told(model)) == bool(replans)


async def test_results_are_checked_and_repaired_before_others_build_on_them(runner_for):
    def has_source(result: str, input: Brief) -> str | None:
        return None if "source" in result else f"Name a source for {input.text}."

    model, calls = ScriptedModel(["bare", "with source", "bare", "bare"]), []
    tasks = plan(
        task("a", "agent"), task("b", needs=["a"]), task("c", "agent", needs=["b"]), task("d", needs=["c"])
    )
    options = {"check": {"agent": has_source}, "repairs": 1, "replans": 0}
    team, _ = team_of(calls, tasks, workers=[Agent("agent", model=model)], **options)
    result = await runner_for(team).run("goal")

    assert "Name a source for do a." in told(model, 1)
    assert result.output == {"a": "with source", "b": "do b(with source)"}
    assert "c failed: Its result did not pass has_source" in result.reason


@pytest.mark.parametrize(
    ("answer", "replan_on_edit", "news", "each"),
    [
        (True, True, None, ["x()"]),
        ({"edit": ["y"]}, False, None, ["y()"]),
        ({"edit": ["y"]}, True, "A person edited the result of list.", ["y()"]),
    ],
)
async def test_a_checkpoint_holds_only_its_dependents(runner_for, answer, replan_on_edit, news, each):
    calls = []
    tasks = plan(
        giving("list", ["x"], confirm=True), task("each", each="list"), task("a"), task("b", needs=["a"])
    )
    team, model = team_of(calls, tasks, plan(), replan_on_edit=replan_on_edit)
    (request,) = (await runner_for(team).run("goal")).requests

    assert (request.kind, request.payload, calls) == ("correction", {"draft": ["x"]}, ["do a", "do b"])
    assert (await runner_for(team).answer(request.id, answer)).output["each"] == each
    assert news in told(model) if news else len(model.prompts) == 1
    assert len(calls) == 3


async def test_a_result_that_a_person_throws_out_is_planned_again(runner_for):
    team, model = team_of([], plan(task("a", confirm=True)), plan(task("a", brief="better")))
    runner = runner_for(team)
    result = await runner.answer((await runner.run("goal")).requests[0].id, False, reason="Too thin.")

    assert "a was not confirmed" in told(model)
    assert "Too thin." in told(model)
    assert result.output == {"a": "better()"}


@pytest.mark.parametrize(("model_calls", "kept"), [(2, ["a"]), (3, ["a", "b"])])
async def test_a_spent_budget_stops_with_the_finished_work_and_resumes(runner_for, model_calls, kept):
    model = ScriptedModel([plan(task("a", "agent"), task("b", "agent", needs=["a"])), "A", "B", "Both."])
    team = orchestrate(Agent("manager"), [Agent("agent")])
    runner = runner_for(team, model=model, budget=Budget(model_calls=model_calls))
    result = await runner.run("goal")

    assert (result.status, result.output) == ("stopped", {name: name.upper() for name in kept})
    assert (await runner.resume(result.run_id, budget=Budget(model_calls=4))).output == "Both."
    assert "Result of a:\nA\n\nResult of b:\nB" in told(model)


async def test_a_large_result_reaches_workers_whole_and_the_manager_by_reference(runner_for):
    text = "数据" * 25_000 + "the end"

    def large(brief: str) -> str:
        return text

    def size(brief: Brief) -> int:
        return len(brief.results["a"])

    look_up = calls_then_reports(call("read_result", task="a", page=13))
    first, second = plan(task("a", "large"), task("b", brief="fail")), plan(task("c", "size", needs=["a"]))
    manager, model = manager_saying(first, second, look_up, look_up)
    runner = runner_for(orchestrate(manager, [large, size, recording([])]))
    result = await runner.run("goal")

    assert max(len(told(model, call)) for call in range(3)) < 1000
    assert f"Result of c:\n{len(text)}" in told(model, 2)
    assert json.loads(result.output) == {"pages": 13, "text": text[48_000:]}
    (artifact,) = await runner.artifacts(result.run_id)
    assert (artifact.name, await runner.read_artifact(result.run_id, artifact.id)) == ("a.txt", text.encode())


@pytest.mark.parametrize("kill_at", ["b5", "mended"])
async def test_a_killed_run_gives_each_task_its_own_results_across_a_replan(
    runner_for, store, tmp_path, kill_at
):
    log = tmp_path / "log"
    process = python("-m", "tests.patterns.orchestrate.team", store, log, kill_at)
    assert (process.communicate(timeout=120)[1], process.returncode) == ("", -9)

    (result,) = await runner_for(crashing_team(log, None)).run_due()

    firsts = {n: "mended" if n == 3 else f"a{n}" for n in range(10)}
    assert result.output == {f"a{n}": a for n, a in firsts.items()} | {
        f"b{n}": f"b{n}{a}" for n, a in firsts.items()
    }
    counts = Counter(lines(log))
    assert (counts["manager"], counts["a5"], counts[kill_at]) == (2, 1, 2)


@settings(max_examples=25)
@given(st.data())
def test_in_any_graph_exactly_the_tasks_clear_of_a_failure_run_once_and_in_order(data):
    size, limit = data.draw(st.integers(1, 8)), data.draw(st.integers(1, 4))
    needs = [data.draw(st.sets(st.integers(0, n - 1))) if n else set() for n in range(size)]
    failing, delays = (
        data.draw(st.sets(st.integers(0, size - 1), max_size=2)),
        data.draw(st.permutations(range(size))),
    )
    started, running = [], set()

    async def work(brief: Brief) -> int:
        n = int(brief.text)
        assert set(brief.results.values()) == needs[n]
        started.append(n)
        running.add(n)
        assert len(running) <= limit
        await asyncio.sleep(delays[n] / 1000)
        running.remove(n)
        return n if n not in failing else 1 / 0

    tasks = [task(f"t{n}", "work", str(n), needs=[f"t{m}" for m in needs[n]]) for n in range(size)]
    manager, _ = manager_saying(plan(*data.draw(st.permutations(tasks))))
    team = orchestrate(manager, [work], writer=results, replans=0, concurrency=limit)

    async def run():
        async with Runner(team, store="memory") as runner:
            return await runner.run("goal")

    result, finished = asyncio.run(run()), set()
    for n in range(size):
        finished |= {n} if needs[n] <= finished and n not in failing else set()
    assert set(result.output.values()) == finished
    assert sorted(started) == [n for n in range(size) if needs[n] <= finished]
