"""One attempt at one case: checked beforehand, then played and scored."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from callboard.core.budget import Meter
from callboard.core.errors import CallboardError, StoreError
from callboard.core.results import find_run
from callboard.core.stand_ins import stand_ins
from callboard.core.store import Store
from callboard.evaluation.app import Subject, nearest, suggestion
from callboard.evaluation.cases import Case, Checks
from callboard.evaluation.observing import Observed
from callboard.evaluation.playing import Player
from callboard.evaluation.replaying import differences, steps_of
from callboard.evaluation.report import Attempt
from callboard.evaluation.scoring import JUDGE, Scorer, brief, failures_of, routed_to, shown
from callboard.evaluation.stand_ins import NOT_RECORDED, StandIns
from callboard.models import Model
from callboard.runner import Runner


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

    def check(self, case: Case, subjects: Sequence[Subject], notes: list[str]) -> None:
        """Raise a ValueError for a case that could never pass, or never fail."""
        if self.replay and not case.recording:
            raise ValueError("it has no recording to replay; `callboard record` makes cases that do")
        if not (self.replay or self.scorers or any(checks.has_checks for checks in case.all_checks)):
            raise ValueError(f"it checks nothing; give it one of {', '.join(Checks.model_fields)}")
        for subject in subjects:
            try:
                subject.fitted(case.turns[0].input)
            except CallboardError as error:
                raise ValueError(str(error)) from None
        for turn in () if self.replay else case.turns:
            _check_among(turn.event, "event", {name for subject in subjects for name in subject.events})
        # In a replay, a tool that is gone is a difference to report, not a fault of the file.
        for checks in () if self.replay else case.all_checks:
            if checks.rubric and self.judge is None:
                raise ValueError("its rubric needs a model to judge by; give --judge, or judge= in Python")
            _check_among(checks.state, "state", {name for subject in subjects for name in subject.states})
            for name in (*checks.tools, *checks.not_tools):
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
        player = Player(
            self._subject, case, self._store, f"{app}:{given.session}" if case.user else app, given
        )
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
            input=case.turns[0].input,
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
        for index, turn in enumerate(case.turns):
            prefix, began = f"turn {index + 1}: " * (len(case.turns) > 1), time.perf_counter()
            try:
                with _using(self._stand_ins):
                    seen = await player.play(index)
            except StoreError:
                raise
            except CallboardError as error:
                raise CallboardError(f"{prefix}{error}") from None
            finally:
                self._seconds += time.perf_counter() - began
            self._output, status = seen.json, seen.result.status
            wanted = turn.status or (case.status if turn is case.turns[-1] else None)
            if status not in ("done", "waiting", wanted) and not self._was_recorded(seen):
                raise CallboardError(f"{prefix}The run {status}: {seen.result.reason}")
            await self._score(turn, seen, player, prefix)
        seen = await player.observed()
        await self._score(case, seen, player, "")
        self._failures += [f"nobody was asked for the answer {shown(a)}" for a in player.unused_answers]
        for scorer in self._rules.scorers:
            self._failures += filter(None, [await scorer.failure(case, seen)])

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
            with _using(self._judging):
                judged = await runner.run(brief(checks, player.said, seen))
            if judged.status != "done":
                raise CallboardError(f"The judge {judged.status}: {judged.reason}")
            failures += [f"the judge says: {judged.output.reason}"] * (not judged.output.meets_rubric)
        self._failures += [prefix + failure for failure in failures]


@contextlib.contextmanager
def _using(given: StandIns) -> Iterator[None]:
    token = stand_ins.set(given)
    try:
        yield
    finally:
        stand_ins.reset(token)
