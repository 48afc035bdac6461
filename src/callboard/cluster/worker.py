"""A worker: the activity that advances a run, and the sweep for runs that Temporal was never told of."""

import asyncio
import contextlib
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from callboard.base.errors import CallboardError
from callboard.cluster.connection import Connection, queue_of
from callboard.cluster.parent import Parent
from callboard.cluster.workflow import ACTIVITY, Rest, RunWorkflow
from callboard.drivers.base import Closed, Driver, log
from callboard.journal.failures import describe
from callboard.journal.records import Run

_BEAT_SECONDS = 0.5
_SWEEP_SECONDS = 2.0
_SWEEPS_BETWEEN_SIGNALS = 30
_SIGNALS_A_SWEEP = 100
_SIGNALS_UNDER_BACKLOG = 2
_SILENT_SECONDS = 30.0


class Serving:
    def __init__(
        self, driver: Driver, connection: Connection, client: Client, app: str, concurrency: int
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self._driver, self._store, self._app, self._concurrency = driver, driver.store, app, concurrency
        self._connection = connection
        self._is_stopping = False
        worker = Worker(
            client,
            task_queue=queue_of(app),
            workflows=[RunWorkflow],
            activities=[self._activity],
            max_concurrent_activities=concurrency,
            # A waiting run then takes no memory here, and no workflow is tied to a worker that may die.
            max_cached_workflows=0,
            max_concurrent_workflow_tasks=16,
            # A paused worker's open polls each swallow a task until it times out, so there is one of a kind.
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            max_heartbeat_throttle_interval=timedelta(seconds=1.5),
            disable_eager_activity_execution=True,
        )
        self._shutdown = worker.shutdown
        self.worker = asyncio.create_task(worker.run())

    async def run(self) -> None:
        sweeping = asyncio.create_task(self._sweep())
        try:
            await asyncio.shield(self.worker)
        except RuntimeError as error:
            raise CallboardError(
                f"The worker cannot go on with Temporal: {error.__cause__ or error}"
            ) from None
        finally:
            sweeping.cancel()
            self.stop()

    def stop(self) -> None:
        """Take no more tasks. Those under way go on."""
        if not self._is_stopping:
            self._is_stopping, self._stopping = True, asyncio.create_task(self._shutdown())

    @activity.defn(name=ACTIVITY)
    async def _activity(self, run_id: str) -> Rest:
        if self._is_stopping:
            return Rest("busy")
        task = self._driver.track(run_id, self._advance(run_id))
        while not task.done():
            # The lease, and not Temporal, says who has a run. So one that Temporal gives up on (it
            # restarted, or this process was slow) goes on here, rather than have its steps cut off.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task], timeout=_BEAT_SECONDS)
            if not task.done():
                execution = self._driver.live.get(run_id)
                if execution and isinstance(execution.spreader, Parent) and execution.spreader.is_idle:
                    return Rest("busy")  # it goes on too, but leaves the slot to its children
                activity.heartbeat()
        return Rest("busy") if task.cancelled() else task.result()

    async def _advance(self, run_id: str) -> Rest:
        driver = self._driver
        try:
            run = await self._store.run(run_id)
            if run is not None and driver.is_due(run) and not await self._is_behind(run):
                await driver.advance_here(run, queue=False)
                run = await self._store.run(run_id)
        except Closed:
            return Rest("busy")
        except Exception as error:
            # Only to the log: its text may hold the user's data, which Temporal is never sent.
            log.warning("Run %s was left to be tried again: %s", run_id, describe(error))
            return Rest("error")
        if run is not None and driver.is_due(run):
            return Rest("busy")
        if run is None or run.status != "waiting":
            return Rest("ended")
        return Rest("waiting", None if run.due_at is None else run.due_at - driver.services.clock())

    async def _is_behind(self, run: Run) -> bool:
        """A session's messages are taken in the order in which they came."""
        if run.history is not None or run.parent or run.cancelling:
            return False
        ahead = await self._store.runs(
            app=run.app, session=run.session, status="running", before=run.id, limit=1
        )
        return bool(ahead)

    async def _sweep(self) -> None:
        """A process can die between its commit and its signal, and a copied store has no workflows at all."""
        sweeps_left: dict[str, int] = {}  # by due run, until it is signalled
        while True:
            try:
                due = await self._store.due(self._app, self._driver.services.clock())
                ids = (run_id for ids in due.values() for run_id in ids if run_id not in self._driver.live)
                # Most runs that are due are in Temporal's hands already, and are gone by the next sweep.
                sweeps_left = {run_id: sweeps_left.get(run_id, 2) - 1 for run_id in ids}
                overdue = [run_id for run_id, left in sweeps_left.items() if left <= 0]
                if overdue:
                    sweeps_left |= await self._nudge(overdue)
            except CallboardError as error:
                log.warning("%s", error)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _nudge(self, overdue: list[str]) -> dict[str, int]:
        """Signal the oldest. Gives, for each run that was looked at, the sweeps until the next look."""
        connection, now = self._connection, self._driver.services.clock()
        # Behind a backlog nearly all of them are only queued, and signals would add to the load.
        signals = _SIGNALS_UNDER_BACKLOG if await connection.has_backlog(self._app) else _SIGNALS_A_SWEEP
        looked = {}
        for run_id in overdue:
            run = await self._store.run(run_id)
            looked[run_id] = _SWEEPS_BETWEEN_SIGNALS
            if run and run.status == "running" and run.seq > 1 and now - run.updated_at < _SILENT_SECONDS:
                looked[run_id] //= 4  # some worker is at it
            elif run and self._driver.is_due(run):
                await connection.wake(self._app, run_id, "nudge")
                if not (signals := signals - 1):
                    break
        return looked
