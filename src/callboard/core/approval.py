"""Holding a call until a person has approved, edited or rejected it."""

import itertools
from typing import TYPE_CHECKING, Any

from pydantic import PydanticUserError, ValidationError

from callboard.core.assignment import Assign
from callboard.core.errors import CallboardError, Rejected
from callboard.core.people import Expired, asked_again, consult, with_edit
from callboard.core.step import Step
from callboard.core.values import canonical, explain

if TYPE_CHECKING:
    from callboard.core.node import Node

Gate = bool | Assign


async def gate_of(node: "Node", step: Step, input: Any) -> Gate:
    """Whether the call needs approval. Once a person has been asked, a change of code cannot undo that."""
    return step.was_gated or (step.started is None and await node.needs_approval(step, input))


async def approved(node: "Node", step: Step, input: Any, gate: Gate) -> Any:
    """The input that a person has approved, which may be their own. Otherwise it parks or raises."""
    arguments, parameters = canonical(input), _editable(node)
    if parameters and not isinstance(arguments, dict):
        arguments = dict.fromkeys(parameters["properties"], arguments)
    schema = with_edit(parameters) if parameters else {"type": "boolean"}
    title = question = node.approval_title(arguments)
    payload = {"tool": node.name, "arguments": arguments}
    assign = gate if isinstance(gate, Assign) else None
    for refused in itertools.count():
        key = [step.fingerprint, refused] if refused else step.fingerprint
        try:
            answer = await consult(step, "approval", title, schema, payload, key=key, assign=assign)
        except Expired:
            raise Expired(f"Nobody approved this call to {node.name} in time, so it was not made.") from None
        if answer.value is True:
            return input
        if answer.value is False:
            reason = f" Their reason: {answer.reason}" if answer.reason else ""
            raise Rejected(f"A person rejected this call to {node.name}, so it was not made.{reason}")
        try:
            edited = node.parse(answer.value["edit"], None)
        except ValueError as error:
            title = asked_again(
                question, explain(error) if isinstance(error, ValidationError) else str(error)
            )
        else:
            step.extra["edited"] = answer.value["edit"]
            return await node.admit(step, edited)  # a person may not do what the rules forbid


def _editable(node: "Node") -> dict[str, Any] | None:
    try:
        parameters = node.parameters
    except (CallboardError, PydanticUserError):  # its arguments have no JSON form
        return None
    return parameters if node.kind != "transfer" and parameters.get("properties") else None
