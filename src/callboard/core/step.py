"""Scopes and steps: the structure by which a replay finds its own past in the journal."""

import asyncio
import dataclasses
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Unpack

from callboard.base.values import digest
from callboard.core.execution import Execution
from callboard.journal import failures
from callboard.journal.budget import Meter, Usage
from callboard.journal.effects import is_under
from callboard.journal.entries import Data, Entry, EntryKind, Marks, Started, StepType

_NUMBERS = re.compile(r"#\d+|(?<=turn:)\d+|/from:\d+|(?<=/)\d+(?=:)")


@dataclass(frozen=True, slots=True)
class Inherited:
    """What a step takes over from the nodes above it."""

    model: Any = None
    meters: tuple[Meter, ...] = ()
    guardrails: tuple[Any, ...] = ()  # those in force
    verdicts: tuple[asyncio.Task[Any], ...] = ()  # input checks that run beside the work
    request: str = ""  # the arguments with which a model called the nearest node above
    is_helper: bool = False  # a judge or a summariser: it serves the run, not the user
    calendar: Any = None  # of the nearest procedure that has one

    @property
    def holds_text(self) -> bool:
        """Nothing that is produced here may be shown before an output guardrail has seen it."""
        return any("output" in guardrail.on for guardrail in self.guardrails)

    def for_helper(self) -> "Inherited":
        return dataclasses.replace(self, guardrails=(), verdicts=(), is_helper=True)

    @property
    def is_cleared(self) -> bool:
        return all(task.done() and not task.cancelled() and not task.exception() for task in self.verdicts)

    async def cleared(self) -> None:
        """Wait for the checks that run beside the work. Raises what they raise."""
        for verdict in self.verdicts:
            await asyncio.shield(verdict)


class Scope:
    """The steps that one node takes directly. Only an unfinished scope is ever read back."""

    def __init__(
        self,
        execution: Execution,
        path: str,
        entries: list[Entry],
        inherited: Inherited,
        owner: "Step | None" = None,
    ) -> None:
        self.execution = execution
        self.owner = owner
        # Whether the step of the second name can only follow that of the first. None if all are parallel.
        self.precedes: Callable[[str, str], bool] | None = None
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

    def known_as(self, name: str) -> str:
        """A step that a person has said was renamed goes on under its old name."""
        renamed = self.execution.run.facts.get("renamed")
        return renamed.get(self.path, {}).get(name, name) if renamed else name

    def unique(self, name: str) -> str:
        """Counting each name by itself means that adding another step shifts no path."""
        name = self.known_as(name)
        count = self._uses[name] = self._uses.get(name, 0) + 1
        return name if count == 1 else f"{name}#{count}"

    def step(self, name: str, kind: StepType) -> "Step":
        entries = self.unvisited.pop(name, [])
        inserted = self.execution.run.facts.get("inserted", ())
        if entries and entries[0].kind != "note" and entries[0].path not in inserted:
            self.furthest = max(self.furthest, entries[0].seq)
        return Step(self, name, kind, entries)

    def note(self, name: str, make: Callable[[], Any]) -> Any:
        """A value that is read once and then replayed. Code may add and drop these freely."""
        step = self.step(self.unique(name), "value")
        entry = step.entries[0] if step.entries else step.write("note", output=make())
        return entry.data["output"]


class Step:
    """One call at one path, with the entries written for it so far."""

    def __init__(self, scope: Scope, name: str, kind: StepType, entries: list[Entry]) -> None:
        self.scope = scope
        self.execution = scope.execution
        self.name = name
        self.kind = kind
        self.entries = entries
        self.path = f"{scope.path}/{name}" if scope.path else name
        self.inherited = scope.inherited
        self.fingerprint: str | None = None
        self.marks: Marks = {}  # these go into the outcome's entry
        self.intent: Started = {}  # and this into the entry with which it starts
        self.on_write: Callable[[Entry], None] | None = None
        self.shared = False  # the outcome joins the session's conversation
        self.state_to_save: Callable[[], None] | None = None
        self.caller: Any = None  # the agent whose model made this call
        self.memo: dict[str, Any] = {}  # what layers have worked out about the call; it is not stored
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
    def idempotency_key(self) -> str:
        """Its own, unless it tries again what an earlier call tried."""
        tries = (e.data for e in reversed(self.entries) if e.data.get("fingerprint") == self.fingerprint)
        taken_over = self.intent.get("key") or next((data["key"] for data in tries if "key" in data), None)
        return taken_over or digest(self.execution.run.id, self.path, self.fingerprint, length=32)

    def count(self, kind: EntryKind) -> int:
        return sum(entry.kind == kind for entry in self.entries)

    def _latest(self, *kinds: EntryKind) -> Entry | None:
        for entry in reversed(self.entries):
            if entry.kind in kinds:
                return entry
            if entry.kind == "retry":  # it wipes the slate
                break
        return None

    def write(self, kind: EntryKind, /, *, shared: bool = False, **data: Unpack[Data]) -> Entry:
        if self.fingerprint is not None and kind in ("started", "request", "retry"):
            data["fingerprint"] = self.fingerprint
        if "output" in data and kind != "note" and (self.inherited.holds_text or self.inherited.is_helper):
            data["withheld"] = True
        entry = self.execution.write(self.scope.path, self.name, kind, {"type": self.kind, **data}, shared)
        self.entries.append(entry)
        for observe in (self.scope.on_write, self.on_write):
            if observe is not None:
                observe(entry)
        return entry

    def start(self, **data: Unpack[Started]) -> None:
        if self.by_model and not self.count("started"):
            for meter in self.scope.inherited.meters:
                meter.check_tool_call()
            for meter in self.scope.inherited.meters:
                meter.usage += Usage(tool_calls=1)
        self.write("started", **(data | self.intent))

    def assign(self, assignee: str) -> None:
        """Whatever has to be settled about this step, or inside it, is for this person or role."""
        run = self.execution.run
        run.learn(assignees=run.facts.get("assignees", {}) | {_NUMBERS.sub("", self.path): assignee})

    def assignee(self, *paths: str) -> str | None:
        """Of this step; or else of a step at, above or inside one of these paths or its own."""
        own = (entry.data.get("assignee") for entry in reversed(self.entries))
        known = self.execution.run.facts.get("assignees", {}).items()
        places = (_NUMBERS.sub("", path) for path in (*paths, self.path))
        near = (who for at in places for other, who in known if is_under(at, other) or is_under(other, at))
        return next(filter(None, own), None) or next(near, None)

    def aside(self, label: str, kind: StepType = "check", *, helper: bool = False) -> "Step":
        """A step that stands beside this one, such as a guardrail's verdict. Code may add and drop these."""
        name = f"{self.name}~{label.replace('/', '_')}"
        if name not in self._asides:
            self._asides[name] = Step(self.scope, name, kind, self.scope.unvisited.pop(name, []))
        aside = self._asides[name]
        aside.inherited = self.inherited.for_helper() if helper else self.inherited
        return aside

    def save_state(self) -> None:
        """Write what the step changed in the session's state, so that it commits with the result."""
        save, self.state_to_save = self.state_to_save, None
        if save is not None:
            save()

    def finish(self, output: Any) -> Entry:
        return self.write("finished", shared=self.shared, output=output, **self.marks)

    def fail(self, error: Exception) -> Entry:
        return self.write("failed", shared=self.shared, error=failures.record(error, self.path), **self.marks)

    async def enter(self, **data: Unpack[Started]) -> Scope:
        """Open this step as a scope for steps of its own."""
        entries = []
        if self.count("started"):
            await self.execution.journal.committed()
            entries = await self.execution.store.entries(self.execution.run.id, self.path)
        if self.started is None:
            self.start(**data)
        self.inner = Scope(self.execution, self.path, entries, self.inherited, self)
        return self.inner
