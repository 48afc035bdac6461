"""Lengths of time, as people write them."""

import math
import re
from datetime import timedelta

from callboard.core.errors import CallboardError

Duration = str | float | timedelta
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*([dhms])\s*"


def seconds(duration: Duration, *, or_zero: bool = False) -> float:
    """From a number of seconds, a timedelta, or text such as "90s", "72h" or "1d12h"."""
    length = math.nan
    if isinstance(duration, timedelta):
        length = duration.total_seconds()
    elif isinstance(duration, str):
        if re.fullmatch(rf"\s*(?:{_PART})+", duration):
            length = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, duration))
    elif isinstance(duration, int | float) and not isinstance(duration, bool):
        length = duration
    if or_zero and length <= 0:  # `deadline - ctx.now()` is below zero after downtime
        return 0.0
    if not 0 < length < math.inf:
        raise CallboardError(
            f'{duration!r} is not a length of time. Write a positive number and s, m, h or d, as in "72h".'
        )
    return float(length)
