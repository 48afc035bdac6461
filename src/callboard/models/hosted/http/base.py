"""What both kinds of connection offer, and how they word a failure below HTTP."""

import errno
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from callboard.models.errors import ModelError, UnavailableError
from callboard.models.hosted.failures import Failure

CONNECT_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    headers: Mapping[str, str]  # by their names in lower case
    chunks: AsyncIterator[bytes]


class Connection(Protocol):
    """To one origin, for one request at a time. It connects when it has to, and raises only `Failure`."""

    def post(
        self, target: str, headers: Mapping[str, str], content: bytes, timeout: float
    ) -> AbstractAsyncContextManager[Response]:
        """`timeout` is for how long the server may be silent."""

    async def aclose(self) -> None: ...


@cache
def tls_context() -> ssl.SSLContext:
    """The system's certificates, or those that SSL_CERT_FILE or SSL_CERT_DIR names."""
    import httpx2

    try:
        return httpx2.create_ssl_context()
    except OSError as error:
        cause = f"The certificates that SSL_CERT_FILE or SSL_CERT_DIR names cannot be read ({error})"
        raise Failure(ModelError, cause) from None


def timed_out(seconds: float, connecting: bool) -> Failure:
    if connecting:
        return Failure(UnavailableError, "Cannot connect: no answer", final=True)
    return Failure(UnavailableError, f"The server was silent for {seconds:g} s (see the option timeout)")


def broken(error: BaseException, connecting: bool) -> Failure:
    root = error
    while not (isinstance(root, OSError) and root.errno) and (inner := root.__cause__ or root.__context__):
        root = inner.exceptions[0] if isinstance(inner, BaseExceptionGroup) else inner
    # For a name with several addresses, asyncio keeps only the text of their errors.
    refused = isinstance(root, ConnectionRefusedError) or f"[Errno {errno.ECONNREFUSED}]" in str(root)
    cause = "connection refused" if refused else str(error) or str(root) or type(error).__name__
    lead = "Cannot connect" if connecting else "The connection broke"
    return Failure(UnavailableError, f"{lead}: {cause}", final=isinstance(root, ssl.SSLError))
