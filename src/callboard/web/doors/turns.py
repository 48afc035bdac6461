"""What the doors share: whose message it is, sending it, and what the user is told in reply."""

import base64
import dataclasses
import json
import mimetypes
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from callboard.base.errors import CallboardError, Conflict, NotYours
from callboard.base.text import has_chinese
from callboard.base.values import dumps
from callboard.intake import Message
from callboard.journal.effects import effects_of
from callboard.journal.entries import Entry
from callboard.journal.records import Request, Run
from callboard.journal.views import find_run
from callboard.policies.conversation import hand_over
from callboard.web.access import Caller
from callboard.web.problems import Refused
from callboard.web.service import Service
from callboard.web.stream import PING_SECONDS
from callboard.web.transcript import Transcript

File = tuple[str, bytes]
AGAIN = "again"  # stands for the id of the open question, which is repeated unless it was said last
_LATEST_RUNS = 20
_LONGEST_NAME = 256
_WORDS = {
    "staff": (
        "A person must decide on this, and has been asked. Check back later for the outcome.",
        "这需要由工作人员决定，已经提交。请稍后再来查看结果。",
    ),
    "hand_over": ("A colleague has the conversation, and will reply here.", "已转人工，同事会在这里回复您。"),
    "waiting": ("This is not finished yet. Check back later.", "仍在处理中，请稍后再来查看结果。"),
    "replayed": (
        "This is the reply that the same message had earlier. Nothing was done again. "
        "If you want it a second time, say so.",
        "这是同一条消息此前得到的回复，本次没有再次执行。如需再办一次，请告诉我。",
    ),
    "cancelled": ("This was cancelled.", "此请求已取消。"),
    "failed": ("This failed. Staff can see why, in {run}.", "未能完成。工作人员可在 {run} 中查看原因。"),
    "made": (" These were called, so do not repeat them: {tools}.", "以下操作已执行，请勿重复：{tools}。"),
}


@dataclass(frozen=True)
class Line:
    """A whole message of a run, as its user may see it."""

    id: str
    is_users: bool
    text: str
    entry: Entry
    is_late: bool  # it was said after a wait, when the user may no longer have been listening


@dataclass(frozen=True)
class Piece:
    """Some text of the message with this id. Without text, it only keeps the connection open."""

    id: str = ""
    text: str = ""


def check_name(value: object, what: str) -> str:
    if not (isinstance(value, str) and value.isprintable() and 0 < len(value) <= _LONGEST_NAME):
        raise Refused(400, f"{what} must be printable text of 1 to {_LONGEST_NAME} characters.")
    return value


def user_of(service: Service, caller: Caller, named: object = None) -> str:
    """One token may serve many people. Each is a user beneath the caller, and so can be nobody else's."""
    if named in (None, ""):
        return caller.name
    user = f"{caller.name}/{check_name(named, 'The user')}"
    longer = (name for name in service.callers.names if len(name) > len(caller.name))
    if any(f"{user}/".startswith(f"{name}/") for name in longer):
        raise Refused(403, f"{user!r} is the name of another token. Rename that token.")
    return user


def file_of(data: object, media_type: str = "", name: object = None) -> File:
    """From base64, or a data URL."""
    if not isinstance(data, str) or re.match("https?://", data):
        raise Refused(400, "Send a file's content, as base64 or a data: URL. Addresses are not fetched.")
    if header := re.match(r"data:([^;,]*)[^,]*;base64,", data):
        data, media_type = data[header.end() :], header[1]
    try:
        return file_name(name, media_type), base64.b64decode(data, validate=True)
    except ValueError:
        raise Refused(400, "A file's content is not base64.") from None


def file_name(name: object, media_type: str) -> str:
    return str(name or f"file{mimetypes.guess_extension(media_type) or ''}")


def squashed(text: str) -> str:
    """Clients trim and rewrap what they send back."""
    return "".join(text.split())


class _Reader:
    def __init__(self, service: Service, run: Run) -> None:
        self.transcript = Transcript(service.store, run, is_staff=False)
        self._is_late, self._last = False, ""

    async def line(self, entry: Entry) -> Line | None:
        for event in await self.transcript.read([entry]):
            if event["kind"] == "message":
                is_users, last, self._last = event["role"] == "user", self._last, event["text"]
                if "value" in event and _spells(last, event["text"]):
                    return None
                self._is_late = not is_users and (self._is_late or "by" in event)
                return Line(f"{entry.run_id}.{event['path']}", is_users, event["text"], entry, self._is_late)
        is_woken = entry.kind == "finished" and entry.data.get("type") in ("sleep", "wait")
        self._is_late |= is_woken or entry.kind == "answer"
        return None


def _spells(text: str, value: str) -> bool:
    try:
        return bool(json.loads(text) == json.loads(value))
    except ValueError:
        return False


async def lines_of(service: Service, run: Run) -> list[Line]:
    reader = _Reader(service, run)
    return [line for entry in await service.store.entries(run.id) if (line := await reader.line(entry))]


async def caught_up(service: Service, run: Run) -> Run:
    """With the messages that are stored for it, and not yet in its journal."""
    if service.status(run) == "running" and (run.status == "waiting" or await service.store.answers(run.id)):
        await service.host.advance(run)
    return await find_run(service.store, run.id)


async def news_of(service: Service, session: str) -> list[Line]:
    """What was said after a wait, since the user last spoke."""
    runs = await service.runs(_LATEST_RUNS, session=session)
    runs = [run for run in reversed(runs) if run.parent is None and run.updated_at >= runs[0].created_at]
    lines = sorted([line for run in runs for line in await lines_of(service, run)], key=lambda x: x.entry.at)
    spoke = max((place for place, line in enumerate(lines) if line.is_users), default=0)
    return [line for line in lines[spoke:] if line.is_late]


async def questions_of(service: Service, session: str) -> list[Request]:
    return [r for r in await service.store.inbox(app=service.app, session=session) if r.for_user]


async def question_in(service: Service, session: str, shown: str) -> str | None:
    """The open one with which an assistant's message ends. The longer title is the one that it has."""
    found = [q for q in await questions_of(service, session) if squashed(shown).endswith(squashed(q.title))]
    return max(found, key=lambda question: len(question.title)).id if found else None


async def run_with_key(service: Service, user: str, key: str) -> Run | None:
    run = await service.run(await service.store.keyed(service.app, dumps({"user": user, "key": key})))
    return await service.whole(run) if run and run.parent else run


class Turn:
    """One message of a user and the reply to it: a run's journal from the entry `after`, until it rests."""

    def __init__(self, service: Service, run: Run, after: int) -> None:
        self.run, self.after = run, after
        self.is_overtaken = False  # the user has spoken again in this run
        self.is_replayed = False  # the user may take this old reply for a new one
        self._service = service

    @classmethod
    async def latest(cls, service: Service, run: Run) -> "Turn":
        run = await caught_up(service, run)
        spoken = [line.entry.seq - 1 for line in await lines_of(service, run) if line.is_users]
        return cls(service, run, max(spoken, default=0))

    @classmethod
    async def send(cls, service: Service, message: Message) -> "Turn":
        host, store, listening = service.host, service.store, {}
        assert message.user and message.key
        is_resent = await run_with_key(service, message.user, message.key) is not None
        for request in await store.inbox(app=host.app, session=message.session):
            if (request.for_user and message.may_answer) or request.kind == hand_over.KIND:
                listening[request.run_id] = await service.whole(await find_run(store, request.run_id))
        if not (listening or message.reply_to or message.files):  # an app may take JSON, and chats send text
            message = dataclasses.replace(message, input=host.fitted(message.input))
        try:
            run = await host.submit(message)
        except (Conflict, NotYours) as error:
            raise Refused(409, error) from None
        host.start(run)
        if not is_resent and (before := listening.get(run.id)):
            return cls(service, before, before.seq)
        return await cls.latest(service, await service.whole(run))

    async def pieces(self, drafts: bool) -> AsyncIterator[Piece]:
        """With `drafts`, as the model writes. A stream can take nothing back, so a retry is a new message."""
        service, reader = self._service, _Reader(self._service, self.run)
        sent: dict[str, str] = {}
        spoken, last_sent = 0, time.monotonic()
        with service.host.events(self.run.id) as events:
            async for batch in events:
                if service.closing:
                    raise Refused(503, "The server is stopping. Send the same request again, to go on.")
                for happened in batch.events:
                    if not isinstance(happened, Entry):
                        is_shown = happened.kind == "text" and happened.path in reader.transcript.writing
                        if drafts and is_shown and happened.seq > self.after:
                            name = f"{self.run.id}.{reader.transcript.key(happened.path)}"
                            sent[name] = sent.get(name, "") + happened.data["text"]
                            yield Piece(name, happened.data["text"])
                    elif (line := await reader.line(happened)) and happened.seq > self.after:
                        if (spoken := spoken + line.is_users) > 1:
                            self.is_overtaken = True
                            return
                        if not line.is_users and line.text.startswith(begun := sent.pop(line.id, "")):
                            yield Piece(line.id, line.text[len(begun) :])
                        elif not line.is_users and squashed(line.text) != squashed(begun):
                            yield Piece(f"{line.id}.{happened.seq}", line.text)
                if batch.run is not None and service.status(batch.run) != "running":
                    self.run = batch.run
                    return
                if time.monotonic() - last_sent > PING_SECONDS:
                    last_sent = time.monotonic()
                    yield Piece()
        raise CallboardError("The conversation has been deleted.")

    async def ending(self) -> list[Piece]:
        """What follows the pieces in a chat: a remark, and the open question. A failure is raised."""
        remark, question = await self.remark(), await self.question()
        if not self.is_overtaken and self._service.status(self.run) in ("failed", "stopped"):
            raise Refused(500, remark, headers={"x-should-retry": "false"})  # as OpenAI's SDK would
        again = [Piece(AGAIN, question.title)] if question else []
        return [Piece(f"{self.run.id}.remark{self.run.seq}", remark), *again]

    async def question(self) -> Request | None:
        """The one that the user's next message would answer, in whichever run of the session."""
        questions = [] if self.is_overtaken else await questions_of(self._service, self.run.session)
        return next((q for q in questions if q.run_id == questions[-1].run_id), None)

    async def remark(self) -> str:
        """Why there is neither an answer nor a question, if that is so. A reason may quote a prompt."""
        run, status = self.run, self._service.status(self.run)
        requests = [] if self.is_overtaken else await self._service.requests_of(run)
        has_reply = self.is_overtaken or status in ("done", "running") or any(r.for_user for r in requests)
        if has_reply and not self.is_replayed:
            return ""
        lines = await lines_of(self._service, run)
        language = int(any(line.is_users and has_chinese(line.text) for line in lines))
        if self.is_replayed:
            return _WORDS["replayed"][language]
        if any(request.kind == hand_over.KIND for request in requests):
            return _WORDS["hand_over"][language] if not lines or lines[-1].is_users else ""
        if status == "waiting":
            return _WORDS["staff" if requests else "waiting"][language]
        effects = await effects_of(self._service.store, run)
        made = [record.tool for record in effects if record.tries and record.status != "undone"]
        text = _WORDS["cancelled" if status == "cancelled" else "failed"][language].format(run=run.id)
        return text + _WORDS["made"][language].format(tools=", ".join(dict.fromkeys(made))) * bool(made)
