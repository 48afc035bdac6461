"""What the routes share: the runner, its upkeep, and runs as each caller may see them."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, cast

from fastapi import Depends, Header, Query, Security
from fastapi import Request as HttpRequest
from fastapi.security import HTTPBearer

from callboard.answers import Unfit, check_answer, with_rest
from callboard.base.signature import schema_problem
from callboard.base.values import jsonable, one_line, refuse_deep, unzoned
from callboard.journal.budget import Usage
from callboard.journal.effects import effect_of, effects_of, is_inherited
from callboard.journal.entries import Status
from callboard.journal.records import Answer, EffectRecord, Request, Run
from callboard.journal.views import find_run, output_of
from callboard.rehearsal import refusal_of
from callboard.runner import Runner, host_of
from callboard.sop.cases import overdue, requesters_output
from callboard.stores.sql.listing import amount_of
from callboard.stores.sql.search import Searching
from callboard.trace import Span, span_at
from callboard.web import outcomes, shapes
from callboard.web.access import Caller, Callers
from callboard.web.identity import Right
from callboard.web.problems import Refused, log
from callboard.web.transcript import shortened

_PREVIEW_LENGTH = 200
_RETRY_SECONDS = 5.0


class Service:
    def __init__(self, runner: Runner, serves: bool, callers: Callers, max_body_bytes: int) -> None:
        self.runner = runner
        self.host = host = host_of(runner)
        self.app, self.store, self.root, self.now = host.app, host.store, host.root, host.now
        self.lists = cast(Searching, host.store)  # every store can, though the kernel does not ask
        self.callers, self.max_body_bytes = callers, max_body_bytes
        self.closing = False  # streams end, and their clients reconnect to the next server
        self._serves = serves
        self._upkeep: asyncio.Task[None] | None = None
        host.feed.keeps_drafts = True

    def keep_up(self) -> None:
        """Serve timers and crashed runs. Each request calls this too, since a mounted app has no lifespan."""
        task = self._upkeep
        if self._serves and not self.closing and (task is None or task.done() or task.get_loop().is_closed()):
            self._upkeep = asyncio.create_task(self._serve())

    async def stop(self) -> None:
        self.closing = True
        if self._upkeep is not None:
            self._upkeep.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._upkeep

    async def _serve(self) -> None:
        while True:
            try:
                await self.runner.serve()
            except Exception as error:
                log.error("Timers and crashed runs are not being served: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def run(self, run_id: str | None) -> Run | None:
        """If it is this app's."""
        run = await self.store.run(run_id) if run_id and run_id.isprintable() else None
        return run if run and run.app == self.app else None

    async def find(self, run_id: str, caller: Caller) -> Run:
        """Someone else's run looks the same as one that does not exist."""
        run = await self.run(run_id)
        if run is None or not caller.sees(run):
            raise Refused(404, f"There is no run {run_id!r}.")
        return run

    async def whole(self, run: Run) -> Run:
        """As it stands now; or, of a fan-out's part, the run that it belongs to."""
        return await find_run(self.store, run.parent or run.id)

    async def runs(self, limit: int, **equal: Any) -> list[Run]:
        return await self.store.runs(app=self.app, limit=limit, **equal)

    async def request(self, request_id: str) -> tuple[Request, Run, bool]:
        """With its run, and whether it is open."""
        found = await self.store.request(request_id) if request_id.isprintable() else None
        if not (found and (run := await self.run(found[0].run_id))):
            raise Refused(404, f"There is no request {request_id!r}.")
        return found[0], run, found[1] == "open"

    async def requests_of(self, run: Run) -> list[Request]:
        askers = [run.id, *run.child_ids] if run.status in ("waiting", "running") else []
        return [request for asker in askers for request in await self.store.inbox(run_id=asker)]

    async def try_answer(self, request: Request, value: Any, by: str, reason: str | None) -> None:
        """An answer that the run would turn down is refused now, while its author still has it at hand."""
        _, run, is_open = await self.request(request.id)
        if not is_open or request.for_user:
            return
        refuse_deep(value, "The answer")
        try:
            check_answer(request, jsonable(value, "The answer"))
        except Unfit as error:
            raise Refused(400, error, "bad_answer", error.problem) from None
        is_free_form = request.kind in ("approval", "correction", "question") and not isinstance(value, bool)
        if is_free_form and run.status == "waiting":
            answer = Answer(with_rest(request, value), self.now(), by, reason)
            if problem := await refusal_of(self.host.services, self.root, run, request, answer):
                message = f"That answer was refused, and request {request.id} is still open: {problem}"
                raise Refused(400, message, "bad_answer", problem)

    async def span(self, run: Run, path: str) -> Span:
        if (span := await span_at(self.store, run, path)) is None:
            raise Refused(404, f"Run {run.id} has no step {path!r}.")
        return span

    def status(self, run: Run) -> Status:
        """A run that has just been answered or cancelled counts as running before its driver gets to it."""
        is_due = run.due_at is not None and run.due_at <= self.now()
        if run.cancelling and run.status in ("waiting", "stopped"):
            return "cancelled"
        return "running" if is_due else run.status

    async def view(self, run: Run, caller: Caller) -> shapes.Run:
        view, is_staff = await self._summary(run, caller, await self.input_of(run)), caller.can("read")
        requests = await self.requests_of(run)
        if requests:
            view["output"] = output_of(run if is_staff else dataclasses.replace(run, output=None), requests)
        view["said"] = run.facts.get("said", [])
        view["handed_over"] = any(request.kind == "hand_over" for request in requests)
        view["requests"] = [_request_view(one, run, caller) for one in requests if one.for_user or is_staff]
        if run.cancelling and requests:  # about an undo
            view["status"] = "waiting"
        made = [record for record in await effects_of(self.store, run) if not is_inherited(record, run)]
        # A call that waits or was refused has done nothing, and who was asked is the staff's business.
        shown = [record for record in made if is_staff or (record.tries and record.status != "declined")]
        asked = await outcomes.confirmed(self.store, run) if any(r.guarded and r.tries for r in shown) else {}
        view["effects"] = [_effect_view(record, caller, asked.get(record.path)) for record in shown]
        if view["status"] == "waiting":
            view["waits_for"] = outcomes.wait_of(run, requests)
        elif view["status"] in ("failed", "stopped"):
            view["cause"] = cause = await outcomes.cause_of(self.store, run)
            is_theirs = caller.can("manage") or (caller.can("chat") and caller.owns(run))
            view["can_retry"] = is_theirs and await outcomes.may_retry(self.store, run, cause, made)
            if is_staff:
                view["budget"], view["seconds"] = dataclasses.asdict(run.budget), run.seconds
        return view

    async def reply(self, run: Run, caller: Caller, status_code: int = 200) -> shapes.Json:
        """The run as it stands now."""
        return shapes.Json(await self.view(await self.find(run.id, caller), caller), status_code)

    async def row(self, run: Run, caller: Caller) -> shapes.Run:
        view = await self._summary(run, caller, input := await self.input_of(run))
        text, _ = outcomes.words_and_files(input or "")
        view["input"] = one_line(text[: 4 * _PREVIEW_LENGTH], _PREVIEW_LENGTH)
        view["output"] = shortened(view["output"], _PREVIEW_LENGTH)
        return view

    async def request_row(
        self, request: Request, run: Run, late_at: float | None, caller: Caller
    ) -> shapes.Request:
        """For staff."""
        view = _request_view(request, run, caller)
        view["user"], view["late_at"], view["can_edit"] = run.user, late_at, _can_edit(request)
        view["about"] = outcomes.title_of(self.root, run, await self.input_of(run), True)
        view["amount"] = dict(filter(None, [amount_of(request.payload)]))
        view["forked_from"] = next(reversed(run.forked_from), None)
        return view

    async def input_of(self, run: Run) -> Any:
        first = await self.store.entries(run.id, "", limit=1)
        return first[0].data["input"] if first else None

    async def _summary(self, run: Run, caller: Caller, input: Any) -> shapes.Run:
        # A reason, and the work so far of a run that did not finish, may quote a tool or a prompt.
        is_staff, output = caller.can("read"), unzoned(run.output, self.root.output_type)
        if not is_staff:
            output = await requesters_output(self.store, run, output) if run.status == "done" else None
        return shapes.Run(
            id=run.id,
            session=run.session,
            user=run.user,
            status=self.status(run),
            title=outcomes.title_of(self.root, run, input, is_staff),
            output=output,
            reason=run.reason if is_staff else None,
            usage=usage_view(run.usage) if is_staff else None,
            created_at=run.created_at,
            updated_at=run.updated_at,
            seq=run.seq,
            state=run.state,
            state_since=run.state_since,
            overdue=run.state is not None and overdue(run, self.now()),
            due_at=run.due_at or None,
            parent=run.parent,
            requests=[],
            effects=[],
        )


def _effect_view(record: EffectRecord, caller: Caller, question: str | None) -> shapes.Effect:
    view = shapes.Effect(tool=record.tool, time=record.time, status=record.status)
    if caller.can("read"):
        view = cast(shapes.Effect, dataclasses.asdict(effect_of(record)))
        # A run's view ends its stream, which shows nothing that an output guardrail has not passed.
        if record.withheld:
            view["result"] = None
    if question and record.tries:
        view["confirmed"] = question
    return view


def _can_edit(request: Request) -> bool:
    """Not where a validator has turned each argument into something that the call would not take."""
    forms = request.schema.get("anyOf", ())
    edit = next((form["properties"]["edit"] for form in forms if "edit" in form.get("properties", ())), None)
    if edit is None or not isinstance(request.payload, dict):
        return False
    shown, fields = request.payload.get("arguments"), edit.get("properties", {})
    if not (isinstance(shown, dict) and shown and all("pattern" in fields.get(name, ()) for name in shown)):
        return True
    return any(not schema_problem(value, fields[name]) for name, value in shown.items())


def usage_view(usage: Usage) -> shapes.Usage:
    return cast(shapes.Usage, dataclasses.asdict(usage))


def _request_view(request: Request, run: Run, caller: Caller) -> shapes.Request:
    view = dataclasses.asdict(request) | {"can_answer": caller.refusal(request, run) is None}
    return cast(shapes.Request, view if caller.can("read") else view | {"path": "", "assignee": None})


async def _service(request: HttpRequest) -> Service:
    service: Service = request.app.state.service
    service.keep_up()
    return service


_bearer = HTTPBearer(auto_error=False)  # only for the description: the gate has checked the token


def _caller(right: Right | None) -> Callable[..., Any]:
    async def caller(request: HttpRequest, _: Annotated[Any, Security(_bearer)]) -> Caller:
        found: Caller = request.scope["callboard.caller"]
        if right is not None:
            found.need(right)
        return found

    return caller


Shared = Annotated[Service, Depends(_service)]
Anyone = Annotated[Caller, Depends(_caller(None))]
Speaker = Annotated[Caller, Depends(_caller("chat"))]
Reader = Annotated[Caller, Depends(_caller("read"))]
Approver = Annotated[Caller, Depends(_caller("approve"))]
Admin = Annotated[Caller, Depends(_caller("manage"))]


async def _visible(run_id: shapes.Name, service: Shared, caller: Anyone) -> Run:
    return await service.find(run_id, caller)


Found = Annotated[Run, Depends(_visible)]  # put it after the caller, so that a lack of rights is told first
Key = Annotated[
    shapes.Name | None, Header(description="Repeating it gives the first call's run, and does nothing.")
]
Limit = Annotated[int, Query(ge=1, le=200)]
