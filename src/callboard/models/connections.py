"""The HTTP clients that models send through. Each belongs to one event loop, and is kept for reuse.

A client serves one request at a time. httpx2 looks through all of a client's connections twice for each
request, so with 100 requests in flight one shared client takes 40% more CPU.
"""

import asyncio
import atexit
import ipaddress
import os
import ssl
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from fnmatch import fnmatch
from functools import cache
from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import SplitResult, urlsplit

from callboard.base.errors import CallboardError

if TYPE_CHECKING:
    import httpx2

_Client: TypeAlias = "httpx2.AsyncHTTPTransport"

_EXIT_SECONDS = 1


class BadSettings(CallboardError):
    """The environment names a proxy or certificates that cannot be used."""


class _Clients:
    """One loop's idle clients, by origin. A client that is in use is not among them."""

    def __init__(self) -> None:
        self.idle: defaultdict[tuple[str, bytes], list[_Client]] = defaultdict(list)
        self.lifetime = self._until_the_loop_ends()

    async def close(self) -> None:
        idle, self.idle = self.idle, defaultdict(list)
        await asyncio.gather(*(client.aclose() for clients in idle.values() for client in clients))

    async def _until_the_loop_ends(self) -> AsyncGenerator[None, None]:
        """A loop closes its open generators as it shuts down, which is the only notice that it gives."""
        try:
            yield
        finally:
            await self.close()


_by_loop: dict[asyncio.AbstractEventLoop, _Clients] = {}


@asynccontextmanager
async def response_to(request: "httpx2.Request") -> AsyncIterator["httpx2.Response"]:
    """The response, with its body still unread. Leaving before the body's end hangs up."""
    clients = await _this_loops_clients()
    origin = request.url.scheme, request.url.netloc
    client = clients.idle[origin].pop() if clients.idle[origin] else transport_for(str(request.url))
    try:
        response = await client.handle_async_request(request)
        async with aclosing(response):
            yield response
    finally:
        clients.idle[origin].append(client)


async def close_connections() -> None:
    """Close this loop's idle connections. Requests in flight go on, and later ones connect anew."""
    if clients := _by_loop.get(asyncio.get_running_loop()):
        await clients.close()


async def _this_loops_clients() -> _Clients:
    loop = asyncio.get_running_loop()
    if loop not in _by_loop:
        for ended in [other for other in list(_by_loop) if other.is_closed()]:
            _by_loop.pop(ended, None)
        _by_loop[loop] = _Clients()
        await anext(_by_loop[loop].lifetime)
    return _by_loop[loop]


@atexit.register
def _close_at_exit() -> None:
    """For loops that never shut down, such as the one behind `run_sync`."""
    for loop, clients in list(_by_loop.items()):
        if loop.is_running() and any(clients.idle.values()):
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(clients.close(), loop).result(_EXIT_SECONDS)


def transport_for(url: str) -> _Client:
    """Through the proxy that the environment names for this address. Unlike a client, it logs no URL."""
    import httpx2

    address = urlsplit(url)
    verify = tls_context(address.scheme)
    try:
        return httpx2.AsyncHTTPTransport(verify=verify, proxy=_proxy_for(address))
    except (OSError, ValueError, httpx2.InvalidURL) as error:  # its text may hold the proxy's password
        raise BadSettings(
            f"The proxy settings in the environment do not work ({type(error).__name__})"
        ) from None


def _proxy_for(address: SplitResult) -> str | None:
    from urllib.request import getproxies, proxy_bypass

    proxies, host = getproxies(), address.hostname or ""
    proxy = (proxies.get(address.scheme) or proxies.get("all") or "").strip()
    if not proxy or is_loopback(host) or proxy_bypass(address.netloc.rpartition("@")[2]):
        return None
    origins = [f"{address.scheme}://{each}" for each in (host, address.netloc)]
    for exempt in proxies.get("no", "").lower().replace(",", " ").split():
        if fnmatch(host, exempt) or exempt in origins:
            return None
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(exempt, strict=False):
                return None
    # Desktop settings write socks:// for SOCKS 5.
    return proxy.replace("socks://", "socks5://", 1) if "://" in proxy else f"http://{proxy}"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback or address.is_unspecified


def tls_context(scheme: str) -> ssl.SSLContext:
    """The system's certificates, or those that SSL_CERT_FILE or SSL_CERT_DIR names."""
    return _tls_context(scheme, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _tls_context(scheme: str, *_settings: str | None) -> ssl.SSLContext:
    """httpx2 reads the settings itself."""
    import httpx2

    if scheme == "http":  # loading certificates is slow, so this one trusts nobody
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return httpx2.create_ssl_context()
    except OSError as error:
        raise BadSettings(
            f"The certificates that SSL_CERT_FILE or SSL_CERT_DIR names cannot be read ({error})"
        ) from None
