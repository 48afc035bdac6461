"""Nodes, and the one routine that runs any of them or replays it."""

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

from pydantic import ValidationError

from callboard.base.errors import CallboardError, Interrupted, Restart, Stopped
from callboard.base.results import check_keepable, keep, restore
from callboard.base.values import canonical, clip, digest, dumps, explain, jsonable, quick_dumps
from callboard.core import recovery
from callboard.core.step import Step
from callboard.journal import failures
from callboard.journal.entries import StepType

log = logging.getLogger("callboard")
_PREVIEW_LENGTH = 2000
T = TypeVar("T")


class Node(ABC):
    """An immutable definition of something that runs: it takes an input and gives an output.

    The name is public for annotations. Its methods are not: make one with `Agent`, `@node` or a pattern.
    """

    name: str
    description: str = ""
    input_types: Any = Any  # all that its input may hold
    output_type: Any = Any
    kind: StepType  # what traces and events call its steps
    repeatable: bool = False  # doing it twice does no harm
    is_scope: bool = False  # it acts only through steps of its own, so it can always be entered again
    policies: Mapping[type, Any] = MappingProxyType({})  # its settings for layers, each under its class

    def policy(self, kind: type[T]) -> T | None:
        return self.policies.get(kind)

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Validate the arguments of a call made by code, and return them as this node's input."""
        raise NotImplementedError

    def vet(self, input: Any) -> None:  # noqa: B027
        """As a root: refuse a new run's input, by raising. Unlike `bind`, a replay does not ask again."""

    def unbind(self, input: Any) -> Any:
        """The input as one value."""
        return input

    def rebind(self, input: Any, value: Any) -> Any:
        """The input again, from a changed version of what `unbind` gave."""
        return self.bind((value,), {})

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON schema of a call made by a model."""
        raise NotImplementedError

    def parse(self, arguments: dict[str, Any], context: Any) -> Any:
        """Validate the arguments of a call made by a model, and return them as this node's input."""
        raise NotImplementedError

    def identity(self, input: Any) -> Any:
        """The part of the input that must not change between a run and its replay; None if nothing."""
        return input

    def other_identities(self, input: Any) -> Sequence[Any]:
        """Those by which the journal may know the same call."""
        return ()

    @abstractmethod
    async def execute(self, step: Step, input: Any) -> Any:
        """Do the work. Only called for a step that has no outcome yet."""

    def horizon(self, state: Mapping[str, str]) -> int:
        """As a root: the position up to which it will never look at the session's conversation again."""
        return 0

    async def announce(self, step: Step, output: Any) -> None:  # noqa: B027
        """Pass on an output that was given in this node's place, as the node itself would have."""

    def store(self, step: Step, output: Any) -> Any:
        what = f"{self.name} ran, but its result"
        return jsonable(output, what) if step.by_model else keep(output, self.output_type, what)

    def restore(self, stored: Any, input: Any) -> Any:
        return restore(stored, self.output_type)


Next = Callable[[Node, Step, Any], Awaitable[Any]]


class Layer(ABC):
    """One concern round a call, such as a budget or an approval. `policies.pipeline` lists them in order.

    A finished step is replayed without its layers. One that waits passes through them again each time, so
    a layer keeps what must not change in steps of its own: see `Step.aside`.
    """

    policy: type | None = None  # if it is only for nodes that have these settings

    def covers(self, node: Node, step: Step) -> bool:
        return True

    @abstractmethod
    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        """Give the call's output, as a rule from `await next(node, step, input)`; or raise."""


def check_name(name: str) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or set(name) & set("/#~"):
        raise CallboardError(f"{name!r} cannot name a node: use printable text without '/', '#' or '~'.")
    return name


def preview(input: Any) -> Any:
    """An input as traces show it. A replay computes inputs afresh, so a large one need not be kept."""
    picture = canonical(input)
    return picture if len(quick_dumps(picture)) <= _PREVIEW_LENGTH else clip(dumps(picture), _PREVIEW_LENGTH)


async def perform(node: Node, step: Step, input: Any, before: Callable[[], None] | None = None) -> Any:
    """Return the step's recorded outcome, running the node first if there is none."""
    if "input is used" in step.memo:  # see `policies.afresh`
        raise Restart
    if step.entries and "edited_input" in step.entries[0].data:  # a fork begins here
        edited = step.entries[0].data["edited_input"]
        input = node.bind((), edited) if step.kind == "tool" else node.bind((edited,), {})
    identity = None if step.by_model else node.identity(input)  # a model's arguments are recorded already
    if identity is not None:
        step.fingerprint = digest(canonical(identity))
    if step.entries:
        _reconcile(node, step, input)
    cause = None
    while True:
        if step.outcome is None:
            if step.execution.closing:
                raise Interrupted
            if before is not None:
                before()
            cause = await attempt(step, lambda: _stored_output(node, step, input))
        stored = outcome_of(step, cause)
        if stored is not None and not step.inherited.is_helper:
            step.scope.finished.append((step.name, stored))
        try:
            return stored if step.by_model else node.restore(stored, input)
        except ValidationError as error:
            problem = f"The recorded result of {step.path} no longer fits its type ({explain(error)})."
            # A parallel step's branches can speak for themselves.
            if node.kind != "parallel" and (answer := recovery.misfit(step, problem)) != "retry":
                step.write("finished", output=answer["result"], earlier="")
                continue
            step.write("retry")


async def attempt(step: Step, work: Callable[[], Awaitable[Any]]) -> Exception | None:
    """Record what `work` returns or raises as the step's outcome."""
    try:
        output = await work()
        step.save_state()
    except Exception as error:
        log.debug("%s failed", step.path, exc_info=True)
        step.fail(error)
        return error
    step.finish(output)
    return None


def outcome_of(step: Step, cause: Exception | None = None) -> Any:
    outcome = step.outcome
    assert outcome is not None
    if outcome.kind == "failed":
        raise failures.rebuild(outcome.data["error"]) from cause
    if "fault" in outcome.data and outcome.seq > step.execution.resumed_at:
        raise failures.rebuild(outcome.data["fault"])
    return outcome.data["output"]


def _reconcile(node: Node, step: Step, input: Any) -> None:
    if node.repeatable or node.is_scope or node.kind == "tool":
        recovery.reopen_failure(step)
    if step.fingerprint is None:
        return
    recorded = next((e.data["fingerprint"] for e in reversed(step.entries) if "fingerprint" in e.data), None)
    if recorded not in (None, step.fingerprint):
        others = (digest(canonical(other)) for other in node.other_identities(input))
        step.fingerprint = recorded if recorded in others else step.fingerprint
    if not node.is_scope:
        recovery.check_arguments(step, preview(input))
    elif step.started and step.started.data.get("fingerprint") != step.fingerprint:
        step.write("retry")  # enter it again: each step inside checks its own arguments


async def _stored_output(node: Node, step: Step, input: Any) -> Any:
    if not step.by_model:
        check_keepable(node.output_type, node.name)
    return node.store(step, await _through(step.execution.layers_for(node.policies), node, step, input))


def _through(layers: Sequence[Layer], node: Node, step: Step, input: Any) -> Awaitable[Any]:
    for passed, layer in enumerate(layers, 1):
        if layer.covers(node, step):
            return layer.run(node, step, input, functools.partial(_through, layers[passed:]))
    return _execute_scope(node, step, input) if node.is_scope else node.execute(step, input)


async def _execute_scope(node: Node, step: Step, input: Any) -> Any:
    try:
        return await node.execute(step, input)
    except Stopped as stop:
        if stop.output is None and step.inner and (finished := step.inner.finished):
            stop.output = dict(finished) if node.kind == "parallel" else finished[-1][1]
        raise
    finally:
        step.inner = None
