"""A run's journal as a chat: who said what, and, for staff, which steps were taken on the way."""

from collections.abc import Iterable
from typing import Any, Literal

from callboard.base.values import as_text, clip, digest, readable
from callboard.journal.entries import STEP_TYPES, Entry, node_name
from callboard.journal.records import Run
from callboard.journal.store import Store
from callboard.sop.cases import requesters_output
from callboard.web.outcomes import words_and_files
from callboard.web.shapes import MessageEvent, StepEvent

Event = MessageEvent | StepEvent
_LONGEST_VALUE = 2000


class Transcript:
    """Give it a run's entries in order, from the first. Each makes at most one event."""

    def __init__(self, store: Store, run: Run, is_staff: bool) -> None:
        self.writing: set[str] = set()  # the model calls that have started and not ended
        self._store = store
        self._root = run.root
        self._is_staff = is_staff
        self._is_passed_on = bool(run.facts.get("passed_on"))  # the hand-over shows its message
        self._speakers: dict[str, str] = {}
        self._questions: set[str] = set()
        self._last_said: str | None = None

    def key(self, path: str) -> str:
        """A path names the app's parts, so an end user gets a stand-in."""
        return path if self._is_staff else digest(path)

    async def read(self, entries: Iterable[Entry]) -> list[Event]:
        return [event for entry in entries if (event := await self._event(entry))]

    async def _event(self, entry: Entry) -> Event | None:
        data = entry.data
        if not entry.name:
            is_input = entry.kind == "input" and data["input"] is not None and not self._is_passed_on
            message = self._from_user(entry, data["input"]) if is_input else None
            if message and (by := data.get("by")):
                message["by"] = by
            return message
        if data["type"] == "model":
            self.writing.discard(entry.path)
            if entry.kind == "started":
                self.writing.add(entry.path)
                self._speakers[entry.scope] = data["agent"]
        if entry.kind == "request" and data["kind"] in ("question", "confirmation"):
            found = await self._store.request(data["id"])
            if found is not None and found[0].for_user:
                self._questions.add(data["id"])
                return self._from_app(entry, data["title"], unless_said=True)
        if "exchange" in data:
            by, text = data.get("by"), data["output"]
            if not by:
                return self._from_user(entry, text)
            return self._message(entry, "assistant", by, text) | {"by": by}
        if entry.kind == "answer" and data["id"] in self._questions and not data.get("expired"):
            return self._from_user(entry, data["value"])
        if data.get("role") == "assistant" and entry.position is not None:
            # A note is written only once its text has passed the guardrails; a model's reply, before that.
            if data.get("inner") or (entry.kind == "finished" and data.get("withheld")):
                return None
            said = data["output"]
            return self._from_app(entry, said.get("text", "") if isinstance(said, dict) else said)
        if entry.kind == "finished" and entry.path == self._root:
            output = readable(data["output"])
            if data["type"] == "sop" and not self._is_staff:
                run = await self._store.run(entry.run_id)
                output = await requesters_output(self._store, run, output) if run and run.state else None
            return self._from_app(entry, output, unless_said=True)
        return self._step(entry) if self._is_staff else None

    def _from_user(self, entry: Entry, value: Any) -> MessageEvent:
        text, files = words_and_files(value)
        self._last_said = None
        message = self._message(entry, "user", None, text)
        if files:
            message["files"] = files
        return message

    def _from_app(self, entry: Entry, value: Any, unless_said: bool = False) -> MessageEvent | None:
        text = "" if value is None else as_text(value)
        if not text.strip() or (unless_said and text.strip() == self._last_said):
            return None
        self._last_said = text.strip()
        scope = entry.scope or self._root
        speaker = self._speakers.get(scope) or node_name(scope)
        message = self._message(entry, "assistant", speaker, text)
        if not isinstance(value, str):
            message["value"] = value
        return message

    def _message(
        self, entry: Entry, role: Literal["user", "assistant"], agent: str | None, text: str
    ) -> MessageEvent:
        path = self.key(entry.path if entry.kind != "answer" else f"{entry.path}~answer")
        return MessageEvent(
            kind="message", seq=entry.seq, at=entry.at, path=path, role=role, agent=agent, text=text
        )

    def _step(self, entry: Entry) -> StepEvent | None:
        data = entry.data
        if entry.kind not in ("started", "finished", "failed") or not STEP_TYPES[data["type"]].in_chat:
            return None
        if not entry.scope or "~" in entry.path:
            return None
        event = StepEvent(
            kind="step",
            seq=entry.seq,
            at=entry.at,
            path=entry.path,
            name=data.get("to") or node_name(entry.name),
            type=data["type"],
            status=entry.kind,
        )
        if "input" in data:
            event["input"] = shortened(data["input"], _LONGEST_VALUE)
        if "output" in data and not data.get("withheld"):
            event["output"] = shortened(readable(data["output"]), _LONGEST_VALUE)
        if "error" in data:
            event["error"] = data["error"]["text"]
        return event


def shortened(value: Any, length: int) -> Any:
    text = as_text(value)
    return value if len(text) <= length else clip(text, length)
