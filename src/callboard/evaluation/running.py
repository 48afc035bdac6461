"""A whole evaluation: every case, on one app or two, within a budget."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack

from callboard.agents.model_call import check_priced
from callboard.base.errors import CallboardError, Stopped
from callboard.base.options import check_count
from callboard.base.private import make_private
from callboard.base.threads import call
from callboard.base.values import adapter, canonical, digest, dumps
from callboard.core.context import Target
from callboard.evaluation.app import App, Subject
from callboard.evaluation.attempt import CutOff, Rules, Trial
from callboard.evaluation.reading import Source, read_cases
from callboard.evaluation.report import Attempt, Comparison, Report
from callboard.evaluation.scoring import Scorer
from callboard.evaluation.stand_ins import budget_used, function_names, replacements
from callboard.journal import failures
from callboard.journal.budget import Budget, Meter, Usage, used
from callboard.journal.store import Store
from callboard.models import Model, load_model
from callboard.stores import open_store

_CONCURRENCY = 8


class Options(TypedDict, total=False):
    repeats: int
    scorers: Sequence[Callable[..., Any]]
    judge: Model | str | None
    replace: Mapping[Any, Any]
    setup: Callable[[], Any] | None
    replay: bool
    live: Collection[Any] | bool
    concurrency: int | None
    budget: Budget | None
    store: str | os.PathLike[str]
    fresh: bool
    columns: Mapping[str, str]
    sheet: str | None
    encoding: str | None


async def evaluate(app: App | Target, cases: Source, **options: Unpack[Options]) -> Report:
    """Play cases, from a file or a list of dicts, to an app. Faults in them are raised before anything runs.

    Args:
        repeats: Attempts at each case.
        scorers: Functions that give True or False, from `output`, `expected`, `input`, `case` and so on.
        judge: The model that applies rubrics. By default the app's.
        replace: By the name of a tool or function, a value or a function that takes its place.
        setup: Called before each attempt, to reset whatever the app changes.
        replay: Use the cases' recordings instead of models and functions, and fail where behaviour differs.
        live: The functions that really run in a replay, or True for all.
        budget: For the whole evaluation. When it is spent, the report is `unfinished`.
        store: A file for the runs. With one, an unfinished evaluation goes on where it was, unless `fresh`.
        columns: For a key of a case, the column that holds it.
    """
    (report,) = await Evaluation([app], cases, options).run()
    return report


async def compare(a: App | Target, b: App | Target, cases: Source, **options: Unpack[Options]) -> Comparison:
    """Play the same cases to two apps. The options are those of `evaluate`."""
    return Comparison(*await Evaluation([a, b], cases, options).run())


class _Job(NamedTuple):
    key: str
    side: int
    number: int  # of the case


class Evaluation:
    def __init__(self, apps: Sequence[App | Target], source: Source, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            known = ", ".join(Options.__annotations__)
            raise CallboardError(
                f"There is no option {unknown.pop()!r}; choose from {known}, or give an App."
            )
        self._subjects = subjects = [Subject(app) for app in apps]
        if len({subject.name for subject in subjects}) < len(subjects):
            for letter, subject in zip("AB", subjects, strict=True):
                subject.name += f" ({letter})"
        self._repeats = check_count(options.get("repeats", 1), "repeats")
        self._budget = options.get("budget") or Budget()
        if not isinstance(self._budget, Budget) or self._budget.tool_calls is not None:
            raise CallboardError("An evaluation's budget is Budget(model_calls=, tokens=, cost=, seconds=).")
        self._rules = rules = _rules(subjects, options)
        self._setup = options.get("setup")
        # The local model answers one call at a time, so a queue would only distort the latency.
        is_local = any(name.startswith("local:") for subject in subjects for name in subject.model_names)
        usual = 1 if self._setup or (is_local and not rules.replay) else _CONCURRENCY
        self._concurrency = check_count(options.get("concurrency") or usual, "the concurrency")
        self.notes: list[str] = []
        reading = options.get("columns"), options.get("sheet"), options.get("encoding")
        check = functools.partial(rules.check, subjects=subjects, notes=self.notes)
        self._cases = read_cases(source, check, self.notes, *reading)
        unused = dict.fromkeys(name for case in self._cases for name in case.unused)
        if unused and not rules.scorers:
            self.notes.append(f"No check reads these columns: {', '.join(unused)}.")
        for subject in () if rules.replay else subjects:
            subject.check_models(self._budget.cost is not None)
        is_judged = any(checks.rubric for case in self._cases for checks in case.all_checks)
        if self._budget.cost is not None and is_judged and rules.judge:
            check_priced(rules.judge)
        self._location = options.get("store", "memory")
        self._progress = Progress(self._location, self._identity(source, options))
        if options.get("fresh"):
            self._progress.forget()
        self._jobs = self._plan()
        earlier = self._progress.read()
        self.done = {job.key: earlier[job.key] for job in self._jobs if job.key in earlier}
        self.total, self.resumed = len(self._jobs), len(self.done)
        self.meter = Meter("", self._budget, Usage())
        self._halted: str | None = None

    def _identity(self, source: Source, options: Options) -> str:
        rules = self._rules
        return digest(
            os.path.realpath(source) if isinstance(source, str | os.PathLike) else None,
            [subject.fingerprint for subject in self._subjects],
            [scorer.name for scorer in rules.scorers],
            canonical([rules.judge and rules.judge.name, dict(rules.replace), options.get("live")]),
            rules.replay,
            length=12,
        )

    def _plan(self) -> list[_Job]:
        """The apps take turns, so that a slow spell or an early end is the same for both."""
        jobs, seen = [], Counter[str]()
        for number, case in enumerate(self._cases):
            seen[content := digest(canonical(case.row))] += 1
            for repeat in range(self._repeats):
                sides = list(range(len(self._subjects)))[:: -1 if (number + repeat) % 2 else 1]
                jobs += [_Job(f"{content}:{seen[content]}:{repeat}:{side}", side, number) for side in sides]
        return jobs

    async def run(self) -> list[Report]:
        store, token = open_store(self._location), secrets.token_hex(3)
        self.meter.since = time.monotonic()
        running: set[asyncio.Task[None]] = set()
        try:
            for job in (job for job in self._jobs if job.key not in self.done):
                while running and not self._has_room(len(running)):
                    await _one_of(running)
                if self._is_spent():
                    break
                running.add(asyncio.create_task(self._attempt(job, store, token)))
            while running:
                await _one_of(running)
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
            await store.close()
        if len(self.done) == self.total:
            self._progress.forget()  # whoever asks again wants to know how the app does now
        return self._reports()

    def _has_room(self, running: int) -> bool:
        """Near the end of a budget, start only what it can be expected to finish."""
        usage, budget, made = self.meter.usage, self._budget, len(self.done) - self.resumed
        limits = {kind: getattr(budget, kind) for kind in ("model_calls", "tokens", "cost")}
        return running < self._concurrency and all(
            limit is None or (made and (used(usage, kind) or 0) * (1 + (running + 1) / made) <= limit)
            for kind, limit in limits.items()
        )

    def _is_spent(self) -> bool:
        try:
            self.meter.check_model_call()
            if (left := self.meter.seconds_left(time.monotonic())) is not None and left <= 0:
                raise self.meter.out_of_time()
        except Stopped as stop:
            self._halted = self._halted or budget_used(stop)
        return self._halted is not None

    async def _attempt(self, job: _Job, store: Store, token: str) -> None:
        if self._setup is not None:
            try:
                await call(self._setup)
            except Exception as error:
                raise CallboardError(f"The setup failed: {failures.describe(error)}") from error
        subject = self._subjects[job.side]
        trial = Trial(self._rules, subject, self._cases[job.number], store, self.meter)
        try:
            # Under a name of its own, so that no worker ever takes a run over and calls the real tools.
            attempt = await trial.run(job.number, f"eval:{subject.name}:{token}")
        except CutOff as cut:
            self._halted = self._halted or str(cut)
        else:
            self._progress.add(job.key, attempt)
            self.done[job.key] = attempt

    def _reports(self) -> list[Report]:
        lacking = {job.number for job in self._jobs if job.key not in self.done}
        attempts: list[list[Attempt]] = [[] for _ in self._subjects]
        for key, side, number in self._jobs:
            if number not in lacking:  # rows may have moved since an earlier command made the attempt
                moved = dataclasses.replace(self.done[key], index=number, case=self._cases[number].label)
                attempts[side].append(moved)
        notes = list(dict.fromkeys(self.notes))
        if self.resumed:
            notes.append(f"{self.resumed:,} of the attempts were made before an interruption.")
        unfinished, replay = self._halted if lacking else None, self._rules.replay
        return [
            Report(s.name, s.model_names, len(self._cases), self._repeats, made, unfinished, notes, replay)
            for s, made in zip(self._subjects, attempts, strict=True)
        ]


def _rules(subjects: Sequence[Subject], options: Options) -> Rules:
    replay, live, scorers = options.get("replay", False), options.get("live", ()), options.get("scorers", ())
    if live and not replay:
        raise CallboardError("Only a replay takes `live`. Otherwise every function runs, unless replaced.")
    names = [] if isinstance(live, bool) else [live] if isinstance(live, str) else live
    names = function_names(names, subjects, "run live")
    judge = options.get("judge") or subjects[0].model or os.environ.get("CALLBOARD_MODEL")
    judge = judge or getattr(subjects[0].root, "_model", None)
    return Rules(
        scorers=[Scorer(each) for each in ([scorers] if callable(scorers) else scorers)],
        judge=load_model(judge) if judge else None,
        replace=replacements(options.get("replace", {}), subjects),
        replay=replay,
        is_live=lambda name: live is True or name in names,
    )


async def _one_of(running: set[asyncio.Task[None]]) -> None:
    finished, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    for task in finished:
        running.remove(task)
        task.result()


class Progress:
    def __init__(self, store: str | os.PathLike[str], identity: str) -> None:
        name = os.fspath(store)
        if "://" in name:
            raise CallboardError('An evaluation keeps a store of its own. Give a file path, or "memory".')
        is_kept = name not in ("memory", ":memory:")
        self._path = Path(f"{os.path.expanduser(name)}.{identity}.jsonl") if is_kept else None

    def read(self) -> dict[str, Attempt]:
        found: dict[str, Attempt] = {}
        for line in self._path.read_bytes().splitlines() if self._path and self._path.exists() else ():
            with contextlib.suppress(ValueError):  # a kill cut it short
                key, attempt = json.loads(line)
                found[key] = adapter(Attempt).validate_python(attempt)
        return found

    def add(self, key: str, attempt: Attempt) -> None:
        if self._path is None:
            return
        try:
            make_private(self._path)
            with self._path.open("a", encoding="utf-8") as file:
                file.write("\n" + dumps([key, dataclasses.asdict(attempt)]))
        except OSError as error:
            raise CallboardError(f"Cannot write {self._path}: {error.strerror}.") from None

    def forget(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
