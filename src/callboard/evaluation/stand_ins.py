"""What takes the place of functions and models during one attempt, and counts what it spends."""

import contextlib
import dataclasses
import functools
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, cast

from pydantic import PydanticUserError, ValidationError

from callboard.agents.model_call import check_priced
from callboard.agents.thread import load_message
from callboard.base.errors import CallboardError, Stopped
from callboard.base.results import reads_back, restore
from callboard.base.threads import Callback
from callboard.base.values import canonical, clip, decode, digest, explain, jsonable, validate
from callboard.core.function import Function, as_node, stand_ins
from callboard.core.node import Node
from callboard.core.step import Step
from callboard.evaluation import cases
from callboard.evaluation.app import Subject, suggestion
from callboard.evaluation.observed import name_of
from callboard.journal import failures
from callboard.journal.budget import Meter, Usage
from callboard.journal.entries import Failure
from callboard.models import Model, ModelError, Prompt, Reply, constrained
from callboard.models.losses import Losses, watching

NOT_RECORDED = "The recording has no such step."
# Routers and memories. They act only on the evaluation's own store, so a replay runs them.
_OUR_HELPERS = ("callboard.agents.", "callboard.memory.", "callboard.patterns.")


class NoModel(Model):
    """For a replay, in which an agent needs a model that it never calls."""

    name = "recording"

    @property
    def priced(self) -> bool:
        return True

    async def complete(self, prompt: Prompt, on_text: Callable[[str], None] | None = None) -> Reply:
        raise ModelError(NOT_RECORDED)


def function_names(given: Collection[Any], subjects: Sequence[Subject], purpose: str) -> list[str]:
    """A name must be found in an app: were a misspelling ignored, the real function would run."""
    known = {name for subject in subjects for name, _ in subject.functions}
    may_hide = any(subject.may_hide_names for subject in subjects)
    names = []
    for each in given:
        name = each if isinstance(each, str) else as_node(each).name
        if name not in known and any(name in subject.names for subject in subjects):
            raise CallboardError(f"{name} is not a function or a tool. Name the functions that it calls.")
        if name not in known and (isinstance(each, str) or not may_hide):
            hidden = " For one that only @node code calls, give the function itself, as FILE.py:NAME."
            raise CallboardError(
                f"There is no function or tool named {name!r} to {purpose}. "
                f"{suggestion(name, known)}{hidden * may_hide}"
            )
        names.append(name)
    return names


def replacements(given: Mapping[Any, Any], subjects: Sequence[Subject]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise CallboardError('Give replacements by name, as in replace={"refund": "Refunded."}.')
    found = dict(zip(function_names(given, subjects, "replace"), given.values(), strict=True))
    for name, function in (each for subject in subjects for each in subject.functions if each[0] in found):
        if callable(other := found[name]):
            _callback(other, function)
        else:
            _typed(other, function)
    return found


class StandIns:
    def __init__(
        self,
        meter: Meter,
        replace: Mapping[str, Any],
        recording: Sequence[cases.Step] | None = None,
        is_live: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.session = f"eval_{secrets.token_hex(7)}"
        self.replays = recording is not None
        self.usage = Usage()
        self.cut_off: str | None = None  # why the evaluation's budget ended this attempt
        self.made: dict[tuple[str, str], tuple[str, Any]] = {}  # names and arguments, by run and path
        self.helpers: set[tuple[int, str]] = set()
        self.retold: dict[str, str] = {}  # what a replayed model would now be told differently, and where
        self._meter, self._replace, self._is_live = meter, replace, is_live
        self._recording = None if recording is None else {(one.run, one.path): one for one in recording}
        self._runs: dict[str, int] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = stand_ins.set(self)
        try:
            yield
        finally:
            stand_ins.reset(token)

    def number_of(self, run_id: str) -> int:
        return self._runs.setdefault(run_id, len(self._runs) + 1)

    def function(self, step: Step, node: Node, input: Any, context: Any) -> Callable[[], Any] | None:
        assert isinstance(node, Function)
        self.made[step.execution.run.id, step.path] = node.name, canonical(node.defaults | input)
        if "~alert:" in step.name:
            return lambda: None  # nobody is to be woken for a test
        names = (name_of(step.name), node.name)
        if replaced := next((name for name in names if name in self._replace), None):
            return functools.partial(_replaced, self._replace[replaced], node, input, context)
        if self._recording is None or any(map(self._is_live, names)):
            return None
        if str(getattr(node._function, "__module__", "")).startswith(_OUR_HELPERS):
            self.helpers.add(self._key(step))
            return None

        async def recorded() -> Any:
            output = self._recorded(step, CallboardError).output
            try:
                return restore(output, node.output_type)
            except (ValidationError, PydanticUserError):
                return deepcopy(output)

        return recorded

    async def complete(self, step: Step, model: Model, prompt: Prompt) -> Reply:
        if self._recording is not None:
            return self._replay(step, model, prompt)
        try:
            if self._meter.budget.cost is not None:
                check_priced(model)
            self._meter.check_model_call()
        except (Stopped, ModelError) as problem:
            self.cut_off = budget_used(problem)
            raise ModelError(self.cut_off) from None
        self._spend(Usage(model_calls=1))

        def spend(used: Usage) -> None:
            self._spend(dataclasses.replace(used, cost=used.cost if model.priced else used.cost or None))

        used = Usage()
        try:
            with watching(Losses(spend)):
                reply = await model.complete(prompt)
            used = reply.usage
            return reply
        finally:
            spend(used)

    def _spend(self, usage: Usage) -> None:
        self.usage += usage
        self._meter.usage += usage

    def _replay(self, step: Step, model: Model, prompt: Prompt) -> Reply:
        recorded = self._recorded(step, ModelError)
        # The recorded text is as its model laid it out, and that model need not be at hand.
        wordings = (model.system_text(prompt), prompt.system, constrained.system_text(prompt))
        now = {
            "instruction": [told_digest(text) for text in wordings],
            "tools": [told_digest([dataclasses.asdict(tool) for tool in prompt.tools])],
        }
        for part, digests in now.items():
            if recorded.told.get(part, digests[0]) not in digests:
                self.retold.setdefault(part, step.path)
        self.usage += Usage(model_calls=1)
        try:
            return Reply(load_message(recorded.output), Usage(**recorded.usage), recorded.truncated)
        except (ValidationError, TypeError):
            raise ModelError(f"The recorded reply for {step.path} is damaged. Record it again.") from None

    def _recorded(self, step: Step, missing: type[Exception]) -> cases.Step:
        recorded = (self._recording or {}).get(self._key(step))
        if recorded is None:
            raise missing(NOT_RECORDED)
        if recorded.error is not None:
            failure = {"class": "", "text": "", **recorded.error, "origin": step.path}
            raise failures.rebuild(cast(Failure, failure))
        return recorded

    def _key(self, step: Step) -> tuple[int, str]:
        run = step.execution.run
        return self.number_of(run.id) if run.session == self.session else 0, step.path


def told_digest(part: Any) -> str:
    return digest(part, length=8)


def budget_used(problem: BaseException) -> str:
    reason = problem.reason if isinstance(problem, Stopped) else str(problem)
    return reason.replace("The run used", "The evaluation used").partition(" Resume it")[0]


async def _replaced(other: Any, node: Function, input: dict[str, Any], context: Any) -> Any:
    if callable(other):
        arguments = node._signature.with_defaults(input)
        other = await _callback(other, node)(arguments, ctx=context, arguments=arguments)
    return _typed(other, node)


def _callback(other: Callable[..., Any], node: Function) -> Callback:
    function = other._function if isinstance(other, Function) else other
    return Callback(function, node._argument_names(), "arguments", f"The replacement for {node.name}")


def _typed(value: Any, node: Function) -> Any:
    """As the real function would return it, since templates and later steps rely on its type."""
    what = f"The replacement for {node.name}"
    try:
        if not reads_back(value):
            return validate(value, node.output_type)
        return decode(jsonable(value, what), node.output_type)
    except PydanticUserError:
        return value
    except ValidationError as error:
        if node.output_type is str and isinstance(value, int | float):
            return str(value)
        raise CallboardError(
            f"{what} gives {clip(repr(value), 80)}, which does not fit its return type: {explain(error)}."
        ) from None
