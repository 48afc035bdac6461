"""Having an attempt judged, and sending it back with the feedback. Gates, checks and `refine` share this."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from callboard.agents.agent import Agent
from callboard.base.errors import CallboardError
from callboard.base.values import adapter, as_text, clip, jsonable
from callboard.core.context import Call, Context, Target
from callboard.core.function import FromFunction, as_node
from callboard.core.node import Node
from callboard.outline.types import KnownTypes, input_type, parameter_names

_REPAIRS = 2


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What a check or an evaluator makes of an attempt."""

    feedback: str = ""
    score: float | None = None
    passed: bool = False


# For a model, reasons come before the decision, and no field may be left out.
class Check(BaseModel):
    feedback: str = Field(description="Exactly what must change. Empty if nothing.")
    passed: bool


class Review(BaseModel):
    feedback: str = Field(description="Exactly what to change to make it better.")
    score: int = Field(ge=0, le=10)
    passed: bool


def text_of(value: Any) -> str:
    return as_text(jsonable(value, "A value shown to an agent"))


def answering(node: Node, schema: Any) -> Node:
    """An agent that has no output_schema of its own is given this one."""
    if isinstance(node, Agent) and node.output_schema is None:
        return dataclasses.replace(node, output_schema=schema)
    return node


def reads_text(node: Node) -> bool:
    return isinstance(node, Agent) and node.input_schema is None


def consult(ctx: Context, node: Node, subject: Any, input: Any, heading: str = "Attempt") -> Call:
    """Show a node something to judge. Agents, and functions that ask for it, also see the original input."""
    if reads_text(node):
        task = "" if input is subject else f"Input:\n{text_of(input)}\n\n{heading}:\n"
        return ctx.call(node, task + text_of(subject))
    if "input" in parameter_names(node)[1:]:
        return ctx.call(node, deepcopy(subject), input=deepcopy(input))
    return ctx.call(node, deepcopy(subject))


class Critic:
    def __init__(self, target: Target, schema: Any) -> None:
        node = answering(as_node(target), schema)
        self.node = KnownTypes([], also=[Verdict]).lend_to(node)

    async def judge(self, ctx: Context, attempt: Any, input: Any) -> Verdict:
        said = await consult(ctx, self.node, attempt, input)
        if said is None or isinstance(said, bool):
            return Verdict(passed=said is not False)
        if isinstance(said, str):
            return Verdict(feedback=said, passed=not said)
        if isinstance(said, int | float):
            return Verdict(score=said)
        fields = jsonable(said, f"The verdict of {self.node.name}")
        with contextlib.suppress(ValidationError):
            if isinstance(fields, Mapping) and fields.keys() & {"passed", "score"}:
                given = {name: value for name, value in fields.items() if value is not None}
                return adapter(Verdict).validate_python(given)  # type: ignore[no-any-return]
        raise CallboardError(
            f"{self.node.name} gave {clip(repr(said), 120)}, which is no verdict. Give True, False, feedback "
            "as text, a score, or something with the fields passed, feedback and score."
        )


def cannot_revise(node: Node) -> str | None:
    """Why feedback could not reach this node."""
    if isinstance(node, FromFunction):
        required = node._signature._required
        if "feedback" in parameter_names(node)[1:] and {"feedback", "previous"}.isdisjoint(required):
            return None
        return f'{node.name} cannot be given feedback. Add the parameter feedback: str = "".'
    if isinstance(node, Agent) or input_type(node) in (Any, str):
        return None
    return f"{node.name} cannot be given feedback, because it does not take text."


def revise(ctx: Context, node: Node, input: Any, previous: Any, feedback: str) -> Call:
    if isinstance(node, FromFunction):
        extra = {"previous": deepcopy(previous)} if "previous" in parameter_names(node) else {}
        return ctx.call(node, **node.bind((deepcopy(input),), {}) | extra | {"feedback": feedback})
    if isinstance(node, Agent) and node.input_schema is not None:
        node = dataclasses.replace(node, input_schema=None)
    return ctx.call(
        node,
        f"{text_of(input)}\n\nYour last attempt:\n{text_of(previous)}\n\n"
        f"Write it again in full, acting on this feedback:\n{feedback}",
    )


@dataclass(frozen=True, eq=False)
class ChainCheck:
    critic: Critic
    repairs: int | None

    def __repr__(self) -> str:
        return f"<gate {self.critic.node.name}, for a chain>"

    def repairs_of(self, node: Node | None) -> int:
        if node is None or cannot_revise(node):
            return 0
        return _REPAIRS if self.repairs is None else self.repairs


async def repaired(
    ctx: Context, node: Node | None, gates: list[ChainCheck], input: Any, shown: Any
) -> tuple[Any, tuple[str, str] | None]:
    """The node's last attempt, and the gate that refused it and why, if any. Gates see `shown` as input."""
    output = input if node is None else await ctx.call(node, deepcopy(input))
    sent_back: Counter[ChainCheck] = Counter()
    while True:
        for one in gates:  # a repair may break what an earlier gate passed, so all look again
            verdict = await one.critic.judge(ctx, output, shown)
            if not verdict.passed:
                break
        else:
            return output, None
        if node is None or not verdict.feedback or sent_back[one] == one.repairs_of(node):
            return output, (one.critic.node.name, f": {verdict.feedback}" if verdict.feedback else ".")
        sent_back[one] += 1
        output = await revise(ctx, node, input, output, verdict.feedback)
