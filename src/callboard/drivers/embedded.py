"""The default driver: the caller's own process advances its runs."""

import asyncio
import contextlib
import logging
import time
import weakref
from collections.abc import AsyncIterator
from typing import Any

from callboard.core.advance import advance
from callboard.core.budget import Budget
from callboard.core.errors import CallboardError, StoreError
from callboard.core.execution import Execution, Listener, Services
from callboard.core.node import Node
from callboard.core.records import Lease, Run
from callboard.core.signals import Interrupted
from callboard.drivers.owners import is_dead, new_owner

log = logging.getLogger("callboard")
LEASE_SECONDS = 30.0
POLL_SECONDS = 0.25
_GRACE_SECONDS = 5.0
_DUE_AT_ONCE = 64


class EmbeddedDriver:
    def __init__(self, services: Services, root: Node | None) -> None:
        """Without a root it can only cancel."""
        self._services = services
        self._store = services.store
        self._root = root
        self._live: dict[str, Execution] = {}
        self._tasks: dict[asyncio.Task[Any], str] = {}
        self._queues: weakref.WeakValueDictionary[Any, asyncio.Lock] = weakref.WeakValueDictionary()

    def advance(
        self,
        run: Run,
        *,
        listener: Listener | None = None,
        queue: bool = True,
        resume: bool = False,
        budget: Budget | None = None,
    ) -> asyncio.Task[bool]:
        """Advance a run if it is due; with `resume`, unless it is over. The task tells whether it did.

        If the session is busy, wait for it; without `queue`, give up.
        """
        task = asyncio.create_task(self._advance(run, listener, queue, resume, budget))
        self._tasks[task] = run.id
        task.add_done_callback(self._tasks.pop)
        return task

    async def cancel(self, run: Run) -> None:
        await self._store.cancel(run.id)
        task = self.advance(run)
        # Only a running run has to be waited for; another's session may be busy for a long time.
        await asyncio.wait([task], timeout=None if run.status == "running" else 2 * POLL_SECONDS)
        if task.done():
            task.result()

    async def wait_for_turn(self, run: Run) -> None:
        """Return once nothing that was ahead in the run's session is still being worked on."""
        async with self._lease(run, queue=True):
            pass

    async def run_due(self, app: str) -> list[str]:
        slots = asyncio.Semaphore(_DUE_AT_ONCE)
        due = await self._store.due(app, self._services.clock())
        advanced = await asyncio.gather(*(self._advance_due(ids, slots) for ids in due.values()))
        return [run_id for ids in advanced for run_id in ids]

    async def serve(self, app: str) -> None:
        slots = asyncio.Semaphore(_DUE_AT_ONCE)
        busy: dict[str, asyncio.Task[list[str]]] = {}
        due = await self._store.due(app, self._services.clock())  # a store that never opens is an error
        try:
            while True:
                for session in due.keys() - busy.keys():
                    busy[session] = asyncio.create_task(self._advance_due(due[session], slots, patient=True))
                    busy[session].add_done_callback(report_failure)
                await asyncio.sleep(POLL_SECONDS)
                busy = {session: task for session, task in busy.items() if not task.done()}
                try:
                    due = await self._store.due(app, self._services.clock())
                except StoreError as error:
                    log.warning("%s", error)
        finally:
            for task in busy.values():
                task.cancel()

    async def close(self) -> None:
        """Start nothing new, and give steps in flight a moment, so that their outcomes are known."""
        loop = asyncio.get_running_loop()
        tasks = [task for task in list(self._tasks) if task.get_loop() is loop]
        for task in tasks:
            if execution := self._live.get(self._tasks[task]):
                execution.closing = True
            else:
                task.cancel()
        if tasks:
            _, slow = await asyncio.wait(tasks, timeout=_GRACE_SECONDS)
            for task in slow:
                task.cancel()
            await asyncio.wait(tasks)

    async def _advance_due(
        self, ids: list[str], slots: asyncio.Semaphore, patient: bool = False
    ) -> list[str]:
        advanced = []
        async with slots:
            for run_id in ids:
                if run_id not in self._live and (run := await self._store.run(run_id)):
                    task = self.advance(run, queue=False)
                    # When serving stops, its runs go on until `close`, which ends them more gently.
                    if await (asyncio.shield(task) if patient else task):
                        advanced.append(run_id)
        return advanced

    async def _advance(
        self, known: Run, listener: Listener | None, queue: bool, resume: bool, budget: Budget | None
    ) -> bool:
        if execution := self._live.get(known.id):
            execution.poke()
        async with self._lease(known, queue) as lease:
            run = await self._store.run(known.id) if lease else None
            if lease is None or run is None or run.status in ("done", "cancelled"):
                return False
            if not resume and (run.due_at is None or run.due_at > self._services.clock()):
                return False
            if self._root is None and not run.cancelling:
                return False
            run.budget = budget or run.budget
            await self._execute(Execution(self._services, lease, run, listener), lease)
            return True

    async def _execute(self, execution: Execution, lease: Lease) -> None:
        self._live[execution.run.id] = execution
        watcher = asyncio.create_task(self._watch(execution, lease))
        try:
            await execution.load(self._root.horizon if self._root else lambda state: 0)
            await advance(execution, self._root)
        except Interrupted:
            message = f"The runner closed before run {execution.run.id} ended. Resume it to go on."
            raise execution.journal.error or CallboardError(message) from None
        finally:
            watcher.cancel()
            del self._live[execution.run.id]
            with contextlib.suppress(Interrupted):
                await execution.journal.committed()

    async def _watch(self, execution: Execution, lease: Lease) -> None:
        renewed = time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await execution.poked.wait()
            execution.poked.clear()
            try:
                await execution.check_inbox()
                if time.monotonic() - renewed > LEASE_SECONDS / 6:
                    await self._store.renew(lease, LEASE_SECONDS)
                    renewed = time.monotonic()
            except StoreError as error:
                log.debug("%s", error)  # if it lasts, the run's next commit reports it

    @contextlib.asynccontextmanager
    async def _lease(self, run: Run, queue: bool) -> AsyncIterator[Lease | None]:
        # The lock keeps this process's messages to one session in order; the lease keeps other processes out.
        turn = self._queues.setdefault((asyncio.get_running_loop(), run.app, run.session), asyncio.Lock())
        if turn.locked() and not queue:
            yield None
            return
        async with turn:
            with new_owner() as owner:
                pause = 0.01
                while not (
                    lease := await self._store.acquire(run.app, run.session, owner, LEASE_SECONDS, is_dead)
                ):
                    if not queue:
                        break
                    await asyncio.sleep(pause := min(2 * pause, POLL_SECONDS))
                try:
                    yield lease
                finally:
                    with contextlib.suppress(StoreError):  # then it lapses with its owner
                        if lease is not None:
                            await self._store.release(lease)


def report_failure(task: asyncio.Task[Any]) -> None:
    """For work that nobody awaits."""
    if not task.cancelled() and task.exception() is not None:
        log.warning("A run was left unfinished: %s", task.exception())
