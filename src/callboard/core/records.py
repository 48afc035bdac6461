"""The rows that a store keeps."""

from dataclasses import dataclass, field
from typing import Any, Literal

from callboard.core.budget import Budget
from callboard.core.usage import Usage

Status = Literal["running", "waiting", "done", "stopped", "failed", "cancelled"]


@dataclass(frozen=True, slots=True)
class Entry:
    """One line of a run's journal. It is written once and never changed."""

    run_id: str
    seq: int
    scope: str  # the path of the node that took the step
    name: str  # the step's name inside that scope; "" for the run's own entries
    kind: str
    at: float
    data: dict[str, Any]
    position: int | None = None  # its place in the session's conversation, if it has one

    @property
    def path(self) -> str:
        return f"{self.scope}/{self.name}" if self.scope else self.name


@dataclass(slots=True)
class Run:
    """Where a run stands: a summary of its journal, kept in step with it."""

    id: str
    app: str
    session: str
    root: str
    created_at: float
    updated_at: float
    user: str | None = None
    status: Status = "running"
    output: Any = None
    reason: str | None = None
    usage: Usage = field(default_factory=Usage)
    budget: Budget = field(default_factory=Budget)
    seq: int = 1  # of its last entry; the first holds its input
    history: int | None = None  # how long the session's conversation was when the run began
    resumed_at: int = 0  # its last entry when it had stopped or failed, and someone chose to resume it
    horizon: int = 0  # the conversation up to here had been trimmed away by then
    seconds: float = 0.0  # of work
    meters: dict[str, Any] = field(default_factory=dict)  # what unfinished nodes with budgets have spent
    due_at: float | None = 0.0  # when it next needs a driver; a running run always does
    inbox: int = 0  # counts what has been sent to it from outside
    cancelling: bool = False
    state: str | None = None  # of the procedure at its root
    state_since: float | None = None
    cases: dict[str, Any] = field(default_factory=dict)  # by path, each unfinished procedure's snapshot
    notices: dict[str, Any] = field(default_factory=dict)  # those that have yet to be delivered
    forked_from: list[str] = field(default_factory=list)  # the runs that its journal began as a copy of
    parent: str | None = None  # the run whose fan-out this one is a part of


@dataclass(frozen=True, slots=True)
class Request:
    """Something that a run waits for a person to decide. The answer must fit `schema`."""

    id: str
    kind: str  # "approval", "question", "correction", "tie_break", "unknown_outcome" or "diverged"
    title: str
    payload: Any
    schema: dict[str, Any]
    run_id: str
    path: str
    created_at: float
    for_user: bool = False  # the session's next message answers it
    deadline: float | None = None
    assignee: str | None = None  # a person's name, or a role


@dataclass(frozen=True, slots=True)
class Artifact:
    """A reference to a file that is stored with a run."""

    id: str
    name: str
    media_type: str
    size: int


@dataclass(frozen=True, slots=True)
class Answer:
    value: Any
    at: float
    by: str | None = None
    reason: str | None = None
    expired: str | None = None  # "reject" or "default", if the deadline answered and not a person


@dataclass(slots=True)
class Lease:
    """The right to write to one session and its runs, until someone takes a later epoch."""

    app: str
    session: str
    epoch: int
    is_given_up: bool = False  # by a commit, so that there is nothing left to release


@dataclass(slots=True)
class Changes:
    """What one transaction writes for a run."""

    entries: list[Entry] = field(default_factory=list)
    state: dict[str, str | None] = field(default_factory=dict)  # JSON text; None deletes the key
    opened: list[Request] = field(default_factory=list)
    taken: list[str] = field(default_factory=list)  # requests whose answers are now in the journal
    waits_for: frozenset[str] | None = None  # when the run comes to rest: withdraw its other requests
    is_last: bool = False  # give up the lease too
