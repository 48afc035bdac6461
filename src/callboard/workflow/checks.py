"""What can be known about a workflow before it runs: the type on each link, its faults, and its outline."""

from collections.abc import Iterable, Iterator
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.options import closest
from callboard.core.function import FromFunction
from callboard.outline.parts import END, START, Outline, routes_written
from callboard.outline.types import (
    Failure,
    KnownTypes,
    Label,
    can_route,
    declared_routes,
    event_parts,
    is_event,
    match_label,
    members,
    misfit,
    one_of,
    record_of,
    result_type,
    takes_by_name,
    twin_labels,
)
from callboard.workflow.graph import Graph, Link, Placed, loops_in


class CheckError(CallboardError):
    """A definition has faults that are certain before it runs."""

    def __init__(self, name: str, faults: list[str]) -> None:
        super().__init__(f"{name} cannot run:" + "".join(f"\n- {fault}" for fault in faults))
        self.name, self.faults = name, faults


def refuse(name: str, faults: Iterable[str | None]) -> None:
    if found := list(dict.fromkeys(filter(None, faults))):
        raise CheckError(name, found)


class Flow:
    """The type of what each step sends on."""

    def __init__(self, graph: Graph, known: KnownTypes) -> None:
        self._graph, self._known = graph, known
        self._sent: dict[str, Any] = {}
        for name in graph.places:
            self._sent[name] = self._work_out(name)

    def carried(self, link: Link) -> Any:
        return Failure if link.when == "error" else self._sent.get(link.source, self._known.any)

    def output(self, name: str) -> Any:
        graph = self._graph
        endings = graph.entering[END] + graph.dead_ends()
        kinds = [self.carried(link) for link in endings]
        several = [self._record(name, endings)] if len({link.source for link in endings}) > 1 else []
        nothing = [None] if any(map(graph.is_router, graph.steps)) else []  # an empty list of routes
        return one_of([*kinds, *several, *nothing])

    def _work_out(self, name: str) -> Any:
        graph = self._graph
        if name == START:
            return self._known.any
        if name in graph.joins:
            return self._record(name, graph.entering[name])
        received = [self.carried(link) for link in graph.entering[name]]
        declared, sent = result_type(graph.steps[name].node), []
        if not graph.is_router(name) and not any(map(is_event, members(declared))):
            return self._known.any if declared is Any else declared
        for member in members(declared):
            output = event_parts(member)[1] if is_event(member) else member
            if output is Any:
                sent.append(self._known.any)
            elif is_event(member) or not (graph.is_router(name) and can_route(member)):
                sent.append(output)
            else:  # a bare label, so the step's input goes on
                sent += received
        return one_of(sent)

    def _record(self, name: str, links: list[Link]) -> Any:
        kinds: dict[str, list[Any]] = {}
        for link in links:
            kinds.setdefault(link.source, []).append(self.carried(link))
        return record_of(name, {source: one_of(each) for source, each in kinds.items()}, total=False)


def faults(graph: Graph, flow: Flow) -> Iterator[str | None]:
    if not graph.leaving[START]:
        yield 'No edge begins at "START".'
        return
    for name in (name for name in graph.steps if name not in graph.places):
        yield f'{name} is unreachable: no path leads to it from "START".'
    yield from _join_faults(graph)
    yield from _unbounded_loops(graph)
    for name, placed in graph.steps.items():
        yield from _route_faults(graph, name)
        for link in graph.entering[name]:
            giver = f"The error route of {link.source}" if link.when == "error" else link.source
            yield misfit(giver, flow.carried(link), placed.node, name)


def _join_faults(graph: Graph) -> Iterator[str]:
    for name in graph.joins:
        if name not in graph.places:
            yield f'The join {name} can never fire: no path leads to it from "START".'
        for link in filter(graph.laps.get, graph.entering[name]):
            cause = f"it waits for {link.source}, which comes after it"
            yield f"The join {name} can never fire: {cause}. To loop, lead back to a step."


def _unbounded_loops(graph: Graph) -> Iterator[str]:
    bounded = {name for name, placed in graph.steps.items() if placed.max_visits}
    free = {name: [] if name in bounded else targets for name, targets in graph.successors.items()}
    for group in loops_in(free):
        names = [name for name in graph.steps if name in group] or group
        twice = ' To run it at two places, give one a name="...".' if len(group) == 1 else ""
        fix = f"Give it one with Workflow.step({names[0]}, max_visits=...).{twice}"
        yield f"The loop through {', '.join(names)} has no bound. {fix}"


def _route_faults(graph: Graph, name: str) -> Iterator[str]:
    declared, has_default = result_type(graph.steps[name].node), bool(graph.links(name, "default"))
    yield from twin_labels(graph.labels(name))
    if graph.is_router(name) and not can_route(declared):
        yield f"{name} has routes, but returns neither an Event nor a label."
    elif graph.is_router(name) or all(map(is_event, members(declared))):
        yield from route_mismatches(name, declared_routes(declared), graph.labels(name), has_default)


def route_mismatches(
    name: str, declared: list[Label] | None, handled: list[Label], has_default: bool
) -> Iterator[str]:
    if declared is None:
        return
    for label in declared:
        if label not in handled and not has_default:
            yield f"{name} can choose the route {label!r}, which leads nowhere. Add it, or a default."
    for label in handled:
        if label not in declared:
            yield f"{name} never chooses the route {label!r}. {known_routes(label, declared)}"


def known_routes(label: Any, routes: Iterable[Label]) -> str:
    routes = list(dict.fromkeys(routes))
    close = closest(str(label), map(str, routes))
    guess = f" Did you mean {close!r}?" if close else ""
    return f"Its routes are {', '.join(map(repr, routes))}.{guess}" if routes else "It has no routes."


def outline(graph: Graph) -> Outline:
    links = [link for leaving in graph.leaving.values() for link in leaving] + graph.dead_ends()
    return Outline(
        parts={name: placed.node for name, placed in graph.steps.items()},
        arrows=[(link.source, link.target, _label(link)) for link in links],
        names={name: name for name in graph.steps},
        notes={name: _options(placed) for name, placed in graph.steps.items()},
        caption="workflow",
        warnings=[*_double_arrivals(graph), *_routes_without_edges(graph), *_needed_but_skippable(graph)],
    )


def _label(link: Link) -> str:
    return {"always": "", "route": str(link.label), "default": "otherwise", "error": "on error"}[link.when]


def _options(placed: Placed) -> str:
    options = {"retries": placed.retries, "timeout": placed.timeout, "max_visits": placed.max_visits}
    return ", ".join(f"{option} {value:g}" for option, value in options.items() if value)


def _double_arrivals(graph: Graph) -> Iterator[str]:
    certain = {START}
    for name in graph.places:
        always = (link.source for link in graph.entering[name] if link.when == "always")
        if sources := [source for source in always if source in certain]:
            certain.add(name)
        if len(sources) > 1 and name in graph.steps:
            yield f"{name} runs once for each of {', '.join(sources)}. To run it once, put a Join before it."


def _routes_without_edges(graph: Graph) -> Iterator[str]:
    for name, placed in graph.steps.items():
        if isinstance(placed.node, FromFunction) and not graph.links(name, "default"):
            for route in dict.fromkeys(routes_written(placed.node)):
                if match_label(route, labels := graph.labels(name)) is None:
                    known = known_routes(route, labels)
                    yield f"{name} names the route {route!r}, which has no edge. {known}"


def _needed_but_skippable(graph: Graph) -> Iterator[str]:
    for join in graph.joins:
        sources = graph.sources(join)
        for name in graph.successors[join]:
            node = graph.steps[name].node if name in graph.steps else None
            if isinstance(node, FromFunction) and takes_by_name(node, sources):
                for source in node._signature._required:
                    if _may_be_skipped(graph, Link(source, join)):
                        yield f"{name} needs {source}, which may be skipped. Give that parameter a default."


def _may_be_skipped(graph: Graph, link: Link) -> bool:
    """Whether a branch can be left out while the join that it leads to still fires."""
    while len(entering := graph.entering[link.source]) == 1 and len(graph.leaving[link.source]) == 1:
        link = entering[0]
        if link.when != "always":
            ways = [(other.when, other.label) for other in graph.leaving[link.source]]
            return ways.count((link.when, link.label)) == 1
    return False
