"""A message on its way in: whose it is, whether it was sent before, and whether it answers a question."""

import base64
import contextlib
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from callboard.agents.thread import text_and_files
from callboard.base.annotations import converts
from callboard.base.errors import CallboardError, Conflict, NotYours
from callboard.base.fields import rewritten, sendable
from callboard.base.results import beside, is_of_tables, reads_back, revived
from callboard.base.values import dumps, jsonable, models_in, native, refuse_deep, same, zoned
from callboard.core.node import Node
from callboard.drivers.base import Driver
from callboard.journal.budget import Budget
from callboard.journal.entries import Data, Entry
from callboard.journal.records import Answer, Artifact, Request, Run
from callboard.journal.views import find_run
from callboard.models import File
from callboard.policies.arguments import complete, with_generated
from callboard.policies.conversation import consent, hand_over
from callboard.policies.conversation.assent import is_yes
from callboard.policies.guardrails import screen_unstored
from callboard.tools import attachments

_UNREAD = object()


@runtime_checkable
class TakesFiles(Protocol):
    """A root whose input has places for files. Any other finds them named in its message."""

    def with_files(self, input: Any, files: Sequence[Artifact]) -> Any: ...


@dataclass(frozen=True)
class Message:
    input: Any
    session: str | None = None
    user: str | None = None
    key: str | None = None
    files: Iterable[attachments.Attachment] = ()
    reply_to: str | None = None  # the question that it answers
    by: str | None = None  # a member of staff who writes in the user's session
    may_answer: bool = True  # not where the user may not have been shown the open question
    may_consent: bool = True  # not where a model may have written it


class Intake:
    """Stores one message: for a person who has the session, as an answer, or as a new run."""

    def __init__(self, message: Message, driver: Driver, app: str) -> None:
        for name in ("session", "user", "key", "reply_to"):
            if (value := getattr(message, name)) is not None and not (isinstance(value, str) and value):
                raise CallboardError(f"The {name} must be text that is not empty, not {value!r}.")
        refuse_deep(message.input, "The input")
        assert driver.root is not None
        self._message, self._driver, self._app = message, driver, app
        self._root, self._store, self._now = driver.root, driver.store, driver.services.clock()
        self._files = attachments.attached(message.files)
        self._named = [artifact for artifact, _ in self._files]
        self._taker = self._root if self._named and isinstance(self._root, TakesFiles) else None
        self._input, self._rewriters = native(message.input), list[str]()
        self._hand_over: Request | None = None
        self._key: str | None = None  # as the store has it

    async def submit(self, budget: Budget, check: Callable[[], None]) -> Run:
        """Give the run that has the message. `check` may refuse a new one."""
        # Before anything else is awaited: a message answers only a question that was there when it was sent.
        question = await self._question()
        await self._screen()
        if run := await self._sent_before():
            return run
        # If it is not taken, a twin with the same key may just have been.
        if (question or self._hand_over) and (
            run := await self._deliver(question) or await self._sent_before()
        ):
            return run
        if reply_to := self._message.reply_to:
            raise Conflict(f"{reply_to} is not an open question to this user, so the message was not taken.")
        check()
        return await self._create(budget)

    async def _question(self) -> Request | None:
        """The one that is named, or that was shown last: the first that the latest asking run put."""
        message = self._message
        if message.reply_to is not None:
            request, status = await self._store.request(message.reply_to) or (None, "")
            run = request and await self._store.run(request.run_id)
            is_theirs = (
                run
                and (run.app, run.user) == (self._app, message.user)
                and message.session in (None, run.session)
            )
            return request if request and request.for_user and status == "open" and is_theirs else None
        requests = await self._store.inbox(app=self._app, session=message.session) if message.session else []
        questions = [request for request in requests if request.for_user and message.may_answer]
        self._hand_over = next((request for request in requests if request.kind == hand_over.KIND), None)
        return next((q for q in questions if q.run_id == questions[-1].run_id), None)

    async def _deliver(self, question: Request | None) -> Run | None:
        """To the person who has the conversation, or as the question's answer. None if neither takes it."""
        for request in (self._hand_over, None if self._message.by else question):
            if request is None or self._as_answer() is None:
                continue
            run = await find_run(self._store, request.run_id)
            self._check_owner(run)
            if request.deadline is not None and request.deadline <= self._now:
                await self._driver.advance(run)  # the deadline holds, even if nothing was serving the store
            await self._attach(run)
            if await (self._answer(request, run) if request.for_user else self._pass_on(request)):
                return await find_run(self._store, run.id)
        return None

    async def _pass_on(self, request: Request) -> bool:
        text, files = text_and_files(self._as_answer())
        for file in (File(**fields) for fields in files):
            self._files = attachments.attached([(file.name or "file", base64.b64decode(file.data))])
            await self._attach(await find_run(self._store, request.run_id))
            text = attachments.with_mentions(text, [self._files[0][0]])
        return await self._store.post(
            request.run_id, {"for": request.id, "text": text, "by": self._message.by}, self._key
        )

    async def _screen(self) -> None:
        if self._named and isinstance(self._input, str) and self._taker is None:
            self._input = attachments.with_mentions(self._input, self._named)
        if guardrails := self._driver.services.before_storing:
            screened, self._rewriters = await screen_unstored(guardrails, jsonable(self._input, "The input"))
            if self._rewriters:
                self._input = rewritten(self._input, screened, lambda value: jsonable(value, "The input"))

    def _as_answer(self) -> Any:
        """None unless it is text, or has files in it."""
        if isinstance(self._input, str):
            return attachments.with_mentions(self._input, self._named if self._taker else ())
        parts = jsonable(self._input, "The input") if isinstance(self._input, list | tuple | File) else None
        return parts if text_and_files(parts)[1] else None

    def _as_input(self) -> Data:
        given = self._input
        if self._taker is not None:
            given = self._taker.with_files(self._root.bind((given,), {}), self._named)
        # What a model leaves out of its JSON has not passed the guardrails that come before storing.
        return storable(self._root, given, as_json=bool(self._driver.services.before_storing))

    async def _sent_before(self) -> Run | None:
        """The run that has this user's key. Nobody else's counts, and the same key must say the same."""
        message = self._message
        if message.key is None:
            return None
        # A key is stored with its user, where it has one. Format 1 stored them all bare.
        own = dumps({"user": message.user, "key": message.key})
        self._key = message.key if message.user is None and not message.key.startswith("{") else own
        for key in (own, message.key):
            if (run_id := await self._store.keyed(self._app, key)) and (run := await self._store.run(run_id)):
                if run.user != message.user:
                    self._key = own
                elif message.session in (None, run.session) and await self._is_in(run):
                    return run
                else:
                    raise Conflict(
                        f"The key {message.key!r} was already used for another input or session, "
                        f"in run {run.id}. Give each message a key of its own."
                    )
        return None

    async def _is_in(self, run: Run) -> bool:
        if self._input is None and not self._files:
            return True
        [first] = await self._store.entries(run.id, "", limit=1)
        with contextlib.suppress(CallboardError):
            forms = (
                [self._as_input()["input"]]
                if self._taker
                else [form(self._input, "The input") for form in (jsonable, zoned)]
            )
            if first.data["input"] in forms:
                return True
        pending = [answer.value for answer in (await self._store.answers(run.id)).values()]
        taken = [e.data["value"] for e in await self._store.entries(run.id) if e.kind == "answer"]
        mailed = [body.get("text") for body in await self._store.mail(run.id)]
        return (answer := self._as_answer()) is not None and answer in (*pending, *taken, *mailed)

    def _check_owner(self, run: Run) -> None:
        if run.user != self._message.user:
            raise NotYours.session(run.session, self._message.user)

    async def _answer(self, question: Request, asking: Run) -> bool:
        message, value = self._message, self._as_answer()
        remark = f"rewritten by {', '.join(self._rewriters)} before storing" if self._rewriters else None
        if question.kind == consent.KIND:
            if not message.may_consent and isinstance(value, str) and is_yes(value, question.title):
                raise CallboardError(f"Only the user can confirm this, in the app itself: {question.title}")
            if not message.reply_to and (told := await consent.said_after(self._store, asking, question)):
                remark = consent.OVERTAKEN + told
        return await self._store.answer(
            question.id, Answer(value, self._now, message.user, remark), self._key
        )

    async def _create(self, budget: Budget) -> Run:
        message, now, run_id = self._message, self._now, f"run_{secrets.token_hex(7)}"
        session = message.session or f"ses_{secrets.token_hex(7)}"
        run = Run(run_id, self._app, session, self._root.name, now, now, message.user, budget=budget)
        first = Entry(run_id, 1, "", "", "input", now, self._as_input())
        if self._rewriters:
            first.data["rewritten_by"] = self._rewriters
        if message.by:
            first.data["by"] = run.facts["by"] = message.by
        if self._files and message.session:  # or they would be left in someone else's session
            for latest in await self._store.runs(app=self._app, session=session, limit=1):
                self._check_owner(latest)
        await self._attach(run)
        while await self._store.create(run, first, self._key, named=message.session is not None) != run_id:
            if earlier := await self._sent_before():
                return earlier
        return run

    async def _attach(self, run: Run) -> None:
        for artifact, content in self._files:
            await self._store.put_artifact(run, artifact, content)


def storable(root: Node, input: Any, as_json: bool = False) -> Data:
    """What a new run's first entry has of its input, provided that the root takes it."""
    bound = root.bind((input,), {})
    root.vet(bound)

    def read(stored: Any) -> Any:
        with contextlib.suppress(Exception):  # a validator may raise anything on what it has converted
            return root.bind((stored,), {})
        return _UNREAD

    def exactly(value: Any) -> Data | None:
        exact = None if as_json and list(models_in(input)) else beside(value, stored)
        is_same = exact and same(bound, read(revived(stored, exact, root.input_types)))
        return {"input": stored, "exact": exact} if is_same else None

    for form in (jsonable, zoned):
        if same(bound, again := read(stored := form(input, "The input"))):
            return {"input": stored}
        if again is not _UNREAD and same(bound, with_generated(root, again, complete(root, bound))):
            return exactly(root.unbind(bound)) or {"input": stored}  # or each replay would generate them anew
    is_table = isinstance(input, dict | list) and is_of_tables(beside(input, None))
    is_wanted = is_table or converts(root.input_types) or not reads_back(input)
    if is_wanted and (data := exactly(input)):
        return data
    sendable(input, "The input")  # it may say more of what is wrong
    raise CallboardError(
        f"The input cannot be stored, because it would not come back the same. Use plain JSON values, "
        f"or give {root.name} a precise type for it, such as a Pydantic model."
    )
