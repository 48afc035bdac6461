"""An app at work: its root, services and driver. `Runner`, the web, the CLI and MCP all go through it."""

import asyncio
import contextlib
import functools
import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from callboard.agents.agent import check_models
from callboard.agents.thread import text_and_files
from callboard.answers import check_answer, find_open
from callboard.base.errors import CallboardError
from callboard.base.options import require
from callboard.base.values import as_text, jsonable, refuse_deep, same
from callboard.core.execution import Services
from callboard.core.function import Function
from callboard.core.node import Node
from callboard.core.notices import Notice
from callboard.drivers.base import GRACE_SECONDS, Driver, execute_plainly
from callboard.drivers.embedded import LEASE_SECONDS, EmbeddedDriver
from callboard.events import Events, Feed
from callboard.journal.budget import Budget
from callboard.journal.entries import Entry
from callboard.journal.records import LOANS, Answer, Artifact, Lease, Request, Run
from callboard.journal.store import Store
from callboard.journal.views import find_run
from callboard.models import File, Model
from callboard.models.base import close_connections
from callboard.outline.parts import walk_all
from callboard.policies.effects.ledger import late_outcomes
from callboard.policies.effects.undo import Undoing
from callboard.policies.guardrails import Guardrail, guardrails_of, screen_unstored
from callboard.policies.pipeline import LAYERS
from callboard.sop.cases import CaseAccess, accept_event
from callboard.stores.paging import each_run
from callboard.tools import attachments

Files = list[tuple[Artifact, bytes]]


@runtime_checkable
class TakesFiles(Protocol):
    """A root whose input has places for files. Any other finds them named in its message."""

    def with_files(self, input: Any, files: Sequence[Artifact]) -> Any: ...


class Host:
    def __init__(
        self,
        root: Node,
        store: Store,
        *,
        app: str | None = None,
        budget: Budget | None = None,
        deps: Any = None,
        model: Model | None = None,
        notify: Callable[[Notice], Any] | None = None,
        temporal: Any = None,
        clock: Callable[[], float] = time.time,
        lease_seconds: float = LEASE_SECONDS,
    ) -> None:
        """Nothing is contacted until it is first needed. A cluster keeps its own `lease_seconds`."""
        self.root, self.store, self.now = root, store, clock
        self.app = app or root.name
        self.budget = budget or Budget()
        self.feed = Feed(store)
        before_storing = tuple(dict.fromkeys(g for g in _guardrails_in(root) if g.before_storing))
        self.services = Services(
            store,
            deps,
            model,
            clock,
            layers=tuple(LAYERS),
            before_storing=before_storing,
            undo=Undoing(),
            functions=functools.cache(
                lambda: [node for node, _ in walk_all(root) if isinstance(node, Function)]
            ),
            notify=notify,
            observers=[self.feed.observe],
        )
        self.driver = _open_driver(self.services, root, temporal, lease_seconds)
        self.case_access = CaseAccess(store, clock, self.advance)

    async def submit(
        self,
        input: Any,
        session: str | None = None,
        user: str | None = None,
        key: str | None = None,
        files: Iterable[attachments.Attachment] = (),
        patient: bool = True,
    ) -> Run:
        """Store a message, as the answer to the session's open question or as a new run, and give that run.

        With `patient`, wait for the session's running run: it may be about to ask what this answers.
        """
        for name, value in (("session", session), ("user", user), ("key", key)):
            if value is not None and not (isinstance(value, str) and value):
                raise CallboardError(f"The {name} must be text that is not empty, not {value!r}.")
        refuse_deep(input, "The input")
        store, now, attached = self.store, self.now(), attachments.attached(files)
        named = [artifact for artifact, _ in attached]
        taker = self.root if named and isinstance(self.root, TakesFiles) else None
        if named and isinstance(input, str) and taker is None:
            input = attachments.with_mentions(input, named)
        rewriters: list[str] = []
        if self.services.before_storing:
            screened, rewriters = await screen_unstored(
                self.services.before_storing, jsonable(input, "The input")
            )
            input = screened if rewriters else input
        remark = f"rewritten by {', '.join(rewriters)} before storing" if rewriters else None
        parts = jsonable(input, "The input") if session and isinstance(input, list | tuple | File) else input
        can_answer = isinstance(input, str) or (parts is not input and bool(text_and_files(parts)[1]))
        if taker is not None and isinstance(parts, str):
            parts = attachments.with_mentions(parts, named)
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
        if taker is not None:
            input = taker.with_files(self.root.bind((input,), {}), named)
        run_id = f"run_{secrets.token_hex(7)}"
        session = session or f"ses_{secrets.token_hex(7)}"
        run = Run(run_id, self.app, session, self.root.name, now, now, user, budget=self.budget)
        first = Entry(run_id, 1, "", "", "input", now, {"input": self._storable(input)})
        if rewriters:
            first.data["rewritten_by"] = rewriters
        await self._attach(run, attached)
        stored_id = await store.create(run, first, key)
        return run if stored_id == run_id else await find_run(store, stored_id)

    async def answer(self, request_id: str, value: Any, by: str | None, reason: str | None) -> Run:
        """Store an answer, and give the run that can now go on."""
        store, clock = self.store, self.now
        request = await find_open(store, request_id)
        refuse_deep(value, "The answer")
        run = await self.own(request.run_id)
        if request.deadline is not None and request.deadline <= clock():
            await self.driver.advance(run)  # the deadline holds, even if nothing was serving the store
            request = await find_open(store, request_id)
        if request.for_user:
            value, _ = await screen_unstored(self.services.before_storing, jsonable(value, "The answer"))
        answer = Answer(jsonable(value, "The answer"), clock(), by, reason)
        check_answer(request, answer.value)
        while not await store.answer(request_id, answer):
            await find_open(store, request_id)  # raises, saying who got there first
        return run

    async def send(
        self,
        run: Run,
        event: str,
        fields: Mapping[str, Any] | None,
        files: Iterable[attachments.Attachment],
        **details: Any,
    ) -> None:
        """Store an event for a case. The details are its `id`, `by`, `reason`, `path` and `move`."""
        attached = attachments.attached(files)
        if fields and self.services.before_storing:
            fields, _ = await screen_unstored(
                self.services.before_storing, jsonable(fields, "The event's fields")
            )
        await accept_event(self.case_access, run, event, fields, files=attached, **details)

    async def instruct(self, run: Run, text: str) -> None:
        if not isinstance(text, str) or not text.strip():
            raise CallboardError("An instruction must be text that is not empty.")
        text, _ = await screen_unstored(self.services.before_storing, text)
        if not await self.store.post(run.id, {"instruction": text}):
            raise CallboardError(f"Run {run.id} has ended. Send the instruction as a new message.")

    def advance(
        self, run: Run, *, streamed: bool = False, resume: bool = False, budget: Budget | None = None
    ) -> asyncio.Task[Any]:
        """See `Driver.advance`."""
        return self.driver.advance(run, streamed=streamed, resume=resume, budget=budget)

    def start(self, run: Run) -> None:
        """Advance a run in the background."""
        self.driver.start(run)

    async def resume_later(self, run: Run) -> None:
        """Once this returns, the run is resumed even if this process dies."""
        if run.status != "running":
            await self.driver.make_due(run)
        self.start(run)

    async def cancel(
        self, run: Run, *, undo: bool = False, by: str | None = None, reason: str | None = None
    ) -> None:
        if reason is not None:
            reason, _ = await screen_unstored(self.services.before_storing, reason)
        order = _cancel_order(run, undo, by, reason)
        await self.driver.cancel(run, run.child_ids, order)
        if undo:  # the run may have ended before it saw the order
            run = await find_run(self.store, run.id)
            if run.status not in ("running", "waiting") and run.root not in run.facts.get("undone", {}):
                await self.driver.cancel(run, (), _cancel_order(run, undo, by, reason))

    async def retry_failed(self, run: Run, by: str | None = None) -> bool:
        """Answer "retry" for each function that raised. Gives whether there was one."""
        requests = [r for asker in (run.id, *run.child_ids) for r in await self.store.inbox(run_id=asker)]
        raised = list(filter(_has_raised, requests))
        for request in raised:
            await self.store.answer(request.id, Answer("retry", self.now(), by, "Resumed with retry."))
        for run_id in dict.fromkeys(request.run_id for request in raised):
            await self.advance(await find_run(self.store, run_id))
        return bool(raised)

    async def failed_runs(self) -> list[str]:
        """With those that were resumed since, and wait on a function that raised. Oldest first."""
        askers = {request.run_id for request in await self.store.inbox(app=self.app) if _has_raised(request)}
        runs = [run async for run in each_run(self.store, self.app, status="failed")]
        runs += [await find_run(self.store, run_id) for run_id in askers]
        return list(dict.fromkeys(run.parent or run.id for run in sorted(runs, key=lambda r: r.created_at)))

    async def answer_all(self, request_id: str, value: Any, by: str | None, reason: str | None) -> list[Run]:
        """Store an answer for a `diverged` request and all that say the same, and give their runs."""
        request = await find_open(self.store, request_id)
        if request.kind != "diverged" or isinstance(value, dict):
            raise CallboardError(
                f"Only a choice about changed code can go to many runs. Answer {request_id} by itself."
            )
        runs = {request.run_id: await self.answer(request_id, value, by, reason)}
        for other in await self.store.inbox(app=self.app):
            is_alike = (other.kind, other.title) == (request.kind, request.title)
            if is_alike and await self.store.answer(other.id, Answer(value, self.now(), by, reason)):
                runs[other.run_id] = await find_run(self.store, other.run_id)
        return list(runs.values())

    async def close(self) -> None:
        await self.driver.close()
        await late_outcomes(self.store, GRACE_SECONDS)
        await close_connections()
        await self.store.close()

    def events(self, run_id: str, after: int = 0) -> contextlib.AbstractContextManager[Events]:
        """A run's events past the entry `after`. Enter it before the run is advanced, to miss no text."""
        return self.feed.events(run_id, after)

    async def own(self, run_id: str) -> Run:
        run = await find_run(self.store, run_id)
        if run.app != self.app:
            raise CallboardError(f"Run {run_id} belongs to the app {run.app!r}, and this is {self.app!r}.")
        return run

    def check_models(self, budget: Budget) -> None:
        """A missing model or price is the caller's mistake, so it is refused before anything is spent."""
        check_models(self.root, self.services.model, budget.cost is not None)

    async def _attach(self, run: Run, files: Files) -> None:
        for artifact, content in files:
            await self.store.put_artifact(run, artifact, content)

    async def _open_question(self, session: str) -> Request | None:
        """The one that the user was shown last: the first that the latest asking run put."""
        requests = await self.store.inbox(app=self.app, session=session)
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


def _has_raised(request: Request) -> bool:
    return request.kind == "unknown_outcome" and "error" in request.payload


def _open_driver(services: Services, root: Node, temporal: Any, lease_seconds: float) -> Driver:
    """With `_execute_here`, the only way into the cluster's code. Most processes never import it."""
    if temporal is None:
        return EmbeddedDriver(services, root, _execute_here, lease_seconds)
    require("cluster", "temporalio")
    from callboard.cluster.driver import TemporalDriver

    return TemporalDriver(services, root, temporal)


async def _execute_here(driver: Driver, lease: Lease, run: Run) -> None:
    """A run that a cluster has begun to spread can still be finished without one."""
    if run.parent is None and LOANS not in run.meters:
        return await execute_plainly(driver, lease, run)
    from callboard.cluster.parent import execute_in_family

    await execute_in_family(driver, lease, run, spreads=False)


async def cancel_without_code(
    store: Store, run: Run, *, undo: bool = False, by: str | None = None, reason: str | None = None
) -> None:
    """Undoing takes the app's code, so that is left for whichever process serves it."""
    order = _cancel_order(run, undo, by, reason)
    if undo or any(body.get("cancel", {}).get("undo") for body in await store.mail(run.id)):
        await store.cancel(run.id, order)
    else:
        await EmbeddedDriver(Services(store), None, _execute_here).cancel(run, run.child_ids, order)


def _cancel_order(run: Run, undo: bool, by: str | None, reason: str | None) -> dict[str, Any] | None:
    for name, text in (("by", by), ("reason", reason)):
        if text is not None and not isinstance(text, str):
            raise CallboardError(f"{name}= takes text, not {text!r}.")
    if undo and run.status == "done":
        raise CallboardError(
            f"Run {run.id} is done, so it cannot be cancelled, and nothing was undone. "
            "Take its effects back in a run of their own."
        )
    if undo and run.parent:
        raise CallboardError(f"Run {run.id} is only a part of {run.parent}. Cancel that run with undo.")
    return {
        key: value for key, value in {"undo": bool(undo), "by": by, "reason": reason}.items() if value
    } or None


def _guardrails_in(node: Node) -> Iterator[Guardrail]:
    """Of a whole team, since it is not known yet which of its agents a message will reach."""
    yield from guardrails_of(node)
    for part in node.parts():
        yield from _guardrails_in(part)
