"""Reading what a model meant, where it or a gateway wrote that down badly. Nothing here guesses."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from callboard.base.values import TOO_DEEP, dumps, too_deep
from callboard.models.messages import Json, Message, Prompt, ToolCall, ToolSpec

_KINDS: dict[type, str] = {dict: "object", list: "array"}
_MOST_BRANCHES = 200
_RECORDS = (Prompt, Message, ToolCall, ToolSpec)


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A JSON value, a message or a prompt, with each of its texts changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {with_texts(key, change): with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [with_texts(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, _RECORDS):
        return type(value)(*[with_texts(getattr(value, name), change) for name in value.__slots__])
    return value


def whole(value: Any) -> Any:
    """With the halves of each character joined, and U+FFFD for a half that stands alone."""
    return with_texts(value, _whole_text)


def _whole_text(text: str) -> str:
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def read_arguments(text: str) -> Any:
    """Raises a ValueError unless the text is JSON that can be stored."""
    try:
        arguments = json.loads(text, parse_constant=_refuse, parse_float=_finite)
        if not too_deep(arguments):
            return arguments
    except RecursionError:
        pass
    raise ValueError(f"It {TOO_DEEP}")


def _refuse(number: str) -> NoReturn:
    raise ValueError(f"{number} is not a JSON number")


def _finite(number: str) -> float:
    return value if math.isfinite(value := float(number)) else _refuse(number)


def mended(message: Message, schema: Json | None) -> Message:
    """A model's message in whole characters, with a typed answer as its schema has it."""
    clean: Message = whole(message)
    return clean if schema is None or clean.calls else replace(clean, text=_answer(clean.text, schema))


def _answer(text: str, schema: Json) -> str:
    try:
        value = json.loads(text)
        meant = value if too_deep(value) else whole(as_meant(value, schema, schema))
        return text if meant == value else dumps(meant)
    except (ValueError, RecursionError):
        return text


def as_meant(value: Any, schema: Any, root: Json) -> Any:
    """JSON text where only a list or an object may stand is decoded, and null for a default is left out."""
    branches = _branches(schema, root)
    if isinstance(value, str) and not _allows(branches, "string"):
        try:
            decoded = json.loads(value)
        except ValueError:
            return value
        if _allows(branches, _KINDS.get(type(decoded), "")) and not too_deep(decoded):
            value = decoded
    if type(value) not in _KINDS:
        return value
    fitting = [each for each in branches if _allows([each], _KINDS[type(value)]) and _has_tags(value, each)]
    if len(fitting) != 1:
        return value
    (node,) = fitting
    if isinstance(value, list):
        places = node.get("prefixItems", [])
        return [
            as_meant(item, places[at] if at < len(places) else node.get("items"), root)
            for at, item in enumerate(value)
        ]
    fields = node.get("properties", {})
    optional = fields.keys() - set(node.get("required", ()))
    return {
        name: as_meant(item, fields.get(name, node.get("additionalProperties")), root)
        for name, item in value.items()
        if not (item is None and name in optional and not _allows(_branches(fields[name], root), "null"))
    }


def _branches(schema: Any, root: Json) -> list[Json]:
    """The alternatives that a schema offers. An empty one allows anything."""
    found, queue = [], [schema]
    for node in queue:
        if not isinstance(node, dict) or len(queue) > _MOST_BRANCHES:
            return [{}]
        if "$ref" in node:
            queue.append(root.get("$defs", {}).get(node["$ref"].removeprefix("#/$defs/")))
        elif others := node.get("anyOf") or node.get("oneOf"):
            queue += others
        else:
            found.append(node)
    return found


def _allows(branches: list[Json], kind: str) -> bool:
    kinds = (each.get("type", kind) for each in branches)
    return any(kind == each or (isinstance(each, list) and kind in each) for each in kinds)


def _has_tags(value: Any, node: Json) -> bool:
    """Whether the value agrees with the constants that tell a union's members apart."""
    fields = node.get("properties", {}) if isinstance(value, dict) else {}
    tags = {
        name: each["const"] for name, each in fields.items() if isinstance(each, dict) and "const" in each
    }
    return all(value.get(name) in (None, tag) for name, tag in tags.items())
