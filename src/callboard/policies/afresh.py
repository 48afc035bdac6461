"""A step that has waited in memory, in a kept run or beside other branches, must find what a replay would."""

from typing import Any

from callboard.base.errors import Parked, Restart
from callboard.base.fields import whole
from callboard.base.signature import Arguments
from callboard.core.function import Orchestration
from callboard.core.node import Layer, Next, Node
from callboard.core.step import Step
from callboard.policies.approval import Approval
from callboard.policies.arguments import has_changed
from callboard.policies.conversation.consent import Confirm
from callboard.policies.effects.identity import is_guarded


class JudgedAgain(Layer):
    """A call's arguments are validated again, and what layers worked out before the wait is forgotten."""

    def covers(self, node: Node, step: Step) -> bool:
        return is_guarded(node) or Approval in node.policies or Confirm in node.policies

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        if "waited" in step.memo and isinstance(input, Arguments) and has_changed(node, input):
            raise Restart  # its caller has to see that too
        before = step.memo | {"waited": True}, step.marks.copy(), step.intent.copy()
        try:
            return await next(node, step, input)
        except Parked:
            step.memo, step.marks, step.intent = before
            raise


class UsedInput(Layer):
    """An `@node` function may change its arguments in place, and then cannot be entered with them again.

    Nor can whatever passed them on, up to the nearest such function, which makes its calls anew.
    """

    def covers(self, node: Node, step: Step) -> bool:
        return isinstance(node, Orchestration) and _passer(step) is not None

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        before = _picture(input)
        try:
            return await next(node, step, input)
        finally:
            used = step if _picture(input) != before else None
            while used is not None:
                used.memo["input is used"] = True
                used = _passer(used)


def _passer(step: Step) -> Step | None:
    owner = step.scope.owner
    return None if owner is None or owner.kind == "node" else owner


def _picture(input: Any) -> Any:
    try:
        return whole(input)
    except Exception:  # so it counts as changed
        return object()
