"""What a type annotation is made of, and making Pydantic take all of it."""

import contextlib
import dataclasses
import functools
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

import typing_extensions
from pydantic import AfterValidator, BaseModel, BeforeValidator, PlainValidator, WrapValidator


def has_fields(kind: Any) -> bool:
    return isinstance(kind, type) and (issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind))


def converts(annotation: Any) -> bool:
    """Whether it has a validator outside any model, where nothing shows that a value has passed it."""
    validators = AfterValidator | BeforeValidator | PlainValidator | WrapValidator
    return any(isinstance(part, validators) for part in parts_of(annotation, in_models=False))


def parts_of(annotation: Any, in_models: bool = True) -> Iterator[Any]:
    """Itself, its arguments and metadata, the types of its fields, and so on."""
    seen, waiting = {}, [annotation]
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen[id(part)] = part
        yield part
        waiting += typing.get_args(part)
        if origin := typing.get_origin(part):
            waiting.append(origin)
        elif isinstance(part, list):
            waiting += part
        elif not isinstance(part, type):  # an alias, or a union of our own
            waiting += [getattr(part, "__value__", None), list(getattr(part, "members", {}).values())]
        elif has_fields(part) and not in_models:
            continue
        elif issubclass(part, BaseModel):
            waiting += (field.annotation for field in part.model_fields.values())
        elif dataclasses.is_dataclass(part) or issubclass(part, dict | tuple):
            with contextlib.suppress(NameError, TypeError):
                waiting += typing.get_type_hints(part, include_extras=True).values()


def admit_typed_dicts(annotation: Any) -> None:
    """Before Python 3.12, Pydantic takes only the TypedDict of typing_extensions. It is given such a twin."""
    for kind in filter(typing.is_typeddict, parts_of(annotation)) if sys.version_info < (3, 12) else ():
        if not hasattr(kind, "__get_pydantic_core_schema__"):
            kind.__get_pydantic_core_schema__ = functools.partial(_schema_of_twin, _twin(kind))


def _twin(kind: Any) -> Any:
    variables = getattr(kind, "__parameters__", ())
    generic = [typing.cast(Any, typing.Generic)[variables]] if variables else []
    twin: Any = types.new_class(kind.__name__, (typing_extensions.TypedDict, *generic))
    # The fields of a base such as `Page[int]` are inherited with their type variables still in them.
    given = {
        variable: argument
        for base in getattr(kind, "__orig_bases__", ())
        for variable, argument in zip(
            getattr(typing.get_origin(base), "__parameters__", ()), typing.get_args(base), strict=False
        )
    }
    for name in ("__module__", "__doc__", "__annotations__", "__required_keys__", "__optional_keys__"):
        setattr(twin, name, getattr(kind, name))
    if given:
        hints = typing.get_type_hints(kind, include_extras=True)
        twin.__annotations__ = {name: _filled(hint, given) for name, hint in hints.items()}
    if hasattr(kind, "__pydantic_config__"):
        twin.__pydantic_config__ = kind.__pydantic_config__
    return twin


def _filled(hint: Any, given: dict[Any, Any]) -> Any:
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, hint)
    variables = getattr(hint, "__parameters__", ()) if typing.get_origin(hint) else ()
    return hint[tuple(given.get(variable, variable) for variable in variables)] if variables else hint


def _schema_of_twin(twin: Any, source: Any, handler: Any) -> Any:
    return handler.generate_schema(twin[arguments] if (arguments := typing.get_args(source)) else twin)
