"""The entries that a fork begins with, and how an edit changes them."""

import dataclasses
import functools
from typing import Any, Unpack, cast

from callboard.base.errors import CallboardError
from callboard.base.results import revived
from callboard.base.signature import schema_problem
from callboard.base.values import as_text, jsonable
from callboard.core.node import Node
from callboard.journal.effects import is_under
from callboard.journal.entries import PLACING_KEYS, STEP_TYPES, Data, Entry
from callboard.journal.records import EffectRecord, Run
from callboard.journal.store import Store
from callboard.trace import Span, flat_spans

EDITS = ("input", "output", "answer")
_ENDINGS = ("finished", "failed")
_CALL = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": r"^[\w.-]+$"}, "arguments": {"type": "object"}},
    "required": ["name", "arguments"],
    "additionalProperties": False,
}
_REPLY = {"properties": {"text": {"type": "string"}, "calls": {"type": "array", "items": _CALL}}}


@dataclasses.dataclass(frozen=True)
class Prefix:
    entries: list[Entry]
    cut: int  # the last entry before the fork's step. After it come edits, and outcomes of calls in flight
    whole: list[Entry]  # the original's journal

    def keeps(self, record: EffectRecord) -> bool:
        """Whether the fork takes an effect of its original as made."""
        if record.run_id != self.whole[0].run_id:  # on a cluster, a large map's items are runs of their own
            return any(is_under(record.path, path) for path in self.ended)
        return record.tries > 0 and record.attempt <= self.cut

    @functools.cached_property
    def ended(self) -> set[str]:
        """The paths of the steps that the fork will not take again."""
        latest = {e.path: e.kind for e in self.entries if e.kind in (*_ENDINGS, "retry")}
        return {path for path, kind in latest.items() if kind != "retry"}

    @functools.cached_property
    def finished(self) -> set[str]:
        """Those of them that succeeded. Resuming the fork would try the others again."""
        latest = {e.path: e.kind for e in self.entries if e.kind in _ENDINGS}
        return {path for path in self.ended if latest[path] == "finished"}

    @property
    def next(self) -> Entry | None:
        """The original's first entry after the cut."""
        return next((entry for entry in self.whole if entry.seq > self.cut), None)

    @property
    def in_flight(self) -> set[str]:
        """The paths of the calls beside the fork's step whose outcomes it keeps."""
        begun = {entry.path for entry in self.entries if entry.kind == "started" and entry.seq <= self.cut}
        return {e.path for e in self.entries if e.seq > self.cut and e.kind in _ENDINGS} & begun


def editable(run: Run, span: Span) -> list[str]:
    """Which of a step's parts a fork can change."""
    if span.path == run.root:
        return ["input"]
    has_outcome = span.status == "finished" or (span.status == "failed" and span.type != "model")
    possible = {
        "input": span.type in ("tool", "agent"),
        "output": has_outcome and STEP_TYPES[span.type].editable,
        "answer": any(request["kind"] not in ("event", "hand_over") for request in span.requests),
    }
    return [name for name in EDITS if possible[name]]


async def prefix_of(
    store: Store, root: Node, run: Run, path: str, edit: dict[str, Any], by: str | None = None, now: float = 0
) -> Prefix:
    """`by` and `now` sign an edited answer."""
    entries = await store.entries(run.id)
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
        given = value if edit else entries[0].data["input"]
        root.vet(root.bind((revived(given, entries[0].data.get("exact"), root.input_types),), {}))
        return Prefix([with_data(entries[0], input=value) if edit else entries[0]], entries[0].seq, entries)
    own = [entry for entry in entries if entry.path == path]
    if "answer" in edit:
        asked = [entry for entry in own if entry.kind == "request"][-1]
        found = await store.request(asked.data["id"])
        if found and (problem := schema_problem(value, found[0].schema)):
            raise CallboardError(f"That answer does not fit the request at {path}: {problem}.")
        kept = _before(entries, asked.seq + 1)
        data: Data = {"type": asked.data["type"], "id": asked.data["id"], "value": value, "at": now, "by": by}
        answer = dataclasses.replace(asked, kind="answer", at=now, data=data | {"reason": None})
        return Prefix([*kept, dataclasses.replace(answer, seq=kept[-1].seq + 1)], asked.seq, entries)
    begins = next(e.seq for e in entries if f"{e.path}~".startswith(f"{path}~"))
    kept = _before(entries, begins)
    if edit:
        kept = _with_output(kept, own, value) if "output" in edit else _with_input(kept, own[0], value)
    return Prefix(kept, begins - 1, entries)


def _before(entries: list[Entry], seq: int) -> list[Entry]:
    """A call that was in flight at the time cannot depend on the edit, so its outcome is kept too."""
    kept = [entry for entry in entries if entry.seq < seq]
    latest = {entry.path: entry for entry in kept}
    begun = (e for e in latest.values() if e.kind in ("started", "settled"))
    in_flight = {entry.path for entry in begun if entry.data["type"] in ("tool", "model")}
    for entry in entries[len(kept) :]:
        if entry.path in in_flight and entry.kind in _ENDINGS:
            in_flight.remove(entry.path)
            kept.append(entry)
    # The fork has not ended, whatever the original had done by then.
    return [entry for entry in kept if entry.name or entry.kind == "input"]


def _with_output(kept: list[Entry], own: list[Entry], value: Any) -> list[Entry]:
    outcome = [entry for entry in own if entry.kind in _ENDINGS][-1]
    data = without(outcome.data, outcome.data.keys() - PLACING_KEYS)
    data["output"] = _as_reply(value) if data["type"] == "model" else value
    started = [entry for entry in own if entry.kind == "started"][-1:]
    added = [*started, dataclasses.replace(outcome, kind="finished", data=data)]
    return [*kept, *(dataclasses.replace(e, seq=kept[-1].seq + n) for n, e in enumerate(added, 1))]


def is_reply(value: Any) -> bool:
    """Whether an edit of a model's output gives its text and its calls. Any other is only its text."""
    if not (isinstance(value, dict) and value.keys() == {"text", "calls"}):
        return False
    if problem := schema_problem(value, _REPLY):
        raise CallboardError(f"Give a reply as its text, and calls with a name and arguments: {problem}.")
    return True


def _as_reply(value: Any) -> dict[str, Any]:
    if not is_reply(value):
        return {"role": "assistant", "text": as_text(value)}
    calls = [call | {"id": f"call_edited_{number}"} for number, call in enumerate(value["calls"])]
    return {"role": "assistant", "text": value["text"], "calls": calls}


def model_call_of(kept: list[Entry], first: Entry) -> tuple[int, int] | None:
    """For a step that a model asked for: where its reply is among the entries, and the call in the reply."""
    turn, _, step = first.name.rpartition("/")
    name, _, number = step.partition("#")
    for index, entry in reversed(list(enumerate(kept))):
        said = entry.data.get("output")
        if entry.scope == first.scope and entry.name in (f"{turn}/model", f"{turn}/routed") and said:
            names = entry.data.get("steps") or [call["name"] for call in said.get("calls", ())]
            places = [at for at, one in enumerate(names) if one == name][int(number or 1) - 1 :]
            return (index, places[0]) if places else None
    return None


def _with_input(kept: list[Entry], first: Entry, value: Any) -> list[Entry]:
    if first.data["type"] == "tool" or "/" in first.name:  # a model's call is named turn:N/NAME
        if not isinstance(value, dict):
            raise CallboardError(f"Give the input of {first.path} as an object: its arguments by name.")
        if made := model_call_of(kept, first):
            # The model's own call is rewritten, so that it later reads a result for what it asked.
            index, place = made
            said = kept[index].data["output"]
            calls = list(said["calls"])
            calls[place] = calls[place] | {"arguments": value, "malformed": None}
            edited = with_data(kept[index], output=said | {"calls": calls, "native": None})
            return [*kept[:index], edited, *kept[index + 1 :]]
    data: Data = {"type": first.data["type"], "edited_input": value}
    return [*kept, dataclasses.replace(first, seq=kept[-1].seq + 1, kind="retry", data=data, position=None)]


def with_data(entry: Entry, **data: Unpack[Data]) -> Entry:
    return dataclasses.replace(entry, data=entry.data | data)


def without(data: Data, keys: set[str]) -> Data:
    return cast(Data, {key: value for key, value in data.items() if key not in keys})
