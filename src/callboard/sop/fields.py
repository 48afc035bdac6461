"""The types of a case's fields, kept as JSON schemas so that they can be stored and shown as forms."""

import ast
import contextlib
import copy
import inspect
import json
import re
from collections.abc import Sequence
from typing import Any

from callboard.base.calendars import Calendar, read_date, read_moment
from callboard.base.errors import CallboardError
from callboard.base.options import closest
from callboard.base.signature import schema_problem
from callboard.base.values import TOO_DEEP, as_text, jsonable, refuse_deep
from callboard.journal.records import Artifact
from callboard.sop.faults import suggest

Schema = dict[str, Any]
FILE: Schema = {"type": "object", "title": "file", "required": ["id", "name", "media_type", "size"]}
_TYPES: dict[str, Schema] = {
    "str": {"type": "string"},
    "int": {"type": "integer"},
    "float": {"type": "number"},
    "bool": {"type": "boolean"},
    "list": {"type": "array"},
    "dict": {"type": "object"},
    "date": {"type": "string", "format": "date", "$comment": "date"},
    "datetime": {"type": "string", "format": "date-time", "$comment": "datetime"},
    "file": FILE,
    "any": {},
}
_OTHER_NAMES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "artifact": "file"}
_LONGEST_TYPE = 200
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def read_type(given: Any) -> Schema:
    """From `str`, `list[int]`, `str | None`, `int = 0`, a list of values, or a JSON schema.

    A field is optional if its schema has a default.
    """
    if isinstance(given, dict):
        return _own_schema(jsonable(given, "This schema"))
    if isinstance(given, list | tuple) and given:
        values = jsonable(given, "This list")
        return {"enum": values} | ({"default": None} if None in values else {})
    written = given.__name__ if inspect.isclass(given) else re.sub(r"typing\.|datetime\.", "", str(given))
    kind, has_default, default = (part.strip() for part in written.partition("="))
    if len(kind) > _LONGEST_TYPE:
        raise CallboardError("This is too long to be a type. Write it as a JSON schema.")
    optional = kind.replace(" ", "").endswith(("|None", "|null"))
    schema = _named(kind.rpartition("|")[0].strip() if optional else kind)
    if optional:
        schema = {"anyOf": [schema, {"type": "null"}], "default": None}
    if has_default:
        schema["default"] = _literal(default)
        if schema_problem(schema["default"], schema):
            raise CallboardError(f"The default {default} is no {kind}. For none, write `{kind} | None`.")
    return schema


def _named(kind: str) -> Schema:
    if kind.startswith("list[") and kind.endswith("]"):
        return {"type": "array", "items": _named(kind[5:-1].rpartition(".")[2])}
    name = _OTHER_NAMES.get(kind.lower(), kind.lower())
    if name not in _TYPES:
        forms = "A type may also be `str | None`, `int = 0`, a list of values or a JSON schema."
        raise CallboardError(f"{kind} is not a type. {suggest(kind, _TYPES, forms)}")
    return dict(_TYPES[name])


def _literal(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        try:
            value = read(text)
            refuse_deep(value, "The default")
            return jsonable(value, "The default")
        except RecursionError:
            raise CallboardError(f"The default {TOO_DEEP}.") from None
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
    return text


def _own_schema(schema: Schema) -> Schema:
    from jsonschema import Draft202012Validator, SchemaError

    if schema and not schema.keys() & {*Draft202012Validator.VALIDATORS, "default", "description"}:
        raise CallboardError("A mapping here must be a JSON schema. For fields inside a field, write `dict`.")
    if '"$ref"' in json.dumps(schema):
        raise CallboardError("A field's schema cannot use $ref. Write the part out.")
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise CallboardError(f"This is not a valid JSON schema: {error.message}.") from None
    return schema


def form(fields: dict[str, Schema]) -> Schema:
    needed = [name for name, schema in fields.items() if "default" not in schema]
    return {"type": "object", "properties": fields, "required": needed, "additionalProperties": False}


def defaults(schema: Schema) -> dict[str, Any]:
    return {name: copy.deepcopy(p["default"]) for name, p in schema["properties"].items() if "default" in p}


def core_of(schema: Schema) -> Schema:
    """Without its `| None`."""
    choices = schema.get("anyOf", [])
    return choices[0] if choices[1:] == [{"type": "null"}] else schema


def _in_iso(value: Any, schema: Schema, calendar: Calendar | None) -> Any:
    schema = core_of(schema)
    if isinstance(value, list) and isinstance(schema.get("items"), dict):
        return [_in_iso(item, schema["items"], calendar) for item in value]
    if value is None or (kind := schema.get("$comment")) not in ("date", "datetime"):
        return value
    return (read_date(value) if kind == "date" else read_moment(value, calendar)).isoformat()


def with_iso_dates(values: dict[str, Any], schema: Schema, calendar: Calendar | None) -> dict[str, Any]:
    """However they were spelt. What is no date is left for `misfit` to refuse."""
    tidy = dict(values)
    for name in values.keys() & schema["properties"].keys():
        with contextlib.suppress(CallboardError):
            tidy[name] = _in_iso(values[name], schema["properties"][name], calendar)
    return tidy


def _problem(value: Any, schema: Schema) -> str | None:
    try:
        _in_iso(value, schema, None)
    except CallboardError as error:
        return str(error)
    return schema_problem(value, schema)


def placeholders(text: str) -> list[str]:
    return _PLACEHOLDER.findall(text)


def filled(text: str, case: dict[str, Any]) -> str:
    """Only the names of the case's fields are filled in. Any other braces stay."""

    def value_of(found: re.Match[str]) -> str:
        return found[0] if found[1] not in case else "" if case[found[1]] is None else as_text(case[found[1]])

    return _PLACEHOLDER.sub(value_of, text)


def people_in(text: str, case: dict[str, Any]) -> list[str]:
    """Whom a name such as "{manager}" stands for: several if the field is a list, and nobody if empty."""
    names = placeholders(text)
    if any(not str("" if case.get(name) is None else case[name]).strip() for name in names):
        return []
    if names and text == f"{{{names[0]}}}" and isinstance(listed := case[names[0]], list):
        return [as_text(one).strip() for one in listed if one is not None and as_text(one).strip()]
    return [filled(text, case).strip()]


def misfit(values: dict[str, Any], schema: Schema, *, others: bool = False) -> str | None:
    """What keeps values from filling a form. With `others`, fields that it does not list may be there."""
    listed, problems = schema["properties"], []
    for name, value in values.items():
        if name not in listed and not others:
            hint = f"did you mean {match}?" if (match := closest(name, listed)) else None
            problems.append(f"it has no field {name!r} ({hint or 'it has ' + (', '.join(listed) or 'none')})")
        elif name in listed and (problem := _problem(value, listed[name])):
            problems.append(f"{name}: {problem}")
    problems += [f"{name} is missing" for name in schema["required"] if name not in values]
    return "; ".join(problems[:8]) or None


def holds_files(name: str, schema: Schema) -> type | None:
    """`dict` for a field that takes one file, `list` for one that takes several, or else None."""
    schema = core_of(schema)
    if schema.get("title") == FILE["title"]:
        return dict
    return list if schema.get("items") == FILE or (name == "files" and not schema) else None


def filled_with_files(owner: str, artifacts: Sequence[Artifact], listed: dict[str, Schema]) -> dict[str, Any]:
    """Files fill the fields of type `file` in order, and one of type `list[file]` takes the rest."""
    files, values = jsonable(list(artifacts), "The files"), dict[str, Any]()
    for name, schema in listed.items():
        if files and (kind := holds_files(name, schema)):
            values[name], files = (files[0], files[1:]) if kind is dict else (files, [])
    if files:
        raise CallboardError(
            f"{owner} has no field for {files[0]['name']}. It needs one of type file or list[file]."
        )
    return values
