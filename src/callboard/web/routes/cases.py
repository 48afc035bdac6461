"""The cases of a procedure: listing them, their trails, and sending them events."""

from fastapi import APIRouter

from callboard.journal.records import Run
from callboard.sop import SOP
from callboard.sop.cases import StaleEvent, audit_trail, case_of, legal_events, move_of
from callboard.web import shapes
from callboard.web.access import Refused
from callboard.web.service import Approver, Key, Limit, Reader, Shared, log, page
from callboard.web.shapes import Json, Name

router = APIRouter()


@router.get("/states", response_model=shapes.Listing[shapes.StateCount])
async def count_cases(service: Shared, _: Reader) -> Json:
    """The procedure's states in order, then any that only older cases have."""
    counts = await service.store.case_counts(service.runner.app)
    states = service.root._definition["states"] if isinstance(service.root, SOP) else {}
    items = [
        shapes.StateCount(state=name, count=counts.get(name, 0), final="final" in states.get(name, {}))
        for name in states | counts
    ]
    return Json({"items": items})


@router.get("/cases", response_model=shapes.Page[shapes.Run])
async def list_cases(
    service: Shared, caller: Reader, state: Name | None = None, cursor: Name | None = None, limit: Limit = 50
) -> Json:
    """Longest in their state first."""
    found = await service.store.cases(service.runner.app, state=state, after=cursor, limit=limit)
    return page([{**await service.row(run, caller), "data": _fields(run)} for run in found], found, limit)


@router.get("/cases/{run_id}", response_model=shapes.Case)
async def read_case(run_id: Name, service: Shared, caller: Reader) -> Json:
    """A case's fields, its audit trail, and the events that it takes now, with their fields' schemas."""
    run = await service.find(run_id, caller)
    audit = [row.model_dump() for row in await audit_trail(service.store, run)]
    events = await legal_events(service.store, run)
    view, move = await service.view(run, caller), move_of(run) if run.cases else None
    return Json({"run": view, "data": _fields(run), "move": move, "audit": audit, "events": events})


@router.post("/runs/{run_id}/events", response_model=shapes.Run)
async def send_event(
    run_id: Name, body: shapes.NewEvent, service: Shared, caller: Approver, idempotency_key: Key = None
) -> Json:
    """Send an event in the token's name. The reply comes once the case has dealt with it."""
    await service.find(run_id, caller)
    files = [file.decoded() for file in body.files]
    try:
        await service.runner.send(
            run_id, body.event, body.fields, id=idempotency_key, by=caller.name, files=files, move=body.move
        )
    except StaleEvent as error:
        raise Refused(409, str(error)) from None
    log.info("%s sent %r to %s", caller.name, body.event, run_id)
    return await service.reply(run_id, caller)


def _fields(run: Run) -> dict[str, object]:
    return {} if run.state is None else case_of(run, 0.0).fields
