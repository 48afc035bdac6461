"""Waiting for a person, up to a deadline."""

from typing import Any

from callboard.core.answers import schema_problem
from callboard.core.assignment import Assign, terms_of
from callboard.core.errors import CallboardError, Rejected
from callboard.core.records import Answer
from callboard.core.signals import Parked
from callboard.core.step import Step


class Expired(Rejected):
    """Nobody answered before the deadline."""


async def consult(
    step: Step,
    kind: str,
    title: str,
    schema: dict[str, Any],
    payload: Any = None,
    *,
    key: Any = None,
    assign: Assign | None = None,
    for_user: bool = False,
) -> Answer:
    """Like `Step.ask`, with an assignee and a deadline. Raises `Expired` if silence means no."""
    request_id = step.request_id(kind, key)
    terms = latest(step, request_id).get("terms")
    if terms is None and assign is not None:
        terms = _checked(terms_of(assign), schema)

    def ask() -> Answer:
        answer = step.ask(kind, title, schema, payload, key=key, for_user=for_user, terms=terms)
        if answer.expired == "reject":
            raise Expired("Nobody answered before the deadline.")
        return answer

    try:
        return ask()
    except Parked:
        deadline = latest(step, request_id).get("deadline")
        if terms is None or deadline is None or step.execution.now() < deadline:
            raise Parked([request_id], deadline) from None
    then = terms["then"]
    if then == "reject":
        await step.settle(request_id, None, expired="reject")
    elif "default" in then:
        await step.settle(request_id, then["default"], expired="default")
    else:
        # The new period starts now, so that downtime neither repeats a reminder nor passes someone over.
        event, terms = ("reminded", terms) if then == "remind" else ("escalated", then["escalate"])
        request = step.open(event, request_id, kind, title, schema, payload, for_user, terms)
        raise Parked([request_id], request.deadline)
    return ask()


def with_edit(schema: dict[str, Any], *, bare: bool = False) -> dict[str, Any]:
    """The answers to a proposal: true, false, or {"edit": another}. With `bare`, also just another."""
    schema = dict(schema)
    shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
    edit = {"type": "object", "properties": {"edit": schema}, "required": ["edit"]}
    return {
        **shared,
        "anyOf": [{"type": "boolean"}, {**edit, "additionalProperties": False}, *([schema] if bare else [])],
    }


def asked_again(title: str, problem: str) -> str:
    """A validator can refuse what the schema allowed; asking again keeps the run from wedging."""
    return f"{title} (The last answer was refused: {problem})"


def latest(step: Step, request_id: str) -> dict[str, Any]:
    """A request's assignee, deadline and terms as they now stand. Empty if it was never opened."""
    for entry in reversed(step.entries):
        if entry.kind in ("request", "reminded", "escalated") and entry.data["id"] == request_id:
            return entry.data
    return {}


def _checked(terms: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    then = terms["then"]
    if isinstance(then, dict) and "escalate" in then:
        _checked(then["escalate"], schema)
    elif isinstance(then, dict) and (problem := schema_problem(then["default"], schema)):
        raise CallboardError(f"The default does not fit the request that it would answer: {problem}.")
    return terms
