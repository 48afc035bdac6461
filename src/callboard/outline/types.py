"""The types of what goes into and comes out of nodes: how to compose them, and whether one fits another."""

import collections.abc
import contextlib
import copy
import dataclasses
import enum
import numbers
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NotRequired, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError
from pydantic_core import core_schema
from typing_extensions import TypedDict, TypeVar, is_typeddict

from callboard.agents.agent import Agent
from callboard.base.errors import CallboardError
from callboard.base.results import check_keepable
from callboard.base.text import loosely
from callboard.base.values import adapter, decode, encode, native, same
from callboard.core.function import FromFunction
from callboard.core.node import Node

Route = TypeVar("Route", default=Any, covariant=True)
Output = TypeVar("Output", default=Any, covariant=True)
Label = str | int | bool
_TRIMMINGS = " \t\r\n.。\"'`*"


class _Marker(enum.Enum):
    UNCHANGED = "unchanged"  # an Enum, so that a copy is still the same marker


UNCHANGED: Any = _Marker.UNCHANGED


@dataclass(frozen=True, kw_only=True)
class Event(Generic[Route, Output]):
    """A step's result that also says which way to go. Without an `output`, the step's input goes on.

    `route` is a label, or a list of labels to take several ways at once. Annotate a function as returning
    `Event[Literal["a", "b"]]` to have its routes checked, or `Event[Literal["a", "b"], Model]`.
    """

    route: Route | list[Route] | None = None
    output: Annotated[Output, Field(exclude_if=lambda output: output is UNCHANGED)] = UNCHANGED

    def __post_init__(self) -> None:
        if isinstance(self.route, list | tuple):
            vars(self)["route"] = [as_label(route) for route in self.route]
        elif self.route is not None:
            vars(self)["route"] = as_label(self.route)


@dataclass(frozen=True, slots=True)
class Failure:
    """Stands in for the result of a step that failed, where the failure is handled and the run goes on."""

    step: str
    error: str
    input: Any

    __pydantic_config__ = ConfigDict(extra="forbid")


def as_label(route: Any) -> Label:
    label = route.value if isinstance(route, enum.Enum) else native(route)
    if not isinstance(label, Label):
        raise CallboardError(f"A route must be text, a whole number, True, False or an Enum, not {route!r}.")
    return label


def twin_labels(labels: Iterable[Label]) -> Iterator[str]:
    """A fault for each that differs from another only in case or width."""
    spellings: dict[str, Label] = {}
    for label in labels:
        if (twin := spellings.setdefault(loosely(str(label)), label)) != label:
            yield f"The routes {twin!r} and {label!r} are one label. Keep one of them."


def match_label(chosen: Any, labels: Iterable[Label]) -> Label | None:
    """The label that was meant, allowing for the capitals and full stop that a model may add."""
    labels = list(labels)
    if chosen in labels:
        return labels[labels.index(chosen)]
    bare = loosely(chosen.strip(_TRIMMINGS)) if isinstance(chosen, str) else None
    return next((label for label in labels if loosely(str(label)) == bare), None)


_TYPE, _VALUE = "$type", "$value"
IGNORED: Any = Annotated[Any, "ignored"]  # the input of a node that takes none


class _OneOf:
    """A union that always round-trips: a value that would come back as another member is stored tagged."""

    def __init__(self, members: list[Any]) -> None:
        self.members: dict[str, Any] = {}
        for member in members:
            tag = "Event" if is_event(member) else type_name(member)
            while tag in self.members:
                tag += "'"
            self.members[tag] = member

    def __get_pydantic_core_schema__(self, _source: Any, _handler: Any) -> Any:
        dump = core_schema.plain_serializer_function_ser_schema(self._dump)
        stored = core_schema.any_schema()
        return core_schema.no_info_after_validator_function(self._load, stored, serialization=dump)

    def _dump(self, value: Any) -> Any:
        for index, (tag, member) in enumerate(self.members.items()):
            is_class = isinstance(member, type) and member not in (Any, float) and not is_typeddict(member)
            if is_class and not isinstance(value, member):  # this only saves the time of trying
                continue
            try:
                stored = encode(value, member, "")
            except CallboardError:
                continue
            if isinstance(stored, dict) and (_TYPE in stored or _VALUE in stored):
                return {_TYPE: tag, _VALUE: stored}
            if index == 0 or same(value, self._load(stored)):
                return stored
            return {_TYPE: tag, **stored} if isinstance(stored, dict) else {_TYPE: tag, _VALUE: stored}
        raise ValueError("it has none of the expected types")

    def _load(self, stored: Any) -> Any:
        candidates = list(self.members.values())
        if isinstance(stored, dict) and _TYPE in stored:
            stored = dict(stored)
            tag = str(stored.pop(_TYPE))
            stored = stored.get(_VALUE, stored)
            candidates = [self.members[tag]] if tag in self.members else []
        for member in candidates:
            with contextlib.suppress(ValidationError, PydanticUserError):
                return stored if member is Any else decode(stored, member)
        raise ValueError(f"it is none of {', '.join(self.members)}")


def one_of(annotations: Iterable[Any]) -> Any:
    """The type of a value that has any one of these types."""
    found = _distinct(part for each in annotations for part in _alternatives(each))
    return _union(sorted(found, key=lambda member: member is not Any))


def _union(members: list[Any]) -> Any:
    return Annotated[Any, _OneOf(members)] if len(members) > 1 else members[0] if members else None


def _alternatives(annotation: Any) -> list[Any]:
    marks = getattr(annotation, "__metadata__", ())
    return next((list(mark.members.values()) for mark in marks if isinstance(mark, _OneOf)), [annotation])


def _distinct(annotations: Iterable[Any]) -> list[Any]:
    found: list[Any] = []
    for annotation in annotations:
        if annotation not in found:
            found.append(annotation)
    return found


def members(annotation: Any) -> list[Any]:
    """The plain alternatives in a type, without unions and annotations."""
    if (alternatives := _alternatives(annotation)) != [annotation]:
        return [part for each in alternatives for part in members(each)]
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, NotRequired):
        return members(arguments[0])
    if origin in (Union, types.UnionType):
        return [part for each in arguments for part in members(each)]
    return [type(None) if annotation is None else annotation]


def record_of(name: str, fields: Mapping[str, Any], total: bool = True) -> Any:
    return TypedDict(name, dict(fields), total=total)  # type: ignore[operator]


def list_of(item: Any) -> Any:
    return types.GenericAlias(list, (item,))


def item_of(annotation: Any) -> Any:
    """The type of a list's items, or Any."""
    first, *others = members(annotation)
    return get_args(first)[0] if not others and len(get_args(first)) == 1 else Any


def is_event(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) is Event


def type_name(annotation: Any) -> str:
    parts = members(annotation)
    if len(parts) > 1:
        return " | ".join(map(type_name, parts))
    origin, arguments = get_origin(parts[0]), get_args(parts[0])
    name = "None" if parts[0] is type(None) else getattr(origin or parts[0], "__name__", str(parts[0]))
    inner = ", ".join(map(repr if origin is Literal else type_name, arguments))
    return f"{name}[{inner}]" if arguments else name


def input_type(node: Node) -> Any:
    """The type of the one value that a node takes from the step before it. Other kinds of node declare it."""
    if isinstance(node, Agent):
        return node.input_schema or Any
    if not isinstance(node, FromFunction):
        return getattr(node, "input_type", Any)
    signature = node._signature
    if len(signature._required) > 1:
        return Any if signature.takes_extra else named_input(node)
    nothing = Any if signature.takes_extra else IGNORED
    return next((parameter.annotation for parameter in signature._parameters.values()), nothing)


def parameter_names(node: Node) -> list[str]:
    return node._signature.names if isinstance(node, FromFunction) else []


def takes_by_name(node: Node, names: Iterable[str]) -> bool:
    """Whether several named results go to the node's parameters of those names, and not as one dict."""
    parameters = parameter_names(node)
    return len(parameters) > 1 and set(names) <= set(parameters)


def named_input(node: FromFunction) -> Any:
    """A function's parameters, as the type of a dict that is spread over them."""
    parameters = node._signature._parameters.values()
    fields = {p.name: p.annotation if p.default is p.empty else NotRequired[p.annotation] for p in parameters}
    return record_of(f"({', '.join(fields)})", fields)


def shared_input(nodes: Iterable[Node]) -> Any:
    """The type of an input that all these nodes are given."""
    wanted = _distinct(annotation for annotation in map(input_type, nodes) if annotation != IGNORED)
    precise = [annotation for annotation in wanted if annotation is not Any and _is_storable(annotation)]
    return precise[0] if len(precise) == 1 else Any if wanted else IGNORED


def _is_storable(annotation: Any) -> bool:
    try:
        adapter(annotation)
    except PydanticUserError:
        return False
    return True


class KnownTypes:
    """The types that some nodes mention, which let a function among them return one without saying so."""

    def __init__(self, nodes: Iterable[Node], also: Iterable[Any] = ()) -> None:
        mentioned = _distinct([*(each for node in nodes for each in _mentioned_by(node)), *also])
        known = _distinct(part for each in mentioned for part in _parts(each))
        single = _union([Any, *known])
        known += [list_of(single), types.GenericAlias(dict, (str, single))] if known else []
        self.any = _union([Any, *known])
        self._any_result = _union([Any, Event[Any, self.any], *known])  # type: ignore[name-defined]

    def lend_to(self, node: Node) -> Node:
        """The node, able to store an `Event` or a known type even where it has no annotation for it."""
        check_keepable(node.output_type, node.name)
        declared = members(node.output_type)
        if not isinstance(node, FromFunction) or not (declared == [Any] or any(map(is_event, declared))):
            return node
        twin = copy.copy(node)
        twin.output_type = self._any_result if declared == [Any] else one_of(map(self._precise, declared))
        return twin

    def _precise(self, member: Any) -> Any:
        if not is_event(member):
            return member
        # Routes are held to the edges, not to the annotation, so that the error can name the known ones.
        output = self.any if event_parts(member)[1] is Any else event_parts(member)[1]
        return Event[Any, output]  # type: ignore[valid-type]


def event_parts(annotation: Any) -> tuple[Any, Any]:
    """The types of an Event's route and output."""
    route, output, *_ = (*get_args(annotation), Any, Any)
    return route, output


def _mentioned_by(node: Node) -> list[Any]:
    if isinstance(node, FromFunction):
        return [node.output_type, *(p.annotation for p in node._signature._parameters.values())]
    return [node.output_type, input_type(node)]


def _parts(annotation: Any) -> Iterator[Any]:
    """The types within an annotation whose values plain JSON would not give back."""
    for member in members(annotation):
        origin = get_origin(member)
        if origin is Literal or member in (Any, str, int, float, bool, dict, list, type(None), ...):
            continue
        inner = [part for argument in get_args(member) for part in _parts(argument)]
        if not is_event(member) and not is_typeddict(member) and (inner or origin not in (list, dict)):
            yield member
        yield from inner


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
