"""Finds the arguments of a call that a model has made up."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from callboard.base.text import loosely
from callboard.base.values import as_text
from callboard.models.constrained import split_examples, typed
from callboard.models.messages import Prompt, ToolCall

_NAMES_IDENTIFIER = re.compile(
    r"(?:^|_)(?:u?u?id|sku|isbn|iban|e?mail|phone|mobile)s?$|_(?:no|num|number|ref)s?$|号码?$|邮箱$|电话$"
)
# What a model is meant to word or work out itself.
_NAMES_OWN_WORDS = re.compile(
    r"(?:^|_)(?:q|query|keywords?|text|message|body|content|summary|subject|description|notes?|comment|reason"
    r"|request|question|answer|result|expression|sql|command|script|plan|fact|topic|issue|problem|task"
    r"|page(?:_number)?|limit|offset)$|^code$|内容|原因|描述|备注|关键词"
)
_NAMES_TIME = re.compile(r"date|time|day|month|日期|时间")
_LOOKS_LIKE_IDENTIFIER = re.compile(
    r"[\w.+-]+@[\w.-]+|#?(?:[a-z][a-z_-]*(?:\d|[_-])\d|\d{5})[\w-]*", re.ASCII
)
_ONLY_POINTS = re.compile(r"(?:my|me|i|this|that|it|user|someone)\b|我的|[这那一]个|(?:我|用户)$")
_CALLED_IDENTIFIER = re.compile(r"\b(?:id|code|sku|user(?:name)?)\b|[号码]", re.ASCII)
_ILLUSTRATION = re.compile(r"(?:\b(?:like|e\.g|such as|example|format)\b|例如|比如|形如|格式)\W*[ -~]{0,24}")
_NUMBER_WORDS = (  # a word's place gives its value
    *("zero|零", "one|an?|一(?![下些点])", "two|[二两俩]", "three|三", "four|四", "five|五"),
    *("six|六", "seven|七", "eight|八", "nine|九", "ten|十"),
)
_LONGEST_VALUE = 60  # anything longer is prose


class Guess(NamedTuple):
    argument: str
    is_identifier: bool  # which is certainly wrong. Another value may be a translation or a sum


def find_guesses(prompt: Prompt, call: ToolCall, strictly: bool = False) -> list[Guess]:
    """The arguments that neither the user, the instruction, memory nor a result has given.

    Identifiers come first. Unless `strictly`, the model may word a query or a message itself.
    """
    tool = next((tool for tool in prompt.tools if tool.name == call.name), None)
    if tool is None or tool.name.rstrip("_") == "finish_task":
        return []
    instruction = _ILLUSTRATION.sub("", loosely(split_examples(prompt)[0]))
    known = (m for m in prompt.messages if m.role == "tool" or (m.role == "user" and not typed([m])))
    facts = "\n".join([instruction, *(loosely(message.text) for message in known)])
    said = list(map(loosely, typed(prompt.messages)))
    everything = "\n".join([facts, *said])
    # A result holds so many small numbers that one of them would pass for any count.
    counts = "\n".join([instruction, *said])
    offered = list(_offered(tool.parameters))
    guesses = []
    for argument, whole in call.arguments.items():
        is_required = argument in tool.parameters.get("required", ())
        for name, value in _leaves(argument, whole):
            text = loosely(as_text(value))
            if value is None or isinstance(value, bool) or value in offered or not (text or is_required):
                continue
            is_held = _holds(counts if len(text) < 2 else everything, text)
            is_own = _NAMES_OWN_WORDS.search(name) and not (strictly and isinstance(value, str))
            if _NAMES_IDENTIFIER.search(name) and not name.startswith("page_"):
                is_word = not re.search(r"[\d@_-]", text) and not _holds(facts, text)
                is_given = _given_as_id(said, name, text) if is_word else _holds(everything, text)
                if not (is_given or ("_num" in name and value != 1 and _spelt(said, value))):
                    guesses.append(Guess(argument, True))
            elif is_own or (is_held and not _ONLY_POINTS.match(text)) or _spelt(said, value):
                continue
            elif isinstance(value, str) and _LOOKS_LIKE_IDENTIFIER.fullmatch(text):
                guesses.append(Guess(argument, not _NAMES_TIME.search(name)))
            elif is_required and (strictly or len(text) <= _LONGEST_VALUE):
                guesses.append(Guess(argument, False))
    return sorted(guesses, key=lambda guess: not guess.is_identifier)


def with_whole_codes(prompt: Prompt, call: ToolCall) -> ToolCall:
    """A model that is given `ORD-2041` sometimes writes `2041`. The letters are put back."""
    said = "\n".join(message.text for message in prompt.messages if message.role != "assistant")
    said = unicodedata.normalize("NFKC", said)

    def whole(name: str, value: Any) -> Any:
        if not (isinstance(value, str) and value[:1].isdigit() and _NAMES_IDENTIFIER.search(_snake(name))):
            return value
        code = rf"(?<![\w-])(?:(?!ID|NO|TEL)[A-Z]+[-_]?|[a-z]{{2,4}}[-_])?{re.escape(value)}(?![\w-])"
        found = set(re.findall(code, said, re.ASCII))
        return found.pop() if len(found) == 1 else value

    return replace(call, arguments={name: whole(name, value) for name, value in call.arguments.items()})


def _holds(source: str, text: str) -> bool:
    """Whatever the spaces and dashes within it, but not as a piece of a longer code."""
    characters = re.sub(r"[\s#()_-]", "", re.sub(r"^(\d+)\.0$", r"\1", text))
    if not characters:
        return False
    body = r"[\s#(),_-]{0,2}".join(map(re.escape, characters))
    before = r"(?<![a-z0-9])" if characters[0].isascii() else ""
    after = r"(?![a-z0-9]|-\d)" if characters[-1].isascii() else ""
    return re.search(before + body + after, source) is not None


def _given_as_id(said: list[str], name: str, text: str) -> bool:
    """`alice` may be an identifier, but in "Book the Maple room" neither `Maple` nor `room` is one."""
    if not re.fullmatch(r"[a-z.]+", text) or text in (*name.split("_"), "id", "number", "my"):
        return False
    return any(
        _holds(message, text) and (_CALLED_IDENTIFIER.search(message) or len(message) < len(text) + 8)
        for message in said
    )


def _spelt(said: list[str], value: Any) -> bool:
    if value not in range(len(_NUMBER_WORDS)):
        return False
    return re.search(f"(?<![a-z])(?:{_NUMBER_WORDS[int(value)]})(?![a-z])", "\n".join(said)) is not None


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(name, item)
    else:
        yield _snake(name), value


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()


def _offered(schema: Any) -> Iterator[Any]:
    return (value for name, value in _leaves("", schema) if name in ("enum", "const", "default"))
