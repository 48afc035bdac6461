"""Starting and following runs. These are the routes that an end user may call, for their own sessions."""

import dataclasses
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Header, Query
from starlette.responses import Response, StreamingResponse

from callboard.base.errors import Conflict, NotYours
from callboard.base.values import dumps
from callboard.intake import Message
from callboard.journal.entries import Status
from callboard.journal.records import Run
from callboard.web import shapes
from callboard.web.access import LOCAL, Caller, Refused
from callboard.web.service import Anyone, Key, Limit, Service, Shared, Speaker, log, page
from callboard.web.shapes import Json, Name
from callboard.web.stream import Stream
from callboard.web.transcript import Transcript

router = APIRouter()
_LAST_SEQ = 2**31 - 1
_HARMLESS = ("image/png", "image/jpeg", "image/gif", "image/webp")
_BYTES = "application/octet-stream"


@router.post("/runs", status_code=202, response_model=shapes.Run)
async def start_run(
    body: shapes.NewRun, service: Shared, caller: Speaker, idempotency_key: Key = None
) -> Json:
    """Send an input. If the session has an open question for the user, this answers it in that same run."""
    user, by = await _speaker(body, service, caller)
    key = idempotency_key and dumps([caller.name, idempotency_key])  # callers cannot collide
    message = Message(
        body.input, body.session, user, key, [file.decoded() for file in body.files], body.reply_to, by
    )
    try:
        run = await service.host.submit(message)
    except (Conflict, NotYours) as error:
        raise Refused(409, str(error)) from None
    service.host.start(run)
    return await service.reply(run.id, caller, 202)


async def _speaker(body: shapes.NewRun, service: Service, caller: Caller) -> tuple[str | None, str | None]:
    """Whose run it is, and who writes in it if that is someone else."""
    if body.user not in (None, caller.name):
        caller.need("manage")
    app, session = service.runner.app, body.session
    latest = await service.store.runs(app=app, session=session, limit=1) if session else []
    if caller.can("manage"):
        if body.user or not latest:
            return body.user or caller.name, None
        owner = latest[0].user
        return owner, None if owner == caller.name or (owner is None and caller is LOCAL) else caller.name
    # An end user cannot name a new session, so two can never race for one name.
    if session and not (latest and caller.owns(latest[0])):
        raise Refused(404, f"You have no session {session!r}. Leave it out to begin a new one.")
    return caller.name, None


async def _visible(
    service: Service, caller: Caller, *, user: str | None = None, limit: int, **filters: str | None
) -> tuple[list[Run], list[Run]]:
    """The runs that the caller may see, and all that the store gave."""
    only = user if caller.can("read") else caller.name
    found = await service.store.runs(app=service.runner.app, user=only, limit=limit, **filters)
    return [run for run in found if caller.sees(run) and user in (None, run.user)], found


@router.get("/runs", response_model=shapes.Page[shapes.Run])
async def list_runs(
    service: Shared,
    caller: Anyone,
    status: Status | None = None,
    session: Name | None = None,
    user: Name | None = None,
    cursor: Name | None = None,
    limit: Limit = 50,
) -> Json:
    """Newest first."""
    runs, found = await _visible(
        service, caller, status=status, session=session, user=user, before=cursor, limit=limit
    )
    return page([await service.row(run, caller) for run in runs], found, limit)


@router.get("/runs/{run_id}", response_model=shapes.Run)
async def get_run(run_id: Name, service: Shared, caller: Anyone) -> Json:
    """Where a run stands, and what it waits for."""
    return await service.reply(run_id, caller)


@router.post("/runs/{run_id}/cancel", response_model=shapes.Run)
async def cancel_run(
    run_id: Name, service: Shared, caller: Speaker, body: shapes.Cancellation | None = None
) -> Json:
    """End a run. What it has done stays done, unless you ask to `undo` it."""
    run, body = await service.find(run_id, caller), body or shapes.Cancellation(undo=False)
    if body.undo or not caller.owns(run):
        caller.need("manage")
    await service.host.cancel(
        run, undo=body.undo, by=caller.name if body.undo or body.reason else None, reason=body.reason
    )
    log.info("%s cancelled %s", caller.name, run_id)
    return await service.reply(run_id, caller)


@router.get(
    "/runs/{run_id}/stream",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def stream_run(
    run_id: Name,
    service: Shared,
    caller: Anyone,
    after: Annotated[int, Query(ge=0, le=_LAST_SEQ)] = 0,
    follow: Annotated[bool, Query(description="Stay open while the run waits.")] = False,
    last_event_id: Annotated[int | None, Header(ge=0, le=_LAST_SEQ)] = None,
) -> Response:
    """Server-sent events: `message`, `text` (a piece of a message to come), `step`, and `result` at rest."""
    stream = Stream(service, caller, await service.find(run_id, caller), last_event_id or after, follow)
    return StreamingResponse(
        stream.frames(), media_type="text/event-stream", headers={"x-accel-buffering": "no"}
    )


@router.get("/sessions", response_model=shapes.Page[shapes.Session])
async def list_sessions(
    service: Shared, caller: Anyone, cursor: Name | None = None, limit: Limit = 50
) -> Json:
    """The most recently used first. A page may be short although another follows."""
    runs, found = await _visible(service, caller, before=cursor, limit=limit)
    sessions: dict[str, shapes.Session] = {}
    for run in runs:
        if run.session in sessions or run.parent is not None:
            continue
        if cursor and (await _visible(service, caller, session=run.session, limit=1))[0][:1] != [run]:
            continue  # an earlier page had it
        row = await service.row(run, caller)
        sessions[run.session] = shapes.Session(
            id=run.session, user=run.user, updated_at=run.updated_at, title=row["input"], status=row["status"]
        )
    return page(list(sessions.values()), found, limit)


@router.get("/history", response_model=shapes.Page[shapes.Exchange])
async def read_history(
    session: Name, service: Shared, caller: Anyone, cursor: Name | None = None, limit: Limit = 50
) -> Json:
    """A session's runs, newest first, each with the events that its stream has given so far."""
    runs, found = await _visible(service, caller, session=session, before=cursor, limit=limit)
    items = []
    for run in runs:
        entries = [entry for entry in await service.store.entries(run.id) if entry.seq <= run.seq]
        events = await Transcript(service.store, run, caller.can("read")).read(entries)
        items.append(shapes.Exchange(run=await service.view(run, caller), events=events))
    return page(items, found, limit)


@router.get("/runs/{run_id}/artifacts", response_model=shapes.Listing[shapes.Artifact])
async def list_artifacts(run_id: Name, service: Shared, caller: Anyone) -> Json:
    """The files that were sent with a run, or that it made."""
    artifacts = await service.store.artifacts((await service.find(run_id, caller)).id)
    return Json({"items": [dataclasses.asdict(artifact) for artifact in artifacts]})


@router.get(
    "/runs/{run_id}/artifacts/{artifact_id}",
    response_class=Response,
    responses={200: {"content": {media_type: {} for media_type in (_BYTES, *_HARMLESS)}}},
)
async def read_artifact(run_id: Name, artifact_id: Name, service: Shared, caller: Anyone) -> Response:
    """Always as a download, and never with a type that a browser would run."""
    run = await service.find(run_id, caller)
    found = await service.store.artifact(run.app, run.session, artifact_id)
    if found is None:
        raise Refused(404, f"Run {run_id} has no artifact {artifact_id!r}.")
    artifact, content = found
    headers = {
        "content-disposition": f"attachment; filename*=UTF-8''{quote(artifact.name, '', errors='replace')}",
        "content-security-policy": "sandbox; default-src 'none'",
    }
    return Response(
        content, 200, headers, artifact.media_type if artifact.media_type in _HARMLESS else _BYTES
    )
