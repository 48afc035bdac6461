"""Nodes that wait: for a person, and for a time."""

import asyncio
import itertools
from dataclasses import dataclass
from typing import Any, Generic, Literal, cast

from typing_extensions import TypeVar

from callboard.base.calendars import CLOCK_SLACK
from callboard.base.errors import Parked, Rejected
from callboard.base.fields import Proposal
from callboard.base.values import adapter, decode, explain, gist, same
from callboard.core.node import Node
from callboard.core.requests import Asking, Assign, Expired, asked_again, history, with_edit
from callboard.core.step import Step
from callboard.journal.records import Answer

T = TypeVar("T", default=Any)


@dataclass(frozen=True)
class Decision(Generic[T]):
    """What became of a proposal. It is true if approved."""

    approved: bool
    value: T  # the proposal, as the person left it
    edited: bool = False
    by: str | None = None
    reason: str | None = None
    expired: bool = False  # the deadline decided, and not a person

    def __bool__(self) -> bool:
        return self.approved


@dataclass
class Ask(Node):
    """A question. Its input is the request's payload."""

    title: str
    output_type: Any = str
    assign: Assign | None = None
    for_user: bool = False
    screens: bool = True  # guardrails see an exchange with the user, unless the caller attends to that
    name = "ask"
    kind = "ask"

    def identity(self, input: Any) -> Any:
        return [input]  # the title may be reworded; but a yes holds only for the gist that was shown

    async def execute(self, step: Step, input: Any) -> Any:
        (kind, schema), title = self._form(input), self.title
        for refused in itertools.count():
            key = [step.fingerprint, step.count("retry"), refused]
            asked = history(step, kind, key) if kind in ("approval", "correction") else []
            shown = asked[0]["title"] if asked else title  # a reminder must not ask for a yes to other words
            asking = Asking(step, kind, shown, schema, input, key, self.for_user)
            try:
                answer = await asking.answer_in_time(self.assign)
            except Expired as silence:
                if kind != "approval":
                    raise
                answer = Answer(False, step.execution.now(), reason=str(silence), expired="reject")
            if answer.value is not False and gist(title) != gist(shown):
                title = f"This has changed since it was approved. {self.title}"
                continue
            try:
                return self._read(answer, input)
            except ValueError as error:
                title = asked_again(self.title, explain(error))

    def _form(self, payload: Any) -> tuple[str, dict[str, Any]]:
        kind = "approval" if self.output_type is bool else "question"
        return kind, adapter(str if self.for_user else self.output_type).json_schema()

    def _read(self, answer: Answer, payload: Any) -> Any:
        return decode(answer.value, self.output_type)


class Approve(Ask):
    def __init__(self, title: str, proposal: Proposal, assign: Assign | None) -> None:
        super().__init__(title, cast(Any, Decision)[proposal.kind], assign)
        self._proposal = proposal

    def _form(self, payload: Any) -> tuple[str, dict[str, Any]]:
        if payload["proposal"] is None:
            return "approval", {"type": "boolean"}
        return "approval", with_edit(adapter(self._proposal.kind).json_schema())

    def _read(self, answer: Answer, payload: Any) -> Any:
        proposal = self._proposal.value
        value = self._proposal.edited(answer.value["edit"]) if isinstance(answer.value, dict) else proposal
        approved, expired = answer.value is not False, answer.expired is not None
        is_edited = not same(value, proposal) and value != proposal
        return Decision(approved, value, is_edited, answer.by, answer.reason, expired)


class Correct(Ask):
    def __init__(self, title: str, draft: Proposal, assign: Assign | None) -> None:
        super().__init__(title, draft.kind, assign)
        self._draft = draft

    def _form(self, payload: Any) -> tuple[str, dict[str, Any]]:
        return "correction", with_edit(adapter(self.output_type).json_schema(), bare=True)

    def _read(self, answer: Answer, payload: Any) -> Any:
        value = answer.value
        if value is False:
            raise Rejected(f"A person rejected the draft. {answer.reason or ''}".strip())
        if isinstance(value, dict) and value.keys() == {"edit"}:
            return self._draft.edited(value["edit"])
        return self._draft.value if value is True else self._draft.replaced(value)


class BreakTie(Ask):
    """The journal keeps an index, so that the caller gets back the very candidate that it gave."""

    def __init__(self, title: str, candidates: list[Any], assign: Assign | None) -> None:
        super().__init__(title, Literal[tuple(range(len(candidates)))], assign)
        self._candidates = candidates

    def _form(self, payload: Any) -> tuple[str, dict[str, Any]]:
        return "tie_break", {"type": "integer", "enum": list(range(len(self._candidates)))}

    def _read(self, answer: Answer, payload: Any) -> Any:
        return int(answer.value)

    def restore(self, stored: Any, input: Any) -> Any:
        return self._candidates[stored]


@dataclass
class Sleep(Node):
    """Its input is a number of seconds. The run parks only if more than `stay_up` of them are left."""

    stay_up: float = 0.0
    name = "sleep"
    kind = "sleep"

    def identity(self, input: Any) -> None:
        return None  # a timer that is already running keeps its time

    async def execute(self, step: Step, input: float) -> None:
        now = step.execution.now()
        if step.started is None or step.started.at > now + CLOCK_SLACK:
            step.start(until=now + input)
        until = step.started.data["until"] if step.started else now
        if until - now > self.stay_up:
            raise Parked(wake_at=until)
        if now < until:
            await asyncio.sleep(until - now)
