"""Searching, filtering and sorting runs and requests, for the people who work through them.

A search scans the narrow rows that `listing` writes. So any part of a word matches, in any language, and a
commit has no index of terms to keep up.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from callboard.base.errors import CallboardError
from callboard.journal.records import Answer, Request, Run
from callboard.stores.sql.base import RUN_COLUMNS, Base, Database, marks, row, to_run
from callboard.stores.sql.listing import folded
from callboard.stores.sql.requests import with_said

RunOrder = Literal["newest", "oldest", "updated", "cost"]
CaseOrder = Literal["longest", "newest", "oldest", "updated", "deadline"]
RequestOrder = Literal["oldest", "newest", "deadline", "amount"]
# Each is a number that rises along the list, and whether newer rows come first among equals.
_ORDERS = {
    "newest": ("", True),
    "oldest": ("", False),
    "updated": ("-touched_at", True),
    "cost": ("-cost", True),
    "longest": ("state_since", False),
    "deadline": ("coalesce(late_at, 1e18)", False),
    "amount": ("coalesce(-amount, 1e18)", False),
}
_MOST_WORDS = 8
_EARLIER_RUNS = 5  # of its session, by whose text a request is found
_FOR_STAFF = "requests.status = 'open' AND kind != 'event' AND NOT for_user"
_STAFFS = "requests INDEXED BY requests_for_staff CROSS JOIN runs ON runs.id = run_id"
_RUN = ", ".join(f'runs."{column}"' for column in [*RUN_COLUMNS, "summary"])
_HAS_WORD = "(said LIKE ? ESCAPE '!' OR outcome LIKE ? ESCAPE '!')"


@dataclass(frozen=True)
class Search:
    order: RunOrder | CaseOrder | RequestOrder
    limit: int
    cursor: str | None = None  # a place in that order, so it holds whatever becomes of the row that was there
    text: str = ""  # each of its words must occur
    names: Sequence[str] = ()  # only what is for this person: their name, and then their roles
    late_at: float | None = None  # only what is overdue by then


class Listed(NamedTuple):
    request: Request
    run: Run
    late_at: float | None  # its first deadline, which reminders and escalations do not move


class Closed(NamedTuple):
    request: Request
    answer: Answer


@dataclass
class _Where:
    tests: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)

    def add(self, test: str, *values: Any) -> None:
        self.tests.append(test)
        self.values += values


class Searching(Base):
    async def find_runs(self, app: str, search: Search, **equal: str | None) -> tuple[list[Run], str | None]:
        """A page, and the cursor of the next. `equal` may give a `session`, a `user` and a `status`."""
        index = next((f"runs_by_{name}" for name in ("session", "user", "status") if equal.get(name)), None)
        return await self._find_runs(app, search, index, _Where(), equal)

    async def find_cases(self, app: str, search: Search, state: str | None) -> tuple[list[Run], str | None]:
        where = _Where(["runs.app = ? AND state IS NOT NULL"], [app])
        index = "cases_by_state" if state else "cases_by_age"
        return await self._find_runs(app, search, index, where, {"state": state})

    async def _find_runs(
        self, app: str, search: Search, index: str | None, where: _Where, equal: dict[str, str | None]
    ) -> tuple[list[Run], str | None]:
        # Only an index and the narrow rows are read, until the page is known.
        tables = f"runs INDEXED BY {index} CROSS JOIN listings ON run = runs.number" if index else "listings"
        where.add("listings.app = ?", app)
        for name, value in equal.items():
            if value is not None:
                where.add(f'runs."{name}" = ?', value)
        for word in _patterns(search.text):
            where.add(_HAS_WORD, word, word)
        asking = f"SELECT runs.number FROM {_STAFFS} WHERE {_FOR_STAFF}"
        if names := search.names:
            begun = 'SELECT number FROM runs INDEXED BY runs_by_user WHERE "user" = ?'
            where.add(f"run IN ({begun} UNION {asking} AND assignee IN {marks(names)})", names[0], *names)
        if search.late_at is not None:
            late = f"(listings.late_at <= ? OR run IN ({asking} AND requests.late_at <= ?))"
            where.add(late, search.late_at, search.late_at)

        def work(db: Database) -> tuple[list[Run], str | None]:
            numbers, cursor = _page(db, tables, "runs.number" if index else "run", where, search)
            found = _by_number(db, f"SELECT number, {_RUN} FROM runs WHERE number", numbers)
            return [to_run(*columns) for columns in found], cursor

        _read_cursor(search)
        return await self._read(work)

    async def find_requests(
        self, app: str, search: Search, kind: str | None = None, for_user: bool = False
    ) -> tuple[list[Listed], str | None]:
        """Of the open ones: those for staff, or else those put to users."""
        tables = _STAFFS.replace("for_staff", "for_people") if for_user else _STAFFS
        where = _Where([_FOR_STAFF.replace("NOT ", "") if for_user else _FOR_STAFF, "runs.app = ?"], [app])
        if kind is not None:
            where.add("kind = ?", kind)
        if search.names:
            where.add(f"assignee IN {marks(search.names)}", *search.names)
        if search.late_at is not None:
            where.add("late_at <= ?", search.late_at)
        nearby = (
            "SELECT other.number FROM runs other INDEXED BY runs_by_session "
            "WHERE other.session = runs.session AND other.app = runs.app AND other.number <= runs.number "
            f"ORDER BY 1 DESC LIMIT {_EARLIER_RUNS}"
        )
        for word in _patterns(search.text):
            in_runs = f"EXISTS (SELECT 1 FROM listings WHERE run IN ({nearby}) AND {_HAS_WORD})"
            where.add(f"(words LIKE ? ESCAPE '!' OR {in_runs})", word, word, word)

        def work(db: Database) -> tuple[list[Listed], str | None]:
            numbers, cursor = _page(db, tables, "requests.number", where, search)
            sql = (
                f"SELECT requests.number, request, late_at, {_RUN} FROM requests CROSS JOIN runs "
                "ON runs.id = run_id WHERE requests.number"
            )
            found = [
                Listed(Request(**json.loads(request)), to_run(*run), late_at)
                for request, late_at, *run in _by_number(db, sql, numbers)
            ]
            with_said(db, [one.request for one in found])
            return found, cursor

        _read_cursor(search)
        return await self._read(work)

    async def standing(self, request_id: str) -> tuple[float | None, Answer | None]:
        """A request's first deadline, and its answer."""
        sql = "SELECT late_at, answer FROM requests WHERE id = ?"
        late_at, answer = await self._select_one(sql, request_id, make=row) or (None, None)
        return late_at, answer and Answer(**json.loads(answer))

    async def decided(self, run_id: str, limit: int) -> list[Closed]:
        """A run's latest requests to staff that have an answer, newest first."""
        sql = (
            "SELECT request, answer FROM requests WHERE run_id = ? AND status IN ('answered', 'taken') "
            "AND kind != 'event' AND NOT for_user ORDER BY number DESC LIMIT ?"
        )
        found = await self._select(sql, run_id, limit, make=row)
        return [Closed(Request(**json.loads(asked)), Answer(**json.loads(said))) for asked, said in found]


def _page(db: Database, tables: str, number: str, where: _Where, search: Search) -> tuple[list[int], Any]:
    key, is_falling = _ORDERS[search.order]
    tests, values, past = list(where.tests), list(where.values), f"{number} {'<' if is_falling else '>'} ?"
    if place := _read_cursor(search):
        tests.append(f"{key} >= ? AND ({key} > ? OR {past})" if key else past)
        values += [place[0], *place] if key else place[1:]
    order = ", ".join(filter(None, [key, f"{number} {'DESC' if is_falling else 'ASC'}"]))
    sql = f"SELECT {key or 0}, {number} FROM {tables} WHERE {' AND '.join(tests)} ORDER BY {order} LIMIT ?"
    found = db.execute(sql, (*values, search.limit + 1)).fetchall()
    cursor = "{!r}:{}".format(*found[-2]) if len(found) > search.limit else None
    return [number for _, number in found[: search.limit]], cursor


def _read_cursor(search: Search) -> tuple[float, int] | None:
    if search.cursor is None:
        return None
    if not (match := re.fullmatch(r"(-?\d{1,30}(?:\.\d+)?(?:e[-+]\d{1,3})?):(\d{1,18})", search.cursor)):
        raise CallboardError(f"{search.cursor!r} is no cursor. Pass on the `next` of the page before.")
    return float(match[1]), int(match[2])


def _by_number(db: Database, select: str, numbers: list[int]) -> list[Any]:
    rows = db.execute(f"{select} IN {marks(numbers)}", numbers).fetchall() if numbers else []
    found = {number: columns for number, *columns in rows}
    return [found[number] for number in numbers if number in found]


def _patterns(text: str) -> list[str]:
    words = folded(re.sub("[，。？！、；：（）“”]", " ", text)).split()  # these part words as spaces do
    return [f"%{re.sub('[!%_]', _escaped, word)}%" for word in words[:_MOST_WORDS]]


def _escaped(found: re.Match[str]) -> str:
    return f"!{found[0]}"
