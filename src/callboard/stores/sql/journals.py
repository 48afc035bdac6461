"""Writing a run, and reading back its entries, state and files."""

from functools import partial
from typing import Any

from callboard.core.errors import StoreError
from callboard.core.records import Artifact, Changes, Entry, Lease, Run
from callboard.core.values import dumps, loads
from callboard.stores.sql.base import (
    NO_LIMIT,
    RUN,
    RUN_COLUMNS,
    Base,
    Database,
    claim_key,
    column,
    marks,
    row,
    summary_of,
)
from callboard.stores.sql.leases import check_lease, deleted, give_up
from callboard.stores.sql.requests import write_requests

_ENTRY = "entries.seq, scope, name, kind, at, data, entries.position"
_ARTIFACT = "id, name, media_type, size"


class Journals(Base):
    async def create(self, run: Run, first: Entry, key: str | None = None) -> str:
        def work(db: Database) -> str:
            if earlier := claim_key(db, run.app, key, run.id):
                if earlier != run.id:
                    db.execute("DELETE FROM artifacts WHERE run_id = ?", (run.id,))
                return earlier
            values = [*(getattr(run, name) for name in RUN_COLUMNS), summary_of(run)]
            (number,) = column(
                db, f"INSERT INTO runs ({RUN}) VALUES {marks(values)} RETURNING number", *values
            )
            _append(db, run, number, [first])
            return run.id

        return await self._write(work)

    async def commit(self, lease: Lease, run: Run, changes: Changes) -> bool:
        def work(db: Database) -> bool:
            check_lease(db, lease)
            updated = _update(db, run)
            if updated:
                _append(db, run, updated[0], changes.entries)
                _write_state(db, run, changes.state)
                write_requests(db, run, changes)
                if changes.is_last:
                    give_up(db, lease)
            elif not column(db, "SELECT 1 FROM runs WHERE id = ?", run.id):
                raise deleted(lease)
            return bool(updated)

        return await self._write(work)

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
        values: list[Any] = [content, run.id, run.app, run.session, run.user, run.updated_at]
        values += [artifact.id, artifact.name, artifact.media_type, artifact.size]
        sql = f'INSERT INTO artifacts (content, run_id, app, session, "user", at, {_ARTIFACT})'
        await self._execute(f"{sql} VALUES {marks(values)} ON CONFLICT DO NOTHING", *values)

    async def artifacts(self, run_id: str) -> list[Artifact]:
        sql = f"SELECT {_ARTIFACT} FROM artifacts WHERE run_id = ? ORDER BY number"
        return await self._select(sql, run_id, make=Artifact)

    async def artifact(self, app: str, session: str, artifact_id: str) -> tuple[Artifact, bytes] | None:
        sql = f"SELECT content, {_ARTIFACT} FROM artifacts WHERE app = ? AND session = ? AND id = ? LIMIT 1"
        found = await self._select(sql, app, session, artifact_id, make=row)
        return next(((Artifact(*fields), content) for content, *fields in found), None)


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
    sql = "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
    added = []
    for e in entries:
        values = (e.seq, e.scope, e.name, e.kind, e.at, dumps(e.data), e.position)
        added.append(db.execute(sql, (number, *values)).rowcount)
        if not added[-1]:
            # A commit may be repeated whole, by a caller who never heard that it went through.
            stored = db.execute(f"SELECT {_ENTRY} FROM entries WHERE run = ? AND seq = ?", (number, e.seq))
            if added[0] or stored.fetchall() != [values]:
                raise StoreError(f"Run {run.id} has an entry {e.seq} already, and entries never change.")
        elif e.position is not None:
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
