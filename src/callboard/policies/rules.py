"""Rules that code decides about one call, such as a tool's `allow=`."""

import difflib
import inspect
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from callboard.base.errors import Blocked, CallboardError
from callboard.base.threads import Callback
from callboard.core.context import Context
from callboard.core.node import Layer, Next, Node
from callboard.core.requests import Assign
from callboard.core.step import Step
from callboard.journal import failures
from callboard.policies.arguments import complete, refuse_non_finite, with_generated

Predicate = Callable[[Step, Any], Awaitable[Any]]  # of a step and its input
ArgumentsOf = Callable[[Any], dict[str, Any]]


@dataclass(frozen=True)
class Block:
    """The verdict of a guardrail or a rule: go no further."""

    reason: str = ""


@dataclass(frozen=True)
class Rule:
    """For `allow=`: a predicate on `ctx` and the arguments, and what the model is told when it is false."""

    predicate: Callable[..., Any]
    reason: str

    def __post_init__(self) -> None:
        if not (callable(self.predicate) and isinstance(self.reason, str) and self.reason.strip()):
            raise CallboardError(
                'A Rule takes a predicate and then its reason: Rule(lambda ctx: ..., "Why not").'
            )


AllowOption = Rule | Callable[..., Any] | Sequence[Rule | Callable[..., Any]] | None


def predicate_of(
    function: Callable[..., Any], names: Sequence[str], arguments_of: ArgumentsOf, what: str
) -> Predicate:
    """From a user's function of `ctx` and the arguments. One that fails refuses the call."""
    callback = Callback(function, names, "arguments", what)
    for name in inspect.signature(function).parameters.keys() - {*names, "ctx", "arguments"}:
        if meant := next(iter(difflib.get_close_matches(name, names, 1, 0.85)), None):
            raise CallboardError(f"{what} takes {name!r}, which is no argument. Did you mean {meant}?")

    async def decide(step: Step, input: Any) -> Any:
        arguments = arguments_of(input)
        try:
            refuse_non_finite(input, but_infinity=True)
            verdict = await callback(arguments, ctx=Context(step), arguments=arguments)
            bool(verdict)  # an array has no truth value
        except Blocked:
            raise
        except Exception as error:
            step.memo["reason"] = "It could not be checked."
            raise Blocked(
                f"The call was not made, because a rule about it failed: {failures.describe(error)}"
            ) from error
        return verdict

    return decide


class Vetting(Layer):
    """A layer that only refuses or rewrites the input. It also sees the input as an approver edits it."""

    @abstractmethod
    async def vet(self, node: Node, step: Step, input: Any) -> Any:
        """The input to go on with."""

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        return await next(node, step, await self.vet(node, step, input))


async def vet_again(node: Node, step: Step, input: Any) -> Any:
    for layer in step.execution.layers_for(node.policies):
        if isinstance(layer, Vetting) and layer.covers(node, step):
            input = await layer.vet(node, step, input)
    return input


is_in_run = ContextVar("is_in_run", default=False)


class InRun(Layer):
    """Lets a tool that needs somebody's consent refuse a direct call, which would pass all the layers by."""

    def covers(self, node: Node, step: Step) -> bool:
        return not step.scope.path

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        is_in_run.set(True)  # a run has a task, and so a context, of its own
        return await next(node, step, input)


class Check(NamedTuple):
    predicate: Predicate
    reason: str | None
    label: str  # for whoever reads the policy or a trace


@dataclass(frozen=True)
class Allow:
    checks: tuple[Check, ...]


def allow_policy(
    option: AllowOption, names: list[str], arguments_of: ArgumentsOf, owner: str
) -> dict[type, Any]:
    """From a user's `allow=`."""
    checks: list[Check] = []
    for one in () if option is None else option if isinstance(option, list | tuple) else [option]:
        function, reason = (one.predicate, one.reason) if isinstance(one, Rule) else (one, None)
        if not callable(function) or isinstance(function, Node):
            raise CallboardError(
                f"The allow rule of {owner} must be a function of ctx and its arguments, "
                "a Rule, or a list of them."
            )
        name = getattr(function, "__name__", "<lambda>")
        label = reason or (f"rule {len(checks) + 1}" if name == "<lambda>" else name)
        predicate = predicate_of(function, names, arguments_of, f"The allow rule of {owner}")
        checks.append(Check(predicate, reason, label))
    return {Allow: Allow(tuple(checks))} if checks else {}


class AllowRule(Vetting):
    """It is asked again after an approval, however late; but not once the call may have happened."""

    policy = Allow

    def covers(self, node: Node, step: Step) -> bool:
        return Allow in node.policies and step.started is None

    async def vet(self, node: Node, step: Step, input: Any) -> Any:
        for check in node.policies[Allow].checks:
            step.marks["rule"] = check.label  # for as long as it may refuse
            verdict = await check.predicate(step, input)
            if not verdict or isinstance(verdict, Block):
                reason = (verdict.reason if isinstance(verdict, Block) else None) or check.reason
                step.memo["reason"] = reason
                refusal = f"This call to {node.name} is not permitted, so it was not made."
                raise Blocked(f"{refusal} {reason or ''}".strip())
            if _is_ambiguous(verdict):
                sort = "text" if isinstance(verdict, str) else f"a {type(verdict).__name__}"
                raise Blocked(
                    f"This call to {node.name} was not made, because its allow rule gave {sort}, "
                    "which could mean yes or no. "
                    "To refuse with a reason, return Block(reason). To allow, return True or bool(...)."
                )
        del step.marks["rule"]
        return input


async def allowed_as_shown(node: Node, step: Step, input: Any, shown: Any) -> Any:
    """The input with the generated values that a person saw. The rules were asked about fresh ones."""
    restored, rule = with_generated(node, input, shown), AllowRule()
    is_other = rule.covers(node, step) and complete(node, restored) != complete(node, input)
    return await rule.vet(node, step, restored) if is_other else restored


def _is_ambiguous(verdict: Any) -> bool:
    """It is true, and yet it may well have been meant as a refusal."""
    if isinstance(verdict, list):
        return any(item is False or isinstance(item, str | Block) for item in verdict)
    if isinstance(verdict, dict):
        says_no = any(verdict.get(key) is False for key in ("allowed", "allow", "ok"))
        return says_no or bool(verdict.get("error"))
    is_unasked = callable(verdict) or isinstance(verdict, Iterator | Rule | Assign)
    is_complaint = isinstance(verdict, str | bytes | tuple | BaseException)
    return is_unasked or is_complaint or not getattr(verdict, "allowed", True)


@dataclass(frozen=True)
class IfBlocked:
    reply: Callable[[Step, Any, str], Awaitable[str | None]]  # of a step, its input and the refusal


class BlockedReply(Layer):
    """Code words the reply to a model's call that did nothing, whichever layer refused it."""

    policy = IfBlocked

    def covers(self, node: Node, step: Step) -> bool:
        return step.by_model

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        try:
            return await next(node, step, input)
        except Blocked as refusal:
            # The user reads this, so a refusal with advice or an error for the model leaves plainer words.
            reason = step.memo.get("reason") or str(refusal)
            if text := await node.policies[IfBlocked].reply(step, input, reason):
                step.marks["if_blocked"] = text
            raise
