"""The proxies that the environment names: `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`."""

import base64
import re
from contextlib import suppress
from importlib.util import find_spec
from ipaddress import ip_address, ip_network
from urllib.request import getproxies_environment

import httpx2
from pydantic import SecretStr

from agent_utilities.gateway.urls import NormalUrl
from agent_utilities.models.errors import GatewayError


class Proxies:
    """The proxy variables, as they were when this was made. A name in lower case wins over its upper case."""

    def __init__(self) -> None:
        self._urls = getproxies_environment()
        self._exemptions = re.findall(r"[^\s,]+", self._urls.get("no", "").lower())
        self._parsed: dict[str, httpx2.Proxy] = {}

    def proxy_for(self, place: NormalUrl) -> httpx2.Proxy | None:
        """Return the proxy for a URL, or None to connect directly. Raise `GatewayError` if it cannot be used."""
        scheme = place.scheme if place.scheme in self._urls else "all"
        if scheme not in self._urls or any(_exempts(it, place) for it in self._exemptions):
            return None
        if scheme not in self._parsed:
            self._parsed[scheme] = _parse(f"{scheme.upper()}_PROXY", self._urls[scheme].strip())
        return self._parsed[scheme]


def secrets_of(proxy: httpx2.Proxy) -> list[SecretStr]:
    """Return the value of the header that carries a proxy's password, if it has one."""
    return [SecretStr(f"Basic {base64.b64encode(b':'.join(proxy.raw_auth)).decode()}")] if proxy.raw_auth else []


def _parse(variable: str, url: str) -> httpx2.Proxy:
    """Parse a variable's value. No error has any of it, or has httpx2's own error behind it, which would."""
    proxy = None
    with suppress(ValueError, httpx2.InvalidURL):
        proxy = httpx2.Proxy(url if "://" in url else f"http://{url}")
    # A password with a bare / ? or # in it can parse as a host, a port and more.
    if proxy is None or not proxy.url.host or proxy.url.raw_path != b"/" or proxy.url.fragment:
        raise GatewayError(
            f"Nothing was sent: {variable} is not a proxy's URL. Write it as http://HOST:PORT or "
            "http://USER:PASSWORD@HOST:PORT, with any punctuation in the password percent-encoded."
        )
    if proxy.url.scheme.startswith("socks") and not find_spec("socksio"):
        raise GatewayError(f"Nothing was sent: {variable} names a SOCKS proxy, which needs: pip install socksio")
    return proxy


def _exempts(entry: str, place: NormalUrl) -> bool:
    """Whether an entry of `NO_PROXY` covers a URL.

    An entry is `*`, a range of addresses, or an address or a domain with or without a port. A domain covers its
    subdomains, whether or not it starts with `.` or `*.`.
    """
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):(\d{1,5})", entry):
        return int(with_port[2]) == place.port and _exempts(with_port[1], place)
    if entry == "*":
        return True
    try:
        address = ip_address(place.host)
    except ValueError:
        return f".{place.host}".endswith(f".{entry.removeprefix('*').strip('.')}")
    with suppress(ValueError):
        return address in ip_network(entry.strip("[]"), strict=False)
    return False
