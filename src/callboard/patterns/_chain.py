"""Steps in a row, with gates between them."""

import itertools
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.options import check_count
from callboard.core.context import Context, Target
from callboard.core.function import as_node
from callboard.core.node import Node
from callboard.outline.parts import END, START, Outline
from callboard.outline.types import KnownTypes, misfit, parameter_names, result_type, shared_input
from callboard.patterns._critic import Check, Critic, cannot_revise, revise
from callboard.patterns._pattern import Pattern
from callboard.policies.effects.changed_code import Steps
from callboard.workflow.checks import refuse

_REPAIRS = 2


@dataclass(frozen=True, eq=False)
class ChainCheck:
    critic: Critic
    repairs: int | None

    def __repr__(self) -> str:
        return f"<gate {self.critic.node.name}, for a chain>"


@dataclass
class _Stage:
    """A step and the gates after it. Gates at the very start have no step."""

    node: Node | None
    gates: list[ChainCheck] = field(default_factory=list)

    def repairs(self, gate: ChainCheck) -> int:
        if gate.repairs is not None:
            return gate.repairs
        return 0 if self.node is None or cannot_revise(self.node) else _REPAIRS


def gate(check: Target, *, repairs: int | None = None) -> ChainCheck:
    """A check between two steps of a `chain`.

    True or None lets the value pass. Text sends it back to the step before, as feedback. False stops the
    chain, and so does running out of `repairs`: by default 2, or 0 if that step cannot take feedback.
    """
    return ChainCheck(
        Critic(check, Check), None if repairs is None else check_count(repairs, "repairs", least=0)
    )


def chain(*steps: Target | ChainCheck, name: str | None = None, description: str = "") -> Node:
    """Run steps in order, giving each the output of the one before."""
    parts = [step if isinstance(step, ChainCheck) else as_node(step) for step in steps]
    nodes = [part for part in parts if isinstance(part, Node)]
    if not nodes:
        raise CallboardError("A chain needs at least one step, as in chain(outline, write).")
    name = name or f"chain_{nodes[0].name}"
    known = KnownTypes(part.critic.node if isinstance(part, ChainCheck) else part for part in parts)
    stages = [_Stage(None)]
    for part in parts:
        if isinstance(part, ChainCheck):
            stages[-1].gates.append(part)
        else:
            stages.append(_Stage(known.lend_to(part)))
    refuse(
        name,
        [*_gate_faults(stages), *(misfit(a.name, result_type(a), b) for a, b in itertools.pairwise(nodes))],
    )

    async def body(input: Any, ctx: Context) -> Any:
        for stage in stages:
            input = await _pass(ctx, stage, input)
        return input

    last = known.lend_to(nodes[-1])
    chained = Pattern(
        "chain",
        body,
        name=name,
        description=description,
        takes=shared_input(nodes[:1]),
        gives=last.output_type,
        outline=_outline(stages),
    )
    chained.policies = {
        Steps: Steps(tuple((p if isinstance(p, Node) else p.critic.node).name for p in parts))
    }
    return chained


async def _pass(ctx: Context, stage: _Stage, input: Any) -> Any:
    output = input if stage.node is None else await ctx.call(stage.node, deepcopy(input))
    sent_back: Counter[ChainCheck] = Counter()
    while True:
        for one in stage.gates:  # a repair may break what an earlier gate passed, so all look again
            verdict = await one.critic.judge(ctx, output, input)
            if not verdict.passed:
                break
        else:
            return output
        if stage.node is None or not verdict.feedback or sent_back[one] == stage.repairs(one):
            why = f": {verdict.feedback}" if verdict.feedback else "."
            ctx.stop(f"The gate {one.critic.node.name} stopped the chain{why}", output)
        sent_back[one] += 1
        output = await revise(ctx, stage.node, input, output, verdict.feedback)


def _gate_faults(stages: list[_Stage]) -> list[str | None]:
    found = []
    for stage in stages:
        for one in stage.gates:
            check = one.critic.node
            if one.repairs:
                first = f"The gate {check.name} comes first, so there is no step to repair."
                found.append(cannot_revise(stage.node) if stage.node else first)
            if stage.node and "input" not in parameter_names(check)[1:]:
                found.append(misfit(stage.node.name, result_type(stage.node), check))
    return found


def _outline(stages: list[_Stage]) -> Outline:
    outline, last, label = Outline(), START, ""
    for number, stage in enumerate(stages):
        if stage.node is not None:
            outline.parts[f"{number}"] = stage.node
            outline.arrows.append((last, f"{number}", label))
            last, label = f"{number}", ""
        for position, one in enumerate(stage.gates):
            key = f"{number}.{position}"
            outline.parts[key], outline.notes[key] = one.critic.node, "gate"
            outline.arrows += [(last, key, label), (key, "stop", "")]
            if repairs := stage.repairs(one):
                outline.arrows.append((key, f"{number}", f"repair, up to {repairs}"))
            last, label = key, "pass"
    outline.arrows.append((last, END, label))
    return outline
