"""Confidence intervals that hold on few cases. The case is the unit, however often it was repeated."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean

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
