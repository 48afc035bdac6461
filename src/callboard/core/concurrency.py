"""Running branches at once, so that one that waits holds up none of the others."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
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
    return await _Group(execution, count, branch, limit or count, after or {}).run()


class _Group:
    def __init__(
        self,
        execution: Execution,
        count: int,
        branch: Callable[[int], Branch],
        limit: int,
        after: Mapping[int, set[int]],
    ) -> None:
        self._execution = execution
        self._branch = branch
        self._limit = limit
        self._results: list[Any] = [None] * count
        self._held = {index: set(before) for index, before in after.items() if before}
        self._ready: deque[tuple[int, Branch | None]] = deque(
            (index, None) for index in range(count) if index not in self._held
        )
        self._running: dict[int, asyncio.Task[None]] = {}
        self._parked: dict[int, tuple[Branch, Parked]] = {}
        self._errors: dict[int, BaseException] = {}
        self._changed = asyncio.Event()
        self._inbox = execution.run.inbox
        self._wake_at: float | None = None

    async def run(self) -> list[Any]:
        try:
            while True:
                self._wake_parked()
                while self._ready and not self._errors and len(self._running) < self._limit:
                    index, branch = self._ready.popleft()
                    self._running[index] = asyncio.create_task(self._run(index, branch))
                if not self._running:
                    break
                self._changed.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS if self._parked else None):
                        await self._changed.wait()
        finally:
            tasks = list(self._running.values())
            for task in tasks:
                task.cancel()
            if tasks:
                await asyncio.wait(tasks)
        if self._errors:
            raise min(self._errors.items(), key=_precedence)[1]
        if self._parked:
            raise Parked.together(parked for _, parked in self._parked.values())
        return self._results

    async def _run(self, index: int, branch: Branch | None) -> None:
        try:
            branch = branch or self._branch(index)
            try:
                self._results[index] = await branch()
            except Parked as parked:
                self._park(index, branch, parked.with_traceback(None))
            else:
                self._release(index)
        except (Exception, Unwind) as error:
            self._errors[index] = error
        finally:
            del self._running[index]
            self._changed.set()

    def _release(self, finished: int) -> None:
        for index, before in list(self._held.items()):
            before.discard(finished)
            if not before:
                del self._held[index]
                self._ready.append((index, None))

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
