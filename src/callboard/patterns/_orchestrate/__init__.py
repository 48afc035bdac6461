"""A manager that plans, workers that carry the plan out, and a new plan when something happens."""

from collections.abc import Mapping, Sequence
from typing import Any

from callboard.agents.agent import Agent as Agent
from callboard.base.errors import Stopped
from callboard.base.options import check_count
from callboard.base.values import clip as clip
from callboard.core.context import Context, Target
from callboard.core.function import as_node
from callboard.core.node import Node
from callboard.core.requests import Assign, terms_of
from callboard.outline.parts import END, START, Outline
from callboard.outline.types import misfit
from callboard.patterns._critic import Check, Critic, text_of
from callboard.patterns._orchestrate.manager import Management
from callboard.patterns._orchestrate.team import Rules, Team, cannot_be_briefed
from callboard.patterns._pattern import Pattern, check_function, named
from callboard.workflow.checks import refuse


def orchestrate(
    manager: Target,
    workers: Sequence[Target] | Mapping[str, Target],
    *,
    writer: Target | None = None,
    approval: bool | Assign = False,
    assign: Assign | None = None,
    rules: Rules | None = None,
    check: Target | Mapping[str, Target] | None = None,
    repairs: int = 2,
    replans: int = 2,
    replan_on_edit: bool = True,
    max_tasks: int = 12,
    max_items: int = 50,
    concurrency: int = 100,
    inline_size: int = 2000,
    name: str | None = None,
    description: str = "",
) -> Node:
    """Have a manager turn a goal into a plan, run its tasks as they become ready, and sum up the results.

    Args:
        writer: Sums up, in place of the manager. It gets the goal and every result in full.
        approval: A person approves, edits or rejects each plan before work on it begins. An `Assign`
            says who, in place of `assign`.
        assign: Who approves plans and confirms results, and by when.
        rules: A pure function from a `Plan` to what else is wrong with it, if anything.
        check: Judges each result before others build on it, as a gate does. A dict gives one by worker.
        repairs: How often a faulty plan, or a result that fails its check, is sent back.
        replans: How often the manager may plan again after a failure, a surprise or an edited result.
        replan_on_edit: False lets the plan go on with a result that a person has edited.
        max_tasks: The most unfinished tasks in a plan.
        max_items: The longest list that a task may fan out over.
        inline_size: A result of more characters becomes an artifact, and the manager sees how it begins.
    """
    crew = named(workers, "The workers")
    checks = check if isinstance(check, Mapping) else dict.fromkeys(crew, check)
    check_function(rules, "the rules")
    if assign is not None:
        terms_of(assign)  # so that a wrong one is refused now, and not at the first request
    team = Team(
        as_node(manager),
        crew,
        {worker: Critic(one, Check) for worker, one in checks.items() if one},
        None if writer is None else as_node(writer),
        approval,
        assign,
        rules,
        check_count(repairs, "repairs", least=0),
        check_count(replans, "replans", least=0),
        replan_on_edit,
        check_count(max_tasks, "max_tasks"),
        check_count(max_items, "max_items"),
        check_count(concurrency, "the concurrency"),
        check_count(inline_size, "inline_size"),
    )
    name = name or f"orchestrate_{team.manager.name}"
    faults = [misfit(name, str, team.manager)]
    faults += [f"{key!r} cannot name a worker." for key in crew if not isinstance(key, str)]
    faults += map(cannot_be_briefed, filter(None, [*crew.values(), team.writer]))
    faults += [f"There is a check for {key!r}, but no such worker." for key in checks if key not in crew]
    refuse(name, faults)

    async def body(input: Any, ctx: Context) -> Any:
        management = Management(team, ctx, text_of(input))
        try:
            return await management.run()
        except Stopped as stop:
            stop.output = management.board.summary()
            raise

    gives = team.writer.output_type if team.writer else Any
    return Pattern("orchestrate", body, name, description, Any, gives, _outline(team))


def _outline(team: Team) -> Outline:
    outline = Outline({"manager": team.manager}, [(START, "manager", "")])
    arrows, hub = outline.arrows, "approval" if team.approval else "manager"
    if team.approval:
        arrows += [("manager", hub, "plan"), (hub, "manager", "feedback")]
    for name, worker in team.workers.items():
        last = f"worker {name}"
        outline.parts[last], outline.names[last] = worker, name
        arrows.append((hub, last, "brief"))
        if critic := team.critics.get(name):
            arrows.append((last, f"check {name}", ""))
            last = f"check {name}"
            outline.parts[last], outline.notes[last] = critic.node, "check"
        arrows.append((last, "results", ""))
        if not worker.description.strip():
            warning = f"Its worker {name} has no description, so the manager has only its name to go by."
            outline.warnings.append(warning)
    if team.replans:
        arrows.append(("results", "manager", f"replan, up to {team.replans}"))
    if team.writer is None:
        arrows.append(("results", END, "summed up"))
    else:
        outline.parts["writer"] = team.writer
        arrows += [("results", "writer", ""), ("writer", END, "")]
    return outline
