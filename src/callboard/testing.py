"""Test doubles: a model that follows a script, and a clock that moves only when told to."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import BaseModel

from callboard.base.values import as_text, jsonable
from callboard.journal.budget import Usage
from callboard.models import Message, Model, ModelError, Prompt, Reply, ToolCall

__all__ = ["FakeClock", "ScriptedModel", "call"]


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A tool call, for a script."""
    return ToolCall(tool, jsonable(arguments, "A scripted argument"))


class ScriptedModel(Model):
    """Gives scripted replies, and keeps the prompts that it was sent in `prompts`.

    The script is a list of replies, one reply, or a function (sync or async) from the `Prompt` to a reply. A
    reply is text, a `call(...)` or a list of them, a value to send as JSON, a `Reply`, an exception to raise,
    or again a function. Tokens are counted as four characters each.
    """

    def __init__(self, script: Iterable[Any] | Callable[[Prompt], Any], *, name: str = "scripted") -> None:
        self.name = name
        self.prompts: list[Prompt] = []
        is_list = isinstance(script, Iterable) and not isinstance(script, str | Mapping | BaseModel)
        replies: Any = script if is_list else [script]
        self._script = script if callable(script) else iter(replies)

    async def complete(self, prompt: Prompt, on_text: Callable[[str], None] | None = None) -> Reply:
        self.prompts.append(prompt)
        ran_out = ModelError(f"The script of {self.name} has no reply for call {len(self.prompts)}.")
        item = self._script if callable(self._script) else next(self._script, ran_out)
        item = item(prompt) if callable(item) else item
        item = await item if inspect.isawaitable(item) else item
        if isinstance(item, Exception):
            raise item
        reply = item if isinstance(item, Reply) else _reply(item, prompt)
        if on_text is not None:
            for piece in re.findall(r"\S+\s*|\s+", reply.message.text):
                on_text(piece)
        return reply


def _reply(item: Any, prompt: Prompt) -> Reply:
    items = item if isinstance(item, list | tuple) else [item]
    if items and all(isinstance(one, ToolCall) for one in items):
        message = Message("assistant", calls=tuple(items))
    else:
        message = Message("assistant", as_text(jsonable(item, "A scripted reply")))
    read = len(prompt.system) + sum(len(earlier.text) for earlier in prompt.messages)
    return Reply(message, Usage(input_tokens=read // 4 + 1, output_tokens=len(message.text) // 4 + 1))


class FakeClock:
    """Pass it as `Runner(clock=)`. After `advance`, `runner.run_due()` fires the timers that are due."""

    def __init__(self, start: datetime = datetime(2030, 1, 1, tzinfo=UTC)) -> None:
        self._now = start.timestamp()

    def __call__(self) -> float:
        return self._now

    def advance(self, seconds: float = 0, *, minutes: float = 0, hours: float = 0, days: float = 0) -> None:
        self._now += timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()
