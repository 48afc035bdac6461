"""A manager that plans, workers that carry the plan out, and a new plan when something happens."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from callboard.agents.agent import Agent
from callboard.base.errors import Stopped
from callboard.base.options import check_count
from callboard.base.values import clip
from callboard.core.context import Context, Target
from callboard.core.function import as_node
from callboard.core.node import Node
from callboard.core.requests import Assign, terms_of
from callboard.outline.parts import END, START, Outline
from callboard.outline.types import misfit
from callboard.patterns._critic import text_of
from callboard.patterns._orchestrate.manager import Charter, Management, Rules
from callboard.patterns._orchestrate.plan import Brief
from callboard.patterns._orchestrate.schedule import Progress, Terms, Work, read
from callboard.patterns._orchestrate.workers import Checks, Crew, as_taken, cannot_be_briefed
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
    check: Checks = None,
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
    lead, author = as_node(manager), None if writer is None else as_node(writer)
    name = name or f"orchestrate_{lead.name}"
    crew = Crew(named(workers, "The workers"), check, check_count(repairs, "repairs", least=0))
    check_count(replans, "replans", least=0)
    check_count(max_tasks, "max_tasks")
    check_function(rules, "the rules")
    if assign is not None:
        terms_of(assign)  # so that a wrong one is refused now, and not at the first request
    approver = approval if isinstance(approval, Assign) else assign
    charter = Charter(lead, crew, bool(approval), approver, rules, max_tasks, repairs)
    terms = Terms(
        crew,
        check_count(concurrency, "the concurrency"),
        check_count(max_items, "max_items"),
        check_count(inline_size, "inline_size"),
        replan_on_edit,
        assign,
    )
    refuse(name, [misfit(name, str, lead), *crew.faults(), cannot_be_briefed(author) if author else None])

    async def body(input: Any, ctx: Context) -> Any:
        management = Management(charter, ctx, text_of(input))
        try:
            return await manage(management, ctx)
        except Stopped as stop:
            stop.output = management.board.summary()
            raise

    async def manage(management: Management, ctx: Context) -> Any:
        board, news = management.board, list[str]()

        def give_up(progress: Progress) -> NoReturn:
            board.record(progress)
            management.give_up(f"{clip(' '.join(progress.news), 1000)} No replans are left, of {replans}.")

        for replanned in itertools.count():
            await management.agree(news)
            work = Work(management.version, terms, give_up if replanned >= replans else None)
            progress = await ctx.call(work, board)
            board.record(progress)
            if not (news := progress.news):
                break
        if author is None and isinstance(lead, Agent):
            return await management.sum_up(lead)
        results = {task: await read(ctx._execution, result) for task, result in board.finished.items()}
        if author is None:
            return results
        return await ctx.call(author, as_taken(author, Brief(management.goal, results=results)))

    return Pattern(
        "orchestrate",
        body,
        name=name,
        description=description,
        takes=Any,
        gives=Any if author is None else author.output_type,
        outline=_outline(charter, author, replans),
    )


def _outline(charter: Charter, writer: Node | None, replans: int) -> Outline:
    outline = Outline({"manager": charter.manager}, [(START, "manager", "")])
    arrows, hub = outline.arrows, "approval" if charter.approval else "manager"
    if charter.approval:
        arrows += [("manager", hub, "plan"), (hub, "manager", "feedback")]
    for name, worker in charter.crew.workers.items():
        last = f"worker {name}"
        outline.parts[last], outline.names[last] = worker, name
        arrows.append((hub, last, "brief"))
        if critic := charter.crew.critics.get(name):
            arrows.append((last, f"check {name}", ""))
            last = f"check {name}"
            outline.parts[last], outline.notes[last] = critic.node, "check"
        arrows.append((last, "results", ""))
        if not worker.description.strip():
            outline.warnings.append(
                f"Its worker {name} has no description, so the manager has only its name to go by."
            )
    if replans:
        arrows.append(("results", "manager", f"replan, up to {replans}"))
    if writer is None:
        arrows.append(("results", END, "summed up"))
    else:
        outline.parts["writer"] = writer
        arrows += [("results", "writer", ""), ("writer", END, "")]
    return outline
