"""One connection to PostgreSQL, which takes the statements that are written for SQLite."""

import itertools
import os
import re
import secrets
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from callboard.core.errors import StoreError
from callboard.stores import postgres_schema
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
        explained = StoreError(f"The store {self.name} {cause}.")
        explained.__cause__ = error
        return explained


def is_passing(error: Exception) -> bool:
    """Whether it may work on a new connection: after a restart, a failover, a deadlock or a long pause."""
    code = getattr(error, "sqlstate", None)
    if code is None:
        return isinstance(error, psycopg.OperationalError)
    return bool(code.startswith(("08", "40", "57P", "25P03", "53300")))


class Connection:
    def __init__(self, address: Address, create: bool) -> None:
        self.raw = address.connect()
        try:
            postgres_schema.prepare(self.raw, address.name, create)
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
