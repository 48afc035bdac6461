"""A message on its way in: whose it is, whether it was sent before, and whether it answers a question."""

import contextlib
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from callboard.agents.thread import text_and_files
from callboard.base.errors import CallboardError, Conflict, NotYours
from callboard.base.values import dumps, jsonable, refuse_deep, same
from callboard.core.node import Node
from callboard.drivers.base import Driver
from callboard.journal.budget import Budget
from callboard.journal.entries import Entry
from callboard.journal.records import Answer, Artifact, Request, Run
from callboard.journal.views import find_run
from callboard.models import File
from callboard.policies.arguments import complete, with_generated
from callboard.policies.guardrails import screen_unstored
from callboard.tools import attachments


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
    by: str | None = None  # a member of staff who writes in the user's session


class Intake:
    """Stores one message, as the answer to its session's open question or as a new run."""

    def __init__(self, message: Message, driver: Driver, app: str) -> None:
        for name in ("session", "user", "key"):
            if (value := getattr(message, name)) is not None and not (isinstance(value, str) and value):
                raise CallboardError(f"The {name} must be text that is not empty, not {value!r}.")
        refuse_deep(message.input, "The input")
        assert driver.root is not None
        self._message, self._driver, self._app = message, driver, app
        self._root, self._store, self._now = driver.root, driver.store, driver.services.clock()
        self._files = attachments.attached(message.files)
        self._named = [artifact for artifact, _ in self._files]
        self._taker = self._root if self._named and isinstance(self._root, TakesFiles) else None
        self._input, self._rewriters = message.input, list[str]()
        self._key: str | None = None  # as the store has it

    async def submit(self, budget: Budget, check: Callable[[], None], patient: bool) -> Run:
        """Give the run that has the message. `check` may refuse a new one.

        With `patient`, wait for the session's running run: it may be about to ask what this answers.
        """
        store, session = self._store, self._message.session
        await self._screen()
        lapsed: set[str] = set()
        while not (earlier := await self._sent_before()):
            if not session or self._message.by or self._as_answer() is None:
                break
            if question := await self._open_question(session):
                asking = await find_run(store, question.run_id)
                self._check_owner(asking)
                if (
                    question.deadline is not None
                    and question.deadline <= self._now
                    and question.id not in lapsed
                ):
                    lapsed.add(question.id)
                    await self._driver.advance(asking)
                elif await self._answer(question, asking):
                    return await find_run(store, asking.id)
            elif patient and (
                ahead := await store.runs(app=self._app, session=session, status="running", limit=1)
            ):
                await self._driver.wait_for_turn(ahead[0])
                patient = False
            else:
                break
        if earlier:
            return earlier
        check()
        return await self._create(budget)

    async def _screen(self) -> None:
        if self._named and isinstance(self._input, str) and self._taker is None:
            self._input = attachments.with_mentions(self._input, self._named)
        if guardrails := self._driver.services.before_storing:
            screened, self._rewriters = await screen_unstored(guardrails, jsonable(self._input, "The input"))
            self._input = screened if self._rewriters else self._input

    def _as_answer(self) -> Any:
        """None unless it is text, or has files in it."""
        if isinstance(self._input, str):
            return attachments.with_mentions(self._input, self._named if self._taker else ())
        parts = jsonable(self._input, "The input") if isinstance(self._input, list | tuple | File) else None
        return parts if text_and_files(parts)[1] else None

    def _as_input(self) -> Any:
        given = self._input
        if self._taker is not None:
            given = self._taker.with_files(self._root.bind((given,), {}), self._named)
        return storable(self._root, given)

    async def _sent_before(self) -> Run | None:
        """The run that has this user's key. Nobody else's counts, and the same key must say the same."""
        message = self._message
        if message.key is None:
            return None
        # A key is stored with its user, where it has one. Format 1 stored them all bare.
        own = dumps({"user": message.user, "key": message.key})
        self._key = message.key if message.user is None else own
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
            if first.data["input"] == (
                self._as_input() if self._taker else jsonable(self._input, "The input")
            ):
                return True
        pending = [answer.value for answer in (await self._store.answers(run.id)).values()]
        taken = [e.data["value"] for e in await self._store.entries(run.id) if e.kind == "answer"]
        return (answer := self._as_answer()) is not None and answer in (*pending, *taken)

    def _check_owner(self, run: Run) -> None:
        if run.user != self._message.user:
            raise NotYours.session(run.session, self._message.user)

    async def _open_question(self, session: str) -> Request | None:
        """The one that the user was shown last: the first that the latest asking run put."""
        questions = [r for r in await self._store.inbox(app=self._app, session=session) if r.for_user]
        return next((q for q in questions if q.run_id == questions[-1].run_id), None)

    async def _answer(self, question: Request, asking: Run) -> bool:
        await self._attach(asking)
        remark = f"rewritten by {', '.join(self._rewriters)} before storing" if self._rewriters else None
        answer = Answer(self._as_answer(), self._now, self._message.user, remark)
        return await self._store.answer(question.id, answer, self._key)

    async def _create(self, budget: Budget) -> Run:
        message, now, run_id = self._message, self._now, f"run_{secrets.token_hex(7)}"
        session = message.session or f"ses_{secrets.token_hex(7)}"
        run = Run(run_id, self._app, session, self._root.name, now, now, message.user, budget=budget)
        first = Entry(run_id, 1, "", "", "input", now, {"input": self._as_input()})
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


def storable(root: Node, input: Any) -> Any:
    """The JSON form of a new run's input, provided that the root takes it."""
    bound = root.bind((input,), {})
    root.vet(bound)
    stored = jsonable(input, "The input")
    with contextlib.suppress(CallboardError):
        again = root.bind((stored,), {})
        if same(bound, again) or same(bound, with_generated(root, again, complete(root, bound))):
            return stored
    raise CallboardError(
        f"The input cannot be stored, because it would not come back the same. Use plain JSON values, "
        f"or give {root.name} a precise type for it, such as a Pydantic model."
    )
