"""A conversation as a view of the journal. No message is stored a second time to make one.

An entry with a `role` is a message: a model's reply, the outcome of a call, or what somebody said.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.values import adapter, as_text, jsonable
from callboard.core.step import Scope
from callboard.journal.effects import IN_DOUBT, in_words
from callboard.journal.entries import Entry, Role
from callboard.journal.views import user_messages
from callboard.memory.tokens import estimate_message, pages
from callboard.models import File, Message
from callboard.models.mending import whole

MOST_OF_ONE_RESULT = 8000  # tokens
REFUSED = "refused"  # the aside of a model call that its provider declined
_MOST_EFFECTS = 10
_MOST_RUNS = 3
_PENDING = "No result yet: this call is still pending, for instance on a person's approval. Do not repeat it."
_WITHHELD = "(This text is left out, because the model's provider refused it.)"
_ENDED = "No result: the run ended ({}) during this call. It may or may not have taken effect."


@dataclass(frozen=True)
class Group:
    """Messages that are kept or dropped together: one message, or a model's calls with their results."""

    place: int  # grows along the thread, and never changes once the group is complete
    messages: tuple[Message, ...]
    opens_turn: bool = False  # the user, or whoever called the agent, is speaking
    is_clipped: bool = False
    is_pending: bool = False
    began: int = 0  # the place of its calls

    @cached_property
    def tokens(self) -> int:
        return sum(map(estimate_message, self.messages))


class Thread:
    """What one agent invocation sees: the session's conversation, or only the messages in its own scope."""

    def __init__(self, scope: Scope, shared: bool, parent: "Thread | None") -> None:
        self.shared = shared
        self._scope = scope
        self._parent = parent
        self._view = View(shared, MOST_OF_ONE_RESULT)
        if shared:
            self.entries = scope.execution.conversation
        else:
            recorded = (entry for entries in scope.unvisited.values() for entry in entries)
            self.entries = sorted((e for e in recorded if "role" in e.data), key=lambda entry: entry.seq)
            scope.on_write = self._notice

    def _notice(self, entry: Entry) -> None:
        if "role" in entry.data:
            self.entries.append(entry)

    def say(self, name: str, role: Role, content: Any, *, share: bool = False, **marks: Any) -> bool:
        """Add a message, unless this is a replay.

        A `synthetic` one has the user's role but not their words, and an `aside` does not open a new turn.
        """
        step = self._scope.step(name, "message")
        if step.entries:
            return False
        marks = {mark: value for mark, value in marks.items() if value}
        step.write("note", shared=self.shared or share, role=role, output=content, **marks)
        return True

    def groups(self, clip: int) -> list[Group]:
        if clip != self._view.clip:
            self._view = View(self.shared, clip)
        return self._view.groups(self.entries)

    def delegated_effects(self) -> list[str]:
        """Those of the nodes that were called and finished, whose own answers may leave them out."""
        told = (entry for entry in self.entries if "effects" in entry.data and entry.kind == "finished")
        return [line for entry in told if not _is_cut_short(entry) for line in entry.data["effects"]][
            -_MOST_EFFECTS:
        ]

    async def later_news(self) -> list[str]:
        """What has become of earlier runs' effects since the conversation spoke of them."""
        execution, found = self._scope.execution, []
        unsure = (
            entry.run_id
            for entry in (self.entries if self.shared else ())
            if entry.kind == "ended" or (entry.kind == "failed" and IN_DOUBT in entry.data["error"]["text"])
        )
        for run_id in list(dict.fromkeys(unsure))[-_MOST_RUNS:]:
            records = await execution.store.effects(execution.run.app, run_id=run_id, limit=_MOST_EFFECTS)
            found += [r for r in reversed(records) if r.is_settled or r.status == "undone"]
        return in_words(found)

    def page(self, result_id: str, number: int) -> str:
        entry = next((e for e in self.entries if "call" in e.data and _result_id(e) == result_id), None)
        if entry is None:
            raise CallboardError(f"There is no result with the id {result_id!r}.")
        found = pages(_message(entry).text, self._view.clip)
        if not 1 <= number <= len(found):
            raise CallboardError(f"That result has pages 1 to {len(found)}.")
        return f"{found[number - 1]}\n[Page {number} of {len(found)}.]"

    def sources(self) -> Iterator[tuple[Any, Any]]:
        """What a quoted argument may come from, each with what a model put into it and it may merely echo."""
        calls = {}
        for entry in self.entries:
            data = entry.data
            if data.get("role") == "assistant" and isinstance(data["output"], dict):
                calls[_turn(entry)] = data["output"].get("calls", [])
            elif data.get("role") == "user" and not data.get("synthetic"):
                yield data["output"], self._scope.inherited.request if entry.name == "input" else None
            elif "call" in data and entry.kind == "finished" and data["type"] != "transfer":
                yield data["output"], calls.get(_turn(entry), [])[data["call"] : data["call"] + 1]
        if self._parent is not None:
            yield from self._parent.sources()
        elif not self.shared:
            yield list(user_messages(self._scope.execution.conversation)), None


class View:
    """Entries as a history that every provider accepts: each call has a result, whatever happened to it."""

    def __init__(self, shared: bool, clip: int) -> None:
        self.clip = clip  # the most tokens of one result that are shown
        self._shared = shared
        self._read = 0
        self._endings: dict[str, str] = {}  # by run, what stands for a call that has no result
        self._results: dict[tuple[str, str, str], dict[int, Entry]] = {}
        self._said: dict[tuple[str, str, str], list[Entry]] = {}
        self._groups: dict[tuple[str, int], Group] = {}
        self._unseen: list[Entry] = []  # what no model has accepted yet
        self._refused_in: str | None = None  # the run in which one declined it
        self._withheld: set[tuple[str, int]] = set()

    def groups(self, entries: list[Entry]) -> list[Group]:
        """`entries` may only have grown since the last call, so just the turns that changed are redone."""
        changed: dict[tuple[str, str, str], None] = {}
        for entry in entries[self._read :]:
            turn = _turn(entry)
            changed |= dict.fromkeys(map(_turn, self._withhold(entry)))
            if entry.kind == "ended":
                done = _before_it_ended(entry.data.get("effects", []))
                self._endings[entry.run_id] = _ENDED.format(entry.data["status"]) + done
                changed |= dict.fromkeys(self._turns_of(entry.run_id))
            elif "call" in entry.data:
                self._results.setdefault(turn, {})[entry.data["call"]] = entry
            elif entry.data.get("role") in ("user", "assistant") and not self._is_in_a_result(entry):
                self._said.setdefault(turn, []).append(entry)
            changed[turn] = None
        self._read = len(entries)
        for turn in changed:
            for entry in self._said.get(turn, ()):
                found, ending = self._results.get(turn, {}), self._endings.get(entry.run_id)
                self._groups[entry.run_id, entry.seq] = self._group(entry, found, ending)
        return sorted(filter(attrgetter("messages"), self._groups.values()), key=attrgetter("place"))

    def _withhold(self, entry: Entry) -> list[Entry]:
        """Later runs do without the text that a content filter refused, or it would fail them all."""
        role, withheld = entry.data.get("role"), []
        if entry.name.endswith(f"~{REFUSED}") and entry.data["type"] == "value":
            self._refused_in = entry.run_id
        elif role and self._refused_in not in (None, entry.run_id):
            withheld, self._unseen, self._refused_in = self._unseen, [], None
            self._withheld |= {(each.run_id, each.seq) for each in withheld}
        if role in ("user", "tool"):
            self._unseen.append(entry)
        elif role and (entry.data["type"] == "model" or not any("call" in e.data for e in self._unseen[-1:])):
            self._unseen, self._refused_in = [], None  # but a template's reply to a result asked no model
        return withheld

    def _is_in_a_result(self, entry: Entry) -> bool:
        """A reply that is not final. As a message it would come last, for the model to continue."""
        is_own = not self._shared or "/" not in entry.scope
        return is_own and entry.data["role"] == "assistant" and "aside" in entry.data

    def _shown(self, entry: Entry) -> Message:
        message = _message(entry)
        if (entry.run_id, entry.seq) in self._withheld:
            return replace(message, text=_WITHHELD, files=())
        return message

    def _turns_of(self, run_id: str) -> list[tuple[str, str, str]]:
        return [turn for turn in self._said if turn[0] == run_id]

    def _group(self, entry: Entry, results: dict[int, Entry], ending: str | None) -> Group:
        said = self._shown(entry)
        if not said.calls:
            opens_turn = said.role == "user" and not entry.data.get("aside")
            return Group(self._place(entry), (said,) if said.text or said.role == "user" else (), opens_turn)
        # Calls move down to where they ended, after whatever the user said meanwhile. But when a specialist
        # gave up, or the user did not confirm, their new subject has to stay last.
        is_interrupted = any("handed_back" in r.data or "interrupted" in r.data for r in results.values())
        moves = len(results) == len(said.calls) and not is_interrupted
        missing = Message("tool", ending or _PENDING, is_error=bool(ending))
        full = {index: self._shown(result) for index, result in results.items()}
        shown = {index: self._clipped(message, results[index]) for index, message in full.items()}
        messages = (said, *(shown.get(index, missing) for index in range(len(said.calls))))
        place = max(map(self._place, results.values())) if moves else self._place(entry)
        is_paging = any(result.data["type"] == "page" for result in results.values())
        is_pending = len(results) < len(said.calls) and not ending
        return Group(place, messages, False, shown != full or is_paging, is_pending, self._place(entry))

    def _place(self, entry: Entry) -> int:
        return (entry.position or 0) if self._shared else entry.seq

    def _clipped(self, message: Message, entry: Entry) -> Message:
        if len(message.text) <= self.clip or entry.data["type"] == "page":
            return message
        first, *rest = pages(message.text, self.clip)
        note = f'\n[Page 1 of {len(rest) + 1}. For more, call read_result(id="{_result_id(entry)}", page=2).]'
        return Message("tool", first + note, is_error=message.is_error) if rest else message


def _result_id(entry: Entry) -> str:
    return f"r{entry.position}" if entry.position else f"s{entry.seq}"


def _turn(entry: Entry) -> tuple[str, str, str]:
    return entry.run_id, entry.scope, entry.name.partition("/")[0]


def _message(entry: Entry) -> Message:
    data = entry.data
    edit = f"(A person changed the arguments to {as_text(data['edited'])}.)\n" if "edited" in data else ""
    done = _before_it_ended(data["effects"]) if "effects" in data and _is_cut_short(entry) else ""
    if entry.kind == "failed":
        return Message("tool", whole(f"{edit}Error: {data['error']['text']}{done}"), is_error=True)
    if data.get("earlier"):
        edit += f"(This call was not made again. {data['earlier']})\n"
    if "interim" in data:
        done += f"\n(The user has been told: {data['interim']})"
    if data["role"] == "assistant" and isinstance(data["output"], dict):
        return load_message(data["output"])
    return Message(
        data["role"],
        whole(edit + as_text(data["output"]) + done),
        files=tuple(File(**f) for f in data.get("files", ())),
    )


def _is_cut_short(entry: Entry) -> bool:
    return entry.kind == "failed" or "handed_back" in entry.data or "incident" in entry.data


def _before_it_ended(effects: list[str]) -> str:
    return (
        "\n- ".join(["\nThese calls were made before it ended, so do not repeat them:", *effects])
        if effects
        else ""
    )


def load_message(stored: dict[str, Any]) -> Message:
    message: Message = adapter(Message).validate_python(stored)
    return message


def store_message(message: Message) -> dict[str, Any]:
    stored: dict[str, Any] = adapter(Message).dump_python(message, mode="json", exclude_defaults=True)
    return stored


def is_file(value: Any) -> bool:
    """Whether this is the JSON form of a `File`."""
    return isinstance(value, dict) and value.keys() == {"media_type", "data", "name"}


def text_and_files(input: Any) -> tuple[str, list[dict[str, str]]]:
    """A list that holds files is a message with attachments. Any other value is sent as its JSON."""
    value = jsonable(input, "The input")
    parts = value if isinstance(value, list) else [value]
    files = list(filter(is_file, parts))
    return "\n".join(as_text(part) for part in parts if not is_file(part)) if files else as_text(value), files
