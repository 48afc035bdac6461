"""Reading a journal: where a run stands, what a stream shows of it, and what it sees of its session."""

from dataclasses import dataclass, field
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.values import readable
from callboard.journal.budget import Usage
from callboard.journal.effects import Effect, effect_of, effects_of, is_inherited
from callboard.journal.entries import Entry, Status
from callboard.journal.records import Request, Run
from callboard.journal.store import Journals, Store


@dataclass(frozen=True, slots=True)
class Result:
    """Where a run stands. A run's failure is a result too, never an exception."""

    run_id: str
    session: str
    status: Status
    output: Any = None  # the answer, the partial answer, or the question put to the user
    reason: str | None = None  # why it stopped, failed or was cancelled
    requests: list[Request] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    state: str | None = None  # a procedure's current state
    effects: list[Effect] = field(default_factory=list)  # oldest first, however it ended
    forked_from: str | None = None  # the id of the run that it is a fork of
    said: list[str] = field(default_factory=list)  # what the user was told on the way, since they last spoke


@dataclass(frozen=True, slots=True)
class RunEvent:
    """Something that just happened in a streamed run. Only the last event has a `result`."""

    kind: str
    path: str
    seq: int  # of the journal entry; text carries the number of the entry before it
    data: dict[str, Any]
    run_id: str
    result: Result | None = None


async def find_run(store: Journals, run_id: str) -> Run:
    run = await store.run(run_id)
    if run is None:
        raise CallboardError(f"There is no run {run_id!r} in this store. `callboard runs` lists them.")
    return run


async def result_of(store: Store, run: Run, requests: Any = None, effects: Any = None) -> Result:
    """Its open requests and its effects are read, unless the caller has them."""
    if requests is None:
        askers = [run.id, *run.child_ids] if run.status in ("waiting", "running") else []
        requests = [request for asker in askers for request in await store.inbox(run_id=asker)]
    output, said = output_of(run, requests), list(run.facts.get("said", ()))
    # A cancelled run that was at rest can do nothing more, even while its session is too busy to record that.
    is_over = run.cancelling and run.status in ("waiting", "stopped") and not requests
    status, origin = "cancelled" if is_over else run.status, next(reversed(run.forked_from), None)
    if effects is None:
        effects = [effect_of(each) for each in await effects_of(store, run) if not is_inherited(each, run)]
    return Result(
        run.id, run.session, status, output, run.reason, requests, run.usage, run.state, effects, origin, said
    )


def output_of(run: Run, requests: list[Request]) -> Any:
    """While it waits: its question to the user, or the last thing that they were told in a hand-over."""
    if (said := run.facts.get("said")) and any(request.kind == "hand_over" for request in requests):
        return said[-1]
    return next(iter([request.title for request in requests if request.for_user]), run.output)


def event_of(entry: Entry) -> RunEvent | None:
    """An entry as a stream shows it: without an output that no guardrail has passed yet."""
    if not entry.name or entry.kind in ("note", "settled"):
        return None
    data: dict[str, Any] = {key: readable(value) for key, value in entry.data.items() if key != "exact"}
    if data.pop("withheld", False):
        calls = data["output"].get("calls", []) if data["type"] == "model" else None
        data["output"] = calls and {"calls": calls}
        data.pop("reply", None)
    return RunEvent(entry.kind, entry.path, entry.seq, data, entry.run_id)


def seen_by(run: Run, session: list[Entry]) -> list[Entry]:
    """A run keeps to its own history: it does not see what later runs said while it waited."""
    seen = [e for e in session if e.run_id == run.id or (e.position or 0) <= (run.history or 0)]
    void = void_runs(seen) - {run.id}
    return [entry for entry in seen if entry.run_id not in void]


def void_runs(conversation: list[Entry]) -> set[str]:
    latest = {entry.run_id: entry.data["void"] for entry in conversation if "void" in entry.data}
    return {run_id for run_id, is_void in latest.items() if is_void}


def user_messages(conversation: list[Entry]) -> tuple[str, ...]:
    return tuple(
        entry.data["output"]
        for entry in conversation
        if entry.data.get("role") == "user" and not entry.data.get("synthetic")
    )
