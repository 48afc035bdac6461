"""Checks on the options that ready-made tools and webhooks share."""

import math
from urllib.parse import urlsplit

from callboard.core.errors import CallboardError


def check_seconds(value: float, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise CallboardError(f"{name} must be a positive number of seconds, not {value!r}.")
    return value


def check_url(url: str, what: str) -> str:
    """The error does not repeat the address, which may hold a password."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except (ValueError, AttributeError):
        pass
    raise CallboardError(f"{what} must be an address that begins with http:// or https://.")
