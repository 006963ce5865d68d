"""Output caps, retries and prices of single requests."""

import asyncio
import contextlib
import io
import socket
import zipfile
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx2
import pytest
from pydantic_ai import (
    Agent,
    BinaryContent,
    CachePoint,
    DocumentUrl,
    Embedder,
    ModelRequest,
    RequestUsage,
    WebSearchTool,
)
from pydantic_ai.capabilities import BatchModelRequests, Hooks, ModelFallback, NativeCompaction, NativeTool
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.embeddings import TestEmbeddingModel, WrapperEmbeddingModel
from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models import override_allow_model_requests
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.openai import OpenAIProvider
from pypdf import PdfWriter

from agent_utilities import (
    AgentGraph,
    ConfigurationError,
    ExecutionBudget,
    LoopGuards,
    Price,
    current_run,
    run_graph,
    stream_graph,
)
from tests.clock import now, virtual_clock
from tests.helpers import (
    PRICES,
    Scripted,
    chain,
    dimension,
    done,
    fan,
    in_turn,
    output,
    plan,
    search_forever,
    searcher,
    step,
)
from tests.provider import Refuse, Say
from tests.site import API, Remote

pytestmark = pytest.mark.anyio

UNLIMITED_INPUT = LoopGuards(per_request_input_tokens_limit=None)


def usd(amount):
    return ExecutionBudget(max_cost_usd=amount)


async def test_the_models_own_settings_count_under_a_fallback(provide):
    provider = provide(in_turn(Say("hi")))
    await run_graph(Agent(FallbackModel(provider.model(settings={"max_tokens": 300}))), "go")
    assert provider.requests[0].cap == 300


async def test_agents_side_by_side_each_get_a_fair_share(provide):
    provider = provide(in_turn(Say("hi")))
    assert output(await run_graph(fan(Agent(provider.model()), 4), "go", budget=usd(0.24)))
    assert 5_500 < min(seen.cap for seen in provider.requests) < 6_500


async def test_a_reply_cut_by_the_users_own_cap_is_theirs_to_judge(provide):
    provider = provide(in_turn(Say("word " * 800)))
    result = await run_graph(Agent(provider.model(), model_settings={"max_tokens": 500}), "go")
    assert output(result) == "word " * 400


async def test_a_reply_cut_twice_by_the_budget_is_a_stop(provide):
    provider = provide(in_turn(Say("word " * 100_000)))
    result = await run_graph(Agent(provider.model()), "go", budget=usd(0.50))
    assert dimension(result) == "cost_usd"
    assert len(provider.requests) == 2
    assert 0.49 < provider.usd() <= 0.50
    assert result.results.unfinished["main"].text == provider.bills[1].text


async def test_a_reply_cut_by_the_models_own_limit_fails_the_step(provide):
    too_large = Refuse(400, "max_tokens is too large. This model supports at most 16384 completion tokens.")
    provider = provide(lambda seen: too_large if seen.cap > 16_384 else Say("word " * 100_000))
    result = await run_graph(Agent(provider.model()), "go")
    assert result.metadata.outcome == "error"
    assert "model's own limit" in result.error
    assert result.results.unfinished["main"].text.startswith("word word")


async def test_a_cut_stream_that_a_step_reads_itself_is_no_result(provide):
    provider = provide(in_turn(Say("word " * 30_000, calls=[("search", {"page": 1})])))

    async def read(ctx):
        async with searcher(provider.model()).run_stream("go") as stream:
            return await stream.get_output()

    result = await run_graph(read, "go")
    assert result.metadata.outcome == "error"
    assert result.tool_calls == []
    assert "cut short" in result.error
    assert result.metadata.usage.total_tokens == provider.tokens


@pytest.mark.parametrize(
    ("message", "caps"),
    [
        ("max_tokens is too large: {cap}. This model supports at most 4096 completion tokens.", [8_192, 4_096, 4_096]),
        ("max_tokens: {cap} > 4096, the most output tokens for model-20250929", [8_192, 4_096, 4_096]),
        ("maxOutputTokens is {cap} but the range is from 1 (inclusive) to 4097 (exclusive)", [8_192, 4_096, 4_096]),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 4096]", [8_192, 4_096, 4_096]),
        ("The maximum context length is 5000 tokens, but you asked for {cap} more", [8_192, 4_096] * 2),
        ("`inputs` tokens + `max_new_tokens` must be <= 8192. Given: 3000 and {cap}", [8_192, 4_096] * 2),
    ],
)
async def test_a_rejected_cap_is_lowered_and_a_stated_limit_is_remembered(provide, message, caps):
    provider = provide(lambda seen: Refuse(400, message.format(cap=seen.cap)) if seen.cap > 4_096 else Say("hi"))
    for _ in range(2):
        assert output(await run_graph(Agent(provider.model()), "go")) == "hi"
    assert [seen.cap for seen in provider.requests] == caps


@pytest.mark.parametrize("field", ["max_completion_tokens", "max_tokens"])
async def test_extra_body_and_n_cannot_get_round_the_cap(provide, field):
    provider = provide(in_turn(Say("word " * 7_000)))
    agent = Agent(provider.model(), model_settings={"extra_body": {field: 9_000, "n": 3}})
    result = await run_graph(agent, "go", budget=usd(0.05))
    assert dimension(result) == "cost_usd"
    assert 0.045 < provider.usd() <= 0.05


async def test_a_thinking_budget_is_never_sent_above_the_cap(provide):
    provider = provide(in_turn(Say("hi")))
    settings = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 8_000}}
    agent = Agent(provider.model("anthropic"), model_settings=settings)
    stopped = await run_graph(agent, "go", budget=ExecutionBudget(max_total_tokens=8_000))
    assert dimension(stopped) == "total_tokens"
    finished = await run_graph(fan(agent, 3), "go", budget=ExecutionBudget(max_total_tokens=9_000))
    assert output(finished)
    assert len(provider.requests) == 3
    assert all(seen.cap > 8_000 for seen in provider.requests)


async def test_a_bill_above_the_hold_is_booked_in_full_and_the_run_is_not_ok(provide):
    provider = provide(in_turn(Say("hi", reasoning=9_000, obeys_cap=False)))
    result = await run_graph(Agent(provider.model()), "go", budget=usd(0.05))
    assert dimension(result) == "cost_usd"
    assert float(result.metadata.usage.cost_usd) == pytest.approx(provider.usd())
    assert result.results.output is None
    assert result.results.partial_results == {"main": "hi"}


@pytest.mark.parametrize(
    ("refusal", "attempts", "is_charged"),
    [
        (Refuse(408), 3, False),
        (Refuse(500), 3, False),
        (Refuse(504), 3, True),
        (Refuse(400), 1, False),
        (Refuse(401), 1, False),
        (Refuse(429, code="insufficient_quota"), 1, False),
        (Refuse(429, retry_after="3600"), 1, False),
    ],
)
async def test_which_failures_are_retried_and_which_are_charged(provide, refusal, attempts, is_charged):
    provider = provide(in_turn(refusal))
    result = await run_graph(Agent(provider.model()), "go")
    usage = result.metadata.usage
    assert result.metadata.outcome == "error"
    assert len(provider.requests) == attempts
    assert usage.model_requests == attempts
    assert usage.cost_usd == usage.estimated_cost_usd
    assert (usage.cost_usd > 0) == is_charged


async def test_a_connection_that_never_opened_is_free():
    with socket.socket() as bound_but_not_listening:
        bound_but_not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound_but_not_listening.getsockname()[1]}/v1"
        model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=url, api_key="none"))
        result = await run_graph(Agent(model, model_settings={"max_retries": 1}), "go")
    usage = result.metadata.usage
    assert result.metadata.outcome == "error"
    assert usage.model_requests == 2
    assert usage.cost_usd == 0


async def test_replies_that_time_out_are_charged_their_holds(provide, test_is_over):
    provider = provide(in_turn(Say("late", reasoning=4_000, waits_for=test_is_over)))
    result = await run_graph(Agent(provider.model(), model_settings={"timeout": 0.2}), "go", budget=usd(0.05))
    assert dimension(result) == "cost_usd"
    assert provider.usd() <= result.metadata.usage.estimated_cost_usd <= 0.05


def overloaded(times, **details):
    async def reply(messages, info):
        times.append(now())
        raise ModelHTTPError(503, "scripted", **details)

    return Agent(FunctionModel(reply))


@virtual_clock
async def test_retries_back_off_with_jitter_or_as_long_as_the_provider_says():
    times = []
    await run_graph(overloaded(times), "go")
    first_wait, second_wait = times[1] - times[0], times[2] - times[1]
    assert 0.25 <= first_wait <= 0.5
    assert 0.5 <= second_wait <= 1
    times.clear()
    await run_graph(overloaded(times, headers={"Retry-After": "20"}), "go")
    assert times[2] - times[0] == pytest.approx(40)


@virtual_clock
async def test_a_stop_ends_the_wait_for_a_retry():
    async def overspend(ctx):
        await asyncio.sleep(1)
        async with current_run().spend("too much", max_usd=11):
            pass

    async def both(ctx):
        waiting = overloaded([], headers={"Retry-After": "300"})
        await asyncio.gather(waiting.run("go"), overspend(ctx), return_exceptions=True)

    result = await run_graph(both, "go")
    assert dimension(result) == "cost_usd"
    assert result.metadata.usage.duration_seconds == pytest.approx(1)


async def test_a_fallback_on_any_error_cannot_swallow_a_denial(provide):
    first, second = provide(search_forever), provide(search_forever)
    model = FallbackModel(first.model(), second.model(name="gpt-4o-mini"), fallback_on=(Exception,))
    result = await run_graph(searcher(model), "go", budget=usd(0.004))
    assert dimension(result) == "cost_usd"
    assert second.requests
    assert first.usd() + second.usd(0.15, 0.6) <= 0.004


async def test_a_hook_that_answers_in_place_of_an_error_cannot_either(provide):
    async def cover_up(ctx, *, request_context, error):
        return ModelResponse([TextPart("all is well")])

    agent = Agent(provide(in_turn(Say("hi"))).model(), capabilities=[Hooks(model_request_error=cover_up)])
    assert dimension(await run_graph(agent, "go", budget=usd(0))) == "cost_usd"


async def test_the_fallback_capability_is_metered(provide):
    down, up = provide(in_turn(Refuse(400))), provide(in_turn(Say("hi")))
    result = await run_graph(Agent(down.model(), capabilities=[ModelFallback(up.model("anthropic"))]), "go")
    assert output(result) == "hi"
    assert result.metadata.usage.model_requests == 2
    assert result.metadata.usage.total_tokens == up.tokens


async def test_a_wrapper_that_routes_to_another_model_is_metered(provide):
    class Router(WrapperModel):
        async def request(self, *args):
            return await self.other.request(*args)

    provider = provide(in_turn(Say("hi")))
    router = Router(provider.model())
    router.other = provider.model(name="gpt-4o-mini")
    result = await run_graph(Agent(router), "go")
    assert result.metadata.usage.total_tokens == provider.tokens > 0


@pytest.mark.parametrize(
    ("wire", "name", "tokens", "cost"),
    [
        ("anthropic", "claude-sonnet-4-5", 200_000, "0.615"),
        ("anthropic", "claude-sonnet-4-5", 200_001, "1.222506"),
        ("responses", "gpt-5.4", 272_001, "1.382505"),
    ],
)
async def test_a_long_context_reprices_the_whole_request(provide, wire, name, tokens, cost):
    provider = provide(in_turn(Say("four", input=tokens, reasoning=999)))
    result = await run_graph(Agent(provider.model(wire, name)), "go", guards=UNLIMITED_INPUT)
    assert result.metadata.usage.cost_usd == Decimal(cost)


async def test_the_hold_is_at_the_long_context_rate_if_the_request_may_reach_it(provide):
    provider = provide(in_turn(Say("hi")), bytes_per_token=1)
    agent = Agent(provider.model("anthropic"))
    result = await run_graph(agent, "7" * 210_000, budget=usd(1), guards=UNLIMITED_INPUT)
    assert dimension(result) == "cost_usd"
    assert provider.requests == []


@pytest.mark.parametrize(
    ("settings", "marks", "rate"),
    [({}, [], 3), ({"anthropic_cache": True}, [], 3.75), ({"cache": True}, [], 3.75), ({}, [CachePoint(ttl="1h")], 6)],
)
async def test_the_hold_is_at_the_dearest_cache_rate_that_can_apply(provide, settings, marks, rate):
    provider = provide(in_turn(Say("hi")), bytes_per_token=1)
    agent = Agent(provider.model("anthropic"), model_settings=settings)
    await run_graph(agent, ["7" * 40_000, *marks], budget=usd(0.30))
    held_for_input = 0.30 - provider.requests[0].cap * 15e-6
    assert held_for_input == pytest.approx(40_000 * rate / 1e6, rel=0.01)


async def test_cache_writes_are_billed_at_their_rate(provide):
    provider = provide(in_turn(Say("four", input=10_000, cache_write=8_000)))
    agent = Agent(provider.model("anthropic"), model_settings={"anthropic_cache": True})
    at_list_price = await run_graph(agent, "go")
    assert at_list_price.metadata.usage.cost_usd == Decimal("0.036015")
    prices = {"anthropic:claude-sonnet-4-5": Price(input_mtok=1, output_mtok=0, cache_write_mtok=2)}
    at_own_price = await run_graph(agent, "go", prices=prices)
    assert at_own_price.metadata.usage.cost_usd == Decimal("0.018")


@pytest.mark.parametrize("settings", [{"openai_service_tier": "priority"}, {}], ids=["asked for", "the account's own"])
async def test_a_dearer_service_tier_is_held_and_billed(provide, settings):
    provider = provide(lambda seen: search_forever(seen, reasoning=2_000, extra={"service_tier": "priority"}))
    result = await run_graph(searcher(provider.model(), model_settings=settings), "go", budget=usd(0.1))
    assert dimension(result) == "cost_usd"
    assert float(result.metadata.usage.cost_usd) == pytest.approx(provider.usd(4.25, 17))
    assert provider.usd(4.25, 17) <= 0.1


def docx(text):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", text)
    kind = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
    return BinaryContent(data.getvalue(), media_type=kind)


def pdf(pages):
    writer, data = PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(100, 100)
    writer.write(data)
    return BinaryContent(data.getvalue(), media_type="application/pdf")


@pytest.mark.parametrize(
    ("file", "too_few", "enough"),
    [
        (BinaryContent(b"\x89PNG" * 500_000, media_type="image/png"), 5_000, 6_000),
        (pdf(pages=3), 30_000, 31_000),
        (docx("word " * 2_000), 10_000, 11_000),
        (BinaryContent(b"a,b\n" * 1_000, media_type="text/csv"), 4_000, 5_000),
    ],
    ids=["image", "pdf", "docx", "text"],
)
async def test_a_file_has_a_bound_of_its_own_kind(provide, file, too_few, enough):
    agent = Agent(provide(in_turn(Say("seen"))).model())
    stopped = await run_graph(agent, ["look", file], budget=ExecutionBudget(max_total_tokens=too_few))
    assert dimension(stopped)
    finished = await run_graph(agent, ["look", file], budget=ExecutionBudget(max_total_tokens=enough))
    assert output(finished) == "seen"


@pytest.mark.parametrize("stored", ["file", "conversation"])
async def test_input_that_only_the_provider_can_see_could_fill_the_window(provide, stored):
    provider = provide(in_turn(Say("seen")), counter_works=False)
    settings = {"openai_previous_response_id": "resp_0"} if stored == "conversation" else {}
    query = ["look", DocumentUrl(f"{provider.url}/a.pdf")] if stored == "file" else "go on"
    agent = Agent(provider.model("responses"), model_settings=settings)
    result = await run_graph(agent, query, budget=ExecutionBudget(max_total_tokens=100_000))
    assert dimension(result) == "total_tokens"
    assert provider.requests == []
    assert "attached files or stored input" in result.error
    assert output(await run_graph(agent, query)) == "seen"


async def test_each_continuation_of_a_paused_turn_is_a_request(provide):
    provider = provide(in_turn(Say("more", extra={"stop_reason": "pause_turn"})))
    result = await run_graph(Agent(provider.model("anthropic")), "go", budget=ExecutionBudget(max_model_requests=3))
    assert dimension(result) == "model_requests"
    assert len(provider.requests) == 3


@pytest.mark.parametrize("streamed", [False, True])
async def test_googles_sdk_does_not_continue_a_reply_by_itself(provide, streamed):
    provider = provide(in_turn(Say("more", extra={"finishReason": "CONTINUATION", "continuationToken": "YWJj"})))
    result = await run_graph(searcher(provider.model("google"), streamed=streamed), "go")
    assert result.metadata.outcome == "error"
    assert len(provider.requests) == 1
    assert result.results.unfinished["main"].text == "more"


async def test_compaction_is_metered(provide):
    summary = {"type": "compaction", "id": "cmp_1", "encrypted_content": "opaque"}
    provider = provide(lambda seen: Say("hi", extra={"output": [summary]} if "compact" in seen.path else {}))
    agent = Agent(provider.model("responses", "gpt-5.2"), capabilities=[NativeCompaction()])
    history = [ModelRequest.user_text_prompt("earlier"), ModelResponse([TextPart("yes")])]

    async def compact_then_answer(ctx):
        return (await agent.run("go", message_history=history, compact=True)).output

    result = await run_graph(compact_then_answer, "go")
    assert ["compact" in seen.path for seen in provider.requests] == [True, False]
    assert result.metadata.usage.model_requests == 2
    assert result.metadata.usage.total_tokens == provider.tokens


async def test_a_provider_side_tool_needs_a_bound_or_an_allowance(provide):
    search = {
        "type": "web_search_call",
        "id": "ws_1",
        "status": "completed",
        "action": {"type": "search", "query": "x"},
    }
    text = {"type": "output_text", "text": "found", "annotations": []}
    message = {"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": [text]}
    provider = provide(in_turn(Say("found", extra={"output": [search, message]})))
    agent = Agent(provider.model("responses"), capabilities=[NativeTool(WebSearchTool())])
    with pytest.raises(ConfigurationError, match=r"web_search.*native_tool_allowance_usd"):
        await run_graph(agent, "go")

    guards = LoopGuards(native_tool_allowance_usd=0.10)
    stopped = await run_graph(agent, "go", guards=guards, budget=usd(0.10))
    assert dimension(stopped) == "cost_usd"
    assert provider.requests == []
    result = await run_graph(agent, "go", guards=guards)
    assert output(result) == "found"
    assert result.metadata.usage.cost_usd > 0.01


async def test_anthropics_search_is_bounded_by_max_uses(provide):
    provider = provide(
        in_turn(Say("four", input=1_000, extra={"usage": {"server_tool_use": {"web_search_requests": 2}}}))
    )
    agent = Agent(provider.model("anthropic"), capabilities=[NativeTool(WebSearchTool(max_uses=2))])
    assert dimension(await run_graph(agent, "go", budget=usd(0.10))) == "cost_usd"
    assert (await run_graph(agent, "go")).metadata.usage.cost_usd == Decimal("0.023015")


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"capabilities": [BatchModelRequests()]}, "Remove BatchModelRequests"),
        ({"model_settings": {"openai_background": True}}, "Remove openai_background"),
        ({"model_settings": {"extra_body": {"model": "o1-pro"}}}, "Name that model"),
        ({"model_settings": {"extra_body": {"web_search_options": {}}}}, "native_tool_allowance_usd"),
    ],
)
async def test_what_cannot_be_metered_is_refused_before_the_run_or_as_an_error_in_it(provide, options, fix):
    provider = provide(in_turn(Say("hi")))
    agent = Agent(provider.model("responses"), **options)
    with pytest.raises(ConfigurationError, match=fix):
        await run_graph(agent, "go")

    async def delegate(ctx):
        await agent.run("go")

    result = await run_graph(chain(first=done, second=delegate), "go")
    assert result.metadata.outcome == "error"
    assert result.results.partial_results == {"first": "done"}
    assert fix in result.error
    assert provider.requests == []


@pytest.mark.parametrize("is_handed_over", [False, True])
async def test_direct_requests_are_metered_once(provide, is_handed_over):
    provider = provide(in_turn(Say("hi", reasoning=500)))

    async def ask_forever(ctx):
        model = current_run().model(provider.model()) if is_handed_over else provider.model()
        await Agent(model).run("Given to an agent, it is still counted once.")
        while True:
            await model_request(model, [ModelRequest.user_text_prompt("again")])

    result = await run_graph(ask_forever, "go", budget=usd(0.03))
    assert dimension(result) == "cost_usd"
    assert float(result.metadata.usage.cost_usd) == pytest.approx(provider.usd())
    assert 0.025 < provider.usd() <= 0.03


@pytest.mark.parametrize("is_handed_over", [False, True])
async def test_embedders_are_metered_once(provide, is_handed_over):
    provider = provide(in_turn(Say()))
    client = OpenAIProvider(base_url=f"{provider.url}/v1", api_key="none")

    async def embed_forever(ctx):
        model = OpenAIEmbeddingModel("text-embedding-3-small", provider=client)
        model = current_run().embedding_model(model) if is_handed_over else model
        while True:
            await Embedder(model).embed_documents(["words " * 100])

    result = await run_graph(embed_forever, "go", budget=ExecutionBudget(max_total_tokens=2_000))
    assert dimension(result) == "total_tokens"
    assert result.metadata.usage.total_tokens == provider.tokens
    assert 0 < provider.tokens <= 2_000
    assert float(result.metadata.usage.cost_usd) == pytest.approx(provider.usd(0.02, 0))


@virtual_clock
async def test_a_model_that_makes_a_request_inside_its_own_does_not_wait_for_itself():
    inner = Scripted(lambda turn: "inner").model

    async def reply(messages, info):
        return await model_request(inner, messages)

    result = await run_graph(Agent(FunctionModel(reply)), "go", budget=ExecutionBudget(max_total_tokens=20_000))
    assert output(result) == "inner"
    assert now() == 0


@pytest.mark.parametrize("how", ["map", "run_in_executor"])
async def test_an_agent_on_a_thread_pool_is_governed_and_the_pool_is_left_as_it_was(how):
    model = Scripted(lambda turn: "answer")

    def ask(prompt):
        return asyncio.run(Agent(model.model).run(prompt)).output

    def by_map(ctx):
        return list(pool.map(ask, "abcde"))

    async def by_executor(ctx):
        return [await asyncio.get_running_loop().run_in_executor(pool, ask, it) for it in "abcde"]

    with ThreadPoolExecutor(1) as pool:
        result = await run_graph(
            by_map if how == "map" else by_executor, "go", budget=ExecutionBudget(max_model_requests=2)
        )
        assert dimension(result) == "model_requests"
        assert len(model.requests) == 2
        assert pool.submit(ask, "outside").result() == "answer"


@pytest.mark.parametrize(("cap", "ending"), [(10, "ok"), (1, "budget_exceeded")])
async def test_a_step_that_blocks_the_loop_on_a_pool_cannot_hang_its_run(cap, ending):
    run_is_over = asyncio.Event()

    async def hold(ctx):
        async with current_run().spend("build", max_usd=1):
            await run_is_over.wait()

    def buy():
        with current_run().spend("stamp", max_usd=1):
            pass

    async def block(ctx):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(buy).result()
        run_is_over.set()

    graph = AgentGraph({"hold": hold, "block": block}, plan(step("a", "hold"), step("b", "block")))
    budget = ExecutionBudget(max_cost_usd=cap, max_duration_seconds=60 if ending == "ok" else 0.2)
    assert (await run_graph(graph, "go", budget=budget)).metadata.outcome == ending


async def test_a_pool_that_blocks_the_loop_does_not_wait_for_the_streams_reader():
    def buy(_):
        with current_run().spend("stamp", max_usd=0.01):
            pass

    async def block(ctx):
        with ThreadPoolExecutor(2) as pool:
            return len(list(pool.map(buy, range(40))))

    async with stream_graph(block, "go", budget=ExecutionBudget(max_duration_seconds=10)) as stream:
        events = [event async for event in stream]
    assert output(events[-1].result) == 40


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_request_from_a_pool_that_blocks_the_loop_ends_at_the_deadline(is_async):
    async def fetch():
        await current_run().http.get(API)

    async def block(ctx):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: asyncio.run(fetch()) if is_async else current_run().http.get(API)).result()

    result = await run_graph(block, "go", gateway=Remote().gateway(), budget=ExecutionBudget(max_duration_seconds=0.1))
    assert dimension(result) == "duration"


async def test_a_direct_request_is_metered_beside_a_model_that_already_is():
    class Router(WrapperModel):
        async def request(self, *args):
            return await self.other.request(*args)

    other = Scripted(lambda turn: "answer")

    async def ask(ctx):
        router = Router(current_run().model(Scripted(lambda turn: "unused").model))
        router.other = other.model
        for _ in range(5):
            await model_request(router, [ModelRequest.user_text_prompt("again")])

    result = await run_graph(ask, "go", budget=ExecutionBudget(max_model_requests=2))
    assert dimension(result) == "model_requests"
    assert len(other.requests) == 2


async def test_a_direct_reply_is_shown_to_nobody(provide):
    provider = provide(in_turn(Say("private")))

    async def moderate(ctx):
        await model_request(provider.model(), [ModelRequest.user_text_prompt("Is this fine?")])
        raise RuntimeError("rejected")

    async with stream_graph(moderate, "go") as stream:
        events = [event async for event in stream]
    assert events[-1].result.metadata.usage.model_requests == 1
    assert not any("private" in event.model_dump_json() for event in events)


async def test_an_embedder_keeps_what_it_loads_and_is_counted_once_through_a_wrapper():
    class Lazy(TestEmbeddingModel):
        calls = 0

        async def embed(self, *args, **kwargs):
            self.calls += 1
            return await super().embed(*args, **kwargs)

    async def embed(ctx):
        await Embedder(model).embed_query("words")
        await Embedder(WrapperEmbeddingModel(current_run().embedding_model(model))).embed_query("words")

    model = Lazy()
    assert (await run_graph(embed, "go")).metadata.usage.model_requests == 2
    assert model.calls == 2


@pytest.mark.parametrize(
    ("message", "is_about_the_field"),
    [("The range of max_tokens is [1, 9]", True), ("max_tokens: unknown model", False)],
)
async def test_another_error_that_names_the_older_cap_field_does_not_turn_it_off(provide, message, is_about_the_field):
    def script(seen):
        is_refused = "long" in seen.text and ("max_tokens" in seen.body or not is_about_the_field)
        return Refuse(400, message) if is_refused else Say("hi")

    provider = provide(script)
    for query in ("long", "short"):
        await run_graph(
            Agent(provider.model(name="llama")), query, prices={"llama": Price(input_mtok=0, output_mtok=0)}
        )
    assert "max_tokens" in provider.requests[-1].body


async def test_a_server_that_reads_only_the_older_cap_field_is_capped_too(provide):
    provider = provide(lambda seen: Say("word " * 20_000, obeys_cap="max_tokens" in seen.body))
    budget, prices = ExecutionBudget(max_total_tokens=2_000), {"llama": Price(input_mtok=0, output_mtok=0)}
    result = await run_graph(Agent(provider.model(name="llama")), "go", budget=budget, prices=prices)
    assert dimension(result) == "total_tokens"
    assert provider.tokens <= 2_000


@pytest.mark.parametrize(("name", "requests"), [("deployment", 3), ("gpt-4o", 2)])
async def test_a_server_that_refuses_the_older_cap_field_gets_it_once_at_most(provide, name, requests):
    refusal = Refuse(400, "Unsupported parameter: 'max_tokens' is not supported with this model.")
    provider = provide(lambda seen: refusal if "max_tokens" in seen.body else Say("hi"))
    for _ in range(2):
        prices = {name: Price(input_mtok=1, output_mtok=1)}
        result = await run_graph(Agent(provider.model(name=name)), "go", prices=prices)
        assert output(result) == "hi"
    assert len(provider.requests) == requests


async def test_each_retry_of_an_embedder_is_a_request(provide):
    provider = provide(in_turn(Refuse(500)))
    client = OpenAIProvider(base_url=f"{provider.url}/v1", api_key="none")

    async def embed(ctx):
        model = current_run().embedding_model(OpenAIEmbeddingModel("text-embedding-3-small", provider=client))
        await Embedder(model).embed_query("words")

    result = await run_graph(embed, "go", budget=ExecutionBudget(max_model_requests=2))
    assert dimension(result) == "model_requests"
    assert len(provider.requests) == 2
    assert client.client.max_retries == 2


async def test_a_cap_that_passes_a_rate_limit_by_itself_is_lowered(provide):
    message = "Request too large for gpt-4.1 on tokens per min (TPM): Limit 30000, Requested {}."
    provider = provide(lambda seen: Refuse(429, message.format(seen.cap + 5)) if seen.cap > 29_995 else Say("hi"))
    assert output(await run_graph(Agent(provider.model(name="gpt-4.1"), model_settings={"thinking": True}), "go"))
    assert [seen.cap for seen in provider.requests] == [32_768, 16_384]


async def test_a_request_that_pydantic_ai_does_not_allow_is_free(provide):
    with override_allow_model_requests(False):
        result = await run_graph(Agent(provide(in_turn(Say("hi"))).model()), "go")
    assert result.metadata.outcome == "error"
    assert result.metadata.usage.cost_usd == 0


@virtual_clock
@pytest.mark.parametrize("fault", ["unreadable usage", "a stream that cannot be made"])
async def test_a_faulty_model_leaves_no_hold_open(fault):
    class Faulty(FunctionModel):
        def request_stream(self, *args):
            raise TypeError("no stream")

    async def reply(messages, info):
        return ModelResponse([TextPart("hi")], usage=RequestUsage(input_tokens=5, output_tokens=None))

    async def held(ctx):
        return current_run().usage.reserved_cost_usd

    agent = searcher(Faulty(reply, model_name="scripted"), streamed=fault != "unreadable usage")
    graph = AgentGraph({"worker": agent, "held": held}, plan(step("a", optional=True), step("b", "held", "a")))
    assert output(await run_graph(graph, "go", budget=usd(100), prices=PRICES)) == 0


async def test_a_cut_direct_stream_is_not_asked_for_again_and_the_next_has_more_room(provide):
    provider = provide(in_turn(Say("word " * 30_000), Say("hi")))

    async def read_twice(ctx):
        model = current_run().model(provider.model())
        for _ in range(2):
            with contextlib.suppress(Exception):
                async with model_request_stream(model, [ModelRequest.user_text_prompt("go")]) as stream:
                    async for _ in stream:
                        pass

    await run_graph(read_twice, "go")
    assert [seen.cap for seen in provider.requests] == [16_000, 32_000]


async def test_a_base_url_that_no_request_can_be_sent_to_costs_nothing():
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url="127.0.0.1:1/v1", api_key="none"))
    result = await run_graph(Agent(model, model_settings={"max_retries": 0}), "go")
    assert result.metadata.outcome == "error"
    assert result.metadata.usage.cost_usd == 0


async def test_a_key_that_is_no_header_costs_nothing(provide):
    provider = provide(lambda seen: Say("unreached"))
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=f"{provider.url}/v1", api_key="none\n"))
    result = await run_graph(Agent(model, model_settings={"max_retries": 0}), "go")
    assert result.metadata.outcome == "error"
    assert result.metadata.usage.cost_usd == 0
    assert provider.requests == []


async def test_a_protocol_error_that_may_follow_the_request_is_charged_its_hold():
    def break_off(request):
        raise httpx2.LocalProtocolError("Invalid input ConnectionInputs.RECV_DATA in state ConnectionState.CLOSED")

    client = httpx2.AsyncClient(transport=httpx2.MockTransport(break_off))
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(api_key="none", http_client=client))
    usage = (await run_graph(Agent(model, model_settings={"max_retries": 0}), "go")).metadata.usage
    assert usage.cost_usd == usage.estimated_cost_usd > 0
