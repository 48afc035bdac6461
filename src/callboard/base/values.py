"""Values as the journal holds them: JSON, restored through type annotations.

Python's own parser gives up at a depth that depends on the caller's stack, and Pydantic's at 200, so a value
that one of them took could still break a later step, or the replay.
"""

import dataclasses
import hashlib
import json
import math
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json, to_jsonable_python

from callboard.base.errors import CallboardError
from callboard.base.watched import Watched

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False)
_SORTING = json.JSONEncoder(sort_keys=True)


def dumps(value: Any) -> str:
    """The one serializer for all that is stored or shown to a model. It keeps Chinese as it is."""
    text = _ENCODER.encode(value)
    # A lone surrogate has no UTF-8 form, but it has a JSON escape.
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def loads(text: str) -> Any:
    """What `dumps` was given."""
    try:
        return from_json(text)  # several times as fast
    except (ValueError, TypeError):  # a lone surrogate, or deep nesting
        return json.loads(text)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value)


def fields_of(record: Any) -> dict[str, Any]:
    """Of a dataclass with slots. `dataclasses.asdict` copies each value, which takes ten times as long."""
    return {name: getattr(record, name) for name in record.__slots__}


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def one_line(value: Any, length: int = 160) -> str:
    return clip(" ".join(as_text(value).split()), length)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def adapter(annotation: Any) -> TypeAdapter[Any]:
    try:
        hash(annotation)
    except TypeError:
        return TypeAdapter(annotation)
    # The repr is part of the key because `int | str` equals `str | int`.
    return _cached_adapter(annotation, repr(annotation))


@lru_cache(maxsize=1024)
def _cached_adapter(annotation: Any, _spelling: str) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def _is_own_json(value: Any, annotation: Any) -> bool:
    """It cannot be changed, and is sure to come back the same, so it needs no round trip."""
    kind = type(value)
    if annotation is not kind and annotation is not Any:
        return False
    return (
        value is None
        or kind is bool
        or (kind is int and abs(value) < 2**63)
        or (kind is str and value.isascii())
    )


def encode(value: Any, annotation: Any, what: str) -> Any:
    """The JSON form of `value`, provided that `decode` gives the very same value back."""
    if _is_own_json(value, annotation):
        return value
    try:
        if annotation is Any:
            stored = restored = json.loads(dumps(value))
        else:
            text = adapter(annotation).dump_json(value, warnings="error", round_trip=True, by_alias=True)
            stored, restored = json.loads(text), adapter(annotation).validate_json(text)
        if same(value, restored):
            return stored
    except (TypeError, ValueError, RecursionError, PydanticUserError):
        pass
    shown = f"it {TOO_DEEP}" if too_deep(value) else clip(repr(value), 120)
    raise CallboardError(
        f"{what} cannot be stored, because it would not come back the same: {shown}. "
        "Use plain JSON values (dict, list, str, number, bool, None), or a value that matches a precise "
        "type annotation, such as a Pydantic model."
    )


def decode(stored: Any, annotation: Any) -> Any:
    """Always a fresh copy, so that a caller who changes it cannot change the journal."""
    if _is_own_json(stored, annotation):
        return stored
    text = dumps(stored)
    return json.loads(text) if annotation is Any else adapter(annotation).validate_json(text)


def jsonable(value: Any, what: str) -> Any:
    """The JSON form of a value that is only ever read as JSON, by a model or a person."""
    try:
        return json.loads(json.dumps(to_jsonable_python(value)), parse_constant=str)
    except (TypeError, ValueError, RecursionError) as error:
        raise CallboardError(f"{what} has no JSON form ({error}). Use JSON values or a model.") from error


def same(a: Any, b: Any) -> bool:
    """Equal, and of the same types all the way down; only an int may come back as a float."""
    if type(a) is not type(b):
        if Watched in (type(a), type(b)):
            return isinstance(a, dict) and isinstance(b, dict) and same(dict(a), dict(b))
        return type(a) is int and type(b) is float and a == b
    if type(a) in (str, int):
        return bool(a == b)
    if isinstance(a, dict):
        return same(list(a), list(b)) and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, BaseModel):
        return all(same(value, getattr(b, name, None)) for name, value in a)
    if dataclasses.is_dataclass(a):
        return all(same(getattr(a, f.name), getattr(b, f.name)) for f in dataclasses.fields(a))
    return bool(a == b)


def canonical(value: Any) -> Any:
    """A JSON picture of any value that is the same in every process. It need not be reversible."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {str(key): canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(canonical, value), key=dumps)
    if isinstance(value, BaseModel):
        # Defaults are left out: a new optional field, or a default of "now", is not a changed argument.
        return {name: canonical(item) for name, item in value if name in value.model_fields_set}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: canonical(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if hasattr(value, "__next__"):  # reading an iterator would use it up
        return "<iterator>"
    return to_jsonable_python(value, bytes_mode="hex", fallback=lambda other: f"<{type(other).__name__}>")


def picture(value: Any) -> Any:
    """For the record, of a value that may have no JSON form at all."""
    try:
        return canonical(value)
    except Exception:
        return f"<{type(value).__name__}>"


def digest(*parts: Any, length: int = 16) -> str:
    """A short, stable hash of JSON values, whatever the order of their keys."""
    return hashlib.sha256(_SORTING.encode(parts).encode()).hexdigest()[:length]


def explain(error: ValidationError) -> str:
    """A validation error on one line, for a model or a person to act on."""
    problems = []
    for problem in error.errors(include_url=False)[:8]:
        place = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{place}: {message}" if place else message)
    return "; ".join(problems)


DEEPEST = 100
TOO_DEEP = f"is nested more than {DEEPEST} levels deep"
_CONTAINERS = (dict, list, tuple)


def too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(DEEPEST):
        if not level:
            return False
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        # By identity, or a value that holds itself twice would double at each level.
        level = list({id(item): item for item in inner if isinstance(item, _CONTAINERS)}.values())
    return bool(level)


def refuse_deep(value: Any, what: str) -> None:
    if too_deep(value):
        raise CallboardError(f"{what} {TOO_DEEP}. Flatten it, or give it as text.")
