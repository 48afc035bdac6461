"""Puts a Chat Completions message together from its deltas, which servers send in many ways."""

import json
from typing import Any

from callboard.models.hosted.parts import Json, Part
from callboard.models.hosted.protocols.base import string
from callboard.models.hosted.protocols.think import ThinkSplitter


class ChatReply:
    def __init__(self, new_text: list[str], starts_thinking: bool) -> None:
        self.refusal = ""
        self._new_text = new_text
        self._text = Part("text")
        self._think = ThinkSplitter(starts_thinking)
        self._reasoning: dict[str, str] = {}  # by the field that it came in
        self._details: list[Json] = []
        self._chunks: list[Json] = []
        self._extra: Json = {}
        self._calls: list[Part] = []
        self._by_index: dict[Any, Part] = {}

    def read(self, delta: Json, *, whole: bool) -> None:
        self.refusal += string(delta.get("refusal"))
        for field in ("reasoning_content", "reasoning"):
            if delta.get(field) and isinstance(delta[field], str):
                self._reasoning[field] = self._reasoning.get(field, "") + delta[field]
                self._think.expect_no_thought()
        for detail in delta.get("reasoning_details") or ():
            self._read_detail(detail, whole)
        if delta.get("extra_content"):
            self._extra["extra_content"] = delta["extra_content"]
        content = delta.get("content")
        for piece in content if isinstance(content, list) else [content]:
            self._read_content(piece)
        for call in delta.get("tool_calls") or ():
            self._read_call(call, whole)

    def finish(self) -> list[Part]:
        self._write(self._think.finish())
        native: Json = dict(self._extra)
        if self._details:  # they hold the reasoning too, and its signatures
            native["reasoning_details"] = self._details
            native |= {field: text for field, text in self._reasoning.items() if field != "reasoning"}
        else:
            native |= self._reasoning
        if self._chunks:
            native["chunks"] = self._chunks
        if self._think.thought.strip():
            native["tagged"] = self._think.thought
        readable = (
            next(iter(self._reasoning.values()), "")
            or "".join(str(each.get("text") or each.get("summary") or "") for each in self._details)
            or "".join(chunk["thinking"][0]["text"] for chunk in self._chunks)
            or native.get("tagged", "")
        )
        return [Part("block", readable, native), self._text, *self._calls]

    def _write(self, text: str) -> None:
        self._text.text += text
        self._new_text.append(text)

    def _read_content(self, piece: Any) -> None:
        if not isinstance(piece, dict):
            self._write(self._think.feed(string(piece)))
        elif piece.get("type") == "thinking":
            inner = piece.get("thinking")
            text = "".join(string(each.get("text")) for each in inner) if isinstance(inner, list) else inner
            if not self._chunks:
                self._chunks.append({"type": "thinking", "thinking": [{"type": "text", "text": ""}]})
            self._chunks[-1]["thinking"][0]["text"] += string(text)
            if piece.get("signature"):
                self._chunks[-1]["signature"] = piece["signature"]
        elif piece.get("type") == "refusal":
            self.refusal += string(piece.get("refusal"))
        elif piece.get("type", "text") in ("text", "output_text"):
            self._read_content(piece.get("text"))

    def _read_detail(self, detail: Json, whole: bool) -> None:
        last = self._details[-1] if self._details and not whole else {}
        continues = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if not last or not continues or "data" in detail or last.get("signature"):
            self._details.append(dict(detail))
            return
        for key, value in detail.items():
            if key in ("text", "summary"):
                last[key] = string(last.get(key)) + string(value)
            elif value:
                last[key] = value

    def _read_call(self, delta: Json, whole: bool) -> None:
        function = delta.get("function") or {}
        id_, name, arguments = (
            str(delta.get("id") or ""),
            string(function.get("name")),
            function.get("arguments"),
        )
        if not (id_ or name or arguments or delta.get("extra_content")):
            return
        call = None if whole else self._continued(delta.get("index"), id_, name, arguments)
        if call is None:
            call = Part("call")
            self._calls.append(call)
        self._by_index[delta.get("index")] = call
        call.id = call.id or id_
        if name != call.name:  # a name may be repeated in each delta, or come in pieces
            call.name += name
        if isinstance(arguments, str) and isinstance(call.arguments, str):
            # Some servers open a call with "{}" and then send its real arguments.
            call.arguments = (
                arguments if call.arguments == "{}" and arguments.strip() else call.arguments + arguments
            )
        elif arguments:
            call.arguments = arguments
        if delta.get("extra_content"):
            call.native["extra_content"] = delta["extra_content"]

    def _continued(self, index: Any, id_: str, name: str, arguments: Any) -> Part | None:
        """The call that a delta belongs to, or None if it starts one."""
        call = self._by_index.get(index) if index is not None else next(reversed(self._calls), None)
        if call is None:
            # A fresh index with neither id nor name cannot be a call of its own.
            return None if name or id_ else next(reversed(self._calls), None)
        if id_ and call.id and id_ != call.id:
            known = next((each for each in reversed(self._calls) if each.id == id_), None)
            return known or (None if name else call)
        repeats_call = bool(id_) and name == call.name and arguments in (None, "")
        if name and call.name and not repeats_call and _is_finished(call.arguments):
            return call if id_ and name == call.name and call.arguments == "{}" else None
        return call


def _is_finished(arguments: Any) -> bool:
    if not isinstance(arguments, str):
        return True
    try:
        return arguments.rstrip().endswith("}") and isinstance(json.loads(arguments), dict)
    except (ValueError, RecursionError):
        return False
