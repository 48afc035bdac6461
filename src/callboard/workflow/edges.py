"""Reading the edges that a user wrote into steps and single links."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from callboard.core.checks import check_count
from callboard.core.errors import CallboardError
from callboard.core.function import Function, as_node
from callboard.core.node import Node, check_name
from callboard.workflow.composite import END, START
from callboard.workflow.event import Label, as_label

DEFAULT = "DEFAULT"


@dataclass(frozen=True)
class Join:
    """Waits for every branch that can still arrive, then gives their outputs as a dict, by step name."""

    name: str

    def __post_init__(self) -> None:
        check_name(self.name)


@dataclass(frozen=True, eq=False)
class Placed:
    """A node at one place in a workflow, with that place's options."""

    node: Node
    name: str
    retries: int = 0
    backoff: float = 1.0
    timeout: float | None = None
    on_error: Any = None
    max_visits: int | None = None

    def __post_init__(self) -> None:
        check_name(self.name)
        check_count(self.retries, f"the retries of {self.name}", least=0)
        if self.max_visits is not None:
            check_count(self.max_visits, f"the max_visits of {self.name}")
        if not _is_seconds(self.backoff):
            raise CallboardError(f"The backoff of {self.name} must be seconds, not {self.backoff!r}.")
        if self.timeout is not None and not (_is_seconds(self.timeout) and self.timeout):
            raise CallboardError(f"The timeout of {self.name} must be a positive number of seconds.")


@dataclass(frozen=True, slots=True)
class Link:
    source: str
    target: str
    when: Literal["always", "route", "default", "error"] = "always"
    label: Label | None = None


class Edges:
    """Steps by name, and the links between them, both in the order that they were written."""

    def __init__(self, workflow: str, edges: Sequence[Sequence[Any]]) -> None:
        self.steps: dict[str, Placed] = {}
        self.joins: dict[str, Join] = {}
        self.links: list[Link] = []
        self._workflow = workflow
        self._written: dict[str, Any] = {}  # the function or node behind each name
        self._with_options: set[str] = set()
        if not isinstance(edges, list | tuple) or not edges:
            raise self._fault('its edges must be a list such as [("START", first, second)]')
        for edge in edges:
            self._read(edge)
        self.links = list(dict.fromkeys(self.links))

    def _read(self, edge: Any) -> None:
        if not isinstance(edge, list | tuple) or len(edge) < 2 or isinstance(edge[0], Mapping):
            raise self._fault(f'{edge!r} is not an edge. Write ("START", a, b) or (a, {{"label": b}})')
        sources = self._names(edge[0])
        for element in edge[1:]:
            if sources == [END]:
                raise self._fault('nothing can follow "END"')
            if isinstance(element, Mapping):
                sources = self._link_routes(sources, element)
            else:
                targets = self._names(element)
                self._link(sources, targets, "always")
                sources = targets

    def _link_routes(self, sources: list[str], routes: Mapping[Any, Any]) -> list[str]:
        if not routes:
            raise self._fault(f"the routes after {sources[0]} are empty")
        reached: list[str] = []
        for key, element in routes.items():
            targets = self._names(element)
            if key == DEFAULT:
                self._link(sources, targets, "default")
            else:
                self._link(sources, targets, "route", as_label(key))
            reached += targets
        return list(dict.fromkeys(reached))

    def _link(self, sources: list[str], targets: list[str], when: Any, label: Label | None = None) -> None:
        if START in targets:
            raise self._fault('no edge can lead to "START". To loop, lead back to the first step')
        for source in sources:
            if when != "always" and source != END and source not in self.steps:
                raise self._fault(f"{source} cannot choose a route. Put a step that does after it")
            if source != END:
                self.links += [Link(source, target, when, label) for target in targets]

    def _names(self, element: Any) -> list[str]:
        several = element if isinstance(element, list | tuple) else [element]
        if not several:
            raise self._fault("an edge holds an empty group of steps")
        return [self._name(one) for one in several]

    def _name(self, element: Any) -> str:
        if isinstance(element, str) and element in (START, END):
            return element
        if isinstance(element, Join):
            self._claim(element.name, element)
            return self.joins.setdefault(element.name, element).name
        if element is Join:
            raise self._fault('a Join needs a name, as in Join("ready")')
        if isinstance(element, Placed):
            return self._place(element)
        if not isinstance(element, Node) and not callable(element):
            raise self._fault(
                f'{element!r} is not a step. Use a function, a node, a Join, "START" or "END"; '
                "a group in brackets holds single steps, which run side by side"
            )
        node = as_node(element)
        self._claim(node.name, node)
        if node.name not in self.steps:
            self.steps[node.name] = Placed(node, node.name)
        return node.name

    def _place(self, placed: Placed) -> str:
        self._claim(placed.name, placed.node)
        if self.steps.get(placed.name) is not placed:
            if placed.name in self._with_options:
                raise self._fault(f"{placed.name} is given options twice. Call Workflow.step once for it")
            self._with_options.add(placed.name)
            self.steps[placed.name] = placed
            if placed.on_error is not None:
                self._link([placed.name], self._names(placed.on_error), "error")
        return placed.name

    def _claim(self, name: str, owner: Node | Join) -> None:
        # Two wrappers of one plain function are the same step.
        written = owner._function if type(owner) is Function else owner
        if name in (START, END) or self._written.setdefault(name, written) != written:
            raise self._fault(
                f'two different steps are named {name!r}. Rename one with Workflow.step(node, name="...")'
            )

    def _fault(self, problem: str) -> CallboardError:
        return CallboardError(f"In the workflow {self._workflow}, {problem}.")


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf
