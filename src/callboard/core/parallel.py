"""The nodes behind `ctx.parallel` and `ctx.map`."""

import asyncio
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

from callboard.core import failures, recovery
from callboard.core.checks import check_count
from callboard.core.concurrency import Branch, gather
from callboard.core.errors import CallboardError
from callboard.core.execution import Execution
from callboard.core.node import Node, perform
from callboard.core.step import Scope, Step
from callboard.core.values import canonical, digest

OnError = Literal["stop", "collect"]
Branches = list[tuple[Node, Any]]
_PAGE = 1000


def collects(on_error: OnError) -> bool:
    if on_error not in ("stop", "collect"):
        raise CallboardError(f'on_error must be "stop" or "collect", not {on_error!r}.')
    return on_error == "collect"


def unpack(stored: Any) -> tuple[list[Any], dict[str, Any]]:
    """A stored result's outputs, and by index its collected errors."""
    return (stored, {}) if isinstance(stored, list) else (stored["outputs"], stored["errors"])


class Parallel(Node):
    """Its input is a list of (node, input), and it stores each branch's output as that branch stored it."""

    name = "parallel"
    kind = "parallel"
    is_scope = True
    _limit: int | None = None
    _page_size: int | None = None
    _before: Callable[[], None] | None = None  # may keep a branch from starting, by raising

    def __init__(self, on_error: OnError) -> None:
        self._collect = collects(on_error)

    def identity(self, input: Branches) -> Any:
        # In pieces, so that a long input is never copied whole.
        pieces = (input[start : start + _PAGE] for start in range(0, len(input), _PAGE))
        pictures = (canonical([[node.name, node.identity(value)] for node, value in part]) for part in pieces)
        return [self._collect, *map(digest, pictures)]

    async def execute(self, step: Step, input: Branches) -> Any:
        return await self.run_branches(step, await step.enter(), input)

    async def run_branches(self, step: Step, scope: Scope, input: Branches) -> Any:
        pages = _Pages(scope, input, self._page_size or len(input) or 1)
        await pages.check_skipped()
        errors: dict[str, Any] = {}

        def branch(index: int) -> Branch:
            node, value = input[index]
            inner: Step | None = None

            async def run() -> Any:
                nonlocal inner
                inner = inner or await pages.step(index, node.kind)
                if inner.entries and not self._collect:
                    await recovery.reopen_branch(step, inner, node.repeatable)
                try:
                    await perform(node, inner, value, self._before)
                except Exception:
                    if not (self._collect and inner.outcome and inner.outcome.kind == "failed"):
                        raise
                    errors[str(index)] = inner.outcome.data["error"]
                return inner.outcome and inner.outcome.data.get("output")

            return run

        outputs = await gather(step.execution, len(input), branch, self._limit)
        pages.close()
        return {"outputs": outputs, "errors": errors} if errors else outputs

    def store(self, step: Step, output: Any) -> Any:
        return output

    def restore(self, stored: Any, input: Branches) -> list[Any]:
        outputs, errors = unpack(stored)
        return [
            failures.rebuild(errors[str(index)]) if str(index) in errors else node.restore(output, value)
            for index, ((node, value), output) in enumerate(zip(input, outputs, strict=True))
        ]


class Map(Parallel):
    _page_size = _PAGE

    def __init__(self, node: Node, concurrency: int, on_error: OnError) -> None:
        super().__init__(on_error)
        self.name = f"map:{node.name}"
        self._node = node
        self._limit = check_count(concurrency, "the concurrency")

    @property
    def concurrency(self) -> int:
        return self._limit or 1

    def part(self, concurrency: int, before: Callable[[], None]) -> "Map":
        """The same map, for a child run that has some of its items."""
        part = copy.copy(self)
        part._limit, part._before = concurrency, before
        return part

    async def execute(self, step: Step, input: Branches) -> Any:
        scope = await step.enter()
        if isinstance(step.execution, Spreading):
            return await step.execution.run_map(self, step, scope, input)
        return await self.run_branches(step, scope, input)

    def branch(self, item: Any) -> tuple[Node, Any]:
        try:
            return self._node, self._node.bind((item,), {})
        except CallboardError as error:
            if not self._collect:
                raise
            return _Unfit(self._node), str(error)


class Spreading(Execution, ABC):
    """An execution whose maps may run elsewhere, as child runs."""

    @abstractmethod
    async def run_map(self, node: Map, step: Step, scope: Scope, input: Branches) -> Any:
        """Give what `node.run_branches` would."""


class _Unfit(Node):
    """Stands in for a node on an item that it refused. Its input is the reason."""

    def __init__(self, node: Node) -> None:
        self.name, self.kind, self.output_type = node.name, node.kind, node.output_type

    def identity(self, input: Any) -> None:
        return None

    async def execute(self, step: Step, input: str) -> Any:
        raise CallboardError(input)


class _Pages:
    """Branches after the first page go in scopes such as `from:1001`, which a replay reads one at a time."""

    def __init__(self, scope: Scope, branches: Branches, size: int) -> None:
        self._names = [scope.unique(node.name) for node, _ in branches]
        self._size = size
        self._scopes = {0: scope}
        self._steps = {
            start: scope.step(f"from:{start + 1}", "parallel") for start in range(size, len(branches), size)
        }
        self._opening = asyncio.Lock()

    async def check_skipped(self) -> None:
        for start in {0, max(self._steps, default=0)}:  # a shorter list loses items only at its end
            if start == 0 or self._steps[start].entries:
                recovery.check_skipped(await self._scope(start), set(self._names[start : start + self._size]))

    async def step(self, index: int, kind: str) -> Step:
        return (await self._scope(index - index % self._size)).step(self._names[index], kind)

    def close(self) -> None:
        for step in self._steps.values():
            if step.outcome is None:
                step.end("finished", output=None)

    async def _scope(self, start: int) -> Scope:
        if start not in self._scopes:
            async with self._opening:
                if start not in self._scopes:
                    self._scopes[start] = await self._steps[start].enter()
        return self._scopes[start]
