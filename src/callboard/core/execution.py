"""One stretch of a run in one process: from taking the lease until the run ends or waits."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from callboard.core.budget import Budget, Meter
from callboard.core.journal import Journal
from callboard.core.notices import Notice, Outbox
from callboard.core.records import Answer, Entry, Lease, Run
from callboard.core.results import RunEvent
from callboard.core.signals import Parked
from callboard.core.store import Store
from callboard.core.usage import Usage

Listener = Callable[[RunEvent], None]


@dataclass(frozen=True, slots=True)
class Services:
    """What the application lends to its runs. None of it is stored."""

    store: Store
    deps: Any = None
    model: Any = None
    clock: Callable[[], float] = time.time
    door: tuple[Any, ...] = ()  # the guardrails that all that a user sends has passed before it was stored
    notify: Callable[[Notice], Any] | None = None
    observers: list[Callable[["Execution"], None]] = field(default_factory=list)  # told of each that begins


class Execution:
    """What all the steps of a live run share."""

    def __init__(self, services: Services, lease: Lease, run: Run, listener: Listener | None) -> None:
        self.services = services
        self.store = services.store
        self.now = services.clock
        self.run = run
        self.listener = listener
        self.journal = Journal(self.store, lease, run, self.summary, self._announce)
        self.outbox = Outbox(self)
        self.meter = Meter("", run.budget, run.usage, run.seconds, since=self.now())
        self.instructions: list[str] = []  # what the user has added since the run began
        self.state: dict[str, str] = {}
        self.conversation: list[Entry] = []  # the session before this run, then this run's own part
        self.answers: dict[str, Answer] = {}  # arrived, and not yet in the journal
        self.open_requests: set[str] = set()
        self.work: asyncio.Task[Any] | None = None
        self.partial_output: Any = None  # the best that there is to show, should the run not finish
        self.closing = False  # start nothing new
        self.fault_path = ""  # for a failed run that is resumed: the step at which its failure began
        self.is_latest = True  # no later run has spoken in the session
        self.poked = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._last_position = 0
        self._announced = run.seq
        self._taken: set[str] = set()
        self._meters: dict[str, Meter] = {}
        self.on_commit: list[Callable[[Entry], None]] = []
        self.on_replay: list[Callable[[list[Entry]], None]] = []  # told of each scope that is read back
        for observe in tuple(services.observers):
            observe(self)

    @property
    def resumed_at(self) -> int:
        """Faults up to this entry have been seen by someone who wants another try."""
        return self.run.resumed_at

    def set_void(self, void: bool) -> None:
        """A void run is left out of what later runs of the session see."""
        if void != (self.run.id in _void_runs(self.conversation)):
            self.write("", "", "note", {"void": void}, shared=True)

    async def load(self, horizon: Callable[[Mapping[str, str]], int]) -> None:
        """`horizon` tells from the session's state how much of the conversation need not be read."""
        run = self.run
        self.state = await self.store.state(run.app, run.session)
        if run.history is None:
            run.horizon = horizon(self.state)
        session = await self.store.conversation(run.app, run.session, run.horizon)
        self._last_position = (session[-1].position or 0) if session else run.horizon
        if run.history is None:
            run.history = self._last_position
        else:
            self.open_requests = {request.id for request in await self.store.open_requests(run.id)}
            self.answers |= await self.store.answers(run.id)
        if run.inbox:
            await self._read_mail()
        self.conversation = seen_by(run, session)
        self.is_latest = all(e.run_id == run.id for e in session if (e.position or 0) > run.history)

    async def _read_mail(self) -> None:
        mail = await self.store.mail(self.run.id)
        self.instructions = [body["instruction"] for body in mail if "instruction" in body]

    def summary(self) -> Run:
        """The run as it stands, for a commit."""
        now = self.now()
        meters = self.run.meters | {path: meter.saved(now) for path, meter in self._meters.items()}
        return dataclasses.replace(
            self.run,
            usage=self.meter.usage,
            seconds=self.meter.elapsed(now),
            meters=meters,
            cases=dict(self.run.cases),
            notices=dict(self.run.notices),
        )

    @contextlib.contextmanager
    def metering(self, path: str, budget: Budget) -> Iterator[Meter]:
        """The meter of one node's budget. Its count is kept with the run until the node finishes."""
        saved = self.run.meters.pop(path, {"usage": {}, "seconds": 0.0})
        meter = self._meters[path] = Meter(
            path, budget, Usage(**saved["usage"]), saved["seconds"], self.now()
        )
        try:
            yield meter
        except BaseException:
            self.run.meters[path] = meter.saved(self.now())
            raise
        finally:
            del self._meters[path]

    def poke(self) -> None:
        """From any thread: something was sent to this run, so its driver should look now."""
        self._loop.call_soon_threadsafe(self.poked.set)

    async def check_inbox(self) -> None:
        """Take in the answers and the cancellation that others have sent since the last look."""
        count, cancelling = await self.store.arrivals(self.run.id)
        if count <= self.run.inbox:
            return
        await self._read_mail()
        answers = await self.store.answers(self.run.id)
        self.answers |= {key: answer for key, answer in answers.items() if key not in self._taken}
        self.run.inbox = max(self.run.inbox, count)
        if cancelling and not self.run.cancelling:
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
        for observe in self.on_commit:
            observe(entry)
        if self.listener is not None and (event := event_of(entry)):
            self.listener(event)


def event_of(entry: Entry) -> RunEvent | None:
    """An entry as a stream shows it: without an output that no guardrail has passed yet."""
    if not entry.name or entry.kind == "note":
        return None
    data = dict(entry.data)
    if data.pop("withheld", False):
        calls = data["output"].get("calls", []) if data["type"] == "model" else None
        data["output"] = calls and {"calls": calls}
        data.pop("reply", None)
    return RunEvent(entry.kind, entry.path, entry.seq, data, entry.run_id)


def seen_by(run: Run, session: list[Entry]) -> list[Entry]:
    """A run keeps to its own history: it does not see what later runs said while it waited."""
    seen = [e for e in session if e.run_id == run.id or (e.position or 0) <= (run.history or 0)]
    void = _void_runs(seen) - {run.id}
    return [entry for entry in seen if entry.run_id not in void]


def _void_runs(conversation: list[Entry]) -> set[str]:
    latest = {entry.run_id: entry.data["void"] for entry in conversation if "void" in entry.data}
    return {run_id for run_id, is_void in latest.items() if is_void}


def user_messages(conversation: list[Entry]) -> tuple[str, ...]:
    return tuple(
        entry.data["output"]
        for entry in conversation
        if entry.data.get("role") == "user" and not entry.data.get("synthetic")
    )
