"""The journal's format: each kind of entry, the keys that it may have, and the types of step.

Stores keep these bytes for good, so a key may be added here, but none may be renamed or change its meaning.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict, get_args

Status = Literal["running", "waiting", "done", "stopped", "failed", "cancelled"]
EffectStatus = Literal["waiting", "running", "in_doubt", "done", "failed", "declined", "undone"]
Role = Literal["user", "assistant", "tool"]
EntryKind = Literal[
    "input", "ended", "note", "started", "finished", "failed", "cancelled", "retry",
    "request", "reminded", "escalated", "answer", "settled",
]  # fmt: skip
StepType = Literal[
    "tool", "node", "agent", "workflow", "sop", "pattern", "plan", "work", "parallel", "model", "message",
    "transfer", "finish", "page", "ask", "sleep", "check", "move", "wait", "value",
]  # fmt: skip

_INTERNAL = "only the runtime reads it, so a trace leaves it out"
_PLACING = "it says where an outcome belongs, so it stays when a fork edits the output"

Failure = TypedDict(
    "Failure",
    {
        "class": str,  # module:name
        "text": str,  # as people and models read it
        "origin": str,  # the path of the step that first raised it
        "message": str,  # str(error), where that is not the text
        "args": list[Any],
        "attributes": dict[str, Any],
        "blocked": bool,  # it is of a subclass of `Blocked`
        "where": str,  # file:line
    },
    total=False,
)


class Terms(TypedDict):
    """An `Assign`. A request holds to the terms that it was opened with."""

    assignee: str | None
    period: float | None  # seconds
    then: Any  # "reject", "remind", {"default": answer} or {"escalate": Terms}
    assignees: NotRequired[list[str]]  # in place of one. Each has a request, in a step beside this one
    need: NotRequired[int]  # how many of them must agree
    working: NotRequired[str]  # the period, where only working time counts
    calendar: NotRequired[dict[str, Any]]
    passed_from: NotRequired[str | None]  # who had it before it was first reassigned


class Input(TypedDict, total=False):
    """A run's first entry."""

    input: Any
    exact: Annotated[Any, _INTERNAL]  # see `base.results.beside`
    by: str | None  # a member of staff, who wrote it in the user's session
    rewritten_by: list[str]  # the guardrails that changed it before it was stored
    forked_from: dict[str, str]  # run_id and path
    forks: list[dict[str, Any]]  # this one's and its originals': run_id, path, edit, by, at, and its last seq
    copy_of: str  # in a fork's session: the earlier run whose conversation this one holds


class Ended(TypedDict, total=False):
    status: Status
    reason: str | None
    by: str | None  # who cancelled it
    effects: list[str]  # in words, those that the conversation would not show otherwise


class OfStep(TypedDict, total=False):
    """Every entry has a type, but for the run's own."""

    type: Annotated[StepType, _INTERNAL, _PLACING]


class Fingerprinted(OfStep, total=False):
    fingerprint: Annotated[str, _INTERNAL]  # a digest of the arguments, by which a replay knows its call


class Started(Fingerprinted, total=False):
    """The intent to act. It is on disk before the act begins."""

    input: Any  # cut short if it is long
    repeatable: Annotated[bool, _INTERNAL]
    helper: Annotated[bool, _INTERNAL]  # it serves a memory or a guardrail, and not the app
    # A function. One without an input is no new try: an earlier one's outcome is being asked for.
    tool: Annotated[str, _INTERNAL]  # its name, where the step has another
    function: Annotated[str, _INTERNAL]  # in Python, where that is another again
    keyed: Annotated[bool, _INTERNAL]  # it may read its idempotency key, and is guarded until that is known
    variant: Annotated[str, _INTERNAL]  # which, where the app has several of one name
    guarded: Annotated[bool, _INTERNAL]
    arguments: Annotated[Any, _INTERNAL]  # whole, where a guarded tool's input is cut short
    key: Annotated[str, _INTERNAL]  # the idempotency key, where it is that of an earlier call
    follows: Annotated[bool, _INTERNAL]  # that call may have taken effect
    claims: Annotated[list[str], _INTERNAL]  # digests of the business keys that it holds
    undoable: Annotated[bool, _INTERNAL]
    exact: Annotated[Any, _INTERNAL]  # each argument as it was, for an undo
    until: float  # of a sleep
    agent: str
    model: str
    # A model call's prompt. Each part is there only if it differs from that of the scope's last call.
    system: Annotated[str, _INTERNAL]
    tools: Annotated[list[dict[str, Any]], _INTERNAL]
    output_schema: Annotated[dict[str, Any] | None, _INTERNAL]
    in_session: Annotated[bool, _INTERNAL]  # its messages are the session's, and not its scope's
    messages: Annotated[list[list[int]], _INTERNAL]  # ranges of the thread's groups; the last has no end
    reminder: Annotated[str, _INTERNAL]  # what memory put before the current turn
    clip: Annotated[int, _INTERNAL]  # the most tokens shown of one result
    # A case.
    sop: str
    version: str  # a digest of its definition
    scale: float  # how many times faster than the clock its timers run
    state: str  # in which it waits
    doing: dict[str, Any]  # what set a move off


class Marks(TypedDict, total=False):
    """What an outcome says besides its output or error. Nodes and layers add these as the step runs."""

    role: Annotated[Role, _PLACING]  # the entry is a message
    call: Annotated[int, _INTERNAL, _PLACING]  # which of its turn's calls this is the result of
    inner: Annotated[bool, _INTERNAL, _PLACING]  # in the conversation, but not for the user's eyes
    reply: str | None  # text for the user that code has worded
    exact: Annotated[Any, _INTERNAL]  # a result for a model, as it was, where code may want it too
    if_rejected: str  # the same, should a person reject the call
    if_blocked: str  # the same, for a call that was refused
    rule: str  # the one of its `allow` rules that refused it
    ask: str  # the same, for a quoted argument that the user has not given
    edited: Any  # the arguments as an approver changed them
    incident: str  # why a fallback or a person gave the output
    to: str  # the agent that now has the conversation
    gives_up: bool  # a task agent's call, which ends it
    handed_back: bool  # the outcome of that agent
    interrupted: bool  # the user replied with something else, which the model is to read last
    interim: str  # text for the user, after which the agent goes on
    user_spoke: bool  # while the agent worked
    scratchpad: dict[str, str]  # a change to it
    effects: list[str]  # in words, those made inside it
    # A function.
    guarded: Annotated[bool, _INTERNAL]  # by its options, or because it read its idempotency key
    arguments: Annotated[Any, _INTERNAL]  # of a guarded call that was refused before anyone was asked
    earlier: str  # it was not made, because of an equal call; this is what the model is told
    repeats: Annotated[list[Any], _INTERNAL]  # the run, path and attempt of that call
    moved_from: list[Any]  # the path and attempt of the call, by older code, whose result it took
    stands_in: bool  # for that call, as a person said, although the two are not equal
    fault: Failure  # why its changes to the state were not saved
    # A model call.
    model: str  # where another answered than was asked
    usage: dict[str, Any]  # the fields of `Usage` that are not zero
    cache_written: int  # how many of its input tokens were written to the provider's cache
    truncated: bool
    steps: Annotated[list[str], _INTERNAL]  # the names of its calls' steps, if not those that it wrote


class Finished(OfStep, Marks, total=False):
    output: Any
    withheld: Annotated[bool, _INTERNAL, _PLACING]  # no guardrail has passed the output yet


class Failed(OfStep, Marks, total=False):
    error: Failure


class Settled(OfStep, total=False):
    """What became of a function itself, where its step's outcome does not say so."""

    effect: EffectStatus
    output: Any
    error: Failure
    unmade: bool  # a person said that it did not happen
    undoes: list[Any]  # the path and attempt of the effect that it has undone
    guarded: Annotated[bool, _INTERNAL]


class Retry(Fingerprinted, total=False):
    """It wipes out the step's earlier start and outcome."""

    edited_input: Any  # a fork begins here, with this input


class Opened(Fingerprinted, total=False):
    """A request is put in the inbox. A reminder or an escalation has only its id and its new terms."""

    id: str
    kind: str
    title: str
    payload: Any
    arguments: Annotated[Any, _INTERNAL]  # of a call, without the defaults that its payload shows
    assignee: str | None
    deadline: float | None
    terms: Terms
    by: str | None  # who reassigned it
    reason: str | None


class Answered(OfStep, total=False):
    id: str
    value: Any
    at: float
    by: str | None
    reason: str | None
    expired: str | None  # "reject" or "default", if the deadline answered
    uncounted: str  # of a vote: "late", "repeated", or "withdrawn" if none came


class Note(Finished, total=False):
    """A value that is read once and then replayed, a message, or a fact about the whole run."""

    synthetic: bool  # it has the user's role, but not their words
    aside: bool  # it opens no new turn
    files: list[dict[str, str]]
    asks: str  # the id of the confirmation whose question it is
    exchange: bool  # part of a hand-over, as it happens
    by: str | None  # the member of staff who wrote it
    void: bool  # later runs of the session do not see this one
    said: list[list[Any]]  # [kind, path, data] for text that another process streams
    changed: dict[str, list[str | None]]  # a child run's state, by key: as it was found, and as it is now


class Data(Input, Ended, Started, Failed, Settled, Retry, Opened, Answered, Note, total=False):
    """The data of an entry of any kind."""


FORMAT: dict[EntryKind, Any] = {
    "input": Input,
    "ended": Ended,
    "note": Note,
    "started": Started,
    "finished": Finished,
    "failed": Failed,
    "cancelled": Finished,  # a model call, with the text that the user had read by then
    "settled": Settled,
    "retry": Retry,
    "request": Opened,
    "reminded": Opened,
    "escalated": Opened,
    "answer": Answered,
}
INTERNAL_KEYS = {key for key, hint in Data.__annotations__.items() if _INTERNAL in get_args(hint)}
PLACING_KEYS = {key for key, hint in Data.__annotations__.items() if _PLACING in get_args(hint)}


class Traits(NamedTuple):
    """What the views of a journal do with a type of step."""

    in_chat: bool = True  # the console shows it to staff, and telemetry counts it as the app's own work
    in_terminal: bool = True  # `callboard run` prints it
    editable: bool = True  # a fork may change its output; where it may not, the output steers the runtime
    counted: bool = True  # an evaluation counts it among the tools that ran


STEP_TYPES: dict[StepType, Traits] = {
    "tool": Traits(),  # a function
    "node": Traits(),  # one marked @node
    "agent": Traits(),
    "workflow": Traits(),
    "sop": Traits(),
    "pattern": Traits(),
    "plan": Traits(),  # one version of a manager's plan
    "work": Traits(),  # carrying it out
    "parallel": Traits(in_chat=False, in_terminal=False, counted=False),
    "model": Traits(in_chat=False, counted=False),
    "message": Traits(in_chat=False, editable=False),
    "transfer": Traits(editable=False),  # of the conversation, to another agent
    "finish": Traits(in_chat=False, in_terminal=False),  # a task agent gives its result
    "page": Traits(in_chat=False),  # of a long result
    "ask": Traits(in_chat=False, in_terminal=False, editable=False),
    "sleep": Traits(in_chat=False, in_terminal=False, editable=False, counted=False),
    "check": Traits(in_chat=False, in_terminal=False, editable=False, counted=False),
    "move": Traits(in_chat=False, editable=False, counted=False),  # of a case
    "wait": Traits(in_chat=False, editable=False, counted=False),  # of a case, in a state
    "value": Traits(in_chat=False),  # a note
}


@dataclass(slots=True)  # a frozen one takes three times as long to make
class Entry:
    """One line of a run's journal. It is written once and never changed."""

    run_id: str
    seq: int
    scope: str  # the path of the node that took the step
    name: str  # the step's name inside that scope; "" for the run's own entries
    kind: EntryKind
    at: float
    data: Data
    position: int | None = None  # its place in the session's conversation, if it has one

    @property
    def path(self) -> str:
        return f"{self.scope}/{self.name}" if self.scope else self.name


def node_name(step: str) -> str:
    """From a step's name or path: `pay` for `desk/turn:2/pay#2`."""
    return step.rpartition("/")[2].partition("#")[0]
