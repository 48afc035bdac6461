"""A connection straight to the server. h11 speaks HTTP, for a third of the CPU that httpx2 spends on it."""

import asyncio
import select
import zlib
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any, cast
from urllib.parse import SplitResult

import h11

from callboard.models.errors import ModelError
from callboard.models.hosted.failures import Failure
from callboard.models.hosted.http.base import CONNECT_SECONDS, Response, broken, timed_out, tls_context

_IDLE_SECONDS = 5  # a router on the way may have dropped an older one without a word
_LONGEST_HEAD = 100 * 1024
_MOST_INFLATED = 2**20  # bytes at a time, so that the reader's limit on size stops a bomb


class Direct:
    def __init__(self, url: SplitResult) -> None:
        self._url = url
        self._socket: _Socket | None = None

    @asynccontextmanager
    async def post(
        self, target: str, headers: Mapping[str, str], content: bytes, timeout: float
    ) -> AsyncIterator[Response]:
        if self._socket is None or not self._socket.is_fresh:
            await self.aclose()
            self._socket = await self._connect(min(timeout, CONNECT_SECONDS))
        socket = self._socket
        try:
            socket.send(target, {"host": self._url.netloc.rpartition("@")[2], **headers}, content)
            while not isinstance(head := await socket.receive(timeout), h11.Response):
                pass  # such as 100 Continue
            fields = {name.decode(): value.decode("latin-1") for name, value in head.headers}
            chunks = socket.body(timeout)
            coding = fields.get("content-encoding", "").lower()  # some servers compress unasked
            is_compressed = "gzip" in coding or "deflate" in coding
            yield Response(head.status_code, fields, _inflated(chunks) if is_compressed else chunks)
        finally:
            socket.rest()

    async def aclose(self) -> None:
        if self._socket is not None:
            self._socket.transport.abort()

    async def _connect(self, timeout: float) -> "_Socket":
        url, is_secure = self._url, self._url.scheme == "https"
        try:
            async with asyncio.timeout(timeout):
                _, socket = await asyncio.get_running_loop().create_connection(
                    _Socket,
                    url.hostname or "",
                    url.port or (443 if is_secure else 80),
                    ssl=tls_context() if is_secure else None,
                    **_both_families(),
                )
        except TimeoutError:
            raise timed_out(timeout, connecting=True) from None
        except (OSError, UnicodeError) as error:
            raise broken(error, connecting=True) from None
        return socket


class _Socket(asyncio.Protocol):
    """Feeds what arrives to h11."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=_LONGEST_HEAD)
        self._arrived = asyncio.Event()
        self._error: Exception | None = None
        self._idle_since = monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._http.our_state is h11.IDLE:  # nobody asked, so this can only be a goodbye
            return self.transport.abort()
        self._http.receive_data(data)
        self._arrived.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._error = error
        if error is None:
            self._http.receive_data(b"")
        self._arrived.set()

    @property
    def is_fresh(self) -> bool:
        if self.transport.is_closing() or monotonic() - self._idle_since >= _IDLE_SECONDS:
            return False
        # A loop that was kept busy has not yet heard of a goodbye.
        return not _is_readable(self.transport.get_extra_info("socket").fileno())

    def send(self, target: str, headers: Mapping[str, str], content: bytes) -> None:
        fields = [*headers.items(), ("content-length", str(len(content)))]
        try:
            data = self._http.send(h11.Request(method="POST", target=target, headers=fields))
            data += self._http.send(h11.Data(content)) + self._http.send(h11.EndOfMessage())
        except h11.LocalProtocolError as error:
            raise Failure(ModelError, f"The request cannot be sent: {error}") from None
        if not self.transport.is_closing():
            self.transport.write(data)

    async def receive(self, timeout: float) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                if self._error is not None:
                    raise broken(self._error, connecting=False)
                self._arrived.clear()
                async with asyncio.timeout(timeout):
                    await self._arrived.wait()
        except TimeoutError:
            raise timed_out(timeout, connecting=False) from None
        except h11.RemoteProtocolError as error:
            hung_up = self._http.trailing_data == (b"", True)
            raise broken(EOFError("the server hung up") if hung_up else error, connecting=False) from None
        return event

    async def body(self, timeout: float) -> AsyncIterator[bytes]:
        while isinstance(event := await self.receive(timeout), h11.Data):
            yield bytes(event.data)

    def rest(self) -> None:
        """Stay open for another request if this one was sent and read to its very end."""
        http = self._http
        is_over = http.our_state is http.their_state is h11.DONE and not self.transport.is_closing()
        if is_over and not (http.trailing_data[0] or self.transport.get_write_buffer_size()):
            http.start_next_cycle()
            self._idle_since = monotonic()
        else:
            self.transport.abort()


def _is_readable(descriptor: int) -> bool:
    if not hasattr(select, "poll"):  # Windows; elsewhere `select` fails on a descriptor above 1023
        return bool(select.select([descriptor], [], [], 0)[0])
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))


def _both_families() -> dict[str, Any]:
    """Where IPv6 is broken, IPv4 gets its turn in time. Only asyncio's own loops can do that."""
    return (
        {"happy_eyeballs_delay": 0.25}
        if isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop)
        else {}
    )


async def _inflated(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    async for chunk in chunks:
        try:
            while not inflater.eof and (piece := inflater.decompress(chunk, _MOST_INFLATED)):
                yield piece
                chunk = inflater.unconsumed_tail
        except zlib.error as error:
            raise broken(error, connecting=False) from None
