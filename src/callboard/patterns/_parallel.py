"""Work at once: different nodes on one input, or one node over many items."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Annotated, Any, Union

from pydantic import Field

from callboard.base.errors import CallboardError
from callboard.base.options import check_count
from callboard.base.values import canonical
from callboard.core.context import Context, Target
from callboard.core.function import as_node
from callboard.core.node import Node
from callboard.core.parallel import OnError, collects
from callboard.journal import failures
from callboard.outline.parts import END, START, Outline
from callboard.outline.types import (
    Failure,
    KnownTypes,
    item_of,
    list_of,
    misfit,
    one_of,
    record_of,
    shared_input,
    takes_by_name,
)
from callboard.patterns._pattern import Pattern, named
from callboard.tools import orchestration
from callboard.workflow.checks import refuse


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
        done = await ctx.parallel(*calls, on_error=on_error)
        results = {key: _or_failure(nodes[key], one, input) for key, one in zip(nodes, done, strict=True)}
        if last is None:
            return results
        return await (ctx.call(last, **results) if takes_by_name(last, nodes) else ctx.call(last, results))

    outline = Outline({"aggregator": last}, [("aggregator", END, "")]) if last else Outline()
    for number, (key, node) in enumerate(nodes.items()):
        outline.parts[f"{number}"] = node
        outline.arrows += [(START, f"{number}", ""), (f"{number}", "aggregator" if last else END, key)]
    gives = last.output_type if last else record
    return Pattern("parallel", body, name, description, shared_input(nodes.values()), gives, outline)


def fan_out(
    node: Target,
    *,
    concurrency: int = 100,
    batch_size: int | None = None,
    on_error: OnError = "stop",
    name: str | None = None,
    description: str = "",
) -> Node:
    """Run a node on each item of a list, and give a list of the results in the items' order.

    Args:
        concurrency: How many calls may be under way at once.
        batch_size: Give the node lists of this many items. It must return one result for each.
        on_error: "stop" fails at the first failure. "collect" puts a `Failure` in that item's place.
    """
    worker = as_node(node)
    name = name or f"fan_out_{worker.name}"
    check_count(concurrency, "the concurrency")
    item, result = shared_input([worker]), worker.output_type
    if batch_size is not None:
        check_count(batch_size, "the batch_size")
        refuse(name, [misfit("A batch_size", list, worker)])
        item, result, counted = item_of(item), item_of(result), _counted(worker)
    if collects(on_error):
        result = one_of([result, Failure])
        if item is not Any:  # an item that does not fit is that item's failure, not the whole list's
            item = Annotated[Union[item, Any], Field(union_mode="left_to_right")]  # noqa: UP007

    async def body(input: Any, ctx: Context) -> Any:
        if batch_size is None:
            results = await ctx.map(worker, input, concurrency=concurrency, on_error=on_error)
        else:
            batches = [input[at : at + batch_size] for at in range(0, len(input), batch_size)]
            done = await ctx.map(counted, batches, concurrency=concurrency, on_error=on_error)
            results = []
            for batch, given in zip(batches, done, strict=True):
                results += [given] * len(batch) if isinstance(given, Exception) else given
        return [_or_failure(worker, one, given) for given, one in zip(input, results, strict=True)]

    unit = "each item" if batch_size is None else f"each {batch_size} items"
    arrows = [(START, "each", f"{unit}, {concurrency} at once"), ("each", END, "in order")]
    takes, outline = list_of(item), Outline({"each": worker}, arrows)
    return Pattern("fan_out", body, name, description, takes, list_of(result), outline)


def _or_failure(node: Node, result: Any, input: Any) -> Any:
    is_failure = isinstance(result, Exception)
    return Failure(node.name, failures.describe(result), canonical(input)) if is_failure else result


def _counted(worker: Node) -> Node:
    async def batch(items: list[Any], ctx: Context) -> Any:
        results = await ctx.call(worker, items)
        if not isinstance(results, list | tuple) or len(results) != len(items):
            given = f"{len(results)} results" if isinstance(results, list | tuple) else "no list"
            raise CallboardError(
                f"{worker.name} gave {given} for a batch of {len(items)}. It must give one for each item."
            )
        return results

    counted = orchestration.node(batch)
    counted.output_type = worker.output_type
    return counted
