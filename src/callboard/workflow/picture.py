"""A workflow's outline: its parts and arrows, and what is legal in it but probably not meant."""

from collections.abc import Iterator

from callboard.core.function import FromFunction
from callboard.workflow.checks import known_routes
from callboard.workflow.composite import END, START, Outline
from callboard.workflow.edges import Link, Placed
from callboard.workflow.event import match_label
from callboard.workflow.graph import Graph
from callboard.workflow.source import routes_written
from callboard.workflow.types import takes_by_name


def outline(graph: Graph) -> Outline:
    links = [link for leaving in list(graph.leaving.values()) for link in leaving]
    links += [Link(name, END) for name in graph.places if graph.is_dead_end(name)]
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
        sources = [
            link.source for link in graph.entering[name] if link.when == "always" and link.source in certain
        ]
        if sources:
            certain.add(name)
        if len(sources) > 1 and name in graph.steps:
            yield f"{name} runs once for each of {', '.join(sources)}. To run it once, put a Join before it."


def _routes_without_edges(graph: Graph) -> Iterator[str]:
    for name, placed in graph.steps.items():
        links = graph.leaving[name]
        labels = [link.label for link in links if link.label is not None]
        if isinstance(placed.node, FromFunction) and not any(link.when == "default" for link in links):
            for route in dict.fromkeys(routes_written(placed.node)):
                if match_label(route, labels) is None:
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
