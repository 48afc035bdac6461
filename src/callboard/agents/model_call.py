"""One model call as a journaled step, and its exact prompt read back from the journal."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

from callboard.agents.thread import Group, Thread, View, load_message, store_message
from callboard.base.errors import CallboardError, Parked, Stopped
from callboard.base.values import fields_of
from callboard.core.execution import Execution
from callboard.core.function import stand_ins
from callboard.core.node import attempt, outcome_of
from callboard.core.recovery import reopen_failure
from callboard.core.step import Step
from callboard.journal.budget import Usage
from callboard.journal.entries import Data, Entry
from callboard.models import File, Message, Model, ModelError, Prompt, Reply, ToolSpec
from callboard.models.losses import Losses, watching
from callboard.models.mending import mended
from callboard.policies.budgets import check_amounts, in_time
from callboard.tools import attachments

_LEFT_OUT = Message("user", "(Earlier messages are left out.)")


@dataclasses.dataclass
class PreparedCall:
    """All that has to be decided about a call that is really going to be made."""

    agent: str
    model: Model
    prompt: Prompt
    chosen: list[int]  # which of the thread's groups are in it
    clip: int
    to_user: bool  # the user reads its text
    asks_user: bool  # its text is a question, which belongs to the session's conversation
    step_name: Callable[[str], str]  # for a tool that it calls
    reminder: str = ""  # among the prompt's messages, but not in the thread


@dataclasses.dataclass(frozen=True)
class Said:
    """What a model said in one turn."""

    message: Message
    steps: list[str]  # the names of its calls' steps
    is_truncated: bool = False
    is_in_thread: bool = True  # or else a guardrail has yet to pass its text
    is_new: bool = True  # since the run was last resumed

    @classmethod
    def read(cls, data: Data, is_new: bool = True) -> "Said":
        message = load_message(data["output"])
        steps = data.get("steps", [call.name for call in message.calls])
        return cls(message, steps, data.get("truncated", False), "role" in data, is_new)


class ModelCalls:
    """The model calls of one agent invocation."""

    def __init__(self, thread: Thread) -> None:
        self._thread = thread
        self._recorded: dict[str, Any] = {}

    async def make(self, step: Step, prepare: Callable[[], Awaitable[PreparedCall]]) -> Said:
        """`prepare` is skipped on replay, so prompts are free to change."""
        reopen_failure(step)
        cause = None
        if step.outcome is None:
            call = await prepare()
            cause = await attempt(step, lambda: self._call(step, call))
        outcome_of(step, cause)
        assert step.outcome is not None
        return Said.read(step.outcome.data, step.outcome.seq > step.execution.resumed_at)

    async def _call(self, step: Step, call: PreparedCall) -> dict[str, Any]:
        async with in_time(step, interrupt=True):
            _reserve(step, call.model)
            step.start(agent=call.agent, model=call.model.name, **self._news(call))
            await step.execution.journal.committed()
            reply = await self._complete(step, call)
        message = mended(reply.message, call.prompt.output_schema)
        if message.calls or not (call.to_user and step.inherited.holds_text):
            # Text that a guardrail has yet to see becomes a message only once it has passed.
            step.marks["role"] = "assistant"
            step.shared = self._thread.shared or (
                call.asks_user and not message.calls and not reply.truncated
            )
            if step.shared and not call.to_user:
                step.marks["inner"] = True  # in the conversation, but not for the user's eyes
        names = [call.step_name(one.name) for one in message.calls]
        if names != [one.name for one in message.calls]:
            step.marks["steps"] = names
        if reply.cache_written:
            step.marks["cache_written"] = reply.cache_written
        if reply.truncated:
            step.marks["truncated"] = True
        if reply.model not in ("", call.model.name):
            step.marks["model"] = reply.model
        return store_message(message)

    async def _complete(self, step: Step, call: PreparedCall) -> Reply:
        execution, inherited = step.execution, step.inherited
        shown: list[str] = []
        held: list[str] = []
        bill = _Bill(step)

        def on_text(piece: str) -> None:
            held.append(piece)
            if not inherited.holds_text and inherited.is_cleared:
                shown.append("".join(held))
                held.clear()
                if shown[-1]:
                    execution.say("text" if call.to_user else "inner_text", step.path, shown[-1], call.agent)

        try:
            streams = execution.sink and not inherited.is_helper
            prompt = await with_attachments(call.prompt, call.model, execution)
            with watching(Losses(bill.add_loss, lambda: check_amounts(step))):
                reply: Reply = await (
                    given.complete(step, call.model, prompt)
                    if (given := stand_ins.get())
                    else call.model.complete(prompt, on_text if streams else None)
                )
            bill.add(reply.usage)
            await inherited.cleared()
        except (asyncio.CancelledError, Stopped, Parked):
            if execution.run.cancelling and call.to_user and any(shown):
                # The user has read this much, so the conversation must remember it.
                execution.partial_output = "".join(shown)
                said = {"role": "assistant", "text": "".join(shown)}
                step.marks["role"] = "assistant"
                step.write("cancelled", shared=True, output=said, **step.marks)
            elif "usage" in step.marks:
                step.write("cancelled", **step.marks)
            if not execution.run.cancelling:
                step.write("retry")  # it was given up, so the next attempt is a new call
            raise
        on_text("")
        return reply

    def _news(self, call: PreparedCall) -> dict[str, Any]:
        """The parts of the prompt that differ from the last call's. Its messages are entries already."""
        parts: dict[str, Any] = {
            "system": call.model.system_text(call.prompt),
            "tools": call.prompt.tools,
            "output_schema": call.prompt.output_schema,
            "in_session": self._thread.shared,
            "clip": call.clip,
            "messages": _ranges(call.chosen),
            "reminder": call.reminder,
        }
        news = {key: part for key, part in parts.items() if self._recorded.get(key, ...) != part}
        self._recorded = parts
        if "tools" in news:
            news["tools"] = [fields_of(spec) for spec in call.prompt.tools]
        return news


class _Bill:
    """What all the attempts of one call have cost. It goes to the budgets, and into the step's outcome."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._lost = step.aside("lost", "value")
        self._usage = Usage()
        since = max((entry.seq for entry in step.entries if entry.kind == "retry"), default=0)
        for entry in self._lost.entries:
            if entry.seq > since:  # before a crash, so the budgets have it already
                self._mark(Usage(**entry.data["output"]))

    def add(self, usage: Usage) -> None:
        for meter in self._step.inherited.meters:
            meter.usage += usage
        self._mark(usage)

    def add_loss(self, usage: Usage) -> None:
        self.add(usage)
        self._lost.write("note", output=nonzero(usage))  # the outcome may be minutes away

    def _mark(self, usage: Usage) -> None:
        self._usage += usage
        self._step.marks["usage"] = nonzero(self._usage)


def check_priced(model: Model) -> None:
    if not model.priced:
        raise ModelError(
            f"A cost budget cannot be kept, because the price of {model.name} is unknown. Give it one with "
            'load_model(..., prices={"input": ..., "output": ...}), or limit tokens instead.'
        )


def _reserve(step: Step, model: Model) -> None:
    """Counted before the call and with no await in between, so parallel branches cannot overshoot."""
    meters = step.inherited.meters
    if any(meter.budget.cost is not None for meter in meters):
        check_priced(model)
    if step.started is None:  # only a repeat after a crash is free
        for meter in meters:
            meter.check_model_call()
        for meter in meters:
            meter.usage += Usage(model_calls=1)


def nonzero(usage: Usage) -> dict[str, Any]:
    return {name: value for name, value in fields_of(usage).items() if value != 0}


def _ranges(indexes: list[int]) -> list[list[int]]:
    """As [start, end] pairs. The last runs to the thread's end, so it stays the same from turn to turn."""
    ranges: list[list[int]] = []
    for index in indexes:
        if ranges and ranges[-1][1] == index:
            ranges[-1][1] += 1
        else:
            ranges.append([index, index + 1])
    return [*ranges[:-1], ranges[-1][:1]]


def messages_in(groups: list[Group], chosen: list[int], reminder: str) -> tuple[Message, ...]:
    """The reminder stands before the current turn, so all that came earlier stays in the provider's cache."""
    parts = [groups[index].messages for index in chosen]
    if reminder:
        current = max((at for at, index in enumerate(chosen) if groups[index].opens_turn), default=0)
        parts.insert(current, (Message("user", reminder),))
    messages = [message for part in parts for message in part]
    return tuple(messages if messages[0].role == "user" else [_LEFT_OUT, *messages])


def prompt_of(started: Entry, journal: list[Entry], conversation: list[Entry]) -> Prompt:
    """The prompt of the call that `started` began, given its run's journal and what that run could see."""
    earlier = [entry for entry in journal if entry.scope == started.scope and entry.seq <= started.seq]
    parts: dict[str, Any] = {}
    for entry in earlier:
        if entry.kind == "started" and entry.data["type"] == "model":
            parts |= entry.data
    if parts["in_session"]:
        earlier = [e for e in conversation if e.run_id != started.run_id or e.seq < started.seq]
    groups = View(parts["in_session"], parts["clip"]).groups(earlier)
    # Pruning may have taken some of the earlier runs away since.
    *closed, (start,) = parts["messages"]
    chosen = [index for span in (*closed, (start, None)) for index in range(len(groups))[slice(*span)]]
    tools = tuple(ToolSpec(**spec) for spec in parts["tools"])
    return Prompt(
        parts["system"],
        messages_in(groups, chosen or [-1], parts.get("reminder", "")),
        tools,
        parts["output_schema"],
    )


async def with_attachments(prompt: Prompt, model: Model, execution: Execution) -> Prompt:
    """A file that the model cannot take stays a line of text, for a tool to open."""

    async def shown(message: Message) -> Message:
        files = list(message.files)
        for artifact_id in attachments.mentioned(message.text):
            run = execution.run
            found = await execution.store.artifact(run.app, run.session, artifact_id)
            with contextlib.suppress(CallboardError):  # it is neither an image nor a PDF
                if found and model.accepts((file := File.from_bytes(found[1], found[0].name)).media_type):
                    files.append(file)
        return dataclasses.replace(message, files=tuple(files))

    if not any(attachments.mentioned(message.text) for message in prompt.messages if message.role == "user"):
        return prompt
    messages = [await shown(message) if message.role == "user" else message for message in prompt.messages]
    return dataclasses.replace(prompt, messages=tuple(messages))
