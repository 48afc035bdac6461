"""Streaming from another process: text goes through the journal, and the listener reads it from there."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from callboard.core.execution import Execution, event_of
from callboard.core.records import Entry
from callboard.core.results import RunEvent

LISTEN = {"listen": True}  # posted to a run by whoever streams it
_GATHER_SECONDS = 0.2


class Relaying(Execution):
    _is_relaying = False
    _relayed_at = 0.0

    async def load(self, horizon: Callable[[Mapping[str, str]], int]) -> None:
        self._said: dict[tuple[str, str], dict[str, Any]] = {}
        await super().load(horizon)
        if self.run.inbox and LISTEN in await self.store.mail(self.run.id):
            self._is_relaying, self.listener = True, self.listener or (lambda event: None)

    def emit(self, kind: str, path: str, **data: Any) -> None:
        super().emit(kind, path, **data)
        if not self._is_relaying:
            return
        if earlier := self._said.get((kind, path)):
            data["text"] = earlier["text"] + data["text"]
        self._said[kind, path] = data
        if "text" not in data or time.monotonic() - self._relayed_at > _GATHER_SECONDS:
            self._relay()

    def write(self, scope: str, name: str, kind: str, data: dict[str, Any], shared: bool = False) -> Entry:
        if self._said:
            self._relay()
        return super().write(scope, name, kind, data, shared)

    def _relay(self) -> None:
        said, self._said, self._relayed_at = self._said, {}, time.monotonic()
        super().write("", "", "note", {"said": [[*key, data] for key, data in said.items()]})


def events_of(entry: Entry) -> list[RunEvent]:
    if event := event_of(entry):
        return [event]
    said = () if entry.name else entry.data.get("said", ())
    return [RunEvent(kind, path, entry.seq, data, entry.run_id) for kind, path, data in said]
