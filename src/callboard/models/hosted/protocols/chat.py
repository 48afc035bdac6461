"""OpenAI's Chat Completions, with the ways in which compatible servers depart from it."""

from typing import Any

from callboard.models.errors import ContextLengthError, ModelError, RefusalError, UnavailableError
from callboard.models.hosted.failures import Failure, reported
from callboard.models.hosted.history import UserTurn
from callboard.models.hosted.parts import Json, Part, to_wire
from callboard.models.hosted.prices import Tokens
from callboard.models.hosted.protocols.base import CACHE_MARK, Exchange, count, data_url, file_name, string
from callboard.models.hosted.protocols.chat_reply import ChatReply
from callboard.models.hosted.protocols.gemini import UNSIGNED
from callboard.models.hosted.protocols.think import CLOSE, OPEN
from callboard.models.messages import File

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
        self._reply = ChatReply(self._new_text, self.options.starts_thinking)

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
        messages: list[Json] = (
            [{"role": "system", "content": self.shaping.system}] if self.shaping.system else []
        )
        needs_reasoning = self.options.needs_reasoning
        for turn in self.turns:
            if isinstance(turn, UserTurn):
                for call, result in turn.results:
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result.text})
                if turn.text or turn.files:
                    messages.append({"role": "user", "content": _user_content(turn)})
                continue
            message = _assistant(turn)
            needs_reasoning = needs_reasoning or "reasoning_content" in message
            if needs_reasoning and "tool_calls" in message:
                message.setdefault("reasoning_content", "")
            if "tool_calls" in message and self.endpoint.model.startswith("gemini-"):
                message["tool_calls"][0].setdefault(
                    "extra_content", {"google": {"thought_signature": UNSIGNED}}
                )
            messages.append(message)
        if self.options.cache and self.shaping.system:
            _mark_for_cache(messages[0])
        if self.options.cache and self.goes_on():
            _mark_for_cache(messages[-1])
        return messages

    def read_whole(self, reply: Json) -> None:
        if not reply.get("choices"):
            raise Failure(UnavailableError, f"The reply has no choices: {reply}")
        self._read(reply, "message")
        self.complete = True

    def read_event(self, event: Json) -> None:
        self._read(event, "delta")

    def read_end(self) -> None:
        if self._reply.refusal:
            raise Failure(RefusalError, f"The model refused: {self._reply.refusal}")
        self.parts = self._reply.finish()

    def _read(self, chunk: Json, field: str) -> None:
        choice: Json = next((each for each in chunk.get("choices") or () if not each.get("index")), {})
        if usage := chunk.get("usage") or choice.get("usage") or (chunk.get("x_groq") or {}).get("usage"):
            self.tokens = _tokens(usage)
        if choice.get("error"):
            raise reported(choice)
        finish = string(choice.get("finish_reason"))
        if finish in _FAILED_FINISHES:
            raise Failure(_FAILED_FINISHES[finish], f"The reply ended with {finish!r}")
        self._reply.read(choice.get(field) or {}, whole=field == "message")
        self.complete = self.complete or bool(finish)
        self.truncated = self.truncated or finish in ("length", "model_length", "max_tokens")


def _mark_for_cache(message: Json) -> None:
    if content := message["content"]:
        message["content"] = [{"type": "text", "text": content}] if isinstance(content, str) else content
        message["content"][-1] |= CACHE_MARK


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
        text = f"{OPEN}{message.pop('tagged')}{CLOSE}\n\n{text}"
    if "chunks" in message:
        message["content"] = [*message.pop("chunks"), *([{"type": "text", "text": text}] if text else [])]
    else:
        message["content"] = text or None
    if calls:
        message["tool_calls"] = calls
    return message


def _tokens(usage: Any) -> Tokens:
    cached = count(usage, "prompt_tokens_details", "cached_tokens")
    for name in ("prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens"):
        cached = cached or count(usage, name)
    cost = usage.get("cost")
    return Tokens(
        input=count(usage, "prompt_tokens"),
        output=count(usage, "completion_tokens"),
        cached=cached or 0,
        cache_written=count(usage, "prompt_tokens_details", "cache_write_tokens") or 0,
        reasoning=count(usage, "completion_tokens_details", "reasoning_tokens") or 0,
        # With the user's own upstream key, a router's figure is only its fee.
        charged=float(cost) if count(usage, "cost") is not None and not usage.get("is_byok") else None,
    )
