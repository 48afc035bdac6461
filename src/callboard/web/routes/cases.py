"""The cases of a procedure: listing them, their trails, and sending them events."""

from fastapi import APIRouter

from callboard.base.errors import CallboardError, Conflict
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
from callboard.sop.stats import stats_of
from callboard.web import shapes
from callboard.web.access import Caller, Refused
from callboard.web.problems import Coded
from callboard.web.service import Anyone, Key, Reader, Shared, log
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


@router.get("/stats", response_model=shapes.Stats)
async def case_stats(service: Shared, _: Reader) -> Json:
    """Where the open cases stick: how long they have been in each state, and with each assignee."""
    return Json(await stats_of(service.store, service.runner.app, service.now()))


@router.get("/cases/{run_id}", response_model=shapes.Case)
async def read_case(run_id: Name, service: Shared, caller: Anyone) -> Json:
    """A case's fields, its trail, and the events that you may send. Its requester sees only their part."""
    run, is_staff = await service.find(run_id, caller), caller.can("read")
    audit = [row.model_dump() for row in await audit_trail(service.store, run)] if is_staff else []
    data = _fields(run) if is_staff else await requesters_fields(service.store, run)
    events = await legal_events(service.store, run, _sender(caller, run))
    view, move = await service.view(run, caller), move_of(run) if run.cases else None
    return Json({"run": view, "data": data, "move": move, "audit": audit, "events": events})


@router.post("/runs/{run_id}/events", response_model=shapes.Run)
async def send_event(
    run_id: Name, body: shapes.NewEvent, service: Shared, caller: Anyone, idempotency_key: Key = None
) -> Json:
    """Send an event in the token's name. The reply comes once the case has dealt with it."""
    store = service.store
    run = await store.run(run_id)
    is_ours = run is not None and run.app == service.runner.app
    # Whoever an event names may send it, though they could not look at the case.
    if not (run and is_ours and body.event in await legal_events(store, run, _sender(caller, run))):
        run = await service.find(run_id, caller)
    sender, files = _sender(caller, run), [file.decoded() for file in body.files]
    try:
        await service.host.send(
            run,
            body.event,
            body.fields,
            files,
            id=idempotency_key,
            by=caller.name,
            move=body.move,
            sender=sender,
        )
    except (StaleEvent, ForbiddenEvent) as error:
        raise Refused(409 if isinstance(error, StaleEvent) else 403, str(error)) from None
    except Conflict as error:
        raise Coded(409, "conflict", error) from None
    except (
        IllegalEvent,
        GuardError,
    ) as error:  # it may quote a guard, a field or a request
        theirs = ", ".join(await legal_events(store, run, sender)) or "none"
        refusal = IllegalEvent(f"The case does not take {body.event!r} now. Your events: {theirs}.")
        raise Coded.instead_of(error if sender.is_staff else refusal, "bad_event") from None
    except CallboardError as error:
        raise Coded.instead_of(error, "bad_event") from None
    log.info("%s sent %r to %s", caller.name, body.event, run_id)
    await service.host.advance(run)
    view = await service.view(await service.host.own(run_id), caller)
    return Json(view if caller.sees(run) else view | _UNSEEN)


_UNSEEN: dict[str, object] = {
    "title": "",
    "session": "",
    "user": None,
    "output": None,
    "said": [],
    "requests": [],
    "effects": [],
}


def _sender(caller: Caller, run: Run) -> Sender:
    rights = caller.owns(run), caller.can("approve"), caller.can("manage")
    return Sender(caller.name, caller.roles, *rights, f"{run.user or ''}/".startswith(f"{caller.name}/"))


def _fields(run: Run) -> dict[str, object]:
    return {} if run.state is None else case_of(run, 0.0).fields
