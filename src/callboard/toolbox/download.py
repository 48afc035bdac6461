"""What the tools that use HTTP share: a body of bounded size, and failures in plain words."""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from callboard.base.errors import CallboardError

if TYPE_CHECKING:
    import httpx2

HEADERS = {"User-Agent": "Callboard", "Accept-Encoding": "gzip"}


@contextlib.asynccontextmanager
async def attempt(what: str, seconds: float) -> AsyncIterator[None]:
    """One limit for all of it, since a server that drips bytes never trips a read timeout."""
    import httpx2

    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise CallboardError(f"{what} took more than {seconds:g} s.") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, UnicodeError, zlib.error) as error:
        raise CallboardError(f"{what} failed: {str(error) or type(error).__name__}") from None


async def body_of(response: "httpx2.Response", limit: int, what: str) -> bytes:
    """The limit applies both before and after decompression."""
    too_large = CallboardError(f"{what} is larger than {limit / 2**20:g} MB, so it was not read.")
    length = response.headers.get("content-length", "")
    if length.isdecimal() and int(length) > limit:
        raise too_large
    body = bytearray()
    async for piece in response.aiter_raw():
        body += piece
        if len(body) > limit:
            raise too_large
    if response.headers.get("content-encoding", "").lower() not in ("gzip", "x-gzip", "deflate"):
        return bytes(body)
    plain = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, limit + 1)
    if len(plain) > limit:
        raise too_large
    return plain
