"""A state that waits for a person to choose among its legal transitions."""

import itertools
from typing import Any

from callboard.core.assignment import Assign, Default
from callboard.core.errors import Rejected
from callboard.core.people import consult, latest
from callboard.core.step import Step
from callboard.sop.judging import seen
from callboard.sop.reading import Json
from callboard.sop.snapshot import Snapshot


async def decision(step: Step, rule: Json, legal: list[str], at: Snapshot) -> tuple[Json, float]:
    """The person's choice as a message for the case's gate, and its time. Until they choose, it parks."""
    is_approval = set(rule["choices"]) == set(legal) == {"approve", "reject"}
    values: dict[str, Any] = {label: label == "approve" if is_approval else label for label in legal}
    kind, schema = ("approval", {"type": "boolean"}) if is_approval else ("question", {"enum": legal})
    payload = {"state": at.state, "case": seen(rule, at.case)}
    if described := {k: way["description"] for k, way in rule["choices"].items() if "description" in way}:
        payload["choices"] = {label: described.get(label, "") for label in legal}
    assign = _assign(rule["assign"], values, at.scale) if rule["assign"] else None
    # A timer's action can change the case. An answer must be about what was shown, so that asks anew.
    asked = [entry.data for entry in step.entries if entry.kind == "request"]
    shown = [data["payload"]["case"] for data in asked] + [payload["case"]]
    changes = sum(before != after for before, after in itertools.pairwise(shown))
    key = _key(legal, changes)
    if asked and shown[-2] != shown[-1]:
        last = latest(step, step.request_id(kind, _key(legal, changes - 1)))
        if "terms" in last:  # it stays with the same person, whose time does not start again
            request = (step.request_id(kind, key), kind, rule["title"], schema, payload)
            step.open("request", *request, False, last["terms"], last["deadline"])
    try:
        answer = await consult(step, kind, rule["title"], schema, payload, key=key, assign=assign)
    except Rejected as late:
        message = {"choice": "reject", "actor": "deadline", "reason": str(late)}
        return message, step.entries[-1].at
    choice = next(label for label, value in values.items() if value == answer.value)
    actor = "deadline" if answer.expired else answer.by
    return {"choice": choice, "actor": actor, "reason": answer.reason}, answer.at


def _key(legal: list[str], changes: int) -> Any:
    return [legal, changes] if changes else legal


def _assign(given: Json, values: dict[str, Any], scale: float) -> Assign:
    if "deadline" not in given:
        return Assign(given.get("assignee"))
    then = given["then"]
    if isinstance(then, dict) and "default" not in then:
        then = _assign(then, values, scale)
    elif then != "remind":
        label = then if then == "reject" else then["default"]
        # Silence cannot take a transition that its guard refuses.
        then = "remind" if label not in values else then if then == "reject" else Default(values[label])
    return Assign(given.get("assignee"), deadline=given["deadline"] / scale, then=then)
