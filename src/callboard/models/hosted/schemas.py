"""JSON Schema, cut down to the subset that an endpoint takes.

What is cut is only a hint to the model: arguments and answers are validated against the whole schema.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from callboard.base.values import digest, dumps
from callboard.models.messages import Json
from callboard.models.options import Dialect

_BY_NAME = ("properties", "$defs", "definitions", "patternProperties")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not", "propertyNames")
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = ("$schema", "$id", "title", "discriminator", "examples")
_SHAPE = ("type", "properties", "required", "additionalProperties", "items", "anyOf", "enum", "const")
_STRICT_KEYWORDS = (*_SHAPE, *_DEFINITIONS, "$ref", "description")
_MOST_INLINED = 500  # definitions that share definitions can double in size at each level


class _Unfit(Exception):
    pass


def for_endpoint(schema: Json, dialect: Dialect) -> Json:
    """An object's schema in `dialect`."""
    schema = {"type": "object", "properties": {}, **open_root(schema)}
    if dialect == "full":
        return schema
    if dialect == "gemini":
        return _map(schema, _for_gemini)
    return _map(inline(schema), _for_kimi) if dialect == "kimi" else inline(schema)


def strict(schema: Json, *, recursion: bool = True) -> Json | None:
    """The closed form that constrained decoding needs, or None if the schema has none."""
    try:
        flat = inline(schema)
        if not recursion and any(key in flat for key in _DEFINITIONS):
            return None
        return _map(flat, _closed)
    except _Unfit:
        return None


def unions(schema: Json) -> int:
    """How many of its subschemas offer a choice of types."""
    found: list[bool] = []

    def note(node: Json) -> Json:
        found.append("anyOf" in node or isinstance(node.get("type"), list))
        return node

    _map(schema, note)
    return sum(found)


def with_names(schema: Json, pattern: str, aliases: dict[str, str]) -> Json:
    """Properties whose names do not fit get others, which are added to `aliases`."""

    def rename(node: Json) -> Json:
        unfit = [name for name in node.get("properties", ()) if not re.fullmatch(pattern, name)]
        if not unfit:
            return node
        aliases.update({name: f"p_{digest(name, length=8)}" for name in unfit})
        properties = dict(node["properties"])
        for name in unfit:  # the name is what tells the model the meaning
            field = properties[name] if isinstance(properties[name], dict) else {}
            properties[name] = field | {"description": f"{name}: {field.get('description', '')}".rstrip(": ")}
        node = node | {"properties": {aliases.get(name, name): each for name, each in properties.items()}}
        if "required" in node:
            node["required"] = [aliases.get(name, name) for name in node["required"]]
        return node

    return _map(schema, rename) if pattern else schema


def open_root(schema: Json) -> Json:
    """Pydantic gives a recursive model a root that is only a reference."""
    target = _target(schema, schema.get("$ref"))
    return {**target, **_without(schema, ("$ref",))} if target else schema


def wrap(schema: Json, name: str) -> Json:
    """An object whose one property `name` has the given schema."""

    def moved(node: Json) -> Json:
        reference = node.get("$ref", "")
        if reference.startswith("#") and not reference.startswith(("#/$defs/", "#/definitions/")):
            return {**node, "$ref": f"#/properties/{name}{reference[1:]}"}
        return node

    schema = _map(schema, moved)
    shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
    return {"type": "object", "properties": {name: _without(schema, shared)}, "required": [name], **shared}


def inline(schema: Json) -> Json:
    """References replaced by what they name. A recursive one has to stay, and so do its definitions."""
    left, kept = _MOST_INLINED, False

    def expand(node: Json, inside: tuple[str, ...]) -> Json:
        nonlocal left, kept
        if not isinstance(reference := node.get("$ref"), str):
            return node
        target = _target(schema, reference)
        if target is None or reference in inside or left <= 0:
            kept = True
            return node
        left -= 1
        expanded = _map(target, lambda inner: expand(inner, (*inside, reference)))
        return {**expanded, **_without(node, ("$ref",))}

    flat = _map(_without(schema, _DEFINITIONS), lambda node: expand(node, ()))
    return {**schema, **flat} if kept else flat


def _target(root: Json, reference: Any) -> Json | None:
    match reference.split("/") if isinstance(reference, str) else []:
        case ["#", "$defs" | "definitions" as group, name]:
            target = root.get(group, {}).get(name)
            return target if isinstance(target, dict) else None
    return None


def _map(schema: Json, change: Callable[[Json], Json]) -> Json:
    """Changes every subschema, innermost first; a property named like a keyword is not one."""

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(item) for item in value]
        return _map(value, change) if isinstance(value, dict) else value

    node = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME:
            node[key] = {name: visit(item) for name, item in value.items()}
        elif key in _NESTED:
            node[key] = visit(value)
    return change(node)


def _without(node: Json, keys: Collection[str]) -> Json:
    return {key: value for key, value in node.items() if key not in keys}


def _described(node: Json, keys: Collection[str]) -> Json:
    """Moves keywords that the endpoint refuses into the description, where the model still reads them."""
    notes = ", ".join(f"{key}: {dumps(value)}" for key, value in node.items() if key in keys)
    if not notes:
        return node
    return {**_without(node, keys), "description": f"{node.get('description', '')} ({notes})".strip()}


def _plain(node: Json) -> Json:
    return {("anyOf" if key == "oneOf" else key): node[key] for key in node if key not in _ANNOTATIONS}


def _for_gemini(node: Json) -> Json:
    node = _described(_plain(node), ("format", "exclusiveMinimum", "exclusiveMaximum"))
    if "const" in node:
        node["enum"] = [node.pop("const")]
    return {"$ref": node["$ref"]} if "$ref" in node else node


def _for_kimi(node: Json) -> Json:
    node = _plain(node)
    if "$ref" in node:
        return {"$ref": node["$ref"]}
    if "anyOf" in node and "type" in node:
        if "properties" in node:
            return _described(node, ("anyOf",))
        kind = node.pop("type")
        node["anyOf"] = [each if "$ref" in each else {"type": kind, **each} for each in node["anyOf"]]
    positions = node.pop("prefixItems", node.get("items"))
    if isinstance(positions, list):
        node["items"] = {"anyOf": positions} if positions else {}
    return node


def _closed(node: Json) -> Json:
    node = _plain(node)
    if "$ref" in node:
        return {"$ref": node["$ref"]}
    if node.keys() & {"allOf", "not", "prefixItems", "patternProperties"}:
        raise _Unfit
    if not node.keys() & {"type", "anyOf", "enum", "const"} or node.keys() >= {"type", "anyOf"}:
        raise _Unfit
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if "array" in kinds and not isinstance(node.get("items"), dict):
        raise _Unfit
    if "object" in kinds:
        if node.get("additionalProperties", not node.get("properties")) is not False:
            raise _Unfit
        properties = node.get("properties", {})
        node |= {"properties": properties, "required": list(properties), "additionalProperties": False}
    return _described(node, node.keys() - _STRICT_KEYWORDS)
