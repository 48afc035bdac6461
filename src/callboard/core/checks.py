"""Checks on the options that users give. Each error names the option and what it takes."""

import math
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlsplit

from callboard.core.errors import CallboardError


def check_count(value: Any, option: str, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise CallboardError(f"Give a whole number of {least} or more as {option}, not {value!r}.")
    return value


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
