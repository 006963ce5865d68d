"""Which HTTP requests a gateway allows."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Annotated

import httpx2
from pydantic import AfterValidator, Field

from agent_utilities.gateway.urls import Place, Prefix
from agent_utilities.models.settings import Count, Settings

READ_METHODS = ("GET", "HEAD", "OPTIONS")
TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
HEADER_VALUE = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f]*")

# Each would make the server act on another method or URL than the one that was checked, or leave HTTP altogether.
_OVERRIDES = frozenset(
    ("x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url", "upgrade")
)


def checked_prefix(text: str) -> str:
    Prefix.parse(text)
    return text


def checked_method(method: str) -> str:
    # CONNECT opens a tunnel that nothing could count, and TRACE echoes credentials.
    if not TOKEN.fullmatch(method) or method.upper() in ("CONNECT", "TRACE"):
        raise ValueError("the gateway sends no such method")
    return method.upper()


class UrlScope(Settings):
    """A URL prefix with limits of its own. Where none are needed, the prefix alone will do."""

    url: Annotated[str, AfterValidator(checked_prefix)]
    methods: Annotated[Sequence[Annotated[str, AfterValidator(checked_method)]], AfterValidator(tuple)] | None = Field(
        default=None, min_length=1
    )
    max_request_bytes: Count | None = None
    """In place of the gateway's."""
    max_response_bytes: Count | None = None
    """In place of the gateway's."""

    @cached_property
    def prefix(self) -> Prefix:
        return Prefix.parse(self.url)

    def has_method(self, method: str) -> bool:
        return self.methods is None or method in self.methods

    def __str__(self) -> str:
        return f"{self.url} ({', '.join(self.methods)})" if self.methods else self.url


def closest(scopes: Iterable[UrlScope], method: str, place: Place) -> UrlScope | None:
    """The narrowest scope that allows a request. Its limits are those that apply."""
    covering = [scope for scope in scopes if scope.prefix.covers(place) and scope.has_method(method)]
    return covering[0] if len(covering) == 1 else max(covering, key=lambda it: it.prefix.precision, default=None)


def checked_headers(headers: httpx2.Headers, place: Place) -> list[tuple[bytes, bytes]]:
    """Those to send, but for the body's length. Raises `ValueError` for one that would be more than a header."""
    kept = []
    for raw_name, raw_value in headers.raw:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        if not TOKEN.fullmatch(name) or not HEADER_VALUE.fullmatch(value):
            raise ValueError(f"its header {name!r} has a line break or another character that a header cannot have")
        if name in _OVERRIDES:
            raise ValueError(f"its header {name!r} would change what is asked for")
        if name == "host" and raw_value != (own := place.url.netloc) and raw_value != b"%s:%d" % (own, place.port):
            raise ValueError("its Host header names another host than its URL")
        if name not in ("content-length", "transfer-encoding"):
            kept.append((raw_name, raw_value.strip()))
    return kept
