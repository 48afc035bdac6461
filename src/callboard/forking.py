"""A new run that begins as a copy of another's journal, up to one step."""

import dataclasses
import secrets
from typing import Any

from callboard.agents.handover import SPEAKER
from callboard.core.answers import schema_problem
from callboard.core.errors import CallboardError
from callboard.core.execution import Services, seen_by
from callboard.core.guardrail import screen_unstored
from callboard.core.node import Node
from callboard.core.records import Changes, Entry, Lease, Run
from callboard.core.state import PINNED, RESERVED
from callboard.core.store import Store
from callboard.core.values import as_text, dumps, jsonable
from callboard.drivers.owners import is_dead, new_owner
from callboard.trace import Span, flat_spans, node_name

EDITS = ("input", "output", "answer")
_SESSION_PREFIX = "fork_"
_LEASE_SECONDS = 300.0
_FIXED = ("message", "transfer", "check", "ask", "sleep", "move", "wait")  # their outputs steer the runtime
_PLACING = ("type", "role", "call", "inner", "withheld")  # what an outcome says besides its content
_ENDINGS = ("finished", "failed")


def is_fork(run: Run) -> bool:
    return run.session.startswith(_SESSION_PREFIX)


def editable(run: Run, span: Span) -> list[str]:
    """Which of a step's parts a fork can change."""
    if span.path == run.root:
        return ["input"]
    has_outcome = span.status == "finished" or (span.status == "failed" and span.type != "model")
    possible = {
        "input": span.type in ("tool", "agent"),
        "output": has_outcome and span.type not in _FIXED,
        "answer": any(request["kind"] != "event" for request in span.requests),
    }
    return [name for name in EDITS if possible[name]]


async def repeats(
    store: Store, root: Node, run: Run, path: str, edit: dict[str, Any]
) -> list[dict[str, Any]]:
    """The functions, other than repeatable ones, that the run called and that its fork does not inherit."""
    entries = await store.entries(run.id)
    kept = await _prefix(store, root, run, entries, path, edit)
    settled = {entry.path for entry in kept if entry.kind in _ENDINGS}
    return [
        {"path": at, "name": node_name(call.name), "input": call.data.get("input")}
        for at, call in (await _effects(store, run, entries, settled)).items()
        if not ("output" in edit and at.startswith(f"{path}/"))
    ]


async def _effects(store: Store, run: Run, entries: list[Entry], settled: set[str]) -> dict[str, Entry]:
    calls = {
        entry.path: entry
        for entry in entries
        if entry.kind == "started" and entry.data["type"] == "tool" and not entry.data.get("repeatable")
    }
    for child in await store.children(run.id):  # on a cluster, a large map's items are runs of their own
        theirs = await store.entries(child.id)
        if theirs[0].data["input"]["path"] not in settled:
            calls |= await _effects(store, child, theirs, set())
    return {path: call for path, call in calls.items() if path not in settled}


async def fork(
    services: Services, root: Node, run: Run, path: str, edit: dict[str, Any], by: str | None = None
) -> Run:
    """Store the fork, due and with nothing done yet."""
    store, now = services.store, services.clock()
    if "input" in edit and path == run.root:
        screened, _ = await screen_unstored(services.door, jsonable(edit["input"], "The edit"))
        edit = edit | {"input": screened}
    own = await _prefix(store, root, run, await store.entries(run.id), path, edit, by=by, now=now)
    own[0] = _with(own[0], forked_from={"run_id": run.id, "path": path})
    seen = seen_by(run, await store.conversation(run.app, run.session))
    earlier = [entry for entry in seen if entry.run_id != run.id]
    session = _SESSION_PREFIX + secrets.token_hex(7)
    with new_owner() as owner:
        lease = await store.acquire(run.app, session, owner, _LEASE_SECONDS, is_dead)
        assert lease is not None
        try:
            await _copy_history(store, lease, earlier)
            forked = _blank(run, session, now)
            forked.history, forked.budget = run.history, run.budget
            forked.status, forked.due_at = "running", 0.0
            state = _state(await store.state(run.app, run.session), [*earlier, *own])
            await _copy(store, lease, run, forked, own, state)
        finally:
            await store.release(lease)
    return forked


async def _prefix(
    store: Store,
    root: Node,
    run: Run,
    entries: list[Entry],
    path: str,
    edit: dict[str, Any],
    *,
    by: str | None = None,
    now: float = 0.0,
) -> list[Entry]:
    """The entries that the fork begins with, edited. `by` and `now` sign an edited answer."""
    span = next((span for _, span in flat_spans(entries) if span.path == path), None)
    if span is None:
        raise CallboardError(f"Run {run.id} has no step {path!r}. `callboard show --json` gives the paths.")
    if run.parent is not None or "copy_of" in entries[0].data:
        whole = run.parent or entries[0].data["copy_of"]
        raise CallboardError(f"Run {run.id} is only a part of {whole}. Fork that run instead.")
    if len(edit) > 1 or edit.keys() - set(editable(run, span)):
        choices = " or ".join(editable(run, span)) or "nothing"
        raise CallboardError(f"At {path} a fork can edit {choices}, and not {' and '.join(edit)}.")
    value = jsonable(next(iter(edit.values()), None), "The edit")
    if span.type == "move" and span.name == "0:start":  # a case cannot be without its first state
        path = path.rpartition("/")[0]
    if path == run.root:
        root.vet(root.bind((value if edit else entries[0].data["input"],), {}))
        return [_with(entries[0], input=value) if edit else entries[0]]
    own = [entry for entry in entries if entry.path == path]
    if "answer" in edit:
        asked = [entry for entry in own if entry.kind == "request"][-1]
        found = await store.request(asked.data["id"])
        if found and (problem := schema_problem(value, found[0].schema)):
            raise CallboardError(f"That answer does not fit the request at {path}: {problem}.")
        kept = _before(entries, asked.seq + 1)
        data = {"type": asked.data["type"], "id": asked.data["id"], "value": value, "at": now, "by": by}
        answer = dataclasses.replace(asked, kind="answer", at=now, data=data | {"reason": None})
        return [*kept, dataclasses.replace(answer, seq=kept[-1].seq + 1)]
    kept = _before(entries, next(e.seq for e in entries if f"{e.path}~".startswith(f"{path}~")))
    if "output" in edit:
        return _with_output(kept, own, value)
    return _with_input(kept, own[0], value) if edit else kept


def _before(entries: list[Entry], seq: int) -> list[Entry]:
    """A call that was in flight at the time cannot depend on the edit, so its outcome is kept too."""
    kept = [entry for entry in entries if entry.seq < seq]
    latest = {entry.path: entry for entry in kept}
    in_flight = {p for p, e in latest.items() if e.kind == "started" and e.data["type"] in ("tool", "model")}
    for entry in entries[len(kept) :]:
        if entry.path in in_flight and entry.kind in _ENDINGS:
            in_flight.remove(entry.path)
            kept.append(entry)
    # The fork has not ended, whatever the original had done by then.
    return [entry for entry in kept if entry.name or entry.kind == "input"]


def _with_output(kept: list[Entry], own: list[Entry], value: Any) -> list[Entry]:
    outcome = [entry for entry in own if entry.kind in _ENDINGS][-1]
    data = {key: part for key, part in outcome.data.items() if key in _PLACING}
    data["output"] = {"role": "assistant", "text": as_text(value)} if data["type"] == "model" else value
    started = [entry for entry in own if entry.kind == "started"][-1:]
    added = [*started, dataclasses.replace(outcome, kind="finished", data=data)]
    return [*kept, *(dataclasses.replace(e, seq=kept[-1].seq + n) for n, e in enumerate(added, 1))]


def _with_input(kept: list[Entry], first: Entry, value: Any) -> list[Entry]:
    if first.data["type"] == "tool" or "/" in first.name:  # a model's call is named turn:N/NAME
        if not isinstance(value, dict):
            raise CallboardError(f"Give the input of {first.path} as an object: its arguments by name.")
        turn, _, step = first.name.rpartition("/")
        name, _, number = step.partition("#")
        for index, entry in reversed(list(enumerate(kept))):
            said = entry.data.get("output")
            if entry.scope == first.scope and entry.name in (f"{turn}/model", f"{turn}/routed") and said:
                # The model's own call is rewritten, so that it later reads a result for what it asked.
                calls = list(said["calls"])
                names = entry.data.get("steps") or [call["name"] for call in calls]
                place = [at for at, one in enumerate(names) if one == name][int(number or 1) - 1]
                calls[place] = calls[place] | {"arguments": value, "malformed": None}
                edited = _with(entry, output=said | {"calls": calls, "native": None})
                return [*kept[:index], edited, *kept[index + 1 :]]
    data = {"type": first.data["type"], "edited_input": value}
    return [*kept, dataclasses.replace(first, seq=kept[-1].seq + 1, kind="retry", data=data, position=None)]


def _state(current: dict[str, str], entries: list[Entry]) -> dict[str, str | None]:
    """The journal has no history of the state, so the fork gets today's; but who was speaking is known."""
    state: dict[str, str | None] = {
        key: text for key, text in current.items() if key == PINNED or not key.startswith(RESERVED)
    }
    for entry in entries:
        if entry.position is not None and entry.kind == "finished" and "to" in entry.data:
            state[SPEAKER] = dumps(entry.data["to"])
    return state


async def _copy_history(store: Store, lease: Lease, conversation: list[Entry]) -> None:
    """Each earlier run of the session becomes one that holds only its part of the conversation."""
    by_run: dict[str, list[Entry]] = {}
    for entry in conversation:
        by_run.setdefault(entry.run_id, []).append(entry)
    for run_id, entries in by_run.items():
        run, first = await store.run(run_id), await store.entries(run_id, "", limit=1)
        if run is not None and first:
            copy = _blank(run, lease.session, run.created_at)
            copy.status, copy.due_at = "done", None
            copy.output = run.output if run.status == "done" else None
            await _copy(store, lease, run, copy, [_with(first[0], copy_of=run_id), *entries], {})


def _blank(run: Run, session: str, now: float) -> Run:
    run_id = f"run_{secrets.token_hex(7)}"
    return Run(run_id, run.app, session, run.root, now, now, run.user, forked_from=[*run.forked_from, run.id])


async def _copy(
    store: Store, lease: Lease, original: Run, run: Run, entries: list[Entry], state: dict[str, str | None]
) -> None:
    # Usage stays with the run that paid for it.
    first, *rest = (
        dataclasses.replace(e, run_id=run.id, data={k: v for k, v in e.data.items() if k != "usage"})
        for e in entries
    )
    # Until its entries are in, it must not be due: after a crash it would start afresh, and repeat effects.
    await store.create(dataclasses.replace(run, status="cancelled", due_at=None), first)
    for artifact in await store.artifacts(original.id):
        if found := await store.artifact(original.app, original.session, artifact.id):
            await store.put_artifact(run, *found)
    run.seq = max(entry.seq for entry in entries)
    await store.commit(lease, run, Changes(rest, state))


def _with(entry: Entry, **data: Any) -> Entry:
    return dataclasses.replace(entry, data=entry.data | data)
