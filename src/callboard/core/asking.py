"""A step's request: opening it, parking on it, and what its deadline does."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from callboard.core.answers import schema_problem
from callboard.core.assignment import Assign, terms_of
from callboard.core.errors import CallboardError, Rejected
from callboard.core.records import Answer, Request
from callboard.core.signals import Parked
from callboard.core.step import Step
from callboard.core.values import digest

Terms = dict[str, Any]  # an `Assign` as the journal keeps it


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
        try:
            answer = self.answer(terms)
        except Parked:
            deadline = self._standing().get("deadline")
            if terms is None or deadline is None or self.step.execution.now() < deadline:
                raise Parked([self.id], deadline) from None
            await self._lapse(terms)
            answer = self.answer(terms)
        if answer.expired == "reject":
            raise Expired("Nobody answered before the deadline.")
        return answer

    def open(self, event: str, terms: Terms | None, deadline: float | None = None) -> Request:
        """Put it in the inbox, as a "request"; or put it there again, "reminded" or "escalated"."""
        step, execution, request_id = self.step, self.step.execution, self.id
        data = {"kind": self.kind, "title": self.title, "payload": self.payload} if event == "request" else {}
        if terms is not None:
            deadline = deadline or (terms["period"] and execution.now() + terms["period"])
            data |= {"assignee": terms["assignee"], "deadline": deadline, "terms": terms}
        entry = step.write(event, id=request_id, **data)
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
        )
        execution.open_requests.add(request_id)
        execution.journal.changes.opened.append(request)
        if self.kind != "event" and not (self.for_user and event == "request"):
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
            event, terms = ("reminded", terms) if then == "remind" else ("escalated", then["escalate"])
            raise Parked([self.id], self.open(event, terms).deadline)

    def _standing(self) -> dict[str, Any]:
        """Its assignee, deadline and terms as they now are. Empty if it was never opened."""
        return next(reversed(history(self.step, self.kind, self.key)), {})


def history(step: Step, kind: str, key: Any) -> list[dict[str, Any]]:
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
