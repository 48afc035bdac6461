"""Sends one request over HTTP, and reads its reply. Retries belong to the caller.

The providers' SDKs are not used here: importing one costs 1 to 2 s of CPU at every start, and of all they
do we need one POST.
"""

import base64
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from callboard.core.nesting import too_deep
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.events import Decoder
from callboard.models.hosted.failures import Failure, reported
from callboard.models.hosted.http.base import Response
from callboard.models.hosted.http.pool import borrowed_connection
from callboard.models.hosted.parts import to_wire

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
    target = quote(f"{url.path.rstrip('/')}{path}{'?' if query else ''}{query}", safe="%/?&=:@!$'()*+,;[]")
    all_headers = {
        "content-type": "application/json",
        "accept-encoding": "identity",
        "user-agent": "callboard",
    }
    all_headers |= headers
    all_headers |= {name.lower(): value.strip() for name, value in options.headers.items()}
    if url.username:
        credentials = f"{unquote(url.username)}:{unquote(url.password or '')}"
        all_headers["authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
    with borrowed_connection(url) as connection:
        async with connection.post(target, all_headers, to_wire(post.body), options.timeout) as response:
            await read(response, sink)


async def read(response: Response, sink: Sink) -> None:
    if not 200 <= response.status < 300:
        raise await refusal(response)
    decoder = Decoder()
    async for chunk in response.chunks:
        for value in decoder.feed(chunk):
            sink(value, True)
    for value in decoder.finish():
        sink(value, decoder.is_stream)


async def refusal(response: Response) -> Failure:
    content = bytearray()
    async for chunk in response.chunks:
        content += chunk
        if len(content) > _LONGEST_ERROR:
            del content[_LONGEST_ERROR:]
            break
    charset = re.search(r'charset="?([\w-]+)', response.headers.get("content-type", ""), re.IGNORECASE)
    try:
        text = content.decode(charset[1] if charset else "utf-8", "replace")
    except (LookupError, UnicodeError):  # a charset that is no text encoding
        text = content.decode(errors="replace")
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        body = "The address redirects elsewhere" if 300 <= response.status < 400 else text
    return reported(text if too_deep(body) else body, response.status, response.headers)
