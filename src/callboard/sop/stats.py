"""Where cases stick. Open ones take a few values of each run's summary, and only the past takes journals."""

import math
from collections import defaultdict
from collections.abc import Iterator

from typing_extensions import TypedDict

from callboard.base.values import loads
from callboard.journal.entries import Entry
from callboard.journal.store import Store
from callboard.policies.polls import SEAT
from callboard.sop.cases import list_cases
from callboard.sop.holding import GATE


class Row(TypedDict):
    """Times are in seconds. The slowest tenth have waited `p90` or longer, and `overdue` is a share."""

    name: str | None
    count: int
    median: float
    p90: float
    overdue: float


class Stats(TypedDict):
    states: list[Row]
    assignees: list[Row]


class _Tally:
    def __init__(self) -> None:
        self.since: defaultdict[str | None, list[float]] = defaultdict(list)
        self.late: defaultdict[str | None, int] = defaultdict(int)

    def add(self, name: str | None, since: float, is_late: bool) -> None:
        self.since[name].append(since)
        self.late[name] += is_late

    def rows(self, now: float) -> list[Row]:
        rows = []
        for name, times in self.since.items():
            times.sort()
            count = len(times)
            middle, tenth = (times[count // 2] + times[~(count // 2)]) / 2, times[math.ceil(count / 10) - 1]
            median, p90, late = max(now - middle, 0), max(now - tenth, 0), self.late[name] / count
            rows.append(Row(name=name, count=count, median=median, p90=p90, overdue=late))
        return sorted(rows, key=lambda row: (-row["median"], row["name"] or ""))


def _ended(entries: list[Entry]) -> Iterator[tuple[str, bool, str | None, float, bool]]:
    """Each stay that is over: its state, whether it was with an assignee, its name, length and lateness."""
    state, since, is_late, has_waited = "", 0.0, False, False
    asked: dict[str, tuple[str | None, float, bool]] = {}
    for entry in entries:
        data, kind = entry.data, entry.kind
        row = data["output"] if data.get("type") == "move" and kind == "finished" else {}
        row = row if "/" not in entry.scope else {}
        lapses = kind == "reminded" or (kind == "escalated" and "by" not in data) or bool(data.get("expired"))
        is_late |= lapses or row.get("rule", "").startswith(("after ", "every "))
        has_waited |= kind == "request"
        leaves = ("to" in row and not row.get("stays")) or data.get("status") == "cancelled"
        for key in list(asked) if leaves else [data["id"]] if kind in ("answer", "escalated") else ():
            if was := asked.pop(key, None):
                yield state, True, was[0], entry.at - was[1], was[2] or lapses
        if kind == "reminded" and (was := asked.get(data["id"])):
            asked[data["id"]] = was[0], was[1], True
        elif kind == "escalated":
            asked[data["id"]] = data["assignee"], entry.at, False
        elif kind == "request" and data["kind"] != GATE and data.get("assignee"):
            # A decision that is asked anew has been with them all along.
            is_decision = entry.name.partition(SEAT)[0] == "decision"
            twins = (key for key, was in asked.items() if is_decision and was[0] == data["assignee"])
            asked[data["id"]] = asked.pop(next(twins, data["id"]), (data["assignee"], entry.at, False))
        if leaves:
            yield from [(state, False, state, entry.at - since, is_late)] if has_waited else ()
            state, since, is_late, has_waited = row.get("to", ""), entry.at, False, False


def _is_late(since: float, own: float | None, of_case: float | None, now: float) -> bool:
    """An assignee without a deadline of their own answers for the case's, if it fell while they had it."""
    return own <= now if own is not None else of_case is not None and since < of_case <= now


async def stats_of(
    store: Store, app: str | None, now: float, state: str | None = None, past: bool = False
) -> Stats:
    """Slowest first. With `past`, the stays that are over count too, but for those without any wait."""
    found = [row for row in await store.open_cases(app) if state in (None, row[2])]
    cases = [(one.run_id, one.app) async for one in list_cases(store, app, now, closed=True)] if past else []
    # Where several apps have cases, a state is named with its app.
    states, assignees, is_shared = _Tally(), _Tally(), len({row[1] for row in (*found, *cases)}) > 1
    for run_id, own_app in cases:
        for within, is_person, who, length, is_late in _ended(await store.entries(run_id)):
            if state in (None, within):
                label = f"{own_app}: {who}" if is_shared and not is_person else who
                (assignees if is_person else states).add(label, now - length, is_late)
    unwoken: dict[str, float | None] = {}  # stored in format 1, whose snapshots do not say who has a case
    for run_id, own_app, name, since, standing in found:
        deadline, waits = loads(standing)
        is_late = deadline is not None and deadline <= now
        states.add(f"{own_app}: {name}" if is_shared else name, since, is_late)
        if waits is None:
            unwoken[run_id] = deadline
        for wait in {wait[0]: wait for wait in reversed((waits or {}).values())}.values():
            assignees.add(wait[0], wait[1], _is_late(wait[1], wait[-1], deadline, now))
    for request in await store.inbox(app=app) if unwoken else ():
        if request.run_id in unwoken and not request.for_user:
            is_late = _is_late(request.created_at, request.deadline, unwoken[request.run_id], now)
            assignees.add(request.assignee, request.created_at, is_late)
    return {"states": states.rows(now), "assignees": assignees.rows(now)}
