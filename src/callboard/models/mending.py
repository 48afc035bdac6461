"""Reading what a model meant, where it or a gateway wrote that down badly. Nothing here guesses."""

import dataclasses
import json
from typing import Any

from callboard.base.values import dumps, too_deep
from callboard.models.messages import Message

_KINDS: dict[type, str] = {dict: "object", list: "array"}
_MOST_BRANCHES = 200


def whole(value: Any) -> Any:
    """A JSON value with the halves of each character joined, and U+FFFD for a half that stands alone."""
    if isinstance(value, str):
        return (
            value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )
    if isinstance(value, dict):
        return {whole(key): whole(item) for key, item in value.items()}
    return [whole(item) for item in value] if isinstance(value, list | tuple) else value


def mended(message: Message, schema: dict[str, Any] | None) -> Message:
    """A model's message in whole characters, with a typed answer as its schema has it."""
    calls = tuple(
        dataclasses.replace(
            call,
            name=whole(call.name),
            arguments=whole(call.arguments),
            id=whole(call.id),
            malformed=whole(call.malformed),
        )
        for call in message.calls
    )
    text = whole(message.text)
    if schema is not None and not calls:
        text = _answer(text, schema)
    return dataclasses.replace(
        message, text=text, calls=calls, reasoning=whole(message.reasoning), native=whole(message.native)
    )


def _answer(text: str, schema: dict[str, Any]) -> str:
    try:
        value = json.loads(text)
        meant = value if too_deep(value) else whole(as_meant(value, schema, schema))
        return text if meant == value else dumps(meant)
    except (ValueError, RecursionError):
        return text


def as_meant(value: Any, schema: Any, root: dict[str, Any]) -> Any:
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


def _branches(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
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


def _allows(branches: list[dict[str, Any]], kind: str) -> bool:
    kinds = (each.get("type", kind) for each in branches)
    return any(kind == each or (isinstance(each, list) and kind in each) for each in kinds)


def _has_tags(value: Any, node: dict[str, Any]) -> bool:
    """Whether the value agrees with the constants that tell a union's members apart."""
    fields = node.get("properties", {}) if isinstance(value, dict) else {}
    tags = {
        name: each["const"] for name, each in fields.items() if isinstance(each, dict) and "const" in each
    }
    return all(value.get(name) in (None, tag) for name, tag in tags.items())
