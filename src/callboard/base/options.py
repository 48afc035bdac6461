"""Checks on the options that users give, and on the extras that they have installed."""

import importlib.util
import math
import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from callboard.base.errors import CallboardError
from callboard.base.values import native


def check_count(value: Any, option: str, least: int = 1) -> int:
    if type(value := native(value)) is not int or value < least:
        raise CallboardError(f"Give a whole number of {least} or more as {option}, not {value!r}.")
    return value


def seats_of(assignee: Any, need: Any, then: Any = None) -> dict[str, Any]:
    """Whom a request is for, as the journal keeps it."""
    names = list(assignee) if isinstance(assignee, list | tuple) else [assignee]
    if assignee is not None and not (names and all(isinstance(n, str) and n.strip() for n in names)):
        raise CallboardError(f"An assignee is a person's name, a role or a list of them, not {assignee!r}.")
    if isinstance(then, dict) and "assignees" in then.get("escalate", ()):
        raise CallboardError("A request is escalated to one person or role, not to a list.")
    needed = len(names) if need == "all" else need
    if type(needed) is not int or not 1 <= needed <= len(names):
        raise CallboardError(
            f'need takes "all" or a number from 1 to {len(names)}, which is how many are asked, not {need!r}.'
        )
    return (
        {"assignee": names[0]} if len(names) == 1 else {"assignee": None, "assignees": names, "need": needed}
    )


def check_seconds(value: float, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise CallboardError(f"{name} must be a positive number of seconds, not {value!r}.")
    return value


def is_url(value: object) -> bool:
    try:
        url = urlsplit(value) if isinstance(value, str) and value.isprintable() else urlsplit("")
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def check_url(url: str, what: str) -> str:
    """The error does not repeat the address, which may hold a password."""
    if not is_url(url):
        raise CallboardError(f"{what} must be an address that begins with http:// or https://.")
    return url


def closest(
    word: str, known: Iterable[str], likeness: float = 0.6, fold: Callable[[str], str] = str.casefold
) -> str | None:
    """The name that a misspelt word probably means."""
    import difflib  # only errors need it

    by_folded = {fold(name): name for name in known}
    matches = difflib.get_close_matches(fold(word), by_folded, 1, likeness)
    return by_folded[matches[0]] if matches else None


Duration = str | float | timedelta
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*([dhms])\s*"


def seconds(duration: Duration, *, or_zero: bool = False) -> float:
    """From a number of seconds, a timedelta, or text such as "90s", "72h" or "1d12h"."""
    length, duration = math.nan, native(duration)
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


def require(extra: str, *modules: str) -> None:
    for module in modules:
        try:
            found = importlib.util.find_spec(module)
        except ModuleNotFoundError:
            found = None
        if found is None:
            raise CallboardError(
                f"This needs {module}, which is in Callboard's {extra!r} extra. "
                f'In your clone of Callboard, run: pip install ".[{extra}]"'
            )
