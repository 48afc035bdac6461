"""The edges that a user wrote, read into steps and links, and the shape that they make."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from callboard.base.errors import CallboardError
from callboard.base.options import check_count, check_seconds
from callboard.core.function import Function, as_node
from callboard.core.node import Node, check_name
from callboard.outline.parts import END, START
from callboard.outline.types import Label, as_label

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
        if type(self.backoff) not in (int, float) or not 0 <= self.backoff < math.inf:
            raise CallboardError(f"The backoff of {self.name} must be seconds, not {self.backoff!r}.")
        if self.timeout is not None:
            check_seconds(self.timeout, f"The timeout of {self.name}")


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
        self.links: dict[Link, None] = {}
        self._workflow = workflow
        self._written: dict[str, Any] = {}  # the function or node behind each name
        self._with_options: set[str] = set()
        if not isinstance(edges, list | tuple) or not edges:
            raise self._fault('its edges must be a list such as [("START", first, second)]')
        for edge in edges:
            self._read(edge)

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
        for source in (source for source in sources if source != END):
            if when != "always" and source not in self.steps:
                raise self._fault(f"{source} cannot choose a route. Put a step that does after it")
            self.links |= dict.fromkeys(Link(source, target, when, label) for target in targets)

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
        return self.steps.setdefault(node.name, Placed(node, node.name)).name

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


Neighbours = Mapping[str, list[str]]


@dataclass(slots=True, eq=False)
class Place:
    """Where values wait: at a step or a join, or at the end of a loop before they go round again."""

    name: str
    index: int
    bit: int
    upstream: int  # a bit for each place from which a value could still come here
    gathers: bool  # values wait here until nothing upstream is busy
    head: "Place | None" = None  # if this is the end of a loop, its first step


class Graph:
    def __init__(self, edges: Edges) -> None:
        self.steps, self.joins = edges.steps, edges.joins
        self.leaving: dict[str, list[Link]] = defaultdict(list)
        self.entering: dict[str, list[Link]] = defaultdict(list)
        for link in edges.links:
            self.leaving[link.source].append(link)
            self.entering[link.target].append(link)
        self.successors = {
            name: [link.target for link in self.leaving[name] if link.target != END]
            for name in (START, *self.steps, *self.joins)
        }
        self.places: dict[str, Place] = {}  # of what can be reached, each after all that feeds it
        self.laps: dict[Link, Place] = {}  # where each link that leads back in a loop must wait
        self._count = 0
        self._reach: dict[str, int] = {}
        self._arrange(components([START], self.successors), self.successors)

    def sources(self, name: str) -> list[str]:
        return list(dict.fromkeys(link.source for link in self.entering[name] if link not in self.laps))

    def links(self, name: str, when: str) -> list[Link]:
        return [link for link in self.leaving[name] if link.when == when]

    def labels(self, name: str) -> list[Label]:
        return [link.label for link in self.leaving[name] if link.label is not None]

    def dead_ends(self) -> list[Link]:
        return [Link(name, END) for name in self.places if self.is_dead_end(name)]

    def is_router(self, name: str) -> bool:
        return any(link.when in ("route", "default") for link in self.leaving[name])

    def is_dead_end(self, name: str) -> bool:
        return all(link.when == "error" for link in self.leaving[name])

    def _arrange(self, groups: list[list[str]], successors: Neighbours) -> None:
        for group in groups:
            if is_loop(group, successors):
                self._arrange_loop(group, successors)
                continue
            (name,) = group
            # The links that lead back to a loop's head come from steps that are not placed yet.
            sources = {link.source for link in self.entering[name] if link.source in self._reach}
            place = self.places[name] = self._place(name, sources, name in self.joins or len(sources) > 1)
            self._reach[name] = place.upstream | place.bit

    def _arrange_loop(self, loop: list[str], successors: Neighbours) -> None:
        head, inside = loop[0], set(loop)
        opened = {name: [to for to in successors[name] if to in inside and to != head] for name in loop}
        self._arrange(components([head], opened), opened)
        lap = self._place(head, loop, gathers=True)
        lap.head = self.places[head]
        self.laps |= {link: lap for link in self.entering[head] if link.source in inside}
        # To whatever comes after it, a loop is busy for as long as any part of it is.
        self._reach |= dict.fromkeys(loop, lap.upstream | lap.bit)

    def _place(self, name: str, sources: Iterable[str], gathers: bool) -> Place:
        upstream = 0
        for source in sources:
            upstream |= self._reach[source]
        self._count += 1
        return Place(name, self._count, 1 << self._count, upstream, gathers)


def is_loop(group: list[str], successors: Neighbours) -> bool:
    return len(group) > 1 or group[0] in successors[group[0]]


def reverse(successors: Neighbours) -> Neighbours:
    predecessors: dict[str, list[str]] = {name: [] for name in successors}
    for name, targets in successors.items():
        for target in targets:
            predecessors[target].append(name)
    return predecessors


def reachable(roots: Iterable[str], successors: Neighbours) -> set[str]:
    return set(_finishing_order(roots, successors, set()))


def loops_in(successors: Neighbours) -> list[list[str]]:
    return [group for group in components(successors, successors) if is_loop(group, successors)]


def components(roots: Iterable[str], successors: Neighbours) -> list[list[str]]:
    """Kosaraju's strongly connected components, in topological order. Each starts where it is entered."""
    order = _finishing_order(roots, successors, set())[::-1]
    predecessors = reverse({name: successors[name] for name in order})
    seen: set[str] = set()
    return [_finishing_order([name], predecessors, seen)[::-1] for name in order if name not in seen]


def _finishing_order(roots: Iterable[str], neighbours: Neighbours, seen: set[str]) -> list[str]:
    """Depth first, without recursion, since a chain may be thousands of steps long."""
    finished, stack = [], [("", iter(roots))]
    while stack:
        name = next((name for name in stack[-1][1] if name not in seen), None)
        if name is None:
            finished.append(stack.pop()[0])
        else:
            seen.add(name)
            stack.append((name, iter(neighbours[name])))
    return finished[:-1]
