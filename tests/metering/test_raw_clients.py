"""Model requests that an SDK or a plain HTTP client makes inside a run."""

import asyncio
import base64
import gzip
import io
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import aiohttp
import anthropic
import httpx
import httpx2
import openai
import pytest
import requests
from google import genai
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from urllib3.util import Retry

from agent_utilities import (
    BudgetExceeded,
    ConfigurationError,
    ExecutionBudget,
    Gateway,
    LoopGuards,
    Price,
    ReplyCut,
    budgeted,
    current_run,
    load_quota,
    run_graph,
    set_quota,
)
from tests import wires
from tests.helpers import dimension, fan, in_turn, output
from tests.provider import Refuse, Say
from tests.site import DROP, HANG, Page

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "Hello."}]
CHAT = {"model": "gpt-4o", "messages": HELLO}
NICKEL = ExecutionBudget(max_cost_usd=0.05)
ESSAY = Say("word" * 300)
JSON = {"content-type": "application/json"}
EVENTS = {"content-type": "text/event-stream"}


def gpt(server, **options):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", **options)


def agpt(server, http_client=None, **options):
    # The SDK would close a client of its own whenever that is collected, on another test's event loop.
    http_client = http_client or httpx2.AsyncClient(verify=False)
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=http_client, **options)


def claude(server, **options):
    return anthropic.Anthropic(base_url=server.url, api_key="none", **options)


def gemini(server):
    return genai.Client(api_key="none", http_options={"base_url": server.url})


def completion(**changes):
    return wires.chat(wires.Written("gpt-4o", "Hi.", [], False, 20, 5, 0, 0, 0, True, {}))[0] | changes


async def by_aiohttp(server, **body):
    async with aiohttp.ClientSession(server.url) as it, it.post("/v1/chat/completions", json=CHAT | body) as response:
        return b"".join([line async for line in response.content])


async def by_async_httpx(library, server, **body):
    async with library.AsyncClient(verify=False) as client:
        return (await client.post(f"{server.url}/v1/chat/completions", json=CHAT | body)).content


def by_requests(server, **body):
    with requests.post(f"{server.url}/v1/chat/completions", json=CHAT | body, stream=True) as response:
        return b"\n".join(response.iter_lines())


LIBRARIES = {
    "httpx2": lambda it, **body: httpx2.post(f"{it.url}/v1/chat/completions", json=CHAT | body, verify=False).content,
    "httpx": lambda it, **body: httpx.post(f"{it.url}/v1/chat/completions", json=CHAT | body, verify=False).content,
    "async httpx2": lambda it, **body: by_async_httpx(httpx2, it, **body),
    "async httpx": lambda it, **body: by_async_httpx(httpx, it, **body),
    "requests": by_requests,
    "aiohttp": by_aiohttp,
}


async def ask(library, server, **body):
    sent = LIBRARIES[library](server, **body)
    return await sent if asyncio.iscoroutine(sent) else sent


def by_sdk(api, server, stream):
    """A function that makes one request, and returns all that the client was given as text."""
    client = {"anthropic": claude, "google": gemini}.get(api, gpt)(server)

    def send():
        if api == "chat":
            reply = client.chat.completions.create(**CHAT, stream=stream)
        elif api == "responses":
            reply = client.responses.create(model="gpt-4o", input="Hello.", stream=stream)
        elif api == "anthropic":
            reply = client.messages.create(model="claude-sonnet-4-6", messages=HELLO, max_tokens=20_000, stream=stream)
        else:
            method = client.models.generate_content_stream if stream else client.models.generate_content
            reply = method(model="gemini-2.5-pro", contents="Hello.")
        return str(list(reply) if stream else reply)

    return send


RATES = {"chat": (2.5, 10), "responses": (2.5, 10), "anthropic": (3, 15), "google": (1.5, 7.5)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("library", LIBRARIES)
async def test_every_library_stops_at_the_cap_and_books_the_providers_bill(provide, library, stream):
    provider = provide(lambda seen: ESSAY)

    async def step(ctx):
        while True:
            assert b"wordword" in await ask(library, provider, stream=stream)

    result = await run_graph(step, "go", budget=ExecutionBudget(max_cost_usd=0.02))

    usage = result.metadata.usage
    assert dimension(result) == "cost_usd"
    assert 0.017 < provider.usd() <= 0.02
    assert float(usage.cost_usd) == pytest.approx(provider.usd())
    assert (usage.model_requests, usage.total_tokens, usage.estimated_cost_usd) == (
        len(provider.bills),
        provider.tokens,
        0,
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", RATES)
async def test_every_api_stops_at_the_cap_and_no_cut_reply_is_handed_back(provide, api, stream):
    provider = provide(lambda seen: Say("word" * 1_000, reasoning=500))
    send, replies = by_sdk(api, provider, stream), []

    def step(ctx):
        while True:
            replies.append(send())

    result = await run_graph(step, "go", budget=NICKEL)

    assert dimension(result) == "cost_usd"
    assert provider.bills[-1].is_cut
    assert len(replies) == len(provider.bills) - 1 >= 2
    assert all("word" * 1_000 in it for it in replies)
    assert provider.usd(*RATES[api]) <= 0.05
    assert float(result.metadata.usage.cost_usd) == pytest.approx(provider.usd(*RATES[api]))


async def test_a_whole_reply_that_our_cap_cut_is_asked_for_again_with_more_room(provide):
    provider = provide(lambda seen: Say("word" * 20_000))

    async with budgeted():
        reply = gpt(provider).chat.completions.create(**CHAT)

    assert (reply.choices[0].finish_reason, [it.is_cut for it in provider.bills]) == ("stop", [True, False])


@pytest.mark.parametrize("library", LIBRARIES)
async def test_a_stream_that_our_cap_cut_raises_before_its_end(provide, library):
    provider = provide(lambda seen: Say("word" * 20_000))

    result = await run_graph(lambda ctx: ask(library, provider, stream=True), "go")

    assert "Give the request a max_tokens of its own" in result.error
    assert float(result.metadata.usage.cost_usd) == pytest.approx(provider.usd())


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_that_the_clients_own_cap_cut_is_its_own_affair(provide, stream):
    provider = provide(lambda seen: ESSAY)

    async with budgeted():
        reply = await ask("httpx2", provider, max_tokens=50, stream=stream)

    assert b'"length"' in reply
    assert provider.requests[0].body["max_tokens"] == provider.requests[0].cap == 50


async def test_a_reply_that_the_models_own_limit_cut_is_handed_back_as_it_would_be_bare(provide):
    too_large = Refuse(400, "max_tokens is too large. This model supports at most 4096 completion tokens.")
    provider = provide(lambda seen: too_large if seen.cap > 4_096 else Say("word" * 5_000))

    async with budgeted() as run:
        reply = gpt(provider).chat.completions.create(**CHAT)

    assert (reply.choices[0].finish_reason, run.usage.model_requests) == ("length", 2)


@pytest.mark.parametrize(
    ("model", "rejected", "fields"),
    [
        ("gpt-4o", "", ["max_completion_tokens"]),
        ("house", "", ["max_tokens"]),
        ("deployment", "max_tokens", ["max_completion_tokens"]),
        ("gpt-4o", "max_completion_tokens", ["max_tokens"]),
        ("openai/gpt-4o", "", ["max_tokens"]),
        ("strict", "stream_options", ["max_tokens"]),
    ],
)
async def test_the_cap_goes_in_a_field_that_the_server_takes(provide, model, rejected, fields):
    provider = provide(lambda seen: Refuse(400, f"{rejected} is not supported") if rejected in seen.body else ESSAY)

    async with budgeted(prices={model: Price(input_mtok=1, output_mtok=1)}):
        assert b"wordword" in await ask("httpx2", provider, model=model, stream=True)

    assert [it for it in provider.requests[-1].body if it.startswith("max_")] == fields


@pytest.mark.parametrize("asks", [False, True])
async def test_a_streams_usage_is_asked_for_and_shown_only_to_a_client_that_wanted_it(provide, asks):
    provider, options = provide(lambda seen: ESSAY), {"stream_options": {"include_usage": True}} if asks else {}

    async with budgeted() as run:
        chunks = list(gpt(provider).chat.completions.create(**CHAT, stream=True, **options))

    assert provider.requests[0].body["stream_options"] == {"include_usage": True}
    assert (any(not it.choices for it in chunks), run.usage.total_tokens) == (asks, provider.tokens)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("library", ["httpx2", "requests", "aiohttp"])
async def test_a_stream_reads_the_same_however_its_bytes_are_split(serve, library, line_end):
    first, *last = wires.chat(wires.Written("gpt-4o", "Grüß", [], False, 20, 5, 0, 0, 0, True, {}))[1]
    events = [
        ": keep-alive",
        *(f"data: {json.dumps(it, ensure_ascii=False)}" for it in [first] * 3 + last),
        "data: [DONE]",
    ]
    data = "".join(it + line_end * 2 for it in events).encode()
    site = serve(Page(200, (data[at : at + 7] for at in range(0, len(data), 7)), EVENTS))

    async with budgeted() as run:
        body = await ask(library, site, stream=True, stream_options={"include_usage": True})

    assert (body.split(), run.usage.total_tokens) == (data.split(), 25)


@pytest.mark.parametrize("is_a_stream", [False, True])
@pytest.mark.parametrize("library", ["httpx2", "async httpx", "requests", "aiohttp"])
async def test_a_compressed_reply_is_read(serve, library, is_a_stream):
    data = (f"data: {json.dumps(completion())}\n\n" if is_a_stream else json.dumps(completion())).encode()
    site = serve(Page(200, gzip.compress(data), {**(EVENTS if is_a_stream else JSON), "content-encoding": "gzip"}))

    async with budgeted() as run:
        assert b"Hi." in await ask(library, site)

    assert run.usage.total_tokens == 25


@pytest.mark.parametrize("ends", ["broken", "early"])
@pytest.mark.parametrize("library", ["httpx2", "requests", "aiohttp"])
async def test_a_stream_that_does_not_end_is_charged_whole_and_fails_as_it_would_bare(provide, library, ends):
    provider = provide(lambda seen: Say("Hi.", ends=ends))

    async def outcome():
        try:
            return await ask(library, provider, stream=True, max_tokens=1_000)
        except Exception as error:
            return type(error)

    async with budgeted() as run:
        governed = await outcome()

    assert run.usage.cost_usd == run.usage.estimated_cost_usd > Decimal("0.01")
    assert governed == await outcome()


async def test_a_stream_that_the_client_closes_midway_is_charged_what_it_can_have_cost_at_once(serve):
    text = wires.chat(wires.Written("gpt-4o", "Hi.", [], False, 20, 5, 0, 0, 0, True, {}))[1][0]
    site = serve(Page(200, slowly(*[text] * 500, pause=0.01), EVENTS))

    async with budgeted() as run:
        with gpt(site).chat.completions.create(**CHAT, stream=True, max_tokens=10_000) as stream:
            next(stream)

        assert run.usage.reserved_cost_usd == 0
        assert Decimal("0.005") < run.usage.estimated_cost_usd < Decimal("0.05")


async def test_each_of_an_sdks_own_retries_is_a_request(provide):
    provider = provide(lambda seen: Refuse(500, retry_after="0.001"))

    with pytest.raises(BudgetExceeded, match="model_requests"):
        async with budgeted(ExecutionBudget(max_model_requests=4)) as run:
            gpt(provider, max_retries=50).chat.completions.create(**CHAT)

    assert (len(provider.requests), run.usage.model_requests, run.usage.cost_usd) == (4, 4, 0)


@pytest.mark.parametrize(("page", "is_billed"), [(Page(503), False), (DROP, True)])
async def test_each_retry_inside_the_adapter_of_requests_is_a_request(serve, page, is_billed):
    site, session = serve(page), requests.Session()
    session.mount(
        "http://", requests.adapters.HTTPAdapter(max_retries=Retry(9, status_forcelist=[503], allowed_methods=None))
    )

    with pytest.raises(BudgetExceeded, match="model_requests"):
        async with budgeted(ExecutionBudget(max_model_requests=3)) as run:
            session.post(f"{site.url}/v1/chat/completions", json=CHAT | {"max_tokens": 1_000})

    assert (len(site.hits), run.usage.model_requests, run.usage.output_tokens) == (3, 3, 3_000 * is_billed)


@pytest.mark.parametrize("library", LIBRARIES)
async def test_a_request_that_never_left_is_free(serve, library):
    site = serve()
    site.close()

    result = await run_graph(lambda ctx: ask(library, site), "go")

    assert (result.metadata.outcome, result.metadata.usage.total_tokens) == ("error", 0)


@pytest.mark.parametrize("max_retries", [0, 50])
@pytest.mark.parametrize(
    ("model", "cap", "words"), [("claude-sonnet-4-6", 0, "Stopped by"), ("house", 1, "prices={'house'")]
)
async def test_a_denial_is_neither_lost_nor_retried_for_long_by_an_sdk_that_wraps_it(
    provide, max_retries, model, cap, words
):
    provider, tries = provide(lambda seen: ESSAY), []
    http = httpx2.Client(verify=False, event_hooks={"request": [tries.append]})
    client = claude(provider, max_retries=max_retries, http_client=http)

    def step(ctx):
        client.messages.create(model=model, messages=HELLO, max_tokens=100)

    result = await run_graph(step, "go", budget=ExecutionBudget(max_cost_usd=cap))

    assert words in result.error
    assert (provider.requests, len(tries)) == ([], 2 if max_retries else 1)


async def test_embeddings_are_held_and_booked(provide):
    provider = provide(lambda seen: Say())

    with pytest.raises(BudgetExceeded, match="total_tokens"):
        async with budgeted(ExecutionBudget(max_total_tokens=2_000)) as run:
            for _ in range(9):
                gpt(provider).embeddings.create(model="text-embedding-3-small", input=["word" * 250])

    assert run.usage.total_tokens == provider.tokens > 1_000
    assert run.usage.cost_usd == provider.tokens * Decimal("0.00000002")


async def test_a_conversation_is_held_at_what_was_reported_and_not_at_its_bytes(provide):
    provider, messages = provide(lambda seen: Say("Hi.")), []

    async with budgeted(ExecutionBudget(max_total_tokens=28_000)):
        for turn in range(6):
            messages.append({"role": "user", "content": str(turn) * 4_000})
            gpt(provider).chat.completions.create(model="gpt-4o", messages=messages)

    assert provider.tokens > 21_000


@pytest.mark.parametrize("api", ["responses", "anthropic", "google"])
async def test_the_providers_counter_is_asked_before_a_denial(provide, api):
    provider, text = provide(lambda seen: Say("Hi.")), "word" * 10_000
    google = gemini(provider)
    send = {
        "responses": lambda: gpt(provider).responses.create(model="gpt-4o", input=text),
        "anthropic": lambda: claude(provider).messages.create(
            model="claude-sonnet-4-6", messages=[{"role": "user", "content": text}], max_tokens=500
        ),
        "google": lambda: google.models.generate_content(model="gemini-2.5-pro", contents=text),
    }[api]

    async with budgeted(ExecutionBudget(max_total_tokens=12_000)) as run:
        send()

    assert (len(provider.counted), run.usage.model_requests) == (1, 1)


async def test_stored_input_is_held_at_its_size_if_we_saw_it_and_else_at_the_whole_window(provide):
    provider = provide(lambda seen: Say("Hi.", extra={"id": "resp_seen"}), counter_works=False)
    create = gpt(provider).responses.create

    with pytest.raises(BudgetExceeded, match="stored input"):
        async with budgeted(ExecutionBudget(max_total_tokens=20_000)):
            for previous in (None, "resp_seen", "resp_unknown"):
                create(model="gpt-4o", input="Hello.", previous_response_id=previous)

    assert len(provider.requests) == 2


PICTURE = base64.b64encode(bytes(3_000_000)).decode()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "/v1/chat/completions",
            CHAT
            | {
                "messages": [
                    {
                        "role": "user",
                        "content": [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE}"}}],
                    }
                ]
            },
        ),
        (
            "/v1/responses",
            {
                "model": "gpt-4o",
                "input": [
                    {"role": "user", "content": [{"type": "input_image", "image_url": "https://example.test/a.png"}]}
                ],
            },
        ),
        (
            "/v1/messages",
            {
                "model": "claude-sonnet-4-6",
                "messages": [
                    {
                        "role": "user",
                        "content": [
                            {"type": "tool_result", "content": [{"type": "image", "source": {"data": PICTURE}}]}
                        ],
                    }
                ],
            },
        ),
        (
            "/v1beta/models/gemini-2.5-pro:generateContent",
            {"contents": [{"parts": [{"inlineData": {"mimeType": "image/png", "data": PICTURE}}]}]},
        ),
    ],
    ids=list(RATES),
)
async def test_an_image_is_held_as_an_image_and_not_by_its_bytes(serve, path, body):
    async with budgeted() as run:
        httpx2.post(serve(Page(504)).url + path, json=body, verify=False)

    assert 5_000 < run.usage.input_tokens < 5_500


async def test_the_input_limit_holds_for_a_raw_request_only_if_it_was_set(provide):
    provider = provide(lambda seen: ESSAY)

    def step(ctx):
        by_requests(provider, messages=[{"role": "user", "content": "word" * 60_000}])

    limited = await run_graph(step, "go", guards=LoopGuards(per_request_input_tokens_limit=50_000))

    assert (dimension(limited), provider.requests) == ("request_input_tokens", [])
    output(await run_graph(step, "go"))


async def test_several_choices_and_a_thinking_budget_are_held_for(provide):
    provider = provide(lambda seen: Say("word" * 9_000))

    choices = await run_graph(lambda ctx: ask("httpx2", provider, n=8), "go", budget=NICKEL)
    thinking = await run_graph(
        lambda ctx: ask("httpx2", provider, thinking={"budget_tokens": 8_000}), "go", budget=NICKEL
    )

    assert dimension(choices) == dimension(thinking) == "cost_usd"
    assert (len(provider.requests), provider.usd() <= 0.05) == (1, True)


async def test_a_signed_request_is_not_changed(serve):
    site, body = serve(Page(200, completion(), JSON)), json.dumps(CHAT | {"max_tokens": 8_000})

    def step(ctx):
        requests.post(f"{site.url}/v1/chat/completions", body, headers={"Authorization": "AWS4-HMAC-SHA256 x"})

    assert dimension(await run_graph(step, "go", budget=NICKEL)) == "cost_usd"
    output(await run_graph(step, "go"))
    assert [it.body for it in site.hits] == [body.encode()]


async def test_text_that_is_no_valid_unicode_is_metered_and_arrives_as_it_was(serve):
    site = serve(Page(200, completion(), JSON))

    async with budgeted() as run:
        await ask("requests", site, messages=[{"role": "user", "content": "Grüß \ud83d"}])

    assert (json.loads(site.hits[0].body)["messages"][0]["content"], run.usage.total_tokens) == ("Grüß \ud83d", 25)


UNBOUNDED = {
    "/v1/images/generations": {"prompt": "A cat."},
    "/v1/audio/speech": {"input": "Hello."},
    "/v1/audio/transcriptions": {},
    "/v1/batches": {"input_file_id": "file-1"},
    "/v1/messages/batches": {"requests": []},
    "/v1beta/models/imagen-4:predict": {},
    "/model/amazon.nova-pro-v1:0/converse": {},
    "/v1/responses": {"model": "gpt-4o", "input": "Hello.", "background": True},
}
REFUSED = [
    *((path, body, "spend") for path, body in UNBOUNDED.items()),
    ("/v1/chat/completions", CHAT | {"model": "house"}, "Price"),
    (
        "/v1/chat/completions",
        {"model": "grok-4", "messages": [{"content": [{"type": "file", "file": {"file_id": "f"}}]}]},
        "document",
    ),
    ("/v1/responses", {"model": "gpt-4o", "input": "Hello.", "tools": [{"type": "web_search"}]}, "allowance"),
    ("/v1beta/models/gemini-2.5-pro:generateContent", {"contents": [], "tools": [{"googleSearch": {}}]}, "allowance"),
]


@pytest.mark.parametrize(("path", "body", "fix"), REFUSED)
async def test_what_has_no_bound_is_refused_under_a_cost_cap_unless_it_is_in_a_spend_block(serve, path, body, fix):
    site = serve(Page(200, {}, JSON))

    async with budgeted(prices={"grok-4": Price(input_mtok=1, output_mtok=1)}) as run:
        with pytest.raises(ConfigurationError, match=fix):
            requests.post(site.url + path, json=body)
        assert site.hits == []
        async with run.spend("picture", max_usd=0.04):
            requests.post(site.url + path, json=body)
    async with budgeted(ExecutionBudget(max_cost_usd=None)):
        requests.post(site.url + path, json=body)

    assert len(site.hits) == 2


async def test_an_allowance_is_held_for_a_provider_side_tool_and_charged_if_it_ran(serve):
    reply = wires.responses(wires.Written("gpt-4o", "Hi.", [], False, 20, 5, 0, 0, 0, True, {}))[0]
    site = serve(Page(200, reply, JSON), Page(200, reply | {"output": [{"type": "code_interpreter_call"}]}, JSON))

    async with budgeted(guards=LoopGuards(native_tool_allowance_usd=0.03)) as run:
        for _ in range(2):
            requests.post(
                f"{site.url}/v1/responses",
                json={"model": "gpt-4o", "input": "Hi.", "tools": [{"type": "code_interpreter"}]},
            )

    assert run.usage.estimated_cost_usd == Decimal("0.03")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/orders", b'{"model": "gpt-4o",   "messages": []}'),
        ("/v1/messages", b'{"to": "+15550100",   "text": "Hello."}'),
        ("/survey/responses", b"not json"),
        ("/model/churn/invoke", b"{}"),
        ("/publishers/anthropic/models/count-tokens:rawPredict", b'{"model": "claude-opus-5", "messages": []}'),
        ("/v1/batches", b'{"parcels":  3}'),
        ("/v1/models/resnet:predict", b'{"instances": []}'),
    ],
)
async def test_other_traffic_is_passed_on_as_it_is(serve, path, body):
    site = serve()

    async with budgeted(ExecutionBudget(max_model_requests=0)), aiohttp.ClientSession() as session:
        requests.post(site.url + path, body)
        httpx2.post(site.url + path, content=body, verify=False)
        await (await session.post(site.url + path, data=body)).read()

    assert [it.body for it in site.hits] == [body] * 3


async def test_outside_a_run_a_model_request_is_passed_on_as_it_is(provide):
    provider = provide(lambda seen: ESSAY)
    async with budgeted():
        pass

    gpt(provider).chat.completions.create(**CHAT)

    assert provider.requests[0].body == CHAT


def test_no_library_is_imported_for_this_and_one_that_is_imported_later_is_metered(provide):
    program = f"""
import asyncio, sys
from agent_utilities import budgeted

async def ask():
    import aiohttp
    async with aiohttp.request("POST", "{provide(lambda seen: ESSAY).url}/v1/chat/completions", json={CHAT}):
        pass

with budgeted() as run:
    assert not {{"aiohttp", "botocore", "openai"}} & set(sys.modules)
    asyncio.run(ask())
print(run.usage.model_requests)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "1\n"


async def test_a_model_request_through_the_gateway_is_no_write_and_never_ambiguous(serve):
    site = serve(DROP, Page(200, completion(), JSON))

    async def step(ctx):
        for _ in range(2):
            with suppress(openai.APIConnectionError):
                await agpt(site, max_retries=0, http_client=current_run().http).chat.completions.create(**CHAT)

    result = await run_graph(step, "go", gateway=site.gateway(), budget=ExecutionBudget(max_side_effects=0))

    output(result)
    assert (result.metadata.usage.model_requests, len(site.hits)) == (2, 2)
    assert [it.effect for it in result.external_calls] == ["read", "read"]


async def test_the_gateways_scope_holds_for_a_model_request_and_a_refusal_there_leaves_no_doubt(serve):
    site = serve()

    async def step(ctx):
        await current_run().http.post(site.url + ctx.query, json=CHAT)

    outside = await run_graph(step, "/v1/chat/completions", gateway=Gateway())
    refused = await run_graph(step, "/v1/images/generations", gateway=site.gateway())

    assert ("was not sent" in outside.error, "spend" in refused.error) == (True, True)
    assert (refused.metadata.outcome, site.hits) == ("error", [])


@pytest.mark.parametrize("through_the_gateway", [False, True])
async def test_an_agents_request_is_counted_once(provide, through_the_gateway):
    provider = provide(lambda seen: ESSAY)

    async def step(ctx):
        client = agpt(provider, http_client=current_run().http if through_the_gateway else None)
        await Agent(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client))).run("Hello.")

    usage = (await run_graph(step, "go", gateway=Gateway(write=[provider.url]))).raise_for_outcome().metadata.usage

    assert (usage.model_requests, usage.total_tokens) == (1, provider.tokens)


async def test_a_raw_request_in_a_tool_or_in_a_test_model_is_counted_beside_the_agents(provide):
    provider = provide(in_turn(Say(calls=[("look", {})]), ESSAY))

    def look() -> str:
        return gpt(provider).chat.completions.create(**CHAT).id

    async def relay(messages, info):
        return ModelResponse([TextPart(look())])

    async with budgeted() as run:
        await Agent(provider.model(), tools=[look]).run("Look.")
        await Agent(FunctionModel(relay)).run("Look.")

    assert len(provider.requests) == 4
    assert float(run.usage.cost_usd) == pytest.approx(provider.usd())


@pytest.mark.parametrize("is_async", [False, True])
async def test_parallel_requests_wait_for_each_others_holds(provide, is_async):
    provider = provide(lambda seen: time.sleep(0.02) or ESSAY)
    send = (agpt if is_async else gpt)(provider).chat.completions.create

    result = await run_graph(fan(lambda ctx: send(**CHAT), 8), "go", budget=NICKEL)

    assert (len(output(result)), len(provider.requests)) == (8, 8)


async def test_a_blocking_request_on_the_event_loop_does_not_wait_for_a_hold_that_needs_that_loop(provide):
    provider = provide(lambda seen: ESSAY)

    async with budgeted(ExecutionBudget(max_cost_usd=0.07, max_duration_seconds=20)) as run:
        other = asyncio.create_task(agpt(provider).chat.completions.create(**CHAT, max_tokens=6_000))
        while not run.usage.reserved_cost_usd:
            await asyncio.sleep(0)
        gpt(provider).chat.completions.create(**CHAT)
        await other

    assert sorted(it.cap < 1_000 for it in provider.requests) == [False, True]


async def test_a_request_inside_an_open_stream_does_not_wait_for_that_stream(provide):
    provider = provide(lambda seen: ESSAY)

    def step(ctx):
        for number, _ in enumerate(gpt(provider).chat.completions.create(**CHAT, max_tokens=4_000, stream=True)):
            if number == 0:
                gpt(provider).chat.completions.create(**CHAT)

    output(await run_graph(step, "go", budget=NICKEL.model_copy(update={"max_duration_seconds": 20})))


@pytest.mark.parametrize("library", ["httpx2", "requests"])
def test_a_blocking_request_ends_at_the_deadline(serve, library):
    site = serve(HANG, Page())

    with pytest.raises(BudgetExceeded, match="duration"), budgeted(ExecutionBudget(max_duration_seconds=0.3)) as run:
        LIBRARIES[library](site)

    assert not site.is_closing.is_set()
    assert run.usage.estimated_cost_usd > 0


async def test_a_blocking_request_is_on_record_and_draws_on_the_tenants_quota(provide, store):
    provider = provide(lambda seen: ESSAY)
    await set_quota("acme", max_cost_usd=0.01, per="total", store=store)

    with pytest.raises(BudgetExceeded, match="tenant_quota"):
        async with budgeted(store=store, tenant="acme"):
            for _ in range(9):
                gpt(provider).chat.completions.create(**CHAT)

    assert 0.008 < provider.usd() <= 0.01
    assert float((await load_quota("acme", store=store)).cost_usd) == pytest.approx(provider.usd())


@pytest.mark.parametrize("is_async", [False, True])
async def test_streams_that_are_all_opened_before_any_is_read_do_not_wait_for_their_reader(provide, is_async):
    provider = provide(lambda seen: ESSAY)
    create = (agpt if is_async else gpt)(provider).chat.completions.create

    async with budgeted(ExecutionBudget(max_cost_usd=0.05, max_duration_seconds=20)) as run:
        opened = [create(**CHAT, stream=True) for _ in range(5)]
        chunks = (
            [[it async for it in stream] for stream in await asyncio.gather(*opened)]
            if is_async
            else [*map(list, opened)]
        )

    assert [len(it) for it in chunks] == [2] * 5
    assert float(run.usage.cost_usd) == pytest.approx(provider.usd())


def slowly(*events, pause):
    for event in events:
        yield f"data: {json.dumps(event)}\n\n".encode().ljust(512, b"\n")
        time.sleep(pause)


async def test_a_blocking_stream_on_an_event_loop_waits_for_the_one_that_is_still_arriving(serve):
    events = wires.chat(wires.Written("gpt-4o", "Hi.", [], False, 20, 5, 0, 0, 0, True, {}))[1]
    create = gpt(serve(*(Page(200, slowly(*events, pause=0.05), EVENTS) for _ in "ab"))).chat.completions.create

    async with budgeted(ExecutionBudget(max_cost_usd=0.05)) as run:
        for stream in [create(**CHAT, stream=True) for _ in "ab"]:
            list(stream)

    assert run.usage.total_tokens == 50


async def test_a_client_that_stops_reading_at_the_finish_reason_is_charged_the_usage(serve):
    events = wires.chat(wires.Written("gpt-4o", "Hi.", [], False, 20, 5, 0, 0, 0, True, {}))[1]

    async with budgeted() as run:
        with gpt(serve(Page(200, slowly(*events, pause=0.05), EVENTS))).chat.completions.create(
            **CHAT, stream=True
        ) as stream:
            next(it for it in stream if it.choices[0].finish_reason)

    assert run.usage.total_tokens == 25


async def test_a_stream_waits_for_room_for_its_own_cap_and_is_not_cut_to_a_share(provide):
    provider = provide(lambda seen: Say("word" * (9_000 if seen.number == 1 else 5)))

    result = await run_graph(
        fan(lambda ctx: ask("httpx2", provider, stream=True, max_tokens=10_000), 4),
        "go",
        budget=ExecutionBudget(max_cost_usd=0.25),
    )

    assert (len(output(result)), {it.cap for it in provider.requests}) == (4, {10_000})


async def test_a_pools_job_does_not_wait_for_a_hold_on_the_loop_that_waits_for_the_job(provide):
    provider = provide(lambda seen: ESSAY)

    async with budgeted(ExecutionBudget(max_cost_usd=0.07, max_duration_seconds=20)) as run:
        other = asyncio.create_task(agpt(provider).chat.completions.create(**CHAT, max_tokens=6_000))
        while not run.usage.reserved_cost_usd:
            await asyncio.sleep(0)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(gpt(provider).chat.completions.create, **CHAT).result()
        await other

    assert len(provider.requests) == 2


@pytest.mark.parametrize("library", ["httpx2", "requests"])
def test_a_reply_that_trickles_in_ends_at_the_deadline(serve, library):
    sent = []
    drops = (sent.append(time.sleep(0.01)) or b" " * 2**16 for _ in range(2_000))

    with pytest.raises(BudgetExceeded, match="duration"), budgeted(ExecutionBudget(max_duration_seconds=0.3)):
        LIBRARIES[library](serve(Page(200, drops, JSON)))

    assert len(sent) < 2_000


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_that_failed_after_the_model_began_is_booked_at_its_usage(serve, stream):
    failure = {"status": "failed", "error": {"code": "server_error"}}
    whole, events = wires.responses(wires.Written("gpt-4o", "Hi.", [], False, 20, 900, 0, 0, 0, True, failure))
    site = serve(Page(200, slowly(events[-1], pause=0), EVENTS) if stream else Page(200, whole, JSON))

    async with budgeted() as run:
        requests.post(f"{site.url}/v1/responses", json={"model": "gpt-4o", "input": "Hello.", "stream": stream})

    assert run.usage.total_tokens == 920


async def test_a_stored_conversation_is_sized_anew_for_each_request(provide):
    provider = provide(lambda seen: Say("Hi."))

    async with budgeted(ExecutionBudget(max_total_tokens=20_000)):
        for _ in range(3):
            gpt(provider).responses.create(model="gpt-4o", input="Go on.", conversation="c")

    assert len(provider.counted) == 3


async def test_a_cut_reply_that_joined_a_stored_conversation_is_not_asked_for_again(provide):
    provider = provide(lambda seen: Say("word" * 20_000))

    with pytest.raises(ReplyCut):
        async with budgeted():
            gpt(provider).responses.create(model="gpt-4o", input="Go on.", conversation="c")

    assert len(provider.requests) == 1


@pytest.mark.parametrize(("deployment", "in_body"), [("gpt-4o", "gpt-4o-mini"), ("my-deployment", "gpt-4o")])
async def test_on_azure_the_deployment_sets_the_price_if_it_has_one(provide, deployment, in_body):
    provider = provide(lambda seen: ESSAY)

    async with budgeted(NICKEL):
        requests.post(
            f"{provider.url}/openai/deployments/{deployment}/chat/completions", json=CHAT | {"model": in_body}
        )

    assert 4_900 < provider.requests[0].cap < 5_000


async def test_what_one_model_rejects_is_still_sent_to_another_on_that_host(provide):
    provider = provide(lambda seen: Refuse(400, "Unknown stream_options") if seen.number == 1 else ESSAY)

    async with budgeted():
        for model in ("gpt-4o-mini", "gpt-4o"):
            await ask("httpx2", provider, model=model, stream=True)

    assert ["stream_options" in it.body for it in provider.requests] == [True, False, True]


async def test_a_cap_that_a_server_rejected_is_not_sent_again_in_that_run(provide):
    provider = provide(lambda seen: Refuse(400, "max_tokens is too large") if seen.cap > 4_096 else ESSAY)

    async with budgeted():
        for number in range(4):
            await ask("httpx2", provider, messages=[{"role": "user", "content": str(number)}])

    assert [it.cap for it in provider.requests] == [8_192, 4_096, 4_096, 4_096, 4_096]


async def test_a_request_that_only_warms_the_cache_is_given_no_output(provide):
    provider = provide(lambda seen: Say())

    async with budgeted():
        claude(provider).messages.create(model="claude-sonnet-4-6", messages=HELLO, max_tokens=0)

    assert provider.requests[0].body["max_tokens"] == 0


async def test_a_request_with_no_bound_still_counts_as_a_request(serve):
    site = serve()

    with pytest.raises(BudgetExceeded, match="model_requests"):
        async with budgeted(ExecutionBudget(max_cost_usd=None, max_model_requests=1)):
            for _ in range(2):
                requests.post(f"{site.url}/v1/completions", json={"model": "davinci-002", "prompt": "Once"})

    assert len(site.hits) == 1


async def test_a_body_that_is_no_plain_json_reaches_another_service(serve):
    site = serve()
    url = f"{site.url}/rooms/7/messages"

    async with budgeted(ExecutionBudget(max_model_requests=0)):
        requests.post(url, gzip.compress(b"Hello."), headers={"content-encoding": "gzip"})
        requests.post(url, files={"note": b"Hello."})
        requests.post(url, io.BytesIO(b"Hello."))

    assert (gzip.decompress(site.hits[0].body), b"Hello." in site.hits[1].body, site.hits[2].body) == (
        b"Hello.",
        True,
        b"Hello.",
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("read", [lambda raw: raw.read(), b"".join], ids=["read", "lines"])
async def test_the_raw_body_of_requests_can_be_read(provide, stream, read):
    provider = provide(lambda seen: Say("Hi."))

    async with budgeted() as run:
        body = read(
            requests.post(f"{provider.url}/v1/chat/completions", json=CHAT | {"stream": stream}, stream=True).raw
        )

    assert (b"Hi." in body, run.usage.total_tokens) == (True, provider.tokens)


async def test_a_request_that_cannot_be_given_its_cap_leaves_no_hold_open(serve):
    site = serve(Page(400))

    async with budgeted() as run:
        await ask("httpx2", site, stream=True, stream_options="usage")

        assert (run.usage.reserved_cost_usd, run.usage.cost_usd, len(site.hits)) == (0, 0, 1)


async def test_a_reply_whose_usage_cannot_be_read_is_charged_whole_and_handed_back(serve):
    reply = {"usage": {"input_tokens": 5, "output_tokens": 5, "iterations": [7]}, "stop_reason": "end_turn"}
    site = serve(Page(200, reply, JSON))

    async with budgeted() as run:
        answer = requests.post(f"{site.url}/v1/messages", json={"model": "claude-sonnet-4-6", "messages": HELLO})

        assert (answer.json(), run.usage.reserved_cost_usd) == (reply, 0)
        assert run.usage.estimated_cost_usd > 0


async def test_each_retry_of_a_request_with_no_bound_counts_too(serve):
    site, session = serve(Page(503)), requests.Session()
    retries = Retry(9, status_forcelist=[503], allowed_methods=None)
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))

    with pytest.raises(BudgetExceeded, match="model_requests"):
        async with budgeted(ExecutionBudget(max_cost_usd=None, max_model_requests=3)):
            session.post(f"{site.url}/v1/images/generations", json={"prompt": "A cat."})

    assert len(site.hits) == 3


async def test_a_background_response_through_the_gateway_starts_a_job_and_so_is_a_write(serve):
    site = serve(DROP)

    async def step(ctx):
        body = {"model": "gpt-4o", "input": "Hello.", "background": True}
        await current_run().http.post(f"{site.url}/v1/responses", json=body)

    result = await run_graph(step, "go", gateway=site.gateway(), budget=ExecutionBudget(max_cost_usd=None))

    assert (result.metadata.outcome, result.metadata.usage.side_effects) == ("needs_review", 1)


@pytest.mark.parametrize("library", ["async httpx2", "aiohttp"])
def test_an_async_reply_that_trickles_in_ends_at_the_deadline_of_a_blocking_block(serve, library):
    sent = []
    drops = (sent.append(time.sleep(0.01)) or b" " for _ in range(500))

    with pytest.raises(BudgetExceeded, match="duration"), budgeted(ExecutionBudget(max_duration_seconds=0.3)):
        asyncio.run(ask(library, serve(Page(200, drops, JSON))))

    assert len(sent) < 500
