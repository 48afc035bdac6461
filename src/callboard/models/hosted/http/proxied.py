"""A connection on httpx2, which knows every kind of proxy. The providers' SDKs use that library too."""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from urllib.parse import SplitResult

import httpx2

from callboard.models.errors import ModelError
from callboard.models.hosted.failures import Failure
from callboard.models.hosted.http.base import CONNECT_SECONDS, Response, broken, timed_out, tls_context


class Proxied:
    def __init__(self, url: SplitResult) -> None:
        self._origin = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"  # httpx2 logs it, so no password
        try:
            self._client = httpx2.AsyncClient(verify=tls_context())
        except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
            cause = f"The proxy settings in the environment do not work ({type(error).__name__})"
            raise Failure(ModelError, f"{cause}. A SOCKS proxy needs the socksio package") from None

    @asynccontextmanager
    async def post(
        self, target: str, headers: Mapping[str, str], content: bytes, timeout: float
    ) -> AsyncIterator[Response]:
        limits = {"timeout": httpx2.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS)).as_dict()}
        try:
            url = self._origin + target
            request = httpx2.Request("POST", url, content=content, headers=headers, extensions=limits)
            async with aclosing(await self._client.send(request, stream=True)) as response:
                yield as_response(response)
        except (httpx2.RequestError, httpx2.InvalidURL, ssl.SSLError) as error:
            raise as_failure(error, timeout) from None

    async def aclose(self) -> None:
        await self._client.aclose()


def as_response(response: httpx2.Response) -> Response:
    return Response(response.status_code, response.headers, response.aiter_bytes())


def as_failure(error: BaseException, timeout: float) -> Failure:
    if isinstance(error, httpx2.TimeoutException):
        return timed_out(timeout, connecting=isinstance(error, httpx2.ConnectTimeout))
    return broken(error, connecting=isinstance(error, httpx2.ConnectError))
