"""Taking in what people send. A message answers the session's open question, or becomes a new run."""

import contextlib
import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from callboard.agents.agent import Agent
from callboard.agents.inputs import text_and_files
from callboard.core import answers, artifacts
from callboard.core.budget import Budget
from callboard.core.errors import CallboardError
from callboard.core.execution import Services
from callboard.core.guardrail import screen_unstored
from callboard.core.nesting import refuse_deep
from callboard.core.node import Node
from callboard.core.pacing import Turnstile
from callboard.core.records import Answer, Artifact, Entry, Request, Run
from callboard.core.results import find_run
from callboard.core.values import as_text, jsonable, same
from callboard.drivers.base import Driver
from callboard.models import File
from callboard.sop import SOP

Files = list[tuple[Artifact, bytes]]


@dataclass(frozen=True)
class Intake:
    app: str
    root: Node
    budget: Budget
    services: Services
    driver: Driver
    _turnstile: Turnstile = field(default_factory=Turnstile)

    async def submit(
        self,
        input: Any,
        session: str | None,
        user: str | None,
        key: str | None,
        files: Iterable[artifacts.Attachment],
        patient: bool = True,
    ) -> Run:
        """With `patient`, wait for the session's running run: it may be about to ask what this answers."""
        for name, value in (("session", session), ("user", user), ("key", key)):
            if value is not None and not (isinstance(value, str) and value):
                raise CallboardError(f"The {name} must be text that is not empty, not {value!r}.")
        refuse_deep(input, "The input")
        store, now, attached = self.services.store, self.services.clock(), artifacts.attached(files)
        named = [artifact for artifact, _ in attached]
        procedure = self.root if named and isinstance(self.root, SOP) else None
        if named and isinstance(input, str) and procedure is None:
            input = artifacts.with_mentions(input, named)
        rewriters: list[str] = []
        if self.services.door:
            screened, rewriters = await screen_unstored(self.services.door, jsonable(input, "The input"))
            input = screened if rewriters else input
        remark = f"rewritten by {', '.join(rewriters)} before storing" if rewriters else None
        parts = jsonable(input, "The input") if session and isinstance(input, list | tuple | File) else input
        can_answer = isinstance(input, str) or (parts is not input and bool(text_and_files(parts)[1]))
        if procedure is not None and isinstance(parts, str):
            parts = artifacts.with_mentions(parts, named)
        lapsed: set[str] = set()
        while True:
            if key is not None and (run_id := await store.keyed(self.app, key)):
                return await find_run(store, run_id)
            if not (session and can_answer):
                break
            if question := await self._open_question(session):
                asking = await find_run(store, question.run_id)
                if question.deadline is not None and question.deadline <= now and question.id not in lapsed:
                    lapsed.add(question.id)
                    await self.driver.advance(asking)
                    continue
                await self._attach(asking, attached)
                if await store.answer(question.id, Answer(parts, now, user, remark), key):
                    return await find_run(store, asking.id)
            elif patient and (
                ahead := await store.runs(app=self.app, session=session, status="running", limit=1)
            ):
                await self.driver.wait_for_turn(ahead[0])
                patient = False
            else:
                break
        self.check_models(self.budget)
        if procedure is not None:
            input = procedure._with_files(procedure.bind((input,), {}), named)
        run_id = f"run_{secrets.token_hex(7)}"
        session = session or f"ses_{secrets.token_hex(7)}"
        run = Run(run_id, self.app, session, self.root.name, now, now, user, budget=self.budget)
        first = Entry(run_id, 1, "", "", "input", now, {"input": self._storable(input)})
        if rewriters:
            first.data["rewritten_by"] = rewriters
        await self._attach(run, attached)
        async with self._turnstile.passing():
            stored_id = await store.create(run, first, key)
        return run if stored_id == run_id else await find_run(store, stored_id)

    async def answer(self, request_id: str, value: Any, by: str | None, reason: str | None) -> Run:
        """Store an answer, and give the run that can now go on."""
        store, clock = self.services.store, self.services.clock
        request = await answers.find_open(store, request_id)
        refuse_deep(value, "The answer")
        run = await self.own(request.run_id)
        if request.deadline is not None and request.deadline <= clock():
            await self.driver.advance(run)  # the deadline holds, even if nothing was serving the store
            request = await answers.find_open(store, request_id)
        if request.for_user:
            value, _ = await screen_unstored(self.services.door, jsonable(value, "The answer"))
        answer = Answer(jsonable(value, "The answer"), clock(), by, reason)
        answers.check_answer(request, answer.value)
        while not await store.answer(request_id, answer):
            await answers.find_open(store, request_id)  # raises, saying who got there first
        return run

    async def own(self, run_id: str) -> Run:
        run = await find_run(self.services.store, run_id)
        if run.app != self.app:
            raise CallboardError(f"Run {run_id} belongs to the app {run.app!r}, and this is {self.app!r}.")
        return run

    def check_models(self, budget: Budget) -> None:
        """A missing model or price is the caller's mistake, so it is refused before anything is spent."""
        if isinstance(self.root, Agent):
            self.root._check_models(self.services.model, budget.cost is not None)

    async def _attach(self, run: Run, files: Files) -> None:
        for artifact, content in files:
            await self.services.store.put_artifact(run, artifact, content)

    async def _open_question(self, session: str) -> Request | None:
        """The one that the user was shown last: the first that the latest asking run put."""
        requests = await self.services.store.inbox(app=self.app, session=session)
        questions = [request for request in requests if request.for_user]
        return next((q for q in questions if q.run_id == questions[-1].run_id), None)

    def fitted(self, value: Any) -> Any:
        """For a table's cell: itself; or else text as the JSON that it spells, and a JSON value as text."""
        try:
            self._storable(value)
        except CallboardError:
            # Of text that spells an object, the useful error is the one about its fields.
            is_object = isinstance(value, str) and value.lstrip().startswith("{")
            with contextlib.suppress(ValueError, RecursionError, *(() if is_object else (CallboardError,))):
                other = json.loads(value) if isinstance(value, str) else as_text(value)
                self._storable(other)
                return other
            raise
        return value

    def _storable(self, input: Any) -> Any:
        bound = self.root.bind((input,), {})
        self.root.vet(bound)
        stored = jsonable(input, "The input")
        with contextlib.suppress(CallboardError):
            if same(bound, self.root.bind((stored,), {})):
                return stored
        raise CallboardError(
            f"The input cannot be stored, because it would not come back the same. Use plain JSON values, "
            f"or give {self.root.name} a precise type for it, such as a Pydantic model."
        )
