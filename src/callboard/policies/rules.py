"""Rules that code decides about one call, such as a tool's `allow=`."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from callboard.base.errors import Blocked
from callboard.base.threads import Callback
from callboard.core.context import Context
from callboard.core.node import Layer, Next, Node
from callboard.core.requests import Assign
from callboard.core.step import Step
from callboard.journal import failures

Rule = Callable[[Step, Any], Awaitable[bool | Assign]]  # of a step and its input


def rule_of(
    function: Callable[..., Any],
    names: Iterable[str],
    arguments_of: Callable[[Any], dict[str, Any]],
    what: str,
) -> Rule:
    """From a user's function of `ctx` and the arguments. One that fails refuses the call."""
    callback = Callback(function, names, "arguments", what)

    async def decide(step: Step, input: Any) -> bool | Assign:
        arguments = arguments_of(input)
        try:
            verdict = await callback(arguments, ctx=Context(step), arguments=arguments)
            return verdict if isinstance(verdict, Assign) else bool(verdict)
        except Exception as error:
            raise Blocked(
                f"The call was not made, because a rule about it failed: {failures.describe(error)}"
            ) from error

    return decide


class Vetting(Layer):
    """A layer that only refuses or rewrites the input. It also sees the input as an approver edits it."""

    @abstractmethod
    async def vet(self, node: Node, step: Step, input: Any) -> Any:
        """The input to go on with."""

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        return await next(node, step, await self.vet(node, step, input))


async def vet_again(node: Node, step: Step, input: Any) -> Any:
    for layer in step.execution.services.layers:
        if isinstance(layer, Vetting) and layer.covers(node, step):
            input = await layer.vet(node, step, input)
    return input


@dataclass(frozen=True)
class Allow:
    rule: Rule


class AllowRule(Vetting):
    """It is asked again after an approval, however late; but not once the call may have happened."""

    def covers(self, node: Node, step: Step) -> bool:
        return Allow in node.policies and step.started is None

    async def vet(self, node: Node, step: Step, input: Any) -> Any:
        if not await node.policies[Allow].rule(step, input):
            raise Blocked(f"This call to {node.name} is not permitted, so it was not made.")
        return input


@dataclass(frozen=True)
class IfBlocked:
    reply: Callable[[Step, Any, str], Awaitable[str | None]]  # of a step, its input and the refusal


class BlockedReply(Layer):
    """Code words the reply to a model's call that did nothing, whichever layer refused it."""

    def covers(self, node: Node, step: Step) -> bool:
        return IfBlocked in node.policies and step.by_model

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        try:
            return await next(node, step, input)
        except Blocked as refusal:
            if text := await node.policies[IfBlocked].reply(step, input, str(refusal)):
                step.marks["if_blocked"] = text
            raise
