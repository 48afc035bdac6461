"""Which answers a request takes. Each is checked before it is stored, so a wrong one changes nothing."""

import contextlib
import json
from typing import Any

from callboard.core.errors import CallboardError
from callboard.core.records import Request
from callboard.core.store import Store
from callboard.core.values import clip, dumps

_YES_AND_NO = {
    **dict.fromkeys(["true", "yes", "y", "approve", "是", "同意", "批准"], True),
    **dict.fromkeys(["false", "no", "n", "reject", "否", "不同意", "拒绝"], False),
}


def schema_problem(value: Any, schema: dict[str, Any]) -> str | None:
    """What keeps a JSON value from fitting a JSON schema, if anything does."""
    from jsonschema import Draft202012Validator, FormatChecker
    from jsonschema.exceptions import best_match
    from jsonschema.validators import validator_for
    from referencing import Registry

    # An empty registry: a $ref must never make us fetch a URL.
    kind = validator_for(schema, Draft202012Validator)
    error = best_match(kind(schema, registry=Registry(), format_checker=FormatChecker()).iter_errors(value))
    if error is None:
        return None
    place = ".".join(map(str, error.absolute_path))
    return clip(f"{place}: {error.message}" if place else error.message, 300)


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


async def find_open(store: Store, request_id: str) -> Request:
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
        found.insert(0, json.loads(text))
    return found


def first_fitting(values: list[Any], request: Request) -> Any:
    """Or else the first of all, for `check_answer` to refuse."""
    return next((value for value in values if not schema_problem(value, request.schema)), values[0])


def check_answer(request: Request, value: Any) -> None:
    schema = request.schema
    if request.kind == "approval" and "anyOf" in schema:
        # Held against the one form that it attempts, so that the error names the field at fault.
        form = schema["anyOf"][isinstance(value, dict)]
        schema = {**form, "$defs": schema.get("$defs", {})}
    if problem := schema_problem(value, schema):
        raise CallboardError(
            f"That answer does not fit request {request.id}, which is still open: {problem}. "
            f"Expected {expected(request)}."
        )


def expected(request: Request) -> str:
    """The possible answers, in words."""
    if request.kind == "unknown_outcome":
        return '"retry", "fail" or {"result": ...}'
    if request.kind == "tie_break":
        return f"a candidate's index, from 0 to {len(request.schema['enum']) - 1}"
    if request.kind in ("approval", "correction") and "anyOf" in request.schema:
        return 'true, false or {"edit": ...}'
    if "enum" in request.schema:
        return " or ".join(map(dumps, request.schema["enum"]))
    simple = {"boolean": "true or false", "string": "text", "integer": "a whole number", "number": "a number"}
    return simple.get(str(request.schema.get("type")), f"JSON that fits {clip(dumps(request.schema), 400)}")
