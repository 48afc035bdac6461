"""Arguments that a model must quote, not invent."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from pydantic_core import CoreSchema, core_schema

from callboard.base.errors import CallboardError
from callboard.base.text import loosely
from callboard.base.values import as_text

Question = str | Callable[..., Any]
# Phones and word processors put these in place of what was typed, and models write them back plainly.
_AS_TYPED = str.maketrans("‘’“”\u2010", "''\"\"-", "\u00ad\u200b\u200e\u200f\u202a\u202c\u202d\ufeff")


class Quoted:
    """Marks an argument whose value must appear in the user's words or in a tool's result.

    Use it as `order_id: Annotated[str, Quoted()]`. A call with any other value does not run. The model is
    told to ask; or, with `ask` (text, or a function of the context), that question goes straight to the user.
    """

    def __init__(self, *, ask: Question | None = None) -> None:
        if not (ask is None or isinstance(ask, str) or callable(ask)):
            raise CallboardError(
                f"Quoted(ask=) takes the question, or a function that gives it, not {ask!r}."
            )
        self.ask = ask
        vars(self)["__get_pydantic_core_schema__"] = self._wrap

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        return cls()._wrap(source, handler)  # for `Quoted` written without its brackets

    def _wrap(self, source: Any, handler: Any) -> CoreSchema:
        def validate(value: Any, convert: Any, info: Any) -> Any:
            # What the model wrote is checked, not what it converts to. Calls made by code have no sources.
            if isinstance(info.context, Sources):
                info.context.check(value, self)
            return convert(value)

        return core_schema.with_info_wrap_validator_function(validate, handler(source))


class Sources:
    """The texts that one call may quote from."""

    def __init__(
        self,
        read: Callable[[], Iterable[tuple[Any, Any]]],
        what: str = "what the user said or in a tool result",
    ) -> None:
        """`read` gives JSON values, each with the arguments that led to it: an echo of those is no source."""
        self._read, self._what = read, what
        self.question: Question | None = None  # of the first marker that refused a value

    @cached_property
    def _texts(self) -> list[tuple[str, str]]:
        return [(_folded(source), _folded(asked)) for source, asked in self._read()]

    def check(self, value: Any, marker: Quoted) -> None:
        for item in _leaves(value):
            if not self._contains(item):
                self.question = self.question or marker.ask
                fix = "Do not guess it: ask the user for it"
                raise ValueError(f"{as_text(item)!r} does not appear in {self._what}. {fix}")

    def _contains(self, value: Any) -> bool:
        wanted = loosely(as_text(value))
        body = re.escape(wanted)
        if isinstance(value, int | float) and "e" not in wanted:
            whole, _, fraction = wanted.partition(".")
            fraction = fraction.rstrip("0")
            body = re.escape(whole) + (rf"\.{fraction}0*" if fraction else r"(?:\.0+)?")
        # A piece of a longer code or number is no quote. Chinese has no such boundaries to respect.
        before = r"(?<![a-z0-9])(?<![a-z0-9]-)(?<![0-9]\.)" if wanted[:1].isascii() else ""
        after = r"(?![a-z0-9]|-[a-z0-9]|\.[0-9])" if wanted[-1:].isascii() else ""
        if wanted.isascii():  # nor is a piece of an address or of a name such as mia_li
            before += r"(?<![a-z0-9]_)" + r"(?<![a-z0-9][.+'])" * ("@" in wanted)
            after += r"(?!_[a-z0-9])" + r"(?!\.[a-z])" * ("@" in wanted)
        pattern = re.compile(before + body + after)
        return bool(wanted) and any(
            pattern.search(text) and not pattern.search(asked) for text, asked in self._texts
        )


def _leaves(value: Any, with_keys: bool = False) -> Iterator[Any]:
    """All that a JSON value holds, but for null."""
    if isinstance(value, dict):
        value = [*value, *value.values()] if with_keys else [*value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item, with_keys)
    elif value is not None:
        yield value


def texts_in(value: Any) -> Iterator[str]:
    return (leaf for leaf in _leaves(value) if isinstance(leaf, str) and leaf.strip())


def choices_in(schema: Any) -> Iterator[str]:
    """The texts that a JSON schema itself offers."""
    if isinstance(schema, dict | list):
        for key, part in schema.items() if isinstance(schema, dict) else enumerate(schema):
            is_offer = key in ("enum", "const", "default") and not isinstance(part, dict)
            yield from texts_in(part) if is_offer else choices_in(part)


def _folded(value: Any) -> str:
    """As it stands, and again as it was typed if that differs."""
    text = loosely("\n".join(map(as_text, _leaves(value, with_keys=True))))
    return "\n".join(dict.fromkeys([text, text.translate(_AS_TYPED)]))
