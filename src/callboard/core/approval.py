"""Holding a call until a person has approved, edited or rejected it."""

from typing import TYPE_CHECKING, Any

from pydantic import PydanticUserError, ValidationError

from callboard.core.assignment import Assign
from callboard.core.errors import CallboardError, Rejected
from callboard.core.people import Expired, asked_again, consult, latest, with_edit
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
    key: Any = step.fingerprint
    while True:
        edit = await _decided(node, step, input, gate, key)
        if edit is None:
            return input
        step.extra["edited"], input, asked = edit
        input = await node.admit(step, input)  # a person may not do what the rules forbid
        # Nor may an edit take a call past the person whom the rule names for such a call.
        key = ["edited", key]
        gate = True
        if not step.history("approval", key):
            gate = step.started is None and await node.needs_approval(step, input)
            if not isinstance(gate, Assign) or gate.assignee in (None, *asked):
                return input


async def _decided(
    node: "Node", step: Step, input: Any, gate: Gate, key: Any
) -> tuple[Any, Any, list[str | None]] | None:
    """None if approved as it is. Else the edit, the input that it gives, and whom the request was for."""
    arguments, parameters = canonical(input), _editable(node)
    if parameters and not isinstance(arguments, dict):
        arguments = dict.fromkeys(parameters["properties"], arguments)
    schema = with_edit(parameters) if parameters else {"type": "boolean"}
    title = question = node.approval_title(arguments)
    payload = {"tool": node.name, "arguments": arguments}
    refused = 0
    while True:
        turn = [key, refused] if refused else key
        is_new = not latest(step, step.request_id("approval", turn))
        if is_new and step.was_gated and step.started is None and not isinstance(gate, Assign):
            # The journal says that it is gated, but only the rule says whom a further request is for.
            gate = await node.needs_approval(step, input)
        assign = gate if isinstance(gate, Assign) else None
        try:
            answer = await consult(step, "approval", title, schema, payload, key=turn, assign=assign)
        except Expired:
            raise Expired(f"Nobody approved this call to {node.name} in time, so it was not made.") from None
        if answer.value is True:
            return None
        if answer.value is False:
            reason = f" Their reason: {answer.reason}" if answer.reason else ""
            raise Rejected(f"A person rejected this call to {node.name}, so it was not made.{reason}")
        try:
            edited = node.parse(answer.value["edit"], None)
        except ValueError as error:
            refused += 1
            title = asked_again(
                question, explain(error) if isinstance(error, ValidationError) else str(error)
            )
        else:
            asked = [data.get("assignee") for data in step.history("approval", turn)]
            return answer.value["edit"], edited, asked


def _editable(node: "Node") -> dict[str, Any] | None:
    try:
        parameters = node.parameters
    except (CallboardError, PydanticUserError):  # its arguments have no JSON form
        return None
    return parameters if node.kind != "transfer" and parameters.get("properties") else None
