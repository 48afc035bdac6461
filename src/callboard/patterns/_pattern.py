"""A pattern is an `@node` function whose types and picture come from the nodes that it was given."""

import dataclasses
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from callboard.base.errors import CallboardError
from callboard.core.context import Context, Target
from callboard.core.function import as_node
from callboard.core.node import Node
from callboard.core.step import Step
from callboard.outline.parts import Composite, Outline
from callboard.tools import orchestration


class Pattern(Composite):
    kind = "pattern"

    def __init__(
        self,
        pattern: str,
        body: Callable[[Any, Context], Awaitable[Any]],
        name: str,
        description: str,
        takes: Any,
        gives: Any,
        outline: Outline,
    ) -> None:
        """`body` takes `input` and `ctx`."""
        super().__init__(name, description, takes, gives)
        self._outline = dataclasses.replace(outline, caption=pattern)
        self._body = orchestration.node(name=name)(body)

    def outline(self) -> Outline:
        return self._outline

    async def execute(self, step: Step, input: Any) -> Any:
        return await self._body.execute(step, {"input": input})


def named(nodes: Mapping[Any, Target] | Sequence[Target], what: str) -> dict[Any, Node]:
    if isinstance(nodes, Mapping) and nodes:
        return {key: as_node(node) for key, node in nodes.items()}
    if not isinstance(nodes, list | tuple) or not nodes:
        raise CallboardError(f"{what} must be a list or a dict of nodes, with at least one in it.")
    found = {node.name: node for node in map(as_node, nodes)}
    if len(found) < len(nodes):
        raise CallboardError(f"{what} do not all have different names. Give them as a dict.")
    return found


def check_function(value: Any, option: str) -> None:
    if value is not None and (isinstance(value, Node) or not callable(value)):
        raise CallboardError(f"Give a plain function as {option}, not {value!r}.")


def check_number(value: Any, option: str, least: float = -math.inf, most: float = math.inf) -> None:
    if value is not None and not (isinstance(value, int | float) and least <= value <= most):
        span = f" from {least:g} to {most:g}" if math.isfinite(most) else ""
        raise CallboardError(f"Give a number{span} as {option}, not {value!r}.")
