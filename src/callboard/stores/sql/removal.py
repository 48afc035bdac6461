"""Deleting sessions, users and old runs, while other sessions go on."""

from collections.abc import Iterator
from dataclasses import astuple
from functools import partial
from typing import Any

from callboard.base.values import loads
from callboard.journal.store import Removed
from callboard.stores.sql.base import Database, batches, column, marks, matching, row
from callboard.stores.sql.shelves import SQLShelves

# The key of a batch's row is a digest. It stays, after this prefix, so that the row is not done twice.
BATCH_ROW, REMOVED = "batch:", "~removed:"

# A table that is added to the schema belongs in one of these. Only digests outlive both.
_OF_A_RUN = ("run_keys", "mail", "requests", "artifacts", "effects")
_OF_A_SESSION = ("conversation", "state", "leases", "artifacts", "overwrites")

# A case that failed or stopped is still open.
_IS_OLD = (
    "status NOT IN ('running', 'waiting') AND due_at IS NULL AND updated_at < ? "
    "AND (state IS NULL OR status IN ('done', 'cancelled'))"
)
_SPOKE = (
    "EXISTS (SELECT 1 FROM conversation c WHERE c.app = runs.app AND c.session = runs.session "
    "AND run = runs.number)"
)


class Removal(SQLShelves):
    async def delete_session(self, app: str, session: str) -> Removed:
        return await self._write(partial(self._delete, "session", app, session))

    async def delete_user(self, app: str, user: str) -> Removed:
        return await self._write(partial(self._delete, "user", app, user))

    async def prune(self, before: float, *, app: str | None = None, dry_run: bool = False) -> Removed:
        where, values = matching(app=app)
        sql = f"SELECT DISTINCT app, session FROM runs WHERE {where} AND {_IS_OLD} ORDER BY app, session"
        sessions: dict[str, list[str]] = {}
        for name, session in await self._select(sql, *values, before, make=row):
            sessions.setdefault(name, []).append(session)
        # In short transactions, so that no run waits long for its lease.
        perform = self._read if dry_run else self._write
        removed = [
            await perform(partial(self._prune, name, batch, before, dry_run))
            for name in sessions
            for batch in batches(sessions[name])
        ]
        if not dry_run:  # files whose run never came to be
            orphaned = "at < ? AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.id = run_id)"
            await self._execute(f"DELETE FROM artifacts WHERE {where} AND {orphaned}", *values, before)
        return _total(removed)

    def _delete(self, kind: str, app: str, name: str, db: Database) -> Removed:
        where, values = matching(app=app, **{kind: name})
        removed = []
        sessions = column(db, f"SELECT DISTINCT session FROM runs WHERE {where}", *values)
        for batch in batches(sorted({*sessions, *_forks(db, app, sessions)})):
            _hold_leases(db, app, batch)
            sql = f"SELECT number, id, session FROM runs WHERE app = ? AND session IN {marks(batch)}"
            runs = db.execute(f"{sql} /* FOR UPDATE */", (app, *batch)).fetchall()
            removed.append(self._remove(db, app, batch, runs, dry_run=False))
        db.execute(f"DELETE FROM artifacts WHERE {where}", values)
        return _total(
            [*removed, Removed(memories=self._remove_shelves(db, app, kind, [name], dry_run=False))]
        )

    def _prune(self, app: str, sessions: list[str], before: float, dry_run: bool, db: Database) -> Removed:
        among, values = f"app = ? AND session IN {marks(sessions)}", (app, *sessions)
        if not dry_run:
            _hold_leases(db, app, sessions)
        # A failed or stopped run that is being resumed shows only by its lease, until its first commit.
        busy = set(column(db, f"SELECT session FROM leases WHERE {among} AND expires_at > clock()", *values))
        # A fork holds a copy of its original's text, and only through the original would a deletion find it.
        forked = {session for session, _ in _links(db, app, sessions)}
        busy |= {session for session in forked if _any_in_use(db, app, _forks(db, app, [session]), before)}
        sql = (
            f"SELECT number, id, session, parent, {_IS_OLD}, {_SPOKE} FROM runs WHERE {among} ORDER BY number"
        )
        found = db.execute(sql if dry_run else f"{sql} /* FOR UPDATE */", (before, *values)).fetchall()
        in_use = busy | {session for _, _, session, _, is_old, _ in found if not is_old}
        runs, kept = [], set()
        for number, run_id, session, parent, is_old, spoke in found:
            if not is_old or session in busy or (spoke and session in in_use) or parent in kept:
                kept.add(run_id)
            else:
                runs.append((number, run_id, session))
        if not dry_run:
            db.execute(f"DELETE FROM leases WHERE {among} AND owner = ''", values)
        return self._remove(
            db, app, [session for session in sessions if session not in in_use], runs, dry_run
        )

    def _remove(self, db: Database, app: str, sessions: list[str], runs: list[Any], dry_run: bool) -> Removed:
        memories = self._remove_shelves(db, app, "session", sessions, dry_run) if sessions else 0
        if not dry_run:
            for table in _OF_A_SESSION if sessions else ():
                db.execute(
                    f"DELETE FROM {table} WHERE app = ? AND session IN {marks(sessions)}", (app, *sessions)
                )
            for batch in batches(runs):
                numbers, ids, _ = zip(*batch, strict=True)
                own = [f"{session}/{run_id}" for _, run_id, session in batch]  # a child run's lease
                db.execute(f"DELETE FROM leases WHERE app = ? AND session IN {marks(own)}", (app, *own))
                kept = f"SELECT app, '{REMOVED}' || key, '~' FROM run_keys WHERE run_id IN {marks(ids)}"
                sql = f"INSERT INTO run_keys {kept} AND key LIKE ? ON CONFLICT DO NOTHING"
                db.execute(sql, (*ids, f"{BATCH_ROW}{'_' * 24}:%"))
                for table in _OF_A_RUN:
                    db.execute(f"DELETE FROM {table} WHERE run_id IN {marks(ids)}", ids)
                for table in ("entries", "listings"):
                    db.execute(f"DELETE FROM {table} WHERE run IN {marks(numbers)}", numbers)
                db.execute(f"DELETE FROM runs WHERE number IN {marks(numbers)}", numbers)
            for session in {session for _, _, session in runs}.difference(sessions):
                oldest = "SELECT min(created_at) FROM runs WHERE app = ? AND session = ?"
                sql = f"DELETE FROM overwrites WHERE app = ? AND session = ? AND at < ({oldest})"
                db.execute(sql, (app, session) * 2)
        return Removed(len(sessions), len(runs), memories)

    def _remove_shelves(self, db: Database, app: str, kind: str, owners: list[str], dry_run: bool) -> int:
        sql = f"SELECT number, size FROM shelves WHERE app = ? AND kind = ? AND owner IN {marks(owners)}"
        sizes = dict(
            db.execute(sql if dry_run else f"{sql} /* FOR UPDATE */", (app, kind, *owners)).fetchall()
        )
        for number in () if dry_run else sizes:
            self._remove_passages(db, number)
            db.execute("DELETE FROM sources WHERE shelf = ?", (number,))
            db.execute("DELETE FROM shelves WHERE number = ?", (number,))
        return int(sum(sizes.values()))


def _links(db: Database, app: str, sessions: list[str]) -> Iterator[tuple[str, str]]:
    """Each of these sessions, with each session that has a copy of one of its runs."""
    for batch in batches(sessions):
        sql = (
            "SELECT a.session, a.id, b.session, b.summary FROM runs a "
            "JOIN runs b ON b.origin = coalesce(a.origin, a.id) AND b.session != a.session "
            f"WHERE a.app = ? AND a.session IN {marks(batch)}"
        )
        for session, run_id, other, summary in db.execute(sql, (app, *batch)).fetchall():
            if run_id in loads(summary)["forked_from"]:
                yield session, other


def _forks(db: Database, app: str, sessions: list[str]) -> list[str]:
    """The sessions of their forks, and of those forks' forks."""
    found: set[str] = set()
    while sessions := list({fork for _, fork in _links(db, app, sessions)} - found):
        found.update(sessions)
    return sorted(found)


def _any_in_use(db: Database, app: str, sessions: list[str], before: float) -> bool:
    for batch in batches(sessions):
        among = f"app = ? AND session IN {marks(batch)}"
        sql = (
            f"SELECT 1 FROM runs WHERE {among} AND NOT ({_IS_OLD}) "
            f"UNION SELECT 1 FROM leases WHERE {among} AND expires_at > clock()"
        )
        if column(db, sql, app, *batch, before, app, *batch):
            return True
    return False


def _hold_leases(db: Database, app: str, sessions: list[str]) -> None:
    """Keep writers out until the transaction ends: lock each lease, or a stand-in where there is none."""
    rows = ", ".join(["(?, ?, '', 0)"] * len(sessions))
    db.execute(
        f"INSERT INTO leases (app, session, owner, expires_at) VALUES {rows} "
        "ON CONFLICT (app, session) DO UPDATE SET owner = leases.owner",
        [value for session in sessions for value in (app, session)],
    )


def _total(parts: list[Removed]) -> Removed:
    return Removed(*map(sum, zip(*map(astuple, parts), strict=True)))
