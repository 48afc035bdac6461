"""What a database has to supply, and what the parts of the store share."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeVar

from callboard.base.values import fields_of, loads, quick_dumps
from callboard.journal.budget import Budget, Usage
from callboard.journal.records import Run
from callboard.journal.store import Store
from callboard.stores.shelves import Shelves

T = TypeVar("T")
NO_LIMIT = 2**62
RUN_COLUMNS = [
    *("id", "app", "session", "user", "root", "status", "due_at", "inbox", "cancelling"),
    *("created_at", "updated_at", "state", "state_since", "parent"),
]
RUN = ", ".join(f'"{column}"' for column in [*RUN_COLUMNS, "summary"])
_IN_SUMMARY = [field.name for field in dataclasses.fields(Run) if field.name not in RUN_COLUMNS]


class Database(Protocol):
    def execute(self, sql: str, values: Sequence[Any] = ..., /) -> Any:
        """Gives a cursor."""


class Base(Store, Shelves):
    @abstractmethod
    async def _write(self, work: Callable[[Database], T]) -> T:
        """Do `work` in one transaction, on another thread. It may be rolled back and called again."""

    @abstractmethod
    async def _read(self, work: Callable[[Database], T]) -> T: ...

    async def _write_briefly(self, work: Callable[[Database], T]) -> T:
        """For a few rows that are found by their keys. A database in this process can do it sooner."""
        return await self._write(work)

    async def _read_briefly(self, work: Callable[[Database], T]) -> T:
        """The same, for one statement that reads."""
        return await self._read(work)

    async def _select(self, sql: str, *values: Any, make: Callable[..., T], brief: bool = False) -> list[T]:
        read = self._read_briefly if brief else self._read
        return await read(lambda db: [make(*row) for row in db.execute(sql, values).fetchall()])

    async def _select_one(self, sql: str, *values: Any, make: Callable[..., T]) -> T | None:
        return next(iter(await self._select(sql, *values, make=make, brief=True)), None)

    async def _execute(self, sql: str, *values: Any) -> None:
        await self._write(lambda db: db.execute(sql, values).rowcount)


def column(db: Database, sql: str, *values: Any) -> list[Any]:
    return [found[0] for found in db.execute(sql, values)]


def row(*columns: Any) -> Any:
    return columns


def marks(values: Collection[Any]) -> str:
    return f"({', '.join('?' * len(values))})"


def batches(values: Sequence[T], size: int = 500) -> list[list[T]]:
    return [list(values[start : start + size]) for start in range(0, len(values), size)]


def matching(**columns: str | None) -> tuple[str, list[Any]]:
    given = {name: value for name, value in columns.items() if value is not None}
    return " AND ".join(f'"{name}" = ?' for name in given) or "TRUE", list(given.values())


def claim_key(db: Database, app: str, key: str | None, run_id: str) -> str | None:
    """Record a key, or return the run that has it already."""
    sql = "INSERT INTO run_keys VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    while key is not None and not db.execute(sql, (app, key, run_id)).rowcount:
        if earlier := column(db, "SELECT run_id FROM run_keys WHERE app = ? AND key = ?", app, key):
            return str(earlier[0])
    return None


def summary_of(run: Run) -> str:
    """The fields that nothing is looked up by. As JSON, more can be added without a migration."""
    fields = {name: getattr(run, name) for name in _IN_SUMMARY}
    fields.update(usage=fields_of(run.usage), budget=fields_of(run.budget))
    return quick_dumps(fields)


def to_run(*values: Any) -> Run:
    fields: dict[str, Any] = dict(zip(RUN_COLUMNS, values, strict=False)) | loads(values[-1])
    fields.update(usage=Usage(**fields["usage"]), budget=Budget(**fields["budget"]))
    fields["cancelling"] = bool(fields["cancelling"])
    return Run(**fields)
