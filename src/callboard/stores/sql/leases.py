"""One writer for each session."""

from collections.abc import Callable

from callboard.base.errors import LeaseLost
from callboard.journal.records import Lease
from callboard.stores.sql.base import Base, Database, column


class Leases(Base):
    async def acquire(
        self, app: str, session: str, owner: str, seconds: float, is_dead: Callable[[str], bool]
    ) -> Lease | None:
        def take(db: Database) -> Lease | None:
            sql = (
                "INSERT INTO leases (app, session, owner, expires_at) VALUES (?, ?, ?, clock() + ?) "
                "ON CONFLICT DO NOTHING RETURNING epoch"
            )
            epochs = column(db, sql, app, session, owner, float(seconds))
            return Lease(app, session, epochs[0]) if epochs else None

        def work(db: Database) -> Lease | None:
            if lease := take(db):
                return lease
            sql = "SELECT epoch, owner, expires_at <= clock() FROM leases WHERE app = ? AND session = ?"
            for epoch, holder, is_over in db.execute(f"{sql} /* FOR UPDATE */", (app, session)).fetchall():
                if not (is_over or is_dead(holder)):
                    return None
                db.execute("DELETE FROM leases WHERE epoch = ?", (epoch,))
            return take(db)

        return await self._write_briefly(work)

    async def renew(self, lease: Lease, seconds: float) -> None:
        def work(db: Database) -> None:
            sql = "UPDATE leases SET expires_at = clock() + ? WHERE epoch = ?"
            if not db.execute(sql, (float(seconds), lease.epoch)).rowcount:
                raise _lost(db, lease)

        await self._write_briefly(work)

    async def release(self, lease: Lease) -> None:
        await self._write_briefly(lambda db: give_up(db, lease))


def give_up(db: Database, lease: Lease) -> None:
    db.execute("DELETE FROM leases WHERE epoch = ?", (lease.epoch,))


def check_lease(db: Database, lease: Lease) -> None:
    """Nobody can take the lease from here to the end of the transaction."""
    sql = "SELECT 1 FROM leases WHERE app = ? AND session = ? AND epoch = ? /* FOR UPDATE */"
    if not column(db, sql, lease.app, lease.session, lease.epoch):
        raise _lost(db, lease)


def _lost(db: Database, lease: Lease) -> LeaseLost:
    # A child run's lease is on "session/run".
    sql = "SELECT 1 FROM runs WHERE app = ? AND session = ? UNION ALL SELECT 1 FROM runs WHERE id = ? LIMIT 1"
    if not column(db, sql, lease.app, lease.session, lease.session.rpartition("/")[2]):
        return deleted(lease)
    return LeaseLost(
        f"Another process took over session {lease.session!r} while this one was stalled. "
        "The run is safe there; `callboard runs` shows where it stands."
    )


def deleted(lease: Lease) -> LeaseLost:
    return LeaseLost(f"Session {lease.session!r} was deleted while this run was going, so the run is over.")
