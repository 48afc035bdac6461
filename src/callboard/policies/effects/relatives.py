"""An approver in a fork is shown an equal effect that another run of its family has made, or may."""

from typing import Any

from callboard.core.function import Function
from callboard.core.node import Layer, Next, Node
from callboard.core.step import Step
from callboard.journal.effects import effects_of
from callboard.policies.approval import Approval
from callboard.policies.effects.identity import identity_of
from callboard.policies.effects.repeats import repeat_caution


class Relatives(Layer):
    def covers(self, node: Node, step: Step) -> bool:
        is_new = step.started is None and "caution" not in step.memo
        return (
            bool(step.execution.run.forked_from)
            and is_new
            and Approval in node.policies
            and node.kind == "tool"
        )

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        assert isinstance(node, Function)
        store, run = step.execution.store, step.execution.run
        identity, first = step.memo["effect"].identity, run.forked_from[0]
        for other in (await store.run(first), *await store.family(first)):
            for record in await effects_of(store, other) if other and other.id != run.id else ():
                is_made = record.status not in ("declined", "undone") and not record.unmade
                is_equal = record.tool == node.name and identity == identity_of(
                    node, record.arguments, recorded=True
                )
                if is_made and is_equal:
                    step.memo.setdefault("caution", repeat_caution(record, is_binding=False))
        return await next(node, step, input)
