"""Reading cases from a store. None of this needs the procedure's code."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from callboard.core.records import Entry, Request, Run, Status
from callboard.core.store import Store
from callboard.sop.engine import GATE
from callboard.sop.reading import Json

_PAGE = 500


class Transition(BaseModel):
    """One row of an audit trail. In JSON, `from_` is "from"."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True, validate_by_name=True, defer_build=True)

    time: float
    from_: str | None = Field(alias="from")  # None as the case opens
    to: str | None  # None for an attempt that failed the run
    rule: str  # such as "next", "event resolved", "after 72h", "choice billing" or "migration"
    actor: str | None = None
    reason: str | None = None
    result: Any = None  # of the action
    action: str | None = None
    guard: str | None = None
    fields: dict[str, Any] = {}  # what the input, the event or the rule set
    error: str | None = None
    id: str | None = None  # the sender's, for the event
    path: str = ""  # of the procedure in its run


@dataclass(frozen=True, slots=True)
class Case:
    """A run of a procedure, as it stands."""

    run_id: str
    app: str
    state: str
    since: float
    status: Status
    overdue: bool
    fields: dict[str, Any]


async def audit(store: Store, run: Run) -> list[Transition]:
    """The moves of the procedure at a run's root, or else of all the procedures inside the run."""
    rows, doing = [], dict[str, Any]()
    for entry in await store.entries(run.id, run.root if run.state is not None else None):
        if "doing" in entry.data:
            doing[entry.scope] = entry.data["doing"]
        if (row := _row_of(entry, doing.get(entry.scope, {}))) is not None:
            rows.append(row)
    return rows


def _row_of(entry: Entry, doing: Json) -> Transition | None:
    if entry.data.get("type") != "move" or entry.kind not in ("finished", "failed"):
        return None
    if entry.kind == "finished":
        return Transition(time=entry.at, path=entry.scope, **entry.data["output"])
    rule = next((f"{key} {doing[key]}" for key in ("event", "choice") if key in doing), doing.get("rule", ""))
    failed: Json = {"from": entry.name.partition(":")[2], "to": None, "error": entry.data["error"]["text"]}
    return Transition.model_validate(doing | failed | {"rule": rule, "time": entry.at, "path": entry.scope})


async def gates(store: Store, run: Run) -> dict[str, Request]:
    """By the path of its procedure, the request of each case that is waiting in a state."""
    hidden = (request for request in await store.open_requests(run.id) if request.kind == GATE)
    return {request.path.rpartition("/")[0]: request for request in hidden if "events" in request.payload}


async def legal_events(store: Store, run: Run) -> dict[str, Json]:
    """The events that a run takes now, each with the JSON schema of its fields. Guards may still refuse."""
    waiting = (await gates(store, run)).values()
    return {name: event["fields"] for gate in waiting for name, event in gate.payload["events"].items()}


def overdue(run: Run, now: float) -> bool:
    """Whether an open case has been in its state for longer than that state's first timer."""
    deadline = run.cases.get(run.root, {}).get("deadline")
    return run.status not in ("done", "cancelled") and deadline is not None and deadline <= now


def case_of(run: Run, now: float) -> Case:
    assert run.state is not None and run.state_since is not None
    fields = run.cases.get(run.root, {}).get("case", {})
    return Case(run.id, run.app, run.state, run.state_since, run.status, overdue(run, now), fields)


async def cases(
    store: Store,
    app: str | None,
    now: float,
    *,
    state: str | None = None,
    age: float | None = None,
    closed: bool = False,
) -> AsyncIterator[Case]:
    """Longest in their state first. Those that have ended come only with `closed`, or by their `state`."""
    before, after = None if age is None else now - age, None
    while page := await store.cases(app, state=state, entered_before=before, after=after, limit=_PAGE):
        after = page[-1].id
        for run in page:
            if closed or (run.status != "cancelled" and (state or run.status != "done")):
                yield case_of(run, now)
