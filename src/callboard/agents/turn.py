"""Carrying out the tool calls of one model turn."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from callboard.agents import react
from callboard.agents.handover import Control, FinishTask
from callboard.agents.team import Toolset
from callboard.agents.thread import Thread
from callboard.core import failures, recovery
from callboard.core.approval import gate_of
from callboard.core.calling import Callback
from callboard.core.concurrency import Branch, gather
from callboard.core.context import Context
from callboard.core.errors import CallboardError, RunFault
from callboard.core.node import Node, perform, reopen_failure
from callboard.core.records import Entry
from callboard.core.state import StateConflict
from callboard.core.step import Scope, Step
from callboard.core.values import clip, dumps, explain
from callboard.models import ToolCall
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


class Turn:
    def __init__(self, scope: Scope, thread: Thread, tools: Toolset, prefix: str) -> None:
        self._scope = scope
        self._thread = thread
        self._tools = tools
        self._prefix = prefix
        self._planned: list[_Planned] = []
        self._after: dict[int, set[int]] = {}

    async def run(self, calls: tuple[ToolCall, ...], names: list[str], truncated: bool) -> list[Entry]:
        """The outcome of each call, in order."""
        for own in _LOOP_STEPS:  # taken, should a tool have one of these names too
            self._scope.unique(f"{self._prefix}/{own}")
        gated: set[int] = set()
        for index, (call, name) in enumerate(zip(calls, names, strict=True)):
            planned = await self._plan(index, call, name, len(calls), truncated)
            self._planned.append(planned)
            if planned.step.gated:
                gated.add(index)
            elif planned.node is not None and not planned.node.repeatable and planned.refusal is None:
                self._after[index] = set(gated)  # a receipt must not overtake its payment
        return await gather(self._scope.execution, len(calls), self._branch, after=self._after)

    async def _plan(self, index: int, call: ToolCall, name: str, total: int, truncated: bool) -> _Planned:
        node = self._tools.find(call.name)
        step = self._scope.step(self._scope.unique(f"{self._prefix}/{name}"), node.kind if node else "tool")
        step.caller, step.shared, step.extra = (
            self._thread,
            self._thread.shared,
            {"role": "tool", "call": index},
        )
        planned = _Planned(step, node)
        if node is not None and (node.is_scope or node.repeatable):
            reopen_failure(step)
            outcome = step.outcome  # one outage fails all the sub-agents of a turn, so all get another try
            if outcome and _fatal_error(outcome) and outcome.seq <= step.execution.resumed_at:
                await recovery.reopen(step, functions=False)
        if step.outcome is not None:
            step.gated = step.was_gated
            return planned
        if node is not None and node.is_scope:
            step.inherited = dataclasses.replace(step.inherited, request=dumps(call.arguments))
        sources = Sources(self._thread.sources)
        try:
            if truncated:
                raise CallboardError(f"{CUT_OFF} This call was not made.")
            node = self._usable(call, node, total)
            planned.input = _parse(node, call, sources)
            step.gated = await gate_of(node, step, planned.input)
            if (
                step.gated
                and isinstance(node, Tool)
                and (text := await node.reply_if_rejected(step, planned.input))
            ):
                step.extra["if_rejected"] = text
        except Exception as error:
            planned.refusal = error
            if sources.question is not None:
                ask = sources.question
                step.extra["ask"] = (
                    ask
                    if isinstance(ask, str)
                    else str(await Callback(ask, (), "ctx", "ask")({}, ctx=Context(step)))
                )
        return planned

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

    async def _carry_out(self, planned: _Planned, held_by: set[int]) -> Entry:
        step, refusal = planned.step, planned.refusal
        if not step.entries:
            for earlier in (self._planned[index].step for index in held_by):
                if earlier.outcome is not None and earlier.outcome.kind == "failed":
                    refusal = CallboardError(
                        "Not run, because an earlier call that needed approval was rejected or failed. "
                        "Call it again if it is still wanted."
                    )
        if step.outcome is None and refusal is not None:
            if step.entries:  # it was under way when its tool was removed or changed
                problem = f"{step.path} was under way, but the code no longer accepts it: {refusal}"
                recovery.diverged(step, problem, {"skip": "tell the model so"}, None, "refused")
            step.end("failed", error=failures.record(refusal, step.path))
        elif step.outcome is None and planned.node is not None:
            try:
                await perform(planned.node, step, planned.input)
            except Exception:
                if step.outcome is None:
                    raise
        assert step.outcome is not None
        if fatal := _fatal_error(step.outcome):
            raise fatal
        return step.outcome


def _parse(node: Node, call: ToolCall, sources: Sources) -> Any:
    try:
        return node.parse(call.arguments, sources)
    except ValueError as error:
        problem = explain(error) if isinstance(error, ValidationError) else str(error)
        raise CallboardError(f"Wrong arguments, so {call.name} was not called: {problem}.") from None


def _fatal_error(outcome: Entry) -> Exception | None:
    """A model can work around a failed tool, but not around its team's own model being down."""
    error = failures.rebuild(outcome.data["error"]) if outcome.kind == "failed" else None
    is_fatal = isinstance(error, StateConflict) or (
        isinstance(error, RunFault) and outcome.data["type"] != "tool"
    )
    return error if is_fatal else None
