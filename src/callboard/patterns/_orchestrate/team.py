"""A manager's team and its terms: how each worker is handed a brief, and how its result is checked."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from callboard.base.errors import CallboardError
from callboard.core.context import Context
from callboard.core.node import Node
from callboard.core.requests import Assign
from callboard.outline.types import IGNORED, input_type, members, type_name
from callboard.patterns._critic import ChainCheck, Critic, answering, reads_text, repaired
from callboard.patterns._orchestrate.plan import Brief, Plan, Task
from callboard.tools import orchestration

Rules = Callable[[Plan], bool | str | Iterable[str] | None]


@dataclass(frozen=True)
class Team:
    """See `orchestrate`."""

    manager: Node
    workers: dict[str, Node]
    critics: dict[str, Critic]
    writer: Node | None
    approval: bool | Assign
    assign: Assign | None
    rules: Rules | None
    repairs: int
    replans: int
    replan_on_edit: bool
    max_tasks: int
    max_items: int
    concurrency: int
    inline_size: int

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
            if any(other._source and other._source.task == task.id for other in plan.tasks):
                node = answering(node, list[str])
            elif any(other._condition and other._condition.task == task.id for other in plan.tasks):
                node = answering(node, bool)
        critic = self.critics.get(task.worker)
        return node if critic is None else _checked(node, ChainCheck(critic, self.repairs))


def as_taken(node: Node, brief: Brief) -> Brief | str:
    return brief if Brief in members(input_type(node)) else str(brief)


def cannot_be_briefed(node: Node) -> str | None:
    wanted = input_type(node)
    if wanted == IGNORED or {Any, str, Brief} & set(members(wanted)):
        return None
    return f"{node.name} takes {type_name(wanted)}, but will be given a brief. Make it take str or Brief."


def _checked(worker: Node, check: ChainCheck) -> Node:
    async def body(brief: Brief, ctx: Context) -> Any:
        shown = str(brief) if reads_text(check.critic.node) else brief
        result, refusal = await repaired(ctx, worker, [check], as_taken(worker, brief), shown)
        if refusal:
            raise CallboardError("Its result did not pass {}{}".format(*refusal))
        return result

    checked = orchestration.node(name=worker.name)(body)
    checked.output_type = worker.output_type
    return checked
