"""Requests through `current_run().http`, against servers on loopback."""

import asyncio
import errno
import gzip
import io
import itertools
import logging
import socket
import ssl
import struct
import threading
import time
import traceback
from concurrent.futures import Future
from contextlib import suppress

import httpx2
import openai
import pytest
import trustme
from pydantic_ai import Agent

from agent_utilities import (
    AgentGraph,
    ConfigurationError,
    Credential,
    ExecutionBudget,
    Gateway,
    GatewayError,
    ScopeDenied,
    Specialist,
    UrlScope,
    current_run,
    run_graph,
    run_graph_sync,
)
from tests.helpers import attempts, chain, dimension, fan, in_a_step, output, plan, statuses, step, turns
from tests.site import DROP, HANG, Page, redirect

pytestmark = pytest.mark.anyio


async def test_the_servers_count_equals_ours_under_retries_and_redirects(serve):
    site = serve(Page(503), DROP, redirect("/b"), Page(429), redirect("/c", 307), Page(body=b"found"))
    result = await in_a_step(lambda run: run.http.get(f"{site.url}/a?q=1"), site.gateway())
    assert output(result).text == "found"
    assert site.seen == ["GET /a?q=1"] * 3 + ["GET /b"] * 2 + ["GET /c"]
    assert result.metadata.usage.external_attempts == 6
    assert result.metadata.usage.cost_usd == 0
    assert attempts(result) == [503, "error", 302, 429, 307, 200]
    calls = result.external_calls
    assert [call.seq for call in calls] == [1, 2, 3, 4, 5, 6]
    assert [call.operation for call in calls] == ["call-1"] * 6
    assert [call.repeats and call.repeats.seq for call in calls] == [None, 1, 2, None, 4, None]
    assert calls[0].target == f"{site.url}/a"


@pytest.mark.parametrize("page", [Page(), Page(503), redirect("/again"), DROP])
async def test_steps_side_by_side_send_exactly_the_cap(serve, page):
    site = serve(page)

    async def hammer(ctx):
        for _ in range(30):
            try:
                await current_run().http.get(site.url)
            except Exception:
                continue

    budget = ExecutionBudget(max_external_attempts=17)
    result = await run_graph(fan(hammer, 6), "go", gateway=site.gateway(), budget=budget)
    assert dimension(result) == "external_attempts"
    assert len(site.hits) == 17
    assert result.metadata.usage.external_attempts == 17


async def test_side_effects_are_a_cap_of_their_own(serve):
    site = serve()

    async def work(run):
        for number in range(5):
            await run.http.get(site.url)
            await run.http.post(site.url, json=number)

    result = await in_a_step(work, site.gateway(), max_side_effects=2)
    usage = result.metadata.usage
    assert dimension(result) == "side_effects"
    assert usage.side_effects == 2
    assert usage.external_attempts == 5
    assert len(site.hits) == 5
    assert attempts(result)[-1] == "denied"


async def test_a_specialists_own_cap_holds_for_a_client_that_another_step_made(serve):
    site, kept = serve(), []

    async def keep(ctx):
        kept.append(current_run().http)

    async def use(ctx):
        return [await kept[0].get(site.url) for _ in range(3)]

    graph = chain(keep=keep, use=Specialist(use, budget=ExecutionBudget(max_external_attempts=1)))
    result = await run_graph(graph, "go", gateway=site.gateway())
    assert dimension(result) == "external_attempts"
    assert len(site.hits) == 1
    assert result.metadata.usage_by_step["use"].external_attempts == 1


async def test_an_unlisted_server_receives_nothing(serve):
    other = serve()
    site = serve(redirect(f"{other.url}/steal"))

    async def fetch(url: str) -> str:
        return (await current_run().http.get(url)).text

    urls = [other.url, site.url, f"http://127.0.0.1:{site.port}@127.0.0.1:{other.port}/"]
    model = turns(*(("fetch", {"url": url}) for url in urls))
    result = await run_graph(Agent(model.model, tools=[fetch]), "go", gateway=site.gateway())
    assert output(result) == "answer"
    assert other.hits == []
    assert statuses(result) == ["error"] * 3
    assert attempts(result) == ["denied", 302, "denied", "denied"]
    assert result.metadata.usage.external_attempts == 1
    assert model.shown().count(f"was not sent: the gateway's read scope is {site.url}") == 3


async def test_a_loop_of_denials_does_not_fill_the_record(serve):
    site = serve()

    async def work(run):
        for _ in range(1_100):
            with suppress(ScopeDenied):
                await run.http.post(site.url)
        await run.http.get(site.url)

    result = await in_a_step(work, site.gateway(write=[]))
    assert attempts(result) == ["denied"] * 1_000 + [200]


async def test_without_a_gateway_nothing_is_in_scope(serve):
    site = serve()
    result = await in_a_step(lambda run: run.http.get(site.url))
    assert type(result.exception) is ScopeDenied
    assert site.hits == []


async def test_a_denial_that_an_sdk_wraps_still_goes_back_to_the_model(serve):
    async def fetch() -> None:
        try:
            await current_run().http.get(serve().url)
        except Exception as error:
            raise ConnectionError("Connection error.") from error

    model = turns(("fetch", {}))
    assert output(await run_graph(Agent(model.model, tools=[fetch]), "go")) == "answer"
    assert "ScopeDenied" in model.shown()


async def test_an_sdk_can_use_the_client_and_close_it(serve):
    site = serve(Page(body={"data": [{"id": "one"}]}, headers={"content-type": "application/json"}), DROP)

    async def work(run):
        assert isinstance(run.http, httpx2.AsyncClient)
        async with openai.AsyncOpenAI(base_url=site.url, api_key="none", http_client=run.http) as sdk:
            assert [model.id async for model in sdk.models.list()] == ["one"]
        sdk = openai.AsyncOpenAI(base_url=site.url, api_key="none", http_client=run.http, max_retries=1)
        await sdk.files.create(file=("a.txt", b"text"), purpose="batch")

    result = await in_a_step(work, site.gateway())
    assert result.metadata.outcome == "needs_review"
    assert site.seen == ["GET /models", "POST /files"]


def test_a_def_step_gets_a_sync_client(serve):
    site = serve(Page(503), Page(body=b"found"), Page(body=iter([b"a", b"b"])), Page(201))

    def work(ctx):
        client = current_run().http
        assert isinstance(client, httpx2.Client)
        text = client.get(site.url).text
        with client.stream("GET", site.url) as download:
            text += download.read().decode()
        with pytest.raises(ScopeDenied):
            client.get("http://127.0.0.1:1")
        return text, client.post(site.url, content=io.BytesIO(b"file")).status_code

    result = run_graph_sync(work, "go", gateway=site.gateway())
    assert output(result) == ("foundab", 201)
    assert site.hits[-1].body == b"file"
    assert attempts(result) == [503, 200, 200, "denied", 201]


async def test_async_code_on_a_loop_of_its_own_shares_the_runs_connections(serve):
    site = serve()

    async def fetch():
        return (await current_run().http.get(site.url)).text

    async def work(run):
        return [await fetch(), await asyncio.to_thread(asyncio.run, fetch()), await fetch()]

    assert output(await in_a_step(work, site.gateway())) == ["ok"] * 3


async def test_the_sync_client_refuses_to_block_the_event_loop(serve):
    site = serve()

    async def work(run):
        run.http_sync.get(site.url)

    result = await in_a_step(work, site.gateway())
    assert "would block" in result.error
    assert site.hits == []


def drip(hit):
    return Page(body=(time.sleep(0.01) or b"." for _ in itertools.count()))


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("is_sync", [False, True])
async def test_a_dripping_answer_cannot_outlast_its_timeout(serve, is_streamed, is_sync):
    site = serve(drip)

    def in_thread(ctx):
        client = current_run().http
        client.send(client.build_request("GET", site.url, timeout=0.2), stream=is_streamed).read()

    async def on_loop(ctx):
        client = current_run().http
        await (await client.send(client.build_request("GET", site.url, timeout=0.2), stream=is_streamed)).aread()

    gateway = site.gateway(read_retry={"attempts": 1})
    result = await run_graph(in_thread if is_sync else on_loop, "go", gateway=gateway)
    assert isinstance(result.exception, httpx2.TimeoutException)
    assert attempts(result) == ["timeout"]


@pytest.mark.parametrize("page", [drip, HANG])
async def test_the_deadline_ends_a_request_that_has_no_timeout(serve, page):
    site = serve(page)
    result = await in_a_step(lambda run: run.http.get(site.url, timeout=None), site.gateway(), max_duration_seconds=0.5)
    assert dimension(result) == "duration"
    assert attempts(result) == ["timeout"]


BOMB = Page(body=gzip.compress(bytes(20_000_000)), headers={"content-encoding": "gzip"})


@pytest.mark.parametrize(
    "page", [BOMB, Page(body=b"", missing=10**12), lambda hit: Page(body=itertools.repeat(bytes(9_999)))]
)
@pytest.mark.parametrize("is_streamed", [False, True])
async def test_an_answer_over_the_limit_is_dropped_and_not_asked_for_again(serve, page, is_streamed):
    site, received = serve(page), []

    async def work(run):
        response = await run.http.send(run.http.build_request("GET", site.url), stream=is_streamed)
        async for chunk in response.aiter_bytes():
            received.append(len(chunk))

    result = await in_a_step(work, site.gateway(max_response_bytes=100_000))
    assert type(result.exception) is GatewayError
    assert "max_response_bytes" in result.error
    assert len(site.hits) == 1
    assert sum(received) <= 100_000


async def test_an_answer_of_exactly_the_limit_and_the_head_of_a_larger_one_pass(serve):
    site = serve(Page(body=gzip.compress(b"x" * 500), headers={"content-encoding": "gzip"}), Page(body=bytes(501)))

    async def work(run):
        return (await run.http.get(site.url)).content, (await run.http.head(site.url)).headers["content-length"]

    gateway = site.gateway(max_response_bytes=5, read=[UrlScope(url=site.url, max_response_bytes=500)])
    assert output(await in_a_step(work, gateway)) == (b"x" * 500, "501")


async def test_a_download_arrives_as_it_is_sent(serve):
    has_read = threading.Event()

    def chunks():
        yield b"first"
        yield b"second" if has_read.wait(10) else b"late"

    site = serve(Page(body=chunks()))

    async def work(run):
        async with run.http.stream("GET", site.url) as response:
            return [has_read.set() or chunk async for chunk in response.aiter_bytes()]

    gateway = site.gateway(credentials={"api": Credential(url=site.url, headers={"x-key": "long-secret"})})
    assert output(await in_a_step(work, gateway)) == [b"first", b"second"]


async def endless():
    while True:
        yield bytes(1_000)


@pytest.mark.parametrize("body", [lambda: bytes(5_001), endless])
async def test_a_body_over_the_limit_is_not_sent(serve, body):
    site = serve()
    gateway = site.gateway(write=[site.url, UrlScope(url=f"{site.url}/notes", max_request_bytes=5_000)])
    result = await in_a_step(lambda run: run.http.post(f"{site.url}/notes", content=body()), gateway)
    assert "max_request_bytes" in result.error
    assert site.hits == []
    assert result.metadata.usage.side_effects == 0


async def test_a_generated_body_is_sent_whole_after_a_redirect(serve):
    site = serve(redirect("/moved", 308), Page())

    async def body():
        yield b"once"

    await in_a_step(lambda run: run.http.post(site.url, content=body()), site.gateway())
    assert [hit.body for hit in site.hits] == [b"once", b"once"]


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"x-note": "a\r\nx-admin: yes"}},
        {"headers": {"x-note: a\r\nx": "b"}},
        {"headers": {"host": "other.test"}},
        {"headers": {"X-HTTP-Method-Override": "DELETE"}},
        {"headers": {"upgrade": "websocket"}},
        {"method": "GET /admin HTTP/1.1\r\nx:"},
        {"method": "TRACE"},
        {"method": "CONNECT"},
    ],
)
async def test_text_cannot_be_more_than_a_header_or_a_method(serve, options):
    site = serve()
    result = await in_a_step(
        lambda run: run.http.request(**{"method": "GET", "url": site.url} | options), site.gateway()
    )
    assert type(result.exception) is ScopeDenied
    assert site.hits == []
    assert result.metadata.usage.external_attempts == 0


async def test_what_was_checked_is_what_is_sent(serve):
    site = serve()
    options = {"content": b"GET /admin", "headers": {"content-length": "0"}, "extensions": {"target": b"/admin"}}
    await in_a_step(lambda run: run.http.post(f"{site.url}/a/%2e%2E/b c", **options), site.gateway())
    assert site.seen == ["POST /b%20c"]
    assert site.hits[0].body == b"GET /admin"


SECRET = "s3cr3t/value+77"


def echo(hit):
    text = f"{hit.headers.get('authorization')} {hit.path}"
    pieces = (time.sleep(0.001) or text[at : at + 4].encode() for at in range(0, len(text), 4))
    return Page(401, pieces, {"x-echo": text})


async def test_a_credential_goes_only_to_its_scope_and_comes_back_nowhere(serve, caplog):
    site = serve(redirect("/public"), Page(), echo)
    credential = Credential(
        url=f"{site.url}/v1", headers={"Authorization": f"Bearer {SECRET}\r\n"}, params={"k": SECRET}
    )
    gateway, responses = site.gateway(credentials={"api": credential}), []

    async def fetch() -> str:
        responses.append(response := await current_run().http.get(f"{site.url}/v1/me"))
        return f"{response.text} {dict(response.headers)} {dict(response.request.headers)} {response.url}"

    model = turns(("fetch", {}), ("fetch", {}))
    caplog.set_level(logging.DEBUG, "agent_utilities")
    caplog.set_level(logging.DEBUG, "httpx2")
    result = await run_graph(Agent(model.model, tools=[fetch]), "go", gateway=gateway)
    assert [hit.headers.get("authorization") for hit in site.hits] == [f"Bearer {SECRET}", None, f"Bearer {SECRET}"]
    assert site.seen[:2] == ["GET /v1/me?k=s3cr3t%2Fvalue%2B77", "GET /public"]
    assert responses[1].text == f"{'*' * 22} /v1/me?k={'*' * 19}"
    events = [getattr(record, "event", None) for record in caplog.records]
    everything = [model.shown(), result.model_dump_json(), caplog.text, repr(gateway), repr(events)]
    assert "s3cr3t" not in "".join(everything)


@pytest.mark.parametrize(
    "page",
    [
        Page(headers={"bad header": SECRET}),
        Page(body=iter([SECRET.encode() + b"\r\n"]), headers={"transfer-encoding": "chunked"}),
    ],
)
async def test_an_error_that_quotes_the_server_has_no_credential(serve, page):
    site = serve(page)
    gateway = site.gateway(credentials={"api": Credential(url=site.url, headers={"x-key": SECRET})})
    result = await in_a_step(lambda run: run.http.post(site.url), gateway)
    told = "".join(traceback.format_exception(result.exception)) + result.model_dump_json()
    assert "*" * len(SECRET) in told
    assert SECRET not in told


async def test_a_credential_leaves_the_query_and_ordinary_data_as_they_are(serve):
    site = serve(Page(body=b"2023-06-01", headers={"content-encoding": "aws-chunked"}))
    credential = Credential(url=site.url, headers={"api-version": "2023-06-01"}, params={"key": "hunter22"})
    url = f"{site.url}/?q=caf%E9&flag&key=mine&x=a%20b"
    response = output(await in_a_step(lambda run: run.http.get(url), site.gateway(credentials={"api": credential})))
    assert site.seen == ["GET /?q=caf%E9&flag&x=a%20b&key=hunter22"]
    assert response.text == "2023-06-01"
    assert response.headers["content-encoding"] == "aws-chunked"


@pytest.mark.parametrize(("public", "text"), [([], "********* *******"), (["x-tenant"], "acme-corp *******")])
async def test_a_credentials_value_is_a_secret_unless_it_is_known_not_to_be(serve, public, text):
    site = serve(Page(body=b"acme-corp hunter2"))
    values = {"headers": {"X-Tenant": "acme-corp"}, "params": {"key_for_project": "hunter2"}}
    gateway = site.gateway(credentials={"api": Credential(url=site.url, public=public, **values)})
    assert output(await in_a_step(lambda run: run.http.get(site.url), gateway)).text == text
    with pytest.raises(ConfigurationError, match="public"):
        Credential(url=site.url, public=["X-Tennant"], **values)


async def test_cookies_last_for_the_run_and_no_longer(serve):
    site = serve(Page(headers={"set-cookie": "visit=1"}), Page())

    async def visit(ctx):
        await current_run().http.get(site.url)

    gateway = site.gateway()
    for graph in (chain(first=visit, second=visit), visit):
        await run_graph(graph, "go", gateway=gateway)
    assert [hit.headers.get("cookie") for hit in site.hits] == [None, "visit=1", None]


@pytest.mark.parametrize(("parting", "connections"), [("stays", 1), ("closes", 2), ("resets", 2), ("speaks", 2)])
async def test_a_connection_is_reused_only_while_it_is_idle_and_open(parting, connections):
    writers, may_part, has_parted = [], asyncio.Event(), asyncio.Event()

    async def answer(reader, writer):
        writers.append(writer)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")
                if not has_parted.is_set():
                    await may_part.wait()
                    if parting == "resets":
                        linger = struct.pack("ii", 1, 0)
                        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                    if parting in ("closes", "resets"):
                        writer.transport.abort()
                    elif parting == "speaks":
                        writer.write(b"HTTP/1.1 408 Request Timeout\r\ncontent-length: 0\r\n\r\n")
                    has_parted.set()
        writer.close()

    async def work(run):
        first = await run.http.post(url)
        may_part.set()
        await has_parted.wait()
        await asyncio.sleep(0.05)
        return first.text, (await run.http.post(url)).text

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        assert output(await in_a_step(work, Gateway(write=[url]))) == ("ok", "ok")
        assert len(writers) == connections


async def test_certificates_are_verified(serve, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    site = serve(tls=tls)
    refused = await in_a_step(lambda run: run.http.post(site.url), site.gateway())
    assert refused.metadata.outcome == "error"
    assert type(refused.exception) is httpx2.ConnectError
    assert site.hits == []
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    trusted = await in_a_step(lambda run: run.http.post(site.url), site.gateway())
    assert output(trusted).text == "ok"


@pytest.mark.parametrize("page", [Page(), HANG])
def test_the_gateway_is_closed_to_a_thread_that_outlives_its_run(serve, page):
    site, has_ended, refusals = serve(page), threading.Event(), Future()

    def linger(ctx):
        run, errors = current_run(), []
        try:
            run.http.get(site.url, timeout=None)
        except Exception:
            assert page is HANG
        has_ended.wait(10)
        late = [run.http.post, run.http.get, lambda url: run.poll(url, operation="j", until=bool), run.approve]
        for call in late:
            try:
                call(site.url)
            except RuntimeError as error:
                errors.append(str(error))
        refusals.set_result(errors)

    result = run_graph_sync(linger, "go", gateway=site.gateway(), budget=ExecutionBudget(max_duration_seconds=0.5))
    has_ended.set()
    errors = refusals.result(10)
    assert len(errors) == 4
    for error in errors:
        assert "gateway is closed" in error
    assert dimension(result) == "duration"
    assert site.seen == ["GET /"]


async def test_a_client_that_is_kept_past_its_run_sends_nothing(serve):
    site = serve()

    async def work(run):
        return run.http

    client = output(await in_a_step(work, site.gateway()))
    with pytest.raises(RuntimeError, match="has ended"):
        await client.get(site.url)
    assert site.hits == []


async def test_a_nested_run_takes_the_gateway_and_reports_to_its_parent(serve):
    site = serve()

    async def inner(ctx):
        await current_run().http.post(site.url)

    async def outer(ctx):
        return (await run_graph(inner, "go")).metadata.usage.side_effects

    result = await run_graph(AgentGraph({"worker": outer}, plan(step("a"))), "go", gateway=site.gateway())
    assert output(result) == 1
    assert result.metadata.usage.side_effects == 1
    assert [(call.step_id, call.code) for call in result.external_calls] == [("a", 200)]


async def test_a_refused_connection_says_why():
    with socket.socket() as bound:  # It is ours, and does not listen.
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        result = await in_a_step(lambda run: run.http.get(url), Gateway(read=[url], read_retry={"attempts": 1}))
    assert f"[Errno {errno.ECONNREFUSED}]" in result.external_calls[0].reason


async def test_a_tool_whose_request_the_deadline_ends_has_timed_out(serve):
    site = serve(HANG)

    async def fetch() -> str:
        return (await current_run().http.get(site.url, timeout=None)).text

    agent, budget = Agent(turns(("fetch", {})).model, tools=[fetch]), ExecutionBudget(max_duration_seconds=0.5)
    result = await run_graph(agent, "go", gateway=site.gateway(), budget=budget)
    assert statuses(result) == ["timeout"]
