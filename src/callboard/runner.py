"""The public face of a host: a root node joined to a store and a driver."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import PydanticUserError, ValidationError

from callboard.base.errors import CallboardError
from callboard.base.fields import sendable
from callboard.base.options import Duration, seconds
from callboard.base.results import restore
from callboard.base.threads import wait_for
from callboard.base.values import jsonable
from callboard.core import artifacts
from callboard.core.node import Node
from callboard.drivers.base import report_failure
from callboard.host import Host
from callboard.intake import Message
from callboard.journal.budget import Budget, check_budget
from callboard.journal.entries import Entry
from callboard.journal.records import Answer, Artifact, Request, Run
from callboard.journal.store import Removed
from callboard.journal.views import Result, RunEvent, event_of, find_run
from callboard.memory.index import locate
from callboard.models import Model, load_model
from callboard.policies.effects.doubts import settle_from_outside
from callboard.policies.notices import Notice
from callboard.policies.supervision import GuardrailsOption, RemediesOption, supervised
from callboard.sop import Case, Migration, Transition
from callboard.sop.cases import audit_trail, list_cases, note_resumed
from callboard.sop.migration import migrate_cases
from callboard.stores import DEFAULT_STORE, Location, delete_for_good, open_store
from callboard.tools.attachments import Attachment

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
        guardrails: GuardrailsOption = (),
        on_stop: RemediesOption = (),
        on_failure: RemediesOption = (),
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
        self._host = host = Host(
            supervised(root, guardrails=guardrails, on_stop=on_stop, on_failure=on_failure),
            open_store(store),
            app=app,
            budget=budget,
            deps=deps,
            model=None if model is None else load_model(model),
            notify=notify,
            temporal=temporal,
            clock=clock,
        )
        self.app = host.app
        if telemetry is not None:
            host.services.observers.append(telemetry._observe)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Let go of the store. Runs still going are left for `resume`, `run_due` or `serve`."""
        await self._host.close()

    async def run(
        self,
        input: Any = None,
        *,
        session: str | None = None,
        user: str | None = None,
        key: str | None = None,
        files: Iterable[Attachment] = (),
        reply_to: str | None = None,
    ) -> Result:
        """Send one input, and return when the run ends or waits.

        If the session has an open question for the user, the input answers it and that run goes on.
        `reply_to` names that question, and a stale one is refused.
        Repeating a user's `key` returns the run that it first started. A session has one `user`.
        """
        return await self._advance(
            await self._host.submit(Message(input, session, user, key, files, reply_to))
        )

    def run_sync(
        self,
        input: Any = None,
        *,
        session: str | None = None,
        user: str | None = None,
        key: str | None = None,
        files: Iterable[Attachment] = (),
        reply_to: str | None = None,
    ) -> Result:
        """`run` for code that is not async. It also works inside a running loop, such as a notebook's."""
        return wait_for(self.run(input, session=session, user=user, key=key, files=files, reply_to=reply_to))

    async def start(
        self,
        input: Any = None,
        *,
        session: str | None = None,
        user: str | None = None,
        key: str | None = None,
        files: Iterable[Attachment] = (),
        reply_to: str | None = None,
    ) -> str:
        """Like `run`, but return the run's id as soon as it is stored, and go on in the background."""
        run = await self._host.submit(Message(input, session, user, key, files, reply_to))
        self._host.start(run)
        return run.id

    async def stream(
        self,
        input: Any = None,
        *,
        session: str | None = None,
        user: str | None = None,
        key: str | None = None,
        files: Iterable[Attachment] = (),
        reply_to: str | None = None,
    ) -> AsyncIterator[RunEvent]:
        """Like `run`, but yield events as they happen. Leaving the loop early does not end the run."""
        run = await self._host.submit(Message(input, session, user, key, files, reply_to))
        followed = await find_run(self._host.store, run.parent) if run.parent else run
        with self._host.events(followed.id, followed.seq) as events:
            task = self._host.advance(run, streamed=True)
            task.add_done_callback(lambda _: events.end())
            try:
                yield RunEvent("run", run.root, run.seq, {"session": run.session}, run.id)
                async for batch in events:
                    for happened in batch.events:
                        if event := event_of(happened) if isinstance(happened, Entry) else happened:
                            yield event
            except BaseException:
                task.add_done_callback(report_failure)
                raise
        await task
        run = await find_run(self._host.store, followed.id)
        yield RunEvent("result", run.root, run.seq, {"status": run.status}, run.id, await self._result(run))

    async def answer(
        self, request_id: str, value: Any, *, by: str | None = None, reason: str | None = None
    ) -> Result:
        """Answer an open request, and advance its run. `True` approves and `False` rejects."""
        return await self._advance(await self._host.answer(request_id, value, by, reason))

    async def reassign(
        self, request_id: str, assignee: str, *, by: str | None = None, reason: str | None = None
    ) -> Result:
        """Pass an open request to another person or role. It keeps its id and its deadline."""
        return await self._advance(await self._host.reassign(request_id, assignee, by, reason))

    async def say(self, session: str, text: str, *, by: str) -> Result:
        """Write to the user of a session that is handed over to a person."""
        return await self._advance(await self._host.say(await self._host.hand_over_of(session), text, by))

    async def hand_back(self, session: str, note: str | None = None, *, by: str | None = None) -> Result:
        """End a hand-over. The agent goes on, and sees the exchange and the note."""
        request = await self._host.hand_over_of(session)
        result = await self.answer(request.id, await self._host.unstored(note or ""), by=by)
        await self._host.release_held(await self._host.own(request.run_id))
        return result

    async def answer_all(
        self, request_id: str, value: Any, *, by: str | None = None, reason: str | None = None
    ) -> list[Result]:
        """Answer a `diverged` request, and that of every other run that diverged in the same way."""
        return [
            await self._advance(run) for run in await self._host.answer_all(request_id, value, by, reason)
        ]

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
        move: int | None = None,
    ) -> Result:
        """Deliver an event to a procedure's case, and advance it. An `id` that is sent again counts once.

        With the `move` that the sender saw, it is refused if the case has moved on since.
        """
        run = await self._host.own(run_id)
        await self._host.send(run, event, fields, files, id=id, by=by, reason=reason, path=path, move=move)
        return await self._advance(run)

    async def audit(self, run_id: str) -> list[Transition]:
        """A case's audit trail, oldest move first."""
        return await audit_trail(self._host.store, await self._host.own(run_id))

    async def cases(
        self, state: str | None = None, *, older_than: Duration | None = None, closed: bool = False
    ) -> list[Case]:
        """This app's open cases, longest in their state first. With `closed`, also those that have ended."""
        age, now = None if older_than is None else seconds(older_than), self._host.now()
        return [
            case
            async for case in list_cases(self._host.store, self.app, now, state=state, age=age, closed=closed)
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
        return await migrate_cases(
            self._host.case_access, self.app, self._host.root, run_ids, states=states, dry_run=dry_run, by=by
        )

    async def fork(
        self, run_id: str, path: str, *, key: str | None = None, by: str | None = None, **edit: Any
    ) -> Result:
        """Run again from the step at `path`, in a new session. Edit its `input`, `output` or `answer`.

        Repeating a `key` returns the fork that it first made.
        """
        from callboard.forking.fork import fork

        host = self._host
        return await self._advance(
            await fork(host.services, host.root, await host.own(run_id), path, edit, by=by, key=key)
        )

    async def repeats(self, run_id: str, path: str, **edit: Any) -> list[dict[str, Any]]:
        """The effects that this fork could make a second time."""
        from callboard.forking.family import repeats

        return await repeats(self._host.services, self._host.root, await self._host.own(run_id), path, edit)

    async def forks(self, run_id: str) -> list[Result]:
        """The forks that were made from a run, oldest first."""
        from callboard.forking.family import forks_of

        found = await forks_of(self._host.store, await self._host.own(run_id))
        return [await self.get(link["run_id"]) for link in found]

    async def resume(
        self, run_id: str, *, budget: Budget | None = None, retry: bool = False, by: str | None = None
    ) -> Result:
        """Go on with a run that crashed, stopped or failed.

        A function that raised is put to a person, unless you `retry` it. One that was cut off always is.
        """
        check_budget(budget)
        if budget is not None and budget.cost is not None:
            self._host.check_models(budget)
        run = await self._host.own(run_id)
        await note_resumed(self._host.store, run, by, self._host.now())
        result = await self._advance(run, resume=True, budget=budget)
        if retry and await self._host.retry_failed(await self._host.own(result.run_id), by):
            return await self.get(result.run_id)
        return result

    async def settle(
        self, run_id: str, path: str, value: Any, *, by: str | None = None, reason: str | None = None
    ) -> Result:
        """Say what became of an effect that raised or is in doubt, where no request asks."""
        host, run = self._host, await self._host.own(run_id)
        value = sendable(value, "The answer")
        await settle_from_outside(
            host.services,
            run,
            path,
            Answer(jsonable(value, "The answer"), host.now(), by, await host.unstored(reason)),
        )
        return await self._advance(run)

    async def run_due(self) -> list[Result]:
        """Advance, once, each run of this app that crashed or whose timer is due."""
        return [await self.get(run_id) for run_id in await self._host.driver.run_due(self.app)]

    async def serve(self, *, concurrency: int = 64) -> None:
        """Keep doing what `run_due` does, until cancelled."""
        await self._host.driver.serve(self.app, concurrency)

    async def get(self, run_id: str) -> Result:
        """Where a run stands. This only reads."""
        return await self._result(await find_run(self._host.store, run_id))

    async def inbox(self) -> list[Request]:
        """This app's open requests, oldest first."""
        return await self._host.store.inbox(app=self.app)

    async def artifacts(self, run_id: str) -> list[Artifact]:
        """The files that were attached to a run, or that it saved."""
        return await self._host.store.artifacts((await self._host.own(run_id)).id)

    async def read_artifact(self, run_id: str, artifact: Artifact | str) -> bytes:
        return (await artifacts.find(self._host.store, await self._host.own(run_id), artifact))[1]

    async def cancel(
        self, run_id: str, *, undo: bool = False, by: str | None = None, reason: str | None = None
    ) -> Result:
        """End a run, whichever process has it. What it has done stays done, unless you ask to `undo` it."""
        await self._host.cancel(await self._host.own(run_id), undo=undo, by=by, reason=reason)
        return await self.get(run_id)

    async def delete_session(self, session: str, *, compact: bool = True) -> Removed:
        """Delete a session's runs, conversation and state for good. A run still going can write no more.

        `compact` rewrites the store, so that no trace stays on disk. Other writers wait meanwhile.
        """
        return await delete_for_good(self._host.store, self.app, "session", session, compact)

    async def delete_user(self, user: str, *, compact: bool = True) -> Removed:
        """Delete a user's memories and, as `delete_session` does, each session that has a run of theirs."""
        return await delete_for_good(self._host.store, self.app, "user", user, compact)

    async def instruct(self, run_id: str, text: str) -> None:
        """Add an instruction to an unfinished run. Each of its agents sees it before its next turn."""
        await self._host.instruct(await self._host.own(run_id), text)

    async def _advance(self, run: Run, *, resume: bool = False, budget: Budget | None = None) -> Result:
        await self._host.advance(run, resume=resume, budget=budget)
        return await self.get(run.parent or run.id)

    async def _result(self, run: Run) -> Result:
        if run.status == "done" and run.app == self.app:
            # If the type has changed since the run ended, its output is still there as plain JSON.
            with contextlib.suppress(ValidationError, PydanticUserError):
                run.output = restore(run.output, self._host.root.output_type)
        return await self._host.keeper.result(self._host.services, run)


def host_of(runner: Runner) -> Host:
    """For the parts of Callboard that serve a runner."""
    return runner._host


locate.register(Runner, lambda runner: (runner._host.services, runner.app))
