"""The types of what goes into and comes out of nodes, and how to compose them so that values are stored."""

import contextlib
import copy
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NotRequired, Union, get_args, get_origin

from pydantic import PydanticUserError, ValidationError
from pydantic_core import core_schema
from typing_extensions import TypedDict, is_typeddict

from callboard.agents.agent import Agent
from callboard.core.errors import CallboardError
from callboard.core.function import FromFunction
from callboard.core.node import Node
from callboard.core.values import adapter, decode, encode, same
from callboard.workflow.event import Event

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
        return core_schema.no_info_after_validator_function(
            self._load, core_schema.any_schema(), serialization=dump
        )

    def _dump(self, value: Any) -> Any:
        for index, (tag, member) in enumerate(self.members.items()):
            if isinstance(member, type) and member is not Any and not _could_be(value, member):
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
            stored, candidates = (
                stored.get(_VALUE, stored),
                [self.members[tag]] if tag in self.members else [],
            )
        for member in candidates:
            with contextlib.suppress(ValidationError, PydanticUserError):
                return stored if member is Any else decode(stored, member)
        raise ValueError(f"it is none of {', '.join(self.members)}")


def _could_be(value: Any, kind: type) -> bool:
    """Only saves the time of trying to encode it."""
    return kind is float or is_typeddict(kind) or isinstance(value, kind)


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
    return (
        f"{name}[{', '.join(map(repr if origin is Literal else type_name, arguments))}]"
        if arguments
        else name
    )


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
