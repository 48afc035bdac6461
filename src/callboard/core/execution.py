"""One stretch of a run in one process: from taking the lease until the run ends or waits."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from callboard.base.errors import Parked
from callboard.base.values import copy_of
from callboard.core.state import VERSION, Writes, with_history
from callboard.journal.budget import Budget, Meter, Usage
from callboard.journal.entries import Data, Entry, EntryKind
from callboard.journal.records import Answer, Lease, Run
from callboard.journal.store import Store
from callboard.journal.views import RunEvent, seen_by, void_runs
from callboard.journal.writer import Writer


class Sink(Protocol):
    """Where text goes as a model writes it. An execution without one does not have its models stream."""

    def say(self, event: RunEvent) -> None: ...

    def flush(self) -> None:
        """An entry is about to be written, and whatever was said comes before it."""


class Outbox:
    """Where word of a run's requests goes. This one tells nobody, until an observer replaces it."""

    def add(self, event: str, request_id: str, seq: int) -> None: ...
    def close(self) -> None: ...
    async def flush(self, kept: frozenset[str]) -> float | None:
        """Before the run rests with these requests open: try all that is due, and say when to try again."""


class Spreader(Protocol):
    """Has the items of a `ctx.map` run elsewhere."""

    async def run_map(self, node: Any, step: Any, scope: Any, input: Any) -> Any:
        """Give what `node.run_branches(step, scope, input)` would."""

    def set_aside(self, path: str, kind: str) -> float:
        """What those items may still spend of the budget at this path, and so nothing else may."""


@dataclass(frozen=True, slots=True)
class Services:
    """What the application lends to its runs. None of it is stored."""

    store: Store
    deps: Any = None
    model: Any = None
    clock: Callable[[], float] = time.time
    layers: Sequence[Any] = ()  # the `Layer`s round every call, outermost first
    before_storing: tuple[Any, ...] = ()  # the guardrails that have passed all that a user sends
    lent: Any = None  # what a context offers, and layers do: see `policies.pipeline.Lent`
    functions: Callable[[], Sequence[Any]] = tuple  # those that can be found in the app without running it
    observers: list[Callable[["Execution"], Any]] = field(default_factory=list)  # told of each that begins
    memo: dict[str, Any] = field(default_factory=dict)  # for layers


class Execution:
    """What all the steps of a live run share."""

    def __init__(self, services: Services, lease: Lease, run: Run) -> None:
        self.services = services
        self.store = services.store
        self.now = services.clock
        self.run = run
        self.spreader: Spreader | None = None
        self.meter = Meter("", run.budget, run.usage, run.seconds, self.now(), set_aside=self._set_aside)
        self.instructions: list[str] = []  # what the user has added since the run began
        self.state: dict[str, str] = {}
        self.state_writes = 0
        self.conversation: list[Entry] = []  # the session before this run, then this run's own part
        self.answers: dict[str, Answer] = {}  # arrived, and not yet in the journal
        self.arrived: set[str] = set()  # requests whose answers were taken, and `id:N` for mail about one
        self.open_requests: set[str] = set()
        self.work: asyncio.Future[Any] | None = None
        self.partial_output: Any = None  # the best that there is to show, should the run not finish
        self.closing = False  # start nothing new
        self.fault_path = ""  # for a failed run that is resumed: the step at which its failure began
        self.is_replay = run.seq > 1  # so other code may have written its journal
        self.memo: dict[str, Any] = {}  # for layers
        self.is_latest = True  # no later run has spoken in the session
        self._last_position = 0
        self._announced = run.seq
        self._meters: dict[str, Meter] = {}
        self._layers: dict[tuple[type | None, ...], list[Any]] = {}
        self.begin(lease)

    def begin(self, lease: Lease) -> None:
        self.journal = Writer(self.store, lease, self.run, self.summary, self._announce)
        self.sink: Sink | None = None
        self.outbox = Outbox()
        self.on_commit: list[Callable[[Entry], None]] = []
        self.on_replay: list[Callable[[list[Entry]], None]] = []  # told of each scope that is read back
        self.on_close: list[Callable[[], None]] = []  # once all that can be committed is
        for observe in tuple(self.services.observers):
            observe(self)

    def call_root(self, call: Callable[[], Coroutine[Any, Any, Any]]) -> asyncio.Future[Any]:
        return asyncio.create_task(call())  # `policies.keeping` may go on with an earlier call instead

    def layers_for(self, policies: Mapping[type, Any]) -> list[Any]:
        if (kinds := (None, *policies)) not in self._layers:
            self._layers[kinds] = [layer for layer in self.services.layers if layer.policy in kinds]
        return self._layers[kinds]

    @property
    def resumed_at(self) -> int:
        """Faults up to this entry have been seen by someone who wants another try."""
        return self.run.resumed_at

    def set_void(self, void: bool) -> None:
        """A void run is left out of what later runs of the session see."""
        if void != (self.run.id in void_runs(self.conversation)):
            self.write("", "", "note", {"void": void}, shared=True)

    async def load(self, horizon: Callable[[Mapping[str, str]], int]) -> None:
        """`horizon` tells from the session's state how much of the conversation need not be read."""
        run = self.run
        self.state = await self.store.state(run.app, run.session)
        seen, version = run.facts.get("state_seen", []), int(self.state.get(VERSION, 0))
        if version != (seen[-1][1] if seen else 0):
            run.learn(state_seen=[*seen, [run.seq, version]])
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
        counts = Counter(body["for"] for body in mail if "for" in body)
        self.arrived |= {f"{key}:{number + 1}" for key, count in counts.items() for number in range(count)}

    def summary(self) -> Run:
        """The run as it stands, for a commit."""
        now, run = self.now(), copy_of(self.run)
        run.usage, run.seconds = self.meter.usage, self.meter.elapsed(now)
        run.meters = run.meters | {path: meter.saved(now) for path, meter in self._meters.items()}
        run.cases, run.notices = dict(run.cases), dict(run.notices)
        return run

    @contextlib.contextmanager
    def metering(self, path: str, budget: Budget) -> Iterator[Meter]:
        """The meter of one node's budget. Its count is kept with the run until the node finishes."""
        saved = self.run.meters.pop(path, {"usage": {}, "seconds": 0.0})
        meter = self._meters[path] = Meter(
            path, budget, Usage(**saved["usage"]), saved["seconds"], self.now(), set_aside=self._set_aside
        )
        try:
            yield meter
        except BaseException:
            self.run.meters[path] = meter.saved(self.now())
            raise
        finally:
            del self._meters[path]

    def _set_aside(self, path: str, kind: str) -> float:
        return self.spreader.set_aside(path, kind) if self.spreader else 0

    async def check_inbox(self) -> None:
        """Take in the answers and the cancellation that others have sent since the last look."""
        count, cancelling = await self.store.arrivals(self.run.id)
        if count <= self.run.inbox:
            return
        await self._read_mail()
        answers = await self.store.answers(self.run.id)
        self.answers |= {key: answer for key, answer in answers.items() if key not in self.arrived}
        self.run.inbox = max(self.run.inbox, count)
        if cancelling and not self.run.cancelling:
            self.run.cancelling = self.closing = True
            if self.work is not None:
                self.work.cancel()

    def take_answer(self, request_id: str) -> Answer | None:
        answer = self.answers.pop(request_id, None)
        if answer is not None:
            self.arrived.add(request_id)
            self.journal.changes.taken.append(request_id)
        return answer

    def can_wake(self, parked: Parked) -> bool:
        keys = parked.requests
        if parked.wake_at is not None and parked.wake_at <= self.now():
            return True
        return not (self.answers.keys().isdisjoint(keys) and self.arrived.isdisjoint(keys))

    def write(self, scope: str, name: str, kind: EntryKind, data: Data, shared: bool = False) -> Entry:
        """Append an entry; a shared one also joins the session's conversation."""
        if self.sink is not None:
            self.sink.flush()
        self._last_position += shared
        position = self._last_position if shared else None
        entry = self.journal.append(scope, name, kind, self.now(), data, position)
        if shared:
            self.conversation.append(entry)
        return entry

    def write_state(self, changes: Writes, path: str = "") -> None:
        self.state_writes += 1
        changes, overwrites = with_history(self.state, changes, self.run, path)
        self.journal.changes.overwrites += overwrites
        for key, text in changes.items():
            self.journal.changes.state[key] = text
            if text is None:
                self.state.pop(key, None)
            else:
                self.state[key] = text

    def say(self, kind: Literal["text", "inner_text"], path: str, text: str, agent: str) -> None:
        """Pass on text that has no entry of its own yet."""
        if self.sink is not None:
            self.sink.say(RunEvent(kind, path, self._announced, {"text": text, "agent": agent}, self.run.id))

    def _announce(self, entry: Entry) -> None:
        self._announced = entry.seq
        for observe in self.on_commit:
            observe(entry)
