"""Making a plan: faults, approval and edits."""

import pytest
from pydantic import BaseModel

from callboard import Agent, CallboardError
from callboard.outline.parts import walk
from callboard.patterns import Plan, Task, orchestrate
from callboard.people import Assign
from callboard.testing import FakeClock
from tests.patterns.orchestrate.team import manager_saying, plan, recording, results, task, told, versions

GOOD = plan(task("a"), task("b", needs=["a"]))


class Rivals(BaseModel):
    names: list[str]
    count: int


def rivals(brief: str) -> Rivals:
    """Finds rivals."""
    return Rivals(names=["x"], count=1)


@pytest.mark.parametrize(
    ("faulty", "fault"),
    [
        (plan(), "no tasks"),
        (plan(task("a", "ghost")), "unknown worker 'ghost'. Choose from echo, rivals"),
        (plan(task("a", needs=["b"]), task("b", needs=["a"])), "wait for each other"),
        (plan(task("a", each="a")), "wait for each other: a → a"),
        (plan(task("a", needs=["z"])), "depends on 'z'"),
        (plan(task("a", when="not z.ok")), "depends on 'z'"),
        (plan(task("a"), task("a")), "2 tasks have the id a"),
        (plan(task("a/b")), "must be up to 60 letters"),
        (plan(task("a", brief=" ")), "a has no brief"),
        (plan(*(task(f"t{n}") for n in range(4))), "4 tasks to do, and the limit is 3"),
        (plan(task("a"), task("b", each="a")), "it is str, not a list"),
        (plan(task("a", "rivals"), task("b", each="a")), "as in a.names"),
        (plan(task("a", "rivals"), task("b", each="a.firms")), "the fields of a are names, count"),
        (plan(task("a", "rivals"), task("b", each="a.count")), "it is int, not a list"),
        (plan(task("secret")), "No secrets."),
        (plan(task("wrong")), "The plan breaks a rule."),
    ],
)
async def test_faults_go_back_to_the_manager_before_any_work(runner_for, faulty, fault):
    calls, (manager, model) = [], manager_saying(faulty, GOOD)

    def rules(plan):
        return {"secret": "No secrets.", "wrong": False, "a": True}[plan.tasks[0].id]

    team = orchestrate(manager, [recording(calls), rivals], writer=results, max_tasks=3, rules=rules)
    result = await runner_for(team, store="memory").run("goal")

    assert fault in told(model)
    assert result.output == {"a": "do a()", "b": "do b(do a())"}
    assert calls == ["do a", "do b"]


async def test_the_manager_reads_of_its_workers_and_is_held_to_their_names(runner_for):
    manager, model = manager_saying(GOOD)
    await runner_for(orchestrate(manager, [recording([]), rivals], writer=results)).run("写一份报告")

    assert "- rivals: Finds rivals. Gives names: list[str], count: int." in told(model)
    assert "Goal: 写一份报告" in told(model)
    assert '"enum": ["echo", "rivals"]' in str(model.prompts[0].output_schema).replace("'", '"')


async def test_a_manager_that_never_gives_a_valid_plan_stops_the_run(runner_for):
    calls, (manager, _) = [], manager_saying(*[plan(task("a", "ghost"))] * 2)
    result = await runner_for(orchestrate(manager, [recording(calls)], repairs=1)).run("goal")

    assert (result.status, calls) == ("stopped", [])
    assert "no valid plan in 2 tries. a has the unknown worker" in result.reason


async def test_an_invalid_replan_stops_with_the_finished_work(runner_for):
    manager, _ = manager_saying(plan(task("a"), task("b", brief="fail")), plan(task("c", "ghost")))
    result = await runner_for(orchestrate(manager, [recording([])], repairs=0)).run("goal")

    assert (result.status, result.output) == ("stopped", {"a": "do a()"})


async def test_a_function_can_manage_and_then_the_results_are_the_output(runner_for):
    said = iter(["nonsense", Plan(tasks=[Task(id="调研", worker="echo", brief="查")])])

    def manager(request: str) -> str | Plan:
        return next(said)

    result = await runner_for(orchestrate(manager, [recording([])])).run("goal")

    assert result.output == {"调研": "查()"}


async def test_no_work_starts_until_the_plan_is_approved_and_every_version_is_traced(runner_for):
    calls, (manager, model) = [], manager_saying(plan(task("x")), GOOD)
    team = orchestrate(manager, [recording(calls)], writer=results, approval=True, assign=Assign("lead"))

    async def answer(value, **options):
        (request,) = result.requests
        assert (request.kind, request.assignee, calls) == ("approval", "lead", [])
        return await runner_for(team).answer(request.id, value, **options)

    result = await runner_for(team).run("goal")
    result = await answer(False, reason="Use two tasks.")
    assert "rejected the plan: Use two tasks." in told(model)
    assert result.requests[0].payload["proposal"]["tasks"][1]["needs"] == ["a"]

    with pytest.raises(CallboardError, match="still open"):
        await answer({"edit": plan(task("a", "ghost"))})
    result = await answer({"edit": plan(task("a", needs=["b"]), task("b", needs=["a"]))}, by="ann")
    assert "wait for each other" in result.requests[0].title
    result = await answer(True)  # an invalid plan cannot be approved
    assert result.requests[0].payload["proposal"]["tasks"][0]["needs"] == ["b"]
    result = await answer({"edit": plan(task("a", brief="mine"))}, by="ann", reason="Shorter.")

    assert result.output == {"a": "mine()"}
    traced = await versions(runner_for(team), result.run_id)
    assert [(one["why"], "faults" in one) for one in traced] == [
        ("The first plan.", False),
        ("A person rejected the plan: Use two tasks.", False),
        ("ann edited the plan.", True),
        ("ann edited the plan: Shorter.", False),
    ]
    assert traced[-1]["tasks"] == [task("a", brief="mine")]


async def test_rejecting_without_a_reason_stops_the_run(runner_for):
    runner = runner_for(orchestrate(manager_saying(GOOD)[0], [recording([])], approval=True))
    result = await runner.answer((await runner.run("goal")).requests[0].id, False)

    assert result.status == "stopped"
    assert "rejected the plan" in result.reason


async def test_a_plan_that_nobody_approves_in_time_stops_the_run(runner_for):
    team = orchestrate(manager_saying(GOOD)[0], [recording([])], approval=True, assign=Assign(deadline="4h"))
    runner = runner_for(team, clock=(clock := FakeClock()))
    await runner.run("goal")
    clock.advance(hours=5)
    (result,) = await runner.run_due()

    assert (result.status, result.reason) == ("stopped", "Nobody approved the plan before the deadline.")


async def test_a_changed_plan_needs_approval_again_and_an_unchanged_one_does_not(runner_for):
    manager, _ = manager_saying(plan(task("a"), task("b", brief="fail")), plan(), plan(task("b")))
    calls = []
    runner = runner_for(orchestrate(manager, [recording(calls)], writer=results, approval=True))
    result = await runner.answer((await runner.run("goal")).requests[0].id, True)

    assert sorted(calls) == ["do a", "fail", "fail"]
    assert "It has changed. b failed: ValueError: no luck" in result.requests[0].title
    assert (await runner.answer(result.requests[0].id, True)).output == {"a": "do a()", "b": "do b()"}


def test_a_faulty_team_is_refused_when_it_is_built():
    def count(n: int) -> int:
        return n

    manager = Agent("manager")
    with pytest.raises(CallboardError, match="count takes int, but will be given a brief"):
        orchestrate(manager, [count])
    with pytest.raises(CallboardError, match="check for 'ghost'"):
        orchestrate(manager, [rivals], check={"ghost": bool})
    with pytest.raises(CallboardError, match="at least one"):
        orchestrate(manager, [])
    with pytest.raises(CallboardError, match="replans"):
        orchestrate(manager, [rivals], replans=-1)
    with pytest.raises(CallboardError, match="assigned with Assign"):
        orchestrate(manager, [rivals], assign="li")
    with pytest.raises(CallboardError, match="plain function as the rules"):
        orchestrate(manager, [rivals], rules="No secrets.")


async def test_approval_may_name_who_approves_as_it_does_for_a_tool(runner_for):
    team = orchestrate(manager_saying(GOOD)[0], [recording([])], approval=Assign("li"), assign=Assign("wu"))
    assert [request.assignee for request in (await runner_for(team).run("goal")).requests] == ["li"]


def test_check_and_graph_see_the_whole_team():
    team = orchestrate(Agent("manager"), [rivals, Agent("mute")], writer=results, check=Agent("critic"))
    seen = list(walk(team))

    assert {node.name for node, _ in seen} >= {"manager", "rivals", "mute", "critic", "results"}
    assert ["mute has no description" in warning for warning in seen[0][1].warnings] == [True]
