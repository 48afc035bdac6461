"""What the parts of the SQLite store share."""

import weakref
from collections.abc import Callable
from sqlite3 import Connection
from typing import Any, TypeVar

from callboard.core.errors import LeaseLost
from callboard.core.records import Lease
from callboard.stores.sqlite_worker import Worker

T = TypeVar("T")


class SQLiteBase:
    def __init__(self, path: str | None, create: bool = True) -> None:
        self._worker = Worker(path, create)
        weakref.finalize(self, self._worker.stop)

    async def _write(self, work: Callable[[Connection], T]) -> T:
        return await self._worker.submit(work, "write")  # type: ignore[no-any-return]

    async def _read(self, work: Callable[[Connection], T]) -> T:
        return await self._worker.submit(work, "read")  # type: ignore[no-any-return]

    async def _select(self, sql: str, *values: Any, make: Callable[..., T]) -> list[T]:
        return await self._read(lambda db: [make(*row) for row in db.execute(sql, values)])


def check_lease(db: Connection, lease: Lease) -> None:
    sql = "SELECT 1 FROM leases WHERE app = ? AND session = ? AND epoch = ?"
    if db.execute(sql, (lease.app, lease.session, lease.epoch)).fetchone() is not None:
        return
    sql = "SELECT 1 FROM runs WHERE app = ? AND session = ?"
    if db.execute(sql, (lease.app, lease.session)).fetchone() is None:
        raise deleted(lease)
    raise LeaseLost(
        f"Another process took over session {lease.session!r} while this one was stalled. "
        "The run is safe there; `callboard runs` shows where it stands."
    )


def deleted(lease: Lease) -> LeaseLost:
    return LeaseLost(f"Session {lease.session!r} was deleted while this run was going, so the run is over.")


def row(*columns: Any) -> Any:
    return columns
