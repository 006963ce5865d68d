"""Who may call the service."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

from agent_utilities.models.errors import ConfigurationError


@dataclass(frozen=True, repr=False)
class Access:
    token: str | None
    behind_auth: bool
    allowed_origins: Collection[str]

    def __post_init__(self) -> None:
        if self.token is not None and not re.fullmatch(r"[!-~]+", self.token):
            raise ConfigurationError("The token must be ASCII text with no spaces, and not empty.")
        if not all(re.fullmatch(r"[a-z][a-z-]*://[^/\sA-Z*]+", origin) for origin in self.allowed_origins):
            raise ConfigurationError("List allowed origins as a browser sends them, as in https://app.example.com.")

    async def check(self, request: Request) -> None:
        self._refuse_web_pages(request)
        if self.token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self.token.encode()):
                message = "Send the server's token, as Authorization: Bearer TOKEN."
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        elif not self.behind_auth and not _is_local(request):
            raise HTTPException(403, "This server has no token, so it answers only on localhost or 127.0.0.1.")

    def _refuse_web_pages(self, request: Request) -> None:
        """A browser names the page's origin on every POST, and sends a proxy's cookies with it."""
        origin = request.headers.get("origin")
        if origin is not None and origin not in self.allowed_origins:
            raise HTTPException(403, "Requests from web pages are refused, unless the server allows their origin.")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_local(request: Request) -> bool:
    """The name counts too: a web page can point its own at 127.0.0.1. And a proxy on this machine is not the caller."""
    try:
        named = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return False
    is_forwarded = "forwarded" in request.headers or "x-forwarded-for" in request.headers
    return is_loopback(named) and not is_forwarded and (request.client is None or is_loopback(request.client.host))
