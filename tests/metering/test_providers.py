"""What is particular to each provider, through its real SDK on loopback."""

import asyncio
import gc
import json
import struct
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import boto3
import grpc
import httpx2
import openai
import pytest
from botocore.config import Config
from pydantic_ai import Agent, BinaryContent, BinaryImage, Embedder, RequestUsage, UsageLimitExceeded, UsageLimits
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.embeddings.bedrock import BedrockEmbeddingModel
from pydantic_ai.embeddings.google import GoogleEmbeddingModel
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models import Model
from pydantic_ai.models.bedrock import BedrockConverseModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.google_interactions import GoogleInteractionsModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.openrouter import OpenRouterModel
from pydantic_ai.models.xai import XaiModel
from pydantic_ai.profiles.openai_codex import openai_codex_model_profile
from pydantic_ai.providers.azure import AzureProvider
from pydantic_ai.providers.bedrock import BedrockProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.providers.openrouter import OpenRouterProvider
from pydantic_ai.providers.xai import XaiProvider
from xai_sdk.proto import chat_pb2, chat_pb2_grpc, sample_pb2, usage_pb2

from agent_utilities import ConfigurationError, ExecutionBudget, LoopGuards, Price, budgeted, run_graph, stream_graph
from tests import wires
from tests.helpers import dimension, drain, in_turn, output, searcher
from tests.metering.test_raw_clients import agpt
from tests.provider import Say
from tests.site import DROP, Page

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::pydantic_ai.exceptions.UnsupportedSettingWarning")]

JSON = {"content-type": "application/json"}
HOUSE = {"house": Price(input_mtok=1, output_mtok=10)}
SONNET, NOVA = "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "us.amazon.nova-pro-v1:0"


def written(model="gpt-4o", input=20, output=5):
    return wires.Written(model, "Hi.", [], False, input, output, 0, 0, 0, True, {})


def chat_page(model="gpt-4o", **usage):
    whole = wires.chat(written(model))[0]
    return Page(200, whole | {"usage": whole["usage"] | usage, "provider": "OpenAI"}, JSON)


def events_page(*events):
    frames = [(f"event: {it['type']}\n" if "type" in it else "") + f"data: {json.dumps(it)}\n\n" for it in events]
    return Page(200, "".join(frames).encode(), {"content-type": "text/event-stream"})


def body_of(hit):
    return json.loads(hit.body)


def compatible(site, name="house", **options):
    return OpenAIChatModel(name, provider=OpenAIProvider(base_url=f"{site.url}/v1", api_key="none"), **options)


async def run(model, settings=None, *, streamed=False, guards=None, prompt="Go.", **caps):
    async def step(ctx):
        handler = drain if streamed else None
        return (await Agent(model, model_settings=settings).run(prompt, event_stream_handler=handler)).output

    return await run_graph(step, "go", budget=ExecutionBudget(**caps), prices=HOUSE, guards=guards)


def cost(result):
    output(result)
    return result.metadata.usage.cost_usd


# Retries below the meter


def bedrock_client(site, read_timeout=30):
    config = Config(read_timeout=read_timeout, proxies={})
    return boto3.Session("none", "none", region_name="us-east-1").client(
        "bedrock-runtime", endpoint_url=site.url, config=config
    )


def bedrock(site, name=NOVA, **options):
    return BedrockConverseModel(name, provider=BedrockProvider(bedrock_client=bedrock_client(site, **options)))


@pytest.fixture(autouse=True)
def no_aws_account(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def shipped(site, module, model, provider):
    url, options = f"{site.url}/v1", {"api_key": "none"}
    if model == "OpenRouterModel":
        return openrouter(site, "our/house")
    if provider == "AzureProvider":
        return OpenAIChatModel(
            "house", provider=AzureProvider(azure_endpoint=site.url, api_version="2024-10-21", **options)
        )
    if provider == "BedrockProvider":
        return bedrock(site, "house")
    options |= {
        "CloudflareProvider": {"account_id": "none"},
        "BedrockMantleProvider": {"region_name": "us-east-1"},
    }.get(provider, {})
    if not provider:  # Its own needs a login.
        made = OpenAIProvider(base_url=url, api_key="none")
    else:
        home = "google" if module == "google_interactions" else module
        made = getattr(import_module(f"pydantic_ai.providers.{home}"), provider)(base_url=url, **options)
    return getattr(import_module(f"pydantic_ai.models.{module}"), model)(MANTLE.get(model, "house"), provider=made)


MANTLE = {"BedrockMantleChatModel": "openai.gpt-oss-safeguard-20b", "BedrockMantleResponsesModel": "openai.gpt-5.5"}
SHIPPED = """
    anthropic.AnthropicModel.AnthropicProvider bedrock.BedrockConverseModel.BedrockProvider
    bedrock_mantle.BedrockMantleChatModel.BedrockMantleProvider cerebras.CerebrasModel.CerebrasProvider
    bedrock_mantle.BedrockMantleResponsesModel.BedrockMantleProvider cohere.CohereModel.CohereProvider
    cloudflare.CloudflareChatModel.CloudflareProvider crusoe.CrusoeModel.CrusoeProvider
    deepseek.DeepSeekChatModel.DeepSeekProvider deepseek.DeepSeekResponsesModel.DeepSeekProvider
    github_copilot.GitHubCopilotModel. google.GoogleModel.GoogleProvider groq.GroqModel.GroqProvider
    google_interactions.GoogleInteractionsModel.GoogleProvider huggingface.HuggingFaceModel.HuggingFaceProvider
    mistral.MistralModel.MistralProvider ollama.OllamaModel.OllamaProvider openai.OpenAIChatModel.OpenAIProvider
    openai.OpenAIResponsesModel.OpenAIProvider openai_codex.OpenAICodexModel. snowflake.SnowflakeModel.
    zai.ZaiModel.ZaiProvider openrouter.OpenRouterModel. openai.OpenAIChatModel.AzureProvider
"""


@pytest.mark.parametrize("kind", SHIPPED.split(), ids=lambda it: it.split(".")[1])
async def test_every_class_sends_its_cap_and_no_more_requests_than_are_counted(serve, kind, caplog):
    site = serve(Page(503, {"error": {"message": "Busy."}}, {**JSON, "retry-after-ms": "1"}))

    result = await run(shipped(site, *kind.split(".")), max_model_requests=1, max_total_tokens=5_000, max_cost_usd=None)

    assert (dimension(result), len(site.hits), result.metadata.usage.total_tokens) == ("model_requests", 1, 0)
    sent = body_of(site.hits[0])
    fields = sent | next(
        (sent[it] for it in ("inferenceConfig", "generationConfig", "generation_config") if it in sent), {}
    )
    assert 4_000 < max(value for name, value in fields.items() if name.startswith("max")) < 5_000
    assert "has not been checked" not in caplog.text


async def test_an_sdks_retries_that_cannot_be_turned_off_are_counted_and_not_multiplied_by_ours(serve):
    site = serve(Page(503, {"error": {"message": "Busy."}}, JSON))
    retries = {"attempts": 4, "initial_delay": 0.001, "max_delay": 0.001, "jitter": 0}
    client = import_module("google.genai").Client(
        api_key="none", http_options={"base_url": site.url, "retry_options": retries}
    )

    result = await run(GoogleInteractionsModel("house", provider=GoogleProvider(client=client)))
    await client.aio.aclose()

    assert (result.metadata.outcome, len(site.hits), result.metadata.usage.model_requests) == ("error", 4, 4)


async def test_retries_in_a_transport_of_the_users_own_are_counted_and_charged(serve):
    class Retrying(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            try:
                return await super().handle_async_request(request)
            except httpx2.TransportError:
                return await self.handle_async_request(request)

    site = serve(DROP)
    provider = OpenAIProvider(base_url=site.url, api_key="none", http_client=httpx2.AsyncClient(transport=Retrying()))

    result = await run(OpenAIChatModel("house", provider=provider), {"max_tokens": 1_000}, max_cost_usd=0.035)

    usage = result.metadata.usage
    assert (dimension(result), len(site.hits), usage.model_requests, usage.output_tokens) == ("cost_usd", 3, 3, 3_000)


async def test_an_embedders_retries_are_counted_and_its_request_for_each_text_is_no_retry(serve):
    counted = {**JSON, "x-amzn-bedrock-input-token-count": "3"}
    busy, vector = (
        Page(429, {"message": "Busy."}, JSON),
        Page(200, {"embedding": [0.5], "inputTextTokenCount": 3}, counted),
    )
    titan_site, google_site = serve(busy, vector), serve(Page(200, {"embeddings": [{"values": [0.5]}]}, JSON))
    titan = BedrockEmbeddingModel(
        "amazon.titan-embed-text-v2:0", provider=BedrockProvider(bedrock_client=bedrock_client(titan_site))
    )
    google = GoogleEmbeddingModel(
        "gemini-embedding-001", provider=GoogleProvider(base_url=google_site.url, api_key="none")
    )

    async with budgeted() as block:
        await Embedder(titan).embed_documents(["a", "b", "c"])
        assert (len(titan_site.hits), block.usage.model_requests, block.usage.input_tokens) == (4, 2, 9)
        await Embedder(google).embed_query("a")

    assert block.usage.model_requests == 3


# Bedrock

CONVERSE = Page(
    200,
    {
        "output": {"message": {"role": "assistant", "content": [{"text": "Hi."}]}},
        "stopReason": "end_turn",
        "usage": {"inputTokens": 20, "outputTokens": 1_000, "totalTokens": 1_020},
    },
    JSON,
)


def bedrock_event(kind, payload, of="event"):
    headers = {":message-type": of, f":{of}-type": kind, ":content-type": "application/json"}
    head = b"".join(
        struct.pack(f">B{len(k)}sBH{len(v)}s", len(k), k.encode(), 7, len(v), v.encode()) for k, v in headers.items()
    )
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", len(head) + len(data) + 16, len(head))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + data
    return message + struct.pack(">I", zlib.crc32(message))


CONVERSE_STREAM = Page(
    200,
    bedrock_event("messageStart", {"role": "assistant"})
    + bedrock_event("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "Hi."}})
    + bedrock_event("messageStop", {"stopReason": "end_turn"})
    + bedrock_event("metadata", {"usage": CONVERSE.body["usage"]}),
)


def invalid(message):
    return Page(400, {"message": message}, {**JSON, "x-amzn-errortype": "ValidationException"})


async def test_a_reply_that_botocore_asks_for_again_after_a_timeout_is_charged_each_time(serve):
    site = serve(Page(200, CONVERSE.body, JSON, seconds=5))

    result = await run(bedrock(site, read_timeout=0.05), {"max_tokens": 1_000}, max_total_tokens=2_500)

    assert (dimension(result), len(site.hits), result.metadata.usage.output_tokens) == ("total_tokens", 2, 2_000)


@pytest.mark.parametrize(("settings", "path"), [({}, "converse-stream"), ({"max_tokens": 2_000}, "converse")])
async def test_claude_on_bedrock_is_streamed_whenever_it_would_be_bare(serve, settings, path):
    site = serve(lambda hit: CONVERSE_STREAM if hit.path.endswith("stream") else CONVERSE)

    await Agent(bedrock(site, SONNET), model_settings=settings).run("Go.")
    result = await run(bedrock(site, SONNET), settings)

    assert (output(result), result.metadata.usage.total_tokens) == ("Hi.", 1_020)
    assert [it.path.rpartition("/")[2] for it in site.hits] == [path, path]


async def test_throttling_as_the_first_event_of_a_bedrock_stream_is_free(serve):
    site = serve(Page(200, bedrock_event("throttlingException", {"message": "Busy."}, of="exception")), CONVERSE_STREAM)

    result = await run(bedrock(site, SONNET))

    assert (output(result), result.metadata.usage.total_tokens, len(site.hits)) == ("Hi.", 1_020, 2)


async def test_the_limit_that_bedrock_names_is_used_and_the_year_in_its_headers_is_not(serve):
    too_large = invalid("The maximum tokens you requested exceeds the model limit of 5000.")
    site = serve(invalid("max_tokens is wrong in some other way."), too_large, CONVERSE)

    assert (await run(bedrock(site))).metadata.outcome == "error"
    output(await run(bedrock(site)))

    assert [body_of(it)["inferenceConfig"]["maxTokens"] for it in site.hits] == [8_192, 8_192, 5_000]


async def test_on_bedrock_the_cap_has_room_for_the_whole_thinking_budget_or_nothing_is_sent(serve):
    site = serve(lambda hit: CONVERSE_STREAM if hit.path.endswith("stream") else invalid("It has no counter."))

    assert dimension(await run(bedrock(site, SONNET), {"thinking": "high"}, max_cost_usd=0.25)) == "cost_usd"
    output(await run(bedrock(site, SONNET), {"thinking": "high"}, max_cost_usd=0.3))

    (sent,) = (body_of(it) for it in site.hits if it.path.endswith("stream"))
    assert sent["inferenceConfig"]["maxTokens"] > sent["additionalModelRequestFields"]["thinking"]["budget_tokens"]


@pytest.mark.parametrize("settings", [{"service_tier": "priority"}, {"bedrock_service_tier": {"type": "priority"}}])
async def test_bedrocks_priority_tier_is_held_and_booked(serve, settings):
    site = serve(CONVERSE)

    standard, priority = [cost(await run(bedrock(site), it, max_cost_usd=0.01)) for it in ({}, settings)]

    caps = [body_of(it)["inferenceConfig"]["maxTokens"] for it in site.hits]
    assert priority == standard * Decimal("1.75")
    assert caps[0] > 1.75 * caps[1]


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"bedrock_performance_configuration": {"latency": "optimized"}}, "Price"),
        ({"bedrock_guardrail_config": {"guardrailIdentifier": "g", "guardrailVersion": "1"}}, "allowance"),
    ],
)
async def test_a_surcharge_that_has_no_price_is_refused_before_the_run(serve, settings, fix):
    with pytest.raises(ConfigurationError, match=fix):
        await run_graph(Agent(bedrock(serve()), model_settings=settings), "go")


async def test_a_raw_call_to_bedrock_needs_a_spend_block(serve):
    site = serve(CONVERSE)
    client = bedrock_client(site)

    async with budgeted() as block:
        with pytest.raises(ConfigurationError, match="spend"):
            client.converse(modelId=NOVA, messages=[])
        async with block.spend("nova", max_usd=0.01):
            client.converse(modelId=NOVA, messages=[])

    assert len(site.hits) == 1


async def test_a_request_that_botocore_could_not_make_is_free(serve):
    result = await run(bedrock(serve()), {"bedrock_request_metadata": "not a mapping"})

    assert (result.metadata.outcome, result.metadata.usage.cost_usd) == ("error", 0)


# xAI


@pytest.fixture
def grok():
    seen, server = [], grpc.server(ThreadPoolExecutor(2))
    message = {"content": "Hi.", "role": chat_pb2.ROLE_ASSISTANT}
    usage = usage_pb2.SamplingUsage(
        prompt_tokens=20, completion_tokens=5, reasoning_tokens=900, cost_in_usd_ticks=10**9
    )
    base, stop = {"id": "r", "model": "grok-4.7", "usage": usage}, sample_pb2.REASON_STOP

    class Chat(chat_pb2_grpc.ChatServicer):
        def GetCompletion(self, request, context):
            seen.append(request)
            if request.messages[-1].content[0].text == "Fail.":
                context.abort(grpc.StatusCode.UNAVAILABLE, "Busy.")
            return chat_pb2.GetChatCompletionResponse(outputs=[{"finish_reason": stop, "message": message}], **base)

        def GetCompletionChunk(self, request, context):
            seen.append(request)
            yield chat_pb2.GetChatCompletionChunk(outputs=[{"finish_reason": stop, "delta": message}], **base)

    chat_pb2_grpc.add_ChatServicer_to_server(Chat(), server)
    port = server.add_secure_port("localhost:0", grpc.local_server_credentials())
    server.start()
    yield XaiModel("grok-4.7", provider=XaiProvider(api_key="none", api_host=f"localhost:{port}")), seen
    server.stop(0)


async def test_all_that_grok_can_write_is_held_unless_the_guards_say_how_much(grok):
    model, seen = grok

    denied = await run(model, {"max_tokens": 100}, max_cost_usd=0.2)
    assert (dimension(denied), "uncapped_output_tokens" in denied.error, seen) == ("cost_usd", True, [])

    output(await run(model, {"max_tokens": 100}, max_cost_usd=0.2, guards=LoopGuards(uncapped_output_tokens=5_000)))
    assert seen[0].max_tokens == 100


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_cost_that_xai_reports_is_booked(grok, streamed):
    assert cost(await run(grok[0], streamed=streamed)) == Decimal("0.1")


async def test_grpc_does_not_retry_and_an_unavailable_server_is_free(grok):
    result = await run(grok[0], prompt="Fail.", max_model_requests=1)

    assert (dimension(result), len(grok[1]), result.metadata.usage.cost_usd) == ("model_requests", 1, 0)


async def test_a_document_for_grok_needs_an_allowance_for_its_search(grok):
    result = await run(grok[0], prompt=["Sum up.", BinaryContent(b"%PDF", media_type="application/pdf")])

    assert "the search of an attached document" in result.error


# Anthropic


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_overload_as_the_first_event_is_free_and_one_later_is_not(provide, serve, streamed):
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    start, *rest = wires.anthropic(written("claude-sonnet-4-6"))[1]

    async def estimated_after(*events):
        site = serve(events_page(*events), events_page(start, *rest))
        model = type(provide(None)).model(site, "anthropic", "claude-sonnet-4-6")
        return (await run(model, {"max_tokens": 32_000}, streamed=streamed)).metadata.usage.estimated_cost_usd

    assert (await estimated_after(overloaded), await estimated_after(start, overloaded) > 0) == (0, True)


@pytest.mark.parametrize("settings", [{"anthropic_inference_geo": "us"}, {}])
async def test_inference_in_the_us_costs_a_tenth_more_whether_it_was_asked_for_or_not(provide, settings):
    provider = provide(lambda seen: Say("word" * 100, extra={"usage": {"inference_geo": "us"}}))

    result = await run(provider.model("anthropic", "claude-sonnet-4-6"), settings)

    assert float(cost(result)) == pytest.approx(provider.usd(3.3, 16.5))


@pytest.mark.parametrize("settings", [{"timeout": 30}, {"timeout": 30, "max_tokens": 900}])
async def test_claude_with_a_timeout_is_streamed_whenever_it_would_be_bare(provide, settings):
    provider = provide(lambda seen: Say("Hi."))
    model = provider.model("anthropic", "claude-sonnet-4-6")

    await Agent(model, model_settings=settings).run("Go.")
    output(await run(model, settings, max_cost_usd=0.1))

    assert [it.body["stream"] for it in provider.requests] == ["max_tokens" not in settings] * 2


@pytest.mark.parametrize("settings", [{}, {"thinking": "high"}])
@pytest.mark.parametrize(
    ("result", "page"),
    [("word " * 10_000, lambda it: it), ("same", lambda it: 1), ("short", lambda it: it)],
    ids=["room is made", "warned", "plain"],
)
async def test_claude_may_drop_thinking_that_is_bound_to_a_history_which_we_changed(provide, settings, result, page):
    provider = provide(
        lambda seen: (
            Say("Done.")
            if seen.number > (8 if len(result) > 5 else 4)
            else Say(calls=[("search", {"page": page(seen.number)})])
        )
    )

    output(
        await run_graph(searcher(provider.model("anthropic", "claude-opus-5-5", settings=settings), text=result), "go")
    )

    first, *_, last = (it.body for it in provider.requests)
    binding = last.get("thinking", {}).pop("block_binding", None)
    assert binding == (None if len(result) <= 5 else {"prefix_mismatch_behavior": "drop_block"})
    assert last.get("output_config") == first.get("output_config")
    assert first.get("thinking", {}).items() <= last.get("thinking", {}).items()


# OpenAI, OpenRouter and Azure


@pytest.mark.parametrize(("name", "tokens"), [("gpt-5.6-sol", 36_000), ("gpt-5.5", 16_500)])
async def test_an_image_is_held_at_the_most_that_the_model_makes_of_one(serve, name, tokens):
    photo = BinaryContent(b"png", media_type="image/png")

    result = await run(compatible(serve(Page(504)), name), {"max_retries": 0}, prompt=["What is this?", photo])

    assert tokens < result.metadata.usage.input_tokens < tokens + 500


@pytest.mark.parametrize("name", ["gpt-5-search-api", "gpt-4o-search-preview"])
async def test_a_model_that_always_searches_needs_an_allowance_which_is_charged(serve, name):
    model = compatible(serve(chat_page(name)), name)

    assert "native_tool_allowance_usd" in (await run(model)).error
    result = await run(model, guards=LoopGuards(native_tool_allowance_usd=0.025))
    assert cost(result) > result.metadata.usage.estimated_cost_usd == Decimal("0.025")


async def test_an_image_as_output_needs_an_allowance_for_the_tool_that_draws_it(provide):
    provider = provide(lambda seen: Say("Hi."))

    result = await run_graph(Agent(provider.model("responses", "gpt-5"), output_type=BinaryImage), "Draw.")

    assert ("image_generation" in result.error, provider.requests) == (True, [])


async def test_a_profile_that_drops_the_cap_is_held_at_all_that_the_model_can_write(provide):
    provider = provide(lambda seen: Say("Hi."))
    model = provider.model("responses", "gpt-5", profile=openai_codex_model_profile("gpt-5"))

    assert dimension(await run(model, max_total_tokens=100_000)) == "total_tokens"
    output(await run(model))
    assert [it.cap for it in provider.requests] == [None]


def openrouter(site, name):
    return OpenRouterModel(name, provider=OpenRouterProvider(openai_client=agpt(site)))


def cap_of(hit):
    return body_of(hit).get("max_tokens") or body_of(hit)["max_completion_tokens"]


async def test_the_dearest_model_that_openrouter_may_answer_with_is_held_for(serve):
    site = serve(chat_page())
    model = openrouter(site, "openai/gpt-4o-mini")

    output(await run(model, {"openrouter_models": ["anthropic/claude-sonnet-4.5"]}, max_cost_usd=0.02))
    unknown = await run(model, {"openrouter_models": ["nobody/nothing"]})

    assert [cap_of(it) * 15e-6 < 0.02 for it in site.hits] == [True]
    assert "'nobody/nothing' has no known price" in unknown.error


async def test_a_cap_that_the_account_cannot_afford_is_lowered(serve):
    words = "This request requires more credits, or fewer max_tokens. You can only afford 7000."
    site = serve(Page(402, {"error": {"message": words, "code": 402}}, JSON), chat_page())

    output(await run(openrouter(site, "openai/gpt-4o")))

    assert cap_of(site.hits[1]) == 7_000


@pytest.mark.parametrize(
    ("name", "caps"),
    [
        ("openai/gpt-4o-mini", {"max_cost_usd": 0.1}),
        ("our/house", {"max_cost_usd": 0.1}),
        ("our/unlisted", {"max_cost_usd": None, "max_model_requests": 3}),
    ],
)
async def test_a_reported_cost_is_booked_and_later_holds_learn_from_it(serve, name, caps):
    bills = []

    def dearer_than_listed(hit):
        tokens = min(cap_of(hit), 5 if not bills else 900)
        bills.append(Decimal(20 + tokens) * 40 / 10**6)
        return chat_page(name, completion_tokens=tokens, total_tokens=20 + tokens, cost=float(bills[-1]))

    async def step(ctx):
        while True:
            await agent.run("Go.")

    agent = Agent(openrouter(serve(dearer_than_listed), name))
    result = await run_graph(step, "go", budget=ExecutionBudget(**caps), prices={"our/house": HOUSE["house"]})

    assert result.metadata.usage.cost_usd == sum(bills) <= Decimal("0.1")
    assert len(bills) >= 2


@pytest.mark.parametrize("is_azure", [False, True])
async def test_a_stream_that_is_closed_midway_is_no_answer(serve, is_azure):
    site = serve(events_page(wires.chat(written())[1][0]))
    client = openai.AsyncAzureOpenAI(
        azure_endpoint=site.url, api_key="none", api_version="2024-10-21", http_client=httpx2.AsyncClient(verify=False)
    )
    model = (
        OpenAIChatModel("gpt-4o", provider=AzureProvider(openai_client=client))
        if is_azure
        else openrouter(site, "openai/gpt-4o")
    )

    assert (await run(model, streamed=True)).metadata.outcome == "error"


# Servers that imitate OpenAI


@pytest.mark.parametrize("details", [None, {"reasoning_tokens": 3}, {"reasoning_tokens": 975}])
async def test_output_that_is_only_in_the_total_is_booked(serve, details):
    site = serve(chat_page("house", total_tokens=1_000, completion_tokens_details=details))

    assert cost(await run(compatible(site))) == Decimal(20 + 980 * 10) / 10**6


@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize("is_cumulative", [False, True])
async def test_usage_on_every_chunk_is_counted_once(serve, is_cumulative, is_raw):
    text, end, _ = wires.chat(written("house"))[1]
    counts = [(100, n) if is_cumulative else (100 * (n == 1), 1) for n in range(1, 6)]
    usages = [{"prompt_tokens": it[0], "completion_tokens": it[1], "total_tokens": sum(it)} for it in counts]
    site = serve(events_page(*(text | {"usage": it} for it in usages), end))

    async with budgeted(prices=HOUSE) as block:
        if is_raw:
            httpx2.post(f"{site.url}/chat/completions", json={"model": "house", "messages": [], "stream": True})
        else:
            await Agent(compatible(site)).run("Go.", event_stream_handler=drain)

    assert (block.usage.input_tokens, block.usage.output_tokens) == (100, 5)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("error", "is_free"), [({"code": 503}, True), ({"type": "server_error"}, True), ({}, False)])
async def test_an_error_inside_a_200_is_retried_and_charged_as_its_status_would_be(serve, error, is_free, streamed):
    error = {"error": {"message": "Try again.", **error}}
    pages = [events_page(error), events_page(*wires.chat(written("house"))[1])]
    site = serve(*pages if streamed else [Page(200, error, JSON), chat_page("house")])

    async with stream_graph(Agent(compatible(site)), "go", prices=HOUSE) if streamed else budgeted(prices=HOUSE) as it:
        [event async for event in it] if streamed else await Agent(compatible(site)).run("Go.")

    assert (len(site.hits), it.usage.estimated_cost_usd == 0, it.usage.total_tokens >= 25) == (2, is_free, True)


async def test_input_that_a_server_adds_is_held_for_once_it_has_been_seen(provide):
    provider = provide(lambda seen: Say("word" * 9_000, input=3_000))

    await run(provider.model(name="house"))
    result = await run(provider.model(name="house"), max_total_tokens=5_000)

    assert (dimension(result), result.metadata.usage.total_tokens <= 5_000) == ("total_tokens", True)


@pytest.mark.parametrize(
    ("name", "has_tools", "settings", "real"),
    [
        ("us.amazon.nova-2-lite-v1:0", True, {}, 901),
        ("meta-llama/llama-4-scout-17b-16e-instruct", True, {}, 723),
        ("command-r7b-12-2024", False, {}, 542),
        ("command-r7b-12-2024", True, {}, 1_469),
        ("grok-4", False, {}, 687),
        ("gpt-5.6-sol", False, {"openai_reasoning_mode": "pro"}, 1_549),
    ],
)
async def test_the_input_that_a_provider_is_known_to_add_is_held(serve, name, has_tools, settings, real):
    model = compatible(serve(Page(504)), name, settings={"max_retries": 0, **settings})

    result = await run_graph(
        searcher(model) if has_tools else Agent(model), "Hi.", budget=ExecutionBudget(max_cost_usd=None)
    )

    assert result.metadata.usage.input_tokens > real


async def test_the_definition_of_a_built_in_tool_is_held(serve):
    site, tool = serve(Page(504)), {"type": "memory_20250818", "name": "memory"}

    async with budgeted() as block:
        httpx2.post(f"{site.url}/v1/messages", json={"model": "claude-sonnet-4-6", "messages": [], "tools": [tool]})

    assert block.usage.input_tokens > 1_577


# What works bare


async def test_a_model_class_or_a_setting_that_was_not_checked_is_named_in_the_log(caplog):
    class HomeMade(Model):
        model_name, system = "house", "home"

        async def request(self, *_):
            return ModelResponse([TextPart("Hi.")], usage=RequestUsage(input_tokens=5))

    output(await run(HomeMade(), {"home_turbo": True}))

    assert "class HomeMade has not been checked" in caplog.text
    assert "setting 'home_turbo' has not been checked" in caplog.text


@pytest.mark.parametrize("kind", [SimpleNamespace, MagicMock])
async def test_a_mock_client_works(kind):
    create = AsyncMock(return_value=openai.types.chat.ChatCompletion(**wires.chat(written())[0]))
    client = kind(base_url="https://api.openai.com/v1", chat=kind(completions=kind(create=create)))

    assert output(await run(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client)))) == "Hi."


@pytest.mark.parametrize("is_a_test_model", [False, True])
async def test_the_users_own_cost_limit_fires_where_we_know_no_price(provide, is_a_test_model):
    def reply(messages, info):
        return ModelResponse([TextPart("Hi.")], usage=RequestUsage(input_tokens=5, cost=Decimal(1)))

    deployment = provide(lambda seen: Say("word" * 1_000, extra={"model": "gpt-4o"})).model(name="my-deployment")
    agent = Agent(FunctionModel(reply) if is_a_test_model else deployment)

    with pytest.raises(UsageLimitExceeded, match="cost_limit"):
        async with budgeted(ExecutionBudget(max_cost_usd=None)):
            await agent.run("Go.", usage_limits=UsageLimits(cost_limit=Decimal("0.001")))


@dataclass
class Prefixed(AbstractCapability):
    def get_wrapper_toolset(self, toolset):
        return toolset.prefixed("shop")


async def test_a_capability_that_renames_tools_neither_shows_nor_renames_the_paging_tool(provide):
    provider = provide(in_turn(Say("Hi."), Say(calls=[("shop_search", {"page": 1})]), Say("Done.")))

    output(await run_graph(Agent(provider.model(), capabilities=[Prefixed()]), "go"))
    output(await run_graph(searcher(provider.model(), text="word " * 10_000, capabilities=[Prefixed()]), "go"))

    names = [[tool["function"]["name"] for tool in it.body.get("tools", [])] for it in provider.requests]
    assert names == [[], *[["shop_search", "read_cut_text"]] * 2]


async def test_a_reported_fee_on_a_tiny_request_is_not_taken_for_the_price_of_its_tokens(serve):
    agent = Agent(openrouter(serve(chat_page("openai/gpt-4o-mini", cost=0.05)), "openai/gpt-4o-mini"))

    async with budgeted(ExecutionBudget(max_cost_usd=0.5)) as block:
        await agent.run("Hi.")
        await agent.run("word " * 1_000)

    assert block.usage.cost_usd == Decimal("0.1")


async def test_a_key_that_is_changed_during_a_run_is_used_from_the_next_request(provide):
    provider, keys = provide(in_turn(Say(calls=[("rotate", {})]), Say("done"))), []

    async def note_key(request):
        keys.append(request.headers["authorization"])

    http = httpx2.AsyncClient(event_hooks={"request": [note_key]})
    client = openai.AsyncOpenAI(base_url=f"{provider.url}/v1", api_key="old", http_client=http)

    def rotate():
        client.api_key = "new"

    await run_graph(
        Agent(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client)), tools=[rotate]), "go"
    )
    assert keys == ["Bearer old", "Bearer new"]
    assert client.max_retries == 2


@pytest.mark.parametrize("wire", ["chat", "anthropic"])
async def test_a_model_that_was_made_for_one_run_is_not_kept(provide, wire):
    model = provide(in_turn(Say("done"))).model(wire)
    assert (await run_graph(Agent(model), "go")).results.output == "done"
    kept, model = weakref.ref(model), None
    await asyncio.sleep(0)
    gc.collect()
    assert kept() is None
