"""Anthropic's Messages API."""

from typing import Any

from callboard.models.base import ContextLengthError, ModelError, RefusalError, UnavailableError
from callboard.models.hosted.failures import Failure
from callboard.models.hosted.history import UserTurn
from callboard.models.hosted.parts import Part
from callboard.models.hosted.prices import Tokens
from callboard.models.hosted.protocols.base import CACHE_MARK, Exchange, count, string
from callboard.models.mending import read_arguments
from callboard.models.messages import File, Json

_FAILED_STOPS: dict[str, type[ModelError]] = {
    "refusal": RefusalError,
    "model_context_window_exceeded": ContextLengthError,
    "schema_enforcement_failed": UnavailableError,
}
_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_MOST_PAUSES = 8
_THINKING = ("thinking", "redacted_thinking")
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_DROP_STALE = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}


class AnthropicExchange(Exchange):
    def start(self) -> None:
        self._blocks: dict[Any, Part] = {}  # by their index in the stream
        self._usages: list[dict[str, int]] = []  # one for each request of a paused turn
        self._paused = False

    def path(self) -> str:
        return "/v1/messages"

    def headers(self, key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}

    def features(self) -> dict[str, str]:
        return {"anthropic-beta": _BINDING_BETA} if self._stale_thinking() == "drop" else {}

    def _stale_thinking(self) -> str:
        """The server drops stale blocks only with adaptive thinking. A binding of the user's own stands."""
        own = self.options.extra_body.get("thinking") or {}
        if "block_binding" in own:
            return "error"
        wanted = self.options.stale_thinking
        return "strip" if wanted == "drop" and own.get("type", "adaptive") != "adaptive" else wanted

    def body(self) -> Json:
        stale = self._stale_thinking()
        left_out = _THINKING if stale == "strip" else ()
        messages = [_user(t) if isinstance(t, UserTurn) else _assistant(t, left_out) for t in self.turns]
        system = [{"type": "text", "text": self.shaping.system}] if self.shaping.system.strip() else []
        self._mark_for_cache(system, messages)
        if self.parts:
            messages.append(_assistant(self.parts))
        tools = self.tools("input_schema")
        retired = [] if tools else self._tools_in_history()
        schema = self.shaping.schema
        return {
            "model": self.endpoint.model,
            "max_tokens": self.options.max_tokens,
            "system": system or None,
            "messages": messages,
            "tools": tools or retired or None,
            "thinking": _DROP_STALE if stale == "drop" else None,
            "tool_choice": {"type": "none"} if retired else None,
            "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
            "stop_sequences": [stop for stop in self.stop if stop.strip()] or None,
            "temperature": self.options.temperature,
            "stream": self.stream or None,
        }

    def _mark_for_cache(self, system: list[Json], messages: list[Any]) -> None:
        if not self.options.cache:
            return
        if system:  # the tools come before it, so this covers them too
            system[0] |= CACHE_MARK
        if self.goes_on():
            messages[-1]["content"][-1] |= CACHE_MARK
        if (at := self.last_lasting_turn()) is not None:
            markable = [block for block in messages[at]["content"] if block["type"] in ("text", "tool_use")]
            for block in markable[-1:]:
                block |= CACHE_MARK

    def _tools_in_history(self) -> list[Json]:
        """Some hosts refuse a history that holds calls unless the request defines tools."""
        names = {call.name for turn in self.turns if isinstance(turn, UserTurn) for call, _ in turn.results}
        return [{"name": name, "input_schema": {"type": "object"}} for name in sorted(names)]

    async def run(self) -> None:
        for _ in range(_MOST_PAUSES):
            self._usages.append({})
            self.complete = False
            await super().run()
            if not self._paused:
                return
        raise Failure(ModelError, f"The model paused its turn {_MOST_PAUSES} times without finishing")

    def read_whole(self, reply: Json) -> None:
        self._read_message(reply)
        self.complete = "content" in reply

    def read_event(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                self._read_message(event["message"] or {})
            case "content_block_start":
                self._open_block(event["index"], event["content_block"])
            case "content_block_delta":
                self._extend_block(self._blocks[event["index"]], event["delta"])
            case "message_delta":
                self._read_stop(event["delta"])
                self.complete = bool(event["delta"].get("stop_reason"))
            case "message_stop":
                self.complete = True

    def read_end(self) -> None:
        for part in self.parts:
            block = part.native
            if block.get("type") == "thinking":
                block["thinking"] = part.text
                # Other makers' models speak this protocol too, and want their unsigned thinking back.
                if not block.get("signature") and (self.truncated or "claude" in self.endpoint.model):
                    part.native = {}
            elif part.kind == "block" and part.arguments:  # a tool that the server runs itself
                try:
                    block["input"] = read_arguments(part.arguments)
                except ValueError:
                    part.native = {}

    def _read_message(self, message: Json) -> None:
        self._read_stop(message)
        for index, block in enumerate(message.get("content") or ()):
            self._open_block(index, block)

    def _open_block(self, index: Any, block: Json) -> None:
        if block["type"] == "text":
            part = Part("text")
            self.write(part, string(block.get("text")))
        elif block["type"] == "tool_use":
            part = Part("call", name=string(block["name"]), id=string(block.get("id")))
            part.arguments = block.get("input") or ""
        else:
            part = Part("block", string(block.get("thinking")), dict(block))
        self._blocks[index] = self.add(part)

    def _extend_block(self, part: Part, delta: Json) -> None:
        match delta["type"]:
            case "text_delta":
                self.write(part, string(delta["text"]))
            case "thinking_delta":
                part.text += delta["thinking"]
            case "signature_delta":
                part.native["signature"] = string(part.native.get("signature")) + delta["signature"]
            case "input_json_delta" if delta["partial_json"]:
                part.add_arguments(string(delta["partial_json"]))
            case "compaction_delta":
                part.native |= {key: value for key, value in delta.items() if key != "type"}

    def _read_stop(self, message: Json) -> None:
        reason = message.get("stop_reason")
        if reason in _FAILED_STOPS:
            why = (message.get("stop_details") or {}).get("explanation")
            cause = f"The reply ended with {reason!r}"
            raise Failure(_FAILED_STOPS[reason], f"{cause}: {why}" if why else cause)
        self.truncated, self._paused = reason == "max_tokens", reason == "pause_turn"

    def read_usage(self, value: Json) -> None:
        """Streamed counts are running totals, so a later one replaces an earlier one."""
        if "usage" not in value and "message" not in value:
            return
        holder = value.get("message") if value.get("type") == "message_start" else value
        counts = {name: count(holder, f"usage.{name}") for name in _COUNTS}
        counts["thinking_tokens"] = count(holder, "usage.output_tokens_details.thinking_tokens")
        self._usages[-1] |= {name: number for name, number in counts.items() if number is not None}

        def total(name: str) -> int | None:
            known = [usage[name] for usage in self._usages if name in usage]
            return sum(known) if known else None

        fresh, output, cached, written = map(total, _COUNTS)
        input_ = None if fresh is None else fresh + (cached or 0) + (written or 0)
        self.tokens = Tokens(input_, output, cached or 0, written or 0, total("thinking_tokens") or 0)


def _user(turn: UserTurn) -> Json:
    blocks: list[Json] = []
    for call, result in turn.results:
        block: Json = {"type": "tool_result", "tool_use_id": call.id}
        if result.is_error:
            block |= {"is_error": True, "content": "The call failed."}  # an error may not be empty
        blocks.append(block | {"content": result.text} if result.text.strip() else block)
    text = [{"type": "text", "text": turn.text}] if turn.text else []
    return {"role": "user", "content": [*blocks, *map(_file, turn.files), *text]}


def _file(file: File) -> Json:
    source = {"type": "base64", "media_type": file.media_type, "data": file.data}
    return {"type": "image" if file.media_type.startswith("image/") else "document", "source": source}


def _assistant(parts: list[Part], without: tuple[str, ...] = ()) -> Json:
    blocks: list[Json] = []
    for part in parts:
        if part.kind == "call":
            blocks.append({"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments})
        elif part.kind == "block" and part.native and part.native.get("type") not in without:
            blocks.append(part.native)
        elif part.kind == "text" and part.text.strip():
            blocks.append({"type": "text", "text": part.text})
    return {"role": "assistant", "content": blocks}
