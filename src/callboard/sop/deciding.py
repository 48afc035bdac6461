"""A state that waits for a person to choose among its legal transitions."""

import itertools
from typing import Any

from callboard.core.asking import Asking, history
from callboard.core.assignment import Assign, Default, terms_of
from callboard.core.errors import Rejected
from callboard.core.records import Entry
from callboard.core.step import Step
from callboard.sop.judging import seen
from callboard.sop.reading import Json
from callboard.sop.snapshot import Snapshot


async def decision(
    step: Step, rule: Json, legal: list[str], at: Snapshot, withdrawn: list[Entry]
) -> tuple[Json, float]:
    """The person's choice as a message for the case's gate, and its time. Until they choose, it parks.

    `withdrawn` holds the entries of a decision that an event has just interrupted.
    """
    is_approval = set(rule["choices"]) == set(legal) == {"approve", "reject"}
    values: dict[str, Any] = {label: label == "approve" if is_approval else label for label in legal}
    kind, schema = ("approval", {"type": "boolean"}) if is_approval else ("question", {"enum": legal})
    payload = {"state": at.state, "case": seen(rule, at.case)}
    if described := {k: way["description"] for k, way in rule["choices"].items() if "description" in way}:
        payload["choices"] = {label: described.get(label, "") for label in legal}
    assign = _assign(rule["assign"], values, at.scale) if rule["assign"] else None
    # A timer's action can change the case. An answer must be about what was shown, so that asks anew.
    shown = [entry.data["payload"]["case"] for entry in step.entries if entry.kind == "request"]
    changes = sum(one != other for one, other in itertools.pairwise([*shown, payload["case"]]))
    key = [legal, changes] if changes else legal
    held = [entry.data for entry in (*withdrawn, *step.entries) if "terms" in entry.data]
    asking = Asking(step, kind, rule["title"], schema, payload, key)
    if assign and held and not history(step, kind, key):
        # Asked anew, it stays with the same person, whose time does not start again.
        asking.open("request", _escalated_like(terms_of(assign), held[-1]["terms"]), held[-1]["deadline"])
    try:
        answer = await asking.answer_in_time(assign)
    except Rejected as late:
        message = {"choice": "reject", "actor": "deadline", "reason": str(late)}
        return message, step.entries[-1].at
    choice = next(label for label, value in values.items() if value == answer.value)
    actor = "deadline" if answer.expired else answer.by
    return {"choice": choice, "actor": actor, "reason": answer.reason}, answer.at


def _escalated_like(terms: Json, old: Json) -> Json:
    """The old terms cannot simply be kept, since the guards may now refuse their default."""
    return _escalations(terms)[-len(_escalations(old)) :][0]


def _escalations(terms: Json) -> list[Json]:
    then = terms["then"]
    return [terms, *(_escalations(then["escalate"]) if isinstance(then, dict) and "escalate" in then else [])]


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
