"""Where open cases stick. It reads a few values of each run's summary, and no journal."""

import math
from collections import defaultdict

from typing_extensions import TypedDict

from callboard.base.values import loads
from callboard.journal.store import Store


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


async def stats_of(store: Store, app: str | None, now: float, state: str | None = None) -> Stats:
    """Slowest first. Where several apps have cases, a state is named with its app."""
    found = [row for row in await store.open_cases(app) if state in (None, row[2])]
    states, assignees, is_shared = _Tally(), _Tally(), len({row[1] for row in found}) > 1
    unwoken: dict[str, bool] = {}  # stored in format 1, whose snapshots do not say who has a case
    for run_id, own_app, name, since, standing in found:
        deadline, waits = loads(standing)
        is_late = deadline is not None and deadline <= now
        states.add(f"{own_app}: {name}" if is_shared else name, since, is_late)
        if waits is None:
            unwoken[run_id] = is_late
        for assignee, had_since in {wait[0]: wait[1] for wait in reversed((waits or {}).values())}.items():
            assignees.add(assignee, had_since, is_late)
    for request in await store.inbox(app=app) if unwoken else ():
        if request.run_id in unwoken and not request.for_user:
            assignees.add(request.assignee, request.created_at, unwoken[request.run_id])
    return {"states": states.rows(now), "assignees": assignees.rows(now)}
