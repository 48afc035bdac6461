"""A plain function as a node: one effect, which is never replayed once it has finished."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, get_args

from pydantic import PydanticUserError, ValidationError

from callboard.core import recovery
from callboard.core.approval import Gate
from callboard.core.assignment import Assign
from callboard.core.calling import Callback, call
from callboard.core.checks import check_seconds
from callboard.core.context import Context
from callboard.core.errors import CallboardError
from callboard.core.failures import describe
from callboard.core.guardrail import Blocked, screen
from callboard.core.node import Node, check_name, preview
from callboard.core.signature import Signature
from callboard.core.stand_ins import stand_ins
from callboard.core.step import Step
from callboard.core.values import adapter, canonical, decode

Approval = Gate | Callable[..., Any]


class FromFunction(Node):
    """A node whose name, description and types are read from a Python function."""

    def __init__(self, function: Callable[..., Any], name: str | None, description: str | None) -> None:
        if isinstance(function, Node) or not callable(function):
            raise CallboardError(f"Expected a function, but got {function!r}.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise CallboardError(f"{function.__name__} is a generator. Return its values as a list instead.")
        self._function = function
        self._signature = Signature(function)
        self._description = description
        self.name = check_name(self._signature.name if name is None else name)
        self.output_type = self._signature.returns

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"

    @property
    def description(self) -> str:  # type: ignore[override]
        return self._signature.description if self._description is None else self._description

    @property
    def parameters(self) -> dict[str, Any]:
        return self._signature.schema

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return self._signature.bind(args, kwargs)

    def unbind(self, input: dict[str, Any]) -> Any:
        return next(iter(input.values())) if len(input) == 1 else input or None

    def rebind(self, input: dict[str, Any], value: Any) -> dict[str, Any]:
        return self.bind((), dict.fromkeys(input, value) if len(input) == 1 else value or {})

    def takes(self, names: Iterable[str]) -> bool:
        return set(names) <= set(self._signature.names)

    def parse(self, arguments: dict[str, Any], context: Any) -> dict[str, Any]:
        return self._signature.validate(arguments, context)


class Function(FromFunction):
    kind = "tool"

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        allow: Callable[..., Any] | None = None,
        approval: Approval = False,
        repeatable: bool = False,
        timeout: float | None = None,
    ) -> None:
        super().__init__(function, name, description)
        if any(
            isinstance(t, type) and issubclass(t, Node)
            for t in (self.output_type, *get_args(self.output_type))
        ):
            raise CallboardError(f"{self.name} makes a tool or a node. Call it, as in {self.name}(...).")
        if timeout is not None:
            check_seconds(timeout, f"The timeout of {self.name}")
        self.repeatable = repeatable
        self._timeout = timeout
        self._approval = approval_rule(approval, self._argument_names(), self.name)
        if allow is not None and not callable(allow):
            raise CallboardError(
                f"The allow rule of {self.name} must be a function of ctx and its arguments."
            )
        self._allow = allow and Callback(
            allow, self._argument_names(), "arguments", f"The allow rule of {self.name}"
        )

    def _argument_names(self) -> list[str]:
        return self._signature.names

    async def admit(self, step: Step, input: dict[str, Any]) -> dict[str, Any]:
        if any("tool" in guardrail.on for guardrail in step.inherited.guardrails):
            call = {"tool": self.name, "arguments": canonical(input)}
            screened = await screen(step.inherited.guardrails, "tool", step, call)
            if screened != call:
                input = self.bind((), screened["arguments"])
        # Asked again after an approval, however late that comes; but not once the call may have happened.
        if (
            self._allow
            and step.started is None
            and not await decide(self._allow, step, self._signature.with_defaults(input))
        ):
            raise Blocked(f"This call to {self.name} is not permitted, so it was not made.")
        return input

    async def needs_approval(self, step: Step, input: dict[str, Any]) -> Gate:
        if self._approval is False:
            return False
        return await decide(self._approval, step, self._signature.with_defaults(input))

    async def execute(self, step: Step, input: dict[str, Any]) -> Any:
        if step.started is not None and not self.repeatable:
            answer = recovery.unknown_outcome(step, self.name, preview(input), self._result_schema())
            if answer != "retry":
                try:
                    result = decode(answer["result"], self.output_type)
                except (ValidationError, PydanticUserError):
                    result = answer["result"]
                return await self._conclude(step, input, result, Context(step))
            step.write("retry")
        step.start(input=preview(input), **({"repeatable": True} if self.repeatable else {}))
        await step.execution.journal.committed()
        context = Context(step)
        try:
            async with asyncio.timeout(self._timeout) as limit:
                other = given.function(step, self, input, context) if (given := stand_ins.get()) else None
                result = await call(other or self._signature.apply(self._function, input, context))
        except TimeoutError:
            if not limit.expired():
                raise
            doubt = "" if self.repeatable else f" {recovery.IN_DOUBT}, so do not simply repeat it."
            raise TimeoutError(f"{self.name} timed out after {self._timeout:g} s.{doubt}") from None
        return await self._conclude(step, input, result, context)

    async def _conclude(self, step: Step, input: dict[str, Any], result: Any, context: Context[Any]) -> Any:
        step.state_to_save = context._save_state
        return result

    def _result_schema(self) -> dict[str, Any]:
        try:
            return adapter(self.output_type).json_schema()
        except PydanticUserError:
            return {}


def approval_rule(approval: Approval, names: list[str], owner: str) -> Gate | Callback:
    if isinstance(approval, Gate):
        return approval
    if not callable(approval):
        raise CallboardError(
            f"The approval of {owner} must be True, False, an Assign, or a function of its arguments."
        )
    return Callback(approval, names, "arguments", f"The approval rule of {owner}")


async def decide(rule: Gate | Callback, step: Step, arguments: dict[str, Any]) -> Gate:
    if isinstance(rule, Gate):
        return rule
    try:
        verdict = await rule(arguments, ctx=Context(step), arguments=arguments)
        return verdict if isinstance(verdict, Assign) else bool(verdict)
    except Exception as error:
        raise Blocked(f"The call was not made, because a rule about it failed: {describe(error)}") from error


def as_node(target: Node | Callable[..., Any]) -> Node:
    if isinstance(target, Node):
        return target
    return _wrap(target) if inspect.isroutine(target) else Function(target)


_wrap = lru_cache(maxsize=1024)(Function)
