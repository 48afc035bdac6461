"""Streaming from another process: text goes through the journal, where a run's events are read from."""

import time
from typing import Any

from callboard.core.execution import Execution
from callboard.journal.views import RunEvent

LISTEN = {"listen": True}  # posted to a run by whoever streams it
_GATHER_SECONDS = 0.2


class Relay:
    """An execution's sink."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._said: dict[tuple[str, str], dict[str, Any]] = {}
        self._relayed_at = 0.0

    def say(self, event: RunEvent) -> None:
        earlier = self._said.get((event.kind, event.path), {"text": ""})
        self._said[event.kind, event.path] = event.data | {"text": earlier["text"] + event.data["text"]}
        if time.monotonic() - self._relayed_at > _GATHER_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._said:
            said, self._said, self._relayed_at = self._said, {}, time.monotonic()
            self._execution.write("", "", "note", {"said": [[*key, data] for key, data in said.items()]})
