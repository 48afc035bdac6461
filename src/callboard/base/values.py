"""Values as the journal holds them: JSON, restored through type annotations.

Python's own parser gives up at a depth that depends on the caller's stack, and Pydantic's at 200, so a value
that one of them took could still break a later step, or the replay.
"""

import contextlib
import copy
import dataclasses
import hashlib
import json
import math
import operator
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from datetime import datetime, time, timedelta
from functools import lru_cache
from typing import Any, TypeVar, cast

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from callboard.base.annotations import admit_typed_dicts, has_fields
from callboard.base.errors import CallboardError
from callboard.base.scrubbing import scrub
from callboard.base.watched import Watched
from callboard.base.zones import ZONED, revalidate, same_moment, with_zones

T = TypeVar("T")
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False)
EXACT = "$exact"  # see `base.results`
MAPPINGS = (Counter, OrderedDict, defaultdict)
_AS_THEY_ARE = frozenset([str, int, bool, type(None)])
_SORTING = json.JSONEncoder(sort_keys=True)
_BARE_QUESTIONS = {"", "ok", "okay", "go on", "go ahead", "proceed", "continue", "approve", "继续吗", "确认"}


def dumps(value: Any) -> str:
    """JSON as it is stored or shown to a model. It keeps Chinese as it is."""
    text = _ENCODER.encode(value)
    # A lone surrogate has no UTF-8 form, but it has a JSON escape.
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def quick_dumps(value: Any) -> str:
    """Five times as fast, for what is known to be JSON already: it would take a set, or NaN."""
    try:
        return to_json(value).decode()
    except PydanticSerializationError:  # a lone surrogate, or deep nesting
        return dumps(value)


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
    return dict(zip(record.__slots__, _getter(record.__slots__)(record), strict=True))


def copy_of(record: T) -> T:
    """The same for `copy.copy` and `dataclasses.replace`."""
    return type(record)(*_getter(cast(Any, record).__slots__)(record))


@lru_cache
def _getter(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    return operator.attrgetter(*names)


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
        return _cached_adapter.__wrapped__(annotation, "")
    # The repr is part of the key because `int | str` equals `str | int`.
    return _cached_adapter(annotation, repr(annotation))


@lru_cache(maxsize=1024)
def _cached_adapter(annotation: Any, _spelling: str) -> TypeAdapter[Any]:
    admit_typed_dicts(annotation)
    return TypeAdapter(annotation)


def validated(value: Any, from_python: Callable[[Any], Any], from_json: Callable[[str], Any]) -> Any:
    """A strict model takes text for a date, or a list for a tuple, only where it knows that it reads JSON."""
    try:
        if type(value) is dict and _SCALARS.issuperset(map(type, value.values())):
            return from_python(value)
        with _left_as_they_are(value):
            return from_python(value)
    except ValidationError as error:
        if any(problem["type"].endswith(("_type", "_instance_of")) for problem in error.errors()):
            with contextlib.suppress(ValueError, TypeError, RecursionError):
                return from_json(dumps(value))
        if not same(plain := native(value), value):
            return validated(plain, from_python, from_json)
        return revalidate(error, value, from_python)


def validate(value: Any, annotation: Any) -> Any:
    return validated(value, adapter(annotation).validate_python, adapter(annotation).validate_json)


@contextlib.contextmanager
def _left_as_they_are(value: Any) -> Iterator[None]:
    """Pydantic runs a model's own validators on an instance again. They may refuse it, but not convert it."""
    checked = (m for m in models_in(value) if getattr(m, "__pydantic_decorators__", None))
    saved = []
    for model in {id(m): m for m in checked if m.__pydantic_decorators__.model_validators}.values():
        with contextlib.suppress(Exception):  # it has slots, or holds what cannot be copied
            fields = vars(model)
            object.__setattr__(model, "__dict__", copy.deepcopy(fields))
            saved.append((model, fields))
    try:
        yield
    finally:
        for model, fields in saved:
            object.__setattr__(model, "__dict__", fields)


def models_in(value: Any) -> Iterator[Any]:
    """The outermost Pydantic models and dataclasses."""
    seen, waiting = set(), [value]
    while waiting:
        if type(part := waiting.pop()) in _SCALARS or id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, dict | list | tuple | set | frozenset | deque):
            waiting += _parts(part)
        elif has_fields(type(part)):
            yield part


def native(value: Any) -> Any:
    """With Python's own values in place of NumPy's and pandas' scalars, and lists in place of arrays."""
    try:
        return _native(value) if "numpy" in sys.modules else value
    except RecursionError:  # it holds itself
        return value


def _native(value: Any) -> Any:
    if (kind := type(value)) in _SCALARS:
        return value
    if (library := kind.__module__.partition(".")[0]) == "numpy" and hasattr(value, "tolist"):
        if value.dtype.kind in "Mm" and value.dtype.name.endswith("s]"):  # nanoseconds would give an int
            value = value.astype(value.dtype.kind + "8[us]")
        return _native(value.tolist()) if value.dtype.kind == "O" else value.tolist()
    if library != "pandas":
        return remade(value, _native)
    if kind.__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime | timedelta):
        return getattr(value, "to_pydatetime" if isinstance(value, datetime) else "to_pytimedelta")()
    if kind.__name__ in ("Period", "Interval"):
        return str(value)
    # An index or an array; but not a Series, which would lose its labels.
    return _native(value.tolist()) if hasattr(value, "tolist") and not hasattr(value, "to_dict") else value


def remade(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a container or a model with each part changed, made without validation."""
    kind = type(value)
    if kind in (dict, Watched, *MAPPINGS):
        items = {change(key): change(item) for key, item in value.items()}
        return items if kind is Watched else as_mapping(kind, items, getattr(value, "default_factory", None))
    if kind in (list, tuple, set, frozenset):
        return kind(map(change, value))
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(map(change, value))
    if isinstance(value, BaseModel):
        fields = dict(value)
    elif dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
    else:
        return value
    made = copy.copy(value)
    extra = getattr(made, "model_extra", None) or {}
    for name, item in fields.items():
        if name in extra:
            extra[name] = change(item)
        else:
            object.__setattr__(made, name, change(item))
    return made


def as_mapping(kind: Any, items: dict[Any, Any], default_factory: Any) -> Any:
    return defaultdict(default_factory, items) if kind is defaultdict else kind(items)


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
        if annotation is not Any:
            dumped = adapter(annotation).dump_python(value, round_trip=True, by_alias=True, warnings=False)
            stored = with_zones(stored, dumped)
            if same(value, decode(stored, annotation)):
                return stored
    except Exception:  # a validator may raise anything on a value that it has converted already
        pass
    if not too_deep(value) and not same(plain := native(value), value):
        return encode(plain, annotation, what)
    shown = f"it {TOO_DEEP}" if too_deep(value) else clip(repr(value), 120)
    raise CallboardError(
        f"{what} cannot be stored, because it would not come back the same: {shown}. "
        "Use plain JSON values (dict, list, str, number, bool, None), or a value that matches a precise "
        "type annotation, such as a Pydantic model."
        + " A datetime needs a ZoneInfo or a fixed offset."
        * ("tzinfo=" in shown)
    )


def decode(stored: Any, annotation: Any) -> Any:
    """Always a fresh copy, so that a caller who changes it cannot change the journal."""
    if _is_own_json(stored, annotation):
        return stored
    text = dumps(stored)
    if annotation is Any:
        return json.loads(text)
    try:
        return adapter(annotation).validate_json(text)
    except ValidationError as error:
        return revalidate(
            error, stored, lambda value: adapter(annotation).validate_python(value, strict=False)
        )


def jsonable(value: Any, what: str) -> Any:
    """The JSON form of a value that is only ever read as JSON, by a model or a person."""
    if _is_own_json(value, Any):
        return value
    try:
        try:
            converted = to_jsonable_python(value)
        except (TypeError, ValueError):
            converted = to_jsonable_python(native(value), fallback=_table)
        return json.loads(json.dumps(converted), parse_constant=str)
    except (TypeError, ValueError, RecursionError) as error:
        raise CallboardError(f"{what} has no JSON form ({error}). Use JSON values or a model.") from error


def _table(value: Any) -> Any:
    """A Series as a dict, and a DataFrame as its rows, with their labels unless those only count them."""
    if type(value).__module__.partition(".")[0] != "pandas" or not hasattr(value, "to_dict"):
        raise TypeError(f"it holds a {type(value).__name__}")
    is_counted = value.index.names == [None] and list(value.index) == list(range(len(value)))
    if value.ndim == 1 and (is_counted or value.index.is_unique):
        return native(value.tolist() if is_counted else value.to_dict())
    return native((value if is_counted else value.reset_index()).to_dict("records"))


def is_exact(stored: Any) -> bool:
    return type(stored) is dict and EXACT in stored and stored.keys() == {EXACT, "json"}


def as_json(stored: Any) -> Any:
    """A stored result as its type writes it, for a reader that does not have the type."""
    return stored["json"] if is_exact(stored) else stored


def readable(stored: Any) -> Any:
    """The same, for showing what may hold several results, such as the output of a parallel step."""
    if isinstance(stored, list):
        return list(map(readable, stored))
    if not isinstance(stored, dict) or is_exact(stored):
        return as_json(stored)
    return {key: readable(item) for key, item in stored.items()}


def zoned(value: Any, what: str) -> Any:
    """As `jsonable`, but with the zone of each datetime, for `decode` or a signature to read."""
    dumped = adapter(Any).dump_python(value, by_alias=True, warnings=False)
    return with_zones(jsonable(value, what), dumped)


def unzoned(stored: Any, annotation: Any) -> Any:
    """A stored value for another program, whose parser of dates may not take a zone's name."""
    if is_exact(stored):
        return as_json(stored)
    with contextlib.suppress(ValueError, PydanticUserError):
        if ZONED.search(dumps(stored)):
            return adapter(annotation).dump_python(decode(stored, annotation), mode="json", by_alias=True)
    return stored


def same(a: Any, b: Any) -> bool:
    """Equal, and of the same types all the way down; only an int may come back as a float."""
    if type(a) is not type(b):
        if Watched in (type(a), type(b)):
            return isinstance(a, dict) and isinstance(b, dict) and same(dict(a), dict(b))
        return type(a) is int and type(b) is float and a == b
    if a is b or type(a) in (str, int, float):
        return bool(a is b or a == b or (a != a and b != b))
    if isinstance(a, dict):
        return same(list(a), list(b)) and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, datetime | time):
        return same_moment(a, b)
    if isinstance(a, set | frozenset):
        twins = {item: item for item in b}
        return a == b and all(same(item, twins[item]) for item in a if isinstance(item, datetime | tuple))
    if isinstance(a, BaseModel):
        return all(same(value, getattr(b, name, None)) for name, value in a)
    if dataclasses.is_dataclass(a):
        return all(same(getattr(a, f.name), getattr(b, f.name)) for f in dataclasses.fields(a))
    return bool(a == b)


def canonical(value: Any) -> Any:
    """A JSON picture of any value that is the same in every process. It need not be reversible."""
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, dict):
        return {str(key): canonical(item) for key, item in value.items()}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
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
    if (plain := native(value)) is not value:  # by now it is no container, which would be a copy
        return canonical(plain)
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


def gist(title: str) -> list[str]:
    """Its sentences, but for those that only ask for a yes. Any word of the rest may be a name."""
    sentences = (" ".join(part.split()) for part in re.split(r"[?!？！。]|\.(?!\S)", title))
    return [sentence for sentence in sentences if sentence.lower() not in _BARE_QUESTIONS]


def explain(error: ValueError) -> str:
    """A validation error on one line, for a model or a person to act on."""
    if not isinstance(error, ValidationError):
        return scrub(str(error))
    problems = []
    for problem in error.errors(include_url=False)[:8]:
        place = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{place}: {message}" if place else message)
    return scrub("; ".join(problems))


DEEPEST = 100
TOO_DEEP = f"is nested more than {DEEPEST} levels deep"
MOST_VALUES = 500_000
TOO_WIDE = f"holds more than {MOST_VALUES:,} values. Send it in parts, or attach it as a file"
_CONTAINERS = (dict, list, tuple)
_SCALARS = frozenset([str, int, float, bool, type(None)])
_NO_SPACE = dict.fromkeys(b" \t\r\n")


def too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(DEEPEST):
        if not level:
            return False
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        # By identity, or a value that holds itself twice would double at each level.
        level = list({id(item): item for item in inner if isinstance(item, _CONTAINERS)}.values())
    return bool(level)


def _too_wide(value: Any) -> bool:
    """A part counts each time that it appears, as it would in JSON, but is looked into only once a level."""
    level, seen, total = {id(value): (value, 1)}, 0, 0
    for _ in range(DEEPEST):
        outer, level = level, {}
        for each, times in outer.values():
            parts = _parts(each)
            seen, total = seen + len(parts), total + times * len(parts)
            if seen > MOST_VALUES:
                return True
            for part in parts:
                if type(part) not in _SCALARS:
                    level[id(part)] = part, times + level.get(id(part), (None, 0))[1]
        if not level:
            break
    return total > MOST_VALUES and not too_deep(value)  # one that holds itself is too deep


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, BaseModel):
        return [item for _, item in value]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def spells_too_many(data: bytes | str) -> bool:
    """Whether this is JSON with too many values. They are counted by its punctuation, without parsing it."""
    if len(data) < 2 * MOST_VALUES:
        return False
    text = data if isinstance(data, str) else data.decode(json.detect_encoding(data), "replace")
    if not text.lstrip().startswith(("[", "{")):
        return False
    text = text.replace("\\\\", "").replace('\\"', "")
    if text.count('"') > 4 * MOST_VALUES:  # a key and a text for each value
        return True
    bare = "0".join(text.split('"')[::2]).translate(_NO_SPACE)
    return sum(map(bare.count, ",[{")) - bare.count("[]") - bare.count("{}") > MOST_VALUES


def refuse_deep(value: Any, what: str) -> None:
    """Refuse what is nested too deeply, or holds too many values."""
    if _too_wide(value):
        raise CallboardError(f"{what} {TOO_WIDE}.")
    if too_deep(value):
        raise CallboardError(f"{what} {TOO_DEEP}. Flatten it, or give it as text.")
