"""The front door: a root node joined to a store and a driver."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import PydanticUserError, ValidationError

from callboard.agents.agent import Agent
from callboard.core import artifacts
from callboard.core.artifacts import Attachment
from callboard.core.budget import Budget, check_budget
from callboard.core.durations import Duration, seconds
from callboard.core.errors import CallboardError
from callboard.core.execution import Services
from callboard.core.guardrail import Guardrail, screen_unstored
from callboard.core.node import Node
from callboard.core.notices import Notice
from callboard.core.records import Artifact, Request, Run
from callboard.core.results import Result, RunEvent, find_run, result_of
from callboard.core.store import Removed
from callboard.core.supervision import Guardrails, Remedies, supervised
from callboard.core.sync import wait_for
from callboard.core.values import decode, jsonable
from callboard.drivers import open_driver
from callboard.drivers.base import report_failure
from callboard.intake import Intake
from callboard.models import Model, load_model
from callboard.sop import Case, Migration, Transition, migrating, sending, views
from callboard.stores import DEFAULT_STORE, Location, deletion, open_store

if TYPE_CHECKING:
    from callboard.telemetry import Telemetry


class Runner:
    """Starts, continues and reads the runs of one app. Safe to share between users, threads and loops."""

    def __init__(
        self,
        root: Node | Callable[..., Any],
        *,
        store: Location = DEFAULT_STORE,
        budget: Budget | None = None,
        app: str | None = None,
        deps: Any = None,
        model: Model | str | None = None,
        guardrails: Guardrails = (),
        on_stop: Remedies = (),
        on_failure: Remedies = (),
        notify: Callable[[Notice], Any] | None = None,
        temporal: Any = None,
        telemetry: "Telemetry | None" = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        check_budget(budget)
        if notify is not None and not callable(notify):
            raise CallboardError("notify= takes a function of a Notice, or Webhook(url, secret=...).")
        if telemetry is not None and (isinstance(telemetry, type) or not hasattr(telemetry, "_observe")):
            raise CallboardError(f"telemetry= takes callboard.telemetry.Telemetry(), not {telemetry!r}.")
        self._root = supervised(root, guardrails=guardrails, on_stop=on_stop, on_failure=on_failure)
        self._door = tuple(dict.fromkeys(g for g in _guardrails_in(self._root) if g.before_storing))
        self.app = app or self._root.name
        self._budget = budget or Budget()
        self._store = open_store(store)
        self._services = Services(
            self._store, deps, None if model is None else load_model(model), clock, self._door, notify
        )
        if telemetry is not None:
            self._services.observers.append(telemetry._observe)
        self._driver = open_driver(self._services, self._root, temporal)
        self._intake = Intake(self.app, self._root, self._budget, self._services, self._driver)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Let go of the store. Runs still going are left for `resume`, `run_due` or `serve`."""
        await self._driver.close()
        await self._store.close()

    async def run(
        self,
        input: Any = None,
        *,
        session: str | None = None,
        user: str | None = None,
        key: str | None = None,
        files: Iterable[Attachment] = (),
    ) -> Result:
        """Send one input, and return when the run ends or waits.

        If the session has an open question for the user, the input answers it and that run goes on.
        Repeating a `key` returns the run that it first started.
        """
        return await self._advance(await self._intake.submit(input, session, user, key, files))

    def run_sync(
        self,
        input: Any = None,
        *,
        session: str | None = None,
        user: str | None = None,
        key: str | None = None,
        files: Iterable[Attachment] = (),
    ) -> Result:
        """`run` for code that is not async. It also works inside a running loop, such as a notebook's."""
        return wait_for(self.run(input, session=session, user=user, key=key, files=files))

    async def start(
        self,
        input: Any = None,
        *,
        session: str | None = None,
        user: str | None = None,
        key: str | None = None,
        files: Iterable[Attachment] = (),
    ) -> str:
        """Like `run`, but return the run's id as soon as it is stored, and go on in the background."""
        run = await self._intake.submit(input, session, user, key, files, patient=False)
        self._driver.start(run)
        return run.id

    async def stream(
        self,
        input: Any = None,
        *,
        session: str | None = None,
        user: str | None = None,
        key: str | None = None,
        files: Iterable[Attachment] = (),
    ) -> AsyncIterator[RunEvent]:
        """Like `run`, but yield events as they happen. Leaving the loop early does not end the run."""
        run = await self._intake.submit(input, session, user, key, files)
        events: asyncio.Queue[RunEvent | None] = asyncio.Queue()
        task = self._driver.advance(run, listener=events.put_nowait)
        task.add_done_callback(lambda _: events.put_nowait(None))
        try:
            yield RunEvent("run", run.root, run.seq, {"session": run.session}, run.id)
            while event := await events.get():
                yield event
        except (GeneratorExit, asyncio.CancelledError):
            task.add_done_callback(report_failure)
            raise
        await task
        run = await find_run(self._store, run.parent or run.id)
        yield RunEvent("result", run.root, run.seq, {"status": run.status}, run.id, await self._result(run))

    async def answer(
        self, request_id: str, value: Any, *, by: str | None = None, reason: str | None = None
    ) -> Result:
        """Answer an open request, and advance its run. `True` approves and `False` rejects."""
        return await self._advance(await self._intake.answer(request_id, value, by, reason))

    async def send(
        self,
        run_id: str,
        event: str,
        fields: Mapping[str, Any] | None = None,
        *,
        id: str | None = None,
        by: str | None = None,
        reason: str | None = None,
        files: Iterable[Attachment] = (),
        path: str | None = None,
    ) -> Result:
        """Deliver an event to a procedure's case, and advance it. An `id` that is sent again counts once."""
        run, attached = await self._intake.own(run_id), artifacts.attached(files)
        if fields and self._door:
            fields, _ = await screen_unstored(self._door, jsonable(fields, "The event's fields"))
        await sending.accept(
            self._gateway(), run, event, fields, id=id, by=by, reason=reason, files=attached, path=path
        )
        return await self._advance(run)

    async def audit(self, run_id: str) -> list[Transition]:
        """A case's audit trail, oldest move first."""
        return await views.audit(self._store, await self._intake.own(run_id))

    async def cases(
        self, state: str | None = None, *, older_than: Duration | None = None, closed: bool = False
    ) -> list[Case]:
        """This app's open cases, longest in their state first. With `closed`, also those that have ended."""
        age, now = None if older_than is None else seconds(older_than), self._services.clock()
        return [
            case
            async for case in views.cases(self._store, self.app, now, state=state, age=age, closed=closed)
        ]

    async def migrate(
        self,
        run_ids: Sequence[str] | None = None,
        *,
        states: Mapping[str, str] | None = None,
        dry_run: bool = False,
        by: str | None = None,
    ) -> list[Migration]:
        """Move open cases to their procedure's present definition. `states` maps old names to new ones."""
        return await migrating.migrate(
            self._gateway(), self.app, self._root, run_ids, states=states, dry_run=dry_run, by=by
        )

    async def fork(self, run_id: str, path: str, **edit: Any) -> Result:
        """Run again from the step at `path`, in a new session. Edit its `input`, `output` or `answer`."""
        from callboard.forking import fork

        return await self._advance(
            await fork(self._services, self._root, await self._intake.own(run_id), path, edit)
        )

    async def repeats(self, run_id: str, path: str, **edit: Any) -> list[dict[str, Any]]:
        """The calls with effects that this fork could make a second time."""
        from callboard.forking import repeats

        return await repeats(self._store, self._root, await self._intake.own(run_id), path, edit)

    async def resume(self, run_id: str, *, budget: Budget | None = None) -> Result:
        """Go on with a run that crashed, stopped, or failed at a step that is safe to repeat."""
        check_budget(budget)
        if budget is not None and budget.cost is not None:
            self._intake.check_models(budget)
        return await self._advance(await self._intake.own(run_id), resume=True, budget=budget)

    async def run_due(self) -> list[Result]:
        """Advance, once, each run of this app that crashed or whose timer is due."""
        return [await self.get(run_id) for run_id in await self._driver.run_due(self.app)]

    async def serve(self, *, concurrency: int = 64) -> None:
        """Keep doing what `run_due` does, until cancelled."""
        await self._driver.serve(self.app, concurrency)

    async def get(self, run_id: str) -> Result:
        """Where a run stands. This only reads."""
        return await self._result(await find_run(self._store, run_id))

    async def inbox(self) -> list[Request]:
        """This app's open requests, oldest first."""
        return await self._store.inbox(app=self.app)

    async def artifacts(self, run_id: str) -> list[Artifact]:
        """The files that were attached to a run, or that it saved."""
        return await self._store.artifacts((await self._intake.own(run_id)).id)

    async def read_artifact(self, run_id: str, artifact: Artifact | str) -> bytes:
        return (await artifacts.find(self._store, await self._intake.own(run_id), artifact))[1]

    async def cancel(self, run_id: str) -> Result:
        """End a run, whichever process has it. What it has already done stays done."""
        await self._driver.cancel(await self._intake.own(run_id))
        return await self.get(run_id)

    async def delete_session(self, session: str, *, compact: bool = True) -> Removed:
        """Delete a session's runs, conversation and state for good. A run still going can write no more.

        `compact` rewrites the store, so that no trace stays on disk. Other writers wait meanwhile.
        """
        return await deletion.delete(self._store, self.app, "session", session, compact)

    async def delete_user(self, user: str, *, compact: bool = True) -> Removed:
        """Delete a user's memories and, as `delete_session` does, each session that has a run of theirs."""
        return await deletion.delete(self._store, self.app, "user", user, compact)

    async def instruct(self, run_id: str, text: str) -> None:
        """Add an instruction to an unfinished run. Each of its agents sees it before its next turn."""
        await self._intake.own(run_id)
        if not isinstance(text, str) or not text.strip():
            raise CallboardError("An instruction must be text that is not empty.")
        text, _ = await screen_unstored(self._door, text)
        if not await self._store.post(run_id, {"instruction": text}):
            raise CallboardError(f"Run {run_id} has ended. Send the instruction as a new message.")

    def _gateway(self) -> sending.Door:
        return sending.Door(self._store, self._services.clock, self._driver.advance)

    async def _advance(self, run: Run, *, resume: bool = False, budget: Budget | None = None) -> Result:
        await self._driver.advance(run, resume=resume, budget=budget)
        return await self.get(run.parent or run.id)

    async def _result(self, run: Run) -> Result:
        if run.status == "done" and run.app == self.app:
            # If the type has changed since the run ended, its output is still there as plain JSON.
            with contextlib.suppress(ValidationError, PydanticUserError):
                run.output = decode(run.output, self._root.output_type)
        return await result_of(self._store, run)


def _guardrails_in(node: Node) -> Iterator[Guardrail]:
    """Of a whole team, since it is not known yet which of its agents a message will reach."""
    yield from node.supervision.guardrails if node.supervision else ()
    for child in node._delegates() if isinstance(node, Agent) else ():
        yield from _guardrails_in(child)
