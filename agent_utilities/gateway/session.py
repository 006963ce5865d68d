"""One run's use of a gateway: its connections and its memory, until the run ends."""

import itertools
import os
import ssl
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from http.cookiejar import CookieJar
from typing import Literal, Protocol

import anyio
import httpx2

from agent_utilities.gateway.credentials import Scrubber
from agent_utilities.gateway.definition import Approver, Gateway
from agent_utilities.gateway.proxies import Proxies, secrets_of
from agent_utilities.gateway.urls import NormalUrl
from agent_utilities.models.external import ApprovalRequest, Question

# Idle connections are dropped before the five seconds usual with servers: a write that crosses a close is ambiguous.
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)


@dataclass
class GatewayMemory:
    """What the gateway remembers for a run and all that are nested in it, so that nesting is no way round it."""

    seqs: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    approval_numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    idempotency_keys: dict[tuple[object, ...], str] = field(default_factory=dict)
    """The fingerprint of the body that each idempotency key was first sent with."""
    checks: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The checks made of each unfinished job, by id and URL: polling one again does not start its count anew."""
    undecided: dict[str, str] = field(default_factory=dict)
    """The ids of pending approvals, by what was asked."""


class Person(Protocol):
    """Whoever is at the terminal."""

    async def decide(self, request: ApprovalRequest) -> bool | None:
        """Return True for yes, False for no, and None for later."""

    async def answer(self, question: Question) -> tuple[Literal["answer"], str] | None:
        """Return the answer, or None for later."""


@dataclass(frozen=True)
class Route:
    """A way for requests to leave: directly, or through one proxy."""

    transport: httpx2.AsyncBaseTransport
    scrubber: Scrubber
    """The scrubber for the gateway's secrets and the proxy's password."""


class Session:
    """A gateway, with one run's connections, cookies and approver."""

    def __init__(self, gateway: Gateway, person: Person | None, memory: GatewayMemory) -> None:
        """Start a session. `person` gets all questions, and approvals if the gateway has no approver."""
        self.gateway, self.person, self.memory = gateway, person, memory
        self.approver: Approver | None = person.decide if person and gateway.approver is None else gateway.approver
        self._routes: dict[httpx2.Proxy | None, Route] = {}

    @cached_property
    def cookies(self) -> CookieJar:
        return CookieJar()

    @cached_property
    def _proxies(self) -> Proxies:
        return Proxies()

    def route_to(self, place: NormalUrl, *, is_open_web: bool) -> Route:
        """Return the route to a URL: the gateway's own transport if it has one, or else a pool of the run's.

        The open web is never reached through a proxy, which would resolve the name itself, perhaps to a private host.
        """
        gateway = self.gateway
        if gateway.transport is not None:
            return Route(gateway.transport, gateway.scrubber)
        proxy = None if is_open_web else self._proxies.proxy_for(place)
        if proxy not in self._routes:
            trusted = _ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
            pool = httpx2.AsyncHTTPTransport(verify=trusted, limits=_LIMITS, proxy=proxy)
            scrubber = Scrubber([*gateway.secrets, *secrets_of(proxy)]) if proxy else gateway.scrubber
            self._routes[proxy] = Route(pool, scrubber)
        return self._routes[proxy]

    async def close(self) -> None:
        """Close the run's connections."""
        for route in list(self._routes.values()):
            with anyio.CancelScope(shield=True):
                await route.transport.aclose()


@lru_cache(maxsize=4)
def _ssl_context(*_environment: str | None) -> ssl.SSLContext:
    """Read the trust store once, since that blocks for tens of milliseconds."""
    return httpx2.create_ssl_context()
