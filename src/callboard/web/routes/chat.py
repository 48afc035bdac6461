"""Starting and following runs. These are the routes that an end user may call, for their own sessions."""

import asyncio
import dataclasses
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Header, Query
from starlette.responses import Response, StreamingResponse

from callboard.base.errors import CallboardError, Conflict, NotYours
from callboard.base.text import NotText, decode
from callboard.base.values import dumps
from callboard.intake import Message, TakesFiles
from callboard.journal.records import Artifact
from callboard.sop.cases import note_resumed
from callboard.tools import attachments
from callboard.web import shapes
from callboard.web.access import LOCAL, Caller, Refused
from callboard.web.disclosure import is_users, users_files
from callboard.web.problems import Coded
from callboard.web.routes import lists
from callboard.web.service import Anyone, Key, Service, Shared, Speaker, log
from callboard.web.shapes import Json, Name
from callboard.web.stream import Stream

router = APIRouter()
router.include_router(lists.router)
_PREVIEW_BYTES = 200_000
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
    try:
        files = [file.decoded() for file in body.files]
        attachments.attached(files)
    except CallboardError as error:
        raise Coded.instead_of(error, "bad_file") from None
    is_wordless = body.input is None and files and not isinstance(service.root, TakesFiles)
    message = Message("" if is_wordless else body.input, body.session, user, key, files, body.reply_to, by)
    try:
        run = await service.host.submit(message)
    except (Conflict, NotYours) as error:
        raise Coded(409, "stale_question" if body.reply_to else "conflict", error) from None
    except CallboardError as error:
        raise Coded.instead_of(error, "bad_input") from None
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
        raise Coded(404, "no_session", f"You have no session {session!r}. Leave it out to begin a new one.")
    return caller.name, None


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
    await service.host.cancel(run, undo=body.undo, by=caller.name, reason=body.reason)
    log.info("%s cancelled %s", caller.name, run_id)
    return await service.reply(run_id, caller)


@router.post("/runs/{run_id}/retry", status_code=202, response_model=shapes.Run)
async def retry_run(run_id: Name, service: Shared, caller: Speaker) -> Json:
    """Go on with a failed run of your own, where its `can_retry` says that this is safe."""
    run = await service.find(run_id, caller)
    view = await service.view(run, caller)
    if view["status"] != "running":  # or else they have asked twice
        if not view.get("can_retry"):
            raise Coded(409, "not_retryable", f"Run {run_id} cannot be tried again. Send a new message.")
        await note_resumed(service.store, run, caller.name, service.now())
        await service.host.resume_later(run)
    return await service.reply(run_id, caller, 202)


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


@router.get("/runs/{run_id}/artifacts", response_model=shapes.Listing[shapes.Artifact])
async def list_artifacts(run_id: Name, service: Shared, caller: Anyone) -> Json:
    """The files that were sent with a run, or that it made."""
    run, store = await service.find(run_id, caller), service.store
    artifacts = await store.artifacts(run.id) if caller.can("read") else await users_files(store, run)
    return Json({"items": [dataclasses.asdict(artifact) for artifact in artifacts]})


@router.get(
    "/runs/{run_id}/artifacts/{artifact_id}",
    response_class=Response,
    responses={200: {"content": {media_type: {} for media_type in (_BYTES, *_HARMLESS)}}},
)
async def read_artifact(run_id: Name, artifact_id: Name, service: Shared, caller: Anyone) -> Response:
    """Always as a download, and never with a type that a browser would run."""
    artifact, content = await _artifact(service, caller, run_id, artifact_id)
    headers = {
        "content-disposition": f"attachment; filename*=UTF-8''{quote(artifact.name, '', errors='replace')}",
        "content-security-policy": "sandbox; default-src 'none'",
    }
    return Response(
        content, 200, headers, artifact.media_type if artifact.media_type in _HARMLESS else _BYTES
    )


@router.get("/runs/{run_id}/artifacts/{artifact_id}/preview", response_model=shapes.Preview)
async def preview_artifact(run_id: Name, artifact_id: Name, service: Shared, caller: Anyone) -> Json:
    """The start of a file as text, whichever encoding it was saved in."""
    _, content = await _artifact(service, caller, run_id, artifact_id)
    start, is_whole = content[:_PREVIEW_BYTES], len(content) <= _PREVIEW_BYTES
    if not is_whole and b"\0" not in start:  # half a character would mislead the detection
        start = start.rpartition(b"\n")[0] or start
    try:
        text, _ = await asyncio.to_thread(decode, start, errors="replace")
    except NotText:
        return Json(shapes.Preview(text=None, complete=False))
    return Json(shapes.Preview(text=text, complete=is_whole))


async def _artifact(
    service: Service, caller: Caller, run_id: str, artifact_id: str
) -> tuple[Artifact, bytes]:
    run = await service.find(run_id, caller)
    is_theirs = caller.can("read") or await is_users(service.store, run, artifact_id)
    if is_theirs and (found := await service.store.artifact(run.app, run.session, artifact_id)):
        return found
    raise Refused(404, f"Run {run_id} has no artifact {artifact_id!r}.")
