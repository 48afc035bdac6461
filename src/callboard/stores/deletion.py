"""Deleting for good: first the rows, then what is left of them on disk."""

from typing import Literal

from callboard.core.errors import CallboardError, StoreError
from callboard.core.store import Removed, Store


async def delete(
    store: Store, app: str, what: Literal["session", "user"], name: str, compact: bool
) -> Removed:
    if not (isinstance(name, str) and name):
        raise CallboardError(f"The {what} to delete must be text that is not empty, not {name!r}.")
    removed = await (store.delete_session if what == "session" else store.delete_user)(app, name)
    # Also when nothing was found, so that repeating a deletion that was cut short finishes it.
    if compact:
        await _compact(store)
    return removed


async def prune(store: Store, before: float, app: str | None, dry_run: bool) -> Removed:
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
