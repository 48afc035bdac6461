"""Places to keep journals: opening one by its location, and deleting from it for good."""

import contextlib
import os
import re
import sqlite3
import tempfile
from collections.abc import Iterator
from typing import Literal

from callboard.base.errors import CallboardError, StoreError
from callboard.base.options import require
from callboard.journal.store import Removed, Store
from callboard.stores.sqlite import SQLiteStore
from callboard.stores.sqlite_schema import MIGRATIONS, version_of
from callboard.stores.urls import is_postgres

DEFAULT_STORE = os.path.join(".callboard", "callboard.db")
Location = str | os.PathLike[str] | Store


def open_store(location: Location, *, create: bool = True) -> Store:
    """A path, a sqlite:/// or postgresql:// URL, or "memory". Nothing is touched until it is first used."""
    if isinstance(location, Store):
        return location
    text = os.fspath(location)
    if text in ("memory", ":memory:"):
        return SQLiteStore(None)
    if is_postgres(text):
        require("cluster", "psycopg")
        from callboard.stores.postgres import PostgresStore

        return PostgresStore(text, create)
    # Taken for a path, these would make a file with a password in its name.
    if re.search(r"^postgres(ql)?:|(^|\s)(host|dbname|password)\s*=", text):
        raise StoreError("Write a PostgreSQL store as postgresql://USER:PASSWORD@HOST:PORT/DATABASE.")
    scheme, separator, _ = text.partition("://")
    if not text or (separator and not text.startswith("sqlite:///")):
        # Only the scheme is shown, since the rest of a URL may hold a password.
        given = f"a {scheme}:// URL" if text else "an empty name"
        raise StoreError(
            f'Cannot use {given} as a store. Give a file path, sqlite:///PATH, postgresql://..., or "memory".'
        )
    return SQLiteStore(os.path.abspath(os.path.expanduser(text.removeprefix("sqlite:///"))), create=create)


@contextlib.contextmanager
def unmigrated(location: str) -> Iterator[Store]:
    """For looking at a store that an older release may be serving, and would refuse once it is migrated."""
    store, path = open_store(location, create=False), os.path.expanduser(location.removeprefix("sqlite:///"))
    with tempfile.TemporaryDirectory() as folder:
        if is_postgres(location):
            from callboard.stores.postgres import refuse_older

            refuse_older(location)
        elif os.path.isfile(path):
            # Opening it in earnest says what is wrong with a file that cannot be read.
            with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path)) as db:
                if version_of(db, path, MIGRATIONS) < len(MIGRATIONS):
                    store = SQLiteStore(copy := os.path.join(folder, "copy.db"))
                    db.execute("VACUUM INTO ?", [copy])
        yield store


async def delete_for_good(
    store: Store, app: str, what: Literal["session", "user"], name: str, compact: bool
) -> Removed:
    if not (isinstance(name, str) and name):
        raise CallboardError(f"The {what} to delete must be text that is not empty, not {name!r}.")
    removed = await (store.delete_session if what == "session" else store.delete_user)(app, name)
    # Also when nothing was found, so that repeating a deletion that was cut short finishes it.
    if compact:
        await _compact(store)
    return removed


async def prune_for_good(store: Store, before: float, app: str | None, dry_run: bool) -> Removed:
    removed = await store.prune(before, app=app, dry_run=dry_run)
    if not dry_run:
        await _compact(store)
    return removed


async def _compact(store: Store) -> None:
    try:
        await store.compact()
    except StoreError as error:
        raise StoreError(
            f"The data is deleted, but traces of it are still on disk. {error} Then do this again."
        ) from error
