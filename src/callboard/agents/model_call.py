"""One model call as a journaled step, and its exact prompt read back from the journal."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

from callboard.agents.thread import Thread, messages_of, store_message
from callboard.core.node import attempt, outcome_of, reopen_failure
from callboard.core.records import Entry
from callboard.core.signals import Interrupted, Stopped
from callboard.core.step import Step
from callboard.core.usage import Usage
from callboard.models import Message, Model, Prompt, Reply, ToolSpec


@dataclasses.dataclass
class Speaker:
    """What the loop decides about a call that really has to be made."""

    name: str
    model: Model
    prompt: Prompt  # without its messages
    to_user: bool  # the user reads its text
    asks_user: bool  # its text is a question, which belongs to the session's conversation
    step_name: Callable[[str], str]  # for a tool that it calls


class ModelCalls:
    """The model calls of one agent invocation."""

    def __init__(self, thread: Thread) -> None:
        self._thread = thread
        self._recorded: dict[str, Any] = {}

    async def make(self, step: Step, prepare: Callable[[], Awaitable[Speaker]]) -> dict[str, Any]:
        """The data of the call's outcome. `prepare` is skipped on replay, so prompts are free to change."""
        reopen_failure(step)
        cause = None
        if step.outcome is None:
            if step.execution.closing:
                raise Interrupted
            cause = await attempt(step, lambda: self._call(step, prepare))
        outcome_of(step, cause)
        assert step.outcome is not None
        return step.outcome.data

    async def _call(self, step: Step, prepare: Callable[[], Awaitable[Speaker]]) -> dict[str, Any]:
        speaker = await prepare()
        _reserve(step)
        prompt = dataclasses.replace(speaker.prompt, messages=tuple(self._thread.messages()))
        step.start(agent=speaker.name, model=speaker.model.name, **self._news(speaker.model, prompt))
        await step.execution.journal.committed()
        reply = await self._complete(step, speaker, prompt)
        message = reply.message
        step.execution.run.usage += reply.usage
        step.shared = self._thread.shared or (speaker.asks_user and not message.calls and not reply.truncated)
        step.extra = {"role": "assistant", "usage": _nonzero(reply.usage)}
        names = [speaker.step_name(call.name) for call in message.calls]
        if names != [call.name for call in message.calls]:
            step.extra["steps"] = names
        if reply.truncated:
            step.extra["truncated"] = True
        if reply.model not in ("", speaker.model.name):
            step.extra["model"] = reply.model
        return store_message(message)

    async def _complete(self, step: Step, speaker: Speaker, prompt: Prompt) -> Reply:
        execution, pieces = step.execution, list[str]()

        def on_text(piece: str) -> None:
            pieces.append(piece)
            execution.emit(
                "text" if speaker.to_user else "inner_text", step.path, text=piece, agent=speaker.name
            )

        try:
            return await speaker.model.complete(prompt, on_text if execution.listener else None)
        except asyncio.CancelledError:
            if execution.run.cancelling and speaker.to_user and pieces:
                # The user has read this much, so the conversation must remember it.
                execution.partial_text = "".join(pieces)
                partial = store_message(Message("assistant", execution.partial_text))
                step.write("cancelled", shared=True, role="assistant", output=partial)
            raise

    def _news(self, model: Model, prompt: Prompt) -> dict[str, Any]:
        """The parts of the prompt that differ from the last call's. Its messages are entries already."""
        parts: dict[str, Any] = {
            "system": model.system_text(prompt),
            "tools": prompt.tools,
            "output_schema": prompt.output_schema,
            "in_session": self._thread.shared,
        }
        news = {key: part for key, part in parts.items() if self._recorded.get(key, ...) != part}
        self._recorded = parts
        if "tools" in news:
            news["tools"] = [dataclasses.asdict(spec) for spec in prompt.tools]
        return news


def _reserve(step: Step) -> None:
    """Counted before the call and with no await in between, so parallel branches cannot overshoot."""
    run = step.execution.run
    if step.count("started"):
        return
    limit = run.budget.model_calls
    if limit is not None and run.usage.model_calls >= limit:
        raise Stopped(
            f"The run used its budget of {limit} model calls. Resume it with a larger Budget to go on."
        )
    run.usage += Usage(model_calls=1)


def _nonzero(usage: Usage) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(usage).items() if value != 0}


def prompt_of(started: Entry, journal: list[Entry], conversation: list[Entry]) -> Prompt:
    """The prompt of the call that `started` began, given its run's journal and what that run could see."""
    earlier = [entry for entry in journal if entry.scope == started.scope and entry.seq <= started.seq]
    parts: dict[str, Any] = {}
    for entry in earlier:
        if entry.kind == "started" and entry.data["type"] == "model":
            parts |= entry.data
    if parts["in_session"]:
        earlier = [e for e in conversation if e.run_id != started.run_id or e.seq < started.seq]
    tools = tuple(ToolSpec(**spec) for spec in parts["tools"])
    return Prompt(parts["system"], tuple(messages_of(earlier)), tools, parts["output_schema"])
