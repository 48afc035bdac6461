"""The shape of a workflow: its loops, and for each step everything that could still send it a value."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from callboard.workflow.composite import END, START
from callboard.workflow.edges import Edges, Link

Neighbours = Mapping[str, list[str]]


@dataclass(slots=True, eq=False)
class Place:
    """Where values wait: at a step or a join, or at the end of a loop before they go round again."""

    name: str
    index: int
    upstream: int  # a bit for each place from which a value could still come here
    gathers: bool  # values wait here until nothing upstream is busy
    head: "Place | None" = None  # if this is the end of a loop, its first step
    bit: int = field(init=False)

    def __post_init__(self) -> None:
        self.bit = 1 << self.index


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
        return Place(name, self._count, upstream, gathers)


def is_loop(group: list[str], successors: Neighbours) -> bool:
    return len(group) > 1 or group[0] in successors[group[0]]


def components(roots: Iterable[str], successors: Neighbours) -> list[list[str]]:
    """Kosaraju's strongly connected components, in topological order. Each starts where it is entered."""
    order = _finishing_order(roots, successors, set())[::-1]
    predecessors: dict[str, list[str]] = {name: [] for name in order}
    for name in order:
        for target in successors[name]:
            predecessors[target].append(name)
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
