"""Reading a web page or a PDF at an address that a model chose, if it is one that a model may choose."""

import asyncio
import codecs
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import TYPE_CHECKING, Any

from callboard.base.errors import CallboardError
from callboard.base.options import check_count, check_seconds
from callboard.base.threads import in_thread
from callboard.base.values import clip
from callboard.memory.formats import Document
from callboard.models.connections import tls_context
from callboard.policies.approval import ApprovalOption
from callboard.toolbox import download
from callboard.toolbox.pages import PAGE_SIZE, check_page_size, keep_latest, page_of, pages_of
from callboard.tools.tool import Tool

if TYPE_CHECKING:
    import httpx2

_REDIRECTS = 5
_KEPT_SECONDS = 600

Address = IPv4Address | IPv6Address
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Older releases of Python call parts of the first global. The second is Azure's host, seen from its guests.
_ALSO_PRIVATE = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))


def url_reader(
    *,
    name: str = "read_url",
    allow_private: bool | Sequence[str] = False,
    timeout: float = 30,
    size_mb: int = 20,
    page_size: int = PAGE_SIZE,
    approval: ApprovalOption = False,
) -> Tool:
    """A tool that reads a web page or a document as numbered pages of text.

    Args:
        allow_private: The private host names, addresses and networks that it may read. True allows all.
        timeout: Seconds for all of one call: redirects, the download, and extracting a PDF's text.
    """
    reach = Reach(allow_private)
    check_seconds(timeout, "The timeout of url_reader")
    limit = check_count(size_mb, "the size_mb of url_reader") << 20
    check_page_size(page_size)
    kept: dict[str, tuple[float, str, Document]] = {}

    async def read_url(url: str, page: int = 1) -> dict[str, Any]:
        """Read one page of the web page or PDF at an address."""
        began = time.monotonic()
        found = kept.get(url)
        # Later pages come from the copy that the first was cut from.
        if found is None or page == 1 or began - found[0] > _KEPT_SECONDS:
            async with download.attempt(f"Reading {clip(url, 200)}", timeout):
                source, response, body = await _fetch(url, reach, limit)
                cut = partial(pages_of, source, body, page_size, charset=_charset(response))
                is_html = "html" in response.headers.get("content-type", "").lower()
                pages = await in_thread(partial(cut, is_html=is_html, seconds=timeout))
            found = began, source, pages
            keep_latest(kept, url, found)
        return page_of(found[1], found[2], page)

    return Tool(read_url, name=name, approval=approval, repeatable=True, once=False)


def _charset(response: "httpx2.Response") -> str | None:
    """Servers also declare such charsets as "none" and "binary", which say nothing."""
    try:
        return codecs.lookup(response.charset_encoding or "").name
    except (LookupError, ValueError):
        return None


async def _fetch(address: str, reach: "Reach", limit: int) -> tuple[str, "httpx2.Response", bytes]:
    import httpx2

    url = httpx2.URL(address.strip())
    for _ in range(_REDIRECTS + 1):
        shown = clip(str(url), 200)
        if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 80) < 65536:
            raise CallboardError(
                f"{shown!r} is not a web address. Give one that begins with https:// or http://."
            )
        if url.userinfo:
            raise CallboardError("An address with a user name or password in it is not read.")
        async with _get(url, await reach.resolve(url.raw_host.decode(), url.host)) as response:
            if response.has_redirect_location:
                url = url.join(response.headers["location"])
            elif response.is_success:
                return str(url), response, await download.body_of(response, limit, shown)
            else:
                raise CallboardError(f"{shown} answered with HTTP {response.status_code}.")
    raise CallboardError(f"{clip(address, 200)} redirects more than {_REDIRECTS} times.")


@contextlib.asynccontextmanager
async def _get(url: "httpx2.URL", addresses: list[str]) -> AsyncIterator["httpx2.Response"]:
    """Straight to an address that was checked, so never through a proxy. TLS still verifies the name."""
    import httpx2

    headers = {**download.HEADERS, "Host": url.netloc.decode()}
    async with httpx2.AsyncHTTPTransport(verify=tls_context(url.scheme)) as transport:
        for address in addresses:
            is_last = address == addresses[-1]
            timeout = {"connect": None if is_last else 5}
            extras = {"sni_hostname": url.raw_host.decode(), "timeout": timeout}
            request = httpx2.Request("GET", url.copy_with(host=address), headers=headers, extensions=extras)
            try:
                response = await transport.handle_async_request(request)
                break
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                if is_last:
                    raise
        async with contextlib.aclosing(response):
            yield response


# Which addresses a model may choose


def is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and not any(address in n for n in _ALSO_PRIVATE)
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    inner = address.ipv4_mapped or address.sixtofour
    return is_public(inner) if inner else address.is_global and address in _GLOBAL_UNICAST


class Reach:
    """Public addresses, and the private hosts and networks that the application names."""

    def __init__(self, allow_private: bool | Sequence[str]) -> None:
        self._everything = allow_private is True
        self._hosts: set[str] = set()
        self._networks: list[IPv4Network | IPv6Network] = []
        entries = () if isinstance(allow_private, bool) else allow_private
        if not isinstance(entries, list | tuple):
            raise CallboardError('allow_private takes True, or a list such as ["wiki.example.com"].')
        for entry in entries:
            try:
                self._networks.append(ip_network(str(entry), strict=False))
            except ValueError:
                if not isinstance(entry, str) or set(entry) & set("/:*"):
                    raise CallboardError(
                        f"allow_private takes host names, addresses and networks, not {entry!r}."
                    ) from None
                self._hosts.add(entry.lower().rstrip("."))

    async def resolve(self, host: str, spelled: str) -> list[str]:
        """The addresses to connect to. Looking the name up again could give others, which nobody checked."""
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except socket.gaierror:
            raise CallboardError(f"The host {spelled} was not found.") from None
        addresses = list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))
        is_named = self._everything or self._hosts & {host.rstrip("."), spelled.rstrip(".")}
        if not is_named and not all(is_public(a) or any(a in n for n in self._networks) for a in addresses):
            raise CallboardError(
                f"{spelled} has a private address, so it was not contacted. "
                "The application can permit it with url_reader(allow_private=[...])."
            )
        return list(map(str, addresses))
