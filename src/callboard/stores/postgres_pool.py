"""Threads and connections for PostgreSQL. Work outlasts a short outage, and a write happens once."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import psycopg

from callboard.stores.postgres_connection import Address, Connection, is_passing
from callboard.stores.sql.base import Database

OUTAGE_SECONDS = 30.0
# If the answer to COMMIT is lost, only a row written with the work can tell whether it went through. Each
# connection has one, which counts its writes. Writing it waits for an earlier attempt that is still open.
_BEGIN = (
    "BEGIN; INSERT INTO receipts VALUES ({}, {}, clock()) ON CONFLICT (writer) "
    "DO UPDATE SET writes = excluded.writes, at = excluded.at WHERE receipts.writes < excluded.writes"
)
_FORGET = "DELETE FROM receipts WHERE at < clock() - 7 * 86400"


@dataclass(slots=True)
class _Job:
    work: Callable[[Database], Any]
    writes: bool
    receipt: tuple[int, int] | None = None
    result: Any = None


class Pool:
    def __init__(self, url: str, create: bool) -> None:
        self._address = Address(url)
        self._create = create
        self._threads = ThreadPoolExecutor(self._address.pool_size, "callboard-store")
        self._idle: list[Connection] = []
        self._has_connected = False

    async def submit(self, work: Callable[[Database], Any], writes: bool) -> Any:
        job, give_up, pause = _Job(work, writes), None, 0.0
        while True:
            try:
                return await asyncio.wrap_future(self._threads.submit(self._attempt, job))
            except Exception as error:
                give_up = give_up or time.monotonic() + OUTAGE_SECONDS
                # A server that never answered is more likely a mistake in the URL than an outage.
                if not (is_passing(error) and self._has_connected) or time.monotonic() > give_up:
                    raise self._address.explain(error)  # noqa: B904
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.05, 1.0)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        with contextlib.suppress(IndexError):
            while True:
                idle.pop().raw.close()

    def _attempt(self, job: _Job) -> Any:
        idle = self._idle
        try:
            db = idle.pop()
        except IndexError:
            db = Connection(self._address, self._create)
            self._has_connected = True
        try:
            return _write(db, job) if job.writes else job.work(db)
        except Exception as error:
            if is_passing(error):
                db.raw.close()  # so its receipt counts no further
                self.close()  # the others are likely to be dead too
            elif job.writes:
                with contextlib.suppress(psycopg.Error):
                    db.raw.rollback()
            raise
        finally:
            if idle is self._idle and not db.raw.closed:
                idle.append(db)
            else:
                db.raw.close()


def _write(db: Connection, job: _Job) -> Any:
    if not db.writes:
        db.execute(_FORGET)
    db.writes += 1
    job.receipt = job.receipt or (db.writer, db.writes)
    begun = db.raw.execute(_BEGIN.format(*job.receipt), prepare=False)
    begun.nextset()
    if begun.rowcount:
        job.result = job.work(db)
    db.raw.commit()
    return job.result
