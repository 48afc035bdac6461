"""One request with all that bears on it: what led to it, who has had it, and what became of it."""

from fastapi import APIRouter

from callboard.base.values import digest
from callboard.journal.entries import Entry
from callboard.journal.records import Answer, Request
from callboard.trace import entries_around
from callboard.web import shapes
from callboard.web.access import Refused
from callboard.web.service import Reader, Shared
from callboard.web.shapes import Json, Name

router = APIRouter()
_LATEST = 20


@router.get("/requests/{request_id}", response_model=shapes.RequestDetail)
async def read_request(request_id: Name, service: Shared, caller: Reader) -> Json:
    """A request, open or not."""
    store, lists = service.store, service.lists
    request, stored = await store.request(request_id) or (None, "")
    run = await store.run(request.run_id) if request else None
    if request is None or run is None or run.app != service.runner.app or request.kind == "event":
        raise Refused(404, f"There is no request {request_id!r}.")
    late_at, answer = await lists.standing(request_id)
    status: shapes.RequestStatus = "open" if stored == "open" else "withdrawn"
    if answer is not None:
        status = "expired" if answer.expired else "answered"
    entries = await entries_around(store, run, request.path) if request.assignee or late_at else []
    decided = [one for one in await lists.decided(run.id, _LATEST) if one.request.id != request_id]
    session = await store.runs(app=run.app, session=run.session, limit=_LATEST)
    return Json(
        shapes.RequestDetail(
            request=await service.request_row(request, run, late_at, caller),
            status=status,
            answer=_decision(request, answer) if answer else None,
            passings=_passings([entry for entry in entries if entry.data.get("id") == request_id]),
            decisions=[_decision(*one) for one in reversed(decided)],
            run=await service.view(run, caller),
            conversation=digest([[one.id, one.seq] for one in session]),
        )
    )


def _decision(request: Request, answer: Answer) -> shapes.Decision:
    return shapes.Decision(
        id=request.id,
        kind=request.kind,
        title=request.title,
        payload=request.payload,
        value=answer.value,
        by=answer.by,
        at=answer.at,
        reason=answer.reason,
        expired=answer.expired,
    )


def _passings(entries: list[Entry]) -> list[shapes.Passing]:
    found, holder = [], None
    for number, entry in enumerate(e for e in entries if e.kind in ("request", "reminded", "escalated")):
        data = entry.data
        if number and (entry.kind != "request" or data.get("assignee") != holder):
            is_by_hand = entry.kind == "request" or "by" in data
            found.append(
                shapes.Passing(
                    how="reassigned"
                    if is_by_hand
                    else "escalated"
                    if entry.kind == "escalated"
                    else "reminded",
                    at=entry.at,
                    was=holder,
                    assignee=data.get("assignee"),
                    by=data.get("by"),
                    reason=data.get("reason"),
                )
            )
        holder = data.get("assignee")
    return found[-_LATEST:]
