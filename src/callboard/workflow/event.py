"""The values by which a step steers a workflow, or learns that another one failed."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Generic

from pydantic import ConfigDict, Field
from typing_extensions import TypeVar

from callboard.core.errors import CallboardError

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
    label = route.value if isinstance(route, enum.Enum) else route
    if not isinstance(label, Label):
        raise CallboardError(f"A route must be text, a whole number, True, False or an Enum, not {route!r}.")
    return label


def match_label(chosen: Any, labels: Iterable[Label]) -> Label | None:
    """The label that was meant, allowing for the capitals and full stop that a model may add."""
    labels = list(labels)
    if chosen in labels:
        return labels[labels.index(chosen)]
    bare = chosen.strip(_TRIMMINGS).casefold() if isinstance(chosen, str) else None
    return next((label for label in labels if str(label).casefold() == bare), None)
