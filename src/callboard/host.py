"""An app at work: its root, services and driver. `Runner`, the web, the CLI and MCP all go through it."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from callboard.agents.agent import check_models
from callboard.answers import check_answer, check_voter, find_open, reassign, with_rest
from callboard.base.errors import CallboardError, Conflict
from callboard.base.fields import sendable
from callboard.base.options import require
from callboard.base.results import check_keepable
from callboard.base.values import as_text, jsonable, native, refuse_deep, spells_too_many, zoned
from callboard.core.execution import Services
from callboard.core.function import Function
from callboard.core.node import Node
from callboard.drivers.base import GRACE_SECONDS, Driver, execute_plainly
from callboard.drivers.embedded import LEASE_SECONDS, EmbeddedDriver
from callboard.events import Events, Feed
from callboard.intake import Intake, Message, storable
from callboard.journal.budget import Budget
from callboard.journal.records import LOANS, Answer, Lease, Request, Run
from callboard.journal.store import Store
from callboard.journal.views import find_run
from callboard.models import Model
from callboard.models.base import close_connections
from callboard.outline.parts import walk_all
from callboard.policies.conversation import consent, hand_over
from callboard.policies.effects.ledger import late_outcomes
from callboard.policies.guardrails import Guardrail, guardrails_of, screen_unstored
from callboard.policies.keeping import Keeper
from callboard.policies.notices import Notice, Notifying
from callboard.policies.pipeline import LAYERS, Lent
from callboard.policies.unstored import kinds_redacted, screen_answer, screen_name
from callboard.sop.cases import CaseAccess, accept_event
from callboard.stores.paging import each_run
from callboard.tools import attachments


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
        check_keepable(root.output_type, root.name)
        self.root, self.store, self.now = root, store, clock
        self.app = app or root.name
        self.budget = budget or Budget()
        self.feed = Feed(store)
        self.services = Services(
            store,
            deps,
            model,
            clock,
            layers=tuple(LAYERS),
            before_storing=_before_storing(root),
            lent=Lent,
            functions=functools.cache(
                lambda: [node for node, _ in walk_all(root) if isinstance(node, Function)]
            ),
            observers=[self.feed.observe],
        )
        if kinds := kinds_redacted(self.services.before_storing):  # for commands that lack the app's code
            self.services.observers.append(lambda execution: execution.run.learn(redacts=kinds))
        if notify is not None:
            self.services.observers.append(functools.partial(Notifying, notify))
        self.keeper = Keeper()
        self.driver = _open_driver(self.services, root, self.keeper, temporal, lease_seconds)
        self.case_access = CaseAccess(store, clock, self.advance)

    async def submit(self, message: Message) -> Run:
        """Store a message, and give the run that has it."""
        if message.files and self.services.before_storing:
            message = dataclasses.replace(message, files=await self._renamed(message.files))
        intake = Intake(message, self.driver, self.app)
        return await intake.submit(self.budget, lambda: self.check_models(self.budget))

    async def _renamed(self, files: Iterable[attachments.Attachment]) -> list[tuple[str, bytes]]:
        guardrails, attached = self.services.before_storing, attachments.attached(files)
        return [(await screen_name(guardrails, file.name), content) for file, content in attached]

    async def answer(self, request_id: str, value: Any, by: str | None, reason: str | None) -> Run:
        """Store an answer, and give the run that can now go on."""
        store, clock = self.store, self.now
        refuse_deep(value, "The answer")
        value = sendable(native(value), "The answer")
        request, run = await self._caught_up(request_id)
        if request.kind == consent.KIND:
            raise CallboardError(
                f"Request {request_id} is the user's to confirm, with a message of their own "
                f"in session {run.session}."
            )
        await check_voter(store, request, by)
        value = await screen_answer(self.services.before_storing, request, value)
        check_answer(request, jsonable(value, "The answer"))
        # It is checked as plain JSON, and stored with its zones.
        value = with_rest(request, zoned(value, "The answer"))
        answer = Answer(value, clock(), by, await self.unstored(reason))
        while not await store.answer(request_id, answer):
            await find_open(store, request_id)  # raises, saying who got there first
        return run

    async def reassign(self, request_id: str, assignee: str, by: str | None, reason: str | None) -> Run:
        """Pass a request on, and give its run, which is then due to tell the new assignee."""
        _, run = await self._caught_up(request_id)
        await reassign(self.driver, run, request_id, assignee, by, await self.unstored(reason))
        return run

    async def _caught_up(self, request_id: str) -> tuple[Request, Run]:
        """A request that is still open after whatever was due, even if nothing was serving the store."""
        request = await find_open(self.store, request_id)
        run = await self.own(request.run_id)
        # A case's timer may be due, or an earlier vote may have settled it.
        is_behind = (run.cases or request.votes) and run.status == "waiting" and self.driver.is_due(run)
        if is_behind or (request.deadline is not None and request.deadline <= self.now()):
            await self.driver.advance(run)
            request = await find_open(self.store, request_id)
        return request, run

    async def say(self, request: Request, text: str, by: str) -> Run:
        """Store what a member of staff says in a hand-over, and give the run that is to record it."""
        for name, value in (("The text", text), ("by=", by)):
            if not (isinstance(value, str) and value.strip()):
                raise CallboardError(f"{name} must be text that is not empty, not {value!r}.")
        run = await self.own(request.run_id)
        if request.deadline is not None and request.deadline <= self.now():
            await self.driver.advance(run)
        if not await self.store.post(
            run.id, {"for": request.id, "text": await self.unstored(text), "by": by}
        ):
            raise Conflict(f"The hand-over of session {run.session} has ended, so the message was not sent.")
        return run

    async def hand_over_of(self, session: str) -> Request:
        for request in await self.store.inbox(app=self.app, session=session):
            if request.kind == hand_over.KIND:
                return request
        raise Conflict(f"Session {session!r} is not handed over to a person. The inbox lists those that are.")

    async def release_held(self, run: Run) -> None:
        """After a hand-over, advance the session's other runs that waited for it."""
        for other in await hand_over.release_held(self.store, run, self.now()):
            await self.advance(other)

    async def send(
        self,
        run: Run,
        event: str,
        fields: Mapping[str, Any] | None,
        files: Iterable[attachments.Attachment],
        **details: Any,
    ) -> None:
        """Store an event for a case, with its `id`, `by`, `reason`, `path`, `move` and `sender`."""
        fields = sendable(fields, "The event's fields")
        attached = attachments.attached(await self._renamed(files) if self.services.before_storing else files)
        if fields and self.services.before_storing:
            fields = await self.unstored(jsonable(fields, "The event's fields"))
        details["reason"] = await self.unstored(details.get("reason"))
        await accept_event(self.case_access, run, event, fields, files=attached, **details)

    async def instruct(self, run: Run, text: str) -> None:
        if not isinstance(text, str) or not text.strip():
            raise CallboardError("An instruction must be text that is not empty.")
        if not await self.store.post(run.id, {"instruction": await self.unstored(text)}):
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
        reason = await self.unstored(reason)
        order = _cancel_order(run, undo, by, reason)
        await self.driver.cancel(run, run.child_ids, order)
        if hand_over.HANDED_OVER in await self.store.state(run.app, run.session):
            await self.release_held(run)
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

    async def answer_all(
        self,
        request_id: str,
        value: Any,
        by: str | None,
        reason: str | None,
        may: Callable[[Request, Run], bool] = lambda request, run: True,
    ) -> list[Run]:
        """Store an answer for a `diverged` request and each that says the same and `may` take it."""
        request = await find_open(self.store, request_id)
        if request.kind != "diverged" or isinstance(value, dict):
            raise CallboardError(
                f"Only a choice about changed code can go to many runs. Answer {request_id} by itself."
            )
        runs = {request.run_id: await self.answer(request_id, value, by, reason)}
        answer = Answer(value, self.now(), by, await self.unstored(reason))
        for other in await self.store.inbox(app=self.app):
            if (other.kind, other.title) == (request.kind, request.title):
                run = await find_run(self.store, other.run_id)
                if may(other, run) and await self.store.answer(other.id, answer):
                    runs[run.id] = run
        return list(runs.values())

    async def close(self) -> None:
        await self.driver.close()
        await self.keeper.close()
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

    async def unstored(self, value: Any) -> Any:
        """What someone has typed, as it may be stored."""
        return value if value is None else (await screen_unstored(self.services.before_storing, value))[0]

    def fitted(self, value: Any) -> Any:
        """For a table's cell: itself; or else text as the JSON that it spells, and a JSON value as text."""
        try:
            storable(self.root, value)
        except CallboardError:
            if isinstance(value, str) and spells_too_many(value):
                raise
            # Of text that spells an object, the useful error is the one about its fields.
            is_object = isinstance(value, str) and value.lstrip().startswith("{")
            with contextlib.suppress(ValueError, RecursionError, *(() if is_object else (CallboardError,))):
                other = json.loads(value) if isinstance(value, str) else as_text(value)
                storable(self.root, other)
                return other
            raise
        return value


def _has_raised(request: Request) -> bool:
    return request.kind == "unknown_outcome" and "error" in request.payload


def _open_driver(
    services: Services, root: Node, keeper: Keeper, temporal: Any, lease_seconds: float
) -> Driver:
    """With `_execute_here`, the only way into the cluster's code. Most processes never import it."""
    if temporal is None:
        return EmbeddedDriver(services, root, functools.partial(_execute_here, keeper=keeper), lease_seconds)
    require("cluster", "temporalio")
    from callboard.cluster.driver import TemporalDriver

    return TemporalDriver(services, root, temporal)


async def _execute_here(driver: Driver, lease: Lease, run: Run, keeper: Keeper | None = None) -> None:
    """A run that a cluster has begun to spread can still be finished without one."""
    if run.parent is None and LOANS not in run.meters:
        if keeper is None:
            return await execute_plainly(driver, lease, run)
        execute = functools.partial(driver.execute, root=driver.root, lease=lease)
        return await keeper.execute(driver.services, lease, run, execute)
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
    await hand_over.release_held(store, run, time.time())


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


def _before_storing(root: Node) -> tuple[Guardrail, ...]:
    """Of the whole app, since it is not known yet which of its parts a message will reach."""
    nodes = walk_all(root, mentioned=True) if Guardrail.has_any_before_storing else ()  # it reads source code
    return tuple(dict.fromkeys(g for node, _ in nodes for g in guardrails_of(node) if g.before_storing))
