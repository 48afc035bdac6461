"""Looking inside runs: steps, prompts, costs and the graph. And doing them again."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated, Any, cast

from fastapi import APIRouter, Query

from callboard.agents.thread import load_message
from callboard.base.values import readable
from callboard.forking.family import forks_of
from callboard.forking.prefix import editable
from callboard.journal.budget import Usage
from callboard.journal.entries import Data, Entry, Status
from callboard.journal.records import Run
from callboard.models import Message, Prompt
from callboard.sop.cases import note_resumed
from callboard.trace import Span, flat_spans
from callboard.web import shapes
from callboard.web.graph import graph_of
from callboard.web.problems import Refused, log
from callboard.web.routes.lists import search_of
from callboard.web.service import Admin, Found, Reader, Shared, usage_view
from callboard.web.shapes import Json, Name

router = APIRouter()
Spending = dict[tuple[str, str], Usage]


@router.get("/runs/{run_id}/steps", response_model=shapes.Steps)
async def list_steps(
    service: Shared,
    caller: Reader,
    run: Found,
    most: Annotated[int | None, Query(alias="entries", ge=1, le=10**9)] = None,
) -> Json:
    """All of a run's steps, without their contents. A step comes after its parent.

    With `entries`, the run as it stood after that many entries of its journal.
    """
    entries = await service.store.entries(run.id, limit=most)
    spans = flat_spans(entries)
    numbers = {span.path: number for number, (_, span) in enumerate(spans)}
    origin = entries[0].data.get("forked_from")
    children, spending = await service.store.children(run.id), _spending(run, entries, {})
    for child in children if most is None or len(entries) < most else ():  # the run's usage has theirs too
        _spending(child, await service.store.entries(child.id), spending)
    steps = shapes.Steps(
        run=await service.view(run, caller),
        input=entries[0].data["input"],
        forked_from=shapes.Origin(run_id=origin["run_id"], path=origin["path"]) if origin else None,
        forks=cast(list[shapes.Origin], await forks_of(service.store, run)),
        costs=_costs(spending),
        children=[child.id for child in children],
        complete=entries[-1].seq >= run.seq,
        steps=[_step(span, numbers.get(scope, -1)) for scope, span in spans],
    )
    return Json(steps)


def _basics(span: Span) -> dict[str, Any]:
    return {name: getattr(span, name) for name in ("path", "name", "type", "status", "began", "seconds")}


def _step(span: Span, parent: int) -> shapes.Step:
    step = cast(shapes.Step, _basics(span) | {"parent": parent})
    if span.status == "failed" and "rule" in span.data:
        step["rule"] = span.data["rule"]
    if "model" in span.data:
        step["agent"], step["model"] = span.data.get("agent", ""), span.data["model"]
    if "usage" in span.data:
        usage = span.data["usage"]
        step["input_tokens"] = usage.get("input_tokens", 0)
        step["output_tokens"] = usage.get("output_tokens", 0)
        step["cost"] = usage.get("cost", 0.0)
    return step


@router.get("/runs/{run_id}/step", response_model=shapes.StepDetail)
async def read_step(path: Name, service: Shared, _: Reader, run: Found) -> Json:
    """One step in full. For a model call that is its exact prompt, its reply and its thought."""
    span = await service.span(run, path)
    data = span.data
    reply = load_message(data["output"]) if span.type == "model" and "output" in data else None
    details = {
        "agent": data.get("agent"),
        "model": data.get("model"),
        "usage": usage_view(Usage(**{"model_calls": 1} | data["usage"])) if "usage" in data else None,
        "input": await service.input_of(run) if path == run.root else _input(span),
        "output": reply.text if reply else readable(data.get("output")),
        "error": data["error"]["text"] if "error" in data else None,
        "rule": data.get("rule") if span.status == "failed" else None,
        "thought": (reply and reply.reasoning) or None,
        "reply": _message(reply) if reply else None,
        "prompt": _prompt(span.prompt) if span.prompt else None,
        "requests": span.requests,
        "editable": editable(run, span),
    }
    return Json(_basics(span) | details)


def _input(span: Span) -> Any:
    """A call that waits for approval has not started, so its arguments are only in the request."""
    payloads = (request["payload"] for request in span.requests if isinstance(request["payload"], dict))
    return span.data.get("input", next((p["arguments"] for p in payloads if "arguments" in p), None))


def _message(message: Message) -> shapes.Message:
    calls = [{"name": call.name, "arguments": call.malformed or call.arguments} for call in message.calls]
    files = [file.name or file.media_type for file in message.files]
    return shapes.Message(role=message.role, text=message.text, calls=calls, files=files)


def _prompt(prompt: Prompt) -> shapes.Prompt:
    return shapes.Prompt(
        system=prompt.system,
        messages=[_message(message) for message in prompt.messages],
        tools=[dataclasses.asdict(spec) for spec in prompt.tools],
        output_schema=prompt.output_schema,
    )


@router.get("/costs", response_model=shapes.Costs)
async def sum_costs(
    service: Shared,
    caller: Reader,
    status: Status | None = None,
    session: Name | None = None,
    user: Name | None = None,
    q: Annotated[str, Query(max_length=200)] = "",
    mine: bool = False,
    overdue: bool = False,
    limit: Annotated[int, Query(ge=1, le=5000, description="How many of the newest runs.")] = 200,
) -> Json:
    """Model calls, tokens and cost, by agent and model."""
    search, spending = await search_of(service, caller, q, mine, overdue, None, limit), Spending()
    runs, _ = await service.lists.find_runs(service.app, search, status=status, session=session, user=user)
    for run in runs:
        if run.usage.model_calls:
            _spending(run, await service.store.entries(run.id), spending)
    return Json(shapes.Costs(runs=len(runs), items=_costs(spending)))


def _spending(run: Run, entries: Iterable[Entry], spending: Spending) -> Spending:
    """Counted as a budget counts: a call that failed is one, and so is one that a crash had repeated."""
    calls: list[Data] = []
    under_way: dict[str, Data] = {}
    for entry in entries:
        if entry.data.get("type") != "model" or entry.seq <= run.facts.get("forked_at", 0):
            continue
        if entry.kind == "retry":
            under_way.pop(entry.path, None)
        elif entry.path in under_way:
            under_way[entry.path] |= entry.data
        elif entry.kind == "started":
            calls.append(under_way.setdefault(entry.path, entry.data.copy()))
    for call in calls:
        key = (call["agent"], call["model"])
        spending[key] = spending.get(key, Usage()) + Usage(**call.get("usage", {}) | {"model_calls": 1})
    return spending


def _costs(spending: Spending) -> list[shapes.Cost]:
    dearest_first = sorted(spending.items(), key=lambda item: (-(item[1].cost or 0), item[0]))
    return [shapes.Cost(agent=a, model=model, usage=usage_view(usage)) for (a, model), usage in dearest_first]


@router.get("/graph", response_model=shapes.Graph)
async def read_graph(service: Shared, caller: Reader, run: Name | None = None) -> Json:
    """The app's parts and arrows; with `run`, also the way that this run took."""
    found = await service.find(run, caller) if run else None
    return Json(await graph_of(service.root, service.store, found))


@router.post("/runs/{run_id}/resume", status_code=202, response_model=shapes.Run)
async def resume_run(
    service: Shared, caller: Admin, run: Found, body: shapes.Resumption | None = None
) -> Json:
    """Go on with a run that failed or stopped. With `retry`, the reply comes once it ends or waits."""
    if run.status in ("done", "cancelled"):
        raise Refused(400, f"Run {run.id} is {run.status}, so it cannot go on. Fork it instead.", "run_ended")
    host, budget = service.host, None
    if body and body.budget:
        budget = dataclasses.replace(run.budget, **body.budget.model_dump(exclude_unset=True))
        host.check_models(budget)
    log.info("%s resumed %s", caller.name, run.id)
    await note_resumed(service.store, run, caller.name, service.now())
    if body and body.retry:
        await host.advance(run, resume=True, budget=budget)
        await host.retry_failed(await host.own(run.id), caller.name)
    elif budget is not None:
        await host.driver.make_due(run, budget)
        host.start(run)
    else:
        await host.resume_later(run)
    return await service.reply(run, caller, 202)
