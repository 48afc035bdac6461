"""The options of `load_model`: how to reach an endpoint, and what it can do."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from callboard.base.errors import CallboardError
from callboard.base.options import closest, is_url
from callboard.base.values import dumps

Dialect = Literal["full", "inline", "kimi", "gemini"]


@dataclass(frozen=True, slots=True, repr=False)
class Options:
    """A preset changes these defaults, and the user's own options have the last word."""

    base_url: str = ""
    api_key: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    client: Any = None  # the user's own SDK client, which then supplies the address and the key
    timeout: float = 600  # seconds of silence
    retries: int = 4
    concurrency: int | None = None
    requests_per_minute: int | None = None

    max_tokens: int | None = None
    temperature: float | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    prices: Mapping[str, float] | None = None  # US dollars for a million tokens
    context_window: int | None = None

    tools: Literal["native", "grammar"] = "native"
    output: Literal["schema", "schema+prompt", "json", "tool", "prompt"] = "schema+prompt"
    output_with_tools: Literal["schema", "tool", "prompt"] = "tool"
    schemas: Dialect = "full"
    stream: Literal["auto", "always", "never"] = "auto"  # auto: unless the server refuses to
    images: bool = True
    pdfs: bool = True
    cache: bool = False  # it caches only what is marked with `cache_control`
    max_stops: int = 4
    call_ids: str = r"[A-Za-z0-9_-]{1,40}"
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    needs_reasoning: bool = False  # every assistant message must come with `reasoning_content`
    reasons_with_tools: bool = True
    starts_thinking: bool = False  # the opening <think> is in the server's prompt template
    system_as_input: bool = False  # `instructions` would be left out of the cache
    stale_thinking: Literal["error", "drop", "strip"] = "error"  # if the conversation before it has changed
    parameter_names: str = ""  # a pattern for those that it takes; empty for any
    max_unions: int | None = None  # in a schema that it enforces
    quota_errors: str = ""  # patterns for its errors, where the usual reading of them is wrong
    throttle_errors: str = ""


_TYPES = {each.name: each.type for each in fields(Options)}
_LEAST_WHOLE = {"retries": 0, "max_stops": 0, "max_unions": 0} | dict.fromkeys(
    ("concurrency", "requests_per_minute", "max_tokens", "context_window"), 1
)


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were really set. No message repeats a value, since it may be a secret."""
    for name in given.keys() - _TYPES.keys():
        near = closest(name, _TYPES, 0.7)
        hint = f"Did you mean {near}?" if near else f"The options are {', '.join(_TYPES)}."
        raise CallboardError(f"Unknown model option {name}. {hint} A provider's own fields go in extra_body.")
    options = {name: value for name, value in given.items() if value is not None}
    for name, value in options.items():
        fits, wanted = _judge(name, value)
        if not fits:
            raise CallboardError(f"The model option {name} must be {wanted}.")
    if "client" in options and options.keys() & {"base_url", "api_key"}:
        raise CallboardError("A client has its own address and key, so leave out base_url and api_key.")
    return options


def is_header_text(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.strip().isprintable()


def _judge(name: str, value: Any) -> tuple[bool, str]:
    if get_origin(_TYPES[name]) is Literal:
        return value in get_args(_TYPES[name]), f"one of {', '.join(map(repr, get_args(_TYPES[name])))}"
    if _TYPES[name] is bool:
        return isinstance(value, bool), "True or False"
    if name in _LEAST_WHOLE:
        least = _LEAST_WHOLE[name]
        return type(value) is int and value >= least, f"a whole number, at least {least}"
    match name:
        case "base_url":
            return is_url(value), "a URL such as http://127.0.0.1:8000/v1"
        case "api_key":
            return is_header_text(value), "a str of ASCII characters on one line"
        case "headers":
            fits = isinstance(value, Mapping) and all(map(is_header_text, [*value, *value.values()]))
            return fits, "a dict of ASCII names and values"
        case "timeout":
            return _is_amount(value) and value > 0, "a number of seconds above 0"
        case "temperature":
            return _is_amount(value), "a number, at least 0"
        case "extra_body":
            return isinstance(value, dict) and _survives(dumps, value), "a dict of JSON values"
        case "call_ids" | "parameter_names" | "quota_errors" | "throttle_errors":
            return isinstance(value, str) and _survives(re.compile, value), "a regular expression"
        case "prices":
            fits = isinstance(value, Mapping) and value.keys() - {"cached", "cache_write"} == {
                "input",
                "output",
            }
            wanted = "like {'input': 0.5, 'output': 2, 'cached': 0.1}, in US dollars for a million tokens"
            return fits and all(map(_is_amount, value.values())), wanted
        case _:
            fits = hasattr(value, "aio") or (hasattr(value, "__aenter__") and hasattr(value, "post"))
            return fits, "an AsyncOpenAI, an AsyncAnthropic or a google.genai.Client"


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < float("inf")


def _survives(function: Any, value: Any) -> bool:
    try:
        function(value)
    except (TypeError, ValueError, re.error):
        return False
    return True
