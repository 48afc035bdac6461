"""Kept-alive HTTP clients. Each belongs to one event loop, and is closed before that loop is."""

import asyncio
import atexit
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import httpx2

from callboard.models.errors import ModelError
from callboard.models.hosted.failures import Failure

_CLOSING_SECONDS = 1

_idle: dict[asyncio.AbstractEventLoop, dict[str, list[httpx2.AsyncClient]]] = {}


@contextmanager
def borrowed_client(origin: str) -> Iterator[httpx2.AsyncClient]:
    """A client for one request at a time, because a shared pool is slow to search when it is large."""
    loop = asyncio.get_running_loop()
    if loop not in _idle:
        _adopt(loop)
    clients = _idle[loop].setdefault(origin, [])
    client = clients.pop() if clients else _new_client()
    try:
        yield client
    finally:
        clients.append(client)


def _new_client() -> httpx2.AsyncClient:
    try:
        return httpx2.AsyncClient(verify=_tls_context())
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        cause = f"The proxy or certificate settings in the environment do not work ({type(error).__name__})"
        raise Failure(ModelError, f"{cause}. A SOCKS proxy needs the socksio package") from None


@cache
def _tls_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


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
    clients = [client for each in _idle.pop(loop, {}).values() for client in each]
    if not clients or loop.is_closed() or asyncio._get_running_loop():
        return

    async def close_clients() -> None:
        await asyncio.gather(*(client.aclose() for client in clients), return_exceptions=True)

    if loop.is_running():
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(close_clients(), loop).result(_CLOSING_SECONDS)
    elif not asyncio.all_tasks(loop):  # running the loop would revive tasks that its owner abandoned
        loop.run_until_complete(close_clients())


@atexit.register
def _release_all() -> None:
    for loop in list(_idle):
        _release(loop)
