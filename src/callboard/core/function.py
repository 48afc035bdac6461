"""Functions as nodes. A plain one is a single effect; orchestration is replayed, and takes steps."""

import asyncio
import contextlib
import functools
import inspect
import operator
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Protocol, get_args

from callboard.base.errors import CallboardError, Stopped, Unrecorded
from callboard.base.options import check_seconds
from callboard.base.signature import Signature, innermost
from callboard.base.threads import call
from callboard.base.values import picture
from callboard.core.context import Context
from callboard.core.node import Node, check_name, preview
from callboard.core.step import Step
from callboard.journal import failures
from callboard.journal.effects import IN_DOUBT
from callboard.journal.entries import Started


class StandIns(Protocol):
    """The seam by which an evaluation takes the place of functions and models, anywhere in an app."""

    session: str  # of the attempt

    def function(self, step: Step, node: Node, input: Any, context: Any) -> Callable[[], Any] | None:
        """What to call instead of the node's function, if anything."""

    def complete(self, step: Step, model: Any, prompt: Any) -> Awaitable[Any]:
        """The reply to a model call."""


stand_ins: ContextVar[StandIns | None] = ContextVar("stand_ins", default=None)


class FromFunction(Node):
    """A node whose name, description and types are read from a Python function."""

    def __init__(self, function: Callable[..., Any], name: str | None, description: str | None) -> None:
        if isinstance(function, Node) or not callable(function):
            raise CallboardError(f"Expected a function, but got {function!r}.")
        if isinstance(inner := innermost(function), Node):
            raise CallboardError(f"Wrapping {inner!r} loses its options. Wrap its function instead.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise CallboardError(f"{inner.__name__} is a generator. Return its values as a list instead.")
        self._function = function
        self._signature = Signature(function)
        self._description = description
        self.name = check_name(self._signature.name if name is None else name)
        self.input_types, self.output_type = list(self._signature.types.values()), self._signature.returns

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

    def identity(self, input: dict[str, Any]) -> Any:
        generated = getattr(input, "generated", ())  # each replay makes those anew
        return {name: input[name] for name in input if name not in generated} if generated else input

    def other_identities(self, input: dict[str, Any]) -> list[Any]:
        return [input, FromFunction.identity(self, input), getattr(input, "given", input)]

    @property
    def defaults(self) -> dict[str, Any]:
        return self._signature.defaults

    def takes(self, names: Iterable[str]) -> bool:
        return set(names) <= set(self._signature.names)

    def parse(self, arguments: dict[str, Any], context: Any) -> dict[str, Any]:
        return self._signature.validate(arguments, context)


class Function(FromFunction):
    """One effect, which is never replayed once it has finished."""

    kind = "tool"

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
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

    def _argument_names(self) -> list[str]:
        return self._signature.names

    async def execute(self, step: Step, input: dict[str, Any]) -> Any:
        intent: Started = {"input": preview(input)}
        if self.repeatable:
            intent["repeatable"] = True
        if step.inherited.is_helper:
            intent["helper"] = True
        step.start(**intent)
        await step.execution.journal.committed()
        step.execution.journal.has_acted |= self.acts(step)
        context = Context(step)
        limit = None if self._timeout is None else asyncio.timeout(self._timeout)
        left = functools.partial(step.memo.__setitem__, "thread")
        try:
            async with limit or contextlib.nullcontext():
                other = given.function(step, self, input, context) if (given := stand_ins.get()) else None
                result = await call(other or self._signature.apply(self._function, input, context), left)
        except TimeoutError:
            if not (limit and limit.expired()):
                raise
            advice = "" if self.repeatable else ", so do not simply repeat it"
            doubt = f" {IN_DOUBT}{advice}." if self.acts(step) else ""
            raise TimeoutError(f"{self.name} timed out after {self._timeout:g} s.{doubt}") from None
        return await self.conclude(step, input, result, context)

    def acts(self, step: Step) -> bool:
        """Whether this call is an effect."""
        return not self.repeatable or "guarded" in step.marks

    async def conclude(self, step: Step, input: dict[str, Any], result: Any, context: Context[Any]) -> Any:
        """A function that has returned has finished, whatever then goes wrong."""

        def save() -> None:
            try:
                context._save_state()
            except CallboardError as error:
                if not self.acts(step):
                    raise
                fault = Unrecorded(
                    f"{self.name} succeeded, but its changes to the state were not saved. {error}"
                )
                step.marks["fault"] = failures.record(fault, step.path)

        step.state_to_save = save
        return result

    def store(self, step: Step, output: Any) -> Any:
        try:
            return super().store(step, output)
        except CallboardError as error:
            if not (self.acts(step) and step.started):
                raise
            if step.by_model:
                return f"{self.name} succeeded. Its result, a {type(output).__name__}, cannot be shown."
            step.write("settled", effect="done", output=picture(output), guarded="guarded" in step.marks)
            raise Unrecorded(str(error)) from None


def as_node(target: Node | Callable[..., Any]) -> Node:
    if isinstance(target, Node):
        return target
    return _wrap(target) if inspect.isroutine(target) else Function(target)


_wrap = lru_cache(maxsize=1024)(Function)


class Orchestration(FromFunction):
    """An async function that is replayed, and acts only through its context."""

    kind = "node"
    is_scope = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise CallboardError(f"Run {self.name} with `await ctx.call({self.name}, ...)`, or with a Runner.")

    async def execute(self, step: Step, input: dict[str, Any]) -> Any:
        scope = await step.enter(input=preview(input))
        scope.precedes = operator.ne  # one step at a time
        context: Context[Any] = Context(step, scope)
        try:
            output = await self._signature.apply(self._function, input, context)()
        except (Exception, Stopped):
            context._raise_if_unwinding()
            await context._say_all()
            raise
        await context._say_all()
        context._close()
        return output
