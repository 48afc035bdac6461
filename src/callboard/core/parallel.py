"""Running branches at once, so that one that waits holds up none of the others."""

import asyncio
import contextlib
import contextvars
import copy
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal

from callboard.base.errors import CallboardError, Interrupted, Parked, Restart, Stopped, Unwind
from callboard.base.options import check_count
from callboard.base.values import canonical, digest
from callboard.core import recovery
from callboard.core.execution import Execution
from callboard.core.node import Node, perform
from callboard.core.step import Scope, Step
from callboard.journal import failures
from callboard.journal.entries import StepType

Branch = Callable[[], Awaitable[Any]]
Hold = Callable[[Parked], Awaitable[bool]]  # waits in place until the run is woken, or declines
_POLL_SECONDS = 0.05


async def gather(
    execution: Execution,
    count: int,
    branch: Callable[[int], Branch],
    limit: int | None = None,
    after: Mapping[int, set[int]] | None = None,
    hold: Hold | None = None,
) -> list[Any]:
    """Run `branch(0)` to `branch(count - 1)`, at most `limit` at a time, and return results in order.

    A branch starts only when those that `after` lists for it have finished. One that parks gives up its
    slot, and is replayed if its answer or time comes while others still run. Nothing is raised until
    every running branch has ended, since cancelling one would leave its effect unknown.
    """
    if count == 1:
        return [await branch(0)()]
    results: list[Any] = [None] * count
    held = {index: set(before) for index, before in (after or {}).items() if before}

    def keeping_result(index: int) -> Branch:
        work: Branch | None = None

        async def run() -> None:
            nonlocal work
            work = work or branch(index)
            results[index] = await work()
            for later, before in list(held.items()):
                before.discard(index)
                if not before:
                    del held[later]
                    group.add(later, keeping_result(later))

        return run

    at_first_held = set(held)
    free = ((index, keeping_result(index)) for index in range(count) if index not in at_first_held)
    group = Group(execution, limit, free)
    await group.run(hold)
    return results


class Group:
    """Branches that run at once, and may add more. Of several errors, the lowest index's is raised."""

    def __init__(
        self, execution: Execution, limit: int | None = None, backlog: Iterable[tuple[int, Branch]] = ()
    ) -> None:
        self._execution = execution
        self._limit = limit or math.inf
        self._backlog = iter(backlog)  # read only as slots come free
        self._ready: deque[tuple[int, Branch]] = deque()
        self._running: dict[int, asyncio.Task[None]] = {}
        self._parked: dict[int, tuple[Branch, Parked]] = {}
        self._errors: dict[int, BaseException] = {}
        self._changed = asyncio.Event()
        self._context = contextvars.copy_context()  # so that no branch inherits what another one set
        self._inbox = execution.run.inbox
        self._wake_at: float | None = None

    def add(self, index: int, branch: Branch) -> None:
        """No other unfinished branch may have this index."""
        self._ready.append((index, branch))

    async def run(self, hold: Hold | None = None) -> None:
        try:
            while True:
                self._wake_parked()
                self._start_ready()
                if not self._running:
                    if hold and self._parked and not self._errors and await hold(self._waits()):
                        self._inbox = -1  # so that it looks at them all again
                        continue
                    break
                self._changed.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS if self._parked else None):
                        await self._changed.wait()
        finally:
            self._limit = 0
            tasks = list(self._running.values())
            for task in tasks:
                task.cancel()
            if tasks:
                await asyncio.wait(tasks)
        if self._errors:
            raise min(self._errors.items(), key=_precedence)[1]
        if self._parked:
            raise self._waits()

    def _waits(self) -> Parked:
        return Parked(frozenset().union(*[wait.requests for _, wait in self._parked.values()]), self._wake_at)

    def _start_ready(self) -> None:
        while not self._errors and len(self._running) < self._limit:
            coming = self._ready.popleft() if self._ready else next(self._backlog, None)
            if coming is None:
                return
            self._running[coming[0]] = asyncio.create_task(self._run(*coming), context=self._context.copy())

    async def _run(self, index: int, branch: Branch) -> None:
        try:
            await branch()
        except Parked as parked:
            self._park(index, branch, Parked(parked.requests, parked.wake_at))  # without its frames
        except (Exception, Unwind) as error:
            self._errors[index] = error
        except BaseException:
            self._changed.set()
            raise
        finally:
            del self._running[index]
        # Here and not in `run`, so that the next intent is in time to share a commit with this result.
        self._start_ready()
        if self._parked or not self._running:
            self._changed.set()

    def _park(self, index: int, branch: Branch, parked: Parked) -> None:
        if self._execution.can_wake(parked):
            self._ready.appendleft((index, branch))
            return
        self._parked[index] = branch, parked
        if parked.wake_at is not None:
            self._wake_at = min(parked.wake_at, self._wake_at or parked.wake_at)

    def _wake_parked(self) -> None:
        execution, parked = self._execution, self._parked
        timer_due = self._wake_at is not None and self._wake_at <= execution.now()
        if timer_due or self._inbox != execution.run.inbox:
            self._inbox, news = execution.run.inbox, execution.arrived.union(execution.answers)
            asked = [i for i, (_, wait) in parked.items() if timer_due or not news.isdisjoint(wait.requests)]
            for index in [index for index in asked if execution.can_wake(parked[index][1])]:
                self._ready.appendleft((index, parked.pop(index)[0]))
            if self._wake_at is not None:
                self._wake_at = min([w.wake_at for _, w in parked.values() if w.wake_at], default=None)


def _precedence(item: tuple[int, BaseException]) -> tuple[bool, bool, int]:
    index, error = item
    return not isinstance(error, Interrupted | Restart), isinstance(error, Stopped), index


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

        outputs = await gather(step.execution, len(input), branch, self._limit, hold=step.memo.get("hold"))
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
        if step.execution.spreader is not None:
            return await step.execution.spreader.run_map(self, step, scope, input)
        return await self.run_branches(step, scope, input)

    def branch(self, item: Any) -> tuple[Node, Any]:
        try:
            return self._node, self._node.bind((item,), {})
        except CallboardError as error:
            if not self._collect:
                raise
            return _Unfit(self._node), str(error)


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
                scope, names = await self._scope(start), self._names[start : start + self._size]
                bases = dict.fromkeys(map(recovery.base_of, names)) if scope.unvisited and not start else {}
                recovery.check_skipped(
                    scope, set(names), [name for name in bases if name not in scope.unvisited]
                )

    async def step(self, index: int, kind: StepType) -> Step:
        return (await self._scope(index - index % self._size)).step(self._names[index], kind)

    def close(self) -> None:
        for step in self._steps.values():
            if step.outcome is None:
                step.finish(None)

    async def _scope(self, start: int) -> Scope:
        if start not in self._scopes:
            async with self._opening:
                if start not in self._scopes:
                    self._scopes[start] = await self._steps[start].enter()
        return self._scopes[start]
