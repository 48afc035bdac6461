"""The steps of runs as a recording keeps them, and where a replay's differ."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from callboard.core.records import Entry, Run
from callboard.core.store import Store
from callboard.core.values import clip, dumps
from callboard.evaluation.cases import Step
from callboard.evaluation.scoring import shown
from callboard.evaluation.stand_ins import NOT_RECORDED, told_digest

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
            parts = {"instruction": "system", "tools": "tools"}
            news = {part: told_digest(data[key]) for part, key in parts.items() if key in data}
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
    step.error = data.get("error") and {
        k: v for k, v in data["error"].items() if k not in ("origin", "where")
    }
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
