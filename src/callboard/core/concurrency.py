"""Running branches at once, so that one that waits holds up none of the others."""

import asyncio
import contextlib
import contextvars
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from callboard.core.execution import Execution
from callboard.core.signals import Interrupted, Parked, Stopped, Unwind

Branch = Callable[[], Awaitable[Any]]
_POLL_SECONDS = 0.05


async def gather(
    execution: Execution,
    count: int,
    branch: Callable[[int], Branch],
    limit: int | None = None,
    after: Mapping[int, set[int]] | None = None,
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
    await group.run()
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

    async def run(self) -> None:
        try:
            while True:
                self._wake_parked()
                self._start_ready()
                if not self._running:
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
            raise Parked.together(parked for _, parked in self._parked.values())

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
            self._park(index, branch, parked.with_traceback(None))
        except (Exception, Unwind) as error:
            self._errors[index] = error
        finally:
            del self._running[index]
            if self._parked or not self._running:
                self._changed.set()
        # Here and not in `run`, so that the next intent is in time to share a commit with this result.
        self._start_ready()

    def _park(self, index: int, branch: Branch, parked: Parked) -> None:
        if self._execution.can_wake(parked):
            self._ready.appendleft((index, branch))
            return
        self._parked[index] = branch, parked
        if parked.wake_at is not None:
            self._wake_at = min(parked.wake_at, self._wake_at or parked.wake_at)

    def _wake_parked(self) -> None:
        timer_due = self._wake_at is not None and self._wake_at <= self._execution.now()
        if timer_due or self._inbox != self._execution.run.inbox:
            parked, self._parked = self._parked, {}
            self._inbox, self._wake_at = self._execution.run.inbox, None
            for index, (branch, wait) in parked.items():
                self._park(index, branch, wait)


def _precedence(item: tuple[int, BaseException]) -> tuple[bool, bool, int]:
    index, error = item
    return not isinstance(error, Interrupted), isinstance(error, Stopped), index
