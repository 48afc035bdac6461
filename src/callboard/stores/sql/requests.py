"""What reaches a run from outside: answers to its requests, mail, and cancellation."""

import json
from collections.abc import Sequence
from typing import Any

from callboard.base.values import as_text, clip, dumps, fields_of
from callboard.journal.records import Answer, Changes, Request, Run
from callboard.stores.sql.base import (
    NO_LIMIT,
    Base,
    Database,
    batches,
    claim_key,
    column,
    marks,
    matching,
    row,
)
from callboard.stores.sql.listing import amount_of, words_of

_POST = "INSERT INTO mail SELECT id, inbox, ? FROM runs WHERE id = ?"
_MOST_SAID = 20
_LONGEST_SAID = 2000
# It stays late from its first deadline on; but a hand-over has none once staff have written.
_OPEN = (
    "INSERT INTO requests (id, run_id, kind, request, for_user, assignee, late_at, amount, words, status) "
    "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 'open') ON CONFLICT (id) DO UPDATE SET status = 'open', "
    "kind = excluded.kind, request = excluded.request, assignee = excluded.assignee, words = excluded.words, "
    "late_at = CASE WHEN excluded.kind = 'hand_over' AND excluded.late_at IS NULL THEN NULL "
    "ELSE coalesce(requests.late_at, excluded.late_at) END WHERE requests.status IN ('open', 'withdrawn')"
)
_WITHDRAW_ALL = "UPDATE requests SET status = 'withdrawn' WHERE run_id = ? AND status = 'open'"
_WAKE = "UPDATE runs SET inbox = inbox + 1, due_at = 0"


class Requests(Base):
    async def request(self, request_id: str) -> tuple[Request, str] | None:
        sql = "SELECT request, status FROM requests WHERE id = ?"

        def work(db: Database) -> tuple[Request, str] | None:
            found = db.execute(sql, (request_id,)).fetchone()
            return found and (with_said(db, [_request(found[0])])[0], found[1])

        return await self._read_briefly(work)

    async def inbox(
        self,
        *,
        app: str | None = None,
        session: str | None = None,
        run_id: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[Request]:
        where, values = matching(app=app, session=session, run_id=run_id)
        if after is not None:
            where += " AND requests.number > (SELECT number FROM requests WHERE id = ?)"
            values.append(after)
        # CROSS JOIN fixes the order: from the few open runs of a session, or else from the open requests.
        if session and not run_id:
            where += " AND runs.status IN ('running', 'waiting')"
        if session or run_id:
            tables = "runs CROSS JOIN requests INDEXED BY requests_by_run"
        else:
            tables = "requests INDEXED BY requests_for_people CROSS JOIN runs"
        sql = (
            f"SELECT request FROM {tables} ON runs.id = run_id "
            f"WHERE requests.status = 'open' AND kind != 'event' AND {where} ORDER BY requests.number LIMIT ?"
        )
        values.append(NO_LIMIT if limit is None else limit)
        read = self._read_briefly if session else self._read
        return await read(lambda db: with_said(db, list(map(_request, column(db, sql, *values)))))

    async def open_requests(self, run_id: str) -> list[Request]:
        sql = "SELECT request FROM requests WHERE run_id = ? AND status = 'open' ORDER BY number"
        return await self._select(sql, run_id, make=_request)

    async def answer(self, request_id: str, answer: Answer, key: str | None = None) -> bool:
        def work(db: Database) -> bool:
            # Whoever changes a request holds its run's row, so it cannot close after this look.
            sql = "SELECT app, id FROM runs WHERE id = (SELECT run_id FROM requests WHERE id = ?)"
            found = db.execute(f"{sql} /* FOR UPDATE */", (request_id,)).fetchone()
            is_open = column(db, "SELECT 1 FROM requests WHERE id = ? AND status = 'open'", request_id)
            if found is None or not is_open or claim_key(db, found[0], key, found[1]):
                return False
            sql = "UPDATE requests SET status = 'answered', answer = ? WHERE id = ?"
            db.execute(sql, (dumps(fields_of(answer)), request_id))
            db.execute(f"{_WAKE} WHERE id = ?", (found[1],))
            return True

        return await self._write_briefly(work)

    async def answers(self, run_id: str) -> dict[str, Answer]:
        sql = "SELECT id, answer FROM requests WHERE run_id = ? AND status = 'answered' ORDER BY number"
        found = await self._select(sql, run_id, make=row, brief=True)
        return {request_id: Answer(**json.loads(text)) for request_id, text in found}

    async def post(self, run_id: str, body: dict[str, Any], key: str | None = None) -> bool:
        def work(db: Database) -> bool:
            sql = "SELECT app FROM runs WHERE id = ? AND status NOT IN ('done', 'cancelled') /* FOR UPDATE */"
            apps, is_open = column(db, sql, run_id), "SELECT 1 FROM requests WHERE id = ? AND status = 'open'"
            if not apps or ("for" in body and not column(db, is_open, body["for"])):
                return False
            if claim_key(db, apps[0], key, run_id):
                return False
            count = _WAKE if "for" in body else "UPDATE runs SET inbox = inbox + 1"
            db.execute(f"{count} WHERE id = ?", (run_id,))
            db.execute(_POST, (dumps(body), run_id))
            return True

        return await self._write_briefly(work)

    async def arrivals(self, run_id: str) -> tuple[int, bool]:
        sql = "SELECT inbox, cancelling FROM runs WHERE id = ?"
        count, cancelling = await self._select_one(sql, run_id, make=row) or (0, False)
        return count, bool(cancelling)

    async def inbox_counts(self, run_ids: Sequence[str]) -> dict[str, int]:
        counts: dict[str, int] = {}
        for some in batches(run_ids):
            sql = f"SELECT id, inbox FROM runs WHERE id IN {marks(some)} AND inbox > 0"
            counts |= await self._select(sql, *some, make=row, brief=True)
        return counts

    async def mail(self, run_id: str) -> list[dict[str, Any]]:
        sql = "SELECT body FROM mail WHERE run_id = ? ORDER BY number"
        return await self._select(sql, run_id, make=json.loads, brief=True)

    async def cancel(self, run_id: str, order: dict[str, Any] | None = None) -> None:
        def work(db: Database) -> None:
            also = "status = 'failed' AND state IS NOT NULL"
            if order and order.get("undo"):
                db.execute(
                    "UPDATE runs SET status = 'stopped' WHERE id = ? AND status = 'cancelled'", (run_id,)
                )
                also = "status = 'failed'"
            is_open = f"status IN ('running', 'waiting', 'stopped') OR {also}"
            sql = f"{_WAKE}, cancelling = TRUE WHERE id = ? AND ({is_open})"
            if db.execute(sql, (run_id,)).rowcount:
                db.execute(_WITHDRAW_ALL, (run_id,))
                if order:
                    db.execute(_POST, (dumps({"cancel": order}), run_id))

        await self._write_briefly(work)


def write_requests(db: Database, run: Run, changes: Changes) -> None:
    for request in changes.opened:
        values = request.id, run.id, request.kind, dumps(fields_of(request)), request.for_user
        is_listed = request.kind != "event"
        words = words_of(request.id, request.assignee, request.title, request.payload) if is_listed else ""
        _, amount = (is_listed and amount_of(request.payload)) or (None, None)
        db.execute(_OPEN, (*values, request.assignee, request.deadline, amount, words))
    for request_id in changes.taken:
        db.execute("UPDATE requests SET status = 'taken' WHERE id = ?", (request_id,))
    for request_id in changes.withdrawn:
        db.execute("UPDATE requests SET status = 'withdrawn' WHERE id = ? AND status = 'open'", (request_id,))
    if run.status not in ("running", "waiting"):
        db.execute(_WITHDRAW_ALL, (run.id,))


def with_said(db: Database, requests: list[Request]) -> list[Request]:
    """A person who decides must know what the user has said meanwhile, in later runs or to questions."""
    ids = list({request.run_id for request in requests if not request.for_user and request.kind != "event"})
    said: dict[str, list[tuple[int, float, str]]] = {}
    for some in batches(ids):
        beside = (
            "FROM runs asker CROSS JOIN runs other INDEXED BY runs_by_session "
            "ON other.session = asker.session AND other.app = asker.app CROSS JOIN"
        )
        sql = (
            f"SELECT asker.id, other.number - asker.number, at, data {beside} entries "
            "ON entries.run = other.number AND entries.seq = 1 "
            f"WHERE asker.id IN {marks(some)} AND other.number > asker.number AND other.parent IS NULL"
        )
        for run_id, later, at, data in db.execute(sql, some).fetchall():
            if (first := json.loads(data)).get("input") is not None and "by" not in first:
                said.setdefault(run_id, []).append((later, at, first["input"]))
        sql = (
            f"SELECT asker.id, other.number - asker.number, answer {beside} requests "
            f"ON requests.run_id = other.id WHERE asker.id IN {marks(some)} "
            "AND for_user AND answer IS NOT NULL"
        )
        for run_id, later, text in db.execute(sql, some).fetchall():
            if not (answer := json.loads(text))["expired"]:
                said.setdefault(run_id, []).append((later, answer["at"], answer["value"]))
    for request in requests if said else ():
        heard = sorted(said.get(request.run_id, ()), key=lambda one: (one[1], one[0]))
        since = [value for later, at, value in heard if later > 0 or at > request.created_at]
        request.said_since.extend(() if request.for_user else map(_as_said, since[-_MOST_SAID:]))
    return requests


def _as_said(value: Any) -> str:
    texts = [part for part in value if isinstance(part, str)] if isinstance(value, list) else []
    return clip("\n".join(texts) or as_text(value), _LONGEST_SAID)


def _request(text: str) -> Request:
    return Request(**json.loads(text))
