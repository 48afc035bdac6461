"""Scopes and steps: the structure by which a replay finds its own past in the journal."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any

from callboard.core.execution import Execution
from callboard.core.inherited import Inherited
from callboard.core.records import Entry
from callboard.core.usage import Usage
from callboard.core.values import digest


class Scope:
    """The steps that one node takes directly. Only an unfinished scope is ever read back."""

    def __init__(self, execution: Execution, path: str, entries: list[Entry], inherited: Inherited) -> None:
        self.execution = execution
        self.path = path
        self.inherited = inherited
        self.on_write: Callable[[Entry], None] | None = None
        self.unvisited: dict[str, list[Entry]] = {}
        self.furthest = 0  # the latest recorded step that the replay has reached
        self.finished: deque[tuple[str, Any]] = deque(maxlen=20)  # the latest names and outputs
        self._uses: dict[str, int] = {}
        for entry in entries:
            self.unvisited.setdefault(entry.name, []).append(entry)
        for observe in execution.on_replay:
            observe(entries)

    def unique(self, name: str) -> str:
        """Counting each name by itself means that adding another step shifts no path."""
        count = self._uses[name] = self._uses.get(name, 0) + 1
        return name if count == 1 else f"{name}#{count}"

    def step(self, name: str, kind: str) -> "Step":
        entries = self.unvisited.pop(name, [])
        if entries and entries[0].kind != "note":
            self.furthest = max(self.furthest, entries[0].seq)
        return Step(self, name, kind, entries)

    def note(self, name: str, make: Callable[[], Any]) -> Any:
        """A value that is read once and then replayed. Code may add and drop these freely."""
        step = self.step(self.unique(name), "value")
        entry = step.entries[0] if step.entries else step.write("note", output=make())
        return entry.data["output"]


class Step:
    """One call at one path, with the entries written for it so far."""

    def __init__(self, scope: Scope, name: str, kind: str, entries: list[Entry]) -> None:
        self.scope = scope
        self.execution = scope.execution
        self.name = name
        self.kind = kind
        self.entries = entries
        self.path = f"{scope.path}/{name}" if scope.path else name
        self.inherited = scope.inherited
        self.fingerprint: str | None = None
        self.extra: dict[str, Any] = {}  # goes into the outcome's entry
        self.shared = False  # the outcome joins the session's conversation
        self.state_to_save: Callable[[], None] | None = None
        self.caller: Any = None  # the agent whose model made this call
        self.gated: Any = None  # whether it needs approval, if the caller has found that out
        self.inner: Scope | None = None
        self._asides: dict[str, Step] = {}

    @property
    def is_root(self) -> bool:
        return not self.scope.path and self.name == self.execution.run.root

    @property
    def by_model(self) -> bool:
        """Whether a model made this call, and so is the one who reads its result."""
        return self.caller is not None

    @property
    def outcome(self) -> Entry | None:
        return self._latest("finished", "failed")

    @property
    def started(self) -> Entry | None:
        return self._latest("started")

    @property
    def was_gated(self) -> bool:
        asked = (entry.data["kind"] for entry in self.entries if entry.kind == "request")
        return self.kind != "ask" and "approval" in asked

    @property
    def idempotency_key(self) -> str:
        return digest(self.execution.run.id, self.path, self.fingerprint, length=32)

    def count(self, kind: str) -> int:
        return sum(entry.kind == kind for entry in self.entries)

    def _latest(self, *kinds: str) -> Entry | None:
        for entry in reversed(self.entries):
            if entry.kind in kinds:
                return entry
            if entry.kind == "retry":  # it wipes the slate
                break
        return None

    def write(self, kind: str, /, *, shared: bool = False, **data: Any) -> Entry:
        if self.fingerprint is not None and kind in ("started", "request", "retry"):
            data["fingerprint"] = self.fingerprint
        if "output" in data and kind != "note" and (self.inherited.holds_text or self.inherited.is_helper):
            data["withheld"] = True
        entry = self.execution.write(self.scope.path, self.name, kind, {"type": self.kind, **data}, shared)
        self.entries.append(entry)
        if self.scope.on_write is not None:
            self.scope.on_write(entry)
        return entry

    def start(self, **data: Any) -> None:
        if self.by_model and not self.count("started"):
            for meter in self.scope.inherited.meters:
                meter.check_tool_call()
            for meter in self.scope.inherited.meters:
                meter.usage += Usage(tool_calls=1)
        self.write("started", **data)

    def aside(self, label: str, kind: str = "check", *, helper: bool = False) -> "Step":
        """A step that stands beside this one, such as a guardrail's verdict. Code may add and drop these."""
        name = f"{self.name}~{label.replace('/', '_')}"
        if name not in self._asides:
            self._asides[name] = Step(self.scope, name, kind, self.scope.unvisited.pop(name, []))
        aside = self._asides[name]
        aside.inherited = self.inherited.for_helper() if helper else self.inherited
        return aside

    @contextlib.asynccontextmanager
    async def in_time(self, interrupt: bool) -> AsyncIterator[None]:
        """Stop if a budget's working time is up; with `interrupt`, also in the middle of the block."""
        now = self.execution.now()
        timed = [(left, m) for m in self.inherited.meters if (left := m.seconds_left(now)) is not None]
        if not timed:
            yield
            return
        left, meter = min(timed, key=lambda pair: pair[0])
        if left <= 0:
            raise meter.out_of_time()
        try:
            async with asyncio.timeout(left if interrupt else None) as limit:
                yield
        except TimeoutError:
            if limit.expired():
                raise meter.out_of_time() from None
            raise

    def save_state(self) -> None:
        """Write what the step changed in the session's state, so that it commits with the result."""
        save, self.state_to_save = self.state_to_save, None
        if save is not None:
            save()

    def end(self, kind: str, **data: Any) -> Entry:
        return self.write(kind, shared=self.shared, **data, **self.extra)

    async def enter(self, **data: Any) -> Scope:
        """Open this step as a scope for steps of its own."""
        entries = []
        if self.count("started"):
            await self.execution.journal.committed()
            entries = await self.execution.store.entries(self.execution.run.id, self.path)
        if self.started is None:
            self.start(**data)
        self.inner = Scope(self.execution, self.path, entries, self.inherited)
        return self.inner
