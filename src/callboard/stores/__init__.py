"""Places to keep journals."""

import os
import re

from callboard.core.errors import StoreError
from callboard.core.extras import require
from callboard.core.store import Store
from callboard.stores.sqlite import SQLiteStore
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
