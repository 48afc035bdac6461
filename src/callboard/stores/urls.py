"""PostgreSQL URLs, which may hold a password."""

import re
from urllib.parse import unquote

from callboard.base.errors import StoreError

_POOL_SIZE = 8


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def without_password(location: str) -> str:
    """A store's location as it may be shown. Only a URL is changed."""
    if "://" not in location or location.startswith("sqlite:"):
        return location
    location, _ = _take(location, "password", "sslpassword")
    return re.sub(r"(?s)(://[^:]*):.*@", r"\1@", location, count=1)


def parse(url: str) -> tuple[str, int]:
    """The URL as PostgreSQL's client takes it, and the pool's size."""
    credentials = url.partition("://")[2].rpartition("@")[0]
    # The client would take a part of such a password for the host, and quote it in its errors.
    if re.search("[@/]", credentials) or "?" in credentials.partition(":")[0]:
        raise StoreError("In the PostgreSQL URL, write a password's @ as %40, its / as %2F and its % as %25.")
    url, sizes = _take(url, "pool_size")
    size = sizes[-1] if sizes else str(_POOL_SIZE)
    if not (size.isdecimal() and int(size) > 0):
        raise StoreError("In the PostgreSQL URL, pool_size must be a whole number of 1 or more.")
    return url, int(size)


def _take(url: str, *names: str) -> tuple[str, list[str]]:
    """The URL without some parameters of its query, and their values."""
    found = re.search(r"\?(?=[\w%]+=[^@]*$)", url) or re.search(r"\?(?=(\w+=[^&]*&)*\w*password=)", url)
    if found is None:
        return url, []
    parts = [(part, unquote(part.partition("=")[0]) in names) for part in url[found.end() :].split("&")]
    query = "&".join(part for part, is_taken in parts if not is_taken)
    values = [part.partition("=")[2] for part, is_taken in parts if is_taken]
    return url[: found.start()] + (f"?{query}" if query else ""), values
