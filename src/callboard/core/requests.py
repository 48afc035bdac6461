"""Requests: whom one is for, how a step parks on it, and what its deadline does."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, cast

from callboard.base.calendars import CLOCK_SLACK, Calendar, end_of, period_of
from callboard.base.errors import CallboardError, Parked, Rejected
from callboard.base.fields import sendable
from callboard.base.options import Duration, seats_of
from callboard.base.signature import schema_problem
from callboard.base.values import digest, jsonable
from callboard.core.step import Step
from callboard.journal.entries import Data, Terms
from callboard.journal.records import Answer, Request


@dataclass(frozen=True)
class Default:
    """The answer that silence gives. `Default(True)` is the only way for silence to approve."""

    value: Any


@dataclass(frozen=True)
class Assign:
    """Address a request to a person, a role or a list of them, and say what follows its deadline.

    Args:
        need: How many of a list must give the same answer, or "all". One person counts once.
        deadline: How long they have: seconds, a timedelta, "4h", or with a `calendar` "2 working days".
        then: "reject"; "remind", which repeats after each such period; `Default(answer)`; or another
            `Assign`, to escalate.
    """

    assignee: str | list[str] | tuple[str, ...] | None = None
    _: KW_ONLY
    need: int | Literal["all"] = 1
    deadline: Duration | None = None
    then: "Literal['reject', 'remind'] | Default | Assign" = "reject"
    calendar: Calendar | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.then, Default | Assign) and self.then not in ("reject", "remind"):
            raise CallboardError(
                f'After a deadline comes "reject", "remind", Default(...) or Assign(...), not {self.then!r}.'
            )
        if self.deadline is None and self.then != "reject":
            raise CallboardError('then= says what follows a deadline, so give one, as in deadline="4h".')
        terms_of(self)


def terms_of(assign: Assign, calendar: Calendar | None = None) -> Terms:
    """The form that the journal keeps, so that a request holds to the terms that it was opened with."""
    if not isinstance(assign, Assign):
        raise CallboardError(f"A request is assigned with Assign(...), not {assign!r}.")
    then: Any = assign.then
    if isinstance(then, Assign):
        then = {"escalate": terms_of(then, assign.calendar or calendar)}
    elif isinstance(then, Default):
        then = {"default": jsonable(sendable(then.value, "The default answer"), "The default answer")}
    period = period_of(assign.deadline, assign.calendar or calendar)
    return cast(Terms, seats_of(assign.assignee, assign.need, then) | period | {"then": then})


def terms_for(assignee: str | None) -> Terms | None:
    return None if assignee is None else terms_of(Assign(assignee))


class Expired(Rejected):
    """Nobody answered before the deadline."""


@dataclass(frozen=True)
class Asking:
    """A request as the code puts it. Each replay makes it anew, and the journal has what became of it."""

    step: Step
    kind: str
    title: str
    schema: dict[str, Any]
    payload: Any = None
    key: Any = None  # tells a step's requests of one kind apart
    for_user: bool = False
    arguments: Any = None  # of the call that it is about, as the record of an effect has them
    votes: dict[str, Any] | None = None

    @property
    def id(self) -> str:
        return _ids(self.step, self.kind, self.key)[0]

    def answer(self, terms: Terms | None = None) -> Answer:
        """The answer, if there is one. Otherwise the request is opened if need be, and the step parks."""
        step, ids = self.step, _ids(self.step, self.kind, self.key)
        for entry in step.entries:
            if entry.kind == "answer" and entry.data["id"] in ids:
                data = entry.data
                return Answer(data["value"], data["at"], data["by"], data["reason"], data.get("expired"))
        if answer := step.execution.take_answer(ids[0]):
            if self.for_user and step.execution.run.facts.get("said"):
                step.execution.run.learn(said=[])
            step.write("answer", id=ids[0], **dataclasses.asdict(answer))
            return answer
        if ids[0] not in step.execution.open_requests:
            self.open("request", terms)
        raise Parked([ids[0]])

    async def answer_in_time(self, assign: Assign | None) -> Answer:
        """Like `answer`, with an assignee and a deadline. Raises `Expired` if silence means no."""
        terms = self._standing().get("terms")
        if terms is None and assign is not None:
            terms = _checked(terms_of(assign), self.schema)
        if terms is not None and "assignees" in terms:
            await self.step.execution.services.lent.poll(self, terms)
        try:
            answer = self.answer(terms)
        except Parked:
            deadline = self._standing().get("deadline")
            if deadline and self.step.entries[-1].at > self.step.execution.now() + CLOCK_SLACK:
                deadline = self.open("request", terms, quiet=True).deadline  # the clock was ahead
            if terms is None or deadline is None or self.step.execution.now() < deadline:
                raise Parked([self.id], deadline) from None
            await self._lapse(terms)
            answer = self.answer(terms)
        if answer.expired == "reject":
            raise Expired(answer.reason or "Nobody answered before the deadline.")
        return answer

    def open(
        self,
        event: Literal["request", "reminded", "escalated"],
        terms: Terms | None,
        deadline: float | None = None,
        quiet: bool = False,
    ) -> Request:
        """Put it in the inbox, as a "request"; or put it there again, "reminded" or "escalated"."""
        step, execution, request_id = self.step, self.step.execution, self.id
        data: Data = {"id": request_id}
        if event == "request":
            data |= {"kind": self.kind, "title": self.title, "payload": self.payload}
            data |= {} if self.arguments is None else {"arguments": self.arguments}
        if terms is not None:
            deadline = deadline or end_of(execution.now(), terms, step.inherited.calendar)
            data |= {"assignee": terms["assignee"], "deadline": deadline, "terms": terms}
        entry = step.write(event, **data)
        if self.kind == "approval" and (assignee := data.get("assignee")):
            step.assign(assignee)
        request = Request(
            id=request_id,
            kind=self.kind,
            title=self.title,
            payload=self.payload,
            schema=self.schema,
            run_id=entry.run_id,
            path=step.path,
            created_at=next(e.at for e in step.entries if e.kind == "request" and e.data["id"] == request_id),
            for_user=self.for_user,
            deadline=data.get("deadline"),
            assignee=data.get("assignee"),
            votes=self.votes,
        )
        execution.open_requests.add(request_id)
        execution.journal.changes.opened.append(request)
        if self.kind != "event" and not quiet and not (self.for_user and event == "request"):
            execution.outbox.add("opened" if event == "request" else event, request_id, entry.seq)
        return request

    async def settle(self, value: Any, *, expired: str | None = None) -> None:
        """Answer it ourselves, unless someone got there first. `answer` then gives the winner."""
        execution = self.step.execution
        await execution.journal.committed()
        await execution.store.answer(self.id, Answer(value, execution.now(), expired=expired))
        await execution.check_inbox()

    async def _lapse(self, terms: Terms) -> None:
        then = terms["then"]
        if then == "reject":
            await self.settle(None, expired="reject")
        elif "default" in then:
            await self.settle(then["default"], expired="default")
        else:
            # The new period starts now, so that downtime neither repeats a reminder nor passes someone over.
            again = (
                self.open("reminded", terms) if then == "remind" else self.open("escalated", then["escalate"])
            )
            raise Parked([self.id], again.deadline)

    def _standing(self) -> Data:
        """Its assignee, deadline and terms as they now are. Empty if it was never opened."""
        events = history(self.step, self.kind, self.key)
        return events[-1] if events else {}


def history(step: Step, kind: str, key: Any) -> list[Data]:
    """Each time that a request was opened, reminded or escalated."""
    ids = _ids(step, kind, key)
    events = (entry for entry in step.entries if entry.kind in ("request", "reminded", "escalated"))
    return [entry.data for entry in events if entry.data["id"] in ids]


def _ids(step: Step, kind: str, key: Any) -> list[str]:
    """A request's id in this run, and then in the runs that this one is a fork of."""
    run = step.execution.run
    return ["req_" + digest(run_id, step.path, kind, key, length=14) for run_id in (run.id, *run.forked_from)]


def _checked(terms: Terms, schema: dict[str, Any]) -> Terms:
    then = terms["then"]
    if isinstance(then, dict) and "escalate" in then:
        _checked(then["escalate"], schema)
    elif isinstance(then, dict) and (problem := schema_problem(then["default"], schema)):
        raise CallboardError(f"The default does not fit the request that it would answer: {problem}.")
    return terms


def with_edit(schema: dict[str, Any], *, bare: bool = False) -> dict[str, Any]:
    """The answers to a proposal: true, false, or {"edit": another}. With `bare`, also just another."""
    schema = dict(schema)
    shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
    edit = {"type": "object", "properties": {"edit": schema}, "required": ["edit"]}
    return {
        **shared,
        "anyOf": [{"type": "boolean"}, {**edit, "additionalProperties": False}, *([schema] if bare else [])],
    }


def asked_again(title: str, problem: str) -> str:
    """A validator can refuse what the schema allowed; asking again keeps the run from wedging."""
    return f"{title} (The last answer was refused: {problem})"
