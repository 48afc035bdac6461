"""A run's journal as a tree of steps, for people to read."""

from dataclasses import dataclass, field
from typing import Any

from callboard.agents.model_call import nonzero, prompt_of
from callboard.journal.budget import Usage
from callboard.journal.entries import INTERNAL_KEYS, Entry, StepType
from callboard.journal.records import Run
from callboard.journal.store import Store
from callboard.journal.views import seen_by
from callboard.models import Prompt

_LONGEST_NAME = 4  # a step's own name may have slashes, as `turn:1/model` does


@dataclass
class Span:
    """One step. `data` merges what its entries say: input, output, error, usage, model and so on."""

    path: str
    name: str
    type: StepType
    began: float
    status: str = "unfinished"
    seconds: float | None = None
    data: dict[str, Any] = field(default_factory=dict)
    requests: list[dict[str, Any]] = field(default_factory=list)
    prompt: Prompt | None = None
    children: list["Span"] = field(default_factory=list)


async def trace(store: Store, run: Run) -> list[Span]:
    conversation = await _conversation(store, run)
    entries = await store.entries(run.id)
    top: list[Span] = []
    for name in entries[0].data.get("rewritten_by", []):
        check = Span(name, f"{name}:before storing", "check", entries[0].at, "finished")
        check.data["output"] = {"verdict": "rewrite"}
        top.append(check)
    spans: dict[str, Span] = {}
    for scope, span in flat_spans(entries):
        (spans[scope].children if scope in spans else top).append(span)
        spans[span.path] = span
    by_scope: dict[str, list[Entry]] = {}
    for entry in filter(_is_step, entries):
        by_scope.setdefault(entry.scope, []).append(entry)
        if entry.kind == "started" and entry.data["type"] == "model":
            spans[entry.path].prompt = prompt_of(entry, by_scope[entry.scope], conversation)
    return top


def flat_spans(entries: list[Entry]) -> list[tuple[str, Span]]:
    """Each step with the path of its scope, in the order that they began. It has no children or prompt."""
    spans: dict[str, tuple[str, Span]] = {}
    for entry in filter(_is_step, entries):
        path = entry.path
        if path not in spans:
            spans[path] = (entry.scope, Span(path, entry.name, entry.data["type"], entry.at))
        _absorb(spans[path][1], entry)
    return list(spans.values())


async def span_at(store: Store, run: Run, path: str) -> Span | None:
    """One step with its prompt, for which only its own scope is read."""
    entries = await entries_around(store, run, path)
    own = [entry for entry in entries if entry.path == path]
    for _, span in flat_spans(own):
        started = [entry for entry in own if entry.kind == "started"]
        if started and span.type == "model":
            steps = list(filter(_is_step, entries))
            span.prompt = prompt_of(started[-1], steps, await _conversation(store, run))
        return span
    return None


async def entries_around(store: Store, run: Run, path: str) -> list[Entry]:
    """Those of the scope in which the step at a path was taken."""
    parts = path.split("/")
    for cut in reversed(range(max(0, len(parts) - _LONGEST_NAME), len(parts))):
        entries = await store.entries(run.id, "/".join(parts[:cut]))
        if any(entry.path == path for entry in entries):
            return entries
    return []


async def _conversation(store: Store, run: Run) -> list[Entry]:
    return seen_by(run, await store.conversation(run.app, run.session, run.horizon))


def _is_step(entry: Entry) -> bool:
    return bool(entry.name) and entry.data["type"] != "value"


def _absorb(span: Span, entry: Entry) -> None:
    data: dict[str, Any] = {key: value for key, value in entry.data.items() if key not in INTERNAL_KEYS}
    spent = {"usage": span.data["usage"]} if "usage" in span.data else {}  # by earlier tries
    if spent and "usage" in data:
        data["usage"] = nonzero(Usage(**spent["usage"]) + Usage(**data["usage"]))
    if entry.kind == "request":
        span.status = "waiting"
        span.requests = [*(r for r in span.requests if r["id"] != data["id"]), data]
    elif entry.kind == "answer":
        for request in span.requests:
            if request["id"] == data["id"]:
                request["answer"] = data
    elif entry.kind == "settled":
        span.data["effect"] = data["effect"]
    elif entry.kind == "retry":
        span.status, span.seconds, span.data = "unfinished", None, spent
    elif entry.kind == "started":
        span.status, span.began = "unfinished", entry.at
        span.data |= data
    else:
        span.status, span.seconds = "finished" if entry.kind == "note" else entry.kind, entry.at - span.began
        span.data |= data
