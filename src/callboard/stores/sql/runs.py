"""Writing runs, reading them back and listing them. No list reads all the runs that wait."""

from collections import Counter
from dataclasses import astuple
from functools import cached_property, partial
from typing import Any

from callboard.base.calendars import CLOCK_SLACK
from callboard.base.errors import NotYours, StoreError
from callboard.base.values import dumps, loads, quick_dumps
from callboard.journal.entries import Entry
from callboard.journal.records import Artifact, Changes, Lease, Overwrite, Run
from callboard.stores.sql.base import (
    NO_LIMIT,
    RUN,
    RUN_COLUMNS,
    Base,
    Database,
    batches,
    claim_key,
    column,
    marks,
    matching,
    row,
    summary_of,
    to_run,
)
from callboard.stores.sql.effects import write_effect
from callboard.stores.sql.leases import check_lease, deleted, give_up
from callboard.stores.sql.listing import list_entry, list_outcome
from callboard.stores.sql.requests import write_requests

_ENTRY = "entries.seq, scope, name, kind, at, data, entries.position"
_CANCELLED = "AND status = 'cancelled'"
_CANCELLING = "AND due_at <= 0 AND cancelling AND status NOT IN ('cancelled', 'done')"
_FEW = 200  # entries
_ROWS_AT_ONCE = 25
_ARTIFACT = "id, name, media_type, size"


class SQLJournals(Base):
    async def create(self, run: Run, first: Entry, key: str | None = None, named: bool = False) -> str:
        def work(db: Database) -> str | None:
            if named and not _may_join(db, run):
                return None
            if earlier := claim_key(db, run.app, key, run.id):
                if earlier != run.id:
                    db.execute("DELETE FROM artifacts WHERE run_id = ?", (run.id,))
                    db.execute("DELETE FROM run_keys WHERE run_id = ?", (run.id,))
                return earlier
            values = [*(getattr(run, name) for name in RUN_COLUMNS), summary_of(run)]
            values.append(next(iter(run.forked_from), None))
            (number,) = column(
                db, f"INSERT INTO runs ({RUN}, origin) VALUES {marks(values)} RETURNING number", *values
            )
            _append(db, run, number, [first])
            return run.id

        if (run_id := await self._write_briefly(work)) is None:
            raise NotYours.session(run.session, run.user)
        return run_id

    async def commit(self, lease: Lease, run: Run, changes: Changes) -> bool:
        def work(db: Database) -> bool:
            check_lease(db, lease)
            updated = _update(db, run)
            if updated:
                _append(db, run, updated[0], changes.entries)
                _write_state(db, run, changes.state)
                for one in changes.overwrites:
                    sql = "INSERT INTO overwrites VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
                    db.execute(sql, (run.app, run.session, *astuple(one), run.updated_at))
                write_requests(db, run, changes)
                for record, keep in changes.effects:
                    write_effect(db, run.app, run.session, record, keep)
                if changes.is_last or run.status != "running":
                    list_outcome(db, run, updated[0])
                if changes.is_last:
                    give_up(db, lease)
            elif not column(db, "SELECT 1 FROM runs WHERE id = ?", run.id):
                raise deleted(lease)
            return bool(updated)

        return await self._write_briefly(work)

    async def entries(
        self, run_id: str, scope: str | None = None, *, after: int = 0, limit: int | None = None
    ) -> list[Entry]:
        index, in_scope = ("", "") if scope is None else ("INDEXED BY entries_by_scope", "AND scope = ?")
        sql = (
            f"SELECT {_ENTRY} FROM entries {index} WHERE run = (SELECT number FROM runs WHERE id = ?) "
            f"{in_scope} AND seq > ? ORDER BY seq LIMIT ?"
        )
        values = [run_id, *([] if scope is None else [scope]), after, NO_LIMIT if limit is None else limit]
        return await self._select(sql, *values, make=partial(_entry, run_id), brief=scope is not None)

    async def function_entries(self, run: Run, with_nodes: bool = False) -> list[Entry]:
        starts = ['{"type":"tool"', '{"type":"node"'][: 1 + with_nodes]
        sql = (
            f"SELECT {_ENTRY} FROM entries WHERE run = (SELECT number FROM runs WHERE id = ?) "
            f"AND substr(data, 1, 14) IN {marks(starts)} ORDER BY seq"
        )
        return await self._select(sql, run.id, *starts, make=partial(_entry, run.id), brief=run.seq < _FEW)

    async def conversation(self, app: str, session: str, after: int = 0) -> list[Entry]:
        sql = (
            f"SELECT runs.id, {_ENTRY} FROM conversation c "
            "CROSS JOIN entries ON entries.run = c.run AND entries.seq = c.seq "
            "CROSS JOIN runs ON runs.number = c.run "
            "WHERE c.app = ? AND c.session = ? AND c.position > ? ORDER BY c.position"
        )
        return await self._select(sql, app, session, after, make=_entry, brief=True)

    async def state(self, app: str, session: str) -> dict[str, str]:
        sql = "SELECT key, value FROM state WHERE app = ? AND session = ? ORDER BY number"
        return dict(await self._select(sql, app, session, make=row, brief=True))

    async def put_artifact(self, run: Run, artifact: Artifact, content: bytes) -> None:
        values: list[Any] = [content, run.id, run.app, run.session, run.user, run.updated_at, run.seq]
        values += [artifact.id, artifact.name, artifact.media_type, artifact.size]
        sql = f'INSERT INTO artifacts (content, run_id, app, session, "user", at, seq, {_ARTIFACT})'
        await self._execute(f"{sql} VALUES {marks(values)} ON CONFLICT DO NOTHING", *values)

    async def artifacts(self, run_id: str, before: Entry | None = None) -> list[Artifact]:
        # Format 1 kept only their times.
        earlier, values = ("AND coalesce(seq < ?, at <= ?)", (before.seq, before.at)) if before else ("", ())
        sql = f"SELECT {_ARTIFACT} FROM artifacts WHERE run_id = ? {earlier} ORDER BY number"
        return await self._select(sql, run_id, *values, make=Artifact)

    async def artifact(self, app: str, session: str, artifact_id: str) -> tuple[Artifact, bytes] | None:
        sql = f"SELECT content, {_ARTIFACT} FROM artifacts WHERE app = ? AND session = ? AND id = ? LIMIT 1"
        found = await self._select(sql, app, session, artifact_id, make=row)
        return next(((Artifact(*fields), content) for content, *fields in found), None)


def _may_join(db: Database, run: Run) -> bool:
    sql = 'SELECT "user" FROM runs INDEXED BY runs_by_session WHERE session = ? AND app = ?'
    sql += " ORDER BY number DESC LIMIT 1"
    owners = column(db, sql, run.session, run.app)
    # A key decides between two who begin a session at once.
    if not owners and claim_key(db, run.app, dumps({"session": run.session}), run.id):
        owners = column(db, sql, run.session, run.app)
    return owners in ([], [run.user])


def _update(db: Database, run: Run) -> list[int]:
    """The run's number, or nothing if it may not wait."""
    summary = summary_of(run)
    if run.status == "running" and run.state is None:
        # Most commits change no indexed column, and SQLite would rewrite the index of each that is named.
        sql = "UPDATE runs SET updated_at = ?, summary = ? WHERE id = ? AND status = 'running' AND due_at = ?"
        if updated := column(db, f"{sql} RETURNING number", run.updated_at, summary, run.id, run.due_at):
            return updated
    return column(
        db,
        "UPDATE runs SET status = ?, due_at = ?, updated_at = ?, state = ?, state_since = ?, "
        "summary = ? WHERE id = ? AND inbox <= ? RETURNING number",
        *(run.status, run.due_at, run.updated_at, run.state, run.state_since, summary),
        *(run.id, run.inbox if run.status == "waiting" else NO_LIMIT),
    )


def _append(db: Database, run: Run, number: int, entries: list[Entry]) -> None:
    rows = [(e.seq, e.scope, e.name, e.kind, e.at, quick_dumps(e.data), e.position) for e in entries]
    added = 0
    for some in batches(rows, _ROWS_AT_ONCE):
        places = ", ".join(["(?, ?, ?, ?, ?, ?, ?, ?)"] * len(some))
        values = [value for one in some for value in (number, *one)]
        added += db.execute(f"INSERT INTO entries VALUES {places} ON CONFLICT DO NOTHING", values).rowcount
    if added < len(rows):
        # A commit may be repeated whole, by a caller who never heard that it went through.
        sql = f"SELECT {_ENTRY} FROM entries WHERE run = ? AND seq BETWEEN ? AND ? ORDER BY seq"
        if added or db.execute(sql, (number, rows[0][0], rows[-1][0])).fetchall() != rows:
            raise StoreError(f"Run {run.id} has an entry {rows[0][0]} already, and entries never change.")
        return
    for e in entries:
        list_entry(db, run, number, e)
        if e.position is not None:
            place = (run.app, run.session, e.position, number, e.seq)
            db.execute("INSERT INTO conversation VALUES (?, ?, ?, ?, ?)", place)


def _write_state(db: Database, run: Run, state: dict[str, str | None]) -> None:
    for key, text in state.items():
        if text is None:
            sql = "DELETE FROM state WHERE app = ? AND session = ? AND key = ?"
            db.execute(sql, (run.app, run.session, key))
        else:
            db.execute(
                "INSERT INTO state (app, session, key, value) VALUES (?, ?, ?, ?) "
                "ON CONFLICT (app, session, key) DO UPDATE SET value = excluded.value",
                (run.app, run.session, key, text),
            )


def _entry(run_id: str, *columns: Any) -> Entry:
    seq, scope, name, kind, at, text, position = columns
    return Entry(run_id, seq, scope, name, kind, at, loads(text), position)


class SQLListings(Base):
    _STANDING = (
        "json_extract(summary, '$.cases.' || json_quote(root) || '.deadline', "
        "'$.cases.' || json_quote(root) || '.waits')"
    )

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
        # The few that are cancelled are taken off, so that the rest are counted from the index alone.
        sql = "SELECT state, count(*) FROM runs {} WHERE app = ? AND state IS NOT NULL {} GROUP BY state"
        counts = Counter(dict(await self._select(sql.format("", ""), app, make=row)))
        for index, which in (("runs_by_status", _CANCELLED), ("runs_due", _CANCELLING)):
            counts -= Counter(
                dict(await self._select(sql.format(f"INDEXED BY {index}", which), app, make=row))
            )
        return dict(counts)

    async def open_cases(self, app: str | None) -> list[tuple[str, str, str, float, str]]:
        where, values = matching(app=app)
        sql = (
            f"SELECT id, app, state, state_since, {self._STANDING} FROM runs INDEXED BY runs_by_status "
            f"WHERE status IN ('running', 'waiting', 'stopped', 'failed') AND state IS NOT NULL "
            f"AND NOT cancelling AND {where}"
        )
        return list(await self._read(lambda db: db.execute(sql, values).fetchall()))

    async def children(self, run_id: str) -> list[Run]:
        return await self._select(
            f"SELECT {RUN} FROM runs WHERE parent = ? ORDER BY number", run_id, make=to_run
        )

    async def family(self, run_id: str) -> list[Run]:
        return await self._select(
            f"SELECT {RUN} FROM runs WHERE origin = ? ORDER BY number", run_id, make=to_run
        )

    async def overwrites(self, app: str, session: str) -> list[Overwrite]:
        sql = "SELECT version, key, run_id, seq, path, patch FROM overwrites WHERE app = ? AND session = ?"
        return await self._select(f"{sql} ORDER BY version DESC", app, session, make=Overwrite)

    @cached_property
    def _checked_at(self) -> dict[str, float]:
        return {}

    async def _wake_those_ahead(self, app: str, now: float) -> None:
        """A run that last woke by a clock that was ahead would sleep until that time came.

        This reads every run with a timer, so it is done once an hour, and when the clock jumps.
        """
        if abs(now - self._checked_at.get(app, -CLOCK_SLACK)) >= CLOCK_SLACK:
            self._checked_at[app] = now
            ahead = "app = ? AND due_at > ? AND updated_at > ? AND status = 'waiting'"
            values = app, now + CLOCK_SLACK, now + CLOCK_SLACK
            if await self._select(f"SELECT 1 FROM runs WHERE {ahead} LIMIT 1", *values, make=row):
                await self._execute(f"UPDATE runs SET due_at = 0 WHERE {ahead}", *values)

    async def due(self, app: str, now: float) -> dict[str, list[str]]:
        # A worker that has just started sees to what is due first.
        sql = "SELECT 1 FROM runs INDEXED BY runs_due WHERE app = ? AND due_at <= ? LIMIT 1"
        if app in self._checked_at or not await self._select(sql, app, now, make=row):
            await self._wake_those_ahead(app, now)
        self._checked_at.setdefault(app, -CLOCK_SLACK)
        # Sorted here: asked for this order, a database may walk every run to get it.
        sql = "SELECT number, session, id FROM runs INDEXED BY runs_due WHERE app = ? AND due_at <= ?"
        due: dict[str, list[str]] = {}
        for _, session, run_id in sorted(await self._select(sql, app, now, make=row)):
            due.setdefault(session, []).append(run_id)
        return due
