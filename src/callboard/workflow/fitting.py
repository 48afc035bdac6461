"""Whether values of one type can be given to a node that wants another. In doubt, they can."""

import collections.abc
import dataclasses
import enum
import numbers
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from typing_extensions import is_typeddict

from callboard.agents.agent import Agent
from callboard.core.function import FromFunction
from callboard.core.node import Node
from callboard.workflow.event import Label, as_label
from callboard.workflow.types import (
    event_parts,
    input_type,
    is_event,
    members,
    named_input,
    takes_by_name,
    type_name,
)

_SCALARS = (str, int, float, bool, type(None))


def result_type(node: Node) -> Any:
    """What a node gives. An agent without an output_schema gives text, unless another may answer for it."""
    if not isinstance(node, Agent):
        return node.output_type
    return Any if node._team.has_chat_members else node.output_schema or str


def declared_routes(annotation: Any) -> list[Label] | None:
    """Every route that a result of this type can name, if the type says."""
    routes: list[Label] = []
    for member in members(annotation):
        for part in members(event_parts(member)[0]) if is_event(member) else [member]:
            if get_origin(part) is Literal:
                routes += [as_label(value) for value in get_args(part) if value is not None]
            elif isinstance(part, enum.EnumMeta):
                routes += map(as_label, part)
            elif part is bool:
                routes += [True, False]
            elif part is not type(None):
                return None
    return routes


def can_route(annotation: Any) -> bool:
    return any(is_event(m) or isinstance(m, enum.EnumMeta) or fits(m, Label) for m in members(annotation))


def misfit(giver: str, given: Any, taker: Node, taker_name: str | None = None) -> str | None:
    """Why the node cannot take what it is given, if that is certain."""
    name, wanted = taker_name or taker.name, input_type(taker)
    if isinstance(taker, FromFunction) and is_typeddict(given):
        if takes_by_name(taker, given.__annotations__):
            wanted = named_input(taker)
        elif len(taker._signature._required) > 1 and not taker._signature.takes_extra:
            return f"{giver} gives {', '.join(given.__annotations__)}, but {name} takes {type_name(wanted)}."
    if is_typeddict(given) and (problem := _field_misfit(given, wanted)):
        return f"{name} {problem}, from {giver}."
    if fits(given, wanted):
        return None
    hint = " Give the agent before it an output_schema." if given is str and _fields(wanted) else ""
    shown = f"a dict of {', '.join(given.__annotations__)}" if is_typeddict(given) else type_name(given)
    return f"{giver} gives {shown}, but {name} takes {type_name(wanted)}.{hint}"


def fits(given: Any, wanted: Any) -> bool:
    return any(_fits(one, other) for one in members(given) for other in members(wanted))


def _fits(given: Any, wanted: Any) -> bool:
    if get_origin(given) is Literal:
        if get_origin(wanted) is Literal:
            return bool(set(get_args(given)) & set(get_args(wanted)))
        return any(_fits(type(value), wanted) for value in get_args(given))
    if get_origin(wanted) is Literal:
        return any(_fits(given, type(value)) for value in get_args(wanted))
    have, want = _class_of(given), _class_of(wanted)
    if have is None or want is None:
        return True
    if issubclass(have, collections.abc.Mapping):
        if _fields(wanted) is not None:
            return not (is_typeddict(given) and _field_misfit(given, wanted))
        return issubclass(want, collections.abc.Mapping) and fits(_last_part(given), _last_part(wanted))
    if _is_listing(have) and _is_listing(want):
        return tuple in (have, want) or fits(_last_part(given), _last_part(wanted))
    if issubclass(have, want) or (issubclass(want, have) and want is not bool):
        return True
    if issubclass(have, numbers.Number) and want is float:
        return True
    if issubclass(have, enum.Enum):
        return want in _SCALARS
    # Pydantic reads dates, paths, enums and the like from text and numbers.
    is_structured = _fields(wanted) is not None or want is dict or _is_listing(want)
    return have in _SCALARS[:3] and want not in _SCALARS and not is_structured


def _field_misfit(given: Any, wanted: Any) -> str | None:
    offered = given.__annotations__
    for name, (annotation, required) in (_fields(wanted) or {}).items():
        if name not in offered and required:
            return f"needs {name!r}, but gets only {', '.join(offered)}"
        if name in offered and not fits(offered[name], annotation):
            return f"takes {name} as {type_name(annotation)}, but gets {type_name(offered[name])}"
    return None


def _fields(annotation: Any) -> dict[str, tuple[Any, bool]] | None:
    """For a type with named fields: each one's type, and whether it is required."""
    if is_typeddict(annotation):
        required = annotation.__required_keys__
        return {name: (hint, name in required) for name, hint in annotation.__annotations__.items()}
    kind = _class_of(annotation)
    if kind is not None and issubclass(kind, BaseModel):
        fields = kind.model_fields.items()
        return {name: (f.annotation, f.is_required() and not f.validation_alias) for name, f in fields}
    return {} if dataclasses.is_dataclass(kind) else None


def _class_of(annotation: Any) -> type | None:
    """None where the type is too open, or too unusual, to reason about."""
    kind = dict if is_typeddict(annotation) else get_origin(annotation) or annotation
    if not isinstance(kind, type) or kind in (Any, object) or getattr(kind, "_is_protocol", False):
        return None
    if issubclass(kind, BaseModel):
        decorators = kind.__pydantic_decorators__
        is_open = kind.__pydantic_root_model__ or kind.model_config.get("from_attributes")
        if is_open or any(v.info.mode != "after" for v in decorators.model_validators.values()):
            return None
    return kind


def _is_listing(kind: type) -> bool:
    others = (str, bytes, collections.abc.Mapping, BaseModel, enum.Enum)
    return issubclass(kind, collections.abc.Iterable) and not issubclass(kind, others)


def _last_part(annotation: Any) -> Any:
    return (Any, *get_args(annotation))[-1]
