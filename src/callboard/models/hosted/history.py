"""Any conversation, put in the shape that the strictest provider demands.

Turns alternate, begin and end with the user, and are never empty. Each call has a valid, unique id and
one result. A turn depends only on what came before it, so the prefix stays the same for prompt caches.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from callboard.models.base import ModelError
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.parts import Part, unpack
from callboard.models.messages import File, Message

_NO_RESULT = Message("tool", "This call has no result.", is_error=True)


@dataclass(slots=True)
class UserTurn:
    results: list[tuple[Part, Message]] = field(default_factory=list)  # each call, and its tool message
    text: str = ""
    files: tuple[File, ...] = ()


Turn = UserTurn | list[Part]


def turns(messages: Sequence[Message], endpoint: Endpoint) -> list[Turn]:
    history = _History(endpoint)
    for message in messages:
        if message.role == "assistant":
            history.add_assistant(message)
        else:
            history.add_user(message)
    return history.finish()


class _History:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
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
        parts = unpack(message, self._endpoint.issuer)
        if not self._close_user_turn():
            if self._turns and isinstance(earlier := self._turns.pop(), list):
                if message.text.strip():
                    next(part for part in reversed(earlier) if part.kind == "text").text += "\n\n"
                parts = earlier + parts
            else:
                self._turns.append(UserTurn(text="Begin."))
        self._turns.append(parts)
        for part in parts:
            if part.kind == "call":
                self._identify(part)
                self._unanswered.append(part)

    def finish(self) -> list[Turn]:
        if not self._close_user_turn():
            self._turns.append(UserTurn(text="Continue." if self._turns else "Begin."))
        return self._turns

    def _close_user_turn(self) -> bool:
        user = self._user
        while self._unanswered:
            user.results.append((self._unanswered.pop(0), _NO_RESULT))
        if not (user.results or user.text or user.files):
            return False
        self._turns.append(user)
        self._user = UserTurn()
        return True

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
        options = self._endpoint.options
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
