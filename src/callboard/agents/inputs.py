"""An agent's input as a message."""

from typing import Any

from callboard.core.values import as_text, jsonable


def is_file(value: Any) -> bool:
    """Whether this is the JSON form of a `File`."""
    return isinstance(value, dict) and value.keys() == {"media_type", "data", "name"}


def text_and_files(input: Any) -> tuple[str, list[dict[str, str]]]:
    """A list that holds files is a message with attachments. Any other value is sent as its JSON."""
    value = jsonable(input, "The input")
    parts = value if isinstance(value, list) else [value]
    files = list(filter(is_file, parts))
    return "\n".join(as_text(part) for part in parts if not is_file(part)) if files else as_text(value), files
