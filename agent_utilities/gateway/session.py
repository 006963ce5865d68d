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

from agent_utilities.gateway.definition import Approver, Gateway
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


class Session:
    """A gateway, with one run's connections, cookies and approver."""

    def __init__(self, gateway: Gateway, person: Person | None, memory: GatewayMemory) -> None:
        """Start a session. `person` gets all questions, and approvals if the gateway has no approver."""
        self.gateway, self.person, self.memory = gateway, person, memory
        self.approver: Approver | None = person.decide if person and gateway.approver is None else gateway.approver
        self._pool: httpx2.AsyncHTTPTransport | None = None

    @cached_property
    def cookies(self) -> CookieJar:
        return CookieJar()

    @property
    def transport(self) -> httpx2.AsyncBaseTransport:
        """The gateway's own transport if it has one, or else the run's connection pool, made on first use."""
        if self.gateway.transport is not None:
            return self.gateway.transport
        if self._pool is None:
            trusted = _ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
            self._pool = httpx2.AsyncHTTPTransport(verify=trusted, limits=_LIMITS)
        return self._pool

    async def close(self) -> None:
        """Close the run's connections."""
        if self._pool:
            with anyio.CancelScope(shield=True):
                await self._pool.aclose()


@lru_cache(maxsize=4)
def _ssl_context(*_environment: str | None) -> ssl.SSLContext:
    """Read the trust store once, since that blocks for tens of milliseconds."""
    return httpx2.create_ssl_context()
