"""A GGUF chat model that runs on this machine, through llama.cpp."""

import json
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, cast

from callboard.base.errors import CallboardError as CallboardError
from callboard.base.values import one_line
from callboard.journal.budget import Usage
from callboard.models import constrained
from callboard.models.base import ContextLengthError, Model, ModelError, OnText
from callboard.models.local import grammars, guided
from callboard.models.local.engine import Engine, Settings, engine_for
from callboard.models.local.guesses import find_guesses, with_whole_codes
from callboard.models.local.source import DEFAULT_MODEL, locate
from callboard.models.mending import with_texts
from callboard.models.messages import Json, Message, Prompt, Reply, ToolCall
from callboard.models.messages import ToolSpec as ToolSpec
from callboard.models.options import Amount, Size, Switch, checked

# Added to the score of a call at the start of a turn. Asked in Chinese, SmolLM3 tends to talk instead.
_EAGERNESS = 1.5
_OPENING = re.compile(r".{12,}[.!?。！？]|.{60}", re.DOTALL)  # a sentence, past any "Sure!"
_SPECIAL_TOKEN = re.compile(r"[<\[].*\w.*[>\]]")
_ZERO_WIDTH_SPACE = "\u200b"


@dataclass(frozen=True, slots=True)
class _Options:
    context_window: Size = 8192
    max_tokens: Size = 1024
    temperature: Amount = 0.0
    threads: Size = 0  # by the number of cores
    chat_template: Annotated[str, "a Jinja template"] = ""
    thinking: Switch = False


class LocalModel(Model):
    """A GGUF file, or a model on Hugging Face. It is fetched and loaded by its first call."""

    def __init__(self, name: str = "", **options: Any) -> None:
        self._wanted = name.strip()
        self.name = f"local:{self._wanted or DEFAULT_MODEL}"
        self._options = _Options(**checked(_Options, options))

    @property
    def priced(self) -> bool:
        return True

    @property
    def context_window(self) -> int:
        return self._options.context_window

    def accepts(self, media_type: str) -> bool:
        return False

    def system_text(self, prompt: Prompt) -> str:
        return guided.system_text(prompt) if guided.suits(prompt) else constrained.system_text(prompt)

    async def complete(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        if any(message.files for message in prompt.messages):
            raise ModelError(f"{self.name} reads only text. Use a hosted model for images and PDFs.")
        options = self._options
        settings = Settings(options.context_window, options.threads, options.chat_template)
        engine = engine_for(locate(self._wanted), settings)
        repo = await engine.stand_in()
        safe = await _special_tokens_split(engine, prompt)
        turn = _Turn(f"local:{repo}" if repo else self.name, engine, options, safe, on_text)
        message = await (
            guided.Guide(safe, turn).next_message() if guided.suits(prompt) else turn.at_once(prompt)
        )
        return Reply(message, turn.usage, truncated=turn.truncated, model=turn.model)


@dataclass
class _Turn:
    """The requests that lead to one reply."""

    model: str
    engine: Engine
    options: _Options
    safe: Prompt  # as the model reads it
    on_text: OnText | None
    usage: Usage = field(default_factory=Usage)
    truncated: bool = False

    async def at_once(self, prompt: Prompt) -> Message:
        schema = constrained.answer_schema(prompt)
        request = _chat(
            constrained.system_text(self.safe),
            constrained.chat_messages(self.safe),
            thinks=self.options.thinking and schema is None,
        )
        if schema is None:
            request["stop"] = list(prompt.stop)
        else:
            request["grammar"] = grammars.value(schema)
        output = reasoning = shown = ""
        async with aclosing(self._events("/v1/chat/completions", request)) as events:
            async for event in events:
                for choice in event["choices"]:
                    self.truncated |= choice["finish_reason"] == "length"
                    thought = choice["delta"].get("reasoning_content") or ""
                    # Under a grammar all is answer, even if the template had opened a thought.
                    if schema is None:
                        reasoning += thought
                    else:
                        output += thought
                    output += choice["delta"].get("content") or ""
                    shown += self._show(constrained.text_so_far(prompt, output)[len(shown) :])
        message = constrained.read_answer(prompt, output)
        self._show(message.text[len(shown) :])
        calls = tuple(_without_invented(prompt, call) for call in message.calls)
        return replace(message, calls=calls, reasoning=reasoning.strip())

    async def write(self, start: str, grammar: str, enough: re.Pattern[str] | None = None) -> str:
        request, output = {"prompt": await self._laid_out() + start, "grammar": grammar}, ""
        async with aclosing(self._events("/completion", request)) as events:
            async for event in events:
                output += event["content"]
                if enough and enough.match(output):
                    break
        return output

    async def speak(
        self,
        note: str,
        grammar: str,
        eager: bool = False,
        one_line: bool = False,
        unless: re.Pattern[str] | None = None,
    ) -> tuple[str, bool]:
        request: Json = {"prompt": await self._laid_out(note), "grammar": grammar, "stop": [grammars.CALL]}
        request["stop"] += ["\n"] * one_line
        if eager:
            tag = (await self.engine.post("/tokenize", {"content": grammars.CALL}))["tokens"]
            request["logit_bias"] = [[tag[0], _EAGERNESS]] if len(tag) == 1 else []
        text, shown, wants_call = "", "", False
        async with aclosing(self._events("/completion", request)) as events:
            async for event in events:
                text += event["content"]
                wants_call = event.get("stop_type") == "word"
                if unless and not shown and (found := unless.search(text)):
                    raise guided.Withheld(found)
                if shown or not unless or _OPENING.match(text):
                    shown += self._show(text[len(shown) :])
        self._show(text[len(shown) :])
        return text, wants_call

    async def _laid_out(self, note: str = "") -> str:
        """The prompt as text, up to the assistant's turn."""
        system, turns = guided.system_text(self.safe), guided.chat_messages(self.safe, note)
        request = _chat(system, turns) | {"tools": guided.tool_entries(self.safe)}
        text: str = (await self.engine.post("/apply-template", request)).get("prompt", "")
        if "<args-json-object>" not in text:  # the template does not have the form of SmolLM3 and Qwen
            request = _chat(f"{system}\n\n{guided.tools_text(self.safe)}".strip(), turns)
            text = self._checked(await self.engine.post("/apply-template", request))["prompt"]
        return text

    def _show(self, text: str) -> str:
        if self.on_text and text:
            self.on_text(text)
        return text

    async def _events(self, route: str, request: Json) -> AsyncGenerator[Json, None]:
        request = request | {
            "max_tokens": self.options.max_tokens,
            "temperature": self.options.temperature,
            "stream": True,  # even for a caller who does not stream, so that hanging up stops the work
            "timings_per_token": True,
        }
        before = self.usage
        async with aclosing(self.engine.stream(route, request)) as events:
            async for event in events:
                self.truncated |= event.get("stop_type") == "limit"
                if counts := event.get("timings"):
                    self.usage = before + Usage(
                        input_tokens=counts["cache_n"] + counts["prompt_n"],
                        output_tokens=counts["predicted_n"],
                        cached_tokens=counts["cache_n"],
                    )
                yield self._checked(event)

    def _checked(self, answer: Json) -> Json:
        if not (error := answer.get("error")):
            return answer
        if error.get("type") == "exceed_context_size_error":
            raise ContextLengthError(
                f"The prompt has {error['n_prompt_tokens']} tokens, and {self.model} holds {error['n_ctx']}. "
                "Shorten it, start a new session, or raise context_window if the model allows more."
            )
        raise ModelError(f"{self.model} failed: {one_line(error['message'], 300)}")


def _chat(system: str, turns: list[dict[str, str]], thinks: bool = False) -> Json:
    messages = [{"role": "system", "content": system}, *turns] if system else turns
    return {"messages": messages, "chat_template_kwargs": {"enable_thinking": thinks}}


def _without_invented(prompt: Prompt, call: ToolCall) -> ToolCall:
    """An agent with examples may have no way to ask. Its tool gets an empty value, as `Quoted` expects."""
    call = with_whole_codes(prompt, call)
    invented = {guess.argument: "" for guess in find_guesses(prompt, call) if guess.is_identifier}
    return replace(call, arguments=call.arguments | invented)


async def _special_tokens_split(engine: Engine, prompt: Prompt) -> Prompt:
    """llama.cpp would obey a `<|im_end|>` typed by a user, so such tokens are split into plain text."""
    text = json.dumps(asdict(prompt), ensure_ascii=False)
    tokens = (await engine.post("/tokenize", {"content": text, "with_pieces": True}))["tokens"]
    pieces = {token["piece"] for token in tokens if isinstance(token["piece"], str)}
    special = list(filter(_SPECIAL_TOKEN.fullmatch, pieces))

    def split(text: str) -> str:
        for piece in special:
            text = text.replace(piece, piece[0] + _ZERO_WIDTH_SPACE + piece[1:])
        return text

    return cast(Prompt, with_texts(prompt, split))
