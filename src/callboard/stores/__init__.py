"""Places to keep journals."""

import os

from callboard.core.errors import StoreError
from callboard.core.store import Store
from callboard.stores.sqlite import SQLiteStore

DEFAULT_STORE = os.path.join(".callboard", "callboard.db")
Location = str | os.PathLike[str] | Store


def open_store(location: Location, *, create: bool = True) -> Store:
    """A path, a `sqlite:///path` URL, or "memory". Nothing is touched until the store is first used."""
    if isinstance(location, Store):
        return location
    text = os.fspath(location)
    if text in ("memory", ":memory:"):
        return SQLiteStore(None)
    scheme, separator, _ = text.partition("://")
    if not text or (separator and not text.startswith("sqlite:///")):
        # Only the scheme is shown, since the rest of a URL may hold a password.
        given = f"a {scheme}:// URL" if text else "an empty name"
        raise StoreError(f'Cannot use {given} as a store. Give a file path, sqlite:///PATH, or "memory".')
    return SQLiteStore(os.path.abspath(os.path.expanduser(text.removeprefix("sqlite:///"))), create=create)
