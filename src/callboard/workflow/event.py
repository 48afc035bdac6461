"""The values by which a step steers a workflow, or learns that another one failed."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, get_args

from pydantic import ConfigDict
from pydantic_core import core_schema
from typing_extensions import TypeVar

from callboard.core.errors import CallboardError
from callboard.core.values import decode, encode

Route = TypeVar("Route", default=Any, covariant=True)
Output = TypeVar("Output", default=Any, covariant=True)
Label = str | int | bool
UNCHANGED: Any = ...
_TRIMMINGS = " \t\r\n.。\"'`*"


@dataclass(frozen=True, kw_only=True)
class Event(Generic[Route, Output]):
    """A step's result that also says which way to go. Without an `output`, the step's input goes on.

    `route` is a label, or a list of labels to take several ways at once. Annotate a function as returning
    `Event[Literal["a", "b"]]` to have its routes checked, and `Event[..., Model]` to type the output.
    """

    route: Route | list[Route] | None = None
    output: Output = UNCHANGED

    def __post_init__(self) -> None:
        if isinstance(self.route, list | tuple):
            vars(self)["route"] = [as_label(route) for route in self.route]
        elif self.route is not None:
            vars(self)["route"] = as_label(self.route)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, _handler: Any) -> core_schema.CoreSchema:
        output_type = (*get_args(source), Any, Any)[1]

        def dump(event: Any) -> dict[str, Any]:
            if not isinstance(event, Event):
                raise ValueError("it is not an Event")
            if event.output is UNCHANGED:
                return {"route": event.route}
            return {"route": event.route, "output": encode(event.output, output_type, "The Event's output")}

        def load(stored: Any) -> Event[Any, Any]:
            if not isinstance(stored, dict) or stored.keys() - {"output"} != {"route"}:
                raise ValueError('an Event is written {"route": ..., "output": ...}')
            output = decode(stored["output"], output_type) if "output" in stored else UNCHANGED
            return Event(route=stored["route"], output=output)

        return stored_as(dump, load)


@dataclass(frozen=True, slots=True)
class Failure:
    """Stands in for the result of a step that failed, where the failure is handled and the run goes on."""

    step: str
    error: str
    input: Any

    __pydantic_config__ = ConfigDict(extra="forbid")


def as_label(route: Any) -> Label:
    label = route.value if isinstance(route, enum.Enum) else route
    if not isinstance(label, Label):
        raise CallboardError(f"A route must be text, a whole number, True, False or an Enum, not {route!r}.")
    return label


def stored_as(dump: Any, load: Any) -> core_schema.CoreSchema:
    """The Pydantic schema of a type that two functions turn into JSON and back."""
    return core_schema.no_info_after_validator_function(
        load, core_schema.any_schema(), serialization=core_schema.plain_serializer_function_ser_schema(dump)
    )


def match_label(chosen: Any, labels: Iterable[Label]) -> Label | None:
    """The label that was meant, allowing for the capitals and full stop that a model may add."""
    labels = list(labels)
    if chosen in labels:
        return labels[labels.index(chosen)]
    bare = chosen.strip(_TRIMMINGS).casefold() if isinstance(chosen, str) else None
    return next((label for label in labels if str(label).casefold() == bare), None)
