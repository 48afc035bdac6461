"""A real run as a case: what came from outside as turns, and what the models and functions gave."""

import math
import os
from pathlib import Path
from typing import Any

from callboard.core.errors import CallboardError
from callboard.core.records import Entry, Run
from callboard.core.results import find_run
from callboard.core.store import Store
from callboard.core.values import dumps
from callboard.evaluation.observing import reached_in, tools_in
from callboard.evaluation.reading import YAML_SUFFIXES
from callboard.evaluation.replaying import RECOVERY, steps_of
from callboard.evaluation.yaml_files import as_yaml, read_yaml
from callboard.patterns import Refined, Voted
from callboard.stores import DEFAULT_STORE, Location, open_store
from callboard.tables.table import Unreadable

_MOST_RUNS = 1000
Timed = list[tuple[float, dict[str, Any] | None]]  # None stands for a timer that fired


async def record(
    run_id: str,
    *,
    store: Location = DEFAULT_STORE,
    out: str | os.PathLike[str] | None = None,
    name: str | None = None,
) -> dict[str, Any]:
    """The case that repeats a run, after the earlier runs of its session. `out` is a file to add it to."""
    opened = open_store(store, create=False)
    try:
        case = {"name": name or run_id, **await _case_of(opened, await find_run(opened, run_id))}
    finally:
        if opened is not store:
            await opened.close()
    if out is not None:
        _append(Path(out), case)
    return case


async def _case_of(store: Store, last: Run) -> dict[str, Any]:
    if last.status in ("running", "cancelled"):
        raise CallboardError(
            f"Run {last.id} is {last.status}. Record one that has ended by itself, or waits."
        )
    if last.forked_from:
        raise CallboardError(f"Run {last.id} is a fork, whose edit no case can repeat. Record another.")
    earlier = await store.runs(app=last.app, session=last.session, before=last.id, limit=_MOST_RUNS)
    runs = [run for run in (*reversed(earlier), last) if run.status != "cancelled"]
    entries = [entry for run in runs for entry in await store.entries(run.id)]
    timed: Timed = [each for run in runs for each in await _from_outside(store, run)]
    timed.sort(key=lambda each: each[0])
    ends = _checks(max(reversed(runs), key=lambda run: run.updated_at))
    by_model = [entry for entry in entries if entry.name.startswith("turn:")]
    functions = [entry for entry in by_model if entry.data["type"] == "tool"]
    members = {e.data["agent"] for e in entries if "agent" in e.data and (e.name.startswith("turn:"))}
    is_team = any(not entry.scope and entry.data.get("type") == "agent" for entry in entries)
    case = {
        "user": last.user,
        "turns": _turns(timed),
        **ends,
        "agent": next(
            (n for n in reversed(reached_in(entries, last.root)) if is_team and n in members), None
        ),
        "tools": list(dict.fromkeys(tools_in(functions, {}))) or None,
        "recording": [step.model_dump(exclude_defaults=True) for step in await steps_of(store, runs)],
    }
    return {key: value for key, value in case.items() if value is not None}


def _checks(run: Run) -> dict[str, Any]:
    answer = run.output if run.status == "done" and run.state is None else None
    if isinstance(answer, dict) and answer.keys() in (
        Voted.__annotations__.keys(),
        Refined.__annotations__.keys(),
    ):
        answer = answer["output"]
    return {"expected": answer, "state": run.state, "status": run.status}


async def _from_outside(store: Store, run: Run) -> Timed:
    timed: Timed = []
    still_open: dict[str, Entry] = {}
    for entry in await store.entries(run.id):
        data = entry.data
        if entry.kind == "input" and not entry.name:
            timed.append((entry.at, {"input": data["input"]}))
        elif entry.kind == "request" and data["kind"] not in RECOVERY:
            still_open[data["id"]] = entry
        elif entry.kind == "answer" and (asked := still_open.pop(data["id"], None)):
            found = await store.request(data["id"])
            others = any(each.data["kind"] != "event" for each in still_open.values())
            if turn := _turn(asked, data, bool(found and found[0].for_user), others):
                timed.append((data["at"], turn))
        if _is_timer(entry):
            timed.append((entry.at, None))
    return timed


def _is_timer(entry: Entry) -> bool:
    kind, data = entry.data.get("type"), entry.data
    if entry.kind == "finished":
        return kind == "sleep" or (kind == "move" and data["output"].get("actor") == "timer")
    return entry.kind in ("reminded", "escalated") or (entry.kind == "answer" and bool(data.get("expired")))


def _turn(asked: Entry, answer: dict[str, Any], for_user: bool, others_open: bool) -> dict[str, Any] | None:
    """None for what the run told itself."""
    value, is_event = answer["value"], asked.data["kind"] == "event"
    if answer.get("expired") or (is_event and "event" not in value):
        return None
    if for_user:
        return {"input": value}
    if is_event:
        turn, extras = {"event": value["event"]}, {"data": value["fields"]}
    else:
        turn, extras = {"answer": value}, {"request": others_open and asked.path, "reason": answer["reason"]}
    return turn | {key: given for key, given in (extras | {"by": answer["by"]}).items() if given}


def _turns(timed: Timed) -> list[dict[str, Any]]:
    """Where any timer fired, all the pauses count."""
    has_timers = any(turn is None for _, turn in timed)
    turns: list[dict[str, Any]] = []
    for (earlier, _), (at, turn) in zip([timed[0], *timed], timed, strict=False):
        if has_timers and at - earlier >= (0.001 if turn is None else 1):
            turns.append({"wait": math.ceil((at - earlier) * 1000) / 1000})
        turns += [turn] if turn else []
    return turns


def _append(path: Path, case: dict[str, Any]) -> None:
    is_yaml = path.suffix.lower() in YAML_SUFFIXES
    if not is_yaml and path.suffix.lower() != ".jsonl":
        raise CallboardError(f"A recording does not fit in {path}. Name a .yaml or .jsonl file.")
    try:
        before = path.read_text(encoding="utf-8-sig") if path.exists() else ""
        gap = "\n" * (bool(before) and not before.endswith("\n"))
        added = gap + (as_yaml(case) if is_yaml else dumps(case) + "\n")
        if is_yaml:
            read_yaml(before + added)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(added)
    except OSError as error:
        raise CallboardError(f"Cannot write {path}: {error.strerror}.") from None
    except (Unreadable, UnicodeError):
        raise CallboardError(
            f"Cannot add a case to {path}, which is not a list of cases in UTF-8. Name another file."
        ) from None
