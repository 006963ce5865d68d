"""A request holds no more than it has to, so that a budget which is enough for the work is enough for its holds."""

import asyncio
import contextlib
import subprocess
import sys
import threading
from decimal import Decimal

import pytest
from pydantic_ai import Agent, Embedder
from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.providers.openai import OpenAIProvider

from agent_utilities import ExecutionBudget, Price, budgeted, events, load_quota, run_graph, set_quota, stream_graph
from tests import wires
from tests.helpers import dimension, fan, in_turn, output, searcher, soon
from tests.metering.test_providers import written
from tests.metering.test_raw_clients import EVENTS, slowly
from tests.provider import Provider, Refuse, Say
from tests.site import Page

pytestmark = pytest.mark.anyio

HI = in_turn(Say("hi"))
QUESTION = "word " * 20_000  # Five bytes a token.


def usd(amount, **caps):
    return ExecutionBudget(max_cost_usd=amount, **caps)


def caps_sent(provider):
    return [it.cap for it in provider.requests]


class TestTheOutputCap:
    @pytest.mark.parametrize(
        ("name", "settings", "cap"),
        [
            ("gpt-5.2", {}, 8_192),
            ("gpt-4", {}, 4_096),
            ("gpt-5.2", {"max_tokens": 100}, 100),
            ("gpt-5.2", {"thinking": "low"}, 8_192),
            ("gpt-5.2", {"thinking": "high"}, 32_768),
            ("gpt-5.2", {"openai_reasoning_effort": "xhigh"}, 32_768),
            ("gpt-5.2", {"extra_body": {"reasoning": {"effort": "high"}}}, 32_768),
        ],
    )
    async def test_it_starts_small_unless_much_thinking_is_asked_for(self, provide, name, settings, cap):
        provider = provide(HI)
        await run_graph(Agent(provider.model(name=name), model_settings=settings), "go")
        assert caps_sent(provider) == [cap]

    @pytest.mark.parametrize(
        ("streamed", "budget"), [(True, usd(9)), (False, usd(9, max_model_requests=1)), (False, usd(0.2))]
    )
    async def test_it_starts_larger_where_a_cut_reply_could_not_be_asked_for_again(self, provide, streamed, budget):
        provider = provide(in_turn(Say("hi", reasoning=12_000)))
        assert output(await run_graph(searcher(provider.model(name="gpt-5.2"), streamed=streamed), "go", budget=budget))
        assert len(provider.requests) == 1

    async def test_an_agent_that_needed_more_is_cut_only_once_and_others_hold_no_more(self, provide):
        provider = provide(lambda seen: Say("hi", reasoning=12_000 * ("think" in seen.text)))
        model = provider.model(name="gpt-5.2")
        thinker = Agent(model, instructions="think")
        for agent in (thinker, thinker, Agent(model)):
            assert output(await run_graph(agent, "go")) == "hi"
        assert caps_sent(provider) == [8_192, 128_000, 24_002, 8_192]

    async def test_parallel_steps_hold_what_their_specialist_has_needed(self, provide):
        all_are_in = threading.Barrier(7, timeout=20)

        def script(seen):
            if seen.number > 1:
                all_are_in.wait()
            return Say("hi", reasoning=299)

        provider = provide(script)
        assert output(await run_graph(fan(Agent(provider.model()), 8), "go", budget=usd(0.06)))
        assert provider.requests[0].cap == 4_096
        assert caps_sent(provider)[1:] == [600] * 7

    async def test_a_short_reply_in_another_run_lowers_no_cap(self, provide):
        provider = provide(lambda seen: Say("hi", reasoning=3_000 * (seen.number > 1)))
        agent = Agent(provider.model())
        await run_graph(agent, "go")
        assert output(await run_graph(fan(agent, 8), "go", budget=usd(0.27)))
        assert not any(it.is_cut for it in provider.bills)

    @pytest.mark.parametrize("cap", [0.18, 0.25, 0.3, 0.35, 0.5])
    async def test_more_money_does_not_keep_a_long_reply_from_finishing(self, provide, cap):
        agent = Agent(provide(in_turn(Say("hi", reasoning=12_000))).model(name="gpt-5.2"))
        assert output(await run_graph(agent, "go", budget=usd(cap))) == "hi"

    async def test_nor_does_sharing_it(self, provide):
        agent = Agent(provide(in_turn(Say("hi", reasoning=12_000))).model())
        assert output(await run_graph(fan(agent, 4), "go", budget=usd(0.7)))

    @pytest.mark.parametrize(("quota", "caps"), [(0.19, [16_000]), (9, [8_192, 128_000])])
    async def test_a_quota_gets_the_small_cap_only_if_it_has_room_to_ask_again(self, provide, store, quota, caps):
        provider = provide(in_turn(Say("hi", reasoning=12_000)))
        await set_quota("acme", max_cost_usd=quota, per="day", store=store)
        assert output(await run_graph(Agent(provider.model()), "go", store=store, tenant="acme")) == "hi"
        assert caps_sent(provider) == caps

    async def test_short_tool_calls_are_no_reason_to_cut_the_answer(self, provide):
        def script(seen):
            return Say("hi", reasoning=2_000) if "a page" in seen.text else Say(calls=[("search", {"page": 1})])

        provider = provide(script)
        assert output(await run_graph(fan(searcher(provider.model()), 8), "go", budget=usd(0.18)))
        assert not any(it.is_cut for it in provider.bills)


class TestTheTokenizer:
    async def test_a_long_question_needs_little_more_than_its_bill(self, provide):
        provider = provide(HI, bytes_per_token=5)
        assert output(await run_graph(Agent(provider.model()), QUESTION, budget=usd(0.056))) == "hi"
        assert dimension(await run_graph(Agent(provider.model()), QUESTION, budget=usd(0.05))) == "cost_usd"
        assert len(provider.requests) == 1

    async def test_it_keeps_long_questions_parallel(self, provide):
        all_are_in = threading.Barrier(3, timeout=20)
        provider = provide(lambda seen: (all_are_in.wait(), Say("hi"))[1], bytes_per_token=5)
        agent = Agent(provider.model(), model_settings={"max_tokens": 100})

        async def ask_three(ctx):
            return await asyncio.gather(*(agent.run(QUESTION) for _ in range(3)))

        assert output(await run_graph(ask_three, "go", budget=usd(0.4)))

    async def test_a_model_with_no_published_vocabulary_is_held_by_its_bytes(self, provide):
        agent, prices = Agent(provide(HI).model(name="house")), {"house": Price(input_mtok=2.5, output_mtok=10)}
        assert dimension(await run_graph(agent, QUESTION, budget=usd(0.2), prices=prices)) == "cost_usd"

    async def test_a_server_that_reports_more_is_held_by_bytes_from_then_on(self, provide):
        provider = provide(HI, bytes_per_token=3)
        assert output(await run_graph(Agent(provider.model()), QUESTION, budget=usd(0.1))) == "hi"
        assert dimension(await run_graph(Agent(provider.model()), QUESTION, budget=usd(0.1))) == "cost_usd"

    async def test_a_conversations_last_bill_shows_such_a_server_before_it_can_overspend(self, provide):
        provider = provide(in_turn(Say(calls=[("search", {"page": 1})]), Say("hi")), bytes_per_token=1)
        result = await run_graph(searcher(provider.model(), text="word " * 6_000), "word " * 1_000, budget=usd(0.06))
        assert dimension(result) == "cost_usd"
        assert len(provider.requests) == 1

    @pytest.mark.parametrize("text", [" " * 300_000, "\ud800 <|endoftext|> " * 3_000], ids=["spaces", "odd"])
    async def test_any_text_can_be_counted(self, provide, text):
        result = await run_graph(Agent(provide(HI).model()), text, budget=ExecutionBudget(max_total_tokens=500))
        assert dimension(result) == "total_tokens"

    async def test_embeddings_are_counted_too(self, provide):
        provider = provide(HI, bytes_per_token=5)
        client = OpenAIProvider(base_url=f"{provider.url}/v1", api_key="none")

        async def embed(ctx):
            return await Embedder(OpenAIEmbeddingModel("text-embedding-3-small", provider=client)).embed_documents(
                [QUESTION] * 10
            )

        assert output(await run_graph(embed, "go"))

    def test_it_is_not_loaded_for_a_run_with_room(self, provide):
        program = f"""if True:
            import sys
            from pydantic_ai import Agent
            from pydantic_ai.models.openai import OpenAIChatModel
            from pydantic_ai.providers.openai import OpenAIProvider
            from agent_utilities import run_graph_sync
            model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url="{provide(HI).url}/v1", api_key="none"))
            run_graph_sync(Agent(model), "word " * 20_000).raise_for_outcome()
            sys.exit("splintr" in sys.modules)
        """
        subprocess.run([sys.executable, "-c", program], check=True)


class TestAStreamThatWeClose:
    @pytest.mark.parametrize(
        ("wire", "name", "stops"),
        [
            ("chat", "gpt-5.2", True),
            ("responses", "gpt-5.2", True),
            ("anthropic", "claude-sonnet-4-6", True),
            ("chat", "house", False),
            ("google", "gemini-2.5-flash", False),
        ],
    )
    async def test_stop_costs_what_could_have_been_written(self, provide, tmp_path, test_is_over, wire, name, stops):
        provider, store = provide(in_turn(Say("hi", waits_for=test_is_over))), tmp_path / "runs.db"
        options = {"store": store, "tenant": "acme", "prices": {name: Price(input_mtok=1, output_mtok=10)}}
        await set_quota("acme", max_cost_usd=1, per="day", store=store)

        async with stream_graph(Agent(provider.model(wire, name)), "hi", **options) as stream:
            async for event in stream:
                if isinstance(event, events.Held):
                    await soon(lambda: provider.requests)
                    break

        quota = await load_quota("acme", store=store)
        assert quota.cost_usd == quota.estimated_cost_usd == stream.result.metadata.usage.cost_usd
        assert (Decimal("0.005") < quota.cost_usd < Decimal("0.04")) if stops else quota.cost_usd > Decimal("0.08")

    async def test_it_costs_at_least_what_was_seen_and_the_input_that_was_reported(self, provide):
        provider = provide(in_turn(Say("word " * 1_000, cache_read=20_000)))

        async def peek(ctx):
            async with Agent(provider.model("anthropic")).run_stream(QUESTION) as stream:
                await anext(stream.stream_text(debounce_by=None))
                await stream.cancel()

        usage = (await run_graph(peek, "go")).metadata.usage
        assert (usage.input_tokens, usage.cache_read_tokens) == (provider.bills[0].input, 20_000)
        assert provider.bills[0].output < usage.output_tokens < 10_000

    async def test_a_reader_may_cancel_it_and_read_on(self, serve):
        first = wires.chat(written())[1][0]
        site = serve(Page(200, slowly(*[first] * 500, pause=0.01), EVENTS))

        async with budgeted() as run, Agent(Provider.model(site)).run_stream(QUESTION) as stream:
            with contextlib.suppress(ModelAPIError):  # As in bare pydantic-ai, the read may fail.
                async for _ in stream.stream_text():
                    await stream.cancel()

        assert 500 < run.usage.output_tokens < 3_000
        assert run.usage.input_tokens < 25_000

    async def test_a_whole_reply_that_is_cancelled_still_costs_its_hold(self, provide, test_is_over):
        provider = provide(in_turn(Say("hi", waits_for=test_is_over)))
        result = await run_graph(Agent(provider.model()), "hi", budget=ExecutionBudget(max_duration_seconds=0.5))
        assert result.metadata.usage.output_tokens == 8_192


class TestAFallback:
    @pytest.mark.parametrize("streamed", [False, True])
    @pytest.mark.parametrize("options", [{}, {"fallback_on": (ModelHTTPError,)}])
    async def test_a_model_that_fits_is_used_before_a_stop(self, provide, options, streamed):
        provider = provide(HI, bytes_per_token=5)
        dear = FallbackModel(provider.model(name="gpt-4o"), provider.model(name="gpt-5.2"), **options)
        agent = searcher(FallbackModel(dear, provider.model(name="gpt-4o-mini"), **options), streamed=streamed)

        assert output(await run_graph(agent, QUESTION, budget=usd(0.02))) == "hi"
        assert output(await run_graph(agent, QUESTION, budget=usd(0.05))) == "hi"
        assert output(await run_graph(agent, QUESTION)) == "hi"
        assert dimension(await run_graph(agent, QUESTION, budget=usd(0.001))) == "cost_usd"
        assert [it.body["model"] for it in provider.requests] == ["gpt-4o-mini", "gpt-5.2", "gpt-4o"]

    @pytest.mark.parametrize("cap", [0.002, 0.003, 0.005, 0.008, 0.015])
    async def test_it_is_left_the_money_to_finish_what_the_first_model_cannot(self, provide, cap):
        provider = provide(in_turn(Say("hi", reasoning=2_000)))
        agent = Agent(FallbackModel(provider.model(), provider.model(name="gpt-4o-mini")))
        assert output(await run_graph(agent, "go", budget=usd(cap))) == "hi"

    async def test_a_first_model_whose_own_max_tokens_fits_is_asked(self, provide):
        provider = provide(HI)
        model = FallbackModel(provider.model(), provider.model(name="gpt-4o-mini"))
        await run_graph(Agent(model, model_settings={"max_tokens": 100}), "go", budget=usd(0.002))
        assert provider.requests[0].body["model"] == "gpt-4o"

    async def test_the_users_own_rule_still_decides_on_errors(self, provide):
        provider = provide(in_turn(Refuse(400), Say("hi")))
        model = FallbackModel(provider.model(), provider.model(name="gpt-4o-mini"), fallback_on=(KeyError,))
        assert "400" in (await run_graph(Agent(model), "go")).error
