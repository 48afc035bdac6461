"""Telling the application that a request needs a person. Each notice is delivered at least once."""

import asyncio
import functools
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from callboard.core.calling import call
from callboard.core.failures import describe
from callboard.core.records import Request
from callboard.core.values import digest

if TYPE_CHECKING:
    from callboard.core.execution import Execution

log = logging.getLogger("callboard")
_PAUSES = (5, 60, 300, 1800, 7200, 21600, 43200)  # seconds before each further try
_TIMEOUT_SECONDS = 20
_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class Notice:
    """What `Runner(notify=)` is called with."""

    id: str  # the same on every try
    event: Literal["opened", "reminded", "escalated"]
    request: Request
    app: str
    session: str


class Outbox:
    """A run's undelivered notices. They are kept in its summary, and so commit with their requests."""

    def __init__(self, execution: "Execution") -> None:
        self._execution = execution
        self._hook = execution.services.notify
        self._sender: asyncio.Task[None] | None = None

    def add(self, event: str, request_id: str, seq: int) -> None:
        if self._hook is not None:
            pending = {"event": event, "request": request_id, "tries": 0, "due": 0.0}
            self._execution.run.notices["ntc_" + digest(request_id, seq)] = pending
            self.start()

    def start(self) -> None:
        if self._sender is None and self._due():
            self._sender = asyncio.create_task(self._send_all())

    async def flush(self) -> float | None:
        """Try all that is due. Returns when the next try is, if one is left."""
        self.start()
        if self._sender is not None:
            await self._sender
        pending = self._execution.run.notices.values() if self._hook else ()
        return min((notice["due"] for notice in pending), default=None)

    def close(self) -> None:
        if self._sender is not None:
            self._sender.cancel()

    def _due(self) -> list[str]:
        notices = self._execution.run.notices if self._hook else {}
        return [key for key, notice in notices.items() if notice["due"] <= self._execution.now()]

    async def _send_all(self) -> None:
        try:
            while due := self._due():
                await self._execution.journal.committed()
                for first in range(0, len(due), _AT_ONCE):
                    await asyncio.gather(*map(self._send, due[first : first + _AT_ONCE]))
        finally:
            self._sender = None

    async def _send(self, key: str) -> None:
        execution, run = self._execution, self._execution.run
        pending: dict[str, Any] = run.notices[key]
        try:
            found = await execution.store.request(pending["request"])
            if self._hook is not None and found is not None and found[1] == "open":
                notice = Notice(key, pending["event"], found[0], run.app, run.session)
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    await call(functools.partial(self._hook, notice))
        except Exception as error:
            tries = pending["tries"]
            outlook = f"Next try in {_PAUSES[tries]} s" if tries < len(_PAUSES) else "That was the last try"
            log.warning("Could not notify of %s (%s). %s.", pending["request"], describe(error), outlook)
            if tries < len(_PAUSES):
                run.notices[key] = {**pending, "tries": tries + 1, "due": execution.now() + _PAUSES[tries]}
                return
        del run.notices[key]
