"""The store on SQLite: a file, or a database in memory that follows the same rules."""

import asyncio
import contextlib
import itertools
import os
import queue
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from callboard.base.errors import StoreBusy, StoreError
from callboard.base.private import close_to_others, make_private
from callboard.base.threads import Forkable
from callboard.stores import sqlite_schema
from callboard.stores.sql import SQLStore
from callboard.stores.sql.base import Database, column

T = TypeVar("T")
_OLDEST_SQLITE = (3, 35)  # for RETURNING
_QUICK_SYNC_SECONDS = 0.001
_TRUST_SECONDS = 0.05  # for which reads go by the last check of the files. Each write makes its own
# A slow sync adds the first to a score, and a quick one takes 1 off. One alone may be a checkpoint.
_SLOW_SYNC, _SLOW_DISK = 5, 8
_GET_ANOTHER = "Use a Python that has a newer one, such as uv's or conda-forge's"


class SQLiteStore(SQLStore):
    def __init__(
        self,
        path: str | None,
        create: bool = True,
        *,
        busy_seconds: float = 5.0,
        migrations: Sequence[str] = sqlite_schema.MIGRATIONS,
    ) -> None:
        """`busy_seconds` is how long to wait for another program's lock."""
        self._worker = Worker(path, create, busy_seconds, migrations)
        weakref.finalize(self, self._worker.stop)

    async def compact(self) -> None:
        def work(db: Database) -> None:
            # Deleted text lingers in three places: index segments, the slack of pages, and the log.
            db.execute("INSERT INTO terms (terms) VALUES ('optimize')")
            db.execute("VACUUM")
            for _ in range(3):  # it does not wait for another connection's checkpoint
                if not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    return
                time.sleep(0.2)
            raise StoreError("Another program has a long read open on the store. Close it.")

        await self._worker.submit(work, "alone")

    async def close(self) -> None:
        await self._worker.submit(lambda db: None, "close")

    async def _write(self, work: Callable[[Database], T]) -> T:
        return await self._worker.submit(work, "write")  # type: ignore[no-any-return]

    async def _read(self, work: Callable[[Database], T]) -> T:
        return await self._worker.submit(work, "read")  # type: ignore[no-any-return]

    async def _write_briefly(self, work: Callable[[Database], T]) -> T:
        return await self._worker.write_here(work)  # type: ignore[no-any-return]

    async def _read_briefly(self, work: Callable[[Database], T]) -> T:
        return await self._worker.read_here(work)  # type: ignore[no-any-return]

    def _index(self, db: Database, passage: int, tokens: list[str]) -> None:
        db.execute("INSERT INTO terms (rowid, tokens) VALUES (?, ?)", (passage, " ".join(tokens)))

    def _unindex(self, db: Database, passage: int, tokens: list[str]) -> None:
        # The index keeps no copy of a row, so it has to be told what to take out.
        db.execute(
            "INSERT INTO terms (terms, rowid, tokens) VALUES ('delete', ?, ?)", (passage, " ".join(tokens))
        )

    def _having(self, db: Database, tokens: list[str], limit: int) -> list[int]:
        sql = "SELECT rowid FROM terms WHERE terms MATCH ? ORDER BY rowid DESC LIMIT ?"
        return column(db, sql, " ".join(f'"{token}"' for token in tokens), limit)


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


@dataclass(eq=False)
class _Job:
    work: Work
    mode: Mode
    future: "asyncio.Future[Any]"
    result: Any = None
    has_failed: bool = False  # by itself, and not with its whole transaction
    error: Exception | None = None


class Worker(Forkable):
    """The connections, and the thread that waits on them. Writes that arrive together share one sync to disk.

    Handing a short job to the thread costs more than the job does, since the two threads then pass the
    interpreter back and forth at each statement. So the caller's loop does it, unless it would have to wait.
    """

    def __init__(
        self, path: str | None, create: bool, busy_seconds: float, migrations: Sequence[str]
    ) -> None:
        self._busy_seconds = busy_seconds
        self._migrations = migrations
        self._path = path
        self._create = create
        self._db: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None  # for other threads; open whenever a file's `_db` is
        self._files: dict[str, os.stat_result] = {}  # those that the connection writes to
        self._trusted_until = 0.0
        self._is_a_copy = False
        self._slowness = _SLOW_DISK  # until the thread has seen a quick sync
        self._begin()
        self.mind_forks()

    def _begin(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._working, self._reading, self._starting = threading.RLock(), threading.Lock(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._gathered: dict[asyncio.AbstractEventLoop, list[_Job]] = {}
        self._handed_over: weakref.WeakSet[_Job] = weakref.WeakSet()  # until they are delivered

    def before_fork(self) -> None:
        """A child would believe that it holds this process's locks on the file, and could corrupt it."""
        self._working.acquire()
        if self._path is not None and all(map(self._is_in_place, self._files)):
            self._disconnect()

    def after_fork_in_parent(self) -> None:
        self._working.release()

    def after_fork_in_child(self) -> None:
        self._is_a_copy = self._db is not None
        self._begin()

    async def submit(self, work: Work, mode: Mode) -> Any:
        if self._is_a_copy and mode != "close":
            raise StoreError(
                f"The store {self._path or 'in memory'} belongs to the process that forked this one. "
                "Make a Runner after the fork, or give the store a path that both can open."
            )
        job = _Job(work, mode, asyncio.get_running_loop().create_future())
        self._hand_over(job)
        return await job.future

    def _hand_over(self, job: _Job) -> None:
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="callboard-store", daemon=True)
                self._thread.start()
        self._handed_over.add(job)
        self._jobs.put(job)

    async def write_here(self, work: Work) -> Any:
        """Do a short write on the caller's loop, as long as the disk syncs quickly."""
        if self._is_a_copy:
            return await self.submit(work, "write")
        loop = asyncio.get_running_loop()
        if loop not in self._gathered:
            loop.call_soon(self._write_gathered, loop)
        job = _Job(work, "write", loop.create_future())
        self._gathered.setdefault(loop, []).append(job)
        return await job.future

    def _write_gathered(self, loop: asyncio.AbstractEventLoop) -> None:
        jobs = self._gathered.pop(loop, [])
        # Callers go on in the order in which they came, so these may not overtake any that the thread has.
        if self._slowness < _SLOW_DISK and not self._handed_over and self._working.acquire(blocking=False):
            try:
                if self._db is not None:
                    self._transaction(self._db, jobs, "BEGIN IMMEDIATE")
                    return self._deliver(jobs)
            except Exception:
                pass  # the thread waits out a lock, or explains
            except BaseException:  # Ctrl-C, before or after the commit. Nobody may be left waiting
                for job in jobs:
                    job.error = StoreError(f"A write to the store {self._path or 'in memory'} was cut off.")
                self._deliver(jobs)
                raise
            finally:
                self._working.release()
        for job in jobs:
            job.has_failed = False
            self._hand_over(job)

    async def read_here(self, work: Work) -> Any:
        """Do a short read on the caller's thread, which takes less time than handing it over does."""
        await asyncio.sleep(0)  # a caller that polls must not starve the runs that it waits for
        is_idle = self._working.acquire(blocking=False)
        try:
            with self._reading, contextlib.suppress(Exception):  # the thread waits out a lock, or explains
                # The writer's own cache is current, and the reader's is emptied by each write.
                if self._reader is not None and (db := self._db if is_idle else self._reader):
                    if time.monotonic() > self._trusted_until:
                        self._check_files()
                    return work(db)
        finally:
            if is_idle:
                self._working.release()
        return await self.submit(work, "read")

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while self._serve_batch():
            pass
        with self._working:
            self._disconnect()

    def _serve_batch(self) -> bool:
        batch = [self._jobs.get()]
        while not self._jobs.empty():
            batch.append(self._jobs.get())
        jobs = [job for job in batch if job is not None]
        with self._working:
            self._do(jobs)
        for loop in {job.future.get_loop() for job in jobs}:
            with contextlib.suppress(RuntimeError):  # that loop has closed
                own = [job for job in jobs if job.future.get_loop() is loop]
                loop.call_soon_threadsafe(self._deliver, own)
        return len(jobs) == len(batch)

    def _deliver(self, jobs: list[_Job]) -> None:
        for job in jobs:
            self._handed_over.discard(job)
            if job.future.done():
                continue
            if job.error is None:
                job.future.set_result(job.result)
            else:
                job.future.set_exception(job.error)

    def _do(self, jobs: list[_Job]) -> None:
        # Writes go first, so that a read always sees what was submitted before it.
        for mode, begin in (("write", "BEGIN IMMEDIATE"), ("read", "BEGIN")):
            if group := [job for job in jobs if job.mode == mode]:
                self._run(group, begin)
        for job in jobs:
            if job.mode == "alone":
                self._run_alone(job)
        if self._path is not None and any(job.mode == "close" for job in jobs):
            self._disconnect()

    def _run(self, jobs: list[_Job], begin: str) -> None:
        """In one transaction. If a job fails, all are rolled back, and the others are done again."""
        while jobs:
            try:
                with self._patiently() as db:
                    return self._transaction(db, jobs, begin)
            except Exception as error:
                for job in [job for job in jobs if job.has_failed] or jobs:
                    job.error = self._explain(error)
            jobs = [job for job in jobs if job.error is None]

    def _transaction(self, db: sqlite3.Connection, jobs: list[_Job], begin: str) -> None:
        changes, began = db.total_changes, time.thread_time()
        with db:
            db.execute(begin)
            for job in jobs:
                job.has_failed = True
                job.result, job.has_failed = job.work(db), False
            self._check_files()
            # A large batch may sync for as long as its statements have kept the interpreter anyway.
            quick_until = time.monotonic() + _QUICK_SYNC_SECONDS + time.thread_time() - began
        if db.total_changes != changes:
            score = self._slowness + (-1 if time.monotonic() < quick_until else _SLOW_SYNC)
            self._slowness = min(max(score, 0), 2 * _SLOW_DISK)

    @contextlib.contextmanager
    def _patiently(self) -> Iterator[sqlite3.Connection]:
        """Only the thread waits for another program's lock."""
        db = self._connection()
        db.execute(f"PRAGMA busy_timeout = {self._busy_seconds * 1000:.0f}")
        try:
            yield db
        finally:
            db.execute("PRAGMA busy_timeout = 0")

    def _run_alone(self, job: _Job) -> None:
        try:
            with self._patiently() as db:
                self._check_files()
                job.result = job.work(db)
        except Exception as error:
            job.error = self._explain(error)

    def _connection(self) -> sqlite3.Connection:
        # Another process removes the log if it thinks itself the last. What ours holds can still be saved.
        if self._db is not None and self._has_lost_only_its_log():
            is_blocked = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            if not is_blocked:
                self._disconnect()
        if self._db is None:
            self._db = self._connect()
            if self._path is not None:
                close_to_others(self._path, "-wal", "-shm")
                names = [self._path, *(os.path.realpath(self._path) + end for end in ("-wal", "-shm"))]
                self._files = {name: os.stat(name) for name in names if os.path.exists(name)}
                self._reader = sqlite3.connect(self._path, timeout=0, check_same_thread=False)
        return self._db

    def _is_in_place(self, name: str) -> bool:
        try:
            return os.path.samestat(self._files[name], os.stat(name))
        except OSError:
            return False

    def _has_lost_only_its_log(self) -> bool:
        names = list(self._files)  # the database, and then its log
        return len(names) > 1 and not os.path.exists(names[1]) and self._is_in_place(names[0])

    def _check_files(self) -> None:
        """SQLite goes on writing to a file that has lost its name, where nobody would ever read it."""
        for name in itertools.filterfalse(self._is_in_place, self._files):
            raise StoreError(
                f"The store's file {name} was deleted, moved or replaced while in use, so nothing more is "
                "stored. If it was moved, move it back. Otherwise start this process again."
            )
        self._trusted_until = time.monotonic() + _TRUST_SECONDS

    def _connect(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise StoreError(
                f"Callboard needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later, and this Python has "
                f"{'.'.join(map(str, sqlite3.sqlite_version_info))}. {_GET_ANOTHER}."
            )
        if self._path is not None:
            if not self._create and not os.path.exists(self._path):
                raise StoreError(f"There is no store at {self._path}. Check the path given with --store.")
            make_private(self._path)
        give_up = time.monotonic() + self._busy_seconds
        while True:
            db = sqlite3.connect(
                self._path or ":memory:",
                timeout=self._busy_seconds,
                isolation_level=None,
                check_same_thread=False,
            )
            try:
                db.execute("PRAGMA synchronous = FULL")
                db.execute("PRAGMA fullfsync = ON")  # on macOS a plain sync stops at the drive's cache
                db.create_function("clock", 0, time.time)
                sqlite_schema.prepare(db, self._path or "memory", self._migrations)
                return db
            except Exception as error:
                db.close()
                # Switching a new file to WAL does not wait for a rival by itself.
                if _code(error) != "BUSY" or time.monotonic() > give_up:
                    raise
                time.sleep(0.02)

    def _disconnect(self) -> None:
        with self._reading:
            connections, self._reader, self._db = (self._reader, self._db), None, None
        for db in filter(None, connections):
            db.close()

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, StoreError):
            return error
        if isinstance(error, OSError):
            cause = f"cannot be created ({error.strerror}). Choose a folder that you can write to"
        elif isinstance(error, UnicodeEncodeError):
            cause = "was given a name that is not valid Unicode"
        elif str(error) == "copied to PostgreSQL":
            cause = (
                "was copied to PostgreSQL, and a run that went on here too would do its work twice. "
                "Use the new store. If you have given that up, run DROP TRIGGER copied on this one"
            )
        elif str(error).startswith(("no such module: fts5", "no such function: json")):
            cause = f"needs an SQLite with FTS5 and JSON ({error}). {_GET_ANOTHER}"
        else:
            cause = _CAUSES.get(_code(error), f"could not be used ({error}). It may be corrupt")
        explained = (StoreBusy if _code(error) == "BUSY" else StoreError)(
            f"The store {self._path or 'in memory'} {cause}."
        )
        explained.__cause__ = error
        return explained


def _code(error: Exception) -> str:
    """SQLITE_IOERR_WRITE gives IOERR."""
    return str(getattr(error, "sqlite_errorname", "_")).split("_")[1]
