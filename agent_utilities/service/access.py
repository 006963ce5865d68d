"""Who may call the service."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

from agent_utilities.budget.threads import call
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.settings import checked_tenant
from agent_utilities.resume.decisions import word_of

Tenants = Mapping[str, str | Collection[str]] | Callable[[str], Awaitable[str | None] | str | None]

_SHORTEST_TENANT_TOKEN = 16


class Access:
    """The rules for who may call the service, and which decisions a tenant may make."""

    def __init__(
        self,
        token: str | None,
        tenants: Tenants | None,
        behind_auth: bool,
        allowed_origins: Collection[str],
        *,
        tenants_decide: bool,
    ) -> None:
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise ConfigurationError("The token must be ASCII text with no spaces, and not empty.")
        if token is not None and tenants is not None:
            raise ConfigurationError(
                "Give tenants' tokens or the server's own, not both: that one would have no quota."
            )
        if not all(re.fullmatch(r"[a-z][a-z-]*://[^/\sA-Z*]+", origin) for origin in allowed_origins):
            raise ConfigurationError("List allowed origins as a browser sends them, as in https://app.example.com.")
        self.token, self.behind_auth, self.allowed_origins = token, behind_auth, allowed_origins
        self.tenants = tenants if tenants is None or callable(tenants) else _by_token(tenants)
        self.tenants_decide = tenants_decide
        self.named_tenants = list(tenants) if isinstance(tenants, Mapping) else []

    async def check(self, request: Request) -> None:
        """Authenticate a request, or raise a 401 or a 403. Leave its tenant, or None, in `request.state.tenant`."""
        self._refuse_web_pages(request)
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        given, request.state.tenant = given.strip() if scheme.lower() == "bearer" else "", None
        if self.tenants is not None:
            if not given or (tenant := await call(self.tenants, given)) is None:
                raise _unknown_caller("your tenant's")
            request.state.tenant = checked_tenant(tenant)
        elif self.token is not None:
            if not hmac.compare_digest(given.encode(), self.token.encode()):
                raise _unknown_caller("the server's")
        elif not self.behind_auth and not _is_local(request):
            raise HTTPException(403, "This server has no token, so it answers only on localhost or 127.0.0.1.")

    def check_decisions(self, decisions: Mapping[str, object]) -> None:
        """Raise a 403 if a tenant sends any decision but an answer or a refusal, unless tenants may decide."""
        if self.tenants is not None and not self.tenants_decide:
            allow_only_answers(decisions, "the server is started with --tenants-decide or tenants_decide=True")

    def _refuse_web_pages(self, request: Request) -> None:
        """Raise a 403 for a request from a web page whose origin is not allowed.

        A browser names the page's origin on every POST, and sends a proxy's cookies with it.
        """
        origin = request.headers.get("origin")
        if origin is not None and origin not in self.allowed_origins:
            raise HTTPException(403, "Requests from web pages are refused, unless the server allows their origin.")


def allow_only_answers(decisions: Mapping[str, object], unless: str) -> None:
    """Raise a 403 for any decision but an answer or a refusal.

    An approval guards against what a caller asks for, and a caller's word on a write would be taken for the truth.
    """
    if any(word_of(it) not in ("answer", "refuse") for it in decisions.values()):
        raise HTTPException(
            403,
            'A caller can only "refuse", or give a question its ["answer", VALUE]. '
            f"Any other decision is the operator's, unless {unless}.",
        )


def _by_token(tenants: Mapping[str, str | Collection[str]]) -> Callable[[str], Awaitable[str | None]]:
    """Check tenants' tokens, and return a function from a token to its tenant.

    It looks them up by digest, so that the time of a lookup says nothing of a token.
    """
    if not isinstance(tenants, Mapping) or not tenants:
        raise ConfigurationError("Give at least one tenant its token.")
    known: dict[bytes, str] = {}
    for number, (tenant, tokens) in enumerate(tenants.items(), 1):
        for token in tokens if isinstance(tokens, list | tuple | set | frozenset) else [tokens]:
            # No message names the tenant, which would be a token if the two were swapped.
            if not (isinstance(token, str) and re.fullmatch(f"[!-~]{{{_SHORTEST_TENANT_TOKEN},}}", token)):
                raise ConfigurationError(
                    f"A token of tenant {number} is refused. Give each tenant's name first, and then a token of at "
                    f"least {_SHORTEST_TENANT_TOKEN} ASCII characters with no spaces."
                )
            if known.setdefault(hashlib.sha256(token.encode()).digest(), checked_tenant(tenant)) != tenant:
                raise ConfigurationError(f"Tenant {number} has the same token as another.")

    async def tenant_of(token: str) -> str | None:
        return known.get(hashlib.sha256(token.encode()).digest())

    return tenant_of


def _unknown_caller(whose: str) -> HTTPException:
    return HTTPException(401, f"Send {whose} token, as Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"})


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_local(request: Request) -> bool:
    """Whether a request comes straight from this machine.

    The host name counts too: a web page can point its own at 127.0.0.1. And a proxy on this machine is not the caller.
    """
    try:
        named = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return False
    is_forwarded = "forwarded" in request.headers or "x-forwarded-for" in request.headers
    return is_loopback(named) and not is_forwarded and (request.client is None or is_loopback(request.client.host))
