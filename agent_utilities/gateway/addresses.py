"""Keeps the open web to public addresses."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from agent_utilities.models.errors import ScopeDenied

Resolver = Callable[[str, int], Awaitable[Sequence[str]]]

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Python calls some of these global, depending on its version: protocol assignments, Azure's host agent, documentation.
_NOT_PUBLIC = [ip_network(it) for it in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "3fff::/20")]


async def system_resolver(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


async def public_addresses(host: str, port: int, resolver: Resolver) -> list[str]:
    try:
        addresses = [ip_address(host)]
    except ValueError:
        addresses = [ip_address(address) for address in await resolver(host, port)]
    if not addresses:
        raise OSError(f"{host} has no address.")
    if not all(map(_is_public, addresses)):
        raise ScopeDenied(f"{host} is not a public address, and the open-web scope covers no other.")
    return [str(address) for address in addresses]


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return _is_public(IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_UNICAST or address.sixtofour or address.teredo:
            return False
    return address.is_global and not address.is_multicast and not any(address in it for it in _NOT_PUBLIC)
