"""A GGUF chat model that runs on this machine, through llama.cpp."""

import re
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveInt, ValidationError

from callboard.base.errors import CallboardError
from callboard.base.values import clip, dumps, explain
from callboard.journal.budget import Usage
from callboard.models import constrained
from callboard.models.base import ContextLengthError, Model, ModelError, OnText
from callboard.models.local.engine import Engine, Json, Settings, engine_for
from callboard.models.local.source import DEFAULT_MODEL, locate
from callboard.models.messages import Prompt, Reply

# Left free, whitespace wastes a third of a call's tokens, and can go on for ever.
_GRAMMAR_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,  # keywords that a grammar cannot express are left to validation
}
_SPECIAL_TOKEN = re.compile(r"[<\[].*\w.*[>\]]")
_ZERO_WIDTH_SPACE = "\u200b"


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    context_window: PositiveInt = 8192
    max_tokens: PositiveInt = 1024
    temperature: NonNegativeFloat = 0.0
    threads: PositiveInt | None = None
    chat_template: str = ""
    thinking: bool = False


class LocalModel(Model):
    """A GGUF file, or a model on Hugging Face. It is fetched and loaded by its first call."""

    def __init__(self, name: str = "", **options: Any) -> None:
        self._wanted = name.strip() or DEFAULT_MODEL
        self.name = f"local:{self._wanted}"
        try:
            self._options = _Options(**{key: value for key, value in options.items() if value is not None})
        except ValidationError as error:
            known = ", ".join(_Options.model_fields)
            raise CallboardError(
                f"Bad option for a local model ({explain(error)}). It takes {known}."
            ) from None

    @property
    def priced(self) -> bool:
        return True

    @property
    def context_window(self) -> int:
        return self._options.context_window

    def accepts(self, media_type: str) -> bool:
        return False

    def system_text(self, prompt: Prompt) -> str:
        return constrained.system_text(prompt)

    async def complete(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        if any(message.files for message in prompt.messages):
            raise ModelError(f"{self.name} reads only text. Use a hosted model for images and PDFs.")
        options = self._options
        settings = Settings(options.context_window, options.threads, options.chat_template)
        engine = engine_for(locate(self._wanted), settings)
        request = await self._request(engine, prompt)
        output = reasoning = shown = finish = ""
        counts: Json = {}

        def show(text: str) -> None:
            nonlocal shown
            if on_text and len(text) > len(shown):
                on_text(text[len(shown) :])
                shown = text

        async with aclosing(engine.stream("/v1/chat/completions", request)) as events:
            async for event in events:
                if "error" in event:
                    raise self._failure(event["error"])
                counts = event.get("usage") or counts
                for choice in event["choices"]:
                    finish = choice["finish_reason"] or finish
                    thought = choice["delta"].get("reasoning_content") or ""
                    # Under a grammar all is answer, even if the template had opened a thought.
                    if "grammar" in request:
                        output += thought
                    else:
                        reasoning += thought
                    output += choice["delta"].get("content") or ""
                    if on_text:
                        show(constrained.text_so_far(prompt, output))
        message = replace(constrained.read_answer(prompt, output), reasoning=reasoning.strip())
        show(message.text)
        usage = Usage(
            input_tokens=counts.get("prompt_tokens"),
            output_tokens=counts.get("completion_tokens"),
            cached_tokens=counts.get("prompt_tokens_details", {}).get("cached_tokens", 0),
        )
        return Reply(message, usage, truncated=finish == "length", model=self.name)

    async def _request(self, engine: Engine, prompt: Prompt) -> Json:
        messages = constrained.chat_messages(prompt)
        if system := self.system_text(prompt):
            messages.insert(0, {"role": "system", "content": system})
        await _defuse_special_tokens(engine, messages)
        schema = constrained.answer_schema(prompt)
        request = {
            "messages": messages,
            "max_tokens": self._options.max_tokens,
            "temperature": self._options.temperature,
            "chat_template_kwargs": {"enable_thinking": self._options.thinking and schema is None},
            "stream": True,  # even for a caller who does not stream, so that hanging up stops the work
            "stream_options": {"include_usage": True},
        }
        if schema is None:
            return request | {"stop": list(prompt.stop)}
        grammar = "%llguidance {}\nstart: %json " + dumps(schema | {"x-guidance": _GRAMMAR_OPTIONS})
        return request | {"grammar": grammar}

    def _failure(self, error: Json) -> ModelError:
        if error.get("type") == "exceed_context_size_error":
            return ContextLengthError(
                f"The prompt has {error['n_prompt_tokens']} tokens, and {self.name} holds {error['n_ctx']}. "
                "Shorten it, start a new session, or raise context_window if the model allows more."
            )
        return ModelError(f"{self.name} failed: {clip(' '.join(error['message'].split()), 300)}")


async def _defuse_special_tokens(engine: Engine, messages: list[dict[str, str]]) -> None:
    """llama.cpp would obey a `<|im_end|>` typed by a user, so such tokens are split into plain text."""
    text = "\n".join(message["content"] for message in messages)
    if "<" not in text and "[" not in text:
        return
    tokens = (await engine.post("/tokenize", {"content": text, "with_pieces": True}))["tokens"]
    for piece in {token["piece"] for token in tokens if isinstance(token["piece"], str)}:
        if _SPECIAL_TOKEN.fullmatch(piece):
            for message in messages:
                message["content"] = message["content"].replace(
                    piece, piece[0] + _ZERO_WIDTH_SPACE + piece[1:]
                )
