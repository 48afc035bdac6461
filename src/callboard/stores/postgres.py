"""The store on PostgreSQL, for many machines. Work outlasts a short outage, and a write happens once."""

import asyncio
import contextlib
import itertools
import os
import re
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from callboard.base.errors import StoreBusy, StoreError
from callboard.base.threads import Forkable
from callboard.stores.postgres_schema import MIGRATIONS, TABLES, prepare, version_of
from callboard.stores.sql import SQLStore
from callboard.stores.sql.base import Database, column
from callboard.stores.urls import parse, without_password

# So that a server that vanishes without a word is noticed. The URL can override each.
_DEFAULTS = {"fallback_application_name": "callboard", "tcp_user_timeout": "30000"}
_DEFAULTS |= {"keepalives_idle": "15", "keepalives_interval": "5", "keepalives_count": "3"}
# The timeout frees the locks of a worker that was paused in the middle of a transaction.
_SETTINGS = (
    "SET search_path = callboard; SET jit = off; SET default_transaction_isolation = 'read committed'; "
    "SET idle_in_transaction_session_timeout = '5s'"
)
_CAUSES = {
    "25006": "is read-only. Name the primary server, not a standby",
    "42501": "does not let this user in ({}). Grant CREATE on the database, or the schema `callboard`",
    "53100": "cannot grow, because the server's disk is full. Free some space, then resume the run",
    "54000": "cannot hold something this long ({}). Keep names and keys under 1,000 bytes",
}


class Address:
    def __init__(self, url: str) -> None:
        self.name = without_password(url)
        url, self.pool_size = parse(url)
        try:
            self._parameters: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url) | {"client_encoding": "UTF8"}
        except (psycopg.Error, UnicodeError):
            raise StoreError(  # the client's own message quotes the URL
                "The PostgreSQL URL cannot be read. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
                "with a password's % as %25 and its spaces as %20, and check any options after the ?."
            ) from None
        self._parameters.setdefault("connect_timeout", os.environ.get("PGCONNECT_TIMEOUT", "10"))

    def connect(self) -> "psycopg.Connection[Any]":
        db = psycopg.connect(autocommit=True, cursor_factory=psycopg.RawCursor, **self._parameters)
        try:
            db.execute(_SETTINGS)
        except BaseException:
            db.close()
            raise
        return db

    def explain(self, error: Exception) -> StoreError:
        if isinstance(error, StoreError):
            return error
        code, said = getattr(error, "sqlstate", None), str(error).partition("\n")[0]
        if isinstance(error, UnicodeEncodeError):
            cause = "was given a name that is not valid Unicode"
        elif is_passing(error):
            said = said.rpartition("failed: ")[2].removeprefix("FATAL:").strip()
            cause = f"cannot be reached ({said}). Check the URL, and that the server is running"
        else:
            cause = _CAUSES.get(str(code), "could not be used ({})").format(said)
        explained = (StoreBusy if is_passing(error) else StoreError)(f"The store {self.name} {cause}.")
        explained.__cause__ = error
        return explained


def is_passing(error: Exception) -> bool:
    """Whether it may work on a new connection: after a restart, a failover, a deadlock or a long pause."""
    code = getattr(error, "sqlstate", None)
    if code is None:
        return isinstance(error, psycopg.OperationalError)
    return bool(code.startswith(("08", "40", "57P", "25P03", "53300")))


class Connection:
    def __init__(self, address: Address, create: bool, migrations: Sequence[str] = MIGRATIONS) -> None:
        self.raw = address.connect()
        try:
            prepare(self.raw, address.name, create, migrations)
        except BaseException:
            self.raw.close()
            raise
        self.writer = secrets.randbits(63)
        self.writes = 0

    def execute(self, sql: str, values: Sequence[Any] = (), /) -> Any:
        cursor = psycopg.RawCursor(self.raw, row_factory=_unescaping)
        return cursor.execute(_translate(sql), [escape(value) for value in values], binary=True)


def escape(value: Any) -> Any:
    """PostgreSQL's text cannot hold NUL. JSON has neither of these characters, so it stays as it is."""
    return value.replace("\1", "\1\2").replace("\0", "\1\3") if isinstance(value, str) else value


def unescape(value: Any) -> Any:
    return (
        value.replace("\1\3", "\0").replace("\1\2", "\1") if type(value) is str and "\1" in value else value
    )


def _unescaping(cursor: Any) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    return lambda values: tuple(map(unescape, values))


@lru_cache(maxsize=256)
def _translate(sql: str) -> bytes:
    numbers = itertools.count(1)
    sql = re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
    sql = re.sub(r"INDEXED BY \w+|CROSS (?=JOIN)|/\*|\*/", "", sql)
    # A scope can be too long for an index, so that holds its hash.
    return re.sub(r"scope = (\$\d+)", r"scope = \1 AND hashtext(scope) = hashtext(\1)", sql).encode()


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


_inherited: list[list[Connection]] = []


class Pool(Forkable):
    def __init__(self, url: str, create: bool, outage_seconds: float, migrations: Sequence[str]) -> None:
        self._outage_seconds, self._migrations = outage_seconds, migrations
        self._address = Address(url)
        self._create = create
        self._threads = ThreadPoolExecutor(self._address.pool_size, "callboard-store")
        self._idle: list[Connection] = []
        self._has_connected = False
        self.mind_forks()

    def after_fork_in_child(self) -> None:
        """The connections are the parent's, and closing them here would end them there."""
        _inherited.append(self._idle)
        self._threads, self._idle = ThreadPoolExecutor(self._address.pool_size, "callboard-store"), []

    async def submit(self, work: Callable[[Database], Any], writes: bool) -> Any:
        job, give_up, pause = _Job(work, writes), None, 0.0
        while True:
            try:
                return await asyncio.wrap_future(self._threads.submit(self._attempt, job))
            except Exception as error:
                give_up = give_up or time.monotonic() + self._outage_seconds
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
            db = Connection(self._address, self._create, self._migrations)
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


T = TypeVar("T")


def refuse_older(url: str) -> None:
    address = Address(url)
    try:
        with address.connect() as db:
            version = version_of(db, address.name, MIGRATIONS)
    except psycopg.Error as error:
        raise StoreError(address.explain(error)) from error
    if 0 < version < len(MIGRATIONS):
        raise StoreError(
            f"The store {address.name} has format {version}, and reading it would migrate it past the "
            "release that serves it. Restore a backup into another database, migrate that copy with "
            "`callboard runs --store COPY`, and then give it as --store."
        )


class PostgresStore(SQLStore):
    _STANDING = (  # its JSON functions refuse a NUL anywhere in the text
        "(SELECT json_build_array(own -> 'deadline', own -> 'waits')::text FROM "
        r"(SELECT replace(summary, '\u0000', '\ufffd')::json -> 'cases' -> root AS own) AS cases)"
    )

    def __init__(
        self,
        url: str,
        create: bool = True,
        *,
        outage_seconds: float = 30.0,
        migrations: Sequence[str] = MIGRATIONS,
    ) -> None:
        """`outage_seconds` is how long to go on trying a server that has answered before."""
        self._pool = Pool(url, create, outage_seconds, migrations)
        weakref.finalize(self, self._pool.close)

    async def compact(self) -> None:
        # Not VACUUM FULL, which would stop every worker, and still leave the log and the backups.
        await self._read(lambda db: db.execute(f"VACUUM (SKIP_LOCKED) {', '.join(TABLES)}").rowcount)

    async def close(self) -> None:
        self._pool.close()

    async def _write(self, work: Callable[[Database], T]) -> T:
        return await self._pool.submit(work, writes=True)  # type: ignore[no-any-return]

    async def _read(self, work: Callable[[Database], T]) -> T:
        return await self._pool.submit(work, writes=False)  # type: ignore[no-any-return]

    def _index(self, db: Database, passage: int, tokens: list[str]) -> None:
        db.execute("INSERT INTO terms VALUES (?, string_to_array(?, ' '))", (passage, " ".join(tokens)))

    def _unindex(self, db: Database, passage: int, tokens: list[str]) -> None:
        db.execute("DELETE FROM terms WHERE passage = ?", (passage,))

    def _having(self, db: Database, tokens: list[str], limit: int) -> list[int]:
        # The + keeps the planner from walking all shelves' passages in order, in the hope of early matches.
        sql = (
            "SELECT passage FROM terms WHERE tokens @> string_to_array(?, ' ') ORDER BY +passage DESC LIMIT ?"
        )
        return column(db, sql, " ".join(tokens), limit)
