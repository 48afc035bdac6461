"""A caller writes to the store, signals the run's workflow, and watches the store. Workers do the rest."""

import asyncio
import functools
import time
from typing import Any

from callboard.base.errors import CallboardError
from callboard.cluster.connection import Connection, Unreachable
from callboard.cluster.parent import execute_in_family
from callboard.cluster.relay import LISTEN
from callboard.cluster.worker import Serving
from callboard.core.execution import Services
from callboard.core.node import Node
from callboard.drivers.base import GRACE_SECONDS, Driver, log
from callboard.journal.budget import Budget
from callboard.journal.records import Run
from callboard.journal.views import find_run

_LEASE_SECONDS = 8.0
_PATIENCE_SECONDS = 10.0
_DUE_AT_ONCE = 64


class TemporalDriver(Driver):
    inbox_seconds = 0.5

    def __init__(self, services: Services, root: Node, temporal: Any) -> None:
        super().__init__(services, root, functools.partial(execute_in_family, spreads=True), _LEASE_SECONDS)
        self.connection = Connection(temporal)
        self._signals: set[asyncio.Task[None]] = set()
        self._servings: list[Serving] = []
        self._has_warned = False

    def advance(
        self, run: Run, *, streamed: bool = False, resume: bool = False, budget: Budget | None = None
    ) -> asyncio.Task[Any]:
        return self.track("", self._have_advanced(run, streamed, resume, budget))

    def start(self, run: Run) -> None:
        async def signal() -> None:
            try:
                await self._wake(run)
            except CallboardError as error:
                log.warning("%s", error)

        self._signals.add(task := asyncio.create_task(signal()))
        task.add_done_callback(self._signals.discard)

    async def check(self, app: str) -> None:
        await super().check(app)
        await self.connection.has_backlog(app)

    async def wait_for_turn(self, run: Run) -> None:
        await self._until_at_rest(run.parent or run.id)

    async def run_due(self, app: str) -> list[str]:
        slots = asyncio.Semaphore(_DUE_AT_ONCE)

        async def in_turn(run_id: str) -> str | None:
            async with slots:
                if (run := await self.store.run(run_id)) is None:
                    return None
                await self.advance(run)
                return run.parent or run.id

        due = await self.store.due(app, self.services.clock())
        advanced = await asyncio.gather(*(in_turn(run_id) for ids in due.values() for run_id in ids))
        return list(dict.fromkeys(filter(None, advanced)))

    async def serve(self, app: str, concurrency: int) -> None:
        await self.check(app)
        serving = Serving(self, self.connection, await self.connection.client(), app, concurrency)
        self._servings.append(serving)
        await serving.run()

    async def close(self, grace: float = GRACE_SECONDS) -> None:
        loop = asyncio.get_running_loop()
        servings = [serving for serving in self._servings if serving.loop is loop]
        for serving in servings:
            self._servings.remove(serving)
            serving.stop()
        await super().close(grace)
        # Neither is essential: a timeout or a sweep makes up for what Temporal is not told.
        last_words = [*(s.worker for s in servings), *(t for t in self._signals if t.get_loop() is loop)]
        if last_words:
            await asyncio.wait(last_words, timeout=_PATIENCE_SECONDS)

    async def _have_advanced(self, run: Run, streamed: bool, resume: bool, budget: Budget | None) -> None:
        if streamed:
            await self.store.post(run.id, LISTEN)
        if resume:
            await self.make_due(run, budget)
        self.poke(run.id)
        # A child wakes its parent before it does anything, so the parent rests only after the child has.
        parent = await find_run(self.store, run.parent) if run.parent else None
        if self.is_due(await find_run(self.store, run.id)):
            await self._wake(run)
        await self._until_at_rest(run.id, streamed)
        if parent:
            await self._until_at_rest(parent.id, streamed)

    async def _wake(self, run: Run) -> None:
        try:
            await self.connection.wake(run.app, run.id)
        except Unreachable as error:
            log.warning("%s Run %s is stored, and goes on when it is back.", error, run.id)
        except CallboardError as error:
            raise CallboardError(f"{error} Run {run.id} is stored, and any worker will pick it up.") from None

    async def _until_at_rest(self, run_id: str, streamed: bool = False) -> None:
        began = time.monotonic()
        while True:
            run = await find_run(self.store, run_id)
            if not self.is_due(run):
                return
            waited = time.monotonic() - began
            is_taken_up = run.status == "running" and run.history is not None
            if waited > _PATIENCE_SECONDS and not is_taken_up and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "Run %s still waits its turn. Does a `callboard worker` serve %r?", run.id, run.app
                )
            await asyncio.sleep(min(0.03 + waited / 10, 0.1 if streamed else 1.0))
