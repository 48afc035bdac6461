"""AG-UI. A thread is a session, and a question to the user is an interrupt."""

from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import UTC, datetime

from ag_ui import core
from ag_ui.encoder import EventEncoder
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from callboard.base.errors import CallboardError
from callboard.base.values import as_text, digest, readable
from callboard.intake import Message
from callboard.journal.records import Request
from callboard.policies.conversation import consent
from callboard.sop.cases import requesters_output
from callboard.web.access import Caller
from callboard.web.doors import turns
from callboard.web.doors.turns import Line, Piece, Turn, file_of, squashed
from callboard.web.problems import Refused, as_refusal
from callboard.web.service import Service
from callboard.web.stream import event_stream

_encode = EventEncoder().encode


async def answer(service: Service, caller: Caller, request: HttpRequest) -> Response:
    try:
        body = core.RunAgentInput.model_validate_json(await request.body())
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None
    props = body.forwarded_props
    user = turns.user_of(service, caller, props.get("user") if isinstance(props, dict) else None)
    session = f"thread_{digest(caller.name, user, body.thread_id, length=24)}"
    news = await turns.news_of(service, session)
    last = body.messages[-1] if body.messages else None
    if body.resume:
        turn = await _resume(service, body.resume, session, user)
    elif isinstance(last, core.UserMessage):
        message = _message(last, session, user)
        if any(one.role == "assistant" for one in body.messages):
            question = await turns.question_in(service, session, _shown(body.messages[:-1]))
            message = replace(message, reply_to=question, may_answer=question is not None)
        else:  # this client keeps no history, and may not have come back for a question put after a wait
            titles = {squashed(question.title) for question in await turns.questions_of(service, session)}
            message = replace(message, may_answer=not any(squashed(x.text) in titles for x in news))
        turn = await Turn.send(service, message)
    else:  # nothing new is said, so the client is told where the thread stands
        runs = await service.runs(1, session=session)
        if not runs:
            raise Refused(400, "A new thread must end with a message of the user.")
        turn = await Turn.latest(service, await service.whole(runs[0]))
    events = _events(service, body, turn, news)
    return event_stream(_encode(event) if event else ": ping\n\n" async for event in events)


def _shown(messages: list[core.Message]) -> str:
    """What the assistant has said since the user last spoke."""
    shown = ""
    for one in messages:
        if isinstance(one, core.AssistantMessage):
            shown += one.content or ""
        elif isinstance(one, core.UserMessage):
            shown = ""
    return shown


def _message(message: core.UserMessage, session: str, user: str) -> Message:
    parts = [core.TextPart(text=message.content)] if isinstance(message.content, str) else message.content
    text = "\n".join(part.text for part in parts if isinstance(part, core.TextPart))
    sources = [part.source for part in parts if not isinstance(part, core.TextPart)]
    files = [
        file_of(s.value, s.mime_type) if isinstance(s, core.DataSource) else file_of(None) for s in sources
    ]
    if not (text.strip() or files):
        raise Refused(400, "The user's message is empty.")
    return Message(text, session, user, digest(session, message.id, text, length=32), files)


async def _resume(service: Service, entries: list[core.ResumeEntry], session: str, user: str) -> Turn:
    if len(entries) > 1:
        raise Refused(400, "A thread has one interrupt at a time, so resume takes one entry.")
    [entry] = entries
    request, run, is_open = await service.request(entry.interrupt_id)
    if run.session != session:  # which looks the same as one that does not exist
        raise Refused(404, f"There is no request {request.id!r}.")
    if not request.for_user:
        raise Refused(
            403, "A person on the staff must decide this. Run the thread again later for the outcome."
        )
    if entry.status == "cancelled" and request.kind != consent.KIND:
        if is_open:
            await service.host.cancel(await service.whole(run))
        return Turn(service, run, run.seq)
    match False if entry.status == "cancelled" else entry.payload:
        case {"approved": True, "editedArgs": edits} if edits:
            raise Refused(400, "A yes covers the call as it was asked. Send a change as the user's text.")
        case bool(agrees) | {"approved": bool(agrees)}:
            text = "yes" if agrees else "no"
        case None | "":
            raise Refused(400, "Give the user's answer as the payload: their text, true or false.")
        case other:
            text = as_text(other)
    return await Turn.send(service, Message(text, session, user, digest(request.id, text), (), request.id))


async def _events(
    service: Service, body: core.RunAgentInput, turn: Turn, news: list[Line]
) -> AsyncIterator[core.BaseEvent | None]:
    thread, run, known = body.thread_id, body.run_id, {message.id for message in body.messages}
    yield core.RunStartedEvent(thread_id=thread, run_id=run, protocol_version=core.PROTOCOL_VERSION)
    writing, failure, shown = "", None, _shown(body.messages)
    try:
        async for piece in _pieces(turn, news):
            is_shown = piece.id == turns.AGAIN and squashed(shown).endswith(squashed(piece.text))
            if not piece.text or piece.id in known or is_shown:
                yield None
                continue
            shown += piece.text
            if piece.id == turns.AGAIN:
                piece = Piece(f"{turn.run.id}.question{len(known)}", piece.text)
            if piece.id != writing:
                if writing:
                    known.add(writing)
                    yield core.TextMessageEndEvent(message_id=writing)
                yield core.TextMessageStartEvent(message_id=(writing := piece.id), role="assistant")
            yield core.TextMessageContentEvent(message_id=writing, delta=piece.text)
        question = await turn.question()
    except CallboardError as error:
        failure = as_refusal(error)
    if writing:
        yield core.TextMessageEndEvent(message_id=writing)
    if failure is not None:
        yield core.RunErrorEvent(message=str(failure), code=str(failure.status))
        return
    outcome: core.RunFinishedOutcome = core.RunFinishedSuccessOutcome()
    if question is not None:
        outcome = core.RunFinishedInterruptOutcome(interrupts=[_interrupt(question)])
    elif turn.run.cancelling or turn.run.status == "cancelled":
        outcome = core.RunFinishedCancelledOutcome()
    is_done = turn.run.status == "done"
    result = await requesters_output(service.store, turn.run, readable(turn.run.output)) if is_done else None
    metadata = {"run": turn.run.id, "status": turn.run.status}
    yield core.RunFinishedEvent(
        thread_id=thread, run_id=run, outcome=outcome, result=result, metadata=metadata
    )


async def _pieces(turn: Turn, news: list[Line]) -> AsyncIterator[Piece]:
    for line in news:
        if line.entry.run_id != turn.run.id or line.entry.seq <= turn.after:
            yield Piece(line.id, line.text)
    async for piece in turn.pieces(drafts=True):
        yield piece
    for piece in await turn.ending():
        yield piece


def _interrupt(question: Request) -> core.Interrupt:
    is_confirmation, deadline = question.kind == consent.KIND, question.deadline
    return core.Interrupt(
        id=question.id,
        reason="confirmation" if is_confirmation else "input_required",
        message=question.title,
        response_schema={"type": ["boolean", "string"] if is_confirmation else "string"},
        expires_at=None if deadline is None else datetime.fromtimestamp(deadline, UTC).isoformat(),
    )
