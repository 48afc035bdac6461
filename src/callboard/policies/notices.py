"""Telling the application that a request needs a person. Each notice is delivered at least once."""

import asyncio
import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from callboard.base.threads import call
from callboard.base.values import digest
from callboard.core.execution import Execution, Outbox
from callboard.journal.failures import describe
from callboard.journal.records import Request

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


class Follower(ABC):
    """A notifier that reads the run for itself, and is also told when a request has closed."""

    @abstractmethod
    async def _deliver(self, notice: Notice, execution: Execution, is_closed: bool) -> None: ...


class Notifying(Outbox):
    """A run's undelivered notices. They are kept in its summary, and so commit with their requests."""

    def __init__(self, hook: Callable[[Notice], Any], execution: Execution) -> None:
        self._run, self._journal, self._store = execution.run, execution.journal, execution.store
        self._now, self._hook, self._execution = execution.now, hook, execution
        self._sender: asyncio.Task[None] | None = None
        execution.outbox = self

    def add(self, event: str, request_id: str, seq: int) -> None:
        pending = {"event": event, "request": request_id, "tries": 0, "due": 0.0}
        self._run.notices["ntc_" + digest(request_id, seq)] = pending
        self.start()

    def start(self) -> None:
        if self._sender is None and self._due():
            self._sender = asyncio.create_task(self._send_all())

    async def flush(self, kept: frozenset[str]) -> float | None:
        notices = self._run.notices
        if self._sender is not None and not kept:
            self._sender.cancel()
            await asyncio.wait([self._sender])
            self._sender = None
        elif self._sender is not None:
            await self._sender
        for key, notice in list(notices.items()):
            if notice["request"] not in kept and notice["due"] is None:
                notices[key] = {**notice, "due": 0.0}
            elif not kept and "closes" not in notice:
                del notices[key]
        self.start()
        if self._sender is not None:
            await self._sender
        return min((notice["due"] for notice in notices.values() if notice["due"] is not None), default=None)

    def close(self) -> None:
        if self._sender is not None:
            self._sender.cancel()

    def _due(self) -> list[str]:
        times = ((key, notice["due"]) for key, notice in self._run.notices.items())
        return [key for key, due in times if due is not None and due <= self._now()]

    async def _send_all(self) -> None:
        try:
            while due := self._due():
                await self._journal.committed()
                for first in range(0, len(due), _AT_ONCE):
                    await asyncio.gather(*map(self._send, due[first : first + _AT_ONCE]))
        finally:
            self._sender = None

    async def _send(self, key: str) -> None:
        run = self._run
        pending: dict[str, Any] = run.notices[key]
        try:
            found = await self._store.request(pending["request"])
            is_closed = "closes" in pending
            if found is not None and (is_closed or found[1] == "open"):
                notice = Notice(key, pending["event"], found[0], run.app, run.session)
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    if isinstance(self._hook, Follower):
                        if not is_closed:  # this one has no time yet, and `flush` gives it one
                            closing = {**pending, "tries": 0, "due": None, "closes": True}
                            run.notices["ntc_" + digest(pending["request"])] = closing
                        await self._hook._deliver(notice, self._execution, is_closed)
                    elif not is_closed:
                        await call(functools.partial(self._hook, notice))
        except Exception as error:
            tries = pending["tries"]
            outlook = f"Next try in {_PAUSES[tries]} s" if tries < len(_PAUSES) else "That was the last try"
            log.warning("Could not notify of %s (%s). %s.", pending["request"], describe(error), outlook)
            if tries < len(_PAUSES):
                run.notices[key] = {**pending, "tries": tries + 1, "due": self._now() + _PAUSES[tries]}
                return
        del run.notices[key]
