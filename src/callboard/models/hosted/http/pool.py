"""Kept-alive connections. Each belongs to one event loop, and is closed before that loop is."""

import asyncio
import atexit
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import SplitResult
from urllib.request import getproxies

from callboard.models.hosted.http.base import Connection
from callboard.models.hosted.http.direct import Direct

_CLOSING_SECONDS = 1

_idle: dict[asyncio.AbstractEventLoop, dict[tuple[str, str], list[Connection]]] = {}


@contextmanager
def borrowed_connection(url: SplitResult) -> Iterator[Connection]:
    loop = asyncio.get_running_loop()
    if loop not in _idle:
        _adopt(loop)
    connections = _idle[loop].setdefault((url.scheme, url.netloc), [])
    connection = connections.pop() if connections else _new_connection(url)
    try:
        yield connection
    finally:
        connections.append(connection)


def _new_connection(url: SplitResult) -> Connection:
    # The standard library spells some non-ASCII names as another domain's: straße as strasse.
    if (url.hostname or "").isascii() and getproxies().keys().isdisjoint((url.scheme, "all")):
        return Direct(url)
    from callboard.models.hosted.http.proxied import Proxied  # its library is slow to import

    return Proxied(url)


def _adopt(loop: asyncio.AbstractEventLoop) -> None:
    """asyncio has no hook for a loop's end, and a socket cannot be closed after it, so we wrap `close`."""
    for other in list(_idle):
        if other.is_closed():
            _idle.pop(other, None)
    _idle[loop] = {}
    close_loop = loop.close

    def close() -> None:
        if not loop.is_running():
            _release(loop)
        close_loop()

    with suppress(AttributeError):  # a loop written in C may not allow it
        loop.close = close  # type: ignore[method-assign]


def _release(loop: asyncio.AbstractEventLoop) -> None:
    connections = [connection for each in _idle.pop(loop, {}).values() for connection in each]
    if not connections or loop.is_closed() or asyncio._get_running_loop():
        return

    async def close_connections() -> None:
        await asyncio.gather(*(connection.aclose() for connection in connections), return_exceptions=True)

    if loop.is_running():
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(close_connections(), loop).result(_CLOSING_SECONDS)
    elif not asyncio.all_tasks(loop):  # running the loop would revive tasks that its owner abandoned
        loop.run_until_complete(close_connections())


@atexit.register
def _release_all() -> None:
    for loop in list(_idle):
        _release(loop)
