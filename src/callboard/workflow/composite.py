"""What workflows and patterns have in common: they are made of nodes, and take one input."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from callboard.agents.shapes import Shape
from callboard.core.errors import CallboardError
from callboard.core.node import Node, check_name
from callboard.core.values import adapter, explain
from callboard.workflow.types import IGNORED

START, END, ITSELF = "START", "END", ""


@dataclass
class Outline:
    """The inside of a node, for `graph` to draw and `check` to look through.

    An arrow is (from, to, label). Its ends are keys of `parts`, ITSELF, or else names of junctions. A node
    with an arrow from START is drawn as a frame around its parts.
    """

    parts: dict[str, Node] = field(default_factory=dict)
    arrows: list[tuple[str, str, str]] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # for parts that do not go by their own
    notes: dict[str, str] = field(default_factory=dict)  # shown under a part's name
    caption: str = ""  # what sort of node this is
    warnings: list[str] = field(default_factory=list)


class Composite(Node):
    is_scope = True

    def __init__(self, name: str, description: str, input_type: Any, output_type: Any) -> None:
        self.name = check_name(name)
        self.description = description
        self.input_type = input_type
        self.output_type = output_type

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"

    @abstractmethod
    def outline(self) -> Outline: ...

    @cached_property
    def _shape(self) -> Shape:
        wanted = str if self.input_type is Any else self.input_type
        return Shape(wanted, "request", f"The input of {self.name}")

    @property
    def parameters(self) -> dict[str, Any]:
        return {"type": "object", "properties": {}} if self.input_type == IGNORED else self._shape.schema

    def parse(self, arguments: dict[str, Any], context: Any) -> Any:
        return None if self.input_type == IGNORED else self._shape.parse(arguments, context)

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if len(args) + bool(kwargs) > 1:
            raise CallboardError(f"{self.name} takes one input: a value, or its fields as keywords.")
        value = args[0] if args else dict(kwargs) or None
        try:
            return value if self.input_type is Any else adapter(self.input_type).validate_python(value)
        except ValidationError as error:
            raise CallboardError(f"Wrong input for {self.name}: {explain(error)}") from None
