"""The options of `load_model`: how to reach an endpoint, and what it can do. Each type says what it takes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, Field

from callboard.base.errors import CallboardError
from callboard.base.options import closest, is_url
from callboard.base.values import adapter, dumps
from callboard.models.messages import Json


def is_header_text(text: str) -> bool:
    return text.isascii() and text.strip().isprintable()


def _is_client(value: Any) -> bool:
    return hasattr(value, "aio") or (hasattr(value, "__aenter__") and hasattr(value, "post"))


def _is_price_list(prices: Mapping[str, float]) -> bool:
    return prices.keys() - {"cached", "cache_write"} == {"input", "output"}


def _passing(test: Callable[[Any], object]) -> AfterValidator:
    def check(value: Any) -> Any:
        if not test(value):
            raise ValueError
        return value

    return AfterValidator(check)


Dialect = Literal["full", "inline", "kimi", "gemini"]
Switch = Annotated[bool, "True or False"]
Size = Annotated[int, Field(ge=1), "a whole number, at least 1"]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), "a number, at least 0"]
_Count = Annotated[int, Field(ge=0), "a whole number, at least 0"]
_Pattern = Annotated[str, _passing(re.compile), "a regular expression"]
_Line = Annotated[str, _passing(is_header_text), "a str of ASCII characters on one line"]
_Headers = Annotated[Mapping[_Line, _Line], "a dict of ASCII names and values"]
_Client = Annotated[Any, _passing(_is_client), "an AsyncOpenAI, an AsyncAnthropic or a google.genai.Client"]
_Prices = Annotated[
    Mapping[str, Amount],
    _passing(_is_price_list),
    "like {'input': 0.5, 'output': 2, 'cached': 0.1}, in US dollars for a million tokens",
]


@dataclass(frozen=True, slots=True, repr=False)
class Options:
    """A preset changes these defaults, and the user's own options have the last word."""

    base_url: Annotated[str, _passing(is_url), "a URL such as http://127.0.0.1:8000/v1"] = ""
    api_key: _Line = ""
    headers: _Headers = field(default_factory=dict)
    client: _Client = None  # the user's own SDK client, which then supplies the address and the key
    timeout: Annotated[Amount, Field(gt=0), "a number of seconds above 0"] = 600  # of silence
    retries: _Count = 4
    concurrency: Size | None = None
    requests_per_minute: Size | None = None

    max_tokens: Size | None = None
    temperature: Amount | None = None
    extra_body: Annotated[Json, _passing(dumps), "a dict of JSON values"] = field(default_factory=dict)
    prices: _Prices | None = None
    context_window: Size | None = None

    tools: Literal["native", "grammar"] = "native"
    output: Literal["schema", "schema+prompt", "json", "tool", "prompt"] = "schema+prompt"
    output_with_tools: Literal["schema", "tool", "prompt"] = "tool"
    schemas: Dialect = "full"
    stream: Literal["auto", "always", "never"] = "auto"  # auto: unless the server refuses to
    images: Switch = True
    pdfs: Switch = True
    cache: Switch = False  # it caches only what is marked with `cache_control`
    max_stops: _Count = 4
    call_ids: _Pattern = r"[A-Za-z0-9_-]{1,40}"
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    needs_reasoning: Switch = False  # every assistant message must come with `reasoning_content`
    reasons_with_tools: Switch = True
    starts_thinking: Switch = False  # the opening <think> is in the server's prompt template
    system_as_input: Switch = False  # `instructions` would be left out of the cache
    stale_thinking: Literal["error", "drop", "strip"] = "error"  # if the conversation before it has changed
    parameter_names: _Pattern = ""  # those that it takes; empty for any
    max_unions: _Count | None = None  # in a schema that it enforces
    quota_errors: _Pattern = ""  # its errors, where the usual reading of them is wrong
    throttle_errors: _Pattern = ""


def checked(kind: type[Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were really set. No message repeats a value, since it may be a secret."""
    types: dict[str, Any] = {each.name: each.type for each in fields(kind)}
    for name in given.keys() - types.keys():
        near = closest(name, types, 0.7)
        hint = f"Did you mean {near}?" if near else f"The options are {', '.join(types)}."
        own = " A provider's own fields go in extra_body." if "extra_body" in types else ""
        raise CallboardError(f"Unknown model option {name}. {hint}{own}")
    options = {name: value for name, value in given.items() if value is not None}
    for name, value in options.items():
        try:
            options[name] = adapter(types[name]).validate_python(value, strict=True)
        except (TypeError, ValueError, re.error):
            raise CallboardError(f"The model option {name} must be {_wanted(types[name])}.") from None
    if "client" in options and options.keys() & {"base_url", "api_key"}:
        raise CallboardError("A client has its own address and key, so leave out base_url and api_key.")
    return options


def _wanted(annotation: Any) -> str:
    parts = get_args(annotation)
    if get_origin(annotation) is Literal:
        return f"one of {', '.join(map(repr, parts))}"
    return parts[-1] if get_origin(annotation) is Annotated else _wanted(parts[0])
