"""Carrying out the tool calls of one model turn."""

import asyncio
import contextlib
import dataclasses
from dataclasses import dataclass, field
from typing import Any

from callboard.agents import react
from callboard.agents.model_call import Said
from callboard.agents.thread import Thread
from callboard.agents.toolset import Control, FinishTask, Toolset
from callboard.base.errors import Blocked, CallboardError, Parked, Rejected, RunFault
from callboard.base.threads import Callback
from callboard.base.values import clip, dumps, explain
from callboard.core import recovery
from callboard.core.context import Context
from callboard.core.function import Function
from callboard.core.node import Node, perform
from callboard.core.parallel import gather
from callboard.core.recovery import reopen_failure
from callboard.core.state import StateConflict
from callboard.core.step import Scope, Step
from callboard.journal import failures
from callboard.journal.effects import IN_DOUBT
from callboard.journal.entries import Entry
from callboard.models import ToolCall
from callboard.models.mending import as_meant
from callboard.policies.approval import Approval, was_asked, will_wait
from callboard.policies.arguments import refuse_non_finite
from callboard.policies.conversation.consent import Confirm, Unconfirmed, was_put_to_user
from callboard.policies.conversation.hand_over import HandOver
from callboard.policies.conversation.sign_in import SignsIn
from callboard.policies.conversation.talk import keep_for_result, tell
from callboard.policies.effects.identity import is_guarded, mentions_key
from callboard.policies.effects.making import report_effects
from callboard.policies.effects.repeats import twin_key
from callboard.policies.rules import Allow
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
    twin: "_Planned | None" = None  # an equal call before it
    parked: Parked | None = None  # what it waits for
    has_ended: bool = False
    at_rest: asyncio.Event = field(default_factory=asyncio.Event)  # it has ended, or waits

    @property
    def acts(self) -> bool:
        """Or speaks. A hand-over waits for nothing, since a person may be just what the others need."""
        node = self.node
        speaks = isinstance(node, Tool) and not node.is_final
        return node is not None and not isinstance(node, HandOver) and (not node.repeatable or speaks)

    def comes_after(self, other: "_Planned") -> bool:
        """Rules may depend on any earlier call, and a receipt must not overtake its payment."""
        node, theirs = self.node, other.node.policies if other.node else {}
        is_ruled = node is not None and not node.policies.keys().isdisjoint((Allow, Confirm, SignsIn))
        if (
            is_ruled
            or other is self.twin
            or (isinstance(node, Function) and (is_guarded(node) or mentions_key(node)))
        ):
            return True
        return self.acts and (Approval in theirs or Confirm in theirs or other.was_put_to_someone)

    @property
    def was_put_to_someone(self) -> bool:
        return was_asked(self.step) or was_put_to_user(self.step)

    @property
    def was_refused_or_failed(self) -> bool:
        return (
            self.was_put_to_someone and self.step.outcome is not None and self.step.outcome.kind == "failed"
        )


@dataclass(frozen=True)
class Outcome:
    """What came of one call, as the loop acts on it."""

    seq: int
    content: Any  # its output, or its error's text
    wording: str | None  # what code has for the user to hear of it
    user_spoke: bool
    is_question: bool  # the wording is one


@dataclass(frozen=True)
class Result(Outcome):
    exact: Any = None  # see `base.results.beside`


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
        is_rejected = isinstance(error := failures.rebuild(data["error"]), Rejected)
        is_rejected = is_rejected and not isinstance(error, Unconfirmed)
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
    return Result(*common, data.get("exact"))


class Turn:
    def __init__(self, scope: Scope, thread: Thread, tools: Toolset, prefix: str) -> None:
        self._scope = scope
        self._thread = thread
        self._tools = tools
        self._prefix = prefix
        self._planned: list[_Planned] = []

    async def run(self, said: Said) -> list[Outcome]:
        """The outcome of each call, in order."""
        for own in _LOOP_STEPS:  # taken, should a tool have one of these names too
            self._scope.unique(f"{self._prefix}/{own}")
        calls, firsts = said.message.calls, dict[tuple[str, str], _Planned]()
        for index, (call, name) in enumerate(zip(calls, said.steps, strict=True)):
            planned = await self._plan(index, call, name, len(calls), said.is_truncated)
            self._planned.append(planned)
            is_to_run = planned.refusal is None and planned.step.outcome is None
            if (
                len(calls) > 1
                and is_to_run
                and planned.node
                and (key := twin_key(planned.node, planned.input))
            ):
                planned.twin, firsts[key] = firsts.get(key), planned
        is_for_user = said.is_new and self._thread.shared and not self._scope.inherited.holds_text
        asks = any(one.node and Confirm in one.node.policies for one in self._planned)
        if is_for_user and asks and said.message.text:  # the output will be the question alone
            keep_for_result(self._planned[0].step, said.message.text)
        return await gather(self._scope.execution, len(calls), lambda index: lambda: self._take(index))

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
            return planned
        if node is not None and node.is_scope:
            step.inherited = dataclasses.replace(step.inherited, request=dumps(call.arguments))
        sources = Sources(self._thread.sources)
        try:
            if truncated:
                raise CallboardError(f"{CUT_OFF} This call was not made.")
            node = self._usable(call, node, total)
            planned.input = _parse(node, call, sources)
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

    async def _take(self, index: int) -> Outcome:
        planned = self._planned[index]
        planned.parked = None
        planned.at_rest.clear()
        try:
            refusal = planned.refusal
            if planned.step.outcome is None and refusal is None:
                refusal = await self._await_turn(planned, self._planned[:index])
            outcome = await self._carry_out(planned, refusal)
            planned.has_ended = True
            return outcome
        except Parked as parked:
            planned.parked = parked
            raise
        finally:
            planned.at_rest.set()

    async def _await_turn(self, planned: _Planned, before: list[_Planned]) -> Exception | None:
        """Wait for the calls that must come first, or park behind them. Gives why this one may not run."""
        node, step = planned.node, planned.step
        assert node is not None
        before = [other for other in before if planned.comes_after(other)]
        while busy := [other for other in before if not other.at_rest.is_set()]:
            await busy[0].at_rest.wait()
        if any(not (other.has_ended or other.parked) for other in before):
            raise Parked  # it was cut off, and what cut it off ends the turn
        # A call that has been put to someone goes its own way.
        waits = [] if step.entries else [other.parked for other in before if other.parked]
        failed = [] if step.entries else [other.step for other in before if other.was_refused_or_failed]
        behind = Parked.together(waits)
        if waits and ((planned.twin and planned.twin.parked) or await self._asks_user(behind)):
            raise behind
        needs_staff = False
        if waits or failed:  # staff decide on a turn's calls together, and independently
            with contextlib.suppress(Blocked):
                needs_staff = await will_wait(node, step, planned.input)
        if waits and not needs_staff:
            raise behind
        if planned.acts and any(
            "interrupted" in e.data or not needs_staff for one in failed for e in one.entries
        ):
            return CallboardError(
                "Not run, because an earlier call that needed approval or confirmation was rejected or "
                "failed. Call it again if it is still wanted."
            )
        if isinstance(node, Tool) and (text := await node.reply_if_rejected(step, planned.input)):
            step.marks["if_rejected"] = text
        return None

    async def _asks_user(self, parked: Parked) -> bool:
        execution = self._scope.execution
        await execution.journal.committed()
        requests = await execution.store.inbox(run_id=execution.run.id)
        return any(request.for_user and request.id in parked.requests for request in requests)

    async def _carry_out(self, planned: _Planned, refusal: Exception | None) -> Outcome:
        step = planned.step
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
        if text := step.outcome.data.get("interim"):
            await tell(step, text, {"aside": True})
        return _read(step.outcome)


def _parse(node: Node, call: ToolCall, sources: Sources) -> Any:
    try:
        try:
            input = node.parse(call.arguments, sources)
        except ValueError:  # perhaps only for a list that is written as JSON text, or null for a default
            if (meant := as_meant(call.arguments, node.parameters, node.parameters)) == call.arguments:
                raise
            sources.question = None
            input = node.parse(meant, sources)
        refuse_non_finite(input)
        return input
    except ValueError as error:
        raise CallboardError(f"Wrong arguments, so {call.name} was not called: {explain(error)}.") from None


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
