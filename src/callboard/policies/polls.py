"""Putting one request to several people. Each has a seat: a step beside the asking one, with its own request.

The asking step records the request and its outcome as if one person had answered, so nothing else need know.
"""

import contextlib
import dataclasses
import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, cast

from callboard.base.errors import CallboardError, Parked
from callboard.base.values import digest, dumps
from callboard.core.requests import Asking, Expired, history
from callboard.core.step import Step
from callboard.journal.entries import Data, Entry, Terms
from callboard.journal.records import Answer

SEAT = "~vote:"
_OF_ANSWER = [field.name for field in dataclasses.fields(Answer)]
_SHOWN = ("by", "value", "reason", "at")  # of a vote, to those who have yet to give theirs


async def poll(asking: Asking, terms: Terms) -> None:
    """Write the step's answer, or park."""
    if asking.for_user:
        raise CallboardError("A question to the user cannot be assigned to several people.")
    rejects = False if asking.kind in ("approval", "correction") else None
    await Poll(asking, terms, True if asking.kind == "approval" else None, rejects).run()


@dataclasses.dataclass
class Poll:
    asking: Asking
    terms: Terms
    approve: Any  # once this answer is out of reach, `reject` is taken. Either may be None
    reject: Any
    repeats: bool = False  # without agreement they vote again
    earlier: Sequence[Entry] = ()  # of a poll that this replaces: its people keep their seats and deadlines
    keeps_votes: bool = False

    async def run(self) -> str | None:
        """Gives the assignee of the seat that decided it."""
        asking, step = self.asking, self.asking.step
        if not history(step, asking.kind, asking.key):
            data: Data = {"kind": asking.kind, "title": asking.title, "payload": asking.payload}
            data |= {} if asking.arguments is None else {"arguments": asking.arguments}
            step.write("request", **(Data(id=asking.id) | data | {"deadline": None, "terms": self.terms}))
            self._carry_over()
        ids = {data["id"] for data in history(step, asking.kind, asking.key)}
        if any(entry.kind == "answer" and entry.data["id"] in ids for entry in step.entries):
            return None
        for round in itertools.count(1):
            outcome, assignee = await self._count(seats := self._seats(round))
            await close(seats, mark=True)
            if outcome is not None or not self.repeats:
                split = Answer(None, step.execution.now(), None, "They did not agree.", "reject")
                step.write("answer", id=asking.id, **dataclasses.asdict(outcome or split))
                return assignee
        raise AssertionError

    def _seats(self, round: int) -> list[Step]:
        tag = digest(self.asking.kind, self.asking.key, round, length=6)
        numbers = range(1, len(self.terms["assignees"]) + 1)
        return [self.asking.step.aside(f"{SEAT[1:]}{tag}:{number}") for number in numbers]

    async def _count(self, seats: list[Step]) -> tuple[Answer | None, str | None]:
        execution = self.asking.step.execution
        while True:
            cast = _counted(seats)
            for length in range(1, len(cast) + 1):
                is_over, outcome = self._outcome([vote for _, vote in cast[:length]], len(seats) - length)
                if is_over:
                    return outcome, self._assignee(seats, cast[length - 1][0])
            waiting = self._waiting(seats, cast)
            if arrived := [asking for asking in waiting.values() if asking.id in execution.answers]:
                first = min(arrived, key=lambda asking: execution.answers[asking.id].at)
                _take(first.step, first.id, cast)
                continue
            waits = []
            for index, asking in waiting.items():
                if not history(asking.step, asking.kind, asking.key):
                    asking.open("request", *self._terms(index, asking.step.entries))
                try:
                    with contextlib.suppress(Expired):
                        await asking.answer_in_time(None)
                    break
                except Parked as parked:
                    waits.append(parked)
            else:
                if cast or any(seat.count("answer") for seat in seats):
                    await _show(list(waiting.values()))
                raise Parked.together(waits)

    def _outcome(self, votes: list[Answer], left: int) -> tuple[bool, Answer | None]:
        """Whether the last of these votes ends it, and how."""
        need, last = self.terms["need"], votes[-1]
        given = [vote for vote in votes if vote.expired != "reject"]
        counts = Counter(dumps(vote.value) for vote in given)
        if last.expired != "reject" and counts[dumps(last.value)] >= need:
            value = last.value
        else:
            rivals = [count for value, count in counts.items() if value != dumps(self.reject)]
            is_paired = self.approve is not None and self.reject is not None
            if left + (counts[dumps(self.approve)] if is_paired else max(rivals, default=0)) >= need:
                return False, None
            if last.expired == "reject" or self.reject is None:
                return True, last if last.expired == "reject" else None
            value = self.reject
        behind = (v for v in given if (v.value != self.approve if value == self.reject else v.value == value))
        reason = "; ".join(dict.fromkeys(vote.reason for vote in behind if vote.reason)) or None
        return True, dataclasses.replace(last, value=value, reason=reason)

    def _assignee(self, seats: list[Step], index: int) -> str:
        held = (entry.data.get("assignee") for entry in reversed(seats[index].entries))
        return next(filter(None, held), self.terms["assignees"][index])

    def _waiting(self, seats: list[Step], cast: list[tuple[int, Answer]]) -> dict[int, Asking]:
        schema = self.asking.schema
        if self.asking.kind == "approval" and self.terms["need"] > 1:
            schema = {"type": "boolean"}  # the others would not have seen an edit
        shown = [
            {"assignee": self._assignee(seats, index)} | {key: getattr(vote, key) for key in _SHOWN}
            for index, vote in cast
        ]
        votes = {"need": self.terms["need"], "of": len(seats), "cast": shown}
        # A seat whose answer did not count is asked again.
        waiting = {
            index: dataclasses.replace(
                self.asking, step=seat, schema=schema, key=seat.count("answer"), arguments=None, votes=votes
            )
            for index, seat in enumerate(seats)
            if index not in dict(cast)
        }
        votes["requests"] = [asking.id for asking in waiting.values()]
        return waiting

    def _terms(self, index: int, earlier: Iterable[Entry]) -> tuple[Terms, float | None]:
        own = {key: value for key, value in self.terms.items() if key not in ("assignees", "need")}
        return carried(cast(Terms, own | {"assignee": self.terms["assignees"][index]}), earlier)

    def _carry_over(self) -> None:
        polls = [entry for entry in self.earlier if "assignees" in entry.data.get("terms", ())]
        old = [entry for entry in self.earlier if polls and entry.seq > polls[-1].seq and SEAT in entry.name]
        if not old:
            return
        seats, last_round = self._seats(1), old[-1].name.rpartition(":")[0]
        pairs = enumerate(zip(polls[-1].data["terms"]["assignees"], self.terms["assignees"], strict=False))
        same = {f"{last_round}:{index + 1}": index for index, (was, now) in pairs if was == now}
        for entry in old if self.keeps_votes else ():
            if entry.name in same and entry.kind == "answer" and "uncounted" not in entry.data:
                seats[same[entry.name]].write("answer", **entry.data)
        waiting = self._waiting(seats, _counted(seats))
        for name, index in same.items():
            if index in waiting:
                waiting[index].open("request", *self._terms(index, (e for e in old if e.name == name)))


def carried(terms: Terms, earlier: Iterable[Entry]) -> tuple[Terms, float | None]:
    """Asked anew, a request stays with the same person, whose time does not start again.

    The old terms cannot simply be kept, since their default may no longer be among the answers.
    """
    held = [entry.data for entry in earlier if "terms" in entry.data]
    if not held or "assignees" in (old := held[-1]["terms"]):
        return terms, None
    level = _escalations(terms)[-len(_escalations(old)) :][0]
    if old.get("passed_from", old["assignee"]) != level["assignee"]:  # the case now names someone else
        return level, None
    deputy = {"assignee": old["assignee"], "passed_from": level["assignee"]} if "passed_from" in old else {}
    return cast(Terms, level | deputy), held[-1]["deadline"]


def _escalations(terms: Terms) -> list[Terms]:
    then = terms["then"]
    return [terms, *(_escalations(then["escalate"]) if isinstance(then, dict) and "escalate" in then else [])]


def is_same_person(one: str | None, other: str | None) -> bool:
    spelt = {"".join(unicodedata.normalize("NFKC", name or "").casefold().split()) for name in (one, other)}
    return bool(one and other) and len(spelt) == 1


def _counted(seats: list[Step]) -> list[tuple[int, Answer]]:
    """In the order in which they were taken, each with its seat's index."""
    answers = [(e.seq, i, e.data) for i, seat in enumerate(seats) for e in seat.entries if e.kind == "answer"]
    votes: list[tuple[int, Answer]] = []
    for _, index, data in sorted(answers, key=lambda answer: answer[0]):
        if "uncounted" not in data and not any(is_same_person(data["by"], vote.by) for _, vote in votes):
            votes.append((index, Answer(*map(cast(Any, data).get, _OF_ANSWER))))
    return votes


def _take(seat: Step, request_id: str, votes: list[tuple[int, Answer]] | None) -> bool:
    """Record a seat's answer, if it has come. Without `votes`, the counting is over."""
    if (answer := seat.execution.take_answer(request_id)) is None:
        return False
    marks: Any = {"uncounted": "late"} if votes is None else {}
    if any(is_same_person(answer.by, vote.by) for _, vote in votes or ()):
        marks["uncounted"] = "repeated"
    seat.write("answer", id=request_id, **dataclasses.asdict(answer), **marks)
    return True


async def close(seats: Sequence[Step], mark: bool = False) -> None:
    """Withdraw the requests that are still open. A vote that was stored just before is still recorded."""
    left = [(seat, seat.entries[-1].data["id"]) for seat in seats if seat.entries]
    if not (left := [(seat, request_id) for seat, request_id in left if seat.entries[-1].kind != "answer"]):
        return
    execution = seats[0].execution
    execution.journal.changes.withdrawn.extend(request_id for _, request_id in left)
    await execution.journal.committed()
    await execution.check_inbox()
    for seat, request_id in left:
        execution.open_requests.discard(request_id)
        if not _take(seat, request_id, None) and mark:
            nobody = dataclasses.asdict(Answer(None, execution.now()))
            seat.write("answer", id=request_id, **nobody, uncounted="withdrawn")


async def _show(waiting: list[Asking]) -> None:
    """Those who have yet to answer see the votes so far."""
    execution, votes = waiting[0].step.execution, waiting[0].votes
    await execution.journal.committed()
    for request in await execution.store.open_requests(execution.run.id):
        if request.votes != votes and any(request.id == asking.id for asking in waiting):
            execution.journal.changes.opened.append(dataclasses.replace(request, votes=votes))
