"""Which HTTP requests a gateway allows, and which addresses count as the open web."""

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Annotated

import httpx2
from pydantic import AfterValidator, Field

from agent_utilities.gateway.urls import NormalUrl, Prefix
from agent_utilities.models.errors import ScopeDenied
from agent_utilities.models.settings import Count, Settings

READ_METHODS = ("GET", "HEAD", "OPTIONS")
TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
HEADER_VALUE = re.compile(rb"[^\x00-\x08\x0a-\x1f\x7f]*")

# Each would make the server act on another method or URL than the one that was checked, or leave HTTP altogether.
_OVERRIDES = frozenset(
    ("x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url", "upgrade")
)


def checked_prefix(text: str) -> str:
    """Return `text`, or raise `ValueError` if it is no valid URL prefix."""
    Prefix.parse(text)
    return text


@lru_cache(maxsize=32)
def checked_method(method: str) -> str:
    """Return `method` in upper case, or raise `ValueError` if the gateway never sends it."""
    # CONNECT opens a tunnel that nothing could count, and TRACE echoes credentials.
    if not TOKEN.fullmatch(method) or method.upper() in ("CONNECT", "TRACE"):
        raise ValueError("the gateway sends no such method")
    return method.upper()


class UrlScope(Settings):
    """A URL prefix with methods or size limits of its own. Where none are needed, the prefix as a string will do."""

    url: Annotated[str, AfterValidator(checked_prefix)]
    """The URL prefix, matched by whole path segments. `*` can stand for the host or for its first label."""
    methods: Annotated[Sequence[Annotated[str, AfterValidator(checked_method)]], AfterValidator(tuple)] | None = Field(
        default=None, min_length=1
    )
    """The HTTP methods that it applies to. By default, all those of the gateway's list that it is in."""
    max_request_bytes: Count | None = None
    """The largest request body under this prefix, in place of the gateway's limit."""
    max_response_bytes: Count | None = None
    """The largest response body under this prefix, in place of the gateway's limit."""

    @cached_property
    def prefix(self) -> Prefix:
        return Prefix.parse(self.url)

    def has_method(self, method: str) -> bool:
        return self.methods is None or method in self.methods

    def __str__(self) -> str:
        return f"{self.url} ({', '.join(self.methods)})" if self.methods else self.url


def closest(scopes: Iterable[UrlScope], method: str, place: NormalUrl) -> UrlScope | None:
    """Return the narrowest scope that allows a request, if any does. Its limits are those that apply."""
    covering = [scope for scope in scopes if scope.prefix.covers(place) and scope.has_method(method)]
    return covering[0] if len(covering) == 1 else max(covering, key=lambda it: it.prefix.precision, default=None)


def checked_headers(headers: httpx2.Headers, place: NormalUrl) -> list[tuple[bytes, bytes]]:
    """Return the headers to send, except the body's length.

    Raise `ValueError` for one that is malformed, or would change the request's method, URL, host or protocol.
    """
    kept = []
    for name, value in headers.raw:
        key = _checked_name(name)
        if not HEADER_VALUE.fullmatch(value):
            raise ValueError(f"its header {key.decode()!r} has a line break or another control character")
        if key == b"host" and value != (own := place.url.netloc) and value != b"%s:%d" % (own, place.port):
            raise ValueError("its Host header names another host than its URL")
        if key not in (b"content-length", b"transfer-encoding"):
            kept.append((name, value.strip()))
    return kept


@lru_cache(maxsize=256)
def _checked_name(name: bytes) -> bytes:
    text = name.decode("latin-1").lower()
    if not TOKEN.fullmatch(text):
        raise ValueError(f"{text!r} is no header's name")
    if text in _OVERRIDES:
        raise ValueError(f"its header {text!r} would change what is asked for")
    return name.lower()


Resolver = Callable[[str, int], Awaitable[Sequence[str]]]

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Python calls some of these global, depending on its version: protocol assignments, Azure's host agent, documentation.
_NOT_PUBLIC = [ip_network(it) for it in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "3fff::/20")]


async def system_resolver(host: str, port: int) -> list[str]:
    """Return a host's addresses, as the operating system resolves them."""
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


async def public_addresses(host: str, port: int, resolver: Resolver) -> list[str]:
    """Return a host's addresses, or raise `ScopeDenied` if any of them is not public."""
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
