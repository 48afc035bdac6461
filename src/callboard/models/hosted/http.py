"""Sends one request, and reads its reply. Retries belong to the caller.

A provider's SDK is used only when the user passes its client: importing one costs 1 to 2 s of CPU at every
start, and of all that it does we need one POST.
"""

import errno
import json
import re
import ssl
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any
from urllib.parse import SplitResult

import httpx2
from socksio import SOCKSError

from callboard.base.values import too_deep
from callboard.models.base import ModelError, UnavailableError
from callboard.models.connections import BadSettings, response_to
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.events import Decoder
from callboard.models.hosted.failures import Failure, reported
from callboard.models.hosted.parts import to_wire
from callboard.models.mending import whole

_CONNECT_SECONDS = 5
_LONGEST_ERROR = 2**20  # bytes; the rest is not read
_HEADERS = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "callboard"}
_HUNG_UP = re.compile(r"Server disconnected|peer closed connection")
_SDKS = {"chat": "openai", "responses": "openai", "anthropic": "anthropic", "gemini": "google"}

Sink = Callable[[Any, bool], None]  # takes a JSON value, and whether that is one event of a stream


@dataclass(frozen=True, slots=True)
class Post:
    path: str
    body: dict[str, Any]
    stream: bool
    features: Mapping[str, str]


def _given_headers(endpoint: Endpoint, post: Post) -> dict[str, str]:
    given = {name.lower(): value.strip() for name, value in endpoint.options.headers.items()}
    defaults = getattr(endpoint.options.client, "default_headers", {})
    for name, value in post.features.items():
        given[name] = ",".join(dict.fromkeys(filter(None, (given.get(name) or defaults.get(name), value))))
    return given


async def send(endpoint: Endpoint, post: Post, headers: Mapping[str, str], sink: Sink) -> None:
    try:
        async with response_to(_request(endpoint, post, headers)) as response:
            await _read(response, sink)
    except BadSettings as error:
        raise Failure(ModelError, str(error)) from None
    except (httpx2.RequestError, httpx2.InvalidURL, SOCKSError) as error:
        raise _network_failure(error, endpoint.options.timeout) from None


def _request(endpoint: Endpoint, post: Post, headers: Mapping[str, str]) -> httpx2.Request:
    options = endpoint.options
    url, login = _address(endpoint.url, post.path)
    timeout = httpx2.Timeout(options.timeout, connect=min(options.timeout, _CONNECT_SECONDS))
    request = httpx2.Request(
        "POST",
        url,
        content=to_wire(post.body),
        headers={**_HEADERS, **headers, **_given_headers(endpoint, post)},
        extensions={"timeout": timeout.as_dict()},
    )
    return next(login.auth_flow(request)) if login else request


@lru_cache
def _address(base: SplitResult, path: str) -> tuple[httpx2.URL, httpx2.BasicAuth | None]:
    """The name and password are taken out of the URL, since httpx2 may log it."""
    path, _, query = path.partition("?")
    query = "&".join(filter(None, (base.query, query)))
    url = httpx2.URL(base._replace(path=base.path.rstrip("/") + path, query=query).geturl())
    login = httpx2.BasicAuth(url.username, url.password) if url.username else None
    return url.copy_with(userinfo=b""), login


async def _read(response: httpx2.Response, sink: Sink) -> None:
    if not response.is_success:
        raise await _refusal(response)
    decoder = Decoder()
    # A compressed reply comes in pieces of bounded size, so the decoder's limit holds for it too.
    async with aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            for value in decoder.feed(chunk):
                sink(value, True)
    for value in decoder.finish():
        sink(value, decoder.is_stream)


async def _refusal(response: httpx2.Response) -> Failure:
    content = bytearray()
    async with aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            content += chunk
            if len(content) > _LONGEST_ERROR:
                del content[_LONGEST_ERROR:]
                break
    try:
        text = content.decode(response.encoding or "utf-8", "replace")
    except (LookupError, UnicodeError):  # httpx2 accepts any codec as a charset, even hex
        text = content.decode(errors="replace")
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        body = "The address redirects elsewhere" if response.is_redirect else text
    return reported(text if too_deep(body) else body, response.status_code, response.headers)


def _network_failure(error: BaseException, timeout: float) -> Failure:
    if isinstance(error, httpx2.ConnectTimeout):
        return Failure(UnavailableError, "Cannot connect: no answer", final=True)
    if isinstance(error, httpx2.TimeoutException):
        failure = Failure(
            UnavailableError, f"The server was silent for {timeout:g} s (see the option timeout)"
        )
        failure.is_silence = isinstance(error, httpx2.ReadTimeout)
        return failure
    if isinstance(error, httpx2.LocalProtocolError | httpx2.InvalidURL):
        return Failure(ModelError, f"The request cannot be sent: {error}")
    root = error
    while not (isinstance(root, OSError) and root.errno) and (inner := root.__cause__ or root.__context__):
        root = inner.exceptions[0] if isinstance(inner, BaseExceptionGroup) else inner
    cause = str(error) or str(root) or type(error).__name__
    if isinstance(root, OSError) and root.errno == errno.ECONNREFUSED:
        cause = "connection refused"
    elif _HUNG_UP.match(cause):
        cause = "the server hung up"
    lead = "Cannot connect" if isinstance(error, httpx2.ConnectError) else "The connection broke"
    return Failure(UnavailableError, f"{lead}: {cause}", final=isinstance(root, ssl.SSLError))


async def send_through_sdk(endpoint: Endpoint, post: Post, sink: Sink) -> None:
    """The user's own SDK client may sign or route the request, as for Azure."""
    options, sdk = endpoint.options, _SDKS[endpoint.protocol]
    if not any(base.__module__.partition(".")[0] == sdk for base in type(options.client).__mro__):
        raise Failure(ModelError, f"This protocol needs a client from the {sdk} SDK")
    post = replace(post, body=whole(post.body))
    try:
        await (_post_with_google if sdk == "google" else _post_with_sdk)(endpoint, post, sink)
    except httpx2.RequestError as error:
        raise _network_failure(error, options.timeout) from None
    except Exception as error:
        if type(error).__module__.partition(".")[0] != sdk:
            raise
        raise await _sdk_failure(error, options.timeout) from None


async def _post_with_sdk(endpoint: Endpoint, post: Post, sink: Sink) -> None:
    options = endpoint.options
    settings = {"max_retries": 0, "timeout": options.timeout, "headers": dict(options.headers)}
    if post.features:
        settings["headers"] = _given_headers(endpoint, post)
    response = await options.client.post(
        post.path, cast_to=httpx2.Response, body=post.body, options=settings, stream=True
    )
    async with aclosing(response):
        await _read(response, sink)


async def _post_with_google(endpoint: Endpoint, post: Post, sink: Sink) -> None:
    # The SDK's public methods take only its own types; this is the call beneath them.
    options = endpoint.options
    client = options.client._api_client
    path = ("publishers/google/" if client.vertexai else "") + post.path.removeprefix("/v1beta/")
    settings = {"headers": dict(options.headers), "timeout": int(options.timeout * 1000)}
    settings["retry_options"] = {"attempts": 1}
    if not post.stream:
        reply = await client.async_request("post", path, post.body, settings)
        sink(json.loads(reply.body or "{}"), False)
        return
    async with aclosing(await client.async_request_streamed("post", path, post.body, settings)) as events:
        async for event in events:
            sink(json.loads(event.body), True)


async def _sdk_failure(error: Any, timeout: float) -> Failure:
    response = getattr(error, "response", None)
    if hasattr(error, "details") and isinstance(getattr(error, "code", None), int):  # Google's
        return reported(error.details, error.code, getattr(response, "headers", None))
    if response is not None:
        return await _refusal(response)
    if isinstance(error.__cause__, httpx2.RequestError):
        return _network_failure(error.__cause__, timeout)
    return Failure(ModelError, f"The client failed: {error}")
