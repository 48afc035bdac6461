"""One stretch of a run in one process: from taking the lease until the run ends or waits."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from callboard.core.journal import Journal
from callboard.core.records import Answer, Entry, Lease, Run
from callboard.core.results import RunEvent
from callboard.core.signals import Parked
from callboard.core.store import Store

Listener = Callable[[RunEvent], None]


@dataclass(frozen=True, slots=True)
class Services:
    """What the application lends to its runs. None of it is stored."""

    store: Store
    deps: Any = None
    model: Any = None
    clock: Callable[[], float] = time.time


class Execution:
    """What all the steps of a live run share."""

    def __init__(self, services: Services, lease: Lease, run: Run, listener: Listener | None) -> None:
        self.services = services
        self.store = services.store
        self.now = services.clock
        self.run = run
        self.listener = listener
        self.journal = Journal(self.store, lease, run, self._announce)
        self.state: dict[str, str] = {}
        self.conversation: list[Entry] = []  # the session before this run, then this run's own part
        self.answers: dict[str, Answer] = {}  # arrived, and not yet in the journal
        self.open_requests: set[str] = set()
        self.work: asyncio.Task[Any] | None = None
        self.partial_text = ""  # of a reply to the user that was cut off
        self.closing = False  # start nothing new
        self.reopen_before = 0  # resuming a failed run: failures up to this entry may be tried again
        self.fault_path = ""  # the step at which that failure began
        self.poked = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._last_position = 0
        self._announced = run.seq
        self._taken: set[str] = set()

    async def load(self) -> None:
        run = self.run
        self.state = await self.store.state(run.app, run.session)
        session = await self.store.conversation(run.app, run.session)
        self._last_position = (session[-1].position or 0) if session else 0
        if run.history is None:
            run.history = self._last_position
        else:
            self.open_requests = {request.id for request in await self.store.inbox(run_id=run.id)}
            self.answers |= await self.store.answers(run.id)
        self.conversation = seen_by(run, session)

    def poke(self) -> None:
        """From any thread: something was sent to this run, so its driver should look now."""
        self._loop.call_soon_threadsafe(self.poked.set)

    async def check_inbox(self) -> None:
        """Take in the answers and the cancellation that others have sent since the last look."""
        stored = await self.store.run(self.run.id)
        if stored is None or stored.inbox <= self.run.inbox:
            return
        answers = await self.store.answers(self.run.id)
        self.answers |= {key: answer for key, answer in answers.items() if key not in self._taken}
        self.run.inbox = max(self.run.inbox, stored.inbox)
        if stored.cancelling and not self.run.cancelling:
            self.run.cancelling = self.closing = True
            if self.work is not None:
                self.work.cancel()

    def take_answer(self, request_id: str) -> Answer | None:
        answer = self.answers.pop(request_id, None)
        if answer is not None:
            self._taken.add(request_id)
            self.journal.changes.taken.append(request_id)
        return answer

    def can_wake(self, parked: Parked) -> bool:
        if parked.wake_at is not None and parked.wake_at <= self.now():
            return True
        return not self.answers.keys().isdisjoint(parked.requests)

    def write(self, scope: str, name: str, kind: str, data: dict[str, Any], shared: bool = False) -> Entry:
        """Append an entry; a shared one also joins the session's conversation."""
        self._last_position += shared
        position = self._last_position if shared else None
        entry = self.journal.append(scope, name, kind, self.now(), data, position)
        if shared:
            self.conversation.append(entry)
        return entry

    def write_state(self, changes: dict[str, str | None]) -> None:
        for key, text in changes.items():
            self.journal.changes.state[key] = text
            if text is None:
                self.state.pop(key, None)
            else:
                self.state[key] = text

    def emit(self, kind: str, path: str, **data: Any) -> None:
        """Tell the listener of something that has no entry of its own."""
        if self.listener is not None:
            self.listener(RunEvent(kind, path, self._announced, data, self.run.id))

    def _announce(self, entry: Entry) -> None:
        self._announced = entry.seq
        if self.listener is not None and entry.name and entry.kind != "note":
            self.listener(RunEvent(entry.kind, entry.path, entry.seq, dict(entry.data), self.run.id))


def seen_by(run: Run, session: list[Entry]) -> list[Entry]:
    """A run keeps to its own history: it does not see what later runs said while it waited."""
    return [e for e in session if e.run_id == run.id or (e.position or 0) <= (run.history or 0)]


def user_messages(conversation: list[Entry]) -> tuple[str, ...]:
    return tuple(
        entry.data["output"]
        for entry in conversation
        if entry.data.get("role") == "user" and not entry.data.get("synthetic")
    )
