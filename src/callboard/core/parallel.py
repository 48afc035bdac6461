"""The node behind `ctx.parallel` and `ctx.map`."""

from typing import Any

from callboard.core import recovery
from callboard.core.concurrency import Branch, gather
from callboard.core.node import Node, perform
from callboard.core.step import Step


class Parallel(Node):
    """Its input is a list of (node, input), and it stores each branch's output as that branch stored it."""

    kind = "parallel"
    is_scope = True

    def __init__(self, name: str, limit: int | None) -> None:
        self.name = name
        self._limit = limit

    def identity(self, input: list[tuple[Node, Any]]) -> Any:
        return [[node.name, node.identity(value)] for node, value in input]

    async def execute(self, step: Step, input: list[tuple[Node, Any]]) -> list[Any]:
        scope = await step.enter()
        names = [scope.unique(node.name) for node, _ in input]
        recovery.check_skipped(scope, remaining=set(names))

        def branch(index: int) -> Branch:
            node, value = input[index]
            inner = scope.step(names[index], node.kind)

            async def run() -> Any:
                await perform(node, inner, value)
                return inner.outcome and inner.outcome.data["output"]

            return run

        return await gather(step.execution, len(input), branch, self._limit)

    def store(self, step: Step, output: Any) -> Any:
        return output

    def restore(self, stored: Any, input: list[tuple[Node, Any]]) -> list[Any]:
        return [node.restore(item, value) for (node, value), item in zip(input, stored, strict=True)]
