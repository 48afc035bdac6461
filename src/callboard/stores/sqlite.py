"""The store on SQLite: a file, or a database in memory that follows the same rules."""

import dataclasses
import json
import time
from collections.abc import Callable
from sqlite3 import Connection
from typing import Any, TypeVar

from callboard.core.budget import Budget
from callboard.core.records import Answer, Artifact, Changes, Entry, Lease, Request, Run
from callboard.core.usage import Usage
from callboard.core.values import dumps
from callboard.stores.sqlite_base import check_lease, deleted, row
from callboard.stores.sqlite_removal import SQLiteRemoval
from callboard.stores.sqlite_shelves import SQLiteShelves

T = TypeVar("T")
_RUN_COLUMNS = [
    *("id", "app", "session", "user", "root", "status", "due_at", "inbox", "cancelling"),
    *("created_at", "updated_at", "state", "state_since", "parent"),
]
_RUN = ", ".join([*_RUN_COLUMNS, "summary"])
_ENTRY = "runs.id, seq, scope, name, kind, at, data, entries.position"
_WAKE = "UPDATE runs SET inbox = inbox + 1, due_at = 0"


class SQLiteStore(SQLiteShelves, SQLiteRemoval):
    async def create(self, run: Run, first: Entry, key: str | None = None) -> str:
        def work(db: Connection) -> str:
            if earlier := _claim_key(db, run.app, key, run.id):
                if earlier != run.id:
                    db.execute("DELETE FROM artifacts WHERE run_id = ?", (run.id,))
                return earlier
            values = [*(getattr(run, column) for column in _RUN_COLUMNS), _summary(run)]
            db.execute(f"INSERT INTO runs ({_RUN}) VALUES ({', '.join('?' * len(values))})", values)
            _append(db, run, [first])
            return run.id

        return await self._write(work)

    async def keyed(self, app: str, key: str) -> str | None:
        sql = "SELECT run_id FROM run_keys WHERE app = ? AND key = ?"
        return _first(await self._select(sql, app, key, make=str))

    async def run(self, run_id: str) -> Run | None:
        return _first(await self._select(f"SELECT {_RUN} FROM runs WHERE id = ?", run_id, make=_run))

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
        where, values = _matching(app=app, session=session, status=status, user=user)
        if before is not None:
            where += " AND number < (SELECT number FROM runs WHERE id = ?)"
            values.append(before)
        index = "INDEXED BY runs_by_session" if session else "INDEXED BY runs_by_user" if user else ""
        sql = f"SELECT {_RUN} FROM runs {index} WHERE {where} ORDER BY number DESC LIMIT ?"
        return await self._select(sql, *values, limit, make=_run)

    async def cases(
        self,
        app: str,
        *,
        state: str | None = None,
        entered_before: float | None = None,
        after: str | None = None,
        limit: int,
    ) -> list[Run]:
        where, values = _matching(app=app, state=state)
        if entered_before is not None:
            where += " AND state_since < ?"
            values.append(entered_before)
        if after is not None:
            where += " AND (state_since, number) > (SELECT state_since, number FROM runs WHERE id = ?)"
            values.append(after)
        sql = f"SELECT {_RUN} FROM runs WHERE state IS NOT NULL AND {where} ORDER BY state_since, number LIMIT ?"
        return await self._select(sql, *values, limit, make=_run)

    async def case_counts(self, app: str) -> dict[str, int]:
        sql = "SELECT state, count(*) FROM runs WHERE app = ? AND state IS NOT NULL GROUP BY state"
        return dict(await self._select(sql, app, make=row))

    async def children(self, run_id: str) -> list[Run]:
        return await self._select(
            f"SELECT {_RUN} FROM runs WHERE parent = ? ORDER BY number", run_id, make=_run
        )

    async def due(self, app: str, now: float) -> dict[str, list[str]]:
        sql = "SELECT session, id FROM runs INDEXED BY runs_due WHERE app = ? AND due_at <= ? ORDER BY rowid"
        due: dict[str, list[str]] = {}
        for session, run_id in await self._select(sql, app, now, make=row):
            due.setdefault(session, []).append(run_id)
        return due

    async def acquire(
        self, app: str, session: str, owner: str, seconds: float, is_dead: Callable[[str], bool]
    ) -> Lease | None:
        def work(db: Connection) -> Lease | None:
            sql = "SELECT owner FROM leases WHERE app = ? AND session = ? AND expires_at > ?"
            holder = db.execute(sql, (app, session, time.time())).fetchone()
            if holder is not None and not is_dead(holder[0]):
                return None
            sql = "INSERT OR REPLACE INTO leases VALUES (NULL, ?, ?, ?, ?)"
            epoch = db.execute(sql, (app, session, owner, time.time() + seconds)).lastrowid
            return Lease(app, session, epoch or 0)

        return await self._write(work)

    async def renew(self, lease: Lease, seconds: float) -> None:
        def work(db: Connection) -> None:
            check_lease(db, lease)
            db.execute(
                "UPDATE leases SET expires_at = ? WHERE epoch = ?", (time.time() + seconds, lease.epoch)
            )

        await self._write(work)

    async def release(self, lease: Lease) -> None:
        await self._write(
            lambda db: db.execute("DELETE FROM leases WHERE epoch = ?", (lease.epoch,)).rowcount
        )

    async def commit(self, lease: Lease, run: Run, changes: Changes) -> bool:
        def work(db: Connection) -> bool:
            check_lease(db, lease)
            updated = db.execute(
                "UPDATE runs SET status = ?, due_at = ?, updated_at = ?, state = ?, state_since = ?, summary = ? "
                "WHERE id = ? AND (? != 'waiting' OR inbox <= ?)",
                (
                    run.status,
                    run.due_at,
                    run.updated_at,
                    run.state,
                    run.state_since,
                    _summary(run),
                    run.id,
                    run.status,
                    run.inbox,
                ),
            ).rowcount
            if updated:
                _append(db, run, changes.entries)
                _write_state(db, run, changes.state)
                _write_requests(db, run, changes)
            elif db.execute("SELECT 1 FROM runs WHERE id = ?", (run.id,)).fetchone() is None:
                raise deleted(lease)
            return bool(updated)

        return await self._write(work)

    async def entries(
        self, run_id: str, scope: str | None = None, *, after: int = 0, limit: int | None = None
    ) -> list[Entry]:
        where, values = _matching(id=run_id, scope=scope)
        sql = f"SELECT {_ENTRY} FROM runs JOIN entries ON run = runs.number WHERE {where} AND seq > ? ORDER BY seq LIMIT ?"
        return await self._select(sql, *values, after, -1 if limit is None else limit, make=_entry)

    async def conversation(self, app: str, session: str, after: int = 0) -> list[Entry]:
        sql = (
            f"SELECT {_ENTRY} FROM conversation c "
            "CROSS JOIN entries ON entries.number = entry CROSS JOIN runs ON runs.number = run "
            "WHERE c.app = ? AND c.session = ? AND c.position > ? ORDER BY c.position"
        )
        return await self._select(sql, app, session, after, make=_entry)

    async def state(self, app: str, session: str) -> dict[str, str]:
        sql = "SELECT key, value FROM state WHERE app = ? AND session = ? ORDER BY rowid"
        return dict(await self._select(sql, app, session, make=row))

    async def request(self, request_id: str) -> tuple[Request, str] | None:
        sql = "SELECT request, status FROM requests WHERE id = ?"
        return _first(await self._select(sql, request_id, make=lambda text, status: (_request(text), status)))

    async def inbox(
        self,
        *,
        app: str | None = None,
        session: str | None = None,
        run_id: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[Request]:
        where, values = _matching(app=app, session=session, run_id=run_id)
        if after is not None:
            where += " AND requests.number > (SELECT number FROM requests WHERE id = ?)"
            values.append(after)
        # CROSS JOIN fixes the order: from the few runs of a session, or else from the open requests.
        tables = "runs CROSS JOIN requests" if session or run_id else "requests CROSS JOIN runs"
        index = "requests_by_run" if session or run_id else "requests_for_people"
        sql = (
            f"SELECT request FROM {tables.replace('requests', 'requests INDEXED BY ' + index)} ON runs.id = run_id "
            f"WHERE requests.status = 'open' AND kind != 'event' AND {where} ORDER BY requests.number LIMIT ?"
        )
        return await self._select(sql, *values, -1 if limit is None else limit, make=_request)

    async def open_requests(self, run_id: str) -> list[Request]:
        sql = "SELECT request FROM requests WHERE run_id = ? AND status = 'open' ORDER BY number"
        return await self._select(sql, run_id, make=_request)

    async def answer(self, request_id: str, answer: Answer, key: str | None = None) -> bool:
        def work(db: Connection) -> bool:
            found = db.execute(
                "SELECT app, run_id FROM requests JOIN runs ON runs.id = run_id "
                "WHERE requests.id = ? AND requests.status = 'open'",
                (request_id,),
            ).fetchone()
            if found is None or _claim_key(db, found[0], key, found[1]):
                return False
            sql = "UPDATE requests SET status = 'answered', answer = ? WHERE id = ?"
            db.execute(sql, (dumps(_fields(answer)), request_id))
            db.execute(f"{_WAKE} WHERE id = ?", (found[1],))
            return True

        return await self._write(work)

    async def answers(self, run_id: str) -> dict[str, Answer]:
        sql = "SELECT id, answer FROM requests WHERE run_id = ? AND status = 'answered'"
        return dict(await self._select(sql, run_id, make=lambda key, text: (key, Answer(**json.loads(text)))))

    async def post(self, run_id: str, body: dict[str, Any]) -> bool:
        def work(db: Connection) -> bool:
            sql = "UPDATE runs SET inbox = inbox + 1 WHERE id = ? AND status NOT IN ('done', 'cancelled')"
            if not db.execute(sql, (run_id,)).rowcount:
                return False
            db.execute("INSERT INTO mail SELECT id, inbox, ? FROM runs WHERE id = ?", (dumps(body), run_id))
            return True

        return await self._write(work)

    async def mail(self, run_id: str) -> list[dict[str, Any]]:
        sql = "SELECT body FROM mail WHERE run_id = ? ORDER BY number"
        return await self._select(sql, run_id, make=json.loads)

    async def cancel(self, run_id: str) -> None:
        def work(db: Connection) -> None:
            sql = (
                f"{_WAKE}, cancelling = 1 WHERE id = ? "
                "AND (status IN ('running', 'waiting', 'stopped') OR status = 'failed' AND state IS NOT NULL)"
            )
            if db.execute(sql, (run_id,)).rowcount:
                _withdraw(db, run_id, keep=frozenset())

        await self._write(work)

    async def put_artifact(self, run: Run, artifact: Artifact, content: bytes) -> None:
        sql = "INSERT OR IGNORE INTO artifacts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        owner = (run.id, artifact.id, run.app, run.session, run.user, run.updated_at)
        values = (*owner, artifact.name, artifact.media_type, artifact.size, content)
        await self._write(lambda db: db.execute(sql, values).rowcount)

    async def artifacts(self, run_id: str) -> list[Artifact]:
        sql = "SELECT id, name, media_type, size FROM artifacts WHERE run_id = ? ORDER BY number"
        return await self._select(sql, run_id, make=Artifact)

    async def artifact(self, app: str, session: str, artifact_id: str) -> tuple[Artifact, bytes] | None:
        sql = "SELECT id, name, media_type, size, content FROM artifacts WHERE app = ? AND session = ? AND id = ? LIMIT 1"
        found = _first(await self._select(sql, app, session, artifact_id, make=row))
        return found and (Artifact(*found[:-1]), found[-1])

    async def close(self) -> None:
        await self._worker.submit(lambda db: None, "close")


def _claim_key(db: Connection, app: str, key: str | None, run_id: str) -> str | None:
    """Record a key, or return the run that has it already."""
    if (
        key is None
        or db.execute("INSERT OR IGNORE INTO run_keys VALUES (?, ?, ?)", (app, key, run_id)).rowcount
    ):
        return None
    return str(db.execute("SELECT run_id FROM run_keys WHERE app = ? AND key = ?", (app, key)).fetchone()[0])


def _append(db: Connection, run: Run, entries: list[Entry]) -> None:
    (number,) = db.execute("SELECT number FROM runs WHERE id = ?", (run.id,)).fetchone()
    for e in entries:
        values = (number, e.seq, e.scope, e.name, e.kind, e.at, dumps(e.data), e.position)
        entry_id = db.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", values).lastrowid
        if e.position is not None:
            db.execute(
                "INSERT INTO conversation VALUES (?, ?, ?, ?)", (run.app, run.session, e.position, entry_id)
            )


def _write_state(db: Connection, run: Run, state: dict[str, str | None]) -> None:
    for key, text in state.items():
        if text is None:
            db.execute(
                "DELETE FROM state WHERE app = ? AND session = ? AND key = ?", (run.app, run.session, key)
            )
        else:
            sql = "INSERT INTO state VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value"
            db.execute(sql, (run.app, run.session, key, text))


def _write_requests(db: Connection, run: Run, changes: Changes) -> None:
    for request in changes.opened:
        db.execute(
            "INSERT INTO requests VALUES (NULL, ?, ?, ?, 'open', ?, NULL) ON CONFLICT (id) DO UPDATE "
            "SET status = 'open', kind = excluded.kind, request = excluded.request WHERE answer IS NULL AND status != 'taken'",
            (request.id, run.id, request.kind, dumps(_fields(request))),
        )
    for request_id in changes.taken:
        db.execute("UPDATE requests SET status = 'taken' WHERE id = ?", (request_id,))
    if changes.waits_for is not None:
        _withdraw(db, run.id, keep=changes.waits_for)


def _withdraw(db: Connection, run_id: str, keep: frozenset[str]) -> None:
    rows = db.execute("SELECT id FROM requests WHERE run_id = ? AND status = 'open'", (run_id,)).fetchall()
    db.executemany(
        "UPDATE requests SET status = 'withdrawn' WHERE id = ?", [r for r in rows if r[0] not in keep]
    )


def _matching(**columns: str | None) -> tuple[str, list[Any]]:
    given = {column: value for column, value in columns.items() if value is not None}
    return " AND ".join(f"{column} = ?" for column in given) or "1", list(given.values())


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _summary(run: Run) -> str:
    """The fields that nothing is looked up by. As JSON, more can be added without a migration."""
    fields = {name: value for name, value in _fields(run).items() if name not in _RUN_COLUMNS}
    return dumps(fields | {"usage": _fields(run.usage), "budget": _fields(run.budget)})


def _run(*values: Any) -> Run:
    fields = dict(zip(_RUN_COLUMNS, values, strict=False)) | json.loads(values[-1])
    fields.update(usage=Usage(**fields["usage"]), budget=Budget(**fields["budget"]))
    return Run(**fields | {"cancelling": bool(fields["cancelling"])})


def _entry(
    run_id: str, seq: int, scope: str, name: str, kind: str, at: float, data: str, position: Any
) -> Entry:
    return Entry(run_id, seq, scope, name, kind, at, json.loads(data), position)


def _request(text: str) -> Request:
    return Request(**json.loads(text))


def _first(rows: list[T]) -> T | None:
    return rows[0] if rows else None
