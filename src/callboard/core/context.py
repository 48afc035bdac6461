"""What user code is handed: the run's facts, its state, and for orchestration the means to act."""

import asyncio
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, Generic, Literal, NoReturn, Protocol

from typing_extensions import TypeVar

from callboard.base.errors import CallboardError, Unwind
from callboard.base.fields import Proposal
from callboard.base.options import Duration, seconds
from callboard.base.signature import BaseContext
from callboard.base.values import jsonable, native
from callboard.core import artifacts, recovery
from callboard.core.node import Node, perform
from callboard.core.parallel import Map, OnError, Parallel
from callboard.core.requests import Assign
from callboard.core.state import CUSTOMER, PINNED, State
from callboard.core.step import Scope, Step
from callboard.core.waits import Approve, Ask, BreakTie, Correct, Decision, Sleep
from callboard.journal.effects import Effect
from callboard.journal.records import Artifact
from callboard.journal.views import user_messages

Deps = TypeVar("Deps", default=Any)
T = TypeVar("T", default=Any)
Target = Node | Callable[..., Any]


class Surroundings(Protocol):
    """What the nearest enclosing workflow lets a step, and everything inside that step, read."""

    def input(self) -> Any: ...
    def outputs(self) -> Mapping[str, Any]: ...


surroundings: ContextVar[Surroundings] = ContextVar("surroundings")


class Call(Coroutine[Any, Any, T]):
    """A step that has not been taken yet. Await it, or hand it to `ctx.parallel`."""

    def __init__(self, context: "Context[Any]", node: Node, input: Any) -> None:
        self.context, self.node, self.input = context, node, input
        context._unused.add(self)

    def __await__(self) -> Generator[Any, None, T]:
        return self.context._take(self).__await__()

    # It passes for a coroutine only so that handing it to asyncio gets our explanation, not a TypeError.
    def send(self, value: Any) -> NoReturn:
        raise _foreign_task(self.node.name)

    def throw(self, error: Any, *_: Any) -> NoReturn:
        raise error

    def close(self) -> None:
        pass


class Context(BaseContext, Generic[Deps]):
    """Annotate a parameter with `Context` to receive one; `Context[MyDeps]` also types `deps`."""

    def __init__(self, step: Step, scope: Scope | None = None) -> None:
        self._step = step
        self._scope = scope
        self._execution = step.execution
        self._task = asyncio.current_task()
        self._unused: set[Call[Any]] = set()
        self._unsaid: list[Call[None]] = []
        self._unwinding: BaseException | None = None
        self._note: Callable[[str, Callable[[], Any]], Any] = scope.note if scope else _unrecorded
        self._state: State | None = None

    @property
    def state(self) -> State:
        """The session's state: JSON values, saved together with this step's result."""
        if self._state is None:
            self._state = State(self._execution.state, self._note, self.run_id, self._step.path)
        return self._state

    @property
    def deps(self) -> Deps:
        """Whatever the application gave as `Runner(deps=)`. It is never stored."""
        return self._execution.services.deps  # type: ignore[no-any-return]

    @property
    def user(self) -> str | None:
        return self._execution.run.user

    @property
    def customer(self) -> Any:
        """What a tool with `signs_in=True` returned. None until then."""
        stored = self._note("customer", lambda: self._execution.state.get(CUSTOMER))
        return self._execution.services.lent.customer(self._step, stored)

    @property
    def session(self) -> str:
        return self._execution.run.session

    @property
    def run_id(self) -> str:
        return self._execution.run.id

    @property
    def idempotency_key(self) -> str:
        """The same on every try at this effect, and on no other. Give it to the service that you call."""
        if self._step.kind == "tool":
            self._step.marks["guarded"] = True
        return self._step.idempotency_key

    @property
    def user_messages(self) -> tuple[str, ...]:
        """What the user has said to the session's agents, oldest first."""
        messages = user_messages(self._execution.conversation)
        return messages[: self._note("user messages", lambda: len(messages))]

    @property
    def input(self) -> Any:
        """Inside a workflow: what the workflow was given."""
        return _surroundings("input").input()

    @property
    def outputs(self) -> Mapping[str, Any]:
        """Inside a workflow: by name, the latest output of each step on the way to this one."""
        return _surroundings("outputs").outputs()

    def calls(self, name: str | None = None, /, **arguments: Any) -> list[Effect]:
        """The session's finished calls that match, reads included, oldest first."""
        name = name or arguments.pop("name", None)  # after a tool's name, `name` is one of its arguments
        found = self._note("calls", lambda: self._execution.services.lent.calls(self._step, name, arguments))
        return [Effect(**fields) for fields in found]

    def say(self, text: str) -> Call[None]:
        """Tell the user something, and go on. Awaited or not, it is said before the next step."""
        self._orchestrating("say")
        self._unsaid.append(said := Call[None](self, self._execution.services.lent.say, str(text)))
        return said

    def pin(self, fact: str) -> None:
        """Put a fact in every later prompt of the session, whatever is trimmed or summarised."""
        self.state.apply(PINNED, lambda facts: facts if fact in facts else [*facts, fact], [])

    def unpin(self, fact: str) -> None:
        self.state.apply(PINNED, lambda facts: [kept for kept in facts if kept != fact], [])

    def now(self) -> datetime:
        """The time in UTC. A replay gets the time that the first pass got."""
        return datetime.fromtimestamp(self._note("now", self._execution.now), UTC)

    def call(self, target: Target, /, *args: Any, **kwargs: Any) -> Call:
        """Run a function, tool, agent or other node as one step."""
        self._orchestrating("call")
        node = _as_node(target)
        return Call(self, node, node.bind(args, kwargs))

    def parallel(self, *calls: Call[Any], on_error: OnError = "stop") -> Call[list[Any]]:
        """Take several steps at once, as in `ctx.parallel(ctx.call(a), ctx.call(b))`. Results keep order.

        With `on_error="collect"`, a step that fails leaves its exception in place of its result.
        """
        self._orchestrating("parallel")
        for call in calls:
            if not isinstance(call, Call):
                raise CallboardError(f"ctx.parallel takes calls such as ctx.call(f, x), not {call!r}.")
            self._use(call)
        return Call(self, Parallel(on_error), [(call.node, call.input) for call in calls])

    def map(
        self, target: Target, items: Iterable[Any], *, concurrency: int = 100, on_error: OnError = "stop"
    ) -> Call[list[Any]]:
        """Run one node on each item, at most `concurrency` at a time. Otherwise it is like `parallel`."""
        self._orchestrating("map")
        if isinstance(items, set | frozenset):
            raise CallboardError(
                "ctx.map needs items in a fixed order, and a set has none. Use sorted(items)."
            )
        each = Map(_as_node(target), concurrency, on_error)
        return Call(self, each, [each.branch(item) for item in items])

    def ask(
        self,
        title: str,
        answer_type: Any = str,
        *,
        choices: Iterable[Any] | None = None,
        payload: Any = None,
        assign: Assign | None = None,
        for_user: bool = False,
    ) -> Call:
        """Wait for a person's answer, of the given type or among `choices`; `bool` makes it an approval.

        The request goes to the inbox. With `for_user`, the session's next message answers it too.
        """
        self._orchestrating("ask")
        if choices is not None:
            answer_type = Literal[tuple(native(_listed(choices, "choices")))]
        if for_user and answer_type is not str:
            raise CallboardError("A user's message is text, so ctx.ask(for_user=True) can only ask for str.")
        question = Ask(str(title), answer_type, assign, for_user)
        return Call(self, question, jsonable(payload, "The payload of ctx.ask"))

    def approve(
        self, title: str, proposal: Any = None, proposal_type: Any = None, *, assign: Assign | None = None
    ) -> Call[Decision]:
        """Wait for a person to approve, edit or reject a proposal. An edit must fit its type."""
        self._orchestrating("approve")
        given = Proposal(proposal, proposal_type, "The proposal")
        return Call(self, Approve(str(title), given, assign), {"proposal": given.shown})

    def correct(
        self, title: str, draft: T, draft_type: Any = None, *, assign: Assign | None = None
    ) -> Call[T]:
        """Wait for a person's version of a draft. Raises `Rejected` if they throw it out."""
        self._orchestrating("correct")
        given = Proposal(draft, draft_type, "The draft")
        return Call(self, Correct(str(title), given, assign), {"draft": given.shown})

    def break_tie(self, title: str, candidates: Iterable[T], *, assign: Assign | None = None) -> Call[T]:
        """Wait for a person to pick one of several conflicting answers."""
        self._orchestrating("break_tie")
        listed = _listed(candidates, "candidates")
        payload = {"candidates": jsonable(listed, "A candidate")}
        return Call(self, BreakTie(str(title), listed, assign), payload)

    async def save_artifact(self, name: str, content: bytes | str, media_type: str | None = None) -> Artifact:
        """Store a file with the run, and return a small reference to it."""
        return await artifacts.save(self._execution, name, content, media_type)

    async def read_artifact(self, artifact: Artifact | str) -> bytes:
        """The content of any artifact of this session, by its reference or id."""
        return await artifacts.read(self._execution, artifact)

    async def artifacts(self) -> list[Artifact]:
        """Those attached to this run, or saved by it so far."""
        found = jsonable(await self._execution.store.artifacts(self.run_id), "An artifact")
        return [Artifact(**fields) for fields in self._note("artifacts", lambda: found)]

    def sleep(self, duration: Duration) -> Call[None]:
        """Wait, in seconds or as in "2h". The run parks, and goes on when a process serves the store."""
        self._orchestrating("sleep")
        return Call(self, Sleep(), seconds(duration, or_zero=True))

    def undo(self) -> Call[str | None]:
        """Undo this node's finished effects, nested ones too, newest first. It tells of any that raised."""
        self._orchestrating("undo")
        return Call(self, self._execution.services.lent.undo, self._step.path)

    def stop(self, reason: str, output: Any = None) -> NoReturn:
        """Give up. As the root, the run is `stopped` with this output; anywhere else, this step fails."""
        self._orchestrating("stop")
        self._raise_if_unwinding()
        self._save_state()
        recovery.stop(self._step, reason, output)

    def _orchestrating(self, method: str) -> Scope:
        if self._scope is None:
            raise CallboardError(
                f"ctx.{method} cannot be used in {self._step.name!r}: a plain function is a single effect, "
                "which cannot wait or call other nodes. Make it an async function marked @node."
            )
        if asyncio.current_task() is not self._task:
            raise _foreign_task(f"ctx.{method}")
        return self._scope

    def _use(self, call: Call[Any]) -> None:
        if call not in self._unused:
            raise CallboardError(f"This call to {call.node.name} was already made. Make a new ctx.call.")
        self._unused.remove(call)

    async def _take(self, call: Call[T]) -> T:
        scope = self._orchestrating("call")
        self._raise_if_unwinding()
        await self._say_all(until=call)
        self._use(call)
        self._save_state()
        step = scope.step(scope.unique(call.node.name), call.node.kind)
        if isinstance(call.node, Parallel):
            recovery.reopen_collected(step)
        try:
            result: T = await perform(call.node, step, call.input, lambda: recovery.check_skipped(scope))
        except (Unwind, asyncio.CancelledError) as signal:
            self._unwinding = signal
            raise
        return result

    async def _say_all(self, until: Call[Any] | None = None) -> None:
        while self._unsaid and (said := self._unsaid[0]) is not until:
            if said in self._unused:
                await said
            self._unsaid = [other for other in self._unsaid if other is not said]

    def _raise_if_unwinding(self) -> None:
        # A `finally` block or a bare `except` must not act, or end the node, merely because the run parks.
        if self._unwinding is not None:
            raise self._unwinding

    def _save_state(self) -> None:
        if (state := self._state) is not None:
            if state._is_dirty():
                self._note("state write", lambda: self._execution.write_state(state._merge(), state._path))
            state._mark_saved()

    def _close(self) -> None:
        """Called when orchestration returns."""
        self._raise_if_unwinding()
        if self._unused:
            raise CallboardError(
                f"The call to {self._unused.pop().node.name} was never awaited, so it did not run."
            )
        recovery.check_skipped(self._orchestrating("call"), remaining=set())
        self._save_state()


def _unrecorded(name: str, read: Callable[[], Any]) -> Any:
    """A plain function is never replayed, so what it reads needs no note."""
    return read()


def _as_node(target: Target) -> Node:
    from callboard.core.function import as_node  # functions receive a Context, so that module imports this

    return as_node(target)


def _listed(options: Iterable[T], what: str) -> list[T]:
    if isinstance(options, str | set | frozenset) or not (listed := list(options)):
        raise CallboardError(f"The {what} must be a list that is not empty, not {options!r}.")
    return listed


def _surroundings(wanted: str) -> Surroundings:
    if (found := surroundings.get(None)) is None:
        raise CallboardError(f"ctx.{wanted} exists only inside a Workflow. Pass the value as an argument.")
    return found


def _foreign_task(what: str) -> CallboardError:
    return CallboardError(
        f"{what} was used from another asyncio task (gather, create_task, wait_for or a TaskGroup), where a "
        "replay could not follow it. Use ctx.parallel or ctx.map, and a tool's timeout= for time limits."
    )
