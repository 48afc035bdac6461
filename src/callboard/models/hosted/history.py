"""Any conversation, put in the shape that the strictest provider demands.

Turns alternate, begin and end with the user, and are never empty. Each call has a valid, unique id and
one result. A turn depends only on what came before it, so the prefix stays the same for prompt caches.
"""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from callboard.models.base import ModelError
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.parts import Part, unpack
from callboard.models.messages import File, Json, Message

_NO_RESULT = Message("tool", "This call has no result.", is_error=True)


@dataclass(slots=True)
class UserTurn:
    results: list[tuple[Part, Message]] = field(default_factory=list)  # each call, and its tool message
    text: str = ""
    files: tuple[File, ...] = ()
    wire: list[Json] | None = None  # as its protocol wrote it for an earlier request


class ModelTurn(list[Part]):
    wire: list[Json] | None = None


Turn = UserTurn | ModelTurn
# Each request of an agent's loop repeats the one before it, so only the messages since then are read.
_latest: "WeakKeyDictionary[asyncio.Task[Any], _History]" = WeakKeyDictionary()


def turns(messages: Sequence[Message], endpoint: Endpoint) -> list[Turn]:
    task = asyncio.current_task()
    assert task is not None
    history = _latest.pop(task, None)
    if history is None or history.endpoint is not endpoint or messages[: len(history.read)] != history.read:
        history = _History(endpoint)
    for message in messages[len(history.read) :]:
        if message.role == "assistant":
            history.add_assistant(message)
        else:
            history.add_user(message)
    history.read, _latest[task] = messages, history
    return history.so_far()


class _History:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.read: Sequence[Message] = ()
        self._is_valid_id = re.compile(endpoint.options.call_ids).fullmatch
        self._ids: set[str] = set()
        self._turns: list[Turn] = []
        self._user = UserTurn()
        self._unanswered: list[Part] = []

    def add_user(self, message: Message) -> None:
        user = self._user
        if message.role == "tool" and self._unanswered:
            user.results.append((self._unanswered.pop(0), message))
        elif message.text.strip():
            user.text = f"{user.text}\n\n{message.text}" if user.text else message.text
        if message.files:
            user.files += tuple(map(self._accepted, message.files))

    def add_assistant(self, message: Message) -> None:
        if not message.calls and not message.text.strip():
            return
        parts = unpack(message, self.endpoint.issuer)
        if user := self._user_turn():
            self._turns.append(user)
        elif self._turns and isinstance(earlier := self._turns.pop(), list):
            if message.text.strip():
                next(part for part in reversed(earlier) if part.kind == "text").text += "\n\n"
            parts = earlier + parts
        else:
            self._turns.append(UserTurn(text="Begin."))
        self._turns.append(ModelTurn(parts))
        self._user, self._unanswered = UserTurn(), []
        for part in parts:
            if part.kind == "call":
                self._identify(part)
                self._unanswered.append(part)

    def so_far(self) -> list[Turn]:
        return [*self._turns, self._user_turn() or UserTurn(text="Continue." if self._turns else "Begin.")]

    def _user_turn(self) -> UserTurn | None:
        user = self._user
        results = [*user.results, *((call, _NO_RESULT) for call in self._unanswered)]
        return UserTurn(results, user.text, user.files) if results or user.text or user.files else None

    def _identify(self, call: Part) -> None:
        if call.id in self._ids or not self._is_valid_id(call.id):
            number = len(self._ids)
            # Nine letters and digits is the one form that every provider takes.
            while (fresh := f"call{number:05}") in self._ids:
                number += 1
            call.id = fresh
        self._ids.add(call.id)
        call.name = call.name or "unnamed"

    def _accepted(self, file: File) -> File:
        options = self.endpoint.options
        if file.media_type.startswith("image/"):
            kind, allowed = "images", options.images
        elif file.media_type == "application/pdf":
            kind, allowed = "pdfs", options.pdfs
        else:
            raise ModelError(f"A file must be an image or a PDF, not {file.media_type}.")
        if not allowed:
            raise ModelError(
                f"This endpoint takes no {file.media_type} files. Use another model, or pass "
                f"{kind}=True to load_model if this one does."
            )
        return file
