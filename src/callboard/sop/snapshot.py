"""Where a case stands. It is kept with the run, so that waking a case never reads its past."""

from dataclasses import dataclass, field
from typing import Any

from callboard.base.calendars import CLOCK_SLACK, Calendar, end_of, read_moment
from callboard.base.errors import CallboardError
from callboard.journal.entries import Entry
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
    deadline: float | None = None  # the first timer of its state, or the first deadline of those in `waits`
    changed: int = 0  # the entry at which it last changed, by which a sender names what they saw
    asked: str | None = None  # the gate whose decision an event has interrupted
    held: list[Json] = field(default_factory=list)  # moves that wait for a person: see `holding`
    resumed: Json | None = None  # the one of them that `doing` goes on with
    again: list[Json] = field(default_factory=list)  # moves to make anew, since the case changed under them
    left: dict[str, list[str]] = field(default_factory=dict)  # by trigger: withdrawn moves that made effects
    waits: dict[str, list[Any]] | None = None  # by request: see `deciding.waits_after`
    amended: int = 0  # the move after the last that stayed and changed a field
    undoing: bool = False  # `doing` has begun to undo, so nothing may overtake it
    talk: Json = field(default_factory=dict)  # what `collect` remembers: see `collecting`
    gave_up: bool = False
    decided: Json = field(default_factory=dict)  # by field that deciders saw as it now is, who had that
    exact: Json = field(default_factory=dict)  # by field: see `base.results.beside`

    def but(self, **changes: Any) -> "Snapshot":
        changed = object.__new__(Snapshot)  # each wake makes a dozen, and `replace` is ten times as slow
        vars(changed).update(vars(self), **changes)
        return changed

    @property
    def move_name(self) -> str:
        return self.resumed["name"] if self.resumed else f"{self.move}:{self.state}"

    @property
    def is_leaving(self) -> bool:
        """Whether a move is held that the state's `next`, `judge` or `decide` would compete with."""
        return any(held["leaves"] for held in self.held)

    def still_decided(self, row: Json, case: Json) -> Json:
        """What deciders have been shown, by this move or before, that is the same in `case`."""
        shown = self.decided | row.get("decided", {})
        return {name: who for name, who in shown.items() if case.get(name) == self.case.get(name)}

    def beginning(self, doing: Json, leaves: bool, seq: int) -> "Snapshot":
        """A new move out of the state overtakes all that are held."""
        at = self.but(doing=doing, seq=seq, asked=None if "choice" in doing else self.asked)
        if doing in self.again:
            return at.but(again=[other for other in self.again if other != doing])
        if not leaves:
            return at
        return at.but(again=[], held=[held | {"stale": cause_of(doing)} for held in self.held])

    def holding(self, leaves: bool, requests: list[str], wake_at: float | None) -> "Snapshot":
        """With the move that has begun set aside, so that the case can wait in its state."""
        begun = {"name": self.move_name, "doing": self.doing, "seq": self.seq, "case": self.case}
        held = (self.resumed or begun) | {"leaves": leaves, "requests": requests, "wake_at": wake_at}
        move = self.move + (not self.resumed)
        return self.but(move=move, doing=None, resumed=None, held=[*self.held, held])

    def resuming(self, name: str) -> "Snapshot":
        held = next(held for held in self.held if held["name"] == name)
        others = [other for other in self.held if other is not held]
        return self.but(doing=held["doing"], resumed=held, seq=held["seq"], held=others)

    def without(self, withdrawn: Entry) -> "Snapshot":
        row = withdrawn.data["output"]
        trigger = trigger_of(next(held["doing"] for held in self.held if held["name"] == withdrawn.name))
        paths = [*self.left.get(trigger, ()), withdrawn.path]
        return self.but(
            held=[held for held in self.held if held["name"] != withdrawn.name],
            again=[*self.again, row["again"]] if "again" in row else self.again,
            left=self.left | {trigger: paths} if row["made"] else self.left,
            timers=self.timers | row.get("timers", {}),
        )

    def after(self, finished: Entry) -> "Snapshot":
        """A move's audit row is all that it changes, so the journal can always give the snapshot again."""
        row, trigger = finished.data["output"], trigger_of(self.doing or {})
        case = self.case | changes_of(row)
        moved = self.but(
            move=self.move + 1,
            state=row["to"],
            case=case,
            exact=self.exact | row.get("exact", {}),
            decided=self.still_decided(row, case),
            version=row.get("version", self.version),
            automatic=self.automatic + 1 if row.get("automatic") else 0,
            doing=None,
            resumed=None,
            undoing=False,
            talk=row.get("talk", self.talk),
            gave_up=self.gave_up or row["rule"] == "gave up",
            left={other: paths for other, paths in self.left.items() if other != trigger or "repeats" in row},
        )
        # An `at` that has fired is set again by a new date.
        redated = {f"at {name}" for name, value in moved.case.items() if value != self.case.get(name)}
        timers = self.timers | ({row["rule"]: row["timer"]} if "timer" in row else {})
        moved = moved.but(timers={rule: time for rule, time in timers.items() if rule not in redated})
        if "timer" in row:
            return moved.but(changed=finished.seq if redated else self.changed)
        moved = moved.but(changed=finished.seq, amended=moved.move if redated else self.amended)
        if row.get("stays") and "timers" not in row:
            # What a later event has set stands, over what an earlier one was going to.
            later = {} if self.resumed else row["fields"]
            stale = {"stale": cause_of(row) | {"again": later}} if moved.case != self.case else {}
            return moved.but(held=[held | stale for held in self.held])
        held = [held | {"stale": cause_of(row)} for held in self.held]
        talk = {key: value for key, value in moved.talk.items() if key in ("heard", "passed", "left")}
        moved = moved.but(due=None, deadline=None, asked=None, held=held, again=[], left={}, waits={})
        since = self.since if "timers" in row else finished.at  # a migration keeps the time in the state
        return moved.but(talk=talk, since=since, timers=row.get("timers", {}))

    def timers_under(self, old: Json, new: Json) -> dict[str, float | None]:
        """The timers that have fired, by their names in a new definition of the state.

        One whose period is changed or respelt is known by its action, and one whose action is by its period.
        """
        kept = {rule: time for rule, time in self.timers.items() if rule in new["timers"]}
        fired = {r: old["timers"][r] for r in self.timers if r not in kept and r in old["timers"]}
        for trait in (_actions, _period):
            for rule, timer in new["timers"].items():
                alike = (r for r, was in fired.items() if trait(was) == trait(timer))
                if rule not in kept and rule not in old["timers"] and (earlier := next(alike, None)):
                    del fired[earlier]
                    kept[rule] = self.timers[earlier]
        return kept

    def times(self, state: Json, calendar: Calendar | None) -> dict[str, float]:
        """When each timer is due. `after` comes before `at` and `every`, and so wins a tie."""
        times = {
            rule: self.timers[rule] if rule in self.timers else self.time_of(timer, self.since, calendar)
            for rule, timer in state.get("timers", {}).items()
        }
        return {rule: time for rule, time in times.items() if time is not None}

    def time_of(self, timer: Json, start: float, calendar: Calendar | None) -> float | None:
        if "working" in timer:
            end = end_of(start, timer, calendar)
        elif "field" not in timer:
            return start + timer["seconds"] / self.scale  # type: ignore[no-any-return]
        else:
            try:
                value = self.case.get(timer["field"])
                end = None if value in (None, "") else read_moment(value, calendar).timestamp()
            except CallboardError as error:
                raise CallboardError(f"The timer `at {timer['field']}` cannot be set: {error}.") from None
        return end if end is None or self.scale == 1 else start + (end - start) / self.scale

    def by_the_clock(self, now: float, state: Json, calendar: Calendar | None) -> "Snapshot":
        """What began by a clock that was ahead begins now, so no timer has more than its period left."""
        timers = dict(self.timers)
        for rule, time in self.timers.items():
            if time is not None and rule in state["timers"]:
                whole = self.time_of(state["timers"][rule], now, calendar) or time
                slack = self.time_of(state["timers"][rule], now + CLOCK_SLACK, calendar) or time
                timers[rule] = whole if time > slack else time
        return self.but(since=now if self.since > now + CLOCK_SLACK else self.since, timers=timers)


def trigger_of(doing: Json) -> str:
    """What sets a move off, as its row's `rule` says it."""
    return next((f"{key} {doing[key]}" for key in ("event", "choice") if key in doing), doing.get("rule", ""))


def cause_of(doing: Json) -> Json:
    """Who withdraws a request by this move, and why."""
    reason = f"It was overtaken by {trigger_of(doing) or 'a migration'}. {doing.get('reason') or ''}"
    return {"actor": doing.get("actor"), "reason": reason.strip()}


def changes_of(row: Json) -> Json:
    result = row.get("result")
    returned = {row["into"]: result} if "into" in row else result if isinstance(result, dict) else {}
    return {**row.get("fields", {}), **returned}


def _actions(timer: Json) -> Any:
    return timer["repeats"], [(way.get("do"), way.get("set"), way.get("to")) for way in timer["ways"]]


def _period(timer: Json) -> Any:
    return timer["repeats"], timer["seconds"], timer.get("field")
