"""Metering through each real SDK, streamed and not."""

from decimal import Decimal

import pytest
from pydantic_ai import Agent, ModelRequest
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models.fallback import FallbackModel

from agent_utilities import ExecutionBudget, LoopGuards, Price, current_run, run_graph
from tests.helpers import dimension, fan, in_turn, output, search_forever, searcher, statuses
from tests.provider import WIRES, Refuse, Say

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("wire", WIRES)]
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])

FLAT = {name: Price(input_mtok=2.5, output_mtok=10) for name in ("gpt-4o", "claude-sonnet-4-5", "gemini-2.5-flash")}


@both_ways
async def test_a_runaway_loop_is_billed_what_the_ledger_says_and_under_the_cap(provide, wire, streamed):
    provider = provide(lambda seen: search_forever(seen, reasoning=200))
    agent = searcher(provider.model(wire), streamed=streamed)
    result = await run_graph(agent, "go", budget=ExecutionBudget(max_cost_usd=0.04), prices=FLAT)
    assert dimension(result) == "cost_usd"
    assert 0.04 * 0.85 <= provider.usd() <= 0.04
    usage = result.metadata.usage
    assert float(usage.cost_usd) == pytest.approx(provider.usd())
    assert usage.total_tokens == provider.tokens
    assert usage.model_requests == len(provider.requests)
    assert usage.estimated_cost_usd == usage.reserved_cost_usd == 0
    assert all(seen.cap for seen in provider.requests)


@pytest.mark.parametrize("counter_works", [True, False])
async def test_text_at_a_token_a_byte_stays_under_the_token_cap(provide, wire, counter_works):
    provider = provide(search_forever, bytes_per_token=1, counter_works=counter_works)
    agent = searcher(provider.model(wire), text="7" * 3_000, instructions="9" * 2_000)
    result = await run_graph(agent, "go", budget=ExecutionBudget(max_total_tokens=30_000))
    assert dimension(result) == "total_tokens"
    assert 15_000 < provider.tokens <= 30_000


@both_ways
async def test_cached_and_reasoning_tokens_have_their_own_prices(provide, wire, streamed):
    provider = provide(in_turn(Say("four", input=10_000, cache_read=8_000, reasoning=999)))
    result = await run_graph(searcher(provider.model(wire), streamed=streamed), "go")
    plain, cached, written = {"anthropic": (3, "0.3", 15), "google": ("0.3", "0.03", "2.5")}.get(
        wire, ("2.5", "1.25", 10)
    )
    expected = (2_000 * Decimal(plain) + 8_000 * Decimal(cached) + 1_000 * Decimal(written)) / 1_000_000
    usage = result.metadata.usage
    assert usage.input_tokens == 10_000
    assert usage.output_tokens == 1_000
    assert usage.cost_usd == expected


@both_ways
async def test_the_sdk_does_not_retry_and_the_engine_does_so_twice(provide, wire, streamed):
    provider = provide(in_turn(Refuse(503)))
    result = await run_graph(searcher(provider.model(wire), streamed=streamed), "go")
    assert result.metadata.outcome == "error"
    assert len(provider.requests) == result.metadata.usage.model_requests == 3
    assert result.metadata.usage.cost_usd == 0


@both_ways
async def test_a_reply_cut_by_our_cap_is_asked_for_again_and_its_calls_do_not_run(provide, wire, streamed):
    long = Say("word " * 30_000, calls=[("search", {"page": 1})])
    provider = provide(in_turn(long, Say("word " * 30_000)))
    result = await run_graph(searcher(provider.model(wire), streamed=streamed), "go")
    assert output(result) == "word " * 30_000
    first, second = provider.requests
    assert first.cap < 37_500 <= second.cap
    assert statuses(result) == []
    assert result.metadata.usage.total_tokens == provider.tokens


@both_ways
async def test_a_reply_cut_by_the_budget_is_kept_as_unfinished(provide, wire, streamed):
    provider = provide(in_turn(Say("word " * 30_000)))
    agent = searcher(provider.model(wire), streamed=streamed)
    result = await run_graph(agent, "go", budget=ExecutionBudget(max_total_tokens=3_000))
    assert dimension(result) == "total_tokens"
    assert len(provider.requests) == 1
    assert result.results.partial_results == {}
    assert result.results.unfinished["main"].text == provider.bills[0].text


async def test_a_broken_stream_is_charged_its_whole_hold_and_is_no_result(provide, wire):
    provider = provide(in_turn(Say("half", ends="broken")))
    result = await run_graph(searcher(provider.model(wire), streamed=True), "go", prices=FLAT)
    assert result.metadata.outcome == "error"
    assert result.results.unfinished["main"].text == "half"
    assert result.metadata.usage.estimated_cost_usd > provider.requests[0].cap * 10e-6


async def test_a_stream_that_ends_before_its_usage_is_neither_free_nor_a_result(provide, wire):
    provider = provide(in_turn(Say("half", reasoning=3_000, ends="early")))
    result = await run_graph(searcher(provider.model(wire), streamed=True), "go", prices=FLAT)
    assert result.metadata.usage.estimated_cost_usd >= provider.usd()
    assert result.metadata.outcome == "error"
    assert result.results.unfinished["main"].text == "half"


@both_ways
async def test_each_attempt_of_a_fallback_is_counted_at_its_own_price(provide, wire, streamed):
    down, up = provide(in_turn(Refuse(500))), provide(in_turn(Say("four", input=1_000)))
    model = FallbackModel(down.model(wire), up.model("chat", "gpt-4o-mini"))
    result = await run_graph(searcher(model, streamed=streamed), "go")
    assert output(result) == "four"
    assert len(down.requests) == 3
    assert len(up.requests) == 1
    assert result.metadata.usage.model_requests == 4
    assert result.metadata.usage.cost_usd == Decimal("0.0001506")
    assert type(model.models[1]).__name__ == "OpenAIChatModel"


async def test_the_counter_is_asked_only_when_the_bound_would_deny_the_call(provide, wire):
    provider = provide(in_turn(Say("read")))
    agent, prose = Agent(provider.model(wire)), "plain words " * 2_000
    assert output(await run_graph(agent, prose)) == "read"
    assert provider.counted == []

    result = await run_graph(agent, prose, budget=ExecutionBudget(max_total_tokens=8_000))
    assert output(result) == "read"
    assert len(provider.counted) == (0 if wire == "chat" else 1)  # Chat has none, and its tokenizer counts instead.
    assert result.metadata.usage.model_requests == 1


async def test_the_counter_can_be_asked_every_time(provide, wire):
    provider = provide(in_turn(Say(calls=[("search", {"page": 1})]), Say("found")))
    result = await run_graph(searcher(provider.model(wire)), "go", guards=LoopGuards(count_tokens_before_request=True))
    assert output(result) == "found"
    assert len(provider.counted) == (0 if wire == "chat" else 2)


async def test_a_cut_result_can_be_paged(provide, wire):
    provider = provide(in_turn(Say(calls=[("search", {"page": 1})]), Say("found")))
    result = await run_graph(searcher(provider.model(wire), text="long " * 20_000), "go")
    assert output(result) == "found"
    assert ["read_cut_text" in seen.tools for seen in provider.requests] == [True, True]


async def test_a_call_that_waited_for_room_is_counted_before_it_is_denied(provide, wire):
    provider = provide(in_turn(Say("read")))
    agent = Agent(provider.model(wire), instructions="plain words " * 1_700)
    result = await run_graph(fan(agent, 3), "go", budget=ExecutionBudget(max_total_tokens=24_000))
    # Gemini's counter leaves instructions out.
    assert result.metadata.outcome == ("budget_exceeded" if wire == "google" else "ok")


@pytest.mark.parametrize("how", ["leaves", "cancels", "leaves a direct stream"])
async def test_a_reader_may_leave_a_stream_and_is_charged_an_estimate(provide, wire, how):
    model = provide(in_turn(Say("half"))).model(wire)

    async def peek(ctx):
        if how == "leaves a direct stream":
            async with model_request_stream(current_run().model(model), [ModelRequest.user_text_prompt("go")]):
                return "left"
        async with Agent(model).run_stream("go") as stream:
            if how == "cancels":
                await stream.cancel()
        return "left"

    result = await run_graph(peek, "go")
    assert output(result) == "left"
    assert result.metadata.usage.reserved_cost_usd == 0
    assert result.metadata.usage.estimated_cost_usd > 0
