"""Carrying out the tool calls of one model turn."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from callboard.agents import react
from callboard.agents.model_call import Said
from callboard.agents.thread import Thread
from callboard.agents.toolset import Control, FinishTask, Toolset
from callboard.base.errors import CallboardError, Rejected, RunFault
from callboard.base.threads import Callback
from callboard.base.values import clip, dumps, explain
from callboard.core import recovery
from callboard.core.context import Context
from callboard.core.node import Node, perform
from callboard.core.parallel import Branch, gather
from callboard.core.recovery import reopen_failure
from callboard.core.state import StateConflict
from callboard.core.step import Scope, Step
from callboard.journal import failures
from callboard.journal.effects import IN_DOUBT
from callboard.journal.entries import Entry
from callboard.models import ToolCall
from callboard.policies.approval import was_asked, will_wait
from callboard.policies.arguments import refuse_non_finite
from callboard.policies.effects.making import report_effects
from callboard.policies.effects.repeats import twin_key
from callboard.tools.quoted import Sources
from callboard.tools.tool import Tool

CUT_OFF = "Your reply reached the model's output token limit and was cut off. Try again, more briefly."
_LOOP_STEPS = ("routed", "question", "say", "heard", "warning", "continue")


@dataclass
class _Planned:
    step: Step
    node: Node | None
    input: Any = None
    refusal: Exception | None = None  # why it may not run
    waits: bool = False  # for approval


@dataclass(frozen=True)
class Outcome:
    """What came of one call, as the loop acts on it."""

    seq: int
    content: Any  # its output, or its error's text
    wording: str | None  # what code has for the user to hear of it
    user_spoke: bool
    is_question: bool  # the wording is one


class Result(Outcome):
    pass


class Finished(Outcome):
    """A task agent gave its result."""


class GaveUp(Outcome):
    """A task agent gave its task up."""


@dataclass(frozen=True)
class Failed(Outcome):
    was_finishing: bool


@dataclass(frozen=True)
class Transferred(Outcome):
    to: str


@dataclass(frozen=True)
class HandedBack(Outcome):
    """The specialist that was called gave its task up."""

    by: str


def _read(entry: Entry) -> Outcome:
    data = entry.data
    facts = data.get("user_spoke", False), "ask" in data
    if entry.kind == "failed":
        is_rejected = isinstance(failures.rebuild(data["error"]), Rejected)
        wording = data.get("if_rejected") if is_rejected else data.get("if_blocked", data.get("ask"))
        return Failed(entry.seq, data["error"]["text"], wording, *facts, data["type"] == "finish")
    common = entry.seq, data["output"], data.get("reply"), *facts
    if data["type"] == "finish":
        return Finished(*common)
    if data.get("gives_up"):
        return GaveUp(*common)
    if "to" in data:
        return Transferred(*common, data["to"])
    if "handed_back" in data:
        return HandedBack(*common, entry.name.partition("/")[2].partition("#")[0])
    return Result(*common)


class Turn:
    def __init__(self, scope: Scope, thread: Thread, tools: Toolset, prefix: str) -> None:
        self._scope = scope
        self._thread = thread
        self._tools = tools
        self._prefix = prefix
        self._planned: list[_Planned] = []
        self._after: dict[int, set[int]] = {}

    async def run(self, said: Said) -> list[Outcome]:
        """The outcome of each call, in order."""
        for own in _LOOP_STEPS:  # taken, should a tool have one of these names too
            self._scope.unique(f"{self._prefix}/{own}")
        firsts: dict[tuple[str, str], int] = {}
        calls, waiting = said.message.calls, set[int]()
        for index, (call, name) in enumerate(zip(calls, said.steps, strict=True)):
            planned = await self._plan(index, call, name, len(calls), said.is_truncated)
            self._planned.append(planned)
            if planned.waits:
                waiting.add(index)
            elif planned.node is not None and not planned.node.repeatable and planned.refusal is None:
                self._after[index] = set(waiting)  # a receipt must not overtake its payment
            is_to_run = planned.node is not None and planned.refusal is None and planned.step.outcome is None
            if (
                len(calls) > 1
                and is_to_run
                and planned.node
                and (key := twin_key(planned.node, planned.input))
            ):
                if key in firsts:
                    self._after.setdefault(index, set()).add(firsts[key])
                firsts[key] = index
        return await gather(self._scope.execution, len(calls), self._branch, after=self._after)

    async def _plan(self, index: int, call: ToolCall, name: str, total: int, truncated: bool) -> _Planned:
        node = self._tools.find(call.name)
        step = self._scope.step(self._scope.unique(f"{self._prefix}/{name}"), node.kind if node else "tool")
        if node is None and step.entries:  # the code has lost what it called
            step.kind = step.entries[0].data["type"]
        step.caller, step.shared = self._thread, self._thread.shared
        step.marks = {"role": "tool", "call": index}
        step.memo["offered"] = self._offered
        planned = _Planned(step, node)
        if node is None or node.is_scope or node.repeatable:
            reopen_failure(step)
            outcome = step.outcome  # one outage fails all the sub-agents of a turn, so all get another try
            if outcome and _fatal_error(step) and outcome.seq <= step.execution.resumed_at:
                await recovery.reopen(step, "leave")
        if step.outcome is not None:
            planned.waits = was_asked(step)
            return planned
        if node is not None and node.is_scope:
            step.inherited = dataclasses.replace(step.inherited, request=dumps(call.arguments))
        sources = Sources(self._thread.sources)
        try:
            if truncated:
                raise CallboardError(f"{CUT_OFF} This call was not made.")
            node = self._usable(call, node, total)
            planned.input = _parse(node, call, sources)
            planned.waits = await will_wait(node, step, planned.input)
            if (
                planned.waits
                and isinstance(node, Tool)
                and (text := await node.reply_if_rejected(step, planned.input))
            ):
                step.marks["if_rejected"] = text
        except Exception as error:
            planned.refusal = error
            if sources.question is not None:
                ask = sources.question
                step.marks["ask"] = (
                    ask
                    if isinstance(ask, str)
                    else str(await Callback(ask, (), "ctx", "ask")({}, ctx=Context(step)))
                )
        return planned

    def _offered(self) -> set[str]:
        return {node.name for spec in self._tools.specs if (node := self._tools.find(spec.name))}

    def _usable(self, call: ToolCall, node: Node | None, total: int) -> Node:
        if call.name == react.UNREADABLE and node is None:
            raise CallboardError(react.ADVICE)
        if node is None:
            names = ", ".join(spec.name for spec in self._tools.specs) or "none"
            raise CallboardError(f"There is no tool named {clip(call.name, 80)!r}. Your tools are: {names}.")
        if call.malformed is not None:
            raise CallboardError(
                f"The arguments were not a valid JSON object, so {call.name} was not called. "
                f"You wrote: {clip(call.malformed, 300)}"
            )
        if isinstance(node, FinishTask) and total > 1:
            raise CallboardError(f"Call {node.name} by itself, once you have seen your other calls' results.")
        if isinstance(node, Control) and any(
            isinstance(earlier.node, Control) and earlier.refusal is None for earlier in self._planned
        ):
            raise CallboardError("Only one agent can take over at a time, and an earlier call has chosen it.")
        return node

    def _branch(self, index: int) -> Branch:
        return lambda: self._carry_out(self._planned[index], self._after.get(index, set()))

    async def _carry_out(self, planned: _Planned, held_by: set[int]) -> Outcome:
        step, refusal = planned.step, planned.refusal
        if not step.entries:
            for earlier in (self._planned[index].step for index in held_by if self._planned[index].waits):
                if earlier.outcome is not None and earlier.outcome.kind == "failed":
                    refusal = CallboardError(
                        "Not run, because an earlier call that needed approval was rejected or failed. "
                        "Call it again if it is still wanted."
                    )
        if step.outcome is None and refusal is not None:
            if step.entries:  # it was under way when its tool was removed or changed
                problem = f"{step.path} was under way, but the code no longer accepts it: {refusal}"
                recovery.diverged(step, problem, {"skip": "tell the model so"}, None, "refused", [step.path])
                await report_effects(step)
                if step.kind == "tool" and step.started is not None:
                    refusal = CallboardError(f"{refusal} It had been started. {IN_DOUBT}.")
            step.fail(refusal)
        elif step.outcome is None and planned.node is not None:
            try:
                await perform(planned.node, step, planned.input)
            except Exception:
                if step.outcome is None:
                    raise
        assert step.outcome is not None
        if fatal := _fatal_error(step):
            raise fatal
        return _read(step.outcome)


def _parse(node: Node, call: ToolCall, sources: Sources) -> Any:
    try:
        input = node.parse(call.arguments, sources)
        refuse_non_finite(input)
        return input
    except ValueError as error:
        problem = explain(error) if isinstance(error, ValidationError) else str(error)
        raise CallboardError(f"Wrong arguments, so {call.name} was not called: {problem}.") from None


def _fatal_error(step: Step) -> Exception | None:
    """A model can work around a failed tool, but not its team's own model being down, or lost state."""
    outcome = step.outcome
    assert outcome is not None
    if "fault" in outcome.data and outcome.seq > step.execution.resumed_at:
        return failures.rebuild(outcome.data["fault"])
    error = failures.rebuild(outcome.data["error"]) if outcome.kind == "failed" else None
    is_fatal = isinstance(error, StateConflict) or (
        isinstance(error, RunFault) and outcome.data["type"] != "tool"
    )
    return error if is_fatal else None
