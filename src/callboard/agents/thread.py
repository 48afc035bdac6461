"""A conversation as a view of the journal. No message is stored a second time to make one.

An entry with a `role` is a message: a model's reply, the outcome of a call, or what somebody said.
"""

from collections.abc import Iterator
from typing import Any

from callboard.core.execution import user_messages
from callboard.core.records import Entry
from callboard.core.step import Scope
from callboard.core.values import adapter, as_text
from callboard.models import Message

_PENDING = "No result yet: this call is still pending, for instance on a person's approval. Do not repeat it."
_ENDED = "No result: the run ended ({}) during this call. It may or may not have taken effect."


class Thread:
    """What one agent invocation sees: the session's conversation, or only the messages in its own scope."""

    def __init__(self, scope: Scope, shared: bool, parent: "Thread | None") -> None:
        self.shared = shared
        self._scope = scope
        self._parent = parent
        self._cache: dict[tuple[str, int], Message] = {}
        if shared:
            self.entries = scope.execution.conversation
        else:
            recorded = (entry for entries in scope.unvisited.values() for entry in entries)
            self.entries = sorted((e for e in recorded if "role" in e.data), key=lambda entry: entry.seq)
            scope.on_write = self._notice

    def _notice(self, entry: Entry) -> None:
        if "role" in entry.data:
            self.entries.append(entry)

    def say(
        self, name: str, role: str, content: Any, *, share: bool = False, synthetic: bool = False
    ) -> bool:
        """Add a message, unless this is a replay. A synthetic one has the user's role but not their words."""
        step = self._scope.step(name, "message")
        if step.entries:
            return False
        marks = {"synthetic": True} if synthetic else {}
        step.write("note", shared=self.shared or share, role=role, output=content, **marks)
        return True

    def messages(self) -> list[Message]:
        return messages_of(self.entries, self._cache)

    def sources(self) -> Iterator[str]:
        """What a quoted argument may come from: nothing that a model merely claimed."""
        for entry in self.entries:
            data = entry.data
            if (data.get("role") == "user" and not data.get("synthetic")) or (
                data.get("role") == "tool" and entry.kind == "finished" and data["type"] != "transfer"
            ):
                yield from _strings(data["output"])
        if self._parent is not None:
            yield from self._parent.sources()
        elif not self.shared:
            yield from user_messages(self._scope.execution.conversation)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _strings(item)
    else:
        yield as_text(value)


def messages_of(entries: list[Entry], cache: dict[tuple[str, int], Message] | None = None) -> list[Message]:
    """A history that every provider accepts: each call is followed by a result, whatever happened to it."""
    known = {} if cache is None else cache

    def message(entry: Entry) -> Message:
        key = entry.run_id, entry.seq
        return known.get(key) or known.setdefault(key, _message(entry))

    endings = {entry.run_id: entry.data["status"] for entry in entries if entry.kind == "ended"}
    results = {(*_turn(e), e.data["call"]): i for i, e in enumerate(entries) if e.data.get("role") == "tool"}
    groups: list[tuple[int, list[Message]]] = []
    for place, entry in enumerate(entries):
        if entry.data.get("role") not in ("user", "assistant"):
            continue
        said = message(entry)
        if not said.calls:
            groups += [(place, [said])] if said.text or said.role == "user" else []
            continue
        found = [results.get((*_turn(entry), index)) for index in range(len(said.calls))]
        status = endings.get(entry.run_id)
        missing = Message("tool", _ENDED.format(status) if status else _PENDING, is_error=bool(status))
        # Calls move down to where they ended, after whatever the user said meanwhile. But when a specialist
        # gave up, the user's new subject has to stay last.
        if not any(i is None or entries[i].data.get("handed_back") for i in found):
            place = max(i or 0 for i in found)
        groups.append((place, [said, *(missing if i is None else message(entries[i]) for i in found)]))
    return [message for _, group in sorted(groups, key=lambda group: group[0]) for message in group]


def _turn(entry: Entry) -> tuple[str, str, str]:
    return entry.run_id, entry.scope, entry.name.partition("/")[0]


def _message(entry: Entry) -> Message:
    data = entry.data
    if entry.kind == "failed":
        return Message("tool", f"Error: {data['error']['text']}", is_error=True)
    if data["type"] == "model":
        return load_message(data["output"])
    return Message(data["role"], as_text(data["output"]))


def load_message(stored: dict[str, Any]) -> Message:
    message: Message = adapter(Message).validate_python(stored)
    return message


def store_message(message: Message) -> dict[str, Any]:
    stored: dict[str, Any] = adapter(Message).dump_python(message, mode="json", exclude_defaults=True)
    return stored
