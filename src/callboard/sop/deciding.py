"""A state's decision: whom it is put to, and how their answers become one choice."""

import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from callboard.base.calendars import CLOCK_SLACK
from callboard.base.errors import Blocked, CallboardError, Rejected
from callboard.core.execution import Execution
from callboard.core.function import Function, as_node
from callboard.core.node import Node
from callboard.core.requests import Asking, Assign, Default, history, terms_of
from callboard.core.step import Scope, Step
from callboard.journal.entries import Entry
from callboard.journal.records import Request
from callboard.policies import polls
from callboard.policies.effects.identity import Once, business_key
from callboard.sop.actions import input_for
from callboard.sop.fields import filled, people_in, placeholders
from callboard.sop.holding import GATE
from callboard.sop.moves import AFTER_USED_KEY, chosen, seen
from callboard.sop.reading import Json
from callboard.sop.snapshot import Snapshot


async def decision(
    step: Step, rule: Json, legal: list[str], at: Snapshot, earlier: list[Entry]
) -> tuple[Json, float]:
    """The choice as a message for the case's gate, and its time. Until there is one, it parks.

    `earlier` holds the entries of this decision so far, or else of one that an event has just interrupted.
    """
    is_approval = set(rule["choices"]) == set(legal) == {"approve", "reject"}
    values: dict[str, Any] = {label: label == "approve" if is_approval else label for label in legal}
    asking = _asking(step, rule, legal, at, is_approval)
    opened = history(step, asking.kind, asking.key)
    terms = opened[-1].get("terms") if opened else None
    if not opened and rule["assign"]:
        terms = terms_of(assignment(rule["assign"], values, at))
    decider = None
    message: Json
    if terms is not None and "assignees" in terms:
        requests = [entry.data for entry in earlier if entry.kind == "request" and entry.name == step.name]
        last: Any = requests[-1] if requests else {}
        is_same = (last.get("title"), last.get("payload")) == (asking.title, asking.payload)
        gate = int((at.asked or "0").rpartition("/")[2].partition(":")[0])
        keeps_votes = is_same and not step.entries and at.amended <= gate
        approve, reject = values.get("approve"), values.get("reject")
        decider = await polls.Poll(asking, terms, approve, reject, True, earlier, keeps_votes).run()
    elif terms is not None and not opened:
        asking.open("request", *polls.carried(terms, (entry for entry in earlier if entry.name == step.name)))
    try:
        answer = await asking.answer_in_time(None)
    except Rejected as late:
        message, time = {"choice": "reject", "actor": "deadline", "reason": str(late)}, step.entries[-1].at
    else:
        choice = next(label for label, value in values.items() if value == answer.value)
        actor = "deadline" if answer.expired else answer.by
        message, time = {"choice": choice, "actor": actor, "reason": answer.reason}, answer.at
    # Whoever had the decision last also settles whatever comes of its action.
    holders = (entry.data.get("assignee") for entry in reversed(step.entries))
    decider = decider or next(filter(None, holders), None)
    return message | ({"assignee": decider} if decider else {}), time


async def check_keys(rule: Json, legal: list[str], at: Snapshot, actions: Json, execution: Execution) -> None:
    """Nobody is asked if all that they could agree to would fail the case on a used `once=` key."""
    used: list[Node] = []
    for label in (label for label in legal if label != "reject"):
        way = rule["choices"][label]
        action = as_node(actions[way["do"]]) if way.get("do") in actions else None
        if (
            not isinstance(action, Function)
            or Once not in action.policies
            or way.keys() & {"on_error", "undo"}
        ):
            return
        try:
            case = at.case | chosen(rule, label) | way.get("set", {})
            input = input_for(action, case, way.get("input"), at.exact)
        except CallboardError:  # it may take the decider's reason
            return
        if not await execution.store.is_claimed(execution.run.app, business_key(action, input)):
            return
        used.append(action)
    if used:
        what = " and ".join(used[0].policies[Once].names or ["arguments"])
        cause = f"Nobody was asked, since {used[0].name} has been called before with the same {what}."
        raise Blocked(f"{cause} {AFTER_USED_KEY}")


def _asking(step: Step, rule: Json, legal: list[str], at: Snapshot, is_approval: bool) -> Asking:
    kind, schema = ("approval", {"type": "boolean"}) if is_approval else ("question", {"enum": legal})
    payload, title = {"state": at.state, "case": seen(rule, at.case)}, filled(rule["title"], at.case)
    if described := {k: way["description"] for k, way in rule["choices"].items() if "description" in way}:
        payload["choices"] = {label: described.get(label, "") for label in legal}
    # A timer's action can change the case. An answer must be about what was shown, so that asks anew.
    asked = [entry.data for entry in step.entries if entry.kind == "request"]
    # Format 1 did not fill titles in.
    shown = [(d["payload"]["case"], title if d["title"] == rule["title"] else d["title"]) for d in asked]
    changes = sum(one != other for one, other in itertools.pairwise([*shown, (payload["case"], title)]))
    return Asking(step, kind, title, schema, payload, [legal, changes] if changes else legal)


def assignment(given: Json, values: dict[str, Any], at: Snapshot) -> Assign:
    """`values` has the answer for each choice that is legal."""
    need, names = given.get("need", 1), _people(given, at)
    if "deadline" not in given:
        return Assign(names, need=need)
    then = given["then"]
    if isinstance(then, dict) and "default" not in then:
        then = assignment(then, values, at)
    elif then != "remind":
        label = then if then == "reject" else then["default"]
        # Silence cannot take a transition that its guard refuses.
        then = "remind" if label not in values else then if then == "reject" else Default(values[label])
    return Assign(names, need=need, deadline=given.get("working") or given["deadline"] / at.scale, then=then)


def _people(given: Json, at: Snapshot) -> list[str] | None:
    """One whom two fields name is asked once, unless that would leave fewer requests than are needed."""
    if "assignee" not in given:
        return None
    texts = given["assignee"] if isinstance(given["assignee"], list) else [given["assignee"]]
    every, distinct = list[str](), [text for text in texts if not placeholders(text)]
    for text in texts:
        if not (names := people_in(text, at.case)):  # or the request would be anyone's
            raise CallboardError(
                f"Nobody can decide: the assignee is {text}, and this case leaves that empty."
            )
        every += names
        for name in names if placeholders(text) else ():
            distinct += [] if any(polls.is_same_person(name, other) for other in distinct) else [name]
    need = given.get("need", 1)
    if need != "all" and need > len(every):
        raise CallboardError(f"It takes {need} people to decide, and this case names only {len(every)}.")
    return sorted(distinct, key=every.index) if need == "all" or need <= len(distinct) else every


async def close_votes(
    execution: Execution, gate: Step, rule: Json, read: Callable[[str], Awaitable[list[Entry]]]
) -> None:
    """Before anything else wins the gate, so that the trail has each vote that was stored."""
    names = rule["assign"].get("assignee", "")
    if isinstance(names, list) or placeholders(names):
        scope = Scope(execution, gate.path, await read(gate.path), gate.inherited)
        await polls.close([scope.step(name, "check") for name in list(scope.unvisited) if polls.SEAT in name])


def waits_after(
    before: dict[str, list[Any]] | None, requests: list[Request], now: float
) -> dict[str, list[Any]]:
    """By request: who has it, since when, its first deadline, and the first that it had with them.

    A reminder or an escalation moves a request's deadline on, but the case is late all the same.
    """
    requests = [request for request in requests if request.kind != GATE and not request.for_user]
    known = {key: wait for key, wait in (before or {}).items() if wait[1] <= now + CLOCK_SLACK}
    gone = {wait[0]: wait for key, wait in known.items() if all(key != request.id for request in requests)}
    waits = {}
    for request in requests:
        was = known.get(request.id) or (gone.get(request.assignee) if ":wait/" in request.path else None)
        was = was or [request.assignee, min(request.created_at, now), request.deadline]
        since, own = (was[1], was[-1]) if was[0] == request.assignee else (now, request.deadline)
        has_none = request.deadline is None  # so only a deadline that was missed still counts
        deadlines = (None if has_none and (at or now) > now else at for at in (was[2], own))
        waits[request.id] = [request.assignee, since, *deadlines]
    return waits
