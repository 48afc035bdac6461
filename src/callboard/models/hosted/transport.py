"""Sends one request over HTTP. Retries belong to the caller.

The providers' SDKs are not used here: importing one costs 1 to 2 s of CPU at every start, and of all they
do we need one POST.
"""

import asyncio
import ssl
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import unquote

import httpx2

from callboard.core.values import dumps
from callboard.models.errors import ModelError, UnavailableError
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.events import Decoder
from callboard.models.hosted.failures import Failure, reported

_CONNECT_SECONDS = 5

Sink = Callable[[Any, bool], None]  # takes a JSON value, and whether that is one event of a stream


@dataclass(frozen=True, slots=True)
class Post:
    path: str
    body: dict[str, Any]
    stream: bool


async def send(endpoint: Endpoint, post: Post, headers: Mapping[str, str], sink: Sink) -> None:
    url, options = endpoint.url, endpoint.options
    path, _, query = post.path.partition("?")
    query = "&".join(filter(None, (url.query, query)))
    # Credentials are kept out of the URL, which the HTTP library logs.
    address = f"{url.scheme}://{endpoint.host}{url.path.rstrip('/')}{path}{'?' if query else ''}{query}"
    auth = (unquote(url.username), unquote(url.password or "")) if url.username else None
    all_headers = {"content-type": "application/json", "user-agent": "callboard", **headers}
    all_headers |= {name.lower(): value.strip() for name, value in options.headers.items()}
    timeout = httpx2.Timeout(options.timeout, connect=min(options.timeout, _CONNECT_SECONDS))
    idle = await _idle_clients(url.scheme, endpoint.host)
    client = idle.pop() if idle else _new_client()
    try:
        content = dumps(post.body).encode()
        request = httpx2.Request(
            "POST", address, content=content, headers=all_headers, extensions={"timeout": timeout.as_dict()}
        )
        await read(await client.send(request, auth=auth, stream=True), sink)
    except (httpx2.RequestError, httpx2.InvalidURL, ssl.SSLError) as error:
        raise broken(error, options.timeout) from None
    finally:
        idle.append(client)


async def read(response: httpx2.Response, sink: Sink) -> None:
    async with aclosing(response):
        if not response.is_success:
            await response.aread()
            raise refused(response)
        decoder = Decoder()
        async for chunk in response.aiter_bytes():
            for value in decoder.feed(chunk):
                sink(value, True)
        for value in decoder.finish():
            sink(value, decoder.is_stream)


def refused(response: httpx2.Response) -> Failure:
    try:
        body = response.json()
    except (ValueError, RecursionError):
        body = "The address redirects elsewhere" if response.is_redirect else response.text
    return reported(body, response.status_code, response.headers)


def broken(error: BaseException, timeout: float) -> Failure:
    """A failure below HTTP."""
    if isinstance(error, httpx2.ConnectTimeout):
        return Failure(UnavailableError, "Cannot connect: no answer", final=True)
    if isinstance(error, httpx2.TimeoutException):
        return Failure(UnavailableError, f"The server was silent for {timeout:g} s (see the option timeout)")
    root = error
    while inner := root.__cause__ or root.__context__:
        root = inner.exceptions[0] if isinstance(inner, BaseExceptionGroup) else inner
        if isinstance(root, OSError) and root.errno:
            break
    cause = "connection refused" if isinstance(root, ConnectionRefusedError) else str(error) or str(root)
    lead = "Cannot connect" if isinstance(error, httpx2.ConnectError) else "The connection broke"
    return Failure(
        UnavailableError, f"{lead}: {cause or type(error).__name__}", final=isinstance(root, ssl.SSLError)
    )


_Idle = dict[tuple[str, str], list[httpx2.AsyncClient]]
_loops: dict[asyncio.AbstractEventLoop, tuple[_Idle, AsyncGenerator[None, None]]] = {}
_loops_lock = threading.Lock()


async def _idle_clients(scheme: str, host: str) -> list[httpx2.AsyncClient]:
    """This loop's unused clients for one server.

    A client serves one request at a time, because a shared pool's work grows with the square of its size.
    """
    loop = asyncio.get_running_loop()
    if loop not in _loops:
        idle: _Idle = {}
        closer = _close_with_loop(loop, idle)
        with _loops_lock:
            for closed in [each for each in _loops if each.is_closed()]:
                del _loops[closed]
            _loops[loop] = idle, closer
        await anext(closer)
    return _loops[loop][0].setdefault((scheme, host), [])


async def _close_with_loop(loop: asyncio.AbstractEventLoop, idle: _Idle) -> AsyncGenerator[None, None]:
    """A loop has no shutdown hook, but it finishes its open async generators before it closes."""
    try:
        yield
    finally:
        with _loops_lock:
            _loops.pop(loop, None)
        for client in [client for clients in idle.values() for client in clients]:
            await client.aclose()


def _new_client() -> httpx2.AsyncClient:
    try:
        return httpx2.AsyncClient(verify=_tls_context())
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        cause = f"The proxy or certificate settings in the environment do not work ({type(error).__name__})"
        raise Failure(ModelError, f"{cause}. A SOCKS proxy needs the socksio package") from None


@cache
def _tls_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
