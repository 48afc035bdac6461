"""An answer on its way in: what typed text means, and whether it fits its request. And passing one on."""

import contextlib
import dataclasses
import json
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.signature import schema_problem
from callboard.base.values import clip, digest, dumps, spells_too_many
from callboard.drivers.base import Driver
from callboard.journal.entries import Data, Entry, Terms
from callboard.journal.records import Changes, Request, Run
from callboard.journal.store import Journals
from callboard.journal.views import find_run
from callboard.policies.arguments import edited
from callboard.policies.polls import is_same_person

PROPOSED = ("arguments", "proposal", "draft")  # where a payload has what an edit changes
_YES_AND_NO = {
    **dict.fromkeys(["true", "yes", "y", "approve", "是", "同意", "批准"], True),
    **dict.fromkeys(["false", "no", "n", "reject", "否", "不同意", "拒绝"], False),
}


async def find_open(store: Journals, request_id: str) -> Request:
    found = await store.request(request_id)
    if found is None or found[0].kind == "event":  # a case's events arrive by `send`
        raise CallboardError(f"There is no request {request_id!r}. The inbox lists the open ones.")
    request, status = found
    if status == "withdrawn":
        raise CallboardError(f"Request {request_id} is no longer open: its run has ended or moved on.")
    if status != "open":
        who = ", by a person or by its deadline" if request.deadline else ""
        raise CallboardError(f"Request {request_id} was already answered{who}. The first answer stands.")
    return request


async def check_voter(store: Journals, request: Request, name: str | None, is_voting: bool = True) -> None:
    """One person counts once. The count holds to that too, should two answers race."""
    if request.votes is None:
        return
    if not (name and str(name).strip()):
        if request.votes["need"] == 1:
            return
        raise CallboardError(
            f"Request {request.id} needs {request.votes['need']} people, so a vote must have a name. "
            "Give it with by= in Python, or --by on the command line."
        )
    others = set(request.votes["requests"]) - {request.id}
    voters = [answer.by for key, answer in (await store.answers(request.run_id)).items() if key in others]
    voters += [vote["by"] for vote in request.votes["cast"]]
    if any([(found := await store.request(other)) and found[1] == "taken" for other in others]):  # just now
        taken = (entry.data for entry in await store.entries(request.run_id) if entry.kind == "answer")
        voters += [data["by"] for data in taken if data["id"] in others]
    if any(is_same_person(name, voter) for voter in voters):
        raise CallboardError(
            f"{name} has already voted on this, and one person counts once. "
            f"Someone else must answer request {request.id}, which can be reassigned."
        )
    is_for_another = is_voting and not is_same_person(name, request.assignee)
    for other in await store.open_requests(request.run_id) if is_for_another else ():
        if other.id in others and is_same_person(name, other.assignee):
            raise CallboardError(
                f"{name} has request {other.id} about this, and one person counts once. "
                f"Leave request {request.id} to someone else."
            )


async def reassign(
    driver: Driver, run: Run, request_id: str, assignee: str, by: str | None, reason: str | None
) -> None:
    """It is written under the run's lease, so from then on only the new assignee has the request."""
    if not (isinstance(assignee, str) and assignee.strip() and assignee.isprintable()):
        raise CallboardError(f"A request is passed to one person's name or a role, not {assignee!r}.")
    for name, text in (("by", by), ("reason", reason)):
        if text is not None and not isinstance(text, str):
            raise CallboardError(f"{name}= takes text, not {text!r}.")
    store, assignee = driver.store, assignee.strip()
    async with driver.lease(run) as lease:
        while lease is not None:
            # The run is read first: an answer that comes later then makes the commit fail.
            run, now = await find_run(store, run.id), driver.services.clock()
            request = await find_open(store, request_id)
            if request.for_user:
                raise CallboardError(f"Request {request_id} is a question to the user, so it stays theirs.")
            if request.assignee == assignee:
                return
            await check_voter(store, request, assignee, is_voting=False)
            last = next(e for e in reversed(await store.entries(run.id)) if e.data.get("id") == request_id)
            terms = last.data.get("terms") or Terms(assignee=None, period=None, then="reject")
            terms = terms | {"assignee": assignee, "passed_from": terms.get("passed_from", terms["assignee"])}
            data: Data = {"type": last.data["type"], "id": request_id, "assignee": assignee}
            data |= {"deadline": request.deadline, "terms": terms, "by": by, "reason": reason}
            run.seq, run.updated_at, run.due_at = run.seq + 1, now, 0.0
            notice = {"event": "escalated", "request": request_id, "tries": 0, "due": 0.0}
            run.notices["ntc_" + digest(request_id, run.seq)] = notice
            entry = Entry(run.id, run.seq, last.scope, last.name, "escalated", now, data)
            passed = dataclasses.replace(request, assignee=assignee, said_since=[])
            if await store.commit(lease, run, Changes([entry], opened=[passed])):
                return


def readings(text: str, request: Request) -> list[Any]:
    """What typed text may mean as an answer, likeliest first."""
    found: list[Any] = [text]
    if (word := text.strip().lower()) in _YES_AND_NO:
        found.insert(0 if request.kind == "correction" else 1, _YES_AND_NO[word])
    with contextlib.suppress(ValueError, RecursionError):
        found[:0] = [] if spells_too_many(text) else [json.loads(text)]
    return found


def first_fitting(values: list[Any], request: Request) -> Any:
    """Or else the first of all, for `check_answer` to refuse."""
    return next((value for value in values if not schema_problem(value, request.schema)), values[0])


def with_rest(request: Request, value: Any) -> Any:
    """An edit changes only what it names, so the rest is filled in from what was shown."""
    if (key := _edited_key(request, value)) is None:
        return value
    form = request.schema["anyOf"][1]["properties"]["edit"] | {"$defs": request.schema.get("$defs", {})}
    return {"edit": edited(request.payload[key], value["edit"], form)}


def _edited_key(request: Request, value: Any) -> str | None:
    is_edit = isinstance(value, dict) and value.keys() == {"edit"} and "anyOf" in request.schema
    keys = PROPOSED if is_edit and request.kind in ("approval", "correction") else ()
    return next((key for key in keys if key in request.payload), None)


def check_answer(request: Request, value: Any) -> None:
    schema, checked, key = request.schema, with_rest(request, value), _edited_key(request, value)
    if "anyOf" in schema and (request.kind == "approval" or key):
        # Held against the one form that it attempts, so that the error names the field at fault.
        schema = {**schema["anyOf"][isinstance(value, dict)], "$defs": schema.get("$defs", {})}
    if key == "arguments" and isinstance(edit := checked["edit"], dict):  # a default may not fit its type
        shown, needed = request.payload[key], schema["properties"]["edit"].get("required", ())
        checked = {"edit": {k: v for k, v in edit.items() if k in needed or k not in shown or v != shown[k]}}
    if problem := schema_problem(checked, schema):
        raise Unfit(request, problem)


class Unfit(CallboardError):
    def __init__(self, request: Request, problem: str) -> None:
        super().__init__(
            f"That answer does not fit request {request.id}, which is still open: {problem}. "
            f"Expected {expected(request)}."
        )
        self.problem = problem


def expected(request: Request) -> str:
    """The possible answers, in words."""
    if request.kind == "unknown_outcome":
        return '"retry", "fail" or {"result": ...}'
    if request.kind == "hand_over":
        return "a note for the agent, as text, which hands the conversation back"
    if request.kind == "tie_break":
        return f"a candidate's index, from 0 to {len(request.schema['enum']) - 1}"
    if request.kind in ("approval", "correction") and "anyOf" in request.schema:
        return 'true, false or {"edit": ...}'
    if "enum" in request.schema:
        return " or ".join(map(dumps, request.schema["enum"]))
    simple = {"boolean": "true or false", "string": "text", "integer": "a whole number", "number": "a number"}
    return simple.get(str(request.schema.get("type")), f"JSON that fits {clip(dumps(request.schema), 400)}")
