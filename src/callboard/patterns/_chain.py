"""Steps in a row, with gates between them."""

import itertools
from collections.abc import Iterator
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.options import check_count
from callboard.core.context import Context, Target
from callboard.core.function import as_node
from callboard.core.node import Node
from callboard.outline.parts import END, START, Outline
from callboard.outline.types import KnownTypes, misfit, parameter_names, result_type, shared_input
from callboard.patterns._critic import ChainCheck, Check, Critic, cannot_revise, repaired
from callboard.patterns._pattern import Pattern
from callboard.policies.effects.changed_code import Steps
from callboard.workflow.checks import refuse

_Stage = tuple[Node | None, list[ChainCheck]]  # a step and the gates after it. The very first has no step


def gate(check: Target, *, repairs: int | None = None) -> ChainCheck:
    """A check between two steps of a `chain`.

    True or None lets the value pass. Text sends it back to the step before, as feedback. False stops the
    chain, and so does running out of `repairs`: by default 2, or 0 if that step cannot take feedback.
    """
    if repairs is not None:
        check_count(repairs, "repairs", least=0)
    return ChainCheck(Critic(check, Check), repairs)


def chain(*steps: Target | ChainCheck, name: str | None = None, description: str = "") -> Node:
    """Run steps in order, giving each the output of the one before."""
    parts = [step if isinstance(step, ChainCheck) else as_node(step) for step in steps]
    nodes = [part for part in parts if isinstance(part, Node)]
    if not nodes:
        raise CallboardError("A chain needs at least one step, as in chain(outline, write).")
    name = name or f"chain_{nodes[0].name}"
    members = [part if isinstance(part, Node) else part.critic.node for part in parts]
    known = KnownTypes(members)
    stages: list[_Stage] = [(None, [])]
    for part in parts:
        if isinstance(part, ChainCheck):
            stages[-1][1].append(part)
        else:
            stages.append((known.lend_to(part), []))
    misfits = (misfit(a.name, result_type(a), b) for a, b in itertools.pairwise(nodes))
    refuse(name, [*_gate_faults(stages), *misfits])

    async def body(input: Any, ctx: Context) -> Any:
        for node, gates in stages:
            input, refusal = await repaired(ctx, node, gates, input, input)
            if refusal:
                ctx.stop("The gate {} stopped the chain{}".format(*refusal), input)
        return input

    takes, gives = shared_input(nodes[:1]), known.lend_to(nodes[-1]).output_type
    chained = Pattern("chain", body, name, description, takes, gives, _outline(stages))
    chained.policies = {Steps: Steps(tuple(member.name for member in members))}
    return chained


def _gate_faults(stages: list[_Stage]) -> Iterator[str | None]:
    for node, gates in stages:
        for one in gates:
            check = one.critic.node
            if one.repairs:
                first = f"The gate {check.name} comes first, so there is no step to repair."
                yield cannot_revise(node) if node else first
            if node and "input" not in parameter_names(check)[1:]:
                yield misfit(node.name, result_type(node), check)


def _outline(stages: list[_Stage]) -> Outline:
    outline, last, label = Outline(), START, ""
    for number, (node, gates) in enumerate(stages):
        if node is not None:
            outline.parts[f"{number}"] = node
            outline.arrows.append((last, f"{number}", label))
            last, label = f"{number}", ""
        for position, one in enumerate(gates):
            key = f"{number}.{position}"
            outline.parts[key], outline.notes[key] = one.critic.node, "gate"
            outline.arrows += [(last, key, label), (key, "stop", "")]
            if repairs := one.repairs_of(node):
                outline.arrows.append((key, f"{number}", f"repair, up to {repairs}"))
            last, label = key, "pass"
    outline.arrows.append((last, END, label))
    return outline
