"""The rows that a store keeps beside the journal's entries."""

import re
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack

from callboard.base.values import as_text, clip, dumps
from callboard.journal.budget import Budget, Usage
from callboard.journal.entries import EffectStatus, Entry, Failure, Status

_BRANCH = re.compile(r"chat_[0-9a-f]{24}~[0-9a-f]{16}")
LOANS = "~loans"  # in a run's meters: by child run, what it was lent of the budget and has spent


def trunk_of(session: str) -> str:
    """Sessions named `chat_TRUNK~BRANCH` share their effects. Any other is its own trunk."""
    return session.partition("~")[0] if "~" in session and _BRANCH.fullmatch(session) else session


class Facts(TypedDict, total=False):
    """What few runs need to remember."""

    said: list[str]  # to the user, on the way, since they last spoke
    by: str  # the member of staff who wrote its input
    redacts: list[str]  # what its app redacts before storing; "*" where only the app's code can tell
    handed_back: int  # how many messages the user had sent when a hand-over ended
    passed_on: str  # the hand-over, begun while it waited its turn, of which its input became a message
    guarded: bool  # it has proposed a guarded effect
    doubts: bool  # one of its effects has been in doubt
    renamed: dict[str, dict[str, str]]  # by scope: for each new name of a step, its name in the journal
    displaced: dict[str, list[Any]]  # by path: the entry up to which the code has left it, and its heir
    inserted: list[str]  # the paths of steps that new code began while it had older ones yet to replay
    undone: dict[str, int]  # by path: the entry before which its effects were undone
    state_seen: list[list[int]]  # each entry after which it took up a version of the state that others wrote
    assignees: dict[str, str]  # by path, without its numbers: who was to approve what happens there
    branched: bool  # it is the last of the copies with which a branch of a chat begins
    forked_at: int  # its last entry that is a copy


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
    facts: Facts = field(default_factory=lambda: Facts())

    def learn(self, **facts: Unpack[Facts]) -> None:
        self.facts = self.facts | facts  # anew, since a commit reads the old on another thread

    @property
    def child_ids(self) -> list[str]:
        """The parts of its fan-outs whose results it has yet to join."""
        return list(self.meters.get(LOANS, ()))

    @property
    def lease_name(self) -> str:
        """A child writes nothing that its session shares, so it has a lease of its own."""
        return f"{self.session}/{self.id}" if self.parent else self.session


@dataclass(frozen=True, slots=True)
class Request:
    """Something that a run waits for a person to decide. The answer must fit `schema`."""

    id: str
    kind: str  # such as "approval", "question", "confirmation", "hand_over" or "unknown_outcome"
    title: str
    payload: Any
    schema: dict[str, Any]
    run_id: str
    path: str
    created_at: float
    for_user: bool = False  # the session's next message answers it
    deadline: float | None = None
    assignee: str | None = None  # a person's name, or a role
    said_since: list[str] = field(default_factory=list)  # by the user, in messages that the run has not seen
    votes: dict[str, Any] | None = None  # where several are asked: `need`, `of`, `cast` and open `requests`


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
class EffectRecord:
    """Where one call of a function stands. `journal.effects` reads it from entries; a store indexes it."""

    run_id: str
    path: str
    tool: str
    attempt: int  # the entry with which its latest try began, or else its first
    status: EffectStatus = "waiting"
    scope: str = ""
    function: str = ""  # its name in Python
    variant: str = ""
    arguments: Any = None
    identity: str = ""  # a digest of the arguments that count
    proposed: str = ""  # the same, before an approver edited them
    fingerprint: str | None = None
    key: str = ""  # for idempotency
    claims: list[str] = field(default_factory=list)
    result: Any = None
    reply: str | None = None
    error: Failure | None = None
    time: float = 0.0
    seq: int = 0  # the entry that gave it its status
    tries: int = 0
    home: list[Any] | None = None  # the path and entry at which changed code has taken it over
    guarded: bool = False
    repeatable: bool = False
    undoable: bool = False
    withheld: bool = False  # no guardrail had passed its result
    unmade: bool = False  # a person said that it did not happen
    may_retry: bool = False  # and that it is to be made again
    is_presumed: bool = False  # to be guarded
    follows: bool = False  # an earlier try may have taken effect
    is_superseded: bool = False  # a later call has tried again under its key, and speaks for both
    is_lent: bool = False  # its `home` is a call that is not equal to it
    is_settled: bool = False  # by a person or a late result, outside its own step
    is_late: bool = False  # and no call has been given that result yet
    is_stated: bool = False  # by a `settled` entry, which the step's outcome does not overrule
    is_closed: bool = False  # it is over, and its step may be taken afresh
    is_echo: bool = False  # only an answer to a model that repeated itself
    assignee: str | None = None  # who was to approve it
    verdict: dict[str, Any] | None = None  # the `Answer` that settled it, where no request asked
    number: int = 0  # in the store, higher than that of any record written before it

    @property
    def is_effect(self) -> bool:
        return not self.is_echo and (self.guarded or (self.tries > 0 and not self.repeatable))

    @property
    def call(self) -> str:
        pairs = self.arguments.items() if isinstance(self.arguments, dict) else None
        shown = as_text(self.arguments) if pairs is None else ", ".join(f"{k}={dumps(v)}" for k, v in pairs)
        return f"{self.tool}({clip(shown, 200)})"

    def settle_as(self, other: "EffectRecord") -> None:
        self.status, self.result, self.error, self.time = other.status, other.result, other.error, other.time
        for name in ("unmade", "may_retry", "is_settled", "is_late", "is_superseded", "withheld"):
            setattr(self, name, getattr(other, name))

    def lapse(self, run_status: Status, cancelling: bool) -> None:
        """A run that has come to rest leaves no entry for the calls that it leaves open."""
        if self.status == "waiting" and (cancelling or run_status not in ("running", "waiting")):
            self.status = "declined"
        elif self.status == "running" and run_status != "running":
            self.status = "in_doubt"


@dataclass(frozen=True, slots=True)
class Overwrite:
    """How to take one write to the state back, for a fork."""

    version: int  # of the session's state, after the write
    key: str
    run_id: str
    seq: int  # the run's last entry before it
    path: str
    patch: str  # JSON that turns the new text into the old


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
    withdrawn: list[str] = field(default_factory=list)  # unless answered. An ending withdraws them all
    is_last: bool = False  # give up the lease too
    overwrites: list[Overwrite] = field(default_factory=list)
    effects: list[tuple[EffectRecord, bool]] = field(default_factory=list)  # each with whether to keep it
