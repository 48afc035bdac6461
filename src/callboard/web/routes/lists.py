"""Lists of runs, sessions, cases and requests: searching, filtering and sorting them."""

import dataclasses
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query

from callboard.journal.entries import Status
from callboard.journal.records import Run
from callboard.sop.cases import case_of
from callboard.stores.sql.search import CaseOrder, RequestOrder, RunOrder, Search
from callboard.web import shapes
from callboard.web.access import Caller
from callboard.web.service import Anyone, Limit, Reader, Service, Shared
from callboard.web.shapes import Json, Name
from callboard.web.transcript import Transcript

router = APIRouter()


async def search_of(
    service: Shared,
    caller: Anyone,
    q: Annotated[str, Query(max_length=200, description="Words that must all occur. For staff.")] = "",
    mine: Annotated[bool, Query(description="Assigned to your name or role, or begun by you.")] = False,
    overdue: bool = False,
    cursor: Name | None = None,
    limit: Limit = 50,
) -> Search:
    if q or overdue:  # a match would tell a customer what a reason or an approver says
        caller.need("read")
    names = (caller.name, *caller.roles) if mine else ()
    return Search("newest", limit, cursor, q, names, service.now() if overdue else None)


Wanted = Annotated[Search, Depends(search_of)]


def _page(items: list[Any], cursor: str | None) -> Json:
    return Json({"items": items, "next": cursor})


async def _visible(
    service: Service, caller: Caller, search: Search, user: str | None = None, **equal: str | None
) -> tuple[list[Run], str | None]:
    only = user if caller.can("read") else caller.name
    found, cursor = await service.lists.find_runs(service.app, search, user=only, **equal)
    return [run for run in found if caller.sees(run) and user in (None, run.user)], cursor


@router.get("/runs", response_model=shapes.Page[shapes.Run])
async def list_runs(
    service: Shared,
    caller: Anyone,
    search: Wanted,
    status: Status | None = None,
    session: Name | None = None,
    user: Name | None = None,
    sort: RunOrder = "newest",
) -> Json:
    """Runs, each in brief."""
    if sort == "cost":  # its cursor has one
        caller.need("read")
    search = dataclasses.replace(search, order=sort)
    runs, cursor = await _visible(service, caller, search, user, status=status, session=session)
    return _page([await service.row(run, caller) for run in runs], cursor)


@router.get("/sessions", response_model=shapes.Page[shapes.Session])
async def list_sessions(
    service: Shared, caller: Anyone, cursor: Name | None = None, limit: Limit = 50
) -> Json:
    """The most recently used first, titled by their first messages. A short page may not be the last."""
    runs, following = await _visible(service, caller, Search("newest", limit, cursor))
    sessions: dict[str, shapes.Session] = {}
    for run in runs:
        if run.session in sessions or run.parent is not None:
            continue
        if cursor and (await _visible(service, caller, Search("newest", 1), session=run.session))[0] != [run]:
            continue  # an earlier page had it
        first, _ = await _visible(service, caller, Search("oldest", 1), session=run.session)
        title = (await service.row([*first, run][0], caller))["title"]
        sessions[run.session] = shapes.Session(
            id=run.session, user=run.user, updated_at=run.updated_at, title=title, status=service.status(run)
        )
    return _page(list(sessions.values()), following)


@router.get("/history", response_model=shapes.Page[shapes.Exchange])
async def read_history(
    session: Name,
    service: Shared,
    caller: Anyone,
    cursor: Name | None = None,
    limit: Limit = 50,
    sort: shapes.HistoryOrder = "newest",
    steps: Annotated[bool, Query(description="False gives only the messages.")] = True,
) -> Json:
    """A session's runs, each with the events that its stream has given so far."""
    runs, following = await _visible(service, caller, Search(sort, limit, cursor), session=session)
    items = []
    for run in runs:
        entries = [entry for entry in await service.store.entries(run.id) if entry.seq <= run.seq]
        events = await Transcript(service.store, run, steps and caller.can("read")).read(entries)
        items.append(shapes.Exchange(run=await service.view(run, caller), events=events))
    return _page(items, following)


@router.get("/cases", response_model=shapes.Page[shapes.Run])
async def list_cases(
    service: Shared, caller: Reader, search: Wanted, state: Name | None = None, sort: CaseOrder = "longest"
) -> Json:
    """Cases with their fields. One that was cancelled is in no state."""
    search = dataclasses.replace(search, order=sort)
    found, cursor = await service.lists.find_cases(service.app, search, state)
    runs = [run for run in found if not (state and (run.cancelling or run.status == "cancelled"))]
    return _page([await service.row(r, caller) | {"data": case_of(r, 0.0).fields} for r in runs], cursor)


@router.get("/inbox", response_model=shapes.Page[shapes.Request])
async def list_requests(
    service: Shared,
    caller: Reader,
    search: Wanted,
    kind: Name | None = None,
    sort: RequestOrder = "oldest",
    for_user: Annotated[bool, Query(description="Those that wait for customers, and not for staff.")] = False,
) -> Json:
    """Open requests."""
    search = dataclasses.replace(search, order=sort)
    found, cursor = await service.lists.find_requests(service.app, search, kind, for_user)
    return _page([await service.request_row(*one, caller) for one in found], cursor)
