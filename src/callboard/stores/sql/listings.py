"""Finding runs. Each query has an index, so that none reads all the runs that wait."""

from callboard.core.records import Run
from callboard.stores.sql.base import RUN, Base, matching, row, to_run


class Listings(Base):
    async def keyed(self, app: str, key: str) -> str | None:
        return await self._select_one(
            "SELECT run_id FROM run_keys WHERE app = ? AND key = ?", app, key, make=str
        )

    async def run(self, run_id: str) -> Run | None:
        return await self._select_one(f"SELECT {RUN} FROM runs WHERE id = ?", run_id, make=to_run)

    async def runs(
        self,
        *,
        app: str | None = None,
        session: str | None = None,
        status: str | None = None,
        user: str | None = None,
        before: str | None = None,
        limit: int,
    ) -> list[Run]:
        where, values = matching(app=app, session=session, status=status, user=user)
        if before is not None:
            where += " AND number < (SELECT number FROM runs WHERE id = ?)"
            values.append(before)
        index = "INDEXED BY runs_by_session" if session else "INDEXED BY runs_by_user" if user else ""
        sql = f"SELECT {RUN} FROM runs {index} WHERE {where} ORDER BY number DESC LIMIT ?"
        return await self._select(sql, *values, limit, make=to_run)

    async def cases(
        self,
        app: str | None,
        *,
        state: str | None = None,
        entered_before: float | None = None,
        after: str | None = None,
        limit: int,
    ) -> list[Run]:
        where, values = matching(app=app, state=state)
        if entered_before is not None:
            where += " AND state_since < ?"
            values.append(entered_before)
        if after is not None:
            where += " AND (state_since, number) > (SELECT state_since, number FROM runs WHERE id = ?)"
            values.append(after)
        sql = (
            f"SELECT {RUN} FROM runs WHERE state IS NOT NULL AND {where} ORDER BY state_since, number LIMIT ?"
        )
        return await self._select(sql, *values, limit, make=to_run)

    async def case_counts(self, app: str) -> dict[str, int]:
        sql = "SELECT state, count(*) FROM runs WHERE app = ? AND state IS NOT NULL GROUP BY state"
        return dict(await self._select(sql, app, make=row))

    async def children(self, run_id: str) -> list[Run]:
        return await self._select(
            f"SELECT {RUN} FROM runs WHERE parent = ? ORDER BY number", run_id, make=to_run
        )

    async def due(self, app: str, now: float) -> dict[str, list[str]]:
        # Sorted here: asked for this order, a database may walk every run to get it.
        sql = "SELECT number, session, id FROM runs INDEXED BY runs_due WHERE app = ? AND due_at <= ?"
        due: dict[str, list[str]] = {}
        for _, session, run_id in sorted(await self._select(sql, app, now, make=row)):
            due.setdefault(session, []).append(run_id)
        return due
