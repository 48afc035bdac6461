"""What an evaluation found, with confidence intervals that hold on few cases."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist, fmean, median
from typing import Any, Literal

from callboard.journal.budget import Usage, used

_Z_SQUARED = NormalDist().inv_cdf(0.975) ** 2
_HALVINGS = 30


def interval(values: Sequence[float], least: float, most: float) -> tuple[float, float]:
    """A 95% score interval for the mean of values that lie between `least` and `most`.

    Each possible mean is tested with the variance of the likeliest distribution that has that mean, which may
    put weight on a bound that was never observed. So five equal values do not give an interval of no width.
    For 0 and 1 this is Wilson's interval, and for paired differences of them it is Tango's.
    """
    if not values:
        return least, most
    return _lower_end(values, least), 0.0 - _lower_end([-value for value in values], -most)


def _lower_end(values: Sequence[float], least: float) -> float:
    counts, mean = Counter(values), fmean(values)

    def is_refuted(guess: float) -> bool:
        # That distribution weighs a value by 1 / (1 + tilt * (value - guess)), and the squared score is
        # n * tilt * (mean - guess). So it is enough to see whether the likeliest tilt is past the critical.
        tilt = _Z_SQUARED / (len(values) * (mean - guess))
        if tilt * (guess - least) >= 1:
            return False
        return sum(n * (value - guess) / (1 + tilt * (value - guess)) for value, n in counts.items()) > 0

    low, high = least, mean
    for _ in range(_HALVINGS if mean > least else 0):
        middle = (low + high) / 2
        low, high = (middle, high) if is_refuted(middle) else (low, middle)
    return low


def pass_hat(outcomes: Sequence[Sequence[bool]], k: int) -> float:
    """The chance that k attempts at a case all pass, estimated without bias from k or more of them."""
    return fmean(math.comb(sum(each), k) / math.comb(len(each), k) for each in outcomes)


@dataclass(frozen=True)
class Attempt:
    """One play of one case."""

    index: int  # of the case, from 0
    case: str  # its name, or its place in the file
    input: Any  # of its first turn
    output: Any
    failures: list[str]  # the checks that it failed, or where its replay differs
    error: str | None  # why it could not be played or scored
    routes: list[tuple[str, str]]  # where it should have gone, and where it went
    usage: Usage
    judge_usage: Usage
    seconds: float
    run_ids: list[str]
    notes: list[str]

    @property
    def passed(self) -> bool:
        return not self.failures and self.error is None

    @property
    def problems(self) -> list[str]:
        return [*self.failures, *filter(None, [self.error])]


class _Drawn:
    """`render` is written in terms of this module, so it is imported late."""

    def to_html(self: Any) -> str:
        from callboard.evaluation.render import page

        return page(self)

    def __str__(self: Any) -> str:
        from callboard.evaluation.render import as_plain_text

        return as_plain_text(self)


@dataclass(frozen=True)
class Report(_Drawn):
    """One app's results. The figures are over the cases that had all their repeats."""

    name: str
    models: list[str]
    cases: int
    repeats: int
    attempts: list[Attempt] = field(repr=False)
    unfinished: str | None = None  # why some cases were not run
    notes: list[str] = field(default_factory=list)
    replayed: bool = False

    @cached_property
    def _by_case(self) -> dict[int, list[Attempt]]:
        found: dict[int, list[Attempt]] = {}
        for attempt in self.attempts:
            found.setdefault(attempt.index, []).append(attempt)
        return found

    @cached_property
    def _scores(self) -> list[float]:
        return [fmean(attempt.passed for attempt in each) for each in self._by_case.values()]

    @property
    def pass_rate(self) -> float | None:
        return fmean(attempt.passed for attempt in self.attempts) if self.attempts else None

    @cached_property
    def interval(self) -> tuple[float, float]:
        """95%, for the pass rate on all cases of which these are a sample."""
        return interval(self._scores, 0, 1)

    @property
    def pass_hat(self) -> dict[int, float]:
        """By k, pass^k: the chance that k attempts at a case all pass."""
        outcomes = [[attempt.passed for attempt in each] for each in self._by_case.values()]
        return {k: pass_hat(outcomes, k) for k in range(1, self.repeats + 1) if outcomes}

    @property
    def usage(self) -> Usage:
        return sum((attempt.usage for attempt in self.attempts), Usage())

    @property
    def judge_usage(self) -> Usage:
        return sum((attempt.judge_usage for attempt in self.attempts), Usage())

    @property
    def per_attempt(self) -> dict[str, float | None]:
        """Means of `model_calls`, `tool_calls`, `tokens` and `cost`, and the latency. None is unknown."""
        usage, seconds = self.usage, sorted(attempt.seconds for attempt in self.attempts)
        totals = {name: used(usage, name) for name in ("model_calls", "tool_calls", "tokens", "cost")}
        return {
            **{name: n / len(seconds) if seconds and n is not None else None for name, n in totals.items()},
            "median_seconds": median(seconds) if seconds else None,
            "p95_seconds": seconds[math.ceil(0.95 * len(seconds)) - 1] if seconds else None,
        }

    @property
    def confusion(self) -> dict[str, dict[str, int]]:
        """By the agent that a case expected, how often each one got it."""
        counts: dict[str, Counter[str]] = {}
        for wanted, got in (route for attempt in self.attempts for route in attempt.routes):
            counts.setdefault(wanted, Counter())[got] += 1
        return {wanted: dict(counts[wanted]) for wanted in sorted(counts)}

    def _reaches(self, threshold: float) -> bool:
        return not self.unfinished and (self.pass_rate or 0) >= threshold

    def check(self, threshold: float = 1.0) -> None:
        """For a test: fail with the whole report, unless every case ran and this share passed."""
        __tracebackhide__ = True
        if not self._reaches(threshold):
            raise AssertionError(f"The threshold of {threshold * 100:g}% was not reached.\n{self}")

    def to_json(self) -> dict[str, Any]:
        names = "name models cases repeats unfinished notes replayed pass_rate interval pass_hat per_attempt"
        return {
            **{name: getattr(self, name) for name in names.split()},
            "usage": dataclasses.asdict(self.usage),
            "judge_usage": dataclasses.asdict(self.judge_usage),
            "confusion": self.confusion,
            "attempts": [{"passed": each.passed, **dataclasses.asdict(each)} for each in self.attempts],
        }


@dataclass(frozen=True)
class Comparison(_Drawn):
    """Two apps on the same cases."""

    a: Report
    b: Report

    @cached_property
    def _gains(self) -> list[float]:
        return [b - a for a, b in zip(self.a._scores, self.b._scores, strict=True)]

    @property
    def difference(self) -> float | None:
        """B's pass rate less A's."""
        return fmean(self._gains) if self._gains else None

    @cached_property
    def interval(self) -> tuple[float, float]:
        """95%, paired by case."""
        return interval(self._gains, -1, 1)

    @property
    def winner(self) -> Literal["a", "b"] | None:
        """None where no difference is detectable."""
        low, high = self.interval
        return "b" if low > 0 else "a" if high < 0 else None

    @property
    def differing(self) -> list[int]:
        """The indexes of the cases that one app passed more often, widest gap first."""
        gaps = {index: abs(gain) for index, gain in zip(self.a._by_case, self._gains, strict=True) if gain}
        return sorted(gaps, key=lambda index: -gaps[index])

    @property
    def verdict(self) -> str:
        from callboard.evaluation.render import verdict

        return verdict(self)

    def to_json(self) -> dict[str, Any]:
        found = {name: getattr(self, name) for name in ("verdict", "winner", "difference", "interval")}
        return {**found, "differing": self.differing, "a": self.a.to_json(), "b": self.b.to_json()}
