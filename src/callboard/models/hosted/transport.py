"""Sends one request over HTTP. Retries belong to the caller.

The providers' SDKs are not used here: importing one costs 1 to 2 s of CPU at every start, and of all they
do we need one POST.
"""

import json
import ssl
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import httpx2

from callboard.core.nesting import too_deep
from callboard.models.errors import UnavailableError
from callboard.models.hosted.connections import borrowed_client
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.events import Decoder
from callboard.models.hosted.failures import Failure, reported
from callboard.models.hosted.parts import to_wire

_CONNECT_SECONDS = 5
_LONGEST_ERROR = 2**20  # bytes; the rest is not read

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
    content = to_wire(post.body)
    try:
        request = httpx2.Request(
            "POST", address, content=content, headers=all_headers, extensions={"timeout": timeout.as_dict()}
        )
        with borrowed_client(f"{url.scheme}://{endpoint.host}") as client:
            await read(await client.send(request, auth=auth, stream=True), sink)
    except (httpx2.RequestError, httpx2.InvalidURL, ssl.SSLError) as error:
        raise broken(error, options.timeout) from None


async def read(response: httpx2.Response, sink: Sink) -> None:
    async with aclosing(response):
        if not response.is_success:
            content = bytearray()
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > _LONGEST_ERROR:
                    break
            raise refused(response, bytes(content))
        decoder = Decoder()
        async for chunk in response.aiter_bytes():
            for value in decoder.feed(chunk):
                sink(value, True)
        for value in decoder.finish():
            sink(value, decoder.is_stream)


def refused(response: httpx2.Response, content: bytes) -> Failure:
    content = content[:_LONGEST_ERROR]
    try:
        text = content.decode(response.encoding or "utf-8", "replace")
    except (LookupError, UnicodeError):  # a charset that is no text encoding
        text = content.decode(errors="replace")
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        body = "The address redirects elsewhere" if response.is_redirect else text
    return reported(text if too_deep(body) else body, response.status_code, response.headers)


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
