"""A call's arguments as a person is shown them, and how the call is kept to what they saw.

Each replay validates a call afresh, so generated defaults come out anew, and validators look again.
"""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, PydanticUserError, RootModel

from callboard.base.errors import CallboardError
from callboard.base.fields import fields_by_key, whole
from callboard.base.signature import Arguments
from callboard.base.values import canonical, decode
from callboard.core.function import FromFunction
from callboard.core.node import Node

Schema = dict[str, Any]


def parameters_of(node: Node) -> Schema | None:
    """None if it has none, or they have no JSON form."""
    try:
        parameters = node.parameters
    except (CallboardError, PydanticUserError):
        return None
    return parameters if node.kind != "transfer" and parameters.get("properties") else None


def complete(node: Node, input: Any) -> Any:
    """As JSON, with every default filled in, and under the names that the node's schema has."""
    if isinstance(node, FromFunction):
        return whole(input | {name: value for name, value in node.defaults.items() if name not in input})
    shown = whole(input)
    is_bare = not isinstance(shown, dict) and (parameters := parameters_of(node))
    return dict.fromkeys(parameters["properties"], shown) if is_bare and parameters else shown


def with_generated(node: Node, input: Any, shown: Any) -> Any:
    """The input with the values that were generated when it was shown, by a default or by a validator."""
    input = _Restoring(by_force=False).call(node, input, shown, shown)
    if isinstance(input, Arguments) and complete(node, input) != shown:
        with contextlib.suppress(ValueError):
            again = complete(node, node.parse(dict(input.given), None))
            return _Restoring(by_force=False).call(node, input, shown, again)
    return input


def has_changed(node: Node, input: Arguments) -> bool:
    """Whether validation now refuses the call, or makes something else of it."""
    before = complete(node, input)
    try:
        again = node.parse(copy.deepcopy(dict(input.given)), None)  # a validator may work in place
    except Exception:
        return True
    return bool(complete(node, with_generated(node, again, before)) != before)


def as_given(input: Any, validated: Any) -> Any:
    """The identity of a call that a person is shown. If a validator then changes it, they are asked again."""
    given = getattr(input, "given", input)
    return given if canonical(given) != canonical(validated) else validated


def as_shown(node: Node, input: Any, shown: Any) -> Any:
    """The input with the values that were shown, whatever validation makes of them now."""
    return _Restoring(by_force=True).call(node, input, shown, shown)


def with_edit_applied(node: Node, input: Any, shown: Any, edit: Any) -> tuple[Any, bool]:
    """The edited input, and whether validation left it as the person wrote it. Raises `ValueError`."""
    wanted = edited(shown, edit, node.parameters)
    # What the edit leaves alone is validated from the call's own words, so nothing is converted twice.
    given = input.given if isinstance(input, Arguments) else shown
    parsed = node.parse(edited(shown, edit, node.parameters, given), None)
    refuse_non_finite(parsed)
    input, forcing = with_generated(node, parsed, wanted), _Restoring(by_force=True)
    is_equal = complete(node, forcing.call(node, input, wanted, wanted)) == complete(node, input)
    return input, is_equal and not forcing.has_failed


def edited(shown: Any, edit: Any, schema: Schema, base: Any = None, root: Schema | None = None) -> Any:
    """`base`, or else what was shown, with all that an edit changes. Only objects with fields are merged."""
    is_object = isinstance(shown, dict) and isinstance(edit, dict)
    if not is_object or (fields := _properties(schema, root or schema, shown, edit)) is None:
        return edit
    parts = fields_by_key(base)
    given = {key: getattr(base, name) for key, (name, _) in parts.items() if _was_given(base, name)}
    start = dict(base) if isinstance(base, Mapping) else given if parts else shown
    return start | {
        key: edited(shown.get(key), value, fields.get(key, {}), start.get(key), root or schema)
        for key, value in edit.items()
        if key not in shown or shown[key] != value
    }


def _properties(schema: Any, root: Schema, shown: Schema, edit: Schema) -> dict[str, Any] | None:
    """Of a union, those of the member that was shown, provided that the edit keeps to it."""
    if not isinstance(schema, dict):
        return None
    if "$ref" in schema:
        schema = root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})
    choices = [one for one in schema.get("anyOf") or schema.get("oneOf", ()) if one != {"type": "null"}]
    members = [_properties(one, root, shown, edit) for one in choices]
    if len(members) <= 1:
        return members[0] if members else schema.get("properties")
    pairs = [*shown.items(), *edit.items()]
    for fields in filter(None, members):
        if all(key in fields and fields[key].get("const", value) == value for key, value in pairs):
            return fields
    return None


def computed(value: Any) -> Iterator[tuple[str, Any]]:
    """The computed fields of the models in a call's arguments, which are no part of their schema."""
    if isinstance(value, BaseModel):
        yield from ((name, canonical(getattr(value, name))) for name in type(value).model_computed_fields)
        value = dict(value)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from computed(item)


def refuse_non_finite(value: Any, *, but_infinity: bool = False) -> None:
    """Every comparison with NaN is false, so it would slip past any rule. Validation makes one from text."""
    if isinstance(value, float | Decimal):
        is_nan = value.is_nan() if isinstance(value, Decimal) else math.isnan(value)
        if is_nan or (abs(value) == math.inf and not but_infinity):
            raise ValueError(f"{value} is not a finite number")
    elif isinstance(value, dict | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, dict) else value:
            refuse_non_finite(item, but_infinity=but_infinity)
    elif not isinstance(value, str | int):
        for name, _ in fields_by_key(value).values():
            if _was_given(value, name):
                refuse_non_finite(getattr(value, name), but_infinity=but_infinity)


def _was_given(value: Any, name: str) -> bool:
    """A dataclass cannot tell."""
    return not isinstance(value, BaseModel) or name in value.model_fields_set


@dataclasses.dataclass
class _Restoring:
    """Puts shown values back in a copy. `again` is the picture of a second validation, or else `shown`."""

    by_force: bool
    has_failed: bool = False

    def call(self, node: Node, input: Any, shown: Any, again: Any) -> Any:
        if not isinstance(node, FromFunction):
            if isinstance(now := whole(input), dict) or not isinstance(shown, dict):
                return self._value(input, shown, again, None)
            if not (isinstance(now, list) and len(shown) == 1):
                return input
            (key,) = shown
            return self._value(input, shown[key], again.get(key), None)
        restored, fields = copy.copy(input), node._signature.fields
        for name, now in (node.defaults | input).items():
            if name in shown:
                is_generated = name in getattr(input, "generated", ())
                kind = fields[name].annotation if name in fields else Any
                if (value := self._value(now, shown[name], again.get(name), kind, is_generated)) is not now:
                    restored[name] = value
        return restored

    def _value(self, value: Any, shown: Any, again: Any, kind: Any, is_generated: bool = False) -> Any:
        now = whole(value)
        if now == shown:
            return value
        if not is_generated and type(now) is type(shown) is type(again):
            if isinstance(now, dict) and fields_by_key(value) and not isinstance(value, RootModel):
                return self._object(value, shown, again)
            if type(value) is dict and value.keys() == shown.keys() == again.keys():
                return {key: self._value(item, shown[key], again[key], None) for key, item in value.items()}
            if type(value) in (list, tuple) and len(value) == len(shown) == len(again):
                return type(value)(self._value(*each, None) for each in zip(value, shown, again, strict=True))
        if not (is_generated or self.by_force or (again is not shown and again != now)):
            return value
        try:
            return decode(shown, kind or type(value))
        except (ValueError, PydanticUserError):
            self.has_failed = True
            return value

    def _object(self, value: Any, shown: dict[str, Any], again: dict[str, Any]) -> Any:
        restored = copy.copy(value)
        for key, (name, field) in fields_by_key(value).items():
            key = key if key in shown else name  # format 1 showed fields by their names
            if key in shown:
                is_given = isinstance(value, BaseModel) and name in value.model_fields_set
                is_generated = bool(field.default_factory) and not is_given
                part = getattr(value, name, None), shown[key], again.get(key), field.annotation
                object.__setattr__(restored, name, self._value(*part, is_generated))
        return restored
