"""A manager's workers: how each is handed a brief, and how its result is checked."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from pydantic import BaseModel

from callboard.base.errors import CallboardError
from callboard.core.context import Context, Target
from callboard.core.node import Node
from callboard.outline.types import IGNORED, input_type, members, type_name
from callboard.patterns._critic import Check, Critic, answering, cannot_revise, reads_text, revise
from callboard.patterns._orchestrate.plan import Brief, Plan, Task
from callboard.tools import orchestration

Checks = Target | Mapping[str, Target] | None


class Crew:
    def __init__(self, workers: dict[str, Node], checks: Checks, repairs: int) -> None:
        self.workers = workers
        by_worker = (
            checks if isinstance(checks, Mapping) else dict.fromkeys(workers if checks else [], checks)
        )
        self.critics = {name: Critic(check, Check) for name, check in by_worker.items() if check}
        self._repairs = repairs

    def faults(self) -> Iterator[str | None]:
        for name, node in self.workers.items():
            yield cannot_be_briefed(node) if isinstance(name, str) else f"{name!r} cannot name a worker."
        for name in self.critics.keys() - self.workers.keys():
            yield f"There is a check for {name!r}, but no such worker."

    def roster(self) -> str:
        """The workers, as the manager reads of them."""
        lines = []
        for name, node in self.workers.items():
            kind = node.output_type
            is_model = isinstance(kind, type) and issubclass(kind, BaseModel)
            fields = kind.model_fields.items() if is_model else ()
            gives = ", ".join(f"{key}: {type_name(each.annotation)}" for key, each in fields)
            gives = gives or ("" if type_name(kind) in ("Any", "str") else type_name(kind))
            lines.append(" ".join(f"- {name}: {node.description} {gives and f'Gives {gives}.'}".split()))
        return "\n".join(lines)

    def worker(self, task: Task, plan: Plan) -> Node:
        node = self.workers[task.worker]
        if task._source is None:  # an agent that would write prose is asked for what later tasks need
            if _refer_to(task, [other._source for other in plan.tasks]):
                node = answering(node, list[str])
            elif _refer_to(task, [other._condition for other in plan.tasks]):
                node = answering(node, bool)
        critic = self.critics.get(task.worker)
        return node if critic is None else _checked(node, critic, self._repairs)

    def input(self, node: Node, brief: Brief) -> Any:
        return node.bind((as_taken(node, brief),), {})


def as_taken(node: Node, brief: Brief) -> Brief | str:
    return brief if Brief in members(input_type(node)) else str(brief)


def cannot_be_briefed(node: Node) -> str | None:
    wanted = input_type(node)
    if wanted == IGNORED or {Any, str, Brief} & set(members(wanted)):
        return None
    return f"{node.name} takes {type_name(wanted)}, but will be given a brief. Make it take str or Brief."


def _refer_to(task: Task, references: Sequence[Any]) -> bool:
    return any(reference and reference.task == task.id for reference in references)


def _checked(worker: Node, critic: Critic, repairs: int) -> Node:
    async def body(brief: Brief, ctx: Context) -> Any:
        given, left = as_taken(worker, brief), 0 if cannot_revise(worker) else repairs
        asked = str(brief) if reads_text(critic.node) else brief
        result = await ctx.call(worker, deepcopy(given))
        while not (verdict := await critic.judge(ctx, result, asked)).passed:
            if not (left and verdict.feedback):
                why = f": {verdict.feedback}" if verdict.feedback else "."
                raise CallboardError(f"Its result did not pass {critic.node.name}{why}")
            left -= 1
            result = await revise(ctx, worker, given, result, verdict.feedback)
        return result

    checked = orchestration.node(name=worker.name)(body)
    checked.output_type = worker.output_type
    return checked
