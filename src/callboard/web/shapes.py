"""What the API takes and gives. Replies are plain dicts, so that a long one costs no validation."""

import base64
from typing import Annotated, Any, Generic, Literal, NotRequired, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from starlette.responses import JSONResponse
from typing_extensions import TypedDict

from callboard.base.errors import CallboardError
from callboard.base.values import dumps
from callboard.journal.entries import EffectStatus, Status
from callboard.sop import Transition
from callboard.web.identity import Right

T = TypeVar("T")
Name = Annotated[str, StringConstraints(min_length=1, max_length=2000, pattern=r"^[^\x00]+$")]
Schema = dict[str, Any]
Wait = Literal["user", "staff", "colleague", "event", "timer", "other"]
Cause = Literal["model", "error", "blocked", "rejected", "expired", "budget", "limit"]
RequestStatus = Literal["open", "answered", "expired", "withdrawn"]
HistoryOrder = Literal["newest", "updated"]


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return dumps(content).encode()


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Upload(Body):
    name: Name
    content: str = Field(description="Base64.")

    def decoded(self) -> tuple[str, bytes]:
        try:
            return self.name, base64.b64decode(self.content, validate=True)
        except ValueError:
            raise CallboardError(f"The content of {self.name} is not base64.") from None


class NewRun(Body):
    input: Any = None
    session: Name | None = Field(None, description="Leave it out to begin a new one.")
    user: Name | None = Field(None, description="Whom the run is for. Only an admin may name another.")
    files: list[Upload] = []
    reply_to: Name | None = Field(None, description="The question that it answers. A stale one gets 409.")


class NewMessage(Body):
    text: str = Field(min_length=1)


class NewAnswer(Body):
    value: Any = Field(description="It must fit the request's schema.")
    reason: str | None = None
    all: bool = Field(False, description="Also answer for each run that diverged in the same way.")


class NewAssignee(Body):
    assignee: Name
    reason: str | None = None


class Cancellation(Body):
    undo: bool = Field(False, description="Take its effects back, newest first. Only an admin may.")
    reason: str | None = None


class Limits(Body):
    """Each is for the whole run. One that is left out stays as it is, and null lifts it."""

    model_calls: int | None = Field(None, ge=0)
    tool_calls: int | None = Field(None, ge=0)
    tokens: int | None = Field(None, ge=0)
    cost: float | None = Field(None, ge=0, allow_inf_nan=False)
    seconds: float | None = Field(None, ge=0, allow_inf_nan=False)


class Resumption(Body):
    budget: Limits | None = None
    retry: bool = Field(False, description="Run each function that raised again, without asking.")


class NewEvent(Body):
    event: Name
    fields: dict[str, Any] = {}
    files: list[Upload] = []
    move: int | None = Field(None, description="The case's `move` as you saw it. A later one refuses this.")


class NewFork(Body):
    """Give at most one of input, output and answer. With none, the step is simply taken again."""

    path: Name
    input: Any = None
    output: Any = None
    answer: Any = None
    dry_run: bool = False


class Health(TypedDict):
    status: Literal["ok"]


class Listing(TypedDict, Generic[T]):
    items: list[T]


class Page(Listing[T], Generic[T]):
    next: Annotated[str | None, Field(description="The cursor of the next page, if there may be one.")]


class App(TypedDict):
    name: str
    kind: str
    description: str
    input_schema: Annotated[Schema | None, Field(description="Null if the app takes text.")]
    has_cases: bool
    hands_over: bool


class Me(TypedDict):
    name: str
    roles: list[str]
    can: list[Right]
    tokens: bool
    app: App
    max_body_bytes: int
    version: str


class Usage(TypedDict):
    """Null means unknown, never zero. The cost is in US dollars."""

    model_calls: int
    tool_calls: int
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int
    reasoning_tokens: int
    cost: float | None


class Vote(TypedDict):
    assignee: str
    by: str | None
    value: Any
    reason: str | None
    at: float


class Votes(TypedDict):
    need: int
    of: int
    cast: list[Vote]
    requests: Annotated[list[str], Field(description="The ids of those that are still open.")]


class Request(TypedDict):
    id: str
    kind: str
    title: str
    payload: Any
    schema: Schema
    run_id: str
    path: str
    created_at: float
    for_user: bool
    deadline: float | None
    assignee: str | None
    said_since: list[str]
    votes: Votes | None
    can_answer: bool
    # For staff, in the inbox and on a request's own page.
    user: NotRequired[str | None]
    about: NotRequired[Annotated[str, Field(description="The title of its run.")]]
    amount: NotRequired[Annotated[dict[str, float], Field(description="What is at stake, by its field.")]]
    late_at: NotRequired[Annotated[float | None, Field(description="Its first deadline.")]]
    can_edit: NotRequired[bool]
    forked_from: NotRequired[str | None]


class Effect(TypedDict):
    """A customer is shown only `tool`, `time`, `status` and `confirmed`, and only once the call is made."""

    tool: str
    time: float
    status: EffectStatus
    arguments: NotRequired[Any]
    result: NotRequired[Any]
    error: NotRequired[str | None]
    path: NotRequired[str]
    confirmed: NotRequired[Annotated[str, Field(description="The question to which the user said yes.")]]


class Run(TypedDict):
    """In a list, `requests` and `effects` are empty, and `input` and a long `output` are one line."""

    id: str
    session: str
    user: str | None
    status: Status
    title: str
    input: NotRequired[str]
    output: Any
    reason: str | None
    usage: Usage | None
    created_at: float
    updated_at: float
    seq: int
    state: str | None
    state_since: float | None
    overdue: bool
    data: NotRequired[Any]
    due_at: float | None
    parent: str | None
    said: NotRequired[list[str]]
    handed_over: NotRequired[bool]
    waits_for: NotRequired[Wait]
    cause: NotRequired[Annotated[Cause, Field(description="Why it failed or stopped.")]]
    can_retry: NotRequired[bool]
    budget: NotRequired[dict[str, float | None]]
    seconds: NotRequired[Annotated[float, Field(description="Of work, as its budget counts them.")]]
    requests: list[Request]
    effects: list[Effect]


class Decision(TypedDict):
    """A request, and the answer that closed it."""

    id: str
    kind: str
    title: str
    payload: Any
    value: Any
    by: str | None
    at: float
    reason: str | None
    expired: str | None


class Passing(TypedDict):
    how: Literal["reminded", "escalated", "reassigned"]
    at: float
    was: str | None
    assignee: str | None
    by: str | None
    reason: str | None


class RequestDetail(TypedDict):
    request: Request
    status: RequestStatus
    answer: Decision | None
    passings: list[Passing]
    decisions: Annotated[list[Decision], Field(description="Of the run's other requests, oldest first.")]
    run: Run
    conversation: Annotated[str, Field(description="It changes whenever the session's history does.")]


class Attached(TypedDict):
    name: str
    id: Annotated[str | None, Field(description="Of the artifact, if it is kept as one.")]


class Session(TypedDict):
    id: str
    user: str | None
    updated_at: float
    title: str
    status: Status


class MessageEvent(TypedDict):
    """A whole message. It replaces the text events of the same path."""

    kind: Literal["message"]
    seq: int
    at: float
    path: str
    role: Literal["user", "assistant"]
    agent: str | None
    text: str
    value: NotRequired[Any]
    files: NotRequired[list[Attached]]
    by: NotRequired[Annotated[str, Field(description="The member of staff who wrote it.")]]


class StepEvent(TypedDict):
    kind: Literal["step"]
    seq: int
    at: float
    path: str
    name: str
    type: str
    status: str
    input: NotRequired[Any]
    output: NotRequired[Any]
    error: NotRequired[str]


class Exchange(TypedDict):
    run: Run
    events: list[MessageEvent | StepEvent]


class Cost(TypedDict):
    agent: str
    model: str
    usage: Usage


class Costs(TypedDict):
    runs: int
    items: list[Cost]


class Step(TypedDict):
    path: str
    name: str
    type: str
    parent: Annotated[int, Field(description="An index into the steps, or -1.")]
    status: str
    began: float
    seconds: float | None
    rule: NotRequired[Annotated[str, Field(description="The rule that refused it.")]]
    agent: NotRequired[str]
    model: NotRequired[str]
    input_tokens: NotRequired[int | None]
    output_tokens: NotRequired[int | None]
    cost: NotRequired[float | None]


class Origin(TypedDict):
    run_id: str
    path: str


class Steps(TypedDict):
    run: Run
    input: Any
    forked_from: Origin | None
    forks: list[Origin]
    costs: list[Cost]
    children: list[str]
    complete: bool
    steps: list[Step]


class Message(TypedDict):
    role: str
    text: str
    calls: list[dict[str, Any]]
    files: list[str]


class Prompt(TypedDict):
    system: str
    messages: list[Message]
    tools: list[dict[str, Any]]
    output_schema: Schema | None


class StepDetail(TypedDict):
    path: str
    name: str
    type: str
    status: str
    began: float
    seconds: float | None
    agent: str | None
    model: str | None
    usage: Usage | None
    input: Any
    output: Any
    error: str | None
    rule: str | None
    thought: str | None
    reply: Message | None
    prompt: Prompt | None
    requests: list[dict[str, Any]]
    editable: list[str]


class Repeat(TypedDict):
    """`run_id` and `status` are left out for a call that the forked run itself has made."""

    path: str
    name: str
    input: Any
    run_id: NotRequired[str]
    status: NotRequired[EffectStatus | Literal["possible"]]


class ForkForm(TypedDict):
    value: Any
    schema: Schema


class Fork(TypedDict):
    run: Run | None
    repeats: list[Repeat]


class GraphNode(TypedDict):
    id: str
    name: str
    kind: str
    parent: str | None
    frame: bool
    note: str
    status: str | None
    visits: int
    steps: list[str]


class GraphEdge(TypedDict):
    source: str
    target: str
    label: str
    taken: bool


class Graph(TypedDict):
    nodes: list[GraphNode]
    edges: list[GraphEdge]


class StateCount(TypedDict):
    state: str
    count: int
    final: bool


class Case(TypedDict):
    run: Run
    data: Any
    move: int | None
    audit: list[Transition]
    events: dict[str, Schema]


class Preview(TypedDict):
    text: Annotated[str | None, Field(description="Null if the file is not text.")]
    complete: bool
