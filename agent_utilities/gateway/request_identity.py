"""What tells one HTTP write from another. It is kept for the rest of the run, which a large body must not be."""

import re
from functools import cached_property
from typing import Any

from agent_utilities.budget.threads import call
from agent_utilities.gateway import bodies
from agent_utilities.gateway.urls import Place

# Headers that differ between two tries at one request.
_VOLATILE = re.compile(rb"^(cookie|content-(type|length)|baggage)$|date$|trace|request-id|retry-count|timeout")
# And those that an upgrade of a library changes, between a run and its resume.
_OF_THE_CLIENT = (b"user-agent", b"accept-encoding")
_DATE_OR_ID = re.compile(rb"\d|^[\w-]{20,}$")


class RequestIdentity:
    def __init__(self, method: str, place: Place, headers: dict[bytes, bytes], body: bytes) -> None:
        """The names of `headers` are in lower case."""
        self._method, self._place, self._headers = method, place, headers
        self._body, self._has_body = body, bool(body)

    @cached_property
    def fingerprint(self) -> str:
        """Of the body. That of a small one is seldom asked for, and is quick to work out if it is."""
        return self._digest()

    async def digest_if_large(self) -> None:
        """In a thread, since it would hold up the event loop and the deadline."""
        if len(self._body) > bodies.LARGE_BYTES:
            self.fingerprint, self._body = await call(self._digest), b""

    def identities(self) -> list[Any]:
        place = self._place
        path, query = [it for it in place.segments if it], sorted(place.url.params.multi_items(), key=lambda it: it[0])
        return [("http", self._method, place.scheme, place.host, place.port, path, query, self.fingerprint)]

    def particulars(self) -> object:
        return [header for header in self.particulars_with_client() if header[0] not in _OF_THE_CLIENT]

    def particulars_with_client(self) -> list[tuple[bytes, bytes]]:
        return sorted(header for header in self._headers.items() if not _VOLATILE.search(header[0]))

    def places(self) -> list[Any]:
        place, is_put = self._place, self._method == "PUT"
        path = [b"" if _DATE_OR_ID.search(it) else it for it in place.segments if it]
        places: list[Any] = [(place.host, place.port, path)]
        if is_put or self._has_body:  # The last segment can be a made-up name of any form.
            places.append((place.host, place.port, path[:-1], is_put or self.fingerprint))
        return places

    def _digest(self) -> str:
        return bodies.fingerprint(self._body, self._headers.get(b"content-type", b"").decode("latin-1"))
