"""Forks: what each edit begins from, whether it would work, and making one."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

from fastapi import APIRouter
from pydantic import PydanticUserError

from callboard.base.errors import CallboardError
from callboard.base.signature import schema_of, schema_problem
from callboard.base.values import canonical, explain, loads
from callboard.forking.family import repeats
from callboard.forking.fork import fork
from callboard.forking.prefix import EDITS, editable, is_reply, model_call_of, prefix_of
from callboard.journal.records import Run
from callboard.policies.arguments import parameters_of
from callboard.rehearsal import call_at
from callboard.trace import Span, span_at
from callboard.web import shapes
from callboard.web.problems import Refused, coded, log
from callboard.web.routes.about import input_schema
from callboard.web.service import Admin, Found, Key, Service, Shared
from callboard.web.shapes import Json, Name, Schema

router = APIRouter()


class _Form(NamedTuple):
    value: Any
    schema: Schema
    check: Callable[[Any], Any] = lambda value: None  # it raises `ValueError` or `CallboardError`


@router.get("/runs/{run_id}/fork", response_model=dict[str, shapes.ForkForm])
async def read_fork_forms(path: Name, service: Shared, _: Admin, run: Found) -> Json:
    """For each edit that a step allows: the whole recorded value, and the schema of one to take its place."""
    forms = await _forms(service, run, await service.span(run, path))
    return Json({name: {"value": form.value, "schema": form.schema} for name, form in forms.items()})


@router.post("/runs/{run_id}/fork", response_model=shapes.Fork)
async def fork_run(
    body: shapes.NewFork, service: Shared, caller: Admin, run: Found, idempotency_key: Key = None
) -> Json:
    """Run again from a step, as a new run in a new session. `repeats` lists effects that may happen again."""
    edit = {name: getattr(body, name) for name in EDITS if name in body.model_fields_set}
    services, root = service.host.services, service.root
    with coded("bad_edit"):
        again = cast(list[shapes.Repeat], await repeats(services, root, run, body.path, edit))
    if edit and (span := await span_at(service.store, run, body.path)):
        [(name, value)] = edit.items()
        form = (await _forms(service, run, span))[name]
        try:
            form.check(value)
        except (ValueError, CallboardError) as error:
            problem = explain(error) if isinstance(error, ValueError) else str(error)
            message = f"That {name} does not fit {body.path}: {problem}"
            raise Refused(400, message, "bad_edit", problem) from None
    if body.dry_run:
        return Json(shapes.Fork(run=None, repeats=again))
    with coded("refused"):
        forked = await fork(services, root, run, body.path, edit, by=caller.name, key=idempotency_key)
    log.info("%s forked %s from %s", caller.name, forked.id, run.id)
    service.host.start(forked)
    return Json(shapes.Fork(run=await service.view(forked, caller), repeats=again))


def _must_fit(value: Any, schema: Mapping[str, Any], place: str = "") -> None:
    if problem := schema_problem(value, dict(schema)):
        raise ValueError(place + problem)


async def _forms(service: Service, run: Run, span: Span) -> dict[str, _Form]:
    store, names = service.store, editable(run, span)
    if span.path == run.root:
        given = await service.input_of(run)
        return {"input": _Form(given, input_schema(service.root) or {})}
    forms = {"input": _Form(span.data.get("input"), {}), "output": _Form(span.data.get("output"), {})}
    if "answer" in names:
        asked = span.requests[-1]
        found = await store.request(asked["id"])
        forms["answer"] = _Form(asked.get("answer", {}).get("value"), found[0].schema if found else {})
    prefix = await prefix_of(store, service.root, run, span.path, {})
    first = next(entry for entry in prefix.whole if entry.path == span.path)
    if span.type == "model" and "output" in names:
        forms["output"] = _reply(span)
    elif made := model_call_of(prefix.entries, first):
        reply, place = prefix.entries[made[0]], made[1]
        call, turn = reply.data["output"]["calls"][place], await span_at(store, run, reply.path)
        tools = {spec.name: spec.parameters for spec in turn.prompt.tools} if turn and turn.prompt else {}
        taken = dict(tools.get(call["name"], {}))
        forms["input"] = _Form(call.get("arguments", {}), taken, lambda edit: _must_fit(edit, taken))
    elif {"input", "output"} & set(names) and (
        called := await call_at(service.host.services, service.root, run, prefix.entries, span.path)
    ):
        node, input = called
        if span.type == "tool":
            given = canonical(getattr(input, "given", input))
            forms["input"] = _Form(given, parameters_of(node) or {}, lambda edit: node.bind((), edit))
        elif span.type == "agent":
            forms["input"] = _Form(canonical(input), input_schema(node) or {}, lambda e: node.bind((e,), {}))
        schema: Schema = {}
        with contextlib.suppress(CallboardError, PydanticUserError):
            schema = schema_of(node.output_type)
        forms["output"] = _Form(span.data.get("output"), schema, lambda edit: node.restore(edit, input))
    return {name: forms[name] for name in names}


def _reply(span: Span) -> _Form:
    """A model's: its text; or, if it made calls, its text and those."""
    said, tools = span.data["output"], span.prompt.tools if span.prompt else ()
    text, wanted = said.get("text", ""), span.prompt and span.prompt.output_schema
    if not said.get("calls"):
        with contextlib.suppress(ValueError):
            if wanted and not schema_problem(value := loads(text), wanted):
                return _Form(value, wanted, lambda edit: _must_fit(_as_json(edit), wanted))
        return _Form(text, {"type": "string"})
    kinds = [
        _object(name={"const": spec.name}, arguments=dict(spec.parameters)) | {"title": spec.name}
        for spec in tools
    ]
    schema = _object(text={"type": "string"}, calls={"type": "array", "items": {"anyOf": kinds or [{}]}})
    schema["$defs"] = {name: one for spec in tools for name, one in spec.parameters.get("$defs", {}).items()}
    calls = [{"name": call["name"], "arguments": call.get("arguments", {})} for call in said["calls"]]

    def check(edit: Any) -> None:
        parameters = {spec.name: spec.parameters for spec in tools}
        for call in edit["calls"] if is_reply(edit) else ():
            _must_fit(call["name"], {"enum": list(parameters)})
            _must_fit(call["arguments"], parameters[call["name"]], f"{call['name']}: ")

    return _Form({"text": text, "calls": calls}, schema, check)


def _as_json(edit: Any) -> Any:
    return loads(edit) if isinstance(edit, str) else edit


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}
