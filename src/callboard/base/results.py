"""A node's result in the journal, where its type would not read its own JSON back.

A model may have aliases, exclude a field, or convert in a validator. Such a result is stored part by part,
and put together again without validation. So only the journal is read this way, never what someone sends.
"""

import contextlib
import dataclasses
import math
from collections import deque
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any
from uuid import UUID

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    PlainValidator,
    PydanticUserError,
    WrapValidator,
)

from callboard.base.annotations import parts_of
from callboard.base.errors import CallboardError
from callboard.base.values import EXACT, adapter, decode, dumps, encode, is_exact, jsonable, native, same

_TYPE, _VALUE = "$type", "$value"
_COLLECTIONS = (tuple, set, frozenset, deque)
_COMMON = (*_COLLECTIONS, dict, float, bytes, date, datetime, time, timedelta, Decimal, UUID, type(Path()))
_VALIDATORS = AfterValidator | BeforeValidator | PlainValidator | WrapValidator


def check_keepable(annotation: Any, name: str) -> None:
    """Before the work is done, and not after."""
    try:
        if annotation not in (Any, str, int):
            adapter(annotation)
    except PydanticUserError as error:
        raise CallboardError(
            f"The results of {name} could not be stored, so it is not run: {error.message.split('. ')[0]}. "
            "Return JSON values, a dataclass or a Pydantic model, and annotate it so."
        ) from None


def keep(value: Any, annotation: Any, what: str) -> Any:
    """The JSON form of a result, from which `restore` gives the same value back."""
    try:
        stored = encode(value, annotation, what)
        # Data that only looks like this form must not be taken for it.
        return {EXACT: _taken_apart(native(value)), "json": stored} if is_exact(stored) else stored
    except CallboardError:
        with contextlib.suppress(Exception):
            plain, parts = native(value), list(parts_of(annotation))
            tree = _taken_apart(plain)
            tags = (dumps({_TYPE: p.__qualname__})[:-1] for p in parts if p is float or _has_fields(p))
            converts = not same(plain, value) or any(isinstance(part, _VALIDATORS) for part in parts)
            # Any other value simply does not have its annotated type, which the error says.
            if converts or any(map(dumps(tree).__contains__, tags)):
                stored = {EXACT: tree, "json": jsonable(plain, what)}
                if same(plain, restore(stored, annotation)):
                    return stored
        raise


def restore(stored: Any, annotation: Any) -> Any:
    """Raises `ValidationError` if the type no longer takes it."""
    if not is_exact(stored):
        return decode(stored, annotation)
    kinds = {kind.__qualname__: kind for kind in (*_COMMON, *parts_of(annotation)) if isinstance(kind, type)}
    try:
        return _put_together(stored[EXACT], kinds)
    except KeyError:  # the code has changed since
        return decode(stored["json"], annotation)


def _has_fields(kind: Any) -> bool:
    return isinstance(kind, type) and (issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind))


def _taken_apart(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (str, int, bool) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return list(map(_taken_apart, value))
    if kind is dict and all(type(key) is str and key != _TYPE for key in value):
        return {key: _taken_apart(item) for key, item in value.items()}
    tag = {_TYPE: kind.__qualname__}
    if isinstance(value, BaseModel):
        unset = sorted(kind.model_fields.keys() - value.model_fields_set)
        private = _taken_apart(value.__pydantic_private__)
        return tag | {_VALUE: _taken_apart(dict(value)), "unset": unset, "private": private}
    if dataclasses.is_dataclass(value):
        return tag | {
            _VALUE: {f.name: _taken_apart(getattr(value, f.name)) for f in dataclasses.fields(value)}
        }
    if isinstance(value, (dict, *_COLLECTIONS)):
        return tag | {
            _VALUE: _taken_apart(list(map(list, value.items()) if isinstance(value, dict) else value))
        }
    if kind is float or isinstance(value, Enum):
        return tag | {_VALUE: str(value) if kind is float else value.name}
    return tag | {_VALUE: encode(value, kind, "")}


def _put_together(part: Any, kinds: dict[str, Any]) -> Any:
    if isinstance(part, list):
        return [_put_together(item, kinds) for item in part]
    if not isinstance(part, dict):
        return part
    if _TYPE not in part:
        return {key: _put_together(item, kinds) for key, item in part.items()}
    kind, inner = kinds[part[_TYPE]], _put_together(part[_VALUE], kinds)
    if issubclass(kind, BaseModel):
        # Not `model_construct`, which would take a field's name for another's alias.
        fields = {
            name: inner.pop(name)
            if name in inner or field.is_required()
            else field.get_default(call_default_factory=True, validated_data=inner)
            for name, field in kind.model_fields.items()
        }
        extra = inner if kind.model_config.get("extra") == "allow" else None
        state = {
            "__dict__": fields,
            "__pydantic_fields_set__": {*fields, *(extra or ())} - set(part["unset"]),
            "__pydantic_extra__": extra,
            "__pydantic_private__": _put_together(part["private"], kinds),
        }
    elif dataclasses.is_dataclass(kind):
        state = {field.name: inner[field.name] for field in dataclasses.fields(kind)}
    elif issubclass(kind, Enum):
        return kind[inner]
    elif issubclass(kind, (dict, float, *_COLLECTIONS)):
        return kind(*inner) if hasattr(kind, "_fields") else kind(inner)
    else:
        return decode(inner, kind)
    made = object.__new__(kind)
    for name, value in state.items():
        object.__setattr__(made, name, value)
    return made
