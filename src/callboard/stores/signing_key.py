"""The key with which all the processes of an app sign."""

import os
import secrets
import time
from typing import cast

from callboard.base.errors import CallboardError
from callboard.journal.store import Store
from callboard.stores.shelves import Passage, Shelf, Shelves

_SHORTEST = 32


async def signing_key(store: Store, app: str) -> bytes:
    """`CALLBOARD_SIGNING_KEY`; or else a random one, on a shelf that no search, user or session reaches."""
    if given := os.environ.get("CALLBOARD_SIGNING_KEY"):
        if len(given) < _SHORTEST:
            raise CallboardError(f"CALLBOARD_SIGNING_KEY must have {_SHORTEST} or more random characters.")
        return f"{app}:{given}".encode()
    proposed = Passage("key", secrets.token_urlsafe(32), time.time())
    [kept] = await cast(Shelves, store).add_passages(Shelf(app, "folder", "~signing"), [proposed])
    return kept.text.encode()
