"""Where a case stands. It is kept with the run, so that waking a case never reads its past."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from callboard.sop.reading import Json


@dataclass(frozen=True)
class Snapshot:
    sop: str
    version: str  # of its definition
    scale: float  # how many times faster than the clock its timers run
    move: int = 0  # the number of its next move
    seq: int = 0  # the journal's length before that move
    state: str = ""
    since: float = 0.0
    case: Json = field(default_factory=dict)
    timers: dict[str, float | None] = field(default_factory=dict)  # each fired one's next time, if it has one
    automatic: int = 0  # moves since it last waited
    doing: Json | None = None  # the move that has begun
    gate: int | None = None  # while it waits: the move at which it began to
    request: str | None = None  # and the request through which anything reaches it
    due: float | None = None  # its next timer
    deadline: float | None = None  # the first timer of its state

    def but(self, **changes: Any) -> "Snapshot":
        return dataclasses.replace(self, **changes)

    def after(self, row: Json, at: float) -> "Snapshot":
        """A move's audit row is all that it changes, so the journal can always give the snapshot again."""
        moved = self.but(
            move=self.move + 1,
            state=row["to"],
            case=self.case | changes_of(row),
            version=row.get("version", self.version),
            automatic=self.automatic + 1 if row.get("automatic") else 0,
            doing=None,
        )
        if "timer" in row:
            return moved.but(timers=self.timers | {row["rule"]: row["timer"]})
        moved = moved.but(gate=None, request=None, due=None, deadline=None)
        if "timers" in row:
            return moved.but(timers=row["timers"])
        return moved if row.get("stays") else moved.but(since=at, timers={})

    def timers_under(self, old: Json, new: Json) -> dict[str, float | None]:
        """The timers that have fired, by their names in a new definition of the state.

        One whose period is changed or respelt is known by its action, and one whose action is by its period.
        """
        kept = {rule: time for rule, time in self.timers.items() if rule in new["timers"]}
        fired = {
            rule: old["timers"][rule] for rule in self.timers if rule not in kept and rule in old["timers"]
        }
        for trait in (_actions, lambda timer: timer["seconds"]):
            for rule, timer in new["timers"].items():
                alike = (
                    r
                    for r, was in fired.items()
                    if (was["repeats"], trait(was)) == (timer["repeats"], trait(timer))
                )
                if rule not in kept and rule not in old["timers"] and (earlier := next(alike, None)):
                    del fired[earlier]
                    kept[rule] = self.timers[earlier]
        return kept

    def times(self, state: Json) -> dict[str, float]:
        """When each timer is due. `after` comes before `every`, and so wins a tie."""
        first = {rule: self.since + t["seconds"] / self.scale for rule, t in state.get("timers", {}).items()}
        return {rule: at for rule in first if (at := self.timers.get(rule, first[rule])) is not None}


def changes_of(row: Json) -> Json:
    result = row.get("result")
    returned = {row["into"]: result} if "into" in row else result if isinstance(result, dict) else {}
    return {**row.get("fields", {}), **returned}


def _actions(timer: Json) -> list[Any]:
    return [(way.get("do"), way.get("set"), way.get("to")) for way in timer["ways"]]
