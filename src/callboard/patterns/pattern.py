"""A pattern is an `@node` function whose types and picture come from the nodes that it was given."""

from collections.abc import Awaitable, Callable
from typing import Any

from callboard.core.context import Context
from callboard.core.orchestration import node
from callboard.core.step import Step
from callboard.workflow.composite import Composite, Outline


class Pattern(Composite):
    def __init__(
        self,
        kind: str,
        body: Callable[[Any, Context], Awaitable[Any]],
        *,
        name: str,
        description: str,
        takes: Any,
        gives: Any,
        outline: Outline,
    ) -> None:
        """`body` takes `input` and `ctx`."""
        super().__init__(name, description, takes, gives)
        self.kind = kind
        self.outline = outline
        self._body = node(name=name)(body)

    async def execute(self, step: Step, input: Any) -> Any:
        return await self._body.execute(step, {"input": input})
