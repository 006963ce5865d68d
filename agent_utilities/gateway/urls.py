"""Normalises URLs, and matches them against prefixes.

Servers disagree about what a path means: some decode it twice, or take `\\` for `/`, or ignore case and `;suffixes`.
So a path is read two ways, strictly and as the most lenient server would. A prefix allows a URL only if it holds
under the strict reading and the lenient one cannot climb out; it marks a URL for approval under either.
"""

import ipaddress
import re
import unicodedata
from dataclasses import dataclass
from urllib.parse import unquote, unquote_to_bytes

import httpx2

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_PLAIN_PATH = re.compile(rb"[^%;\\]*")
_MOST_DECODINGS = 4
_WILDCARD = re.compile(r"^(\w+://)\*(?=[.:/]|$)")
_STAND_IN = "wildcard"


@dataclass(slots=True)
class NormalUrl:
    """A normalised URL, in the parts by which it is matched against prefixes."""

    url: httpx2.URL
    """The URL to send, so that what was matched is what goes out."""
    scheme: str
    host: str
    port: int
    segments: tuple[bytes, ...]
    """The path's segments, read strictly."""
    lenient: tuple[str, ...]
    """The path's segments, as the most lenient server would read them."""
    label: str
    """The URL for records and messages. It has no user info and no query, which can hold secrets."""

    @classmethod
    def of(cls, url: httpx2.URL) -> "NormalUrl":
        """Normalise `url`, or raise `ValueError` if no scope could allow it."""
        scheme, host = url.scheme, _host(url)
        port = _DEFAULT_PORTS.get(scheme) if url.port is None else url.port
        if scheme not in _DEFAULT_PORTS:
            raise ValueError("it must start with http:// or https://")
        if not port or not 0 < port < 65_536:
            raise ValueError("its port must be from 1 to 65535")
        path, mark, query = url.raw_path.partition(b"?")
        if _PLAIN_PATH.fullmatch(path):  # httpx2 has resolved its dot segments already.
            segments = tuple(path.split(b"/")[1:])
            lenient = tuple(filter(None, path.decode().lower().split("/")))
        else:
            kept = _without_dot_segments(path)
            if (resolved := b"/" + b"/".join(kept)) != path:
                url = url.copy_with(raw_path=resolved + mark + query)
            segments, lenient = tuple(map(unquote_to_bytes, kept)), _read_leniently(resolved.decode())
        if url.userinfo:
            url = url.copy_with(userinfo=b"")
        return cls(url, scheme, host, port, segments, lenient, label_of(url))


@dataclass(frozen=True, slots=True)
class Prefix:
    """A parsed URL prefix: a scheme, a host, a port, and whole path segments."""

    origins: tuple[tuple[str, int], ...]
    """The schemes that it covers, each with its port."""
    host: str
    """The host: a name, `*.example.com`, or `*`."""
    segments: tuple[bytes, ...] = ()
    lenient: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Prefix":
        """Parse a prefix as a user writes it, or raise `ValueError` with what is wrong."""
        if text == "*":
            return cls(tuple(_DEFAULT_PORTS.items()), "*")
        plain, wildcards = _WILDCARD.subn(rf"\g<1>{_STAND_IN}", text)
        if "://" not in plain:
            raise ValueError("it must start with http:// or https://")
        if "*" in plain:
            raise ValueError("* can stand only for a host or its first label; a path is a prefix already")
        if re.search(r"[?#{}<>\s]", plain):
            raise ValueError("a prefix has no query, fragment, placeholder or white space")
        try:
            url = httpx2.URL(plain)
        except httpx2.InvalidURL as error:
            raise ValueError(str(error)) from None
        if url.userinfo:
            raise ValueError("a prefix has no user info; give the gateway a Credential")
        place = NormalUrl.of(url)
        host = place.host.replace(_STAND_IN, "*", wildcards)
        segments = place.segments if place.segments[-1] else place.segments[:-1]
        return cls(((place.scheme, place.port),), host, segments, place.lenient)

    @property
    def is_open_web(self) -> bool:
        return self.host == "*"

    @property
    def precision(self) -> tuple[bool, int, int]:
        """A sort key that is greater for a narrower prefix."""
        return not self.host.startswith("*"), len(self.host), len(self.segments)

    def covers(self, place: NormalUrl) -> bool:
        """Whether `place` is under this prefix, with its path read strictly."""
        return place.segments[: len(self.segments)] == self.segments and self._has_origin_of(place)

    def may_cover(self, place: NormalUrl) -> bool:
        """Whether any server could take `place` to be under this prefix."""
        return place.lenient[: len(self.lenient)] == self.lenient and self._has_origin_of(place)

    def overlaps(self, other: "Prefix") -> bool:
        """Whether some URL could be under both prefixes."""
        return (
            not set(self.origins).isdisjoint(other.origins)
            and (self._has_host(other.host) or other._has_host(self.host))
            and all(ours == theirs for ours, theirs in zip(self.lenient, other.lenient, strict=False))
        )

    def _has_origin_of(self, place: NormalUrl) -> bool:
        return (place.scheme, place.port) in self.origins and self._has_host(place.host)

    def _has_host(self, host: str) -> bool:
        return host.endswith(self.host[1:]) if self.host.startswith("*") else host == self.host


def label_of(url: httpx2.URL) -> str:
    """Return `url` for records and messages: without its user info and query, which can hold secrets."""
    origin = f"{url.scheme}://{url.netloc.decode()}" if url.scheme else ""
    return f"{origin}{url.raw_path.partition(b'?')[0].decode()}"


def _host(url: httpx2.URL) -> str:
    host = url.raw_host.decode().removesuffix(".")
    if ":" in host and "%" not in host:
        return ipaddress.IPv6Address(host).compressed
    if not _HOST_NAME.fullmatch(host):
        raise ValueError("it has no valid host")
    return host


def _without_dot_segments(path: bytes) -> list[bytes]:
    kept: list[bytes] = []
    for segment in path.split(b"/")[1:]:
        decoded = unquote_to_bytes(segment)
        if decoded == b"..":
            del kept[-1:]
        elif decoded != b".":
            kept.append(segment)
    return kept or [b""]


def _read_leniently(path: str) -> tuple[str, ...]:
    for _ in range(_MOST_DECODINGS):
        path = unicodedata.normalize("NFKC", unquote(path))
    if unquote(path) != path:
        raise ValueError("its path is percent-encoded too many times over")
    segments = [re.split(r"[;?#\0]", segment)[0].strip() for segment in re.split(r"[/\\]", path.casefold())]
    if ".." in segments:
        raise ValueError("its path hides a '..'")
    return tuple(segment for segment in segments if segment not in ("", "."))
