"""Choosing one branch for each input."""

import dataclasses
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, Literal

from pydantic import Field, create_model

from callboard.agents.agent import Agent
from callboard.base.errors import CallboardError
from callboard.base.values import canonical, clip
from callboard.core.context import Context, Target
from callboard.core.function import Function, as_node
from callboard.core.node import Node
from callboard.outline.parts import END, START, Outline
from callboard.outline.types import (
    UNCHANGED,
    Event,
    KnownTypes,
    Label,
    as_label,
    declared_routes,
    match_label,
    one_of,
    shared_input,
    twin_labels,
)
from callboard.patterns._critic import answering, text_of
from callboard.patterns._pattern import Pattern, check_number, named
from callboard.workflow.checks import known_routes, refuse, route_mismatches
from callboard.workflow.graph import DEFAULT

ASK = "ask"


def route(
    chooser: Any,
    branches: Mapping[Any, Target] | Sequence[Target],
    *,
    threshold: float | None = None,
    fallback: Target | Literal["ask"] | None = None,
    name: str | None = None,
    description: str = "",
) -> Node:
    """Have `chooser` pick a label for the input, and give the input to the branch of that label.

    Args:
        chooser: A function, an agent or an `ExampleRouter`.
        branches: Nodes by label. In a list, their names are the labels.
        threshold: The confidence, from 0 to 1, below which a choice is not followed.
        fallback: For a choice that is unsure or unknown: a node, or "ask" to let a person choose.
    """
    given = {as_label(label): node for label, node in named(branches, "The branches of route").items()}
    if DEFAULT in given:
        raise CallboardError(f'route has no "{DEFAULT}" branch. Give that node as fallback=.')
    for fault in twin_labels(given):
        raise CallboardError(fault)
    check_number(threshold, "the threshold", 0, 1)
    if isinstance(fallback, str) and fallback != ASK:
        raise CallboardError(f'The fallback of route must be a node or "ask", not {fallback!r}.')
    spare = None if fallback is None or isinstance(fallback, str) else as_node(fallback)
    ends = [*given.values(), spare] if spare else list(given.values())
    picker = _picker(chooser, given, threshold is not None)
    known = KnownTypes(ends)
    declared = list(chooser.labels) if _is_example_router(chooser) else declared_routes(picker.output_type)
    name = name or f"route_{picker.name}"
    refuse(name, route_mismatches(picker.name, declared, list(given), fallback is not None))
    pair = tuple[Label | None, float]
    picker = KnownTypes([picker, *ends], also=[pair]).lend_to(picker)
    spare = known.lend_to(spare) if spare else None
    ways = {label: known.lend_to(node) for label, node in given.items()}

    async def body(input: Any, ctx: Context) -> Any:
        said = await ctx.call(picker, deepcopy(input))
        if isinstance(said, Event) and said.output is not UNCHANGED:
            input = said.output
        chosen, confidence = _read(said)
        if threshold is not None and chosen is not None and confidence is None:
            raise CallboardError(
                f"{name} has a threshold, but {picker.name} gave no confidence. Return (label, confidence)."
            )
        label = match_label(chosen, ways)
        if label is not None and (threshold is None or (confidence or 0) >= threshold):
            return await ctx.call(ways[label], input)
        if spare:
            return await ctx.call(spare, input)
        if fallback == ASK:
            payload = {"input": canonical(input), "guess": label, "confidence": confidence}
            question = f"Where should this go: {', '.join(map(str, ways))}?"
            return await ctx.call(ways[await ctx.ask(question, choices=ways, payload=payload)], input)
        if label is None and chosen is not None:
            problem = f"chose {clip(repr(chosen), 80)}, which has no branch. {known_routes(chosen, ways)}"
        else:
            problem = 'was not sure which branch to take. Give route a fallback: a node, or "ask".'
        raise CallboardError(f"{picker.name} {problem}")

    # A function may hand the branches something else, in an Event.
    keeps_input = isinstance(picker, Agent) or declared_routes(picker.output_type) is not None
    if (takes := shared_input([picker])) is Any and keeps_input:
        takes = shared_input([picker, *ways.values()])
    gives = one_of(known.lend_to(node).output_type for node in ends)
    outline = _outline(picker, ways, spare, fallback == ASK)
    return Pattern("route", body, name, description, takes, gives, outline)


def _outline(picker: Node, ways: dict[Label, Node], spare: Node | None, asks: bool) -> Outline:
    outline = Outline({"chooser": picker}, [(START, "chooser", "")])
    labelled = [*ways.items(), ("unsure", spare)] if spare else list(ways.items())
    for number, (label, node) in enumerate(labelled):
        outline.parts[f"{number}"] = node
        outline.arrows += [("chooser", f"{number}", str(label)), (f"{number}", END, "")]
    if asks:
        outline.arrows.append(("chooser", "a person", "unsure"))
        outline.arrows += [("a person", f"{number}", "") for number in range(len(ways))]
    return outline


def _is_example_router(chooser: Any) -> bool:
    return hasattr(chooser, "choose") and hasattr(chooser, "labels")


def _picker(chooser: Any, branches: dict[Label, Node], with_confidence: bool) -> Node:
    if _is_example_router(chooser):

        async def choose(input: Any) -> dict[str, Any]:
            choice = await chooser.choose(text_of(input))
            return {"label": choice.label, "confidence": float(choice.confidence)}

        return Function(choose, repeatable=True)
    node = as_node(chooser)
    if not isinstance(node, Agent) or node.output_schema is not None:
        return node
    fields: dict[str, Any] = {"label": Literal[tuple(branches)]}
    if with_confidence:
        fields["confidence"] = (float, Field(ge=0, le=1))
    if isinstance(node.instruction, str):
        menu = "".join(f"\n- {label}: {to.description}".rstrip(": ") for label, to in branches.items())
        instruction = f"{node.instruction}\n\nChoose the label that fits the input best:{menu}"
        node = dataclasses.replace(node, instruction=instruction.lstrip())
    return answering(node, create_model("Choice", **fields))


def _read(said: Any) -> tuple[Any, float | None]:
    """The label, and the confidence."""
    if isinstance(said, Event):
        return said.route, None
    if isinstance(said, list | tuple) and len(said) == 2:
        label, confidence = said
    elif isinstance(said, Mapping):
        label, confidence = said.get("label", said), said.get("confidence")
    else:
        label, confidence = getattr(said, "label", said), getattr(said, "confidence", None)
    check_number(confidence, "a confidence")
    return None if label is None else as_label(label), confidence
