"""The index of effects, and the business keys that they hold."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

from callboard.base.values import digest, dumps, loads
from callboard.journal.records import EffectRecord, trunk_of
from callboard.stores.sql.base import NO_LIMIT, Base, Database, column, marks, matching

_BLANK = EffectRecord("", "", "", 0)
_IN_RECORD = [
    (field.name, getattr(_BLANK, field.name))
    for field in dataclasses.fields(EffectRecord)
    if field.name not in ("run_id", "identity", "status", "attempt", "number")
]
_ROW = "run_id, identity, effects.status, attempt, effects.number, record, runs.status, cancelling"
# Its run may still make the call. One that is being cancelled at rest will never wake to do so.
_IS_LIVE = "status = 'running' OR status = 'waiting' AND NOT cancelling"


class SQLEffects(Base):
    async def effects(
        self,
        app: str,
        *,
        session: str | None = None,
        run_id: str | None = None,
        identities: Sequence[str] = (),
        statuses: Sequence[str] = (),
        guarded_after: int | None = None,
        limit: int | None = None,
    ) -> list[EffectRecord]:
        where, values = matching(run_id=run_id)
        where, values = f"{where} AND effects.app = ?", [*values, app]
        index = ""
        if session is not None:
            where, values = f"{where} AND effects.session = ?", [*values, trunk_of(session)]
            index = "effects_by_identity" if guarded_after is None else "effects_by_status"
        if list(identities) == [""] and session is None:
            where, index = f"{where} AND identity = ''", "effects_unindexed"
        elif identities:
            where, values = f"{where} AND identity IN {marks(identities)}", [*values, *identities]
        if statuses:
            where, values = f"{where} AND effects.status IN {marks(statuses)}", [*values, *statuses]
        if guarded_after is not None:
            where, values = f"{where} AND guarded AND effects.number > ?", [*values, guarded_after]
        sql = (
            f"SELECT {_ROW} FROM effects {index and f'INDEXED BY {index}'} "
            f"CROSS JOIN runs ON runs.id = run_id WHERE {where} ORDER BY effects.number DESC LIMIT ?"
        )
        most = NO_LIMIT if limit is None else limit
        return await self._select(sql, *values, most, make=_record, brief=limit is not None)

    async def put_effects(self, records: Sequence[EffectRecord], *, indexes: str | None = None) -> None:
        def work(db: Database) -> None:
            for run_id in sorted({record.run_id for record in records} | ({indexes} if indexes else set())):
                # A run that has been deleted meanwhile must not leave its data behind.
                sql = "SELECT app, session FROM runs WHERE id = ? /* FOR UPDATE */"
                for app, session in db.execute(sql, (run_id,)).fetchall():
                    sql = "DELETE FROM effects WHERE run_id = ? AND place = ''"
                    if indexes is None or db.execute(sql, (run_id,)).rowcount:
                        for record in (record for record in records if record.run_id == run_id):
                            write_effect(db, app, session, record, overwrite=indexes is None)

        await self._write(work)

    async def claim(self, app: str, record: EffectRecord) -> list[str]:
        return await self._write_briefly(partial(_claim, app, record))

    async def is_claimed(self, app: str, key: str) -> bool:
        sql = "SELECT tool FROM claims WHERE app = ? AND digest = ? AND made"
        return bool(await self._select(sql, app, key, make=str))

    async def claimed_tools(self, app: str) -> list[str]:
        return await self._select("SELECT DISTINCT tool FROM claims WHERE app = ? AND made", app, make=str)


def write_effect(
    db: Database, app: str, session: str, r: EffectRecord, keep: bool = True, overwrite: bool = True
) -> None:
    """A later attempt replaces an earlier one. Within an attempt, what is more certain stands."""
    place = _place(r)
    certainty = {"undone": 3, "done": 2}.get(r.status, int(r.is_settled))
    if overwrite:
        sql = "DELETE FROM effects WHERE run_id = ? AND place = ? AND (attempt, certainty) <= (?, ?)"
        db.execute(sql, (r.run_id, place, r.attempt, certainty))
    if keep:
        fields = {
            name: value for name, blank in _IN_RECORD if not _is_blank(value := getattr(r, name), blank)
        }
        session = trunk_of(session)
        values = (r.run_id, place, app, session, r.identity, r.status, r.guarded, r.attempt, certainty)
        sql = (
            "INSERT INTO effects (run_id, place, app, session, identity, status, guarded, attempt, "
            "certainty, record) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        )
        if not db.execute(sql, (*values, dumps(fields))).rowcount:
            return
    if r.guarded and r.status == "declined":
        db.execute("DELETE FROM claims WHERE run_id = ? AND place = ? AND NOT made", (r.run_id, place))
    for key in r.claims if r.status != "waiting" else ():
        if r.unmade or r.status in ("undone", "declined"):
            # Another try under the same idempotency key may have the claim, and may have happened.
            sql = "SELECT run_id, place FROM claims WHERE app = ? AND digest = ? AND holder = ?"
            for user in map(tuple, db.execute(f"{sql} /* FOR UPDATE */", (app, key, r.key)).fetchall()):
                is_void = r.status == "undone" or (r.unmade and _came_to_nothing(db, *user))
                if is_void or user == (r.run_id, place):
                    db.execute("DELETE FROM claims WHERE app = ? AND digest = ?", (app, key))
        else:
            db.execute(
                "INSERT INTO claims VALUES (?, ?, ?, ?, ?, ?, TRUE) ON CONFLICT (app, digest) DO UPDATE SET "
                "made = TRUE, holder = excluded.holder, run_id = excluded.run_id, place = excluded.place "
                "WHERE NOT claims.made",
                (app, key, r.tool, r.key, r.run_id, place),
            )


def _claim(app: str, r: EffectRecord, db: Database) -> list[str]:
    place = _place(r)
    unused = f"NOT made AND digest NOT IN {marks([*r.claims, ''])}"
    sql = f"DELETE FROM claims WHERE run_id = ? AND place = ? AND {unused}"
    db.execute(sql, (r.run_id, place, *r.claims, ""))
    held = []
    for key in sorted(r.claims):
        insert = "INSERT INTO claims VALUES (?, ?, ?, ?, ?, ?, FALSE) ON CONFLICT DO NOTHING"
        while not db.execute(insert, (app, key, r.tool, r.key, r.run_id, place)).rowcount:
            sql = (
                "SELECT holder, run_id, place, made FROM claims WHERE app = ? AND digest = ? /* FOR UPDATE */"
            )
            if (found := db.execute(sql, (app, key)).fetchone()) is None:
                continue
            holder, run_id, at, made = found
            is_other = (run_id, at) != (r.run_id, place)
            if holder == r.key and (not is_other or (made and r.repeatable)):
                break
            if holder == r.key and made and _came_to_nothing(db, run_id, at):
                # Several may hold this idempotency key, so the claim names the one try that may use it.
                sql = "UPDATE claims SET run_id = ?, place = ? WHERE app = ? AND digest = ?"
                db.execute(sql, (r.run_id, place, app, key))
                break
            if made or (is_other and column(db, f"SELECT 1 FROM runs WHERE id = ? AND ({_IS_LIVE})", run_id)):
                held.append(key)
                break
            db.execute("DELETE FROM claims WHERE app = ? AND digest = ?", (app, key))
    return held


def _came_to_nothing(db: Database, run_id: str, place: str) -> bool:
    """Whether a try is over, and has not succeeded."""
    found = column(db, "SELECT status FROM effects WHERE run_id = ? AND place = ?", run_id, place)
    if found == ["waiting"]:
        return not column(db, f"SELECT 1 FROM runs WHERE id = ? AND ({_IS_LIVE})", run_id)
    return found in (["failed"], ["declined"])


def _place(record: EffectRecord) -> str:
    """A path may be too long for an index."""
    return digest(record.path)


def _is_blank(value: Any, blank: Any) -> bool:
    return type(value) is type(blank) and bool(value == blank)


def _record(
    run_id: str, identity: str, status: Any, attempt: int, number: int, text: str, *run: Any
) -> EffectRecord:
    fields = {"path": "", "tool": ""} | loads(text)
    record = EffectRecord(
        run_id=run_id, identity=identity, status=status, attempt=attempt, number=number, **fields
    )
    record.lapse(run[0], bool(run[1]))
    return record
