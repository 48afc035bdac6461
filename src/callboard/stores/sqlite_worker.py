"""The thread that owns a SQLite connection. Writes that arrive together share one sync to disk."""

import asyncio
import contextlib
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from callboard.core.errors import StoreError
from callboard.stores import sqlite_schema

BUSY_SECONDS = 5.0
Work = Callable[[sqlite3.Connection], Any]
Mode = Literal["read", "write", "alone", "close"]  # alone: outside any transaction

_CAUSES = {
    "BUSY": "is locked by another program. Close whatever holds a transaction on it, and try again",
    "READONLY": "is read-only. Make the file and its folder writable, or choose another path",
    "FULL": "cannot grow, because the disk is full. Free some space, then resume the run",
    "IOERR": "hit a disk error; the disk may be full. Check the disk, then resume the run",
    "CORRUPT": "is corrupt. Restore it from a backup, or try the sqlite3 program's .recover command",
    "NOTADB": "is corrupt, or is not a database. Check the path, or restore it from a backup",
    "CANTOPEN": "cannot be opened. Check that the path names a file, in a folder that is not read-only",
}


@dataclass(slots=True)
class _Job:
    work: Work
    mode: Mode
    future: "asyncio.Future[Any]"
    result: Any = None
    error: Exception | None = None

    def deliver(self) -> None:
        if self.future.done():
            return
        if self.error is None:
            self.future.set_result(self.result)
        else:
            self.future.set_exception(self.error)


class Worker:
    def __init__(self, path: str | None, create: bool) -> None:
        self._path = path
        self._create = create
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._db: sqlite3.Connection | None = None
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    async def submit(self, work: Work, mode: Mode) -> Any:
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="callboard-store", daemon=True)
                self._thread.start()
        job = _Job(work, mode, asyncio.get_running_loop().create_future())
        self._jobs.put(job)
        return await job.future

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while self._serve_batch():
            pass
        self._disconnect()

    def _serve_batch(self) -> bool:
        batch = [self._jobs.get()]
        while not self._jobs.empty():
            batch.append(self._jobs.get())
        jobs = [job for job in batch if job is not None]
        # Writes go first, so that a read always sees what was submitted before it.
        for mode in ("write", "read"):
            if group := [job for job in jobs if job.mode == mode]:
                self._run(group, mode == "write")
        for job in jobs:
            if job.mode == "alone":
                self._run_alone(job)
        if self._path is not None and any(job.mode == "close" for job in jobs):
            self._disconnect()
        for loop in {job.future.get_loop() for job in jobs}:
            with contextlib.suppress(RuntimeError):  # that loop has closed
                loop.call_soon_threadsafe(_deliver, [job for job in jobs if job.future.get_loop() is loop])
        return len(jobs) == len(batch)

    def _run(self, jobs: list[_Job], writing: bool) -> None:
        try:
            db = self._db = self._db or self._connect()
            db.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            with db:
                if writing and len(jobs) == 1:  # its failure rolls the whole transaction back
                    jobs[0].result = jobs[0].work(db)
                    return
                for job in jobs:
                    self._run_one(db, job, isolate=writing)
        except Exception as error:
            for job in jobs:
                job.error = self._explain(error)

    def _run_alone(self, job: _Job) -> None:
        try:
            self._db = self._db or self._connect()
            job.result = job.work(self._db)
        except Exception as error:
            job.error = self._explain(error)

    def _run_one(self, db: sqlite3.Connection, job: _Job, isolate: bool) -> None:
        if isolate:
            db.execute("SAVEPOINT job")
        try:
            job.result = job.work(db)
        except Exception as error:
            if not db.in_transaction:  # SQLite has rolled everything back, as it does on a full disk
                raise
            job.error = self._explain(error)
            if isolate:
                db.execute("ROLLBACK TO job")
        if isolate:
            db.execute("RELEASE job")

    def _connect(self) -> sqlite3.Connection:
        if self._path is not None and not os.path.exists(self._path):
            if not self._create:
                raise StoreError(f"There is no store at {self._path}. Check the path given with --store.")
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
        give_up = time.monotonic() + BUSY_SECONDS
        while True:
            db = sqlite3.connect(self._path or ":memory:", timeout=BUSY_SECONDS, isolation_level=None)
            try:
                db.execute("PRAGMA synchronous = FULL")
                db.create_function("clock", 0, time.time)
                sqlite_schema.prepare(db, self._path or "memory")
                return db
            except Exception as error:
                db.close()
                # Switching a new file to WAL does not wait for a rival by itself.
                if _code(error) != "BUSY" or time.monotonic() > give_up:
                    raise
                time.sleep(0.02)

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, StoreError):
            return error
        if isinstance(error, OSError):
            cause = f"cannot be created ({error.strerror}). Choose a folder that you can write to"
        elif isinstance(error, UnicodeEncodeError):
            cause = "was given a name that is not valid Unicode"
        else:
            cause = _CAUSES.get(_code(error), f"could not be used ({error}). It may be corrupt")
        explained = StoreError(f"The store {self._path or 'in memory'} {cause}.")
        explained.__cause__ = error
        return explained


def _code(error: Exception) -> str:
    """SQLITE_IOERR_WRITE gives IOERR."""
    return str(getattr(error, "sqlite_errorname", "_")).split("_")[1]


def _deliver(jobs: list[_Job]) -> None:
    for job in jobs:
        job.deliver()
