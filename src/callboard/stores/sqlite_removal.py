"""Deleting from a SQLite store, and clearing what was deleted out of its files."""

import time
from sqlite3 import Connection

from callboard.core.errors import StoreError
from callboard.core.store import Removed, Store
from callboard.stores.sqlite_base import SQLiteBase
from callboard.stores.sqlite_shelves import remove_passages

# A table that is added to the schema belongs in one of these.
_OF_A_RUN = ("run_keys", "mail", "requests", "artifacts")
_OF_A_SESSION = ("conversation", "state", "leases", "artifacts")

_SESSIONS = "SELECT app, session FROM old_sessions"
_SHELVES = "SELECT number FROM old_shelves"
_IS_OLD = "status NOT IN ('running', 'waiting') AND due_at IS NULL AND updated_at < :before"
# A failed or stopped run that is being resumed shows only by its lease, until its first commit.
_IS_IDLE = (
    "(:app IS NULL OR app = :app) "
    "AND (app, session) NOT IN (SELECT app, session FROM leases WHERE expires_at > :now)"
)


class SQLiteRemoval(SQLiteBase, Store):
    async def delete_session(self, app: str, session: str) -> Removed:
        return await self._delete("session", app, session)

    async def delete_user(self, app: str, user: str) -> Removed:
        return await self._delete("user", app, user)

    async def _delete(self, kind: str, app: str, name: str) -> Removed:
        def work(db: Connection) -> Removed:
            _begin(db)
            sessions = f"SELECT DISTINCT app, session FROM runs WHERE app = ? AND {kind} = ?"
            db.execute(f"INSERT INTO old_sessions {sessions}", (app, name))
            sql = (
                "INSERT INTO old_shelves SELECT number FROM shelves WHERE app = ? AND kind = ? AND owner = ?"
            )
            db.execute(sql, (app, kind, name))
            db.execute(f"DELETE FROM artifacts WHERE app = ? AND {kind} = ?", (app, name))
            return _finish(db, dry_run=False)

        return await self._write(work)

    async def prune(self, before: float, *, app: str | None = None, dry_run: bool = False) -> Removed:
        def work(db: Connection) -> Removed:
            _begin(db)
            values = {"before": before, "app": app, "now": time.time()}
            db.execute(
                f"INSERT INTO old_sessions SELECT app, session FROM runs WHERE {_IS_IDLE} "
                f"GROUP BY app, session HAVING min({_IS_OLD})",
                values,
            )
            db.execute(
                f"INSERT INTO old_runs SELECT number, id FROM runs WHERE {_IS_IDLE} AND {_IS_OLD} "
                "AND NOT EXISTS (SELECT 1 FROM entries WHERE run = runs.number AND position IS NOT NULL)",
                values,
            )
            if not dry_run:  # files whose run never came to be
                db.execute(
                    f"DELETE FROM artifacts WHERE {_IS_IDLE} AND at < :before "
                    "AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.id = run_id)",
                    values,
                )
            return _finish(db, dry_run)

        return await (self._read if dry_run else self._write)(work)

    async def compact(self) -> None:
        def work(db: Connection) -> None:
            # Deleted text lingers in three places: index segments, the slack of pages, and the log.
            db.execute("INSERT INTO terms (terms) VALUES ('optimize')")
            db.execute("VACUUM")
            for _ in range(3):  # it does not wait for another connection's checkpoint
                if not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    return
                time.sleep(0.2)
            raise StoreError("Another program has a long read open on the store. Close it.")

        await self._worker.submit(work, "alone")


def _begin(db: Connection) -> None:
    db.execute("CREATE TEMP TABLE old_sessions (app TEXT, session TEXT)")
    db.execute("CREATE TEMP TABLE old_runs (number INTEGER PRIMARY KEY, id TEXT)")
    db.execute("CREATE TEMP TABLE old_shelves (number INTEGER PRIMARY KEY)")


def _finish(db: Connection, dry_run: bool) -> Removed:
    db.execute(
        f"INSERT OR IGNORE INTO old_runs SELECT number, id FROM runs WHERE (app, session) IN ({_SESSIONS})"
    )
    db.execute(
        "INSERT OR IGNORE INTO old_shelves SELECT number FROM shelves "
        f"WHERE kind = 'session' AND (app, owner) IN ({_SESSIONS})"
    )
    counts = db.execute(
        "SELECT (SELECT count(*) FROM old_sessions), (SELECT count(*) FROM old_runs), "
        f"(SELECT count(*) FROM passages WHERE shelf IN ({_SHELVES}))"
    ).fetchone()
    if not dry_run:
        _remove(db)
    for table in ("old_sessions", "old_runs", "old_shelves"):
        db.execute(f"DROP TABLE temp.{table}")
    return Removed(*counts)


def _remove(db: Connection) -> None:
    remove_passages(db, f"shelf IN ({_SHELVES})")
    db.execute(f"DELETE FROM shelves WHERE number IN ({_SHELVES})")
    for table in _OF_A_SESSION:
        db.execute(f"DELETE FROM {table} WHERE (app, session) IN ({_SESSIONS})")
    for table in _OF_A_RUN:
        db.execute(f"DELETE FROM {table} WHERE run_id IN (SELECT id FROM old_runs)")
    db.execute("DELETE FROM entries WHERE run IN (SELECT number FROM old_runs)")
    db.execute("DELETE FROM runs WHERE number IN (SELECT number FROM old_runs)")
