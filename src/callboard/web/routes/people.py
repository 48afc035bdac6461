"""What waits for people: the inbox, and answers."""

from fastapi import APIRouter

from callboard.answers import Unfit, check_answer, with_rest
from callboard.base.errors import CallboardError, Conflict
from callboard.base.values import jsonable, refuse_deep
from callboard.journal.records import Answer, Request
from callboard.policies.conversation import hand_over
from callboard.rehearsal import refusal_of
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
    await _refuse_early(found, body, service, caller)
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


async def _refuse_early(request: Request, body: shapes.NewAnswer, service: Service, caller: Caller) -> None:
    """An answer that the run would turn down is refused now, while its author still has it before them."""
    _, status = await service.store.request(request.id) or (request, "")
    if status != "open" or request.for_user:
        return
    refuse_deep(body.value, "The answer")
    try:
        check_answer(request, jsonable(body.value, "The answer"))
    except Unfit as error:
        raise Coded(400, "bad_answer", error, error.problem) from None
    run, host = await service.host.own(request.run_id), service.host
    is_free_form = request.kind in ("approval", "correction", "question") and not isinstance(body.value, bool)
    if is_free_form and run.status == "waiting" and run.parent is None:
        answer = Answer(with_rest(request, body.value), host.now(), caller.name, body.reason)
        if problem := await refusal_of(host.services, host.root, run, request, answer):
            message = f"That answer was refused, and request {request.id} is still open: {problem}"
            raise Coded(400, "bad_answer", message, problem)


async def _explained(error: CallboardError, request: Request, service: Service) -> CallboardError:
    _, status = await service.store.request(request.id) or (request, "open")
    if status != "open":
        return Coded(409, "request_closed", error)
    return Coded.instead_of(error, "counts_once") if "counts once" in str(error) else error
