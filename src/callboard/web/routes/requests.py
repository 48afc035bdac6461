"""One request: all that bears on it, answering it, and passing it on."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator
from typing import cast

from fastapi import APIRouter

from callboard.base.errors import CallboardError
from callboard.base.values import digest
from callboard.journal.entries import Entry
from callboard.journal.records import Answer, Request, Run
from callboard.policies.conversation import hand_over
from callboard.trace import entries_around
from callboard.web import shapes
from callboard.web.access import Caller
from callboard.web.problems import Refused, coded, log
from callboard.web.service import Approver, Reader, Service, Shared
from callboard.web.shapes import Json, Name

router = APIRouter()
_LATEST = 20


@router.get("/requests/{request_id}", response_model=shapes.RequestDetail)
async def read_request(request_id: Name, service: Shared, caller: Reader) -> Json:
    """A request, open or not."""
    store, lists = service.store, service.lists
    request, run, is_open = await service.request(request_id)
    if request.kind == "event":
        raise Refused(404, f"There is no request {request_id!r}.")
    late_at, answer = await lists.standing(request_id)
    status: shapes.RequestStatus = "open" if is_open else "withdrawn"
    if answer is not None:
        status = "expired" if answer.expired else "answered"
    entries = await entries_around(store, run, request.path) if request.assignee or late_at else []
    decided = [one for one in await lists.decided(run.id, _LATEST) if one.request.id != request_id]
    session = await service.runs(_LATEST, session=run.session)
    detail = shapes.RequestDetail(
        request=await service.request_row(request, run, late_at, caller),
        status=status,
        answer=_decision(request, answer) if answer else None,
        passings=_passings([entry for entry in entries if entry.data.get("id") == request_id]),
        decisions=[_decision(*one) for one in reversed(decided)],
        run=await service.view(run, caller),
        conversation=digest([[one.id, one.seq] for one in session]),
    )
    return Json(detail)


def _decision(request: Request, answer: Answer) -> shapes.Decision:
    asked = {"id": request.id, "kind": request.kind, "title": request.title, "payload": request.payload}
    return cast(shapes.Decision, asked | dataclasses.asdict(answer))


def _passings(entries: list[Entry]) -> list[shapes.Passing]:
    found, holder = [], None
    for number, entry in enumerate(e for e in entries if e.kind in ("request", "reminded", "escalated")):
        data = entry.data
        if number and (entry.kind != "request" or data.get("assignee") != holder):
            how = "reassigned" if entry.kind == "request" or "by" in data else entry.kind
            told = {name: data.get(name) for name in ("assignee", "by", "reason")}
            found.append(cast(shapes.Passing, {"how": how, "at": entry.at, "was": holder, **told}))
        holder = data.get("assignee")
    return found[-_LATEST:]


@router.post("/requests/{request_id}/answer", status_code=202, response_model=shapes.Run)
async def answer_request(request_id: Name, body: shapes.NewAnswer, service: Shared, caller: Approver) -> Json:
    """Answer in the token's name. The run goes on in the background."""
    request, run = await _open_to(caller, request_id, service)
    await service.try_answer(request, body.value, caller.name, body.reason)
    given = request_id, body.value, caller.name, body.reason
    async with _explaining(service, request_id):
        if body.all:
            answered = await service.host.answer_all(*given, lambda *other: not caller.refusal(*other))
        else:
            answered = [await service.host.answer(*given)]
    log.info("%s answered %s of %s", caller.name, request_id, run.id)
    for each in answered:
        service.host.start(each)
    return await service.reply(run, caller, 202)


@router.post("/requests/{request_id}/reassign", response_model=shapes.Run)
async def reassign_request(
    request_id: Name, body: shapes.NewAssignee, service: Shared, caller: Approver
) -> Json:
    """Pass on a request that you could answer. It keeps its id and its deadline."""
    _, run = await _open_to(caller, request_id, service, is_passing=True)
    if body.assignee.strip() == run.user and not caller.can("manage"):
        raise CallboardError(f"{body.assignee} began this run, so cannot answer it. Pass it to someone else.")
    async with _explaining(service, request_id):
        await service.runner.reassign(request_id, body.assignee, by=caller.name, reason=body.reason)
    log.info("%s passed %s to %r", caller.name, request_id, body.assignee)
    return await service.reply(run, caller)


@router.post("/requests/{request_id}/say", status_code=202, response_model=shapes.Run)
async def say_to_customer(
    request_id: Name, body: shapes.NewMessage, service: Shared, caller: Approver
) -> Json:
    """Write to the customer of a hand-over, in the token's name. Answering the request hands it back."""
    request, run = await _open_to(caller, request_id, service)
    if request.kind != hand_over.KIND:
        raise CallboardError(f"Request {request_id} is no hand-over, so answer it instead.")
    with coded("refused", "request_closed"):
        service.host.start(await service.host.say(request, body.text, caller.name))
    return await service.reply(run, caller, 202)


async def _open_to(caller: Caller, request_id: str, service: Service, **how: bool) -> tuple[Request, Run]:
    request, run, is_open = await service.request(request_id)
    if is_open and request.deadline is not None and request.deadline <= service.now():
        await service.host.advance(run)  # it may have been escalated to someone else by now
        request, run, _ = await service.request(request_id)
    if refusal := caller.refusal(request, run, **how):
        raise Refused(403, f"Request {request_id} {refusal}.", "not_assignee")
    return request, run


@contextlib.asynccontextmanager
async def _explaining(service: Service, request_id: str) -> AsyncIterator[None]:
    try:
        yield
    except CallboardError as error:
        if not (await service.request(request_id))[2]:
            raise Refused(409, error, "request_closed") from None
        if "counts once" in str(error):
            raise Refused(400, error, "counts_once", str(error)) from None
        raise
