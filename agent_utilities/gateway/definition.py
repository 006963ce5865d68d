"""`Gateway`: the settings with which a user says what a run may reach."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property
from http import HTTPMethod
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import httpx2
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, InstanceOf, SecretStr, model_validator

from agent_utilities.gateway.credentials import Credential, Scrubber
from agent_utilities.gateway.retries import IDEMPOTENT_RETRY, READ_RETRY, WRITE_RETRY, Retry
from agent_utilities.gateway.scopes import READ_METHODS, Resolver, UrlScope, checked_prefix, closest, system_resolver
from agent_utilities.gateway.ssh_scopes import SshScope
from agent_utilities.gateway.urls import NormalUrl
from agent_utilities.models.external import ApprovalRequest, Effect
from agent_utilities.models.settings import Count, Settings, Timeout

Approval = bool | tuple[Literal["approve"], Mapping[str, Any]] | tuple[Literal["refuse"], str] | None
Approver = Callable[[ApprovalRequest], Awaitable[Approval] | Approval]
"""A function that decides on a request for approval: True for yes, False for no, None to leave it pending.

It can also return a tool call's edited arguments, or the reason for a refusal.
"""


def _as_scope(given: Any) -> Any:
    return UrlScope(url=checked_prefix(given)) if isinstance(given, str) else given


def _only_reads(scope: UrlScope) -> UrlScope:
    if not set(scope.methods or ()) <= {*READ_METHODS, "POST"}:
        raise ValueError("methods other than GET, HEAD, OPTIONS and a POST that only asks belong in write")
    return scope


def _only_writes(scope: UrlScope) -> UrlScope:
    if not set(scope.methods or ()).isdisjoint(READ_METHODS):
        raise ValueError("GET, HEAD and OPTIONS belong in read")
    return scope


def _never_doubling(given: Retry) -> Retry:
    retry = given.over(WRITE_RETRY)
    if not set(retry.statuses).isdisjoint((502, 504, 524)):
        raise ValueError("after 502, 504 or 524 a write may have happened, so statuses cannot have those")
    return retry


def _one_for_each_destination(scopes: Sequence[SshScope]) -> Sequence[SshScope]:
    if len({scope.address for scope in scopes}) < len(scopes):
        raise ValueError("a destination is listed twice")
    return scopes


_Scope = Annotated[UrlScope, BeforeValidator(_as_scope)]


class Gateway(Settings):
    """The URLs and SSH commands that a run may reach, and the credentials, approvals and limits that apply.

    It holds no state of a run, so runs can share it.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    read: tuple[Annotated[_Scope, AfterValidator(_only_reads)], ...] = ()
    """URL prefixes allowed for GET, HEAD and OPTIONS. A `UrlScope` that names POST makes those POSTs reads."""
    write: tuple[Annotated[_Scope, AfterValidator(_only_writes)], ...] = ()
    """URL prefixes allowed for the methods that write, such as POST, PUT, PATCH and DELETE."""
    approve: tuple[_Scope, ...] = ()
    """URL prefixes within `read` and `write` whose requests also need a person's approval."""
    ask: tuple[_Scope, ...] = ()
    """URL prefixes outside `read` and `write` that a person may allow, call by call."""
    approver: Approver | None = None
    """The function that decides on approvals. It returns True, False, or None to leave one pending."""
    credentials: Mapping[str, Credential] = {}
    """The secrets to add to requests, each under a name of your choice. They are scrubbed from answers."""
    ssh: Annotated[tuple[SshScope, ...], AfterValidator(_one_for_each_destination)] = ()
    """The SSH destinations that may be reached, each with the commands allowed there."""

    timeout_seconds: Timeout | None = 60
    """The time limit for the whole of one HTTP attempt, unless the request has a timeout of its own."""
    max_request_bytes: Count | None = 10_000_000
    """The largest request body that is sent."""
    max_response_bytes: Count | None = 50_000_000
    """The largest response body, after decompression. It also holds for each output of an SSH command."""

    read_retry: Annotated[Retry, AfterValidator(lambda it: it.over(READ_RETRY))] = READ_RETRY
    """How reads are retried."""
    idempotent_retry: Annotated[Retry, AfterValidator(lambda it: it.over(IDEMPOTENT_RETRY))] = IDEMPOTENT_RETRY
    """How writes with an `Idempotency-Key` header are retried."""
    write_retry: Annotated[Retry, AfterValidator(_never_doubling)] = WRITE_RETRY
    """How other writes are retried. One that may have taken effect is never sent again."""

    transport: InstanceOf[httpx2.AsyncBaseTransport] | None = Field(default=None, repr=False)
    """The transport that sends admitted requests, such as one with a client certificate. It is never closed.

    With one, the proxy variables are not read.
    """
    resolver: Resolver = Field(default=system_resolver, repr=False)
    """The function that finds the addresses of open-web hosts."""

    secret_fields = ("credentials", "ssh")

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            read: Sequence[str | UrlScope] = ...,
            write: Sequence[str | UrlScope] = ...,
            approve: Sequence[str | UrlScope] = ...,
            ask: Sequence[str | UrlScope] = ...,
            approver: Approver | None = ...,
            credentials: Mapping[str, Credential] = ...,
            ssh: Sequence[SshScope] = ...,
            timeout_seconds: float | None = ...,
            max_request_bytes: int | None = ...,
            max_response_bytes: int | None = ...,
            read_retry: Retry = ...,
            idempotent_retry: Retry = ...,
            write_retry: Retry = ...,
            transport: httpx2.AsyncBaseTransport | None = ...,
            resolver: Resolver = ...,
        ) -> None: ...

    @model_validator(mode="after")
    def _check_marks(self) -> Self:
        """Refuse an `approve` entry that matches nothing allowed. A slip in one would let requests go unapproved."""
        allowed = (*self.read, *self.write, *self.ask)
        named = {*HTTPMethod.__members__, "QUERY", *(method for it in allowed for method in it.methods or ())}
        for index, mark in enumerate(self.approve):
            if not any(mark.prefix.overlaps(it.prefix) for it in allowed) or not named.issuperset(mark.methods or ()):
                raise ValueError(f"approve[{index}] is refused: {mark} marks nothing that read or write allows")
        return self

    def effect_of(self, method: str, place: NormalUrl) -> Effect:
        """Return whether a request reads or writes.

        A POST reads if a read scope names it, and no write scope is as narrow.
        """
        if method in READ_METHODS:
            return "read"
        if not (asking := closest((it for it in self.read if it.methods), method, place)):
            return "write"
        writing = (it for it in self.write if it.prefix.may_cover(place) and it.has_method(method))
        return "write" if any(it.prefix.precision >= asking.prefix.precision for it in writing) else "read"

    @cached_property
    def credentials_in_order(self) -> list[Credential]:
        """The credentials with the narrowest last, so that its headers win."""
        return sorted(self.credentials.values(), key=lambda it: it.prefix.precision)

    @property
    def secrets(self) -> list[SecretStr]:
        """The secrets of the credentials, and the SSH passwords."""
        secrets = [value for it in self.credentials.values() for value in it.secrets]
        return [*secrets, *(scope.password for scope in self.ssh if scope.password)]

    @cached_property
    def scrubber(self) -> Scrubber:
        return Scrubber(self.secrets)
