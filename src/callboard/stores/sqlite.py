"""The store on SQLite: a file, or a database in memory that follows the same rules."""

import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from callboard.core.errors import StoreError
from callboard.stores.sql import SQLStore
from callboard.stores.sql.base import Database, column
from callboard.stores.sqlite_worker import Worker

T = TypeVar("T")


class SQLiteStore(SQLStore):
    def __init__(self, path: str | None, create: bool = True) -> None:
        self._worker = Worker(path, create)
        weakref.finalize(self, self._worker.stop)

    async def compact(self) -> None:
        def work(db: Database) -> None:
            # Deleted text lingers in three places: index segments, the slack of pages, and the log.
            db.execute("INSERT INTO terms (terms) VALUES ('optimize')")
            db.execute("VACUUM")
            for _ in range(3):  # it does not wait for another connection's checkpoint
                if not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    return
                time.sleep(0.2)
            raise StoreError("Another program has a long read open on the store. Close it.")

        await self._worker.submit(work, "alone")

    async def close(self) -> None:
        await self._worker.submit(lambda db: None, "close")

    async def _write(self, work: Callable[[Database], T]) -> T:
        return await self._worker.submit(work, "write")  # type: ignore[no-any-return]

    async def _read(self, work: Callable[[Database], T]) -> T:
        return await self._worker.submit(work, "read")  # type: ignore[no-any-return]

    async def _read_briefly(self, work: Callable[[Database], T]) -> T:
        return await self._worker.read_here(work)  # type: ignore[no-any-return]

    def _index(self, db: Database, passage: int, tokens: list[str]) -> None:
        db.execute("INSERT INTO terms (rowid, tokens) VALUES (?, ?)", (passage, " ".join(tokens)))

    def _unindex(self, db: Database, passage: int, tokens: list[str]) -> None:
        # The index keeps no copy of a row, so it has to be told what to take out.
        db.execute(
            "INSERT INTO terms (terms, rowid, tokens) VALUES ('delete', ?, ?)", (passage, " ".join(tokens))
        )

    def _having(self, db: Database, tokens: list[str], limit: int) -> list[int]:
        sql = "SELECT rowid FROM terms WHERE terms MATCH ? ORDER BY rowid DESC LIMIT ?"
        return column(db, sql, " ".join(f'"{token}"' for token in tokens), limit)
