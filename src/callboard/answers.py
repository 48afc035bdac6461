"""An answer on its way in: what typed text means, and whether it fits its request."""

import contextlib
import json
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.values import clip, dumps, spells_too_many
from callboard.core.requests import schema_problem
from callboard.journal.records import Request
from callboard.journal.store import Journals
from callboard.policies.arguments import edited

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
    if key == "arguments" and isinstance(
        edit := checked["edit"], dict
    ):  # a default need not fit its own type
        shown, needed = request.payload[key], schema["properties"]["edit"].get("required", ())
        checked = {"edit": {k: v for k, v in edit.items() if k in needed or k not in shown or v != shown[k]}}
    if problem := schema_problem(checked, schema):
        raise CallboardError(
            f"That answer does not fit request {request.id}, which is still open: {problem}. "
            f"Expected {expected(request)}."
        )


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
