"""A node's result in the journal, where its type would not read its own JSON back.

A model may have aliases, exclude a field, or convert in a validator. Such a result is stored part by part,
and put together again without validation. So only the journal is read this way, never what someone sends.
"""

import contextlib
import dataclasses
import math
import re
import weakref
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any, get_args
from uuid import UUID

from pydantic import (
    BaseModel,
    PlainSerializer,
    PydanticUserError,
    Secret,
    SecretBytes,
    SecretStr,
    WrapSerializer,
)

from callboard.base.annotations import converts, has_fields, parts_of
from callboard.base.errors import CallboardError
from callboard.base.values import (
    EXACT,
    MAPPINGS,
    adapter,
    as_mapping,
    decode,
    dumps,
    encode,
    is_exact,
    jsonable,
    models_in,
    native,
    same,
    zoned,
)

_TYPE, _VALUE = "$type", "$value"
_TAGS = re.compile(r'\{"\$type":"([^"]+)"')
_COLLECTIONS = (tuple, set, frozenset, deque)
_OF_TABLES = (dict, *MAPPINGS, float, date, datetime, timedelta, Decimal)
_COMMON = (*_COLLECTIONS, *_OF_TABLES, bytes, time, UUID, type(Path()))
_checked: weakref.WeakSet[Any] = weakref.WeakSet()
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, set, dict)}  # of a defaultdict


def check_keepable(annotation: Any, name: str) -> None:
    """Before the work is done, and not after."""
    if annotation in (Any, str, int):
        return
    try:
        shape = adapter(annotation)
    except PydanticUserError as error:
        raise CallboardError(
            f"The results of {name} could not be stored, so it is not run: {error.message.split('. ')[0]}. "
            "Return JSON values, a dataclass or a Pydantic model, and annotate it so."
        ) from None
    if shape not in _checked and _hides_secret(annotation):
        raise CallboardError(
            f"The results of {name} hold a secret, which is never stored, so it is not run. "
            "Read the secret where it is used, or pass it through ctx.deps."
        )
    _checked.add(shape)


def _hides_secret(annotation: Any) -> bool:
    """Not where a serializer of the user's may reveal it."""
    parts = list(parts_of(annotation))
    own = [part.__pydantic_decorators__ for part in parts if hasattr(part, "__pydantic_decorators__")]
    if any(one.field_serializers or one.model_serializers for one in own):
        return False
    kinds = [part for part in parts if type(part) is type]
    has_secret = any(issubclass(kind, Secret | SecretStr | SecretBytes) for kind in kinds)
    return has_secret and not any(isinstance(part, PlainSerializer | WrapSerializer) for part in parts)


def keep(value: Any, annotation: Any, what: str) -> Any:
    """The JSON form of a result, from which `restore` gives the same value back."""
    try:
        stored = encode(value, annotation, what)
        # Data that only looks like this form must not be taken for it.
        return {EXACT: _taken_apart(native(value)), "json": stored} if is_exact(stored) else stored
    except CallboardError:
        with contextlib.suppress(Exception):
            plain = native(value)
            tree = _taken_apart(plain)
            tags = _tags(tree)
            has_models = any(has_fields(part) and part.__qualname__ in tags for part in parts_of(annotation))
            is_annotated = Any not in (annotation, *get_args(annotation)[:1])  # a workflow wraps the Any
            if (is_table := is_annotated and is_of_tables(tree)) and not converts(annotation):
                adapter(annotation).dump_python(plain, warnings="error")
            # Any other value simply does not have its annotated type, which the error says.
            if has_models or is_table or converts(annotation) or not same(plain, value):
                stored = {EXACT: tree, "json": jsonable(plain, what)}
                if same(plain, restore(stored, annotation)):
                    return stored
        raise


def _tags(tree: Any) -> set[str]:
    return set(_TAGS.findall(dumps(tree)))


def is_of_tables(tree: Any) -> bool:
    """Whether it is more than JSON only by what counting and pandas give, such as NaN, dates and int keys."""
    return set() < _tags(tree) <= {kind.__qualname__ for kind in _OF_TABLES}


def restore(stored: Any, annotation: Any) -> Any:
    """Raises `ValidationError` if the type no longer takes it."""
    if not is_exact(stored):
        return decode(stored, annotation)
    try:
        return _put_together(stored[EXACT], _kinds(annotation))
    except KeyError:  # the code has changed since
        return decode(stored["json"], annotation)


def reads_back(value: Any, show: Callable[[Any], Any] = lambda model: zoned(model, "")) -> bool:
    """Whether validating the JSON of each model in it gives that model again."""
    try:
        return all(same(native(model), decode(show(model), type(model))) for model in models_in(value))
    except Exception:  # a validator may raise anything on a value that it has converted already
        return False


def beside(value: Any, shown: Any) -> dict[str, Any] | None:
    """What to store beside the JSON that stands for a value, for `revived`. None if it cannot be kept."""
    try:
        return {EXACT: _taken_apart(native(value)), "json": shown}
    except Exception:
        return None


def revived(shown: Any, kept: Any, annotation: Any) -> Any:
    """The value that `shown` stands for; or `shown`, if that has changed, or the type has other parts."""
    with contextlib.suppress(KeyError):
        if kept and kept["json"] == shown:
            return _put_together(kept[EXACT], _kinds(annotation))
    return shown


def _kinds(annotation: Any) -> dict[str, Any]:
    return {kind.__qualname__: kind for kind in (*_COMMON, *parts_of(annotation)) if isinstance(kind, type)}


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
    if factory := getattr(value, "default_factory", None):
        tag["factory"] = factory.__name__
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
    elif issubclass(kind, dict):
        return as_mapping(kind, dict(inner), _FACTORIES[part["factory"]] if "factory" in part else None)
    elif issubclass(kind, (float, *_COLLECTIONS)):
        return kind(*inner) if hasattr(kind, "_fields") else kind(inner)
    else:
        return decode(inner, kind)
    made = object.__new__(kind)
    for name, value in state.items():
        object.__setattr__(made, name, value)
    return made
