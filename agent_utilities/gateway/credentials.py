"""Secrets that the gateway adds to requests, and takes out of answers."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Self
from urllib.parse import quote, quote_plus, unquote, urlencode

import httpx2
from pydantic import AfterValidator, SecretStr, model_validator

from agent_utilities.gateway.scopes import HEADER_VALUE, TOKEN, checked_prefix
from agent_utilities.gateway.urls import Prefix
from agent_utilities.models.settings import Settings

_SHORTEST_SECRET = 6  # A shorter one would be found in ordinary text.
# Names that travel with a key, and that HTTP or their API defines as no secret. Their values are in ordinary answers.
_PUBLIC = (
    *("accept", "content-type", "user-agent", "api-version", "anthropic-version", "anthropic-beta", "openai-beta"),
    *("openai-organization", "openai-project", "x-github-api-version", "notion-version", "stripe-version"),
)


def _trimmed(secret: SecretStr) -> SecretStr:
    # A token that was read from a file ends in a line break, and may start with a byte order mark.
    value = secret.get_secret_value().replace("\ufeff", "").strip()
    if not value or not HEADER_VALUE.fullmatch(value.encode()):
        raise ValueError("it must be one line of text")
    return SecretStr(value)


class Credential(Settings):
    """Secret headers or query parameters that the gateway adds to every request under `url`."""

    url: Annotated[str, AfterValidator(checked_prefix)]
    """The URL prefix of the requests that get the credential. It must name a host."""
    headers: Mapping[str, Annotated[SecretStr, AfterValidator(_trimmed)]] = {}
    """The headers to add, by name. Each replaces a request's own header of that name."""
    params: Mapping[str, Annotated[SecretStr, AfterValidator(_trimmed)]] = {}
    """The query parameters to add, by name. Each replaces a request's own parameter of that name."""
    public: Annotated[Sequence[str], AfterValidator(tuple)] = ()
    """The names of those headers and parameters that are no secret, and so are not overwritten in responses."""

    secret_fields = ("headers", "params")

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            url: str,
            headers: Mapping[str, str | SecretStr] = ...,
            params: Mapping[str, str | SecretStr] = ...,
            public: Sequence[str] = ...,
        ) -> None: ...

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.prefix.is_open_web:
            raise ValueError("url must name a host, or the credential would go to the whole web")
        if not self.headers and not self.params:
            raise ValueError("headers or params is required")
        if not all(map(TOKEN.fullmatch, self.headers)):
            raise ValueError("headers has a key that is no header's name")
        if not {it.lower() for it in self.public} <= {it.lower() for it in (*self.headers, *self.params)}:
            raise ValueError("public has a name that is in neither headers nor params")
        return self

    @cached_property
    def prefix(self) -> Prefix:
        return Prefix.parse(self.url)

    @property
    def secrets(self) -> list[SecretStr]:
        """The values to scrub from answers: all but those that are known to be no secret, such as an API version."""
        public = {*_PUBLIC, *map(str.lower, self.public)}
        return [value for name, value in (*self.headers.items(), *self.params.items()) if name.lower() not in public]

    def added_to(self, url: httpx2.URL) -> httpx2.URL:
        """Return `url` with `params` added. The rest of the query stays byte for byte, since it may be signed."""
        kept = [it for it in url.query.decode().split("&") if it and unquote(it.partition("=")[0]) not in self.params]
        added = urlencode({name: value.get_secret_value() for name, value in self.params.items()})
        return url.copy_with(query="&".join([*kept, added]).encode())


class Scrubber:
    """Overwrites secrets with as many asterisks, since servers echo them: in errors, redirects and debug pages."""

    def __init__(self, secrets: Iterable[SecretStr]) -> None:
        forms = {form for secret in secrets for form in _forms_of(secret.get_secret_value())}
        self._secrets = sorted(forms, key=len, reverse=True)

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def scrub(self, data: bytes) -> bytes:
        for secret in self._secrets:
            if secret in data:
                data = data.replace(secret, b"*" * len(secret))
        return data

    def text(self, text: str) -> str:
        """Return `text` with its secrets overwritten, as `scrub` does for bytes."""
        return self.scrub(text.encode(errors="backslashreplace")).decode()

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """Scrub part of a stream. Return what can be passed on, and an end that could be the start of a secret."""
        data = self.scrub(data)
        for start in range(max(len(data) - len(self._secrets[0]), 0), len(data)):
            end = data[start:]
            if any(secret.startswith(end) for secret in self._secrets):
                return data[:start], end
        return data, b""


def _forms_of(value: str) -> Iterator[bytes]:
    """Yield the forms in which a server could echo a secret: as it is, without its scheme, and JSON- or URL-escaped."""
    secrets = [value]
    if with_scheme := re.fullmatch(r"([A-Za-z-]+) +(\S+)", value):
        secrets.append(with_scheme[2])
        if with_scheme[1].lower() == "basic":
            with suppress(ValueError):
                user, _, password = base64.b64decode(with_scheme[2]).decode().partition(":")
                secrets.append(password or user)
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            in_json = json.dumps(secret)[1:-1]
            forms = (secret, in_json, in_json.replace("/", "\\/"), quote(secret), quote(secret, ""), quote_plus(secret))
            yield from map(str.encode, forms)
