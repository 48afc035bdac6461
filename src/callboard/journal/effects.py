"""Effects: what a run has done to the world, read from the entries of its functions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from callboard.base.values import as_json, as_text, clip
from callboard.journal.entries import EffectStatus, Entry, Failure, node_name
from callboard.journal.records import LOANS, EffectRecord, Run
from callboard.journal.store import Store

IN_DOUBT = "It may still have taken effect"  # in the error of a function that was cut off
_OPEN = ("running", "in_doubt", "failed")
_CONSENTS = ("approval", "confirmation")
_MOST_TOLD = 20


@dataclass(frozen=True, slots=True)
class Effect:
    """A call that has acted on the world, or was proposed to."""

    tool: str
    arguments: Any
    result: Any
    time: float  # when it came to this status
    status: EffectStatus
    error: str | None = None
    path: str = ""


def effect_of(r: EffectRecord) -> Effect:
    error = r.error["text"] if r.error else None
    return Effect(r.tool, r.arguments, as_json(r.result), r.time, r.status, error, r.path)


def absorb(record: EffectRecord, entry: Entry) -> None:
    """Bring a record up to date with the next entry of its step."""
    data, kind, before = entry.data, entry.kind, record.status
    if data.get("guarded") or ("keyed" in data and not record.guarded):
        record.guarded, record.is_presumed = True, not data.get("guarded")
    elif (
        record.is_presumed
        and kind in ("finished", "failed")
        and before == "running"
        and "earlier" not in data
    ):
        record.guarded = IN_DOUBT in data.get("error", {}).get("text", "")
    record.assignee = data.get("assignee") or record.assignee
    if kind == "started" and "input" in data:
        record.status, record.attempt, record.tries = "running", entry.seq, record.tries + 1
        record.arguments, record.repeatable = data.get("arguments", data["input"]), "repeatable" in data
        record.tool, record.function = data.get("tool", record.tool), data.get("function", record.function)
        record.key, record.fingerprint = data.get("key", record.key), data.get("fingerprint")
        record.undoable, record.claims = "undoable" in data, data.get("claims", [])
        record.follows = "follows" in data or (before in _OPEN and not record.unmade)
        record.variant = data.get("variant", "")
        record.error, record.unmade, record.is_stated = None, False, False
    elif kind == "started":  # a failure is put to a person
        record.status, record.is_closed = "done" if before == "done" else "in_doubt", False
    elif kind == "request" and data["kind"] in _CONSENTS and not record.tries:
        record.status, record.guarded = "waiting", True
        record.tool, record.arguments = (
            data["payload"]["tool"],
            data.get("arguments", data["payload"]["arguments"]),
        )
    elif kind == "request" and data["kind"] == "unknown_outcome" and before == "running":
        record.status = "in_doubt"
    elif kind == "retry":
        record.is_closed = before in ("done", "undone")
    elif kind == "settled":
        record.status, record.is_stated, record.unmade = data["effect"], True, "unmade" in data
        record.result = data.get("output", record.result)
        record.error = None if record.status == "done" else data.get("error", record.error)
    elif kind in ("finished", "failed"):
        _absorb_outcome(record, entry)
    if record.status != before or not record.time:
        record.time, record.seq = entry.at, entry.seq


def _absorb_outcome(record: EffectRecord, entry: Entry) -> None:
    data, error = entry.data, entry.data.get("error")
    if record.is_closed or ("earlier" in data and record.status != "waiting"):
        return
    if not record.tries:
        record.status, record.error = "declined", error
        record.arguments = data.get("arguments", record.arguments)
        record.is_echo = "earlier" in data and record.arguments is None
    elif not record.is_stated:
        record.status, record.error = status_of(error, record.follows) if error else "done", error
    if record.status == "done" and not error and "incident" not in data:
        record.result, record.reply = data["output"], data.get("reply")
        record.withheld = "withheld" in data


def status_of(error: Failure, is_open: bool = False) -> EffectStatus:
    """Of a function that raised. With `Blocked` it did nothing; with `is_open`, an earlier try may have."""
    if "blocked" in error or (
        error["class"].startswith("callboard.") and error["class"].endswith(":Blocked")
    ):
        return "failed" if is_open else "declined"
    return "in_doubt" if IN_DOUBT in error["text"] else "failed"


def fold(entries: Iterable[Entry]) -> list[EffectRecord]:
    """A record for each call among the entries of functions' steps, whether or not it is an effect."""
    records: list[EffectRecord] = []
    latest: dict[str, EffectRecord] = {}
    for entry in entries:
        path, data = entry.path, entry.data
        if about := data.get("moved_from") or data.get("undoes"):
            for other in (r for r in records if [r.path, r.attempt] == about):
                if "undoes" in data:
                    other.status, other.time = "undone", entry.at
                else:
                    other.home, other.is_lent = [path, entry.seq], "stands_in" in data
        record = latest.get(path)
        is_new_call = "input" in data or data.get("kind") in _CONSENTS
        if record is None or (record.is_closed and is_new_call):
            name = node_name(entry.name)
            record = latest[path] = EffectRecord(entry.run_id, path, name, entry.seq, scope=entry.scope)
            records.append(record)
        absorb(record, entry)
    return records


async def effects_of(
    store: Store, run: Run, also: Callable[[EffectRecord], bool] = lambda _: False
) -> list[EffectRecord]:
    """Oldest first, with those of its child runs and, in a fork, those that it began with."""
    runs = [*(await store.children(run.id) if LOANS in run.meters else ()), run]
    entries = [entry for one in runs for entry in await store.function_entries(one)]
    records = [record for record in fold(entries) if record.is_effect or also(record)]
    for one in runs:
        unsure = [r for r in records if r.run_id == one.id and r.status not in ("done", "declined")]
        known = {r.path: r for r in await store.effects(run.app, run_id=one.id)} if unsure else {}
        for record in unsure:
            other = known.get(record.path)
            if other and other.attempt == record.attempt and other.is_settled:
                record.settle_as(other)
            record.lapse(one.status, one.cancelling)
    return sorted(records, key=lambda record: record.time) if len(runs) > 1 else records


def is_inherited(record: EffectRecord, run: Run) -> bool:
    """Whether a fork has it from its original."""
    if not run.forked_from or record.run_id != run.id:
        return False
    cut = run.facts.get("forked_at")
    return record.time < run.created_at if cut is None else record.tries > 0 and record.attempt <= cut


def is_under(path: str, step_path: str) -> bool:
    return f"{path}/".startswith((f"{step_path}/", f"{step_path}~"))


def in_words(records: Iterable[EffectRecord], show_withheld: bool = False) -> list[str]:
    """For a model: the latest of those that have happened, or may have."""
    lines = []
    for r in records:
        if r.status == "done":
            is_shown = show_withheld or not r.withheld
            fate = f"succeeded: {clip(as_text(as_json(r.result)), 300)}" if is_shown else "succeeded"
        elif r.status == "undone":
            fate = "was made, and has since been undone"
        elif r.status in _OPEN and not (r.unmade or r.is_superseded):
            fate = "may or may not have taken effect"
        else:
            continue
        lines.append(f"{r.call} {fate}")
    return lines[-_MOST_TOLD:]
