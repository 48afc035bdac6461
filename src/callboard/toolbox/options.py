"""Checks on the options that several factories share."""

import math

from callboard.core.errors import CallboardError


def check_seconds(value: float, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise CallboardError(f"{name} must be a positive number of seconds, not {value!r}.")
    return value
