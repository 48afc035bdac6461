"""A run's journal as a tree of steps, for people to read."""

from dataclasses import dataclass, field
from typing import Any

from callboard.agents.model_call import prompt_of
from callboard.core.execution import seen_by
from callboard.core.records import Entry, Run
from callboard.core.store import Store
from callboard.models import Prompt


@dataclass
class Span:
    """One step. `data` merges what its entries say: input, output, error, usage, model and so on."""

    path: str
    name: str
    type: str
    began: float
    status: str = "unfinished"
    seconds: float | None = None
    data: dict[str, Any] = field(default_factory=dict)
    requests: list[dict[str, Any]] = field(default_factory=list)
    prompt: Prompt | None = None
    children: list["Span"] = field(default_factory=list)


async def trace(store: Store, run: Run) -> list[Span]:
    conversation = seen_by(run, await store.conversation(run.app, run.session, run.horizon))
    by_scope: dict[str, list[Entry]] = {}
    spans: dict[str, Span] = {"": Span("", "", "run", run.created_at)}
    for entry in await store.entries(run.id):
        for name in entry.data.get("rewritten_by", []):
            check = Span(name, f"{name}:before storing", "check", entry.at, "finished")
            check.data["output"] = {"verdict": "rewrite"}
            spans[""].children.append(check)
        if not entry.name or entry.data["type"] == "value":
            continue
        by_scope.setdefault(entry.scope, []).append(entry)
        if entry.path not in spans:
            spans[entry.path] = Span(entry.path, entry.name, entry.data["type"], entry.at)
            spans[entry.scope].children.append(spans[entry.path])
        span = spans[entry.path]
        _absorb(span, entry)
        if entry.kind == "started" and span.type == "model":
            span.prompt = prompt_of(entry, by_scope[entry.scope], conversation)
    return spans[""].children


def _absorb(span: Span, entry: Entry) -> None:
    data = {key: value for key, value in entry.data.items() if key not in _BOOKKEEPING}
    if entry.kind == "request":
        span.status = "waiting"
        span.requests = [*(r for r in span.requests if r["id"] != data["id"]), data]
    elif entry.kind == "answer":
        for request in span.requests:
            if request["id"] == data["id"]:
                request["answer"] = data
    elif entry.kind == "retry":
        span.status, span.seconds, span.data = "unfinished", None, {}
    elif entry.kind == "started":
        span.status, span.began = "unfinished", entry.at
        span.data |= data
    else:
        span.status, span.seconds = "finished" if entry.kind == "note" else entry.kind, entry.at - span.began
        span.data |= data


_BOOKKEEPING = {
    "type",
    "fingerprint",
    "call",
    "steps",
    "system",
    "tools",
    "output_schema",
    "in_session",
    "messages",
    "clip",
}
