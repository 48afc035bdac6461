"""Sends one request through the user's own SDK client, which may sign or route it, as for Azure."""

import json
from contextlib import aclosing
from typing import Any

import httpx2

from callboard.models.errors import ModelError
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.failures import Failure, reported
from callboard.models.hosted.http.proxied import as_failure, as_response
from callboard.models.hosted.transport import Post, Sink, read, refusal

_SDKS = {"chat": "openai", "responses": "openai", "anthropic": "anthropic", "gemini": "google"}


async def send(endpoint: Endpoint, post: Post, sink: Sink) -> None:
    options, sdk = endpoint.options, _SDKS[endpoint.protocol]
    if not any(base.__module__.partition(".")[0] == sdk for base in type(options.client).__mro__):
        raise Failure(ModelError, f"This protocol needs a client from the {sdk} SDK")
    try:
        await (_send_google if sdk == "google" else _send)(endpoint, post, sink)
    except httpx2.RequestError as error:
        raise as_failure(error, options.timeout) from None
    except Exception as error:
        if type(error).__module__.partition(".")[0] != sdk:
            raise
        raise await _failure(error, options.timeout) from None


async def _send(endpoint: Endpoint, post: Post, sink: Sink) -> None:
    options = endpoint.options
    settings = {"max_retries": 0, "timeout": options.timeout, "headers": dict(options.headers)}
    response = await options.client.post(
        post.path, cast_to=httpx2.Response, body=post.body, options=settings, stream=True
    )
    async with aclosing(response):
        await read(as_response(response), sink)


async def _send_google(endpoint: Endpoint, post: Post, sink: Sink) -> None:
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


async def _failure(error: Any, timeout: float) -> Failure:
    response = getattr(error, "response", None)
    if hasattr(error, "details") and isinstance(getattr(error, "code", None), int):  # Google's
        return reported(error.details, error.code, getattr(response, "headers", None))
    if response is not None:
        return await refusal(as_response(response))
    if isinstance(error.__cause__, httpx2.RequestError):
        return as_failure(error.__cause__, timeout)
    return Failure(ModelError, f"The client failed: {error}")
