"""What waits for people: the inbox, and answers."""

from fastapi import APIRouter

from callboard.base.errors import CallboardError, Conflict
from callboard.journal.records import Request
from callboard.policies.conversation import hand_over
from callboard.web import shapes
from callboard.web.access import Caller, Refused
from callboard.web.routes import cases
from callboard.web.service import Approver, Limit, Reader, Service, Shared, log, page, request_view
from callboard.web.shapes import Json, Name

router = APIRouter()
router.include_router(cases.router)


@router.get("/inbox", response_model=shapes.Page[shapes.Request])
async def list_requests(
    service: Shared, caller: Reader, cursor: Name | None = None, limit: Limit = 50
) -> Json:
    """Open requests, oldest first."""
    found = await service.store.inbox(app=service.runner.app, after=cursor, limit=limit)
    runs = {run_id: await service.store.run(run_id) for run_id in {request.run_id for request in found}}
    return page([request_view(r, run, caller) for r in found if (run := runs[r.run_id])], found, limit)


@router.post("/requests/{request_id}/answer", status_code=202, response_model=shapes.Run)
async def answer_request(request_id: Name, body: shapes.NewAnswer, service: Shared, caller: Approver) -> Json:
    """Answer in the token's name. The run goes on in the background."""
    found = await _open_to(caller, request_id, service)
    try:
        if body.all:
            run, *others = await service.host.answer_all(
                request_id, body.value, caller.name, body.reason, lambda *other: not caller.refusal(*other)
            )
        else:
            run, others = await service.host.answer(request_id, body.value, caller.name, body.reason), []
    except CallboardError as error:
        _, status = await service.store.request(request_id) or (found, "open")
        raise error if status == "open" else Refused(409, str(error)) from None
    log.info("%s answered %s of %s", caller.name, request_id, run.id)
    for answered in (run, *others):
        service.host.start(answered)
    return await service.reply(run.id, caller, 202)


@router.post("/requests/{request_id}/reassign", response_model=shapes.Run)
async def reassign_request(
    request_id: Name, body: shapes.NewAssignee, service: Shared, caller: Approver
) -> Json:
    """Pass on a request that you could answer. It keeps its id and its deadline."""
    found = await _open_to(caller, request_id, service)
    try:
        await service.runner.reassign(request_id, body.assignee, by=caller.name, reason=body.reason)
    except CallboardError as error:
        _, status = await service.store.request(request_id) or (found, "open")
        raise error if status == "open" else Refused(409, str(error)) from None
    log.info("%s passed %s to %r", caller.name, request_id, body.assignee)
    return await service.reply(found.run_id, caller)


@router.post("/requests/{request_id}/say", status_code=202, response_model=shapes.Run)
async def say_to_customer(
    request_id: Name, body: shapes.NewMessage, service: Shared, caller: Approver
) -> Json:
    """Write to the customer of a hand-over, in the token's name. Answering the request hands it back."""
    request = await _open_to(caller, request_id, service)
    if request.kind != hand_over.KIND:
        raise CallboardError(f"Request {request_id} is no hand-over, so answer it instead.")
    try:
        service.host.start(run := await service.host.say(request, body.text, caller.name))
    except Conflict as error:
        raise Refused(409, str(error)) from None
    return await service.reply(run.id, caller, 202)


async def _open_to(caller: Caller, request_id: str, service: Service) -> Request:
    found = await service.store.request(request_id)
    owner = found and await service.store.run(found[0].run_id)
    if found is None or owner is None or owner.app != service.runner.app:
        raise Refused(404, f"There is no request {request_id!r}.")
    request, status = found
    if status == "open" and request.deadline is not None and request.deadline <= service.now():
        await service.host.advance(owner)  # it may have been escalated to someone else by now
        request, status = await service.store.request(request_id) or found
    if refusal := caller.refusal(request, owner):
        raise Refused(403, f"Request {request_id} {refusal}.")
    return request
