"""The cases of a procedure: listing them, their trails, and sending them events."""

from fastapi import APIRouter

from callboard.journal.records import Run
from callboard.sop import SOP
from callboard.sop.cases import (
    ForbiddenEvent,
    IllegalEvent,
    Sender,
    StaleEvent,
    audit_trail,
    case_of,
    legal_events,
    move_of,
    requesters_fields,
)
from callboard.sop.guards import GuardError
from callboard.sop.stats import Stats, stats_of
from callboard.web import shapes
from callboard.web.access import Caller
from callboard.web.problems import Refused, coded, log
from callboard.web.service import Anyone, Found, Key, Reader, Shared
from callboard.web.shapes import Json, Name

router = APIRouter()


@router.get("/states", response_model=shapes.Listing[shapes.StateCount])
async def count_cases(service: Shared, _: Reader) -> Json:
    """The procedure's states in order, then any that only older cases have."""
    counts = await service.store.case_counts(service.app)
    states = service.root._definition["states"] if isinstance(service.root, SOP) else {}
    items = [
        shapes.StateCount(state=name, count=counts.get(name, 0), final="final" in states.get(name, {}))
        for name in states | counts
    ]
    return Json({"items": items})


@router.get("/stats", response_model=Stats)
async def case_stats(service: Shared, _: Reader) -> Json:
    """Where the open cases stick: how long they have been in each state, and with each assignee."""
    return Json(await stats_of(service.store, service.app, service.now()))


@router.get("/cases/{run_id}", response_model=shapes.Case)
async def read_case(service: Shared, caller: Anyone, run: Found) -> Json:
    """A case's fields, its trail, and the events that you may send. Its requester sees only their part."""
    is_staff = caller.can("read")
    audit = [row.model_dump() for row in await audit_trail(service.store, run)] if is_staff else []
    fields = {} if run.state is None else case_of(run, 0.0).fields
    data = fields if is_staff else await requesters_fields(service.store, run)
    events = await legal_events(service.store, run, _sender(caller, run))
    view, move = await service.view(run, caller), move_of(run) if run.cases else None
    return Json({"run": view, "data": data, "move": move, "audit": audit, "events": events})


@router.post("/runs/{run_id}/events", response_model=shapes.Run)
async def send_event(
    run_id: Name, body: shapes.NewEvent, service: Shared, caller: Anyone, idempotency_key: Key = None
) -> Json:
    """Send an event in the token's name. The reply comes once the case has dealt with it."""
    store, run = service.store, await service.run(run_id)
    # Whoever an event names may send it, though they could not look at the case.
    if not (run and body.event in await legal_events(store, run, _sender(caller, run))):
        run = await service.find(run_id, caller)
    sender, files = _sender(caller, run), [file.decoded() for file in body.files]
    details = {"id": idempotency_key, "by": caller.name, "move": body.move, "sender": sender}
    with coded("bad_event"):
        try:
            await service.host.send(run, body.event, body.fields, files, **details)
        except (StaleEvent, ForbiddenEvent) as error:
            raise Refused(409 if isinstance(error, StaleEvent) else 403, error) from None
        except (IllegalEvent, GuardError):  # it may quote a guard, a field or a request
            if sender.is_staff:
                raise
            theirs = ", ".join(await legal_events(store, run, sender)) or "none"
            raise IllegalEvent(f"The case does not take {body.event!r} now. Your events: {theirs}.") from None
    log.info("%s sent %r to %s", caller.name, body.event, run_id)
    await service.host.advance(run)
    view = dict(await service.view(await service.host.own(run_id), caller))
    if not caller.sees(run):
        view.update(title="", session="", user=None, output=None, said=[], requests=[], effects=[])
    return Json(view)


def _sender(caller: Caller, run: Run) -> Sender:
    rights = caller.owns(run), caller.can("approve"), caller.can("manage")
    return Sender(caller.name, caller.roles, *rights, caller.began(run))
