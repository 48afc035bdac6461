"""`@node`: an async function that is replayed, and acts only through its context."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, overload

from callboard.core.context import Context
from callboard.core.errors import CallboardError
from callboard.core.function import FromFunction
from callboard.core.node import Node, preview
from callboard.core.step import Step

AsyncFunction = Callable[..., Awaitable[Any]]


class Orchestration(FromFunction):
    kind = "node"
    is_scope = True

    def __init__(self, function: AsyncFunction, name: str | None, description: str | None) -> None:
        super().__init__(function, name, description)
        if not inspect.iscoroutinefunction(function):
            raise CallboardError(
                f"@node needs an async function, and {self.name} is not one. "
                "A function that does its own work needs no decorator."
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise CallboardError(f"Run {self.name} with `await ctx.call({self.name}, ...)`, or with a Runner.")

    async def execute(self, step: Step, input: dict[str, Any]) -> Any:
        context: Context[Any] = Context(step, await step.enter(input=preview(input)))
        try:
            output = await self._signature.apply(self._function, input, context)()
        except Exception:
            context._raise_if_unwinding()
            raise
        context._close()
        return output


@overload
def node(function: AsyncFunction, /) -> Node: ...
@overload
def node(*, name: str | None = None, description: str | None = None) -> Callable[[AsyncFunction], Node]: ...
def node(
    function: AsyncFunction | None = None, /, *, name: str | None = None, description: str | None = None
) -> Any:
    """Mark an async function as orchestration.

    It runs again from its first line whenever its run resumes, with finished steps returning their recorded
    results. So it must do all its work through `ctx.call`, `ctx.parallel`, `ctx.map`, `ctx.ask`, `ctx.sleep`
    and `ctx.now`.
    """
    if function is None:
        return lambda function: Orchestration(function, name, description)
    return Orchestration(function, name, description)
