"""What is cached by default, and what is not, judged by the provider's own bill."""

import itertools
import json
from dataclasses import replace
from datetime import timedelta

import pytest
from pydantic_ai import Agent, BinaryContent, CachePoint, ModelRequest, ModelResponse, TextPart
from pydantic_ai.capabilities import Caching
from pydantic_ai.models.test import TestModel

from agent_utilities import AgentGraph, ExecutionBudget, LoopGuards, Price, load_run, run_graph
from tests.caching_provider import MODEL, breakpoints_in, texts_of
from tests.helpers import chain, command, dimension, done, fan, in_turn, output, plan, searcher, step
from tests.provider import Refuse, Say

pytestmark = pytest.mark.anyio

LONG = "Be careful with this. " * 500  # 2,750 tokens.
ROOMY = ExecutionBudget(max_total_tokens=None)
HI = in_turn(Say("hi"))


def searches(turns, page=lambda seen: seen.number):
    return lambda seen: Say(calls=[("search", {"page": page(seen)})]) if seen.number <= turns else Say("found")


def edits(provider):
    """How many requests do not begin with the whole of the one before."""
    sent = (texts_of(it.body) for it in provider.requests)
    return sum(new[: len(old)] != old for old, new in itertools.pairwise(sent))


def readers_of(agent, count, **specialists):
    steps = [step(f"q{n}", "read", "get", task=f"Question {'x' * n}") for n in range(count)]
    return AgentGraph({"get": lambda ctx: LONG, "read": agent} | specialists, plan(step("get", "get"), *steps))


async def chat(graph, turns, **options):
    history = []
    for number in range(turns):
        result = await run_graph(graph, f"{number} {LONG}", message_history=history, **options)
        history += result.raise_for_outcome().new_messages()
    return history


async def test_a_tool_loop_writes_each_token_once_and_its_usage_says_so(provide_caching, store, tmp_path):
    provider = provide_caching(searches(4))
    result = await run_graph(searcher(provider.claude(), text=LONG, instructions=LONG), "go", store=store)

    assert provider.written == provider.bills[-1].input
    assert provider.read == sum(it.input for it in provider.bills[:-1])
    stored = await load_run(result.metadata.run_id, store=store)
    for usage in (result.metadata.usage, stored.metadata.usage_by_step["main"]):
        assert (usage.cache_read_tokens, usage.cache_write_tokens) == (provider.read, provider.written)
        assert float(usage.cost_usd) == pytest.approx(provider.bill)
    command("report", result.metadata.run_id, "--store", store, "--output", page := tmp_path / "run.html")
    assert f"{provider.read:,} read from the cache, {provider.written:,} written" in page.read_text()


@pytest.mark.parametrize(
    "graph_of",
    [
        lambda model: Agent(model, instructions=LONG),
        lambda model: Agent(model, output_type=[str, int]),
        lambda model: chain(get=lambda ctx: LONG * 4, read=Agent(model)),  # It is cut, and can be paged.
        lambda model: AgentGraph({"worker": done}, plan(step("a")), synthesizer=model),
    ],
)
async def test_a_request_that_nothing_reads_again_pays_no_premium(provide_caching, graph_of):
    provider = provide_caching(HI)
    assert output(await run_graph(graph_of(provider.claude()), LONG))
    assert provider.written == 0


@pytest.mark.parametrize("is_a_step", [False, True])
async def test_a_chat_reads_its_earlier_turns(provide_caching, is_a_step):
    provider = provide_caching(HI)
    agent = Agent(provider.claude())
    history = await chat(chain(only=agent) if is_a_step else agent, 4)
    assert provider.bills[-1].cache_read > 2 * 2_750
    assert not any(isinstance(part.content, list) for message in history for part in message.parts)


async def test_a_chat_whose_turns_come_after_the_cache_has_expired_writes_nothing(provide_caching):
    provider, reply = provide_caching(HI), ModelResponse([TextPart("hi")])
    history = [ModelRequest.user_text_prompt(LONG), replace(reply, timestamp=reply.timestamp - timedelta(minutes=6))]
    await run_graph(Agent(provider.claude()), "go", message_history=history)
    assert provider.written == 0


async def test_instructions_that_keep_changing_are_not_written_again_and_again(provide_caching):
    looping, chatting, ticks = provide_caching(searches(5)), provide_caching(HI), itertools.count()
    await run_graph(searcher(looping.claude(), text=LONG, instructions=lambda: f"It is {next(ticks)}."), LONG)
    await chat(Agent(chatting.claude(), instructions=lambda: f"It is {next(ticks)}."), 3)
    assert looping.written == looping.bills[0].input
    assert chatting.written == 0


async def test_instructions_that_a_process_keeps_sending_are_cached_without_the_queries(provide_caching):
    provider = provide_caching(HI)
    agent = Agent(provider.claude(), instructions=LONG)
    for number in range(4):
        await run_graph(agent, f"{number} {LONG}")
    assert [(it.cache_write > 0, it.cache_read > 0) for it in provider.bills] == [(0, 0), (1, 0), (0, 1), (0, 1)]
    assert provider.written < 3_500


@pytest.mark.parametrize("make", [Agent, searcher, lambda model: Agent(model, capabilities=[Caching()])])
async def test_steps_that_share_an_input_write_it_once(provide_caching, make):
    provider = provide_caching(HI, seconds=0.1)
    assert output(await run_graph(readers_of(make(provider.claude()), 6), "go"))
    assert [it.cache_read > 2_750 for it in provider.bills] == [False, *[True] * 5]


async def test_shared_inputs_and_their_files_come_first_in_whatever_order_they_are_needed(provide_caching):
    provider, image = provide_caching(HI), BinaryContent(b"chart", media_type="image/png")
    team = {"get": lambda ctx: [LONG, image], "own": lambda ctx: ctx.task, "read": Agent(provider.claude())}
    own = [step(f"own{n}", "own", task=f"note {n}") for n in range(2)]
    reading = [step(f"q{n}", "read", f"own{n}", "get") for n in range(2)]
    assert output(await run_graph(AgentGraph(team, plan(step("get", "get"), *own, *reading)), "go"))
    assert provider.read == provider.written > 2_750
    assert all('"image"' in texts_of(it.body)[breakpoints_in(it.body)[-1]] for it in provider.requests)


async def test_no_step_waits_for_another_when_the_deadline_is_near(provide_caching):
    provider = provide_caching(HI, seconds=0.5)
    budget = ExecutionBudget(max_duration_seconds=9)
    assert output(await run_graph(readers_of(Agent(provider.claude()), 3), "go", budget=budget))
    assert provider.read == 0
    assert sum(it.cache_write > 0 for it in provider.bills) == 1


async def test_steps_whose_instructions_differ_do_not_each_write_the_input(provide_caching):
    provider, ticks = provide_caching(HI), itertools.count()
    await run_graph(readers_of(Agent(provider.claude(), instructions=lambda: f"It is {next(ticks)}."), 4), "go")
    assert sum(it.cache_write > 0 for it in provider.bills) == 1


async def test_an_agent_that_never_calls_its_tools_stops_writing_its_queries(provide_caching):
    provider = provide_caching(HI)
    agent = searcher(provider.claude())
    for number in range(5):
        await run_graph(agent, f"{number} {LONG}")
    assert [it.cache_write > 0 for it in provider.bills] == [True, True, True, False, False]


async def test_an_error_that_only_mentions_a_cache_leaves_caching_on(provide_caching):
    provider = provide_caching(in_turn(*[Refuse(400, "'clear cache' is no valid name")] * 2, Say("hi")))
    for _ in range(2):
        await run_graph(searcher(provider.claude()), LONG)
    assert provider.written


async def test_a_breakpoint_in_a_graphs_query_is_kept(provide_caching):
    provider = provide_caching(HI)
    await run_graph(chain(only=Agent(provider.claude())), [LONG, CachePoint(ttl="1h"), "Study it."])
    assert '"ttl": "1h"' in json.dumps(provider.requests[0].body)


async def test_if_the_step_that_went_ahead_fails_the_next_goes_ahead(provide_caching):
    provider = provide_caching(in_turn(Refuse(400), Say("hi")), seconds=0.1)
    await run_graph(readers_of(Agent(provider.claude()), 4), "go")
    assert [it.cache_read > 0 for it in provider.bills] == [False, True, True]


async def test_a_planner_that_is_consulted_again_and_again_reads_the_results_that_it_has_seen(provide_caching):
    def script(seen):
        steps = [{"id": f"s{seen.number}", "specialist": "worker", "task": "work"}]
        return Say(json.dumps({"steps": steps, "final": seen.number == 4}))

    provider = provide_caching(script)
    graph = AgentGraph({"worker": lambda ctx: LONG}, provider.claude(), synthesizer=done)
    assert output(await run_graph(graph, "go"))
    assert [it.cache_read // 2_750 for it in provider.bills] == [0, 0, 1, 2]


@pytest.mark.parametrize(
    "settings", [{"cache": False}, {"cache": {"messages": False}}, {"anthropic_cache_tool_definitions": False}]
)
async def test_the_users_own_settings_win(provide_caching, settings):
    ours, bare = provide_caching(searches(1)), provide_caching(searches(1))
    await run_graph(searcher(ours.claude(), model_settings=settings), LONG)
    await searcher(bare.claude(), model_settings=settings).run(LONG)
    assert [len(breakpoints_in(it.body)) for it in ours.requests] == [
        len(breakpoints_in(it.body)) for it in bare.requests
    ]
    assert ours.written == 0


@pytest.mark.parametrize("count", range(1, 5))
async def test_the_users_own_breakpoints_are_all_kept(provide_caching, count):
    provider = provide_caching(searches(1))
    query = [it for n in range(count) for it in (f"part {n}", CachePoint())]
    assert output(await run_graph(searcher(provider.claude(), instructions=LONG), query))
    for seen in provider.requests:
        assert sum("part " in texts_of(seen.body)[it] for it in breakpoints_in(seen.body)) == count
    assert (provider.written == provider.bills[-1].input) == (count < 4)


async def test_caching_can_be_left_to_the_user(provide_caching):
    provider = provide_caching(searches(2))
    await run_graph(readers_of(searcher(provider.claude()), 2), "go", guards=LoopGuards(prompt_caching=False))
    assert "cache_control" not in json.dumps([it.body for it in provider.requests])


async def test_a_server_that_rejects_caching_is_asked_without_it_from_then_on(provide):
    refusal = Refuse(400, "cache_control: Extra inputs are not permitted")
    provider = provide(lambda seen: refusal if "cache_control" in json.dumps(seen.body) else Say("hi"))
    for _ in range(2):
        assert output(await run_graph(searcher(provider.model("anthropic")), "go")) == "hi"
    assert len(provider.requests) == 3


@pytest.mark.parametrize("prices", [{}, {MODEL: Price(input_mtok=3, output_mtok=15)}])
async def test_the_premium_is_held_and_booked_and_is_dropped_before_a_denial(provide_caching, prices):
    for cap, is_cached in [(0.08, True), (0.0605, False)]:
        provider = provide_caching(HI)
        budget = ExecutionBudget(max_cost_usd=cap)
        result = await run_graph(searcher(provider.claude()), LONG * 6, budget=budget, prices=prices)
        assert output(result) == "hi"
        assert bool(provider.written) == is_cached
        assert float(result.metadata.usage.cost_usd) == pytest.approx(provider.bill)


@pytest.mark.parametrize("wire", ["chat", "responses"])
async def test_openai_gets_one_key_for_a_conversation_unless_the_user_has_one(provide, wire):
    provider = provide(HI)
    await chat(Agent(provider.model(wire)), 2)
    await run_graph(Agent(provider.model(wire)), "another")
    await run_graph(Agent(provider.model(wire), model_settings={"openai_prompt_cache_key": "mine"}), "go")
    await run_graph(Agent(provider.model(wire, "llama")), "go", prices={"llama": Price(input_mtok=0, output_mtok=0)})
    first, second, other, users, none = (it.body.get("prompt_cache_key") for it in provider.requests)
    assert first == second != other
    assert (users, none) == ("mine", None)


async def test_a_gpt_that_charges_for_writes_is_told_not_to_write_what_nothing_reads(provide):
    provider = provide(HI)
    model = provider.model("responses", "gpt-5.6-sol")
    for graph in (Agent(model), searcher(model), fan(Agent(model), 2)):
        output(await run_graph(graph, LONG))
    modes = [it.body["prompt_cache_options"]["mode"] for it in provider.requests]
    assert modes == ["explicit", "implicit", "explicit", "explicit"]
    assert ["prompt_cache_breakpoint" in json.dumps(it.body) for it in provider.requests[::2]] == [False, True]


class TestAStillPrefix:
    @pytest.mark.parametrize(
        ("text", "page"), [(LONG * 4, lambda seen: seen.number), ("same", lambda seen: min(seen.number // 5, 1))]
    )
    async def test_neither_a_cut_nor_a_warning_changes_what_was_sent(self, provide_caching, text, page):
        provider = provide_caching(searches(5, page))
        assert output(await run_graph(searcher(provider.claude(), text=text), "go"))
        assert "Truncated" in provider.requests[-1].text or "Warning" in provider.requests[-1].text
        assert edits(provider) == 0

    async def test_a_steps_prompt_stays_in_the_same_pieces_as_its_loop_grows(self, provide_caching):
        provider = provide_caching(
            lambda seen: Say("hi") if LONG in seen.text else Say(calls=[("search", {"page": 1})])
        )
        assert output(await run_graph(fan(searcher(provider.claude(), text=LONG), 2, max_concurrency=1), "go"))
        first, second = (texts_of(it.body) for it in provider.requests[:2])
        assert second[: len(first)] == first

    async def test_room_is_made_in_few_batches(self, provide_caching):
        provider = provide_caching(searches(40))
        assert output(await run_graph(searcher(provider.claude(), text=LONG), "go", budget=ROOMY))
        assert max(it.input for it in provider.bills) <= 50_000
        assert 0 < edits(provider) <= 3

    async def test_a_chats_next_turn_makes_the_same_room(self, provide_caching):
        looping, provider = provide_caching(searches(20)), provide_caching(HI)
        history = (await searcher(looping.claude(), text=LONG).run("go")).all_messages()
        for _ in range(3):
            result = await run_graph(searcher(provider.claude()), "more " * 500, message_history=history)
            history += result.new_messages()
        assert "Truncated" in provider.requests[0].text
        assert edits(provider) == 0

    async def test_a_models_old_arguments_make_way_and_can_be_read_again(self, provide_caching):
        def script(seen):
            if seen.number == 31:
                key = seen.text.partition('read_cut_text(key="')[2][:10]
                return Say(calls=[("read_cut_text", {"key": key, "offset": 0})])
            return Say(calls=[("save", {"text": LONG, "path": f"file-{seen.number}"})] * (seen.number < 31), text="ok")

        def save(path: str, text: str) -> str:
            return "saved"

        provider = provide_caching(script)
        result = await run_graph(Agent(provider.claude(), tools=[save]), "go", budget=ROOMY)
        assert output(result) == "ok"
        assert provider.requests[-1].body["messages"][1]["content"][1]["input"].keys() == {"path", "arguments_left_out"}
        assert json.loads(result.new_messages()[-2].parts[0].content) == {"text": LONG, "path": "file-1"}
        assert result.new_messages()[1].tool_calls[0].args["text"] == LONG

    async def test_with_cutting_off_a_long_loop_stops_instead(self, provide_caching):
        agent, guards = searcher(provide_caching(searches(40)).claude(), text=LONG), LoopGuards(max_payload_bytes=None)
        assert dimension(await run_graph(agent, "go", budget=ROOMY, guards=guards)) == "request_input_tokens"

    async def test_a_test_model_is_not_offered_a_tool_that_it_would_call(self):
        result = await run_graph(searcher(TestModel()), "go")
        assert [it.tool_name for it in result.tool_calls] == ["search"]
