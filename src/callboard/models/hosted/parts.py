"""An assistant's message as ordered parts, and how those are stored in a `Message` and got back.

`Message.native` records each part's kind and whatever its provider wants returned. Text, reasoning and
arguments are in the message already, so it only points at them.
"""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import PydanticSerializationError, to_json

from callboard.models.mending import read_arguments, whole
from callboard.models.messages import Json, Message, ToolCall

_SPAN = "$span"
_SHORTEST_SPAN = 24  # a shorter string takes less room than a pointer to it


@dataclass(slots=True)
class Part:
    kind: Literal["text", "call", "block"]  # a block is reasoning, or anything else only its issuer reads
    text: str = ""  # for a block, what is readable in it
    native: Json = field(default_factory=dict)
    name: str = ""
    id: str = ""
    arguments: Any = ""  # an object, or its JSON text as far as it has arrived
    pieces: list[str] = field(default_factory=list)  # in which that text came

    def add_arguments(self, piece: str) -> None:
        if not isinstance(self.arguments, str):
            self.arguments, self.pieces = "", []
        self.arguments += piece
        self.pieces.append(piece)

    def final_arguments(self) -> Any:
        """Some servers stream all the text so far in each piece, or end with a full copy of it."""
        text = self.arguments
        if not isinstance(text, str) or _is_object(text) or not text.rstrip().endswith("}"):
            return text
        text = ""
        for piece in self.pieces or [self.arguments]:
            text = piece if piece.lstrip().startswith("{") and _extends(piece, text) else text + piece
        text = _last_copy(text)
        return text if _is_object(text) else self.arguments

    def is_finished(self) -> bool:
        arguments = self.final_arguments()
        return not isinstance(arguments, str) or _is_object(arguments)


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _extends(later: str, earlier: str) -> bool:
    return later.startswith(earlier) or re.sub(r"\s", "", later).startswith(re.sub(r"\s", "", earlier))


def _last_copy(text: str) -> str:
    """Of objects in a row, the last, provided that each holds all that the one before it does."""
    end, last, earlier = 0, text, dict[str, Any]()
    try:
        while (start := text.find("{", end)) >= 0 and not text[end:start].strip():
            value, end = json.JSONDecoder().raw_decode(text, start)
            if not earlier.items() <= value.items():
                return text
            last, earlier = text[start:end], value
    except (ValueError, RecursionError):
        return text
    return text if text[end:].strip() else last


def to_wire(value: Any) -> bytes:
    """Like `dumps` but four times as fast, which matters because each request holds the whole history."""
    try:
        return to_json(value)
    except PydanticSerializationError:  # half a character, for which providers refuse the request
        return to_json(whole(value))


def as_written(value: Any) -> str:
    """The text of what a server sent, which unlike our own values may hold NaN."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def pack(parts: list[Part], issuer: str) -> Message:
    for part in parts:
        part.text, part.native = whole(part.text), whole(part.native)
    parts = [part for part in parts if part.kind == "call" or part.text or part.native]
    parts = [part for at, part in enumerate(parts) if not _is_resent(part, parts[:at])]
    text = "".join(part.text for part in parts if part.kind == "text")
    reasoning = "\n\n".join(part.text for part in parts if part.kind == "block" and part.text)
    calls = tuple(_tool_call(part) for part in parts if part.kind == "call")
    native = None
    if any(part.native for part in parts):
        layout = [
            [len(part.text) if part.kind == "text" else part.kind, _point_into(reasoning, part.native)]
            for part in parts
        ]
        native = {"by": issuer, "reasoning": len(reasoning), "parts": layout}
    return Message("assistant", text, calls, reasoning=reasoning, native=native)


def unpack(message: Message, issuer: str) -> list[Part]:
    """The message's own text and calls always win, because its holder may have changed them."""
    calls = [Part("call", "", {}, call.name, call.id, call.arguments) for call in message.calls]
    native = message.native
    if not native or native.get("by") != issuer or native.get("reasoning") != len(message.reasoning):
        return [Part("text", message.text), *calls] if message.text.strip() else calls

    parts: list[Part] = []
    rest = message.text
    for slot, stored in native["parts"]:
        extra = _follow_into(message.reasoning, stored)
        if slot == "block":
            parts.append(Part("block", native=extra))
        elif slot != "call":
            parts.append(Part("text", rest[:slot], extra))
            rest = rest[slot:]
        elif calls:
            calls[0].native = extra
            parts.append(calls.pop(0))
    texts = [part for part in parts if part.kind == "text"]
    if texts:
        texts[-1].text += rest
    elif rest:
        first_call = next((i for i, part in enumerate(parts) if part.kind == "call"), len(parts))
        parts.insert(first_call, Part("text", rest))
    return parts + calls


def _is_resent(part: Part, earlier: list[Part]) -> bool:
    twins = (other for other in earlier if part.kind == other.kind == "call" and part.id == other.id != "")
    return any(_tool_call(other) == _tool_call(part) for other in twins)


def _tool_call(part: Part) -> ToolCall:
    """Arguments are never repaired: a guess at what a cut-off call meant could do harm."""
    text = "" if part.arguments is None else whole(as_written(part.arguments))
    try:
        arguments = whole(read_arguments(text.strip() or "null"))
    except ValueError:
        arguments = text
    if arguments is None or isinstance(arguments, dict):
        return ToolCall(part.name, arguments or {}, part.id)
    return ToolCall(part.name, {}, part.id, malformed=text)


def _point_into(reasoning: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _point_into(reasoning, item) for key, item in value.items() if key != _SPAN}
    if isinstance(value, list):
        return [_point_into(reasoning, item) for item in value]
    if isinstance(value, str) and len(value) >= _SHORTEST_SPAN and (start := reasoning.find(value)) >= 0:
        return {_SPAN: [start, start + len(value)]}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _follow_into(reasoning: str, value: Any) -> Any:
    if isinstance(value, dict):
        if _SPAN in value:
            return reasoning[slice(*value[_SPAN])]
        return {key: _follow_into(reasoning, item) for key, item in value.items()}
    return [_follow_into(reasoning, item) for item in value] if isinstance(value, list) else value
