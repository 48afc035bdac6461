"""One attempt at one case: checked beforehand, played in a session and on a clock of its own, and scored."""

import dataclasses
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from callboard.agents.agent import Agent
from callboard.answers import first_fitting, readings
from callboard.base.calendars import read_moment
from callboard.base.errors import CallboardError, StoreError
from callboard.base.values import as_text, jsonable
from callboard.evaluation.app import Subject, nearest, suggestion
from callboard.evaluation.cases import Case, Checks, Customer, Turn
from callboard.evaluation.observed import Observed, calls_in, reached_in
from callboard.evaluation.replay import differences, steps_of
from callboard.evaluation.report import Attempt
from callboard.evaluation.scoring import JUDGE, Scorer, brief, failures_of, routed_to, shown
from callboard.evaluation.stand_ins import NOT_RECORDED, NoModel, StandIns
from callboard.journal.budget import Meter
from callboard.journal.entries import Entry
from callboard.journal.records import Request
from callboard.journal.store import Store
from callboard.journal.views import Result, find_run
from callboard.models import Model, load_model
from callboard.policies.conversation import consent
from callboard.runner import Runner, host_of

_MOST_TIMERS = 1000  # in one turn
_ROLE = (
    "You play a customer who is chatting with a company's assistant. Write only the customer's next message, "
    "briefly. Give a detail when you are asked for it, and invent none. When your business is settled, or "
    "cannot be, write only [DONE].\n\nWho you are, and what you want:\n"
)
_DONE = re.compile(r"\[DONE\]|###STOP###|^\W*DONE\W*$")


class Player:
    def __init__(self, subject: Subject, case: Case, store: Store, app: str, stand_ins: StandIns) -> None:
        self.run_ids: list[str] = []
        self.said: list[str] = []  # the conversation so far, for a judge
        self.unused_answers = list(case.answers)
        self._subject, self._case, self._store, self._stand_ins = subject, case, store, stand_ins
        # Of the real time.
        self._ahead = read_moment(case.starts_at, None).timestamp() - time.time() if case.starts_at else 0.0
        self._entries: list[Entry] = []
        self._read: dict[str, int] = {}
        self._latest: Result | None = None
        self._runner = Runner(
            subject.root,
            store=store,
            app=app,
            model=subject.model or (NoModel() if stand_ins.replays else None),
            deps=subject.app.deps,
            budget=subject.app.budget,
            clock=self._now,
        )

    def _now(self) -> float:
        return time.time() + self._ahead

    @property
    def told(self) -> str:
        """What the user has been told since they last spoke."""
        if (result := self._latest) is None:
            return ""
        output = [] if result.output is None else [as_text(jsonable(result.output, "The output"))]
        return "\n\n".join(dict.fromkeys([*result.said, *output]))

    async def awaits_user(self) -> bool:
        return any(request.for_user for request in await self._open())

    async def play(self, turn: Turn, following: Sequence[Turn] = ()) -> Observed:
        """Raises `CallboardError` if the app is not ready for this turn."""
        if self.told:
            self.said.append(f"Assistant: {shown(self.told, 2000)}")
        await getattr(self, f"_{turn.action}")(turn)
        user_replies = following[0].action == "input" if following else bool(self._case.customer)
        for _ in range(_MOST_TIMERS + len(self.unused_answers)):
            requests = [r for r in await self._open() if not (r.for_user and user_replies)]
            if requests and self.unused_answers:
                await self._give(requests[0], self.unused_answers.pop(0))
            elif (following and following[0].action == "wait") or not await self._wake_from_sleep():
                break
        start = len(self._entries)
        for run_id in self.run_ids:
            if new := await self._store.entries(run_id, after=self._read.get(run_id, 0)):
                self._read[run_id] = new[-1].seq
                self._entries += new
        return await self.observed(start)

    async def observed(self, start: int = 0) -> Observed:
        assert self._latest is not None
        entries, run = self._entries[start:], await find_run(self._store, self._latest.run_id)
        case_data = run.cases.get(run.root, {}).get("case")
        calls = calls_in(entries, self._stand_ins.made)
        return Observed(self._latest, calls, reached_in(entries, run.root), case_data)

    async def close(self) -> None:
        await host_of(self._runner).driver.close()  # the store is shared

    async def _input(self, turn: Turn) -> None:
        self.said.append(f"User: {shown(turn.input, 8000)}")
        input = turn.input
        if not await self.awaits_user():
            input = self._subject.fitted(input)
        elif not isinstance(input, list):
            input = as_text(input)
        self._note(await self._runner.run(input, session=self._stand_ins.session, user=self._case.user))

    async def _answer(self, turn: Turn) -> None:
        requests = sorted(
            await self._open(), key=lambda r: (r.for_user, not (turn.by and r.assignee == turn.by))
        )
        if (wanted := turn.request) is not None:
            requests = [r for r in requests if wanted in (r.path, r.assignee) or wanted in r.title]
        if not requests:
            raise CallboardError(f"No request is open for the answer {shown(turn.answer)}.")
        await self._give(requests[0], turn.answer, turn.by, turn.reason)

    async def _give(
        self, request: Request, value: Any, by: str | None = None, reason: str | None = None
    ) -> None:
        if request.kind == consent.KIND:  # only the user's own message answers it
            return await self._input(Turn(input="Yes" if value is True else value or "No"))
        value = first_fitting([value, *readings(as_text(value), request)], request)
        self.said.append(f"A person, asked {shown(request.title)}: {shown(value, 2000)}")
        by = by or (f"voter {len(request.votes['cast']) + 1}" if request.votes else None)
        self._note(await self._runner.answer(request.id, value, by=by, reason=reason))

    async def _event(self, turn: Turn) -> None:
        assert turn.event is not None
        self.said.append(f"Event {turn.event}: {shown(turn.data, 2000)}")
        self._note(await self._runner.send(self.run_ids[-1], turn.event, turn.data, by=turn.by))

    async def _wait(self, turn: Turn) -> None:
        """Each timer fires at its own time. A recording has a turn for each time that one really did."""
        end = self._ahead + turn.wait
        if self._case.recording:
            self._ahead = end
        for _ in range(_MOST_TIMERS):
            timers = await self._timers()
            if not timers or timers[0][0] > time.time() + end:
                break
            await self._fire(*timers[0])
        self._ahead = max(self._ahead, end)

    async def _wake_from_sleep(self) -> bool:
        """A run that only sleeps is skipped ahead. Deadlines and a procedure's timers need a `wait` turn."""
        assert self._latest is not None
        run = await find_run(self._store, self._latest.run_id)
        if run.status != "waiting" or run.due_at is None or self._case.recording:
            return False
        if run.cases or await self._store.open_requests(run.id):
            return False
        await self._fire(run.due_at, run.id)
        return True

    async def _timers(self) -> list[tuple[float, str]]:
        runs = [await find_run(self._store, run_id) for run_id in self.run_ids]
        return sorted((r.due_at, r.id) for r in runs if r.status == "waiting" and r.due_at is not None)

    async def _fire(self, due_at: float, run_id: str) -> None:
        self._ahead = max(self._ahead, due_at - time.time() + 0.001)
        self._note(await self._runner.resume(run_id))

    async def _open(self) -> list[Request]:
        return await self._store.inbox(app=self._runner.app, session=self._stand_ins.session)

    def _note(self, result: Result) -> None:
        self._latest = result
        self._stand_ins.number_of(result.run_id)
        if result.run_id not in self.run_ids:
            self.run_ids.append(result.run_id)


class CutOff(Exception):
    """The evaluation's budget ended an attempt, which therefore says nothing about the app."""


@dataclass(frozen=True)
class Rules:
    """What holds for every attempt of an evaluation."""

    scorers: Sequence[Scorer]
    judge: Model | None
    replace: Mapping[str, Any]
    replay: bool
    is_live: Callable[[str], bool]

    def customer_model(self, customer: Customer) -> Model:
        if (model := customer.model or self.judge) is None:
            raise CallboardError("its customer needs a model; give it `model`, or give --judge")
        return load_model(model)

    def check(self, case: Case, subjects: Sequence[Subject], notes: list[str]) -> None:
        """Raise a ValueError for a case that could never pass, or never fail."""
        if self.replay and not case.recording:
            raise ValueError("it has no recording to replay; `callboard record` makes cases that do")
        if not (self.replay or self.scorers or any(checks.has_checks for checks in case.all_checks)):
            raise ValueError(f"it checks nothing; give it one of {', '.join(Checks.model_fields)}")
        for subject in subjects:
            try:
                subject.fitted(case.input)
                if case.customer and not self.replay:
                    self.customer_model(case.customer)
            except CallboardError as error:
                raise ValueError(str(error)) from None
        for turn in () if self.replay else case.turns:
            _check_among(turn.event, "event", {name for subject in subjects for name in subject.events})
        # In a replay, a tool that is gone is a difference to report, not a fault of the file.
        for checks in () if self.replay else case.all_checks:
            if checks.rubric and self.judge is None:
                raise ValueError("its rubric needs a model to judge by; give --judge, or judge= in Python")
            _check_among(checks.state, "state", {name for subject in subjects for name in subject.states})
            for name in (*checks.tools, *checks.not_tools, *(call.tool for call in checks.calls)):
                _check_name(name, "tool", subjects, notes)
            for subject in subjects if checks.agent else ():
                _check_name(checks.agent or "", "agent", [subject], notes)


def _check_among(name: str | None, what: str, known: set[str]) -> None:
    if name is not None and known and name not in known:
        raise ValueError(f"there is no {what} {name!r}. {suggestion(name, known)}")


def _check_name(name: str, what: str, subjects: Sequence[Subject], notes: list[str]) -> None:
    known = {each for subject in subjects for each in subject.names}
    if name in known:
        return
    problem = f"{' or '.join(subject.name for subject in subjects)} has no {what} named {name!r}"
    if nearest(name, known) or not any(subject.may_hide_names for subject in subjects):
        raise ValueError(f"{problem}. {suggestion(name, known)}")
    notes.append(f"{problem}, unless its @node code calls one.")


class Trial:
    def __init__(self, rules: Rules, subject: Subject, case: Case, store: Store, meter: Meter) -> None:
        self._rules, self._subject, self._case, self._store = rules, subject, case, store
        recording = case.recording if rules.replay else None
        self._stand_ins = StandIns(meter, rules.replace, recording, rules.is_live)
        self._judging = StandIns(meter, {})
        self._failures: list[str] = []
        self._routes: list[tuple[str, str]] = []
        self._seconds = 0.0
        self._output: Any = None

    async def run(self, index: int, app: str) -> Attempt:
        case, given, error = self._case, self._stand_ins, None
        # Memories are kept by app and user, and no attempt may learn from another.
        app = f"{app}:{given.session}" if case.user else app
        player = Player(self._subject, case, self._store, app, given)
        try:
            await self._play(player)
        except StoreError:
            raise
        except CallboardError as problem:
            error = str(problem)
        finally:
            await player.close()
        if reason := given.cut_off or self._judging.cut_off:
            raise CutOff(reason)
        runs = [await find_run(self._store, run_id) for run_id in player.run_ids]
        if given.replays:
            found = differences(case.recording, await steps_of(self._store, runs), given.helpers)
            if found:  # they say more than the checks that they make fail
                self._failures, error = found, None if NOT_RECORDED in (error or "") else error
        return Attempt(
            index=index,
            case=case.label,
            input=case.input,
            output=self._output,
            failures=self._failures,
            error=error,
            routes=self._routes,
            usage=dataclasses.replace(given.usage, tool_calls=sum(run.usage.tool_calls for run in runs)),
            judge_usage=self._judging.usage,
            seconds=self._seconds,
            run_ids=player.run_ids,
            notes=[
                f"The {part} at {path} changed since the recording, so a live model may answer otherwise."
                for part, path in given.retold.items()
            ],
        )

    async def _play(self, player: Player) -> None:
        case = self._case
        async for index, turn in self._turns(player):
            prefix = f"turn {index + 1}: " * (len(case.turns) > 1 or bool(case.customer))
            began, following = time.perf_counter(), case.turns[index + 1 : index + 2]
            try:
                with self._stand_ins.in_use():
                    seen = await player.play(turn, following)
            except StoreError:
                raise
            except CallboardError as error:
                raise CallboardError(f"{prefix}{error}") from None
            finally:
                self._seconds += time.perf_counter() - began
            self._output, status = seen.json, seen.result.status
            wanted = turn.status or (None if following else case.status)
            if status not in ("done", "waiting", wanted) and not self._was_recorded(seen):
                raise CallboardError(f"{prefix}The run {status}: {seen.result.reason}")
            await self._score(turn, seen, player, prefix)
        seen = await player.observed()
        await self._score(case, seen, player, "")
        self._failures += [f"nobody was asked for the answer {shown(a)}" for a in player.unused_answers]
        for scorer in self._rules.scorers:
            self._failures += filter(None, [await scorer.failure(case, seen)])

    async def _turns(self, player: Player) -> AsyncIterator[tuple[int, Turn]]:
        """The case's own, and then the customer's, until they are done."""
        case = self._case
        for numbered in enumerate(case.turns):
            yield numbered
        if case.customer is None:
            return
        role = _ROLE + case.customer.instruction
        actor = Agent("customer", instruction=lambda: role)  # a function, so that braces stay text
        model = self._rules.customer_model(case.customer)
        runner = Runner(actor, store=self._store, app="eval:customer", model=model)
        for number in range(case.customer.max_turns):
            # It has not seen the turns that were written for it.
            told = "\n".join([*player.said * (not number), player.told]).strip()
            with self._judging.in_use():
                acted = await runner.run(told or "How can I help you?", session=self._judging.session)
            if acted.status != "done":
                raise CallboardError(f"The customer's model {acted.status}: {acted.reason}")
            text, is_done = _DONE.subn("", acted.output)
            is_needed = not player.run_ids or await player.awaits_user()
            if text.strip() and (is_needed or not is_done):
                yield len(case.turns) + number, Turn(input=text.strip())
            if is_done or not text.strip():
                break
        if not player.run_ids:
            raise CallboardError("The customer's model ended the conversation before it had said anything.")

    def _was_recorded(self, seen: Observed) -> bool:
        """A conversation may have gone on after a run that failed."""
        number = self._stand_ins.number_of(seen.result.run_id)
        ends = (step.output for step in self._case.recording if (step.run, step.path) == (number, ""))
        return self._rules.replay and any(end.get("status") == seen.result.status for end in ends)

    async def _score(self, checks: Checks, seen: Observed, player: Player, prefix: str) -> None:
        failures = list(failures_of(checks, seen))
        if checks.agent:
            got = routed_to(checks.agent, seen, self._subject)
            self._routes.append((checks.agent, got))
            failures[:0] = [f"went to {got}, not {checks.agent}"] * (got != checks.agent)
        if checks.rubric and not self._rules.replay:
            runner = Runner(JUDGE, store=self._store, app="eval:judge", model=self._rules.judge)
            with self._judging.in_use():
                judged = await runner.run(brief(checks, player.said, seen))
            if judged.status != "done":
                raise CallboardError(f"The judge {judged.status}: {judged.reason}")
            failures += [f"the judge says: {judged.output.reason}"] * (not judged.output.meets_rubric)
        self._failures += [prefix + failure for failure in failures]
