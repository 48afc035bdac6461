"""What a type annotation is made of, and making Pydantic take all of it."""

import contextlib
import dataclasses
import sys
import typing
from collections.abc import Iterator
from typing import Any

import typing_extensions
from pydantic import BaseModel


def parts_of(annotation: Any) -> Iterator[Any]:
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
        elif issubclass(part, BaseModel):
            waiting += (field.annotation for field in part.model_fields.values())
        elif dataclasses.is_dataclass(part) or issubclass(part, dict | tuple):
            with contextlib.suppress(NameError, TypeError):
                waiting += typing.get_type_hints(part, include_extras=True).values()


def admit_typed_dicts(annotation: Any) -> None:
    """Before Python 3.12, Pydantic takes only the TypedDict of typing_extensions. It is given such a twin."""
    for kind in filter(typing.is_typeddict, parts_of(annotation)) if sys.version_info < (3, 12) else ():
        if not hasattr(kind, "__get_pydantic_core_schema__") and not getattr(kind, "__parameters__", ()):
            twin = typing.cast(Any, typing_extensions.TypedDict)(kind.__name__, kind.__annotations__)
            for name in ("__module__", "__doc__", "__required_keys__", "__optional_keys__"):
                setattr(twin, name, getattr(kind, name))
            kind.__get_pydantic_core_schema__ = lambda _, handler, twin=twin: handler.generate_schema(twin)
