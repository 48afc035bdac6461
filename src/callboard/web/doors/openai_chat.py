"""OpenAI's chat API. The app is the one model."""

import re
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import Response

from callboard.base.errors import CallboardError
from callboard.base.values import dumps
from callboard.journal.records import trunk_of
from callboard.web.doors.history import History, Said, trunk_for
from callboard.web.doors.turns import File, Line, Turn, file_of, squashed, user_of
from callboard.web.problems import Refused, as_refusal
from callboard.web.service import Service, Shared, Speaker
from callboard.web.shapes import Json
from callboard.web.stream import event_stream

router = APIRouter(prefix="/v1")


class _Message(BaseModel):
    role: str
    content: str | list[dict[str, Any]] | None = None


class _Completion(BaseModel):
    """The app has its own instruction, tools and settings, so a client's are left unread."""

    model: str
    messages: list[_Message] = Field(min_length=1)
    stream: bool | None = None
    n: int | None = Field(None, ge=1, le=1)
    user: str | None = None
    safety_identifier: str | None = None  # OpenAI's newer name for it


@router.get("/models")
async def list_models(service: Shared, caller: Speaker) -> Json:
    return Json({"object": "list", "data": [_model(service, service.app)]})


@router.get("/models/{name:path}")
async def get_model(name: str, service: Shared, caller: Speaker) -> Json:
    return Json(_model(service, name))


def _model(service: Service, name: str) -> dict[str, Any]:
    if name != service.app:
        raise Refused(404, f"The model {name!r} does not exist. This server has {service.app!r}.")
    return {"id": name, "object": "model", "created": 0, "owned_by": "callboard"}


@router.post("/chat/completions")
async def complete(body: _Completion, request: Request, service: Shared, caller: Speaker) -> Response:
    _model(service, body.model)
    user = user_of(service, caller, body.user or body.safety_identifier)
    kept = [one for one in body.messages if one.role not in ("system", "developer")]
    messages = [_said(one) for one in kept if one.role in ("user", "assistant")]
    if not kept or kept[-1].role != "user" or not (messages[-1].text.strip() or messages[-1].files):
        raise Refused(400, "The last message must be the user's, and not empty.")
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    reply = _Reply(service, *await History(service, caller, user, messages).send(is_retry))
    return event_stream(reply.chunks()) if body.stream else await reply.whole()


@router.get("/chat/completions/{completion_id}")
async def get_completion(completion_id: str, service: Shared, caller: Speaker) -> Json:
    """The reply as it stands now, with whatever came of a wait."""
    parts = re.fullmatch(r"chatcmpl-(run_[0-9a-f]+)-([0-9]{1,9})", completion_id)
    run = await service.run(parts[1]) if parts else None
    if not (parts and run and trunk_of(run.session) == trunk_for(caller, run.user or "")):
        raise Refused(404, f"There is no completion {completion_id!r}.")
    return await _Reply(service, Turn(service, run, int(parts[2])), []).whole()


def _said(message: _Message) -> Said:
    if not isinstance(message.content, list):
        return Said(message.role == "user", message.content or "")
    texts: list[str] = []
    files: list[File] = []
    for part in message.content:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "image_url", "image_url": {"url": url} | str(url)}:
                files.append(file_of(url))
            case {"type": "file", "file": {"file_data": data} as file}:
                files.append(file_of(data, name=file.get("filename")))
            case {"type": "input_audio", "input_audio": {"data": data, "format": "wav" | "mp3" as kind}}:
                files.append(file_of(data, name=f"audio.{kind}"))
            case _:
                raise Refused(400, "A part of a message must be text, or hold an image, a file or audio.")
    return Said(message.role == "user", "\n".join(texts), files)


class _Reply:
    def __init__(self, service: Service, turn: Turn, news: list[Line]) -> None:
        self._service, self._turn, self._news = service, turn, news
        name = f"chatcmpl-{turn.run.id}-{turn.after}"
        self._head = {"id": name, "created": int(service.now()), "model": service.app}

    async def whole(self) -> Json:
        text = "".join([piece async for piece in self._texts(drafts=False)])
        message = {"role": "assistant", "content": text, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
        return Json(self._head | {"object": "chat.completion", "choices": [choice]})

    async def chunks(self) -> AsyncIterator[str]:
        yield self._chunk({"role": "assistant", "content": ""})
        try:
            async for text in self._texts(drafts=True):
                yield self._chunk({"content": text}) if text else ": ping\n\n"
            yield self._chunk({}, "stop")
        except CallboardError as error:
            yield f"data: {dumps(as_refusal(error).for_openai())}\n\n"
        yield "data: [DONE]\n\n"

    def _chunk(self, delta: dict[str, str], finish_reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return f"data: {dumps(self._head | {'object': 'chat.completion.chunk', 'choices': [choice]})}\n\n"

    async def _texts(self, drafts: bool) -> AsyncIterator[str]:
        """The protocol has one message for all that is said. An open question always ends it."""
        turn, last_id = self._turn, ""
        said = "\n\n".join(line.text for line in self._news)
        yield said
        async for piece in turn.pieces(drafts):
            text = "\n\n" * bool(said and piece.text and piece.id != last_id) + piece.text
            said, last_id = said + text, piece.id if piece.text else last_id
            yield text
        for piece in await turn.ending():
            if not squashed(said).endswith(squashed(piece.text)):
                yield "\n\n" * bool(said) + piece.text
                said += piece.text
