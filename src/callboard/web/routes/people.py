"""What waits for people: the inbox, and answers."""

from fastapi import APIRouter

from callboard.base.errors import CallboardError, Conflict
from callboard.journal.records import Request
from callboard.policies.conversation import hand_over
from callboard.web import shapes
from callboard.web.access import Caller, Refused
from callboard.web.problems import Coded
from callboard.web.routes import cases, requests
from callboard.web.service import Approver, Service, Shared, log
from callboard.web.shapes import Json, Name

router = APIRouter()
router.include_router(cases.router)
router.include_router(requests.router)


@router.post("/requests/{request_id}/answer", status_code=202, response_model=shapes.Run)
async def answer_request(request_id: Name, body: shapes.NewAnswer, service: Shared, caller: Approver) -> Json:
    """Answer in the token's name. The run goes on in the background."""
    found = await _open_to(caller, request_id, service)
    await service.try_answer(found, body.value, caller.name, body.reason)
    try:
        if body.all:
            run, *others = await service.host.answer_all(
                request_id, body.value, caller.name, body.reason, lambda *other: not caller.refusal(*other)
            )
        else:
            run, others = await service.host.answer(request_id, body.value, caller.name, body.reason), []
    except CallboardError as error:
        raise await _explained(error, found, service) from None
    log.info("%s answered %s of %s", caller.name, request_id, run.id)
    for answered in (run, *others):
        service.host.start(answered)
    return await service.reply(run.id, caller, 202)


@router.post("/requests/{request_id}/reassign", response_model=shapes.Run)
async def reassign_request(
    request_id: Name, body: shapes.NewAssignee, service: Shared, caller: Approver
) -> Json:
    """Pass on a request that you could answer. It keeps its id and its deadline."""
    found = await _open_to(caller, request_id, service, is_passing=True)
    if body.assignee.strip() == (await service.host.own(found.run_id)).user and not caller.can("manage"):
        raise CallboardError(f"{body.assignee} began this run, so cannot answer it. Pass it to someone else.")
    try:
        await service.runner.reassign(request_id, body.assignee, by=caller.name, reason=body.reason)
    except CallboardError as error:
        raise await _explained(error, found, service) from None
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
        raise Coded(409, "request_closed", error) from None
    return await service.reply(run.id, caller, 202)


async def _open_to(caller: Caller, request_id: str, service: Service, is_passing: bool = False) -> Request:
    found = await service.store.request(request_id)
    owner = found and await service.store.run(found[0].run_id)
    if found is None or owner is None or owner.app != service.runner.app:
        raise Refused(404, f"There is no request {request_id!r}.")
    request, status = found
    if status == "open" and request.deadline is not None and request.deadline <= service.now():
        await service.host.advance(owner)  # it may have been escalated to someone else by now
        request, status = await service.store.request(request_id) or found
    if refusal := caller.refusal(request, owner, is_passing=is_passing):
        raise Coded(403, "not_assignee", f"Request {request_id} {refusal}.")
    return request


async def _explained(error: CallboardError, request: Request, service: Service) -> CallboardError:
    _, status = await service.store.request(request.id) or (request, "open")
    if status != "open":
        return Coded(409, "request_closed", error)
    return Coded.instead_of(error, "counts_once") if "counts once" in str(error) else error
