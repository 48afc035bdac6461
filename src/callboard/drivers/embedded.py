"""The default driver: the caller's own process advances its runs."""

import asyncio
import time
from collections import deque
from typing import Any

from callboard.base.errors import StoreError
from callboard.core.execution import Services
from callboard.core.node import Node
from callboard.drivers.base import POLL_SECONDS, Driver, Execute, execute_plainly, log, report_failure
from callboard.journal.budget import Budget
from callboard.journal.records import Run

LEASE_SECONDS = 30.0
_DUE_AT_ONCE = 64


class EmbeddedDriver(Driver):
    def __init__(
        self,
        services: Services,
        root: Node | None,
        execute: Execute = execute_plainly,
        lease_seconds: float = LEASE_SECONDS,
    ) -> None:
        super().__init__(services, root, execute, lease_seconds)

    def advance(
        self, run: Run, *, streamed: bool = False, resume: bool = False, budget: Budget | None = None
    ) -> asyncio.Task[Any]:
        return self.track(run.id, self.advance_here(run, queue=True, resume=resume, budget=budget))

    def start(self, run: Run) -> None:
        self.advance(run).add_done_callback(report_failure)

    async def wait_for_turn(self, run: Run) -> None:
        async with self.lease(run):
            pass

    async def run_due(self, app: str) -> list[str]:
        slots = asyncio.Semaphore(_DUE_AT_ONCE)

        async def in_turn(ids: list[str]) -> list[str]:
            async with slots:
                return await self._advance_due(ids)

        due = await self.store.due(app, self.services.clock())
        advanced = await asyncio.gather(*map(in_turn, due.values()))
        return [run_id for ids in advanced for run_id in ids]

    async def serve(self, app: str, concurrency: int = _DUE_AT_ONCE) -> None:
        busy: dict[str, asyncio.Task[list[str]]] = {}
        # After downtime a great many may be due, so a session gets a task only when there is a slot for it.
        backlog = deque((await self.store.due(app, self.services.clock())).items())
        looked = time.monotonic()
        try:
            while True:
                while backlog and len(busy) < concurrency:
                    session, ids = backlog.popleft()
                    if session not in busy:
                        busy[session] = asyncio.create_task(self._advance_due(ids, patient=True))
                        busy[session].add_done_callback(report_failure)
                if backlog:
                    await asyncio.wait(busy.values(), return_when=asyncio.FIRST_COMPLETED)
                else:
                    await asyncio.sleep(looked + POLL_SECONDS - time.monotonic())
                    try:
                        backlog.extend((await self.store.due(app, self.services.clock())).items())
                    except StoreError as error:
                        log.warning("%s", error)
                    looked = time.monotonic()
                busy = {session: task for session, task in busy.items() if not task.done()}
        finally:
            for task in busy.values():
                task.cancel()

    async def _advance_due(self, ids: list[str], patient: bool = False) -> list[str]:
        advanced = []
        for run_id in ids:
            if run_id not in self.live and (run := await self.store.run(run_id)):
                task = self.track(run_id, self.advance_here(run, queue=False))
                # When serving stops, its runs go on until `close`, which ends them more gently.
                if await (asyncio.shield(task) if patient else task):
                    advanced.append(run_id)
        return advanced
