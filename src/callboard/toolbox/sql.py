"""Read-only SQL. No query is parsed here: the database itself refuses whatever would change it."""

import contextlib
import itertools
import math
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.options import check_count, check_seconds, require
from callboard.base.values import canonical, clip, dumps
from callboard.tools.tool import Tool

Selected = tuple[list[str], Iterable[Sequence[Any]]]
_CELL = 1000
_ONLY_SELECT = "Only one SELECT at a time can be run here."


def sql_tools(
    database: str | os.PathLike[str], *, prefix: str = "", rows: int = 100, timeout: float = 10
) -> list[Tool]:
    """`list_tables` and `run_sql`, on a SQLite file or a postgresql:// URL.

    Args:
        prefix: Put before each name, for an agent with several databases.
        rows: The most rows that one query gives.
    """
    check_count(rows, "the rows of sql_tools")
    check_seconds(timeout, "The timeout of sql_tools")
    if not isinstance(database, str | os.PathLike):
        raise CallboardError("sql_tools takes the path of a SQLite file, or a postgresql:// URL.")
    place = os.fspath(database)
    source = (_PostgreSQL if place.startswith(("postgresql://", "postgres://")) else _SQLite)(place, timeout)

    def list_tables() -> dict[str, str]:
        """List the database's tables, with their columns."""
        with source.select(source.TABLES, trusted=True) as (_, found):
            tables = itertools.groupby(found, key=lambda row: row[0])
            return {
                table: ", ".join(f"{c} {kind}".strip() for _, c, kind in columns) for table, columns in tables
            }

    def run_sql(query: str) -> dict[str, Any]:
        with source.select(query) as (columns, found):
            kept = [list(map(_cell, row)) for row in itertools.islice(found, rows + 1)]
        note = {"note": f"Only the first {rows} rows are shown."} if len(kept) > rows else {}
        return {"columns": columns, "rows": kept[:rows], **note}

    description = f"Run one SELECT on the {source.DIALECT} database. It gives at most {rows} rows."
    return [
        Tool(list_tables, name=f"{prefix}list_tables", repeatable=True),
        Tool(run_sql, name=f"{prefix}run_sql", description=description, repeatable=True),
    ]


def _cell(value: Any) -> Any:
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    if not isinstance(value, int | float | str | list | dict | None):
        return str(value)  # dates, decimals and the like
    plain = canonical(value)
    text = plain if isinstance(plain, str) else dumps(plain)
    return plain if len(text) <= _CELL else clip(text, _CELL)


def _too_slow(seconds: float) -> CallboardError:
    return CallboardError(f"The query was stopped after {seconds:g} s. Ask for less.")


class _SQLite:
    DIALECT = "SQLite"
    TABLES = r"""
        SELECT t.name, c.name, c.type FROM sqlite_master t, pragma_table_xinfo(t.name) c
        WHERE t.type IN ('table', 'view') AND t.name NOT LIKE 'sqlite\_%' ESCAPE '\' AND c.hidden != 1
        ORDER BY t.name, c.cid
    """
    _READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
    _PRAGMAS = ("table_info", "table_xinfo", "foreign_key_list", "index_list", "index_info", "data_version")

    def __init__(self, place: str, seconds: float) -> None:
        place = place.removeprefix("sqlite:///")
        if "://" in place:
            raise CallboardError(f"sql_tools reads SQLite and PostgreSQL, not {place.partition('://')[0]}.")
        self._path, self._seconds = Path(place).expanduser().resolve(), seconds
        if not self._path.is_file():
            raise CallboardError(f"There is no SQLite file at {self._path}.")

    @contextlib.contextmanager
    def select(self, query: str, trusted: bool = False) -> Iterator[Selected]:
        try:
            db = sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True, timeout=self._seconds)
        except sqlite3.Error as error:
            raise CallboardError(f"The database cannot be opened: {error}.") from None
        timer = threading.Timer(self._seconds, db.interrupt)
        timer.daemon = True
        try:
            timer.start()
            db.text_factory = lambda data: data.decode(errors="replace")
            db.isolation_level = None
            db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 32 << 20)
            if not trusted:  # a read-only connection would still let ATTACH and VACUUM INTO write other files
                db.set_authorizer(self._authorize)
            cursor = db.execute(query)
            if cursor.description is None:
                raise CallboardError(_ONLY_SELECT)
            yield [column[0] for column in cursor.description], cursor
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if name == "SQLITE_INTERRUPT":
                raise _too_slow(self._seconds) from None
            refused = name in ("", "SQLITE_AUTH", "SQLITE_READONLY")
            raise CallboardError(_ONLY_SELECT if refused else f"SQLite says: {error}") from None
        finally:
            timer.cancel()
            timer.join()
            db.close()

    def _authorize(self, action: int, subject: str | None, *_: object) -> int:
        allowed = (
            action in self._READING
            or (action == sqlite3.SQLITE_PRAGMA and (subject or "").lower() in self._PRAGMAS)
            # Asked when json_each or a full-text table is first used. The file is read-only all the same.
            or (action == sqlite3.SQLITE_UPDATE and subject == "sqlite_master")
        )
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


class _PostgreSQL:
    DIALECT = "PostgreSQL"
    TABLES = """
        SELECT CASE WHEN table_schema = current_schema THEN '' ELSE quote_ident(table_schema) || '.' END
            || quote_ident(table_name), quote_ident(column_name), data_type
        FROM information_schema.columns WHERE table_schema NOT IN ('pg_catalog', 'information_schema')
        ORDER BY 1, ordinal_position
    """
    # A read-only transaction does not keep a superuser from the server's files, programs and sessions.
    _PREPARE = """
        SELECT EXISTS (SELECT FROM pg_roles WHERE rolsuper AND pg_has_role(session_user, oid, 'MEMBER')),
            set_config('statement_timeout', %s, true)
    """

    def __init__(self, url: str, seconds: float) -> None:
        require("cluster", "psycopg")
        import psycopg.conninfo

        try:
            psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:  # whose message may quote the password
            raise CallboardError(
                "The PostgreSQL URL is malformed. Write postgresql://user:password@host/database, "
                "with special characters percent-encoded."
            ) from None
        self._url, self._seconds = url, seconds

    @contextlib.contextmanager
    def select(self, query: str, trusted: bool = False) -> Iterator[Selected]:
        import psycopg

        try:
            opened = psycopg.connect(
                self._url, connect_timeout=math.ceil(self._seconds), client_encoding="utf8"
            )
            with contextlib.closing(opened) as db:  # closed without a commit
                db.read_only = True
                prepared = db.execute(self._PREPARE, [str(math.ceil(self._seconds * 1000))]).fetchone()
                if prepared and prepared[0]:
                    raise CallboardError(
                        "sql_tools does not query as a superuser. Connect as a role that can only read: "
                        "CREATE ROLE reader LOGIN PASSWORD '...'; GRANT SELECT ON some_table TO reader."
                    )
                # A cursor on the server takes a single query, and computes only the rows that are fetched.
                with db.cursor("callboard") as cursor:
                    cursor.execute(query.encode(errors="replace"))
                    yield [column.name for column in cursor.description or ()], cursor
        except psycopg.errors.QueryCanceled:
            raise _too_slow(self._seconds) from None
        except psycopg.Error as error:
            said = error.diag.message_primary or str(error).partition("\n")[0]
            hint = f" {_ONLY_SELECT}" if error.sqlstate in ("42601", "25006", "0A000") else ""
            raise CallboardError(f"PostgreSQL says: {said}.{hint}") from None
