"""Cases from outside: reading them, and delivering events. Neither needs the procedure's code."""

import contextlib
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from callboard.base.errors import CallboardError, Conflict
from callboard.base.options import closest
from callboard.base.values import clip, dumps, jsonable, refuse_deep
from callboard.journal.effects import effects_of, is_under
from callboard.journal.entries import Status
from callboard.journal.records import Answer, Artifact, Request, Run
from callboard.journal.store import Store
from callboard.journal.views import find_run
from callboard.sop import guards
from callboard.sop.checks import collected
from callboard.sop.deciding import assignment
from callboard.sop.fields import filled_with_files, misfit, people_in, with_iso_dates
from callboard.sop.holding import GATE, gate_of
from callboard.sop.reading import Json
from callboard.sop.snapshot import Snapshot
from callboard.sop.trail import Trail
from callboard.sop.trail import Transition as Transition

_PAGE = 500
REQUESTER = "requester"


@dataclass(frozen=True, slots=True)
class Case:
    """A run of a procedure, as it stands."""

    run_id: str
    app: str
    state: str
    since: float
    status: Status
    overdue: bool
    fields: dict[str, Any]
    move: int = 0  # for `send`, which refuses an event if the case has moved on since


async def audit_trail(store: Store, run: Run) -> list[Transition]:
    """Of all the procedures in a run."""
    effects = await effects_of(store, run) if run.cases and run.cancelling else []
    trail = Trail(run, await store.entries(run.id), await store.mail(run.id), effects)
    for record in reversed(await store.effects(run.app, run_id=run.id)) if trail.rows else ():
        trail.add_verdict(record)
    return trail.rows


def move_of(run: Run) -> int:
    """A number that changes whenever a case in the run does. A reminder that changes nothing leaves it."""
    return max((case.get("changed", 0) for case in run.cases.values()), default=0)


async def waiting_requests(store: Store, run: Run) -> dict[str, Request]:
    """By the path of its procedure, the request of each case that is waiting in a state."""
    hidden = (request for request in await store.open_requests(run.id) if request.kind == GATE)
    return {request.path.rpartition("/")[0]: request for request in hidden if "events" in request.payload}


async def _gate_by_mail(store: Store, run: Run) -> dict[str, Request]:
    """What stands in for the gate of a case that has failed. It has no id."""
    at = run.cases.get(run.root)
    if at is None or run.status != "failed" or run.cancelling or run.child_ids or at.get("undoing"):
        return {}
    definition = await pinned_definition(store, run, run.root)
    if "final" in definition["states"][at["state"]]:
        return {}
    payload = gate_of(definition, at["state"])
    return {run.root: Request("", GATE, "", payload, {}, run.id, run.root, at["since"])}


async def pinned_definition(store: Store, run: Run, path: str) -> Json:
    """The one that the case at this path follows."""
    wanted = f"{path}~definition:{run.cases[path]['version']}"
    entries = await store.entries(run.id, "" if path == run.root else None)
    return next(entry.data["output"] for entry in entries if entry.path == wanted)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Sender:
    """Someone whose name is known for sure. The store's own users need none: they may send any event."""

    name: str
    roles: Collection[str]
    is_requester: bool
    is_staff: bool  # they may send the events that do not say who may
    is_admin: bool
    is_beneficiary: bool = False  # the run acts for them, as the forks of their cases also do

    def may_send(self, event: Json, case: Json) -> bool:
        if "by" not in event or self.is_admin:
            return self.is_staff
        if self.is_requester or self.is_beneficiary:  # no role of theirs counts in their own case
            return self.is_requester and REQUESTER in event["by"]
        named = (name for text in event["by"] if text != REQUESTER for name in people_in(text, case))
        return not {self.name, *self.roles}.isdisjoint(named)

    def refusal(self, name: str, event: Json) -> str:
        if "by" in event and (self.is_requester or self.is_beneficiary):
            return f"The event {name!r} is not for {self.name} to send in a case of their own."
        allowed = ", ".join(event.get("by", ["staff"]) if self.is_staff else ["staff"])
        return f"The event {name!r} is for {allowed} to send, not for {self.name}."


async def legal_events(store: Store, run: Run, sender: Sender | None = None) -> dict[str, Json]:
    """The events that a run takes now, each with the JSON schema of its fields. Guards may still refuse."""
    gates = await waiting_requests(store, run) or await _gate_by_mail(store, run)
    return {
        name: event["fields"]
        for path, gate in gates.items()
        for name, event in gate.payload["events"].items()
        if sender is None or sender.may_send(event, run.cases.get(path, {}).get("case", {}))
    }


async def requesters_fields(store: Store, run: Run, fields: Json | None = None) -> Json:
    """Of these fields, or the case's: what its requester gave or may change, and what it shows them."""
    if run.root not in run.cases:
        return {}
    case = run.cases[run.root]["case"] if fields is None else fields
    definition = await pinned_definition(store, run, run.root)
    given = (await store.entries(run.id, "", limit=1))[0].data["input"]
    names = {definition.get("message"), *definition.get("shows", ())}
    names.update(given if isinstance(given, dict) else ())
    for state in definition["states"].values():
        names |= {state.get("decide", {}).get("reason_into"), *collected(state)}
        theirs = (event for event in state.get("events", {}).values() if REQUESTER in event.get("by", ()))
        names |= {name for event in theirs for name in event["fields"]["properties"]}
    return {name: value for name, value in case.items() if name in names}


async def requesters_output(store: Store, run: Run, output: Any) -> Any:
    """A case's output is all of its fields, the staff's too."""
    is_case = run.state is not None and isinstance(output, dict)
    return await requesters_fields(store, run, output) if is_case else output


async def note_resumed(store: Store, run: Run, by: str | None, now: float) -> None:
    """For the trail of a case that is about to be resumed."""
    if by is not None and run.cases and run.status in ("failed", "stopped"):
        await store.post(run.id, {"resumed": {"by": by, "at": now, "seq": run.seq}})


def overdue(run: Run, now: float) -> bool:
    """Whether an open case is past its state's first timer, or the deadline of someone who has it."""
    deadline = run.cases.get(run.root, {}).get("deadline")
    is_open = run.status not in ("done", "cancelled") and not run.cancelling
    return is_open and deadline is not None and deadline <= now


def case_of(run: Run, now: float) -> Case:
    assert run.state is not None and run.state_since is not None
    fields, is_overdue = run.cases.get(run.root, {}).get("case", {}), overdue(run, now)
    return Case(run.id, run.app, run.state, run.state_since, run.status, is_overdue, fields, move_of(run))


async def list_cases(
    store: Store,
    app: str | None,
    now: float,
    *,
    state: str | None = None,
    age: float | None = None,
    closed: bool = False,
) -> AsyncIterator[Case]:
    """Longest in their state first. Those that have ended come only with `closed`, or by their `state`."""
    before, listed = None if age is None else now - age, dict[str, float | None]()
    cursors: list[str] = []
    while True:
        after = cursors[-1] if cursors else None
        page = await store.cases(app, state=state, entered_before=before, after=after, limit=_PAGE)
        if after and getattr(await store.run(after), "state_since", None) != listed[after]:
            cursors.pop()  # it has moved meanwhile, so this page began in the wrong place
            continue
        if not page:
            return
        fresh = [run for run in page if run.id not in listed]
        listed |= {run.id: run.state_since for run in page}
        cursors += [run.id for run in page]
        for run in fresh:
            has_ended = run.status == "cancelled" or run.cancelling or (run.status == "done" and not state)
            if closed or not has_ended:
                yield case_of(run, now)


class IllegalEvent(CallboardError):
    """The case does not take this event now."""


class StaleEvent(IllegalEvent):
    """The case has moved on since its sender looked."""


class ForbiddenEvent(IllegalEvent):
    """It is not this sender's to send."""


@dataclass(frozen=True)
class CaseAccess:
    """What it takes to reach a case from outside."""

    store: Store
    clock: Callable[[], float]
    advance: Callable[..., Awaitable[Any]]  # (run, resume=False): returns once the run is at rest

    def is_due(self, run: Run) -> bool:
        is_time = run.due_at is not None and run.due_at <= self.clock()
        return is_time or run.status == "running" or _lacks_gate(run)

    async def caught_up(self, run_id: str) -> tuple[Run, dict[str, Request]]:
        """A run and its gates, after whatever was due: a timer wins then, whether or not a worker is up."""
        if self.is_due(run := await find_run(self.store, run_id)):
            await self.advance(run, resume=_lacks_gate(run))
        return await self.look(run_id)

    async def look(self, run_id: str) -> tuple[Run, dict[str, Request]]:
        """A run and its gates at one moment."""
        run = await find_run(self.store, run_id)
        while True:
            gates = await waiting_requests(self.store, run)
            before, run = run, await find_run(self.store, run_id)
            if (before.cases, before.inbox, before.status) == (run.cases, run.inbox, run.status):
                return run, {at: gate for at, gate in gates.items() if at in run.cases}

    async def mail(self, run: Run, path: str, answer: Answer, key: str | None = None) -> bool:
        """Resume a failed case, which answers its own gate with this unless something else came first."""
        key = key or f"mailed:{uuid.uuid4().hex}"
        await self.store.post(run.id, {"failed_case": [path, run.seq], "answer": asdict(answer), "key": key})
        await self.advance(run, resume=True)
        return bool(await self.store.keyed(run.app, key))


def _lacks_gate(run: Run) -> bool:
    """In format 1, a case whose action waits has none until it is next advanced."""
    is_old = any(case["doing"] and "held" not in case for case in run.cases.values())
    return is_old and run.status == "waiting"


async def accept_event(
    access: CaseAccess,
    run: Run,
    event: str,
    fields: Mapping[str, Any] | None = None,
    *,
    id: str | None = None,
    by: str | None = None,
    reason: str | None = None,
    files: Sequence[tuple[Artifact, bytes]] = (),
    path: str | None = None,
    move: int | None = None,
    sender: Sender | None = None,
) -> None:
    """Store an event, unless it was stored before with this `id`. The run is then due."""
    refuse_deep(fields, "One of the event's fields")
    values = jsonable({} if fields is None else fields, "The event's fields")
    if not isinstance(values, dict):
        raise CallboardError(
            f'An event\'s fields are a dict such as {{"note": "…"}}, not {clip(repr(fields), 60)}.'
        )
    for name, text in (("name", event), ("id", id), ("sender", by), ("reason", reason)):
        if (text is not None or name == "name") and not (isinstance(text, str) and text):
            raise CallboardError(f"An event's {name} must be text that is not empty, not {text!r}.")
    if move is not None and (isinstance(move, bool) or not isinstance(move, int)):
        raise CallboardError(f"move= takes the case's `move`, a whole number, not {move!r}.")
    store, named = access.store, [file for file, _ in files]
    # A sender's ids are their own. Format 1 stored everyone's as those of the store's own users.
    keys = [] if id is None else [f"event:{run.id}:{id}"]
    keys += [f"sent:{run.id}:{dumps([sender.name, id])}"] if keys and sender else []
    key = keys[-1] if keys else None

    def as_taken(gate: Request) -> tuple[Json, str | None]:
        """Any event may carry a `note`. Unless the event lists it, it joins the reason and sets no field."""
        form, given, remark = gate.payload["events"][event]["fields"], dict(values), reason
        if "note" not in form["properties"] and isinstance(given.get("note"), str):
            remark = " ".join(filter(None, [reason, given.pop("note")])) or None
        given |= filled_with_files(f"The event {event}", named, form["properties"])
        return with_iso_dates(given, form, gate.payload if "zone" in gate.payload else None), remark

    async def is_delivered() -> bool:
        taken = [one for one in keys if await store.keyed(run.app, one)]
        earlier = await _sent_with(store, run, id, sender) if taken else []
        for answer, gate in earlier:
            with contextlib.suppress(CallboardError):
                sent = answer.value
                if sent["event"] == event and as_taken(gate) == (sent["fields"], answer.reason):
                    return True
        if earlier:
            raise Conflict(
                f"The id {id!r} was already used for another event or other fields, so this one was not "
                "sent. Give each event an id of its own."
            )
        return key in taken

    has_mailed = False
    while not await is_delivered():
        run, gates = await access.look(run.id)
        # A case inside a busy run need not wait for its siblings.
        is_ready = any(_is_ready(run, at, gate, event, access.clock()) for at, gate in gates.items())
        if access.is_due(run) and not is_ready:
            run, gates = await access.caught_up(run.id)
        gates = gates or ({} if has_mailed else await _gate_by_mail(store, run))
        try:
            if move is not None and move != move_of(run):
                raise StaleEvent(
                    f"The event {event!r} was not sent: the case has moved on since move {move}. It is now "
                    f"{f'in {run.state}, ' if run.state else ''}at move {move_of(run)}. Look at it again."
                )
            at = await _addressee(store, run, gates, event, path)
            gate, rule = gates[at], gates[at].payload["events"][event]
            if sender is not None and not sender.may_send(rule, run.cases[at]["case"]):
                raise ForbiddenEvent(sender.refusal(event, rule))
            given, remark = as_taken(gate)
            await _check(store, run, at, gate, event, given)
        except CallboardError:
            # A twin may have got here first. And between two states a case takes no event, but soon will.
            is_moving = not gates and not run.cancelling and (run.status == "running" or run.due_at == 0)
            if is_moving or await is_delivered():
                continue
            raise
        for file, content in files:
            await store.put_artifact(run, file, content)
        message = {"event": event, "fields": given} | ({"id": id} if id else {})
        answer, has_mailed = Answer(message, access.clock(), by, remark), has_mailed or not gate.id
        if await (store.answer(gate.id, answer, key) if gate.id else access.mail(run, at, answer, key)):
            break


async def _sent_with(
    store: Store, run: Run, id: str | None, sender: Sender | None
) -> list[tuple[Answer, Request]]:
    """The events that have this id, each with the gate that it answered."""
    answers = await store.answers(run.id)  # first, since they move from there to the journal
    for entry in await store.entries(run.id):
        if entry.kind == "answer" and (data := entry.data)["type"] == "wait":
            answers[data["id"]] = Answer(data["value"], data["at"], data["by"], data["reason"])
    return [
        (answer, found[0])
        for gate, answer in answers.items()
        if isinstance(answer.value, dict) and answer.value.get("id") == id
        if sender is None or sender.name == answer.by
        if (found := await store.request(gate)) and found[0].kind == GATE
    ]


async def _check(store: Store, run: Run, path: str, gate: Request, event: str, values: Json) -> None:
    """Refuse an event that does not fit, that no guard lets by, or that would leave nobody to decide."""
    at, rule, unset = Snapshot(**run.cases[path]), gate.payload["events"][event], gate.payload["unset"]
    if problem := misfit(values, rule["fields"]):
        raise CallboardError(f"The event {event} was refused: {problem}.")
    if (index := guards.first(rule["ways"], at.case | values, unset)) is None:
        needs = " or ".join(way["when"] for way in rule["ways"])
        others = ", ".join(name for name in gate.payload["events"] if name != event) or "none"
        problem = f"The event {event!r} is legal in state {at.state} only when {needs}."
        raise IllegalEvent(f"{problem} Other legal events: {others}.")
    if not gate.id and at.doing and (at.doing.get("event"), at.doing.get("fields")) == (event, values):
        raise IllegalEvent(f"The event {event!r} was sent before, and {_failure(run)}.")
    if not values or "do" in (way := rule["ways"][index]):
        return
    state = (await pinned_definition(store, run, path))["states"][way.get("to", at.state)]
    case = at.case | values | way.get("set", {})
    try:
        if "decide" in state and guards.first(state.get("next", ()), case, unset) is None:
            assignment(state["decide"]["assign"], {}, at.but(case=case))
    except CallboardError as error:
        raise CallboardError(f"The event {event} was refused. {error}") from None


def _is_ready(run: Run, path: str, gate: Request, event: str, now: float) -> bool:
    due, held = run.cases[path]["due"], run.cases[path].get("held")  # an approval that came first goes first
    is_inner = any(other != path and is_under(path, other) for other in run.cases)  # the outer may take it
    is_free = path != run.root and not is_inner and not held and (due is None or due > now)
    return is_free and event in gate.payload["events"]


async def _addressee(store: Store, run: Run, gates: dict[str, Request], event: str, path: str | None) -> str:
    if path is not None and gates and path not in gates:
        raise CallboardError(f"No case of run {run.id} waits at {path!r}. These do: {', '.join(gates)}.")
    gates = {at: gate for at, gate in gates.items() if path in (None, at)}
    takers = [at for at, gate in gates.items() if event in gate.payload["events"]]
    # An inner case that took the outer one's withdrawal would merely end, and the outer one would go on.
    outer = [at for at in takers if "everywhere" in gates[at].payload["events"][event]]
    takers = [at for at in takers if not any(other != at and is_under(at, other) for other in outer)]
    takers = [at for at in takers if not any(other != at and is_under(other, at) for other in takers)]
    if len(takers) > 1:
        raise CallboardError(f"Several cases take {event}. Give one as the path: {', '.join(takers)}.")
    if takers:
        return takers[0]
    legal = list(dict.fromkeys(name for gate in gates.values() for name in gate.payload["events"]))
    states = ", ".join(dict.fromkeys(gate.payload["state"] for gate in gates.values())) or run.state
    refusal = f"The event {event!r} is not legal in {f'state {states}' if states else f'run {run.id}'}."
    if legal:
        hint = f" Did you mean {match}?" if (match := closest(event, legal)) else ""
        waits = f" It {answer}." if (answer := await _awaited(store, run)) else ""
        raise IllegalEvent(f"{refusal} Legal events: {', '.join(legal)}.{hint}{waits}")
    if run.status in ("done", "cancelled") or run.cancelling:
        why = "the case has ended" if run.status == "done" else "the case was cancelled"
    elif run.status in ("failed", "stopped"):
        why = _failure(run)
    elif answer := await _awaited(store, run):
        why = f"it {answer}"
    else:
        why = "it waits for a timer" if run.cases else "no procedure in it is waiting"
    raise IllegalEvent(f"{refusal} No event is: {why}.")


def _failure(run: Run) -> str:
    return f"the run has {run.status}, and must be resumed first, or cancelled ({run.reason})"


async def _awaited(store: Store, run: Run) -> str | None:
    requests = await store.inbox(run_id=run.id, limit=1)
    return next((f"waits for an answer to {r.id} ({clip(r.title, 100)})" for r in requests), None)
