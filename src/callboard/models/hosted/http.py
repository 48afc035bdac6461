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
from dataclasses import dataclass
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
from callboard.models.options import Options

_CONNECT_SECONDS = 5
_LONGEST_ERROR = 2**20  # bytes; the rest is not read
_HEADERS = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "callboard"}
_HUNG_UP = re.compile(r"Server disconnected|peer closed connection")
_SDKS = {"chat": "openai", "responses": "openai", "anthropic": "anthropic", "gemini": "google"}


@dataclass(slots=True)
class Post:
    endpoint: Endpoint
    path: str
    body: dict[str, Any]
    features: Mapping[str, str]
    sink: Callable[[Any, bool], None]  # takes a JSON value, and whether that is one event of a stream

    async def send(self, headers_for: Callable[[str], Mapping[str, str]]) -> None:
        """`headers_for` takes the key, which a client of the user's own does not need."""
        options = self.endpoint.options
        try:
            if options.client is not None:
                return await self._send_through_sdk()
            async with response_to(self._request(headers_for(self.endpoint.key()))) as response:
                await self._read(response)
        except BadSettings as error:
            raise Failure(ModelError, str(error)) from None
        except (httpx2.RequestError, httpx2.InvalidURL, SOCKSError) as error:
            raise _network_failure(error, options.timeout) from None

    def _request(self, headers: Mapping[str, str]) -> httpx2.Request:
        url, login = _address(self.endpoint.url, self.path)
        seconds = self.endpoint.options.timeout
        limits = {"timeout": httpx2.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS)).as_dict()}
        headers = {**_HEADERS, **headers, **self._given_headers()}
        request = httpx2.Request("POST", url, content=to_wire(self.body), headers=headers, extensions=limits)
        return next(login.auth_flow(request)) if login else request

    def _given_headers(self) -> dict[str, str]:
        given = {name.lower(): value.strip() for name, value in self.endpoint.options.headers.items()}
        defaults = getattr(self.endpoint.options.client, "default_headers", {})
        for name, value in self.features.items():
            values = filter(None, (given.get(name) or defaults.get(name), value))
            given[name] = ",".join(dict.fromkeys(values))
        return given

    async def _read(self, response: httpx2.Response) -> None:
        if not response.is_success:
            raise await _refusal(response)
        decoder = Decoder()
        # A compressed reply comes in pieces of bounded size, so the decoder's limit holds for it too.
        async with aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                for value in decoder.feed(chunk):
                    self.sink(value, True)
        for value in decoder.finish():
            self.sink(value, decoder.is_stream)

    async def _send_through_sdk(self) -> None:
        """The user's own SDK client may sign or route the request, as for Azure."""
        options, sdk = self.endpoint.options, _SDKS[self.endpoint.protocol]
        if not any(base.__module__.partition(".")[0] == sdk for base in type(options.client).__mro__):
            raise Failure(ModelError, f"This protocol needs a client from the {sdk} SDK")
        try:
            await (self._with_google if sdk == "google" else self._with_sdk)(options, whole(self.body))
        except Exception as error:
            if type(error).__module__.partition(".")[0] != sdk:
                raise
            raise await _sdk_failure(error, options.timeout) from None

    async def _with_sdk(self, options: Options, body: Any) -> None:
        headers = self._given_headers() if self.features else dict(options.headers)
        settings = {"max_retries": 0, "timeout": options.timeout, "headers": headers}
        post = options.client.post
        response = await post(self.path, cast_to=httpx2.Response, body=body, options=settings, stream=True)
        async with aclosing(response):
            await self._read(response)

    async def _with_google(self, options: Options, body: Any) -> None:
        # The SDK's public methods take only its own types; this is the call beneath them.
        client = options.client._api_client
        path = ("publishers/google/" if client.vertexai else "") + self.path.removeprefix("/v1beta/")
        settings = {"headers": dict(options.headers), "timeout": int(options.timeout * 1000)}
        settings["retry_options"] = {"attempts": 1}
        if options.stream == "never":
            reply = await client.async_request("post", path, body, settings)
            return self.sink(json.loads(reply.body or "{}"), False)
        async with aclosing(await client.async_request_streamed("post", path, body, settings)) as events:
            async for event in events:
                self.sink(json.loads(event.body), True)


@lru_cache
def _address(base: SplitResult, path: str) -> tuple[httpx2.URL, httpx2.BasicAuth | None]:
    """The name and password are taken out of the URL, since httpx2 may log it."""
    path, _, query = path.partition("?")
    query = "&".join(filter(None, (base.query, query)))
    url = httpx2.URL(base._replace(path=base.path.rstrip("/") + path, query=query).geturl())
    login = httpx2.BasicAuth(url.username, url.password) if url.username else None
    return url.copy_with(userinfo=b""), login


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
        cause = f"The server was silent for {timeout:g} s (see the option timeout)"
        failure = Failure(UnavailableError, cause)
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


async def _sdk_failure(error: Any, timeout: float) -> Failure:
    response = getattr(error, "response", None)
    if hasattr(error, "details") and isinstance(getattr(error, "code", None), int):  # Google's
        return reported(error.details, error.code, getattr(response, "headers", None))
    if response is not None:
        return await _refusal(response)
    if isinstance(error.__cause__, httpx2.RequestError):
        return _network_failure(error.__cause__, timeout)
    return Failure(ModelError, f"The client failed: {error}")
