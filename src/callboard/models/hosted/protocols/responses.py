"""OpenAI's Responses API, used without state: the server stores nothing, and we send the whole history."""

import re
from typing import Any

from callboard.models.base import RefusalError, UnavailableError
from callboard.models.hosted.failures import Failure, reported
from callboard.models.hosted.history import UserTurn
from callboard.models.hosted.parts import Part, to_wire
from callboard.models.hosted.protocols.base import Exchange, data_url, file_name, openai_tokens, string
from callboard.models.mending import whole
from callboard.models.messages import File, Json

_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done")


class ResponsesExchange(Exchange):
    def start(self) -> None:
        self._items: dict[Any, Part] = {}  # by their index in the output
        self._saw_finished_item = False

    def path(self) -> str:
        return "/responses"

    def body(self) -> Json:
        system = self.shaping.system
        as_input = system and self.options.system_as_input
        items: list[Json] = [{"role": "developer", "content": system}] if as_input else []
        for turn in self.turns:
            items += _user_items(turn) if isinstance(turn, UserTurn) else _assistant_items(turn)
        # Strict is the default here, and would make every optional argument required.
        tools = [{"type": "function", **tool, "strict": False} for tool in self.tools("parameters")]
        format_ = {"type": "json_object"} if self.shaping.json_mode else None
        if schema := self.shaping.named_schema():
            format_ = {"type": "json_schema", **schema}
        reasons = re.match(r"o\d|gpt-[5-9](?!.*chat)", self.endpoint.model)
        return {
            "model": self.endpoint.model,
            "instructions": None if as_input else system or None,
            "input": items,
            "tools": tools or None,
            "text": format_ and {"format": format_},
            "store": False,
            "include": ["reasoning.encrypted_content"] if reasons else None,
            "temperature": self.options.temperature,
            "max_output_tokens": self.options.max_tokens,
            "stream": self.stream or None,
        }

    def read_whole(self, reply: Json) -> None:
        status = reply.get("status") or "completed"
        reason = (reply.get("incomplete_details") or {}).get("reason")
        if reply.get("error"):
            raise reported(reply)
        if reason == "content_filter":
            raise Failure(RefusalError, "The provider's content filter stopped the reply")
        if status not in ("completed", "incomplete") or not (self._items or "output" in reply):
            raise Failure(UnavailableError, f"The reply has no output, and its status is {status!r}")
        if not self._saw_finished_item:
            for index, item in enumerate(reply.get("output") or ()):
                self._read_item(index, item)
        self.truncated = status == "incomplete"
        self.complete = True

    def read_usage(self, value: Json) -> None:
        if usage := (value.get("response") or value).get("usage"):
            self.tokens = openai_tokens(usage, "input_tokens", "output_tokens")

    def read_event(self, event: Json) -> None:
        kind, index = event.get("type"), event.get("output_index", 0)
        if kind == "response.output_text.delta":
            self.write(self._item(index), string(event.get("delta")))
        elif kind == "response.function_call_arguments.delta":
            self._item(index).add_arguments(string(event.get("delta")))
        elif kind == "response.output_item.added":
            self._item(index)  # keeps its place, since items need not finish in order
        elif kind == "response.output_item.done":
            self._saw_finished_item = True
            self._read_item(index, event["item"])
        elif kind in _ENDINGS:
            self.read_whole(event["response"])

    def read_end(self) -> None:
        # An item's id only serves to tie it to the reasoning before it.
        if not any(part.kind == "block" and part.native for part in self.parts):
            for part in self.parts:
                part.native.pop("id", None)

    def _item(self, index: Any) -> Part:
        if index not in self._items:
            self._items[index] = self.add(Part("text"))
        return self._items[index]

    def _read_item(self, index: Any, item: Json) -> None:
        part = self._item(index)
        if part.text and item["type"] != "message":  # the server numbered its text deltas otherwise
            part = self.add(Part("text"))
        part.native = {key: item[key] for key in ("id", "phase", "namespace") if item.get(key)}
        if item["type"] == "message":
            if refusal := _joined(item.get("content"), "refusal"):
                raise Failure(RefusalError, f"The model refused: {refusal}")
            text = _joined(item.get("content"), "text")
            streamed = [other.text for other in self.parts if other.kind == "text" and not other.native]
            part.text = whole(part.text) if text.startswith(whole(part.text)) else part.text
            if text.startswith(part.text) and text not in map(whole, streamed):
                self.write(part, text[len(part.text) :])
        elif item["type"] == "function_call":
            part.kind, part.name, part.id = "call", string(item.get("name")), string(item.get("call_id"))
            if (arguments := item.get("arguments")) and arguments != part.arguments:
                part.arguments, part.pieces = arguments, []
        else:
            part.kind = "block"
            part.native = {key: value for key, value in item.items() if value is not None}
            if item["type"] == "reasoning":
                pieces = [*(item.get("summary") or ()), *(item.get("content") or ())]
                part.text = _joined(pieces, "text", "\n\n")
                part.native.pop("status", None)  # refused as input
                if not (item.get("encrypted_content") or item.get("content")):
                    part.native = {}  # a bare id names something that the server did not store


def _joined(pieces: Any, key: str, separator: str = "") -> str:
    return separator.join(string(piece[key]) for piece in pieces or () if piece.get(key))


def _user_items(turn: UserTurn) -> list[Json]:
    items: list[Json] = [
        {"type": "function_call_output", "call_id": call.id, "output": result.text}
        for call, result in turn.results
    ]
    if turn.files:
        text = [{"type": "input_text", "text": turn.text}] if turn.text else []
        items.append({"role": "user", "content": [*map(_file, turn.files), *text]})
    elif turn.text:
        items.append({"role": "user", "content": turn.text})
    return items


def _file(file: File) -> Json:
    if file.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}
    return {"type": "input_file", "filename": file_name(file), "file_data": data_url(file)}


def _assistant_items(parts: list[Part]) -> list[Json]:
    items: list[Json] = []
    for part in parts:
        if part.kind == "call":
            call = {"call_id": part.id, "name": part.name, "arguments": to_wire(part.arguments).decode()}
            items.append({"type": "function_call", **call, **part.native})
        elif part.kind == "block":
            items += [part.native] if part.native else []
        elif "id" in part.native:
            content = [{"type": "output_text", "text": part.text, "annotations": []}]
            message = {"type": "message", "role": "assistant", "status": "completed", "content": content}
            items.append(message | part.native)
        elif part.text:
            items.append({"role": "assistant", "content": part.text, **part.native})
    while items and items[-1].get("type") == "reasoning":  # refused without the item that followed it
        items.pop()
    return items
