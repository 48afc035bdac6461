"""Starting and following runs. These are the routes that an end user may call, for their own sessions."""

import asyncio
import dataclasses
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Query
from starlette.responses import Response, StreamingResponse

from callboard.base.text import NotText, decode
from callboard.base.values import dumps
from callboard.intake import Message, TakesFiles
from callboard.journal.records import Artifact
from callboard.sop.cases import note_resumed
from callboard.tools import attachments
from callboard.web import shapes
from callboard.web.access import LOCAL, Caller
from callboard.web.disclosure import is_users, users_files
from callboard.web.problems import Refused, coded, log
from callboard.web.service import Anyone, Found, Key, Service, Shared, Speaker
from callboard.web.shapes import Json, Name
from callboard.web.stream import Stream, event_stream

router = APIRouter()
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
    with coded("bad_file"):
        attachments.attached(files := [file.decoded() for file in body.files])
    is_wordless = body.input is None and files and not isinstance(service.root, TakesFiles)
    message = Message("" if is_wordless else body.input, body.session, user, key, files, body.reply_to, by)
    with coded("bad_input", "stale_question" if body.reply_to else "conflict"):
        run = await service.host.submit(message)
    service.host.start(run)
    return await service.reply(run, caller, 202)


async def _speaker(body: shapes.NewRun, service: Service, caller: Caller) -> tuple[str | None, str | None]:
    """Whose run it is, and who writes in it if that is someone else."""
    if body.user not in (None, caller.name):
        caller.need("manage")
    session = body.session
    latest = await service.runs(1, session=session) if session else []
    if caller.can("manage"):
        if body.user or not latest:
            return body.user or caller.name, None
        owner = latest[0].user
        return owner, None if owner == caller.name or (owner is None and caller is LOCAL) else caller.name
    # An end user cannot name a new session, so two can never race for one name.
    if session and not (latest and caller.owns(latest[0])):
        raise Refused(404, f"You have no session {session!r}. Leave it out to begin a new one.", "no_session")
    return caller.name, None


@router.get("/runs/{run_id}", response_model=shapes.Run)
async def get_run(service: Shared, caller: Anyone, run: Found) -> Json:
    """Where a run stands, and what it waits for."""
    return Json(await service.view(run, caller))


@router.post("/runs/{run_id}/cancel", response_model=shapes.Run)
async def cancel_run(
    service: Shared, caller: Speaker, run: Found, body: shapes.Cancellation | None = None
) -> Json:
    """End a run. What it has done stays done, unless you ask to `undo` it."""
    body = body or shapes.Cancellation(undo=False)
    if body.undo or not caller.owns(run):
        caller.need("manage")
    await service.host.cancel(run, undo=body.undo, by=caller.name, reason=body.reason)
    log.info("%s cancelled %s", caller.name, run.id)
    return await service.reply(run, caller)


@router.post("/runs/{run_id}/retry", status_code=202, response_model=shapes.Run)
async def retry_run(service: Shared, caller: Speaker, run: Found) -> Json:
    """Go on with a failed run of your own, where its `can_retry` says that this is safe."""
    view = await service.view(run, caller)
    if view["status"] != "running":  # or else they have asked twice
        if not view.get("can_retry"):
            raise Refused(409, f"Run {run.id} cannot be tried again. Send a new message.", "not_retryable")
        await note_resumed(service.store, run, caller.name, service.now())
        await service.host.resume_later(run)
    return await service.reply(run, caller, 202)


@router.get(
    "/runs/{run_id}/stream",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def stream_run(
    service: Shared,
    caller: Anyone,
    run: Found,
    after: Annotated[int, Query(ge=0, le=_LAST_SEQ)] = 0,
    follow: Annotated[bool, Query(description="Stay open while the run waits.")] = False,
    last_event_id: Annotated[int | None, Header(ge=0, le=_LAST_SEQ)] = None,
) -> Response:
    """Server-sent events: `message`, `text` (a piece of a message to come), `step`, and `result` at rest."""
    return event_stream(Stream(service, caller, run, last_event_id or after, follow).frames())


@router.get("/runs/{run_id}/artifacts", response_model=shapes.Listing[Artifact])
async def list_artifacts(service: Shared, caller: Anyone, run: Found) -> Json:
    """The files that were sent with a run, or that it made."""
    store = service.store
    artifacts = await store.artifacts(run.id) if caller.can("read") else await users_files(store, run)
    return Json({"items": [dataclasses.asdict(artifact) for artifact in artifacts]})


async def _file(artifact_id: Name, service: Shared, caller: Anyone, run: Found) -> tuple[Artifact, bytes]:
    is_theirs = caller.can("read") or await is_users(service.store, run, artifact_id)
    if is_theirs and (found := await service.store.artifact(run.app, run.session, artifact_id)):
        return found
    raise Refused(404, f"Run {run.id} has no artifact {artifact_id!r}.")


StoredFile = Annotated[tuple[Artifact, bytes], Depends(_file)]


@router.get(
    "/runs/{run_id}/artifacts/{artifact_id}",
    response_class=Response,
    responses={200: {"content": {media_type: {} for media_type in (_BYTES, *_HARMLESS)}}},
)
async def read_artifact(file: StoredFile) -> Response:
    """Always as a download, and never with a type that a browser would run."""
    artifact, content = file
    headers = {
        "content-disposition": f"attachment; filename*=UTF-8''{quote(artifact.name, '', errors='replace')}",
        "content-security-policy": "sandbox; default-src 'none'",
    }
    media_type = artifact.media_type if artifact.media_type in _HARMLESS else _BYTES
    return Response(content, 200, headers, media_type)


@router.get("/runs/{run_id}/artifacts/{artifact_id}/preview", response_model=shapes.Preview)
async def preview_artifact(file: StoredFile) -> Json:
    """The start of a file as text, whichever encoding it was saved in."""
    _, content = file
    start, is_whole = content[:_PREVIEW_BYTES], len(content) <= _PREVIEW_BYTES
    if not is_whole and b"\0" not in start:  # half a character would mislead the detection
        start = start.rpartition(b"\n")[0] or start
    try:
        text, _ = await asyncio.to_thread(decode, start, errors="replace")
    except NotText:
        return Json(shapes.Preview(text=None, complete=False))
    return Json(shapes.Preview(text=text, complete=is_whole))
