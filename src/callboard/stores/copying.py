"""Copying a SQLite store into PostgreSQL, all or nothing."""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import psycopg

from callboard.base.errors import StoreError
from callboard.base.private import close_to_others
from callboard.stores import sqlite_schema
from callboard.stores.postgres import Address, Connection, escape, is_passing
from callboard.stores.postgres_schema import TABLES
from callboard.stores.sql.base import column, marks
from callboard.stores.sql.shelves import tokens_of
from callboard.stores.urls import is_postgres

# The target may hold rows of its own, so rows that others point to get new numbers.
_POINTS_TO = {"run": "runs", "shelf": "shelves", "passage": "passages"}
_NUMBERED = tuple(_POINTS_TO.values())
_NOT_COPIED = ("leases", "terms")
# No run goes on without a lease, so none can do its work in both stores. Deleting takes leases with no owner.
_RETIRE = (
    "CREATE TRIGGER IF NOT EXISTS copied BEFORE INSERT ON leases WHEN NEW.owner != '' "
    "BEGIN SELECT RAISE(ABORT, 'copied to PostgreSQL'); END"
)
_MUST_BE_NEW = {
    ("runs", "id", "app"): "the run {0!r}",
    ("runs", "session", "app"): "the session {0!r} of the app {1!r}",
    ("run_keys", "key", "app"): "the key {0!r} of the app {1!r}",
    ("claims", "digest", "app"): "a business key ({0}) that this store has too, of the app {1!r}",
    ("shelves", "owner", "app", "kind"): "memories of the {2} {0!r} in the app {1!r}",
}


@dataclass(frozen=True, slots=True)
class Copied:
    runs: int
    unfinished: int
    memories: int
    artifacts: int


def copy_store(source: str, target: str) -> Copied:
    """Blocks until it is done. The source keeps its data, but runs nothing more."""
    path = os.path.abspath(os.path.expanduser(source.removeprefix("sqlite:///")))
    if not is_postgres(target) or ("://" in source and not source.startswith("sqlite:///")):
        raise StoreError("The source must be a SQLite store's file, and the target a postgresql:// URL.")
    if not os.path.isfile(path):
        raise StoreError(f"There is no store at {path}.")
    address = Address(target)
    try:
        with _alone_with(path) as old:
            with (new := Connection(address, create=True)).raw, new.raw.transaction():
                new.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
                _refuse_clashes(old, new)
                copied = _copy(old, new)
            with contextlib.suppress(sqlite3.Error):  # the copy stands, whatever becomes of its source
                old.execute(_RETIRE)
            return copied
    except psycopg.Error as error:
        outcome = (
            "It was copied whole or not at all: run this again" if is_passing(error) else "Nothing was copied"
        )
        raise StoreError(f"{address.explain(error)} {outcome}.") from error


@contextlib.contextmanager
def _alone_with(path: str) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=1, isolation_level=None)) as db:
            # This fails while any other connection is open, even an idle one, and keeps new ones out.
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            db.execute("BEGIN EXCLUSIVE")
            db.execute("COMMIT")
            sqlite_schema.prepare(db, path)
            close_to_others(path, "-wal", "-shm")
            yield db
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            cause = "is in use. Stop every process that has it open, then copy again"
        else:
            cause = f"cannot be read ({error}). Check the path, and that you may write to the file"
        raise StoreError(f"The store {path} {cause}. Nothing was copied.") from error


def _refuse_clashes(old: sqlite3.Connection, new: Connection) -> None:
    for (table, *names), what in _MUST_BE_NEW.items():
        columns = ", ".join(names)
        only = "kind != 'folder'" if table == "shelves" else "TRUE"
        rows = old.execute(f"SELECT DISTINCT {columns} FROM {table} WHERE {only}")
        while batch := rows.fetchmany(500):
            among = ", ".join([marks(names)] * len(batch))
            sql = f"SELECT {columns} FROM {table} WHERE ({columns}) IN (VALUES {among}) LIMIT 1"
            if clash := new.execute(sql, [value for found in batch for value in found]).fetchone():
                raise StoreError(
                    f"The target already has {what.format(*clash)}, so nothing was copied. If this store was "
                    "copied before, use the target as it is. Otherwise delete the one or the other with "
                    "`callboard delete`, or copy into an empty database."
                )


def _copy(old: sqlite3.Connection, new: Connection) -> Copied:
    numbers = {table: _new_numbers(old, new, table) for table in _NUMBERED}
    # The index of a folder of documents can be made again, so one that the target has is kept.
    folders = "SELECT number, app, owner FROM shelves WHERE kind = 'folder'"
    present = {(app, owner) for _, app, owner in new.execute(folders)}
    for shelf, app, owner in old.execute(folders).fetchall():
        if (app, owner) in present:
            del numbers["shelves"][shelf]
            for passage in column(old, "SELECT number FROM passages WHERE shelf = ?", shelf):
                del numbers["passages"][passage]
    for table in TABLES:
        if table not in _NOT_COPIED:
            _copy_table(old, new, table, numbers)
    terms = (
        (numbers["passages"][number], tokens_of(numbers["shelves"][shelf], text.split()))
        for number, shelf, text in old.execute("SELECT number, shelf, terms FROM passages")
        if number in numbers["passages"]
    )
    _load(new, "terms", terms)
    new.execute(f"ANALYZE {', '.join(TABLES)}")
    counts = old.execute(
        "SELECT count(*), count(*) FILTER (WHERE status IN ('running', 'waiting')), "
        "(SELECT coalesce(sum(size), 0) FROM shelves WHERE kind != 'folder'), "
        "(SELECT count(*) FROM artifacts) FROM runs"
    )
    return Copied(*counts.fetchone())


def _new_numbers(old: sqlite3.Connection, new: Connection, table: str) -> dict[int, int]:
    before = column(old, f"SELECT number FROM {table} ORDER BY number")
    sql = f"SELECT nextval('{table}_number_seq') FROM generate_series(1, ?::bigint)"
    return dict(zip(before, sorted(column(new, sql, len(before))), strict=True))


def _copy_table(
    old: sqlite3.Connection, new: Connection, table: str, numbers: dict[str, dict[int, int]]
) -> None:
    names = column(old, "SELECT name FROM pragma_table_info(?)", table)
    order = "ORDER BY number" if "number" in names else ""
    if table in ("state", "requests", "artifacts", "effects"):  # their numbers only keep them in order
        names.remove("number")
    renumber = [numbers.get(table if name == "number" else _POINTS_TO.get(name, "")) for name in names]
    pointers = [(index, mapping) for index, mapping in enumerate(renumber) if mapping is not None]
    columns = ", ".join(f'"{name}"' for name in names)

    def rows() -> Iterator[list[Any]]:
        for found in old.execute(f"SELECT {columns} FROM {table} {order}"):
            if all(found[index] in mapping for index, mapping in pointers):
                values = [escape(value) for value in found]
                for index, mapping in pointers:
                    values[index] = mapping[found[index]]
                yield values

    _load(new, f"{table} ({columns})", rows())


def _load(new: Connection, into: str, rows: Iterable[Any]) -> None:
    with new.raw.cursor().copy(f"COPY {into} FROM STDIN") as copy:
        for values in rows:
            copy.write_row(values)
