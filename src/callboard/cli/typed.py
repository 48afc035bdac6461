"""What people type, as the values that it stands for. An order number stays text, and "yes" approves."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from callboard.answers import first_fitting, readings
from callboard.base.errors import CallboardError
from callboard.base.signature import schema_problem
from callboard.cli.terminal import plain, say
from callboard.journal.records import Request

LEAVING = ("/exit", "/quit")


def ask(prompt: str) -> str:
    """A line that was piped in is shown after its prompt, as a typed one is. Raises `EOFError`."""
    if sys.stdin.isatty():
        return input(plain(prompt).plain).strip()
    say(prompt, end="")
    if (line := read_line()) is None:
        raise EOFError
    if prompt:
        say(line)
    return line


def read_line() -> str | None:
    # Unbuffered, since Python cannot exit while a thread waits inside the buffered reader.
    line: bytes = sys.stdin.buffer.raw.readline()  # type: ignore[union-attr]
    return line.decode(sys.stdin.encoding, "replace").strip() if line else None


def read_answer(text: str, request: Request) -> Any:
    return first_fitting(readings(text, request), request)


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def read_field(text: str, schema: dict[str, Any]) -> Any:
    """Whichever reading fits a field of a case."""
    return text if schema and not schema_problem(text, schema) else json_or_text(text)


def read_fields(words: Sequence[str], schema: dict[str, Any] | None) -> Any:
    """One JSON object, or NAME=VALUE pairs."""
    if len(words) == 1 and words[0].lstrip().startswith(("{", "[")):
        try:
            return json.loads(words[0])
        except ValueError as error:
            raise CallboardError(f"The fields are not valid JSON ({error}). Or write NAME=VALUE.") from None
    pairs = read_pairs(words, 'fields as NAME=VALUE or as {"name": "value"}')
    listed = schema["properties"] if schema else {}
    return {name: read_field(text, listed.get(name, {})) for name, text in pairs.items()}


def read_pairs(words: Iterable[str], form: str) -> dict[str, str]:
    pairs = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise CallboardError(f"Write {form}, not {word!r}.")
        pairs[name.strip()] = value
    return pairs
