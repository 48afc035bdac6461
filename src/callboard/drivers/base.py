"""What every driver offers, and the part that they share: take the lease, and advance one run here."""

import asyncio
import contextlib
import logging
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from callboard.core.advance import advance
from callboard.core.budget import LOANS, Budget
from callboard.core.errors import CallboardError, StoreError
from callboard.core.execution import Execution, Listener, Services
from callboard.core.node import Node
from callboard.core.records import Changes, Lease, Run
from callboard.core.signals import Interrupted
from callboard.drivers.owners import is_dead, new_owner

T = TypeVar("T")
log = logging.getLogger("callboard")
POLL_SECONDS = 0.25
GRACE_SECONDS = 5.0


class Driver(ABC):
    inbox_seconds = POLL_SECONDS  # how often a live run looks for what other processes sent it
    is_cluster = False

    def __init__(self, services: Services, root: Node | None) -> None:
        """Without a root it can only cancel."""
        self.on_advance: Callable[[str], None] | None = None  # is told each run that came to rest here
        self._services = services
        self._store = services.store
        self._root = root
        self._live: dict[str, Execution] = {}
        self._changing_live = threading.Lock()
        self._tasks: dict[asyncio.Task[Any], str] = {}
        self._queues: weakref.WeakValueDictionary[Any, asyncio.Lock] = weakref.WeakValueDictionary()

    @property
    @abstractmethod
    def lease_seconds(self) -> float:
        """How long a process that has gone silent keeps its runs."""

    @abstractmethod
    def advance(
        self,
        run: Run,
        *,
        listener: Listener | None = None,
        resume: bool = False,
        budget: Budget | None = None,
    ) -> asyncio.Task[Any]:
        """Have a run advanced if it is due; with `resume`, unless it is over. The task ends when it rests."""

    @abstractmethod
    def start(self, run: Run) -> None:
        """Like `advance`, where nobody waits for the outcome."""

    @abstractmethod
    async def wait_for_turn(self, run: Run) -> None:
        """Return once nothing that was ahead in the run's session is still being worked on."""

    @abstractmethod
    async def run_due(self, app: str) -> list[str]:
        """Have each due run advanced once, and give their ids."""

    @abstractmethod
    async def serve(self, app: str, concurrency: int) -> None:
        """Advance due runs here until cancelled. Those under way then go on until `close`."""

    async def check(self, app: str) -> None:
        """Raise if something that serving needs cannot be reached."""
        await self._store.runs(app=app, session="", limit=1)

    async def cancel(self, run: Run) -> None:
        await self._store.cancel(run.id)
        await self.cancel_children(run.meters.get(LOANS, ()))
        task = self.advance(run)
        # Only a running run has to be waited for; another's session may be busy for a long time.
        await asyncio.wait([task], timeout=None if run.status == "running" else 2 * POLL_SECONDS)
        if task.done():
            task.result()

    async def cancel_children(self, ids: Iterable[str]) -> None:
        for run_id in list(ids):
            await self._store.cancel(run_id)
            if (child := await self._store.run(run_id)) and self.is_due(child):
                self.start(child)

    async def make_due(self, known: Run, budget: Budget | None = None) -> None:
        """Write down that a run is to be resumed, so that it is, by whichever process comes to it."""
        async with self.lease(known) as lease:
            while (
                lease and (run := await self._store.run(known.id)) and run.status not in ("done", "cancelled")
            ):
                run.budget, run.due_at = budget or run.budget, 0.0
                if await self._store.commit(lease, run, Changes()):
                    return

    async def close(self, grace: float = GRACE_SECONDS) -> None:
        """Start nothing new, and give steps in flight a moment, so that their outcomes are known."""
        loop = asyncio.get_running_loop()
        tasks = [task for task in list(self._tasks) if task.get_loop() is loop]
        for task in tasks:
            if execution := self._live.get(self._tasks[task]):
                execution.closing = True
            else:
                task.cancel()
        if tasks:
            _, slow = await asyncio.wait(tasks, timeout=grace)
            for task in slow:
                task.cancel()
            await asyncio.wait(tasks)

    def is_due(self, run: Run) -> bool:
        return run.due_at is not None and run.due_at <= self._services.clock()

    @contextlib.asynccontextmanager
    async def lease(self, run: Run, queue: bool = True) -> AsyncIterator[Lease | None]:
        """The right to write to a run. If its session is busy, wait; without `queue`, give None."""
        # Child runs write nothing that their session shares, so each has a lease of its own.
        name = f"{run.session}/{run.id}" if run.parent else run.session
        # The lock keeps this process's messages to one session in order; the lease keeps other processes out.
        turn = self._queues.setdefault((asyncio.get_running_loop(), run.app, name), asyncio.Lock())
        if turn.locked() and not queue:
            yield None
            return
        async with turn:
            with new_owner() as owner:
                pause = 0.01
                while not (
                    lease := await self._store.acquire(run.app, name, owner, self.lease_seconds, is_dead)
                ):
                    if not queue:
                        break
                    await asyncio.sleep(pause := min(2 * pause, POLL_SECONDS))
                try:
                    yield lease
                finally:
                    with contextlib.suppress(StoreError):  # then it lapses with its owner
                        if lease is not None and not lease.is_given_up:
                            await self._store.release(lease)

    def _track(self, run_id: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks[task] = run_id
        task.add_done_callback(self._tasks.pop)
        return task

    async def _advance_here(
        self,
        known: Run,
        listener: Listener | None = None,
        *,
        queue: bool,
        resume: bool = False,
        budget: Budget | None = None,
    ) -> bool:
        """Tells whether there was anything to do."""
        if execution := self._live.get(known.id):
            execution.poke()
        async with self.lease(known, queue) as lease:
            run = await self._store.run(known.id) if lease else None
            if lease is None or run is None or run.status in ("done", "cancelled"):
                return False
            if not (resume or self.is_due(run)) or (self._root is None and not run.cancelling):
                return False
            run.budget = budget or run.budget
            if self.is_cluster or run.parent or LOANS in run.meters:
                await self._execute_with_children(lease, run, listener)
            else:
                await self._execute(Execution(self._services, lease, run, listener), self._root, lease)
        if self.on_advance is not None:
            self.on_advance(run.id)
        return True

    async def _execute_with_children(self, lease: Lease, run: Run, listener: Listener | None) -> None:
        from callboard.drivers.children.child import Child, Share  # most processes never need them
        from callboard.drivers.children.parent import Parent

        if run.parent:
            child = Child(self._services, lease, run, self)
            return await self._execute(child, self._root and Share(child, self._root), lease)
        await self._execute(Parent(self._services, lease, run, listener, self), self._root, lease)
        ended = await self._store.run(run.id) if run.meters.get(LOANS) else None
        if ended and ended.status in ("done", "cancelled"):  # nothing will ever read their results
            await self.cancel_children(run.meters[LOANS])

    async def _execute(self, execution: Execution, root: Node | None, lease: Lease) -> None:
        with self._changing_live:
            self._live[execution.run.id] = execution
        watcher = asyncio.create_task(self._watch(execution, lease))
        try:
            await execution.load(self._root.horizon if self._root else lambda state: 0)
            await advance(execution, root)
        except Interrupted:
            message = f"The runner closed before run {execution.run.id} ended. Resume it to go on."
            raise execution.journal.error or Closed(message) from None
        finally:
            watcher.cancel()
            with self._changing_live:
                # Its last commit freed the lease, so another thread may have taken the run up already.
                if self._live.get(execution.run.id) is execution:
                    del self._live[execution.run.id]
            with contextlib.suppress(Interrupted):
                await execution.journal.committed()

    async def _watch(self, execution: Execution, lease: Lease) -> None:
        renewed = time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.inbox_seconds):
                    await execution.poked.wait()
            execution.poked.clear()
            try:
                await execution.check_inbox()
                if time.monotonic() - renewed > self.lease_seconds / 6:
                    await self._store.renew(lease, self.lease_seconds)
                    renewed = time.monotonic()
            except StoreError as error:
                log.debug("%s", error)  # if it lasts, the run's next commit reports it


class Closed(CallboardError):
    """The driver closed between two steps of a run. Any other can go on with it."""


def report_failure(task: asyncio.Task[Any]) -> None:
    """For work that nobody awaits."""
    if not task.cancelled() and task.exception() is not None:
        log.warning("A run was left unfinished: %s", task.exception())
