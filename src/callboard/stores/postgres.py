"""The store on PostgreSQL, for processes on many machines."""

import weakref
from collections.abc import Callable
from typing import TypeVar

from callboard.stores.postgres_pool import Pool
from callboard.stores.postgres_schema import TABLES
from callboard.stores.sql import SQLStore
from callboard.stores.sql.base import Database, column

T = TypeVar("T")


class PostgresStore(SQLStore):
    def __init__(self, url: str, create: bool = True) -> None:
        self._pool = Pool(url, create)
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
