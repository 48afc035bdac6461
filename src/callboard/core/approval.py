"""Holding a call until a person has approved, edited or rejected it."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import PydanticUserError, ValidationError

from callboard.core.answers import asked_again, with_edit
from callboard.core.asking import Asking, Expired, history
from callboard.core.assignment import Assign
from callboard.core.errors import CallboardError, Rejected
from callboard.core.step import Step
from callboard.core.values import canonical, explain

if TYPE_CHECKING:
    from callboard.core.node import Node

Gate = bool | Assign


@dataclass(frozen=True)
class _Edit:
    arguments: Any  # as the person wrote them
    input: Any  # as the node takes them
    asked: list[str | None]  # all whom the request was for


async def gate_of(node: "Node", step: Step, input: Any) -> Gate:
    """Whether the call needs approval. Once a person has been asked, a change of code cannot undo that."""
    return step.was_gated or await _by_rule(node, step, input)


async def approved(node: "Node", step: Step, input: Any, gate: Gate) -> Any:
    """The input that a person has approved, which may be their own. Otherwise it parks or raises."""
    key: Any = step.fingerprint
    while edit := await _decision(node, step, input, gate, key):
        step.extra["edited"] = edit.arguments
        input = await node.admit(step, edit.input)  # a person may not do what the rules forbid
        # Nor may an edit take a call past the person whom the rule names for such a call.
        key = ["edited", key]
        if history(step, "approval", key):
            gate = True
            continue
        gate = await _by_rule(node, step, input)
        if not isinstance(gate, Assign) or gate.assignee in (None, *edit.asked):
            break
    return input


async def _by_rule(node: "Node", step: Step, input: Any) -> Gate:
    """A call that may have happened is past approving."""
    return step.started is None and await node.needs_approval(step, input)


async def _decision(node: "Node", step: Step, input: Any, gate: Gate, key: Any) -> _Edit | None:
    """None if the call is approved as it is. An edit that the node refuses is asked for again."""
    arguments, parameters = canonical(input), _editable(node)
    if parameters and not isinstance(arguments, dict):
        arguments = dict.fromkeys(parameters["properties"], arguments)
    schema = with_edit(parameters) if parameters else {"type": "boolean"}
    title = question = node.approval_title(arguments)
    payload = {"tool": node.name, "arguments": arguments}
    for refused in itertools.count():
        asking = Asking(step, "approval", title, schema, payload, [key, refused] if refused else key)
        if step.was_gated and not isinstance(gate, Assign) and not history(step, "approval", asking.key):
            # The journal says that it is gated, but only the rule says whom a further request is for.
            gate = await _by_rule(node, step, input)
        try:
            answer = await asking.answer_in_time(gate if isinstance(gate, Assign) else None)
        except Expired:
            raise Expired(f"Nobody approved this call to {node.name} in time, so it was not made.") from None
        if answer.value is True:
            break
        if answer.value is False:
            reason = f" Their reason: {answer.reason}" if answer.reason else ""
            raise Rejected(f"A person rejected this call to {node.name}, so it was not made.{reason}")
        try:
            edited = node.parse(answer.value["edit"], None)
        except ValueError as error:
            problem = explain(error) if isinstance(error, ValidationError) else str(error)
            title = asked_again(question, problem)
        else:
            asked = [data.get("assignee") for data in history(step, "approval", asking.key)]
            return _Edit(answer.value["edit"], edited, asked)
    return None


def _editable(node: "Node") -> dict[str, Any] | None:
    try:
        parameters = node.parameters
    except (CallboardError, PydanticUserError):  # its arguments have no JSON form
        return None
    return parameters if node.kind != "transfer" and parameters.get("properties") else None
