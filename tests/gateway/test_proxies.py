"""The proxy variables, with a proxy and a site on loopback."""

import asyncio
import base64
import logging
import ssl
import traceback
from contextlib import suppress

import pytest
import trustme

from agent_utilities import Gateway, ScopeDenied
from tests.helpers import attempts, in_a_step, output, pending
from tests.site import DROP, Page

pytestmark = pytest.mark.anyio

PASSWORD = "pass/word"
TOKEN = base64.b64encode(f"me:{PASSWORD}".encode()).decode()


class Proxy:
    """Gives every request its `reply`, or else opens a tunnel to the port `site` on loopback, whatever was asked."""

    def __init__(self):
        self.heads, self.reply, self.site = [], b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nproxied", None

    @property
    def seen(self):
        return [head.partition(" HTTP/")[0] for head in self.heads]

    async def handle(self, reader, writer):
        self.heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        if self.site:
            from_site, to_site = await asyncio.open_connection("127.0.0.1", self.site)
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(relay(reader, to_site), relay(from_site, writer))
        elif self.reply is None:
            await reader.read()
        else:
            writer.write(self.reply)
        writer.close()


async def relay(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65_536):
            writer.write(data)
    writer.close()


@pytest.fixture
async def proxy():
    proxy = Proxy()
    server = await asyncio.start_server(proxy.handle, "127.0.0.1", 0)
    proxy.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    proxy.url = f"http://me:pass%2Fword@{proxy.address}"
    yield proxy
    server.close()


@pytest.fixture
def behind_a_tunnel(serve, proxy, tmp_path, monkeypatch):
    def start(*pages):
        authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        site = serve(*pages, tls=tls)
        proxy.site = site.port
        return site

    return start


def all_of(result):
    return result.model_dump_json() + "".join(traceback.format_exception(result.exception) if result.exception else "")


async def test_a_named_host_is_reached_through_a_tunnel_and_never_sees_its_password(proxy, behind_a_tunnel):
    site = behind_a_tunnel(Page(body=PASSWORD.encode()))
    result = await in_a_step(lambda run: run.http.post(f"{site.url}/orders"), site.gateway())
    assert proxy.seen == [f"CONNECT 127.0.0.1:{site.port}"]
    assert TOKEN in proxy.heads[0]
    assert site.seen == ["POST /orders"]
    assert "proxy-authorization" not in site.hits[0].headers
    assert output(result).text == PASSWORD  # The site's own words are left whole.


async def test_a_write_that_is_lost_inside_the_tunnel_is_ambiguous(behind_a_tunnel):
    site = behind_a_tunnel(DROP)
    assert pending(await in_a_step(lambda run: run.http.post(site.url), site.gateway())) == ["ambiguous_write"]


@pytest.mark.parametrize(
    ("variables", "is_proxied"),
    [
        ({"HTTP_PROXY": "{proxy}"}, True),
        ({"all_proxy": "http://{proxy}/"}, True),
        ({"HTTP_PROXY": "{proxy}", "ALL_PROXY": "no such"}, True),
        ({"HTTPS_PROXY": "{proxy}"}, False),
        ({"HTTP_PROXY": "{proxy}", "http_proxy": ""}, False),
        *(
            ({"HTTP_PROXY": "{proxy}", "NO_PROXY": entries}, is_proxied)
            for entries, is_proxied in [
                ("*", False),
                ("a.test, 127.0.0.1", False),
                ("::1,127.0.0.0/8", False),
                ("127.0.0.1:{port}", False),
                ("127.0.0.1:1,[::1]:{port},10.0.0.0/8,0.0.1,,.", True),
            ]
        ),
    ],
)
async def test_the_variables_say_which_requests_go_to_the_proxy(serve, proxy, monkeypatch, variables, is_proxied):
    site = serve()
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(proxy=proxy.address, port=site.port))
    result = await in_a_step(lambda run: run.http.get(f"{site.url}/a"), site.gateway())
    assert output(result).text == ("proxied" if is_proxied else "ok")
    assert proxy.seen == [f"GET {site.url}/a"] * is_proxied


@pytest.mark.parametrize(("entry", "text"), [("LocalHost", "ok"), (".localhost", "ok"), ("host", "proxied")])
async def test_no_proxy_matches_whole_labels(serve, proxy, monkeypatch, entry, text):
    url = f"http://localhost:{serve().port}"
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", entry)
    assert output(await in_a_step(lambda run: run.http.get(url), Gateway(read=[url]))).text == text


async def test_the_open_web_keeps_its_guard_and_has_no_proxy(serve, proxy, monkeypatch):
    site = serve()
    monkeypatch.setenv("ALL_PROXY", proxy.url)
    gateway = Gateway(read=[f"http://*:{site.port}"])
    assert isinstance((await in_a_step(lambda run: run.http.get(site.url), gateway)).exception, ScopeDenied)
    assert proxy.seen == []
    # No public host can be had on loopback. But a request that looks for its proxy fails on this, before its guard.
    monkeypatch.setenv("ALL_PROXY", "http://")
    assert isinstance((await in_a_step(lambda run: run.http.get(site.url), gateway)).exception, ScopeDenied)
    assert "ALL_PROXY" in (await in_a_step(lambda run: run.http.get(site.url), site.gateway())).error


@pytest.mark.parametrize(
    "reply",
    [
        f"HTTP/1.1 407 Not {PASSWORD} or {TOKEN}\r\n\r\n".encode(),
        b"HTTP/1.1 502 Bad Gateway\r\n\r\n",
        f"{PASSWORD} is no HTTP\r\n\r\n".encode(),
        b"HTTP/1.1 200 OK\r\n\r\n",
        b"",
        None,
    ],
    ids=["refuses", "cannot connect", "babbles", "closes the tunnel", "hangs up", "hangs"],
)
async def test_a_write_for_which_the_proxy_opens_no_tunnel_never_left(serve, proxy, monkeypatch, caplog, reply):
    caplog.set_level(logging.DEBUG, "agent_utilities")
    url, proxy.reply = f"https://127.0.0.1:{serve().port}", reply
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    gateway = Gateway(write=[url], timeout_seconds=0.2 if reply is None else 20)
    result = await in_a_step(lambda run: run.http.post(url), gateway)
    assert result.metadata.outcome == "error"
    assert attempts(result) == ["timeout" if reply is None else "error"]
    assert not any(it in all_of(result) + caplog.text for it in (PASSWORD, TOKEN))


async def test_a_proxys_own_page_has_its_password_overwritten(serve, proxy, monkeypatch):
    site, proxy.reply = serve(), f"HTTP/1.1 403 Forbidden\r\nX-Got: {TOKEN}\r\n\r\nNot {PASSWORD}.".encode()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    answer = output(await in_a_step(lambda run: run.http.get(site.url), site.gateway()))
    assert answer.text == "Not *********."
    assert set(answer.headers["x-got"]) == {"*"}


@pytest.mark.parametrize("url", ["http://me:s3cret/x@{}", "http://127.0.0.1:1#s3cret@{}", "ftp://me:s3cret@{}"])
async def test_a_variable_that_is_no_url_is_named_and_not_shown(serve, proxy, monkeypatch, url):
    site = serve()
    monkeypatch.setenv("HTTP_PROXY", url.format(proxy.address))
    result = await in_a_step(lambda run: run.http.post(site.url), site.gateway())
    assert "HTTP_PROXY is not a proxy's URL" in result.error
    assert "s3cret" not in all_of(result)
    assert attempts(result) == ["denied"]
    assert site.seen == proxy.seen == []
