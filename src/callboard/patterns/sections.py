"""Different nodes on one input, at once."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from callboard.core.context import Context, Target
from callboard.core.errors import CallboardError
from callboard.core.function import as_node
from callboard.core.node import Node
from callboard.core.parallel import OnError, collects
from callboard.patterns.pattern import Pattern, failure_of, named
from callboard.workflow.checks import refuse
from callboard.workflow.composite import END, START, Outline
from callboard.workflow.event import Failure
from callboard.workflow.fitting import misfit
from callboard.workflow.types import KnownTypes, one_of, record_of, shared_input, takes_by_name


def parallel(
    sections: Mapping[str, Target] | Sequence[Target],
    aggregator: Target | None = None,
    *,
    on_error: OnError = "stop",
    name: str | None = None,
    description: str = "",
) -> Node:
    """Give one input to every section, and give their results as a dict, by section name.

    Args:
        sections: Nodes by name. In a list, their own names are used.
        aggregator: A node that turns the dict into the final result.
        on_error: "stop" fails if a section does. "collect" puts a `Failure` in that section's place.
    """
    given = named(sections, "The sections of parallel")
    if not all(isinstance(key, str) for key in given):
        raise CallboardError("The sections of parallel must be named by text.")
    name = name or f"parallel_{next(iter(given.values())).name}"
    last = None if aggregator is None else as_node(aggregator)
    known = KnownTypes(filter(None, [*given.values(), last]))
    nodes = {key: known.lend_to(node) for key, node in given.items()}
    or_else = [Failure] if collects(on_error) else []
    record = record_of(name, {key: one_of([node.output_type, *or_else]) for key, node in nodes.items()})
    if last is not None:
        last = known.lend_to(last)
        refuse(name, [misfit(name, record, last)])

    async def body(input: Any, ctx: Context) -> Any:
        calls = [ctx.call(node, deepcopy(input)) for node in nodes.values()]
        results = {
            key: failure_of(nodes[key], result, input) if isinstance(result, Exception) else result
            for key, result in zip(nodes, await ctx.parallel(*calls, on_error=on_error), strict=True)
        }
        if last is None:
            return results
        return await (ctx.call(last, **results) if takes_by_name(last, nodes) else ctx.call(last, results))

    outline = Outline({"aggregator": last}, [("aggregator", END, "")]) if last else Outline()
    for number, (key, node) in enumerate(nodes.items()):
        outline.parts[f"{number}"] = node
        outline.arrows += [(START, f"{number}", ""), (f"{number}", "aggregator" if last else END, key)]
    return Pattern(
        "parallel",
        body,
        name=name,
        description=description,
        takes=shared_input(nodes.values()),
        gives=last.output_type if last else record,
        outline=outline,
    )
