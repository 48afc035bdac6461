"""OpenAI's Chat Completions, with the ways in which compatible servers depart from it."""

from typing import Any, Literal

from callboard.models.base import ContextLengthError, ModelError, RefusalError, UnavailableError
from callboard.models.hosted.failures import Failure, reported
from callboard.models.hosted.history import ModelTurn, UserTurn
from callboard.models.hosted.parts import Part, to_wire
from callboard.models.hosted.protocols.base import (
    CACHE_MARK,
    Exchange,
    data_url,
    file_name,
    openai_tokens,
    string,
)
from callboard.models.hosted.protocols.gemini import UNSIGNED
from callboard.models.messages import File, Json

_OPEN, _CLOSE = "<think>", "</think>"
_UNSIGNED = {"google": {"thought_signature": UNSIGNED}}
_FAILED_FINISHES: dict[str, type[ModelError]] = {
    "content_filter": RefusalError,
    "sensitive": RefusalError,
    "model_context_window_exceeded": ContextLengthError,
    "error": UnavailableError,
    "abort": UnavailableError,
    "aborted": UnavailableError,
    "network_error": UnavailableError,
    "insufficient_system_resource": UnavailableError,
}


class ChatExchange(Exchange):
    def start(self) -> None:
        self._refusal = ""
        self._text = Part("text")
        self._think = ThinkSplitter(self.options.starts_thinking)
        self._reasoning: dict[str, str] = {}  # by the field that it came in
        self._details: list[Json] = []
        self._chunks: list[Json] = []
        self._extra: Json = {}
        self._calls: list[Part] = []
        self._by_index: dict[Any, Part] = {}

    def path(self) -> str:
        return "/chat/completions"

    def body(self) -> Json:
        tools = self.tools("parameters")
        return {
            "model": self.endpoint.model,
            "messages": self._messages(),
            "tools": [{"type": "function", "function": tool} for tool in tools] or None,
            "response_format": self._response_format(),
            "reasoning_effort": "none" if tools and not self.options.reasons_with_tools else None,
            "stop": self.stop or None,
            "temperature": self.options.temperature,
            self.options.max_tokens_field: self.options.max_tokens,
            "stream": self.stream or None,
            "stream_options": {"include_usage": True} if self.stream else None,
        }

    def _response_format(self) -> Json | None:
        if schema := self.shaping.named_schema():
            return {"type": "json_schema", "json_schema": schema}
        return {"type": "json_object"} if self.shaping.json_mode else None

    def _messages(self) -> list[Json]:
        system = self.shaping.system
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        always_reasons = needs_reasoning = self.options.needs_reasoning
        lasting = self.last_lasting_turn() if self.options.cache else None
        for at, turn in enumerate(self.turns):
            turn.wire = turn.wire or (_user(turn) if isinstance(turn, UserTurn) else [self._assistant(turn)])
            messages += turn.wire
            if isinstance(turn, ModelTurn):
                needs_reasoning = needs_reasoning or "reasoning_content" in messages[-1]
                if always_reasons or (needs_reasoning and "tool_calls" in messages[-1]):
                    messages[-1].setdefault("reasoning_content", "")
                if at == lasting:
                    messages[-1] = _marked_for_cache(messages[-1])
        if self.options.cache and system:
            messages[0] = _marked_for_cache(messages[0])
        if self.options.cache and self.goes_on():
            messages[-1] = _marked_for_cache(messages[-1])
        return messages

    def _assistant(self, turn: ModelTurn) -> Json:
        message = _assistant(turn)
        if self.options.stale_thinking != "error":  # a gateway to Claude, which has no way to drop it
            message.pop("reasoning_details", None)
        if "tool_calls" in message and self.endpoint.model.startswith("gemini-"):
            message["tool_calls"][0].setdefault("extra_content", _UNSIGNED)
        return message

    def read_whole(self, reply: Json) -> None:
        if not reply.get("choices"):
            raise Failure(UnavailableError, f"The reply has no choices: {reply}")
        self._read(reply, "message")
        self.complete = True

    def read_event(self, event: Json) -> None:
        self._read(event, "delta")

    def read_usage(self, value: Json) -> None:
        usage = value.get("usage") or _choice(value).get("usage") or (value.get("x_groq") or {}).get("usage")
        if usage:
            self.tokens = openai_tokens(usage, "prompt_tokens", "completion_tokens")

    def _read(self, chunk: Json, field: str) -> None:
        choice = _choice(chunk)
        if choice.get("error"):
            raise reported(choice)
        finish = string(choice.get("finish_reason"))
        if finish in _FAILED_FINISHES:
            raise Failure(_FAILED_FINISHES[finish], f"The reply ended with {finish!r}")
        self._read_delta(choice.get(field) or {}, whole=field == "message")
        self.complete = self.complete or bool(finish)
        self.truncated = self.truncated or finish in ("length", "model_length", "max_tokens")

    def _read_delta(self, delta: Json, *, whole: bool) -> None:
        self._refusal += string(delta.get("refusal"))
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
            self._read_piece(piece)
        for call in delta.get("tool_calls") or ():
            self._read_call(call, whole)

    def read_end(self) -> None:
        if self._refusal:
            raise Failure(RefusalError, f"The model refused: {self._refusal}")
        self.write(self._text, self._think.finish())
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
        self.parts = [Part("block", readable, native), self._text, *self._calls]

    def _read_piece(self, piece: Any) -> None:
        if not isinstance(piece, dict):
            self.write(self._text, self._think.feed(string(piece)))
        elif piece.get("type") == "thinking":
            inner = piece.get("thinking")
            text = "".join(string(each.get("text")) for each in inner) if isinstance(inner, list) else inner
            if not self._chunks:
                self._chunks.append({"type": "thinking", "thinking": [{"type": "text", "text": ""}]})
            self._chunks[-1]["thinking"][0]["text"] += string(text)
            if piece.get("signature"):
                self._chunks[-1]["signature"] = piece["signature"]
        elif piece.get("type") == "refusal":
            self._refusal += string(piece.get("refusal"))
        elif piece.get("type", "text") in ("text", "output_text"):
            self._read_piece(piece.get("text"))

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
        id_, name = str(delta.get("id") or ""), string(function.get("name"))
        arguments = function.get("arguments")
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
            call.add_arguments(arguments)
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
        opens = not isinstance(arguments, str) or arguments.lstrip()[:1] in ("", "{")
        if name and call.name and opens and not repeats_call and call.is_finished():
            so_far = call.final_arguments()
            # Some servers open a call with "{}", and some close it with a copy that lacks the id.
            is_same = (id_ and so_far == "{}") or (call.id and so_far == arguments)
            return call if name == call.name and is_same else None
        return call


def _choice(chunk: Json) -> Json:
    return next((each for each in chunk.get("choices") or () if not each.get("index")), {})


def _marked_for_cache(message: Json) -> Json:
    """A copy, since the next request has its marks elsewhere."""
    if not (content := message["content"]):
        return message
    *earlier, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [*earlier, last | CACHE_MARK]}


def _user(turn: UserTurn) -> list[Json]:
    results = [{"role": "tool", "tool_call_id": call.id, "content": got.text} for call, got in turn.results]
    said = [{"role": "user", "content": _user_content(turn)}] if turn.text or turn.files else []
    return [*results, *said]


def _user_content(turn: UserTurn) -> str | list[Json]:
    if not turn.files:
        return turn.text  # some servers refuse a list of parts
    return [*map(_file, turn.files), *([{"type": "text", "text": turn.text}] if turn.text else [])]


def _file(file: File) -> Json:
    if file.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": data_url(file)}}
    return {"type": "file", "file": {"filename": file_name(file), "file_data": data_url(file)}}


def _assistant(parts: list[Part]) -> Json:
    """Reasoning goes back in the form in which it came."""
    message: Json = {"role": "assistant"}
    text, calls = "", []
    for part in parts:
        if part.kind == "call":
            function = {"name": part.name, "arguments": to_wire(part.arguments).decode()}
            calls.append({"id": part.id, "type": "function", "function": function, **part.native})
        elif part.kind == "text":
            text += part.text
        else:
            message |= part.native
    if "tagged" in message:
        text = f"{_OPEN}{message.pop('tagged')}{_CLOSE}\n\n{text}"
    if "chunks" in message:
        message["content"] = [*message.pop("chunks"), *([{"type": "text", "text": text}] if text else [])]
    else:
        message["content"] = text or None
    if calls:
        message["tool_calls"] = calls
    return message


class ThinkSplitter:
    """Splits a leading `<think>…</think>` from the answer, though a tag may come in pieces."""

    def __init__(self, starts_thinking: bool) -> None:
        self.thought = ""
        self._starts_thinking = starts_thinking
        self._state: Literal["start", "thinking", "after", "answer"] = "start"
        self._held = ""

    def expect_no_thought(self) -> None:
        """The server separates reasoning itself, so the text does not start inside it."""
        self._starts_thinking = False

    def feed(self, text: str) -> str:
        """The part of the answer that `text` makes certain."""
        if self._state == "answer":
            return text
        text, self._held = self._held + text, ""
        if self._state == "start":
            start = text.lstrip()
            if start.startswith(_OPEN):
                text, self._state = start.removeprefix(_OPEN), "thinking"
            elif _OPEN.startswith(start):
                self._held = text
                return ""
            else:
                self._state = "thinking" if self._starts_thinking else "answer"
        if self._state == "thinking":
            thought, closed, text = text.partition(_CLOSE)
            if not closed:
                thought, self._held = thought[: -len(_CLOSE)], thought[-len(_CLOSE) :]
            self.thought += thought
            self._state = "after" if closed else "thinking"
        if self._state == "after" and (text := text.lstrip()):
            self._state = "answer"
        return text

    def finish(self) -> str:
        held, self._held = self._held, ""
        if self._state == "thinking":
            self.thought += held
            return ""
        return held
