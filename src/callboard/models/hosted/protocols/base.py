"""What the protocols share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from callboard.base.values import TOO_DEEP, too_deep
from callboard.models.base import ModelError, OnText, UnavailableError
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.events import DONE
from callboard.models.hosted.failures import Failure, reported
from callboard.models.hosted.history import UserTurn, turns
from callboard.models.hosted.output import Shaping
from callboard.models.hosted.parts import Part
from callboard.models.hosted.prices import Tokens
from callboard.models.mending import whole
from callboard.models.messages import REMINDER, File, Json, Prompt

CACHE_MARK: Json = {"cache_control": {"type": "ephemeral"}}
_MISREAD = (AttributeError, LookupError, TypeError, ValueError)


class Exchange(ABC):
    """One attempt: a request, and its reply as far as it has arrived."""

    writes = True  # the reply is a model's writing, which may take long

    def __init__(self, endpoint: Endpoint, prompt: Prompt, on_text: OnText) -> None:
        self.endpoint = endpoint
        self.options = endpoint.options
        self.shaping = Shaping(prompt, endpoint)
        self.turns = turns(self.shaping.as_sent(prompt.messages), endpoint)
        self.stop = list(prompt.stop[: self.options.max_stops])
        self.stream = self.options.stream != "never"
        self.parts: list[Part] = []
        self.tokens = Tokens()
        self.truncated = False
        self.complete = False  # the server said that the reply is over
        self._failure: Failure | None = None
        self._on_text = on_text
        self._half = ""  # of a character, whose other half may come next
        self._new_text: list[str] = []
        self.start()

    def start(self) -> None:
        """Set up what this protocol's reader needs."""
        return

    @abstractmethod
    def path(self) -> str: ...

    @abstractmethod
    def body(self) -> Json:
        """Top-level fields that are None are not sent."""

    @abstractmethod
    def read_whole(self, reply: Json) -> None: ...

    @abstractmethod
    def read_event(self, event: Json) -> None: ...

    @abstractmethod
    def read_usage(self, value: Json) -> None:
        """Called first, for every reply, event and error, so that no failure hides what it cost."""

    def read_end(self) -> None:
        """Settle whatever had to wait for the end of the reply."""
        return

    def headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def features(self) -> dict[str, str]:
        """Headers that switch something on. They join the user's own, and go through an SDK too."""
        return {}

    async def run(self) -> None:
        from callboard.models.hosted import http  # only a process that sends pays for importing httpx2

        body = merged(self.body(), self.options.extra_body)
        try:
            await http.Post(self.endpoint, self.path(), body, self.features(), self._take).send(self.headers)
        except Failure as failure:
            if failure.is_silence and not self.stream and self.writes:
                failure.transient = False  # the model may still be writing, and each attempt is billed
            with suppress(*_MISREAD):
                self.read_usage(failure.body or {})
            if not (self._failure or (self.complete and failure.transient)):  # else only the counts were lost
                raise
        if self._failure:
            raise self._failure
        if not self.complete:
            raise Failure(UnavailableError, "The reply broke off before its end")
        self.read_end()
        for part in self.parts:
            part.arguments = part.final_arguments()
        self._deliver()
        self._on_text(whole(self._half))

    def tools(self, schema_field: str) -> list[Json]:
        return [
            {"name": tool.name, "description": tool.description, schema_field: tool.parameters}
            for tool in self.shaping.tools
        ]

    def goes_on(self) -> bool:
        """Whether a later request is likely to repeat this one. Writing to a cache costs extra."""
        return bool(self.shaping.tools) or len(self.turns) > 1

    def last_lasting_turn(self) -> int | None:
        """The index of the turn before a reminder. The next turn's request repeats this one only so far."""
        reminded = (
            at for at, turn in enumerate(self.turns) if isinstance(turn, UserTurn) and REMINDER in turn.text
        )
        at = max(reminded, default=0)
        return at - 1 if at else None

    def write(self, part: Part, text: str) -> None:
        """Add to a part of the text that the user sees."""
        part.text += text
        self._new_text.append(text)

    def add(self, part: Part) -> Part:
        self.parts.append(part)
        return part

    def _take(self, value: Any, is_event: bool) -> None:
        if value is DONE:
            self.complete = self.complete or self.endpoint.protocol == "chat"
            return
        try:
            if too_deep(value):
                raise Failure(ModelError, f"The reply {TOO_DEEP}")
            for each in value if isinstance(value, list) else [value]:
                self.read_usage(each)
                if each.get("error") or each.get("type") == "error" or each.get("object") == "error":
                    raise reported(each)
                if self._failure is None:
                    self._read_content(each, is_event)
        except Failure:
            self.complete = False
            raise
        except _MISREAD as error:
            cause = f"The reply is not in the {self.endpoint.protocol} protocol: {str(value)[:4000]}"
            raise Failure(ModelError, cause) from error
        if is_event and self._failure is None:
            self._deliver()

    def _read_content(self, value: Json, is_event: bool) -> None:
        try:
            (self.read_event if is_event else self.read_whole)(value)
        except Failure as failure:
            self._failure = failure  # raised at the end, since the token counts follow a refusal

    def _deliver(self) -> None:
        """Apart from reading, so that an error in the listener is not taken for a bad reply."""
        text, self._half = self._half + "".join(self._new_text), ""
        self._new_text.clear()
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._half = text[:-1], text[-1]
        self._on_text(whole(text))


def merged(body: Json, extra: Mapping[str, Any]) -> Json:
    """`extra` joins objects and adds to `tools`; otherwise it replaces, and None removes."""
    body = dict(body)
    for key, value in extra.items():
        ours = body.get(key)
        if isinstance(ours, dict) and isinstance(value, dict):
            body[key] = merged(ours, value)
        else:
            body[key] = [*ours, *value] if key == "tools" and ours and value else value
    return {key: value for key, value in body.items() if value is not None}


def count(usage: Any, *paths: str) -> int | None:
    """The first count above zero at one of these dotted paths; else 0, or None if none is there."""
    found = None
    for path in paths:
        value = usage
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if type(value) in (int, float) and 0 <= value < 2**53 and (found := int(value)):
            break
    return found


def openai_tokens(usage: Json, read: str, written: str) -> Tokens:
    """OpenAI's protocols differ in the names of the two counts, and other servers in those of the cache's."""
    details = f"{read}_details"
    cached = (f"{details}.cached_tokens", "prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens")
    created = "cache_creation_input_tokens"
    # With the user's own upstream key, a router's figure is only its fee.
    is_charged = count(usage, "cost") is not None and not usage.get("is_byok")
    return Tokens(
        input=count(usage, read),
        output=count(usage, written),
        cached=count(usage, *cached) or 0,
        cache_written=count(usage, f"{details}.cache_write_tokens", f"{details}.{created}", created) or 0,
        reasoning=count(usage, f"{written}_details.reasoning_tokens") or 0,
        charged=float(usage["cost"]) if is_charged else None,
    )


def string(value: Any) -> str:
    """A text field, which servers may send as null."""
    if value is None or isinstance(value, str):
        return value or ""
    raise TypeError("expected a string")


def file_name(file: File) -> str:
    return file.name or "document.pdf"


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{file.data}"
