"""Passing a node's input and output through guardrails, where a block stops the run."""

from collections.abc import Sequence
from typing import Any

from callboard.core.guardrail import Blocked, Guardrail, Place, screen
from callboard.core.node import Node
from callboard.core.signals import Stopped
from callboard.core.step import Step
from callboard.core.values import decode, jsonable


class GuardrailStop(Stopped):
    """A guardrail blocked an input or an output."""


def stop_for(step: Step, place: Place, reason: str) -> Stopped:
    if place == "input" and step.is_root:
        step.execution.set_void(True)
    return GuardrailStop(reason, path=step.path)


async def screen_or_stop(guardrails: Sequence[Guardrail], place: Place, step: Step, value: Any) -> Any:
    try:
        return await screen(guardrails, place, step, value)
    except Blocked as block:
        raise stop_for(step, place, str(block)) from None


async def screen_sent(guardrails: Sequence[Guardrail], step: Step, value: Any) -> Any:
    """For what the user sent, which has passed some guardrails already, on its way into the store."""
    door = step.execution.services.door
    return await screen_or_stop([g for g in guardrails if g not in door], "input", step, value)


async def screen_output(guardrails: Sequence[Guardrail], node: Node, step: Step, output: Any) -> Any:
    if not any("output" in guardrail.on for guardrail in guardrails):
        return output
    value = jsonable(output, f"The output of {node.name}")
    screened = await screen_or_stop(guardrails, "output", step, value)
    if screened == value:
        return output
    return screened if isinstance(output, str) else decode(screened, node.output_type)
