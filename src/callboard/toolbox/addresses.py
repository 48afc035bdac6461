"""Which addresses a model may send us to."""

import asyncio
import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from callboard.core.errors import CallboardError

Address = IPv4Address | IPv6Address
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Older releases of Python call parts of the first global. The second is Azure's host, seen from its guests.
_ALSO_PRIVATE = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))


def is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and not any(address in n for n in _ALSO_PRIVATE)
    inner = (
        IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
    )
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
