"""Seeing to the runs that are under way: taking in what is sent to them, and keeping their leases."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from callboard.base.errors import StoreError
from callboard.core.execution import Execution
from callboard.journal.records import Lease
from callboard.journal.store import Store

log = logging.getLogger("callboard")


@dataclass
class _Watched:
    lease: Lease
    renewed: float
    errand: asyncio.Task[None] | None = None


class Watcher:
    """For the live runs of one event loop. One look at the store serves them all."""

    def __init__(self, store: Store, seconds: float, lease_seconds: float) -> None:
        self._store, self._seconds, self._lease_seconds = store, seconds, lease_seconds
        self.runs: dict[Execution, _Watched] = {}
        self._loop, self._poked = asyncio.get_running_loop(), asyncio.Event()

    def poke(self) -> None:
        """From any thread: something was sent to one of them, so look now."""
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self._loop.call_soon_threadsafe(self._poked.set)

    @contextlib.contextmanager
    def watching(self, execution: Execution, lease: Lease) -> Iterator[None]:
        if not self.runs:
            self._task = asyncio.create_task(self._watch(), context=contextvars.Context())
        self.runs[execution] = _Watched(lease, time.monotonic())
        try:
            yield
        finally:
            if errand := self.runs.pop(execution).errand:
                errand.cancel()
            if not self.runs:
                self._task.cancel()

    async def _watch(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._seconds):
                    await self._poked.wait()
            self._poked.clear()
            counts = {}
            with contextlib.suppress(StoreError):  # if it lasts, each run's next commit reports it
                counts = await self._store.inbox_counts([execution.run.id for execution in self.runs])
            for execution, watched in self.runs.items():
                renew = time.monotonic() - watched.renewed > self._lease_seconds / 6
                has_news = counts.get(execution.run.id, 0) > execution.run.inbox
                if (renew or has_news) and (watched.errand is None or watched.errand.done()):
                    watched.errand = asyncio.create_task(self._see_to(execution, watched, renew))

    async def _see_to(self, execution: Execution, watched: _Watched, renew: bool) -> None:
        try:
            await execution.check_inbox()
            if renew:
                await self._store.renew(watched.lease, self._lease_seconds)
                watched.renewed = time.monotonic()
        except StoreError as error:
            log.debug("%s", error)
