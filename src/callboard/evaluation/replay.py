"""A real run as a case, and where a replay of it differs."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.private import make_private
from callboard.base.values import clip, dumps, readable
from callboard.evaluation.cases import Step
from callboard.evaluation.observed import calls_in, reached_in
from callboard.evaluation.reading import YAML_SUFFIXES, as_yaml, read_yaml
from callboard.evaluation.scoring import shown
from callboard.evaluation.stand_ins import NOT_RECORDED, told_digest
from callboard.journal.entries import Data, Entry
from callboard.journal.records import Run
from callboard.journal.store import Store
from callboard.journal.views import find_run
from callboard.patterns import Refined, Voted
from callboard.stores import DEFAULT_STORE, Location, open_store
from callboard.tables.table import Unreadable

RECOVERY = ("unknown_outcome", "diverged")  # a replay has no crash and no change of code to ask about
_MOST_SHOWN = 5
_CONTEXT = 30  # characters before the first that differs


async def steps_of(store: Store, runs: Sequence[Run]) -> list[Step]:
    steps: list[Step] = []
    for number, run in enumerate(runs, 1):
        steps += _steps(await store.entries(run.id), number)
        ending = {"status": run.status, "output": run.output, "state": run.state}
        steps.append(Step(run=number, path="", type="end", output=ending))
    return steps


def _steps(entries: list[Entry], run: int) -> list[Step]:
    steps: dict[str, Step] = {}
    told: dict[str, dict[str, str]] = {}  # the journal has only what changed since a scope's last call
    for entry in entries:
        data, path = entry.data, entry.path
        kind = data.get("type")
        if entry.kind == "request" and data["kind"] not in (*RECOVERY, "event"):
            path = f"{path} ({data['kind']})"
            steps[path] = Step(run=run, path=path, type="request", input=data["payload"] or data["title"])
        elif kind == "message" and entry.name == "input":
            steps[path] = Step(run=run, path=path, type="message", input=data["output"])
        elif kind == "move" and entry.kind == "finished":
            move = f"{data['output']['rule']} -> {data['output']['to']}"
            steps[path] = Step(run=run, path=path, type=kind, output=move)
        elif kind == "model" and entry.kind == "started":
            parts = {"instruction": data.get("system"), "tools": data.get("tools")}
            news = {name: told_digest(part) for name, part in parts.items() if part is not None}
            told[entry.scope] = told.get(entry.scope, {}) | news
            steps[path] = Step(run=run, path=path, type=kind, told=told[entry.scope])
        elif kind in ("model", "tool", "transfer") and entry.kind in ("started", "finished", "failed"):
            _absorb(steps.setdefault(path, Step(run=run, path=path, type=kind)), entry)
    return list(steps.values())


def _absorb(step: Step, entry: Entry) -> None:
    data = entry.data
    if entry.kind == "started":
        step.input = data.get("input")
        return
    step.output, step.reply = data.get("output"), data.get("reply")
    step.usage, step.truncated = data.get("usage", {}), data.get("truncated", False)
    step.error = {k: v for k, v in data.get("error", {}).items() if k not in ("origin", "where")} or None
    if step.type == "model" and isinstance(step.output, dict):  # signatures mean nothing offline
        step.output = {key: part for key, part in step.output.items() if key not in ("native", "reasoning")}


def differences(then: list[Step], now: list[Step], ignored: Collection[tuple[int, str]]) -> list[str]:
    """In the order in which they happened, so the first is usually the cause of the others."""
    old, new = (
        {(s.run, s.path): s for s in steps if (s.run, s.path) not in ignored} for steps in (then, now)
    )
    several = any(step.run > 1 for step in (*then, *now))
    found: list[str] = []
    for key, step in new.items():
        run = f"run {step.run}: " * several
        if step.type == "end":
            gone = [each for place, each in old.items() if each.run == step.run and place not in new]
            found += [f"{run}{each.path} no longer happens" for each in gone if each.type != "message"][:1]
        found += [run + text for text in _changes(old.get(key), step)]
    found += [f"run {s.run} no longer happens" for key, s in old.items() if not s.path and key not in new]
    more = len(found) - _MOST_SHOWN
    return [*found[:_MOST_SHOWN], f"and {more:,} more"] if more > 1 else found


def _changes(then: Step | None, now: Step) -> Iterator[str]:
    if then is None:
        if now.type != "message":
            given = "" if now.input is None else f", with {shown(now.input)}"
            yield f"{now.path or 'the run'} is new{given}"
    elif now.type == "end":
        for part, value in now.output.items():
            if (before := (then.output if isinstance(then.output, dict) else {}).get(part)) != value:
                yield f"the {part} {_change(before, value)}"
    elif now.input != then.input:
        yield f"{now.path}: the input {_change(then.input, now.input)}"
    elif _result(now) != _result(then) and now.type != "model" and _result(now) != NOT_RECORDED:
        yield f"{now.path}: the result {_change(_result(then), _result(now))}"
    elif now.reply != then.reply:
        yield f"{now.path}: the reply {_change(then.reply, now.reply)}"


def _result(step: Step) -> Any:
    return step.error.get("text") if step.error else step.output


def _change(then: Any, now: Any) -> str:
    """Long values are shown from just before where they part."""
    texts = dumps(then), dumps(now)
    same = next((i for i, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    start = same - _CONTEXT if same > 3 * _CONTEXT else 0
    before, after = ("…" * bool(start) + clip(text[start:], 120) for text in texts)
    return f"was {before}, and is now {after}"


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
    if any("exchange" in entry.data for entry in entries):
        raise CallboardError("A person took this conversation over, which no case can repeat.")
    timed: Timed = [each for run in runs for each in await _from_outside(store, run)]
    timed.sort(key=lambda each: each[0])
    ends = _checks(max(reversed(runs), key=lambda run: run.updated_at))
    by_model = [entry for entry in entries if entry.name.startswith("turn:")]
    functions = [entry for entry in by_model if entry.data["type"] == "tool"]
    members = {entry.data["agent"] for entry in by_model if "agent" in entry.data}
    is_team = any(not entry.scope and entry.data.get("type") == "agent" for entry in entries)
    speakers = [name for name in reached_in(entries, last.root) if is_team and name in members]
    began = datetime.fromtimestamp(runs[0].created_at, UTC).isoformat()
    case = {
        "user": last.user,
        "starts_at": began if any(map(_is_dated, entries)) else None,
        "turns": _turns(timed),
        **ends,
        "agent": speakers[-1] if speakers else None,
        "tools": list(dict.fromkeys(call.names[0] for call in calls_in(functions, {}))) or None,
        "recording": [step.model_dump(exclude_defaults=True) for step in await steps_of(store, runs)],
    }
    return {key: value for key, value in case.items() if value is not None}


def _checks(run: Run) -> dict[str, Any]:
    answer = readable(run.output) if run.status == "done" and run.state is None else None
    if isinstance(answer, dict) and answer.keys() in (k.__annotations__.keys() for k in (Voted, Refined)):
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
            if "assignees" not in data.get("terms", ()):  # each of those has a request of their own
                still_open[data["id"]] = entry
        elif entry.kind == "answer" and (asked := still_open.pop(data["id"], None)):
            found = await store.request(data["id"])
            others = any(each.data["kind"] != "event" for each in still_open.values())
            if turn := _turn(asked, data, bool(found and found[0].for_user), others):
                timed.append((data["at"], turn))
        if _is_timer(entry):
            timed.append((entry.at, None))
    return timed


def _is_dated(entry: Entry) -> bool:
    """Whether it shows that the run depends on the day on which it began."""
    if "~definition:" not in entry.name:
        return "working" in entry.data.get("terms", ())
    definition = entry.data["output"]
    timers = (timer for state in definition["states"].values() for timer in state.get("timers", {}).values())
    return "calendar" in definition or any("field" in timer for timer in timers)


def _is_timer(entry: Entry) -> bool:
    kind, data = entry.data.get("type"), entry.data
    if entry.kind == "finished":
        return kind == "sleep" or (kind == "move" and data["output"].get("actor") == "timer")
    return entry.kind in ("reminded", "escalated") or (entry.kind == "answer" and bool(data.get("expired")))


def _turn(asked: Entry, answer: Data, for_user: bool, others_open: bool) -> dict[str, Any] | None:
    """None for what the run told itself."""
    value, is_event = answer["value"], asked.data["kind"] == "event"
    if answer.get("expired") or "uncounted" in answer or (is_event and "event" not in value):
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
        make_private(path)
        with path.open("a", encoding="utf-8") as file:
            file.write(added)
    except OSError as error:
        raise CallboardError(f"Cannot write {path}: {error.strerror}.") from None
    except (Unreadable, UnicodeError):
        raise CallboardError(
            f"Cannot add a case to {path}, which is not a list of cases in UTF-8. Name another file."
        ) from None
