"""After a stop, one request inside the caps writes the best answer from the partial results."""

import asyncio
from contextlib import suppress
from decimal import Decimal

import pytest
from hypothesis import given, settings, strategies as st
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.fallback import FallbackModel

from agent_utilities import (
    AgentGraph,
    ConfigurationError,
    ExecutionBudget,
    LoopGuards,
    Price,
    Specialist,
    current_run,
    load_run,
    run_graph,
)
from tests.clock import now, run_virtually, virtual_clock
from tests.helpers import (
    PRICES,
    Chain,
    Scripted,
    audit_of,
    dimension,
    done,
    giving,
    mapped,
    output,
    plan,
    searcher,
    statuses,
    step,
    turns,
)
from tests.provider import WIRES, Refuse, Say
from tests.site import API, HANG, Remote

pytestmark = pytest.mark.anyio


def is_wrap_up(seen):
    return "stopped early" in seen.text


def runaway(last=Say("Best effort.")):  # noqa: B008
    return lambda seen: last if is_wrap_up(seen) else Say(calls=[("search", {"page": seen.number})])


def graph_of(worker, **options):
    steps = plan(step("first", "quick"), step("second", "worker", "first"))
    return AgentGraph(
        {"quick": lambda ctx: "the first finding", "worker": worker}, steps, **{"wrap_up": True} | options
    )


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize(
    ("cap", "limit"), [("total_tokens", 12_000), ("model_requests", 3), ("tool_calls", 2), ("cost_usd", 0.04)]
)
async def test_a_stop_is_wrapped_up_inside_the_caps(provide, wire, cap, limit):
    provider = provide(runaway())
    model = provider.model(wire)
    graph, prices = graph_of(searcher(model, text="x" * 900)), {model.model_name: Price(input_mtok=2.5, output_mtok=10)}
    result = await run_graph(graph, "Which?", budget=ExecutionBudget(**{f"max_{cap}": limit}), prices=prices)

    assert dimension(result) == cap
    assert result.results.output == "Best effort."
    billed = {"total_tokens": provider.tokens, "cost_usd": provider.usd(), "model_requests": len(provider.requests)}
    assert billed.get(cap, limit) <= limit
    usage = result.metadata.usage
    assert usage.total_tokens == provider.tokens
    assert usage.model_requests == len(provider.requests)
    assert usage.node_transitions == 2
    assert result.metadata.usage_by_step["wrap_up"].model_requests == 1
    [request] = filter(is_wrap_up, provider.requests)
    assert request.tools == "[]"
    assert "Which?" in request.text
    assert "the first finding" in request.text
    assert "xxx" in request.text


async def test_it_is_off_by_default_and_unused_by_a_run_that_finishes(provide):
    provider = provide(runaway())
    graph = graph_of(searcher(provider.model()), wrap_up=AgentGraph.wrap_up)
    result = await run_graph(graph, "go", budget=ExecutionBudget(max_tool_calls=1))
    assert result.results.output is None
    result = await run_graph(graph_of(done, wrap_up=provider.model()), "go")
    assert output(result) == "done"
    assert not any(map(is_wrap_up, provider.requests))


@virtual_clock
@pytest.mark.parametrize(("seconds", "answer", "took"), [(5, "late but here", 85), (500, None, 100)])
async def test_time_is_held_back_and_the_deadline_still_holds(seconds, answer, took):
    async def hang(ctx):
        await asyncio.sleep(1_000)

    start, model = now(), Scripted(lambda turn: "late but here", seconds=seconds).model
    result = await run_graph(graph_of(hang, wrap_up=model), "go", budget=ExecutionBudget(max_duration_seconds=100))
    assert dimension(result) == "duration"
    assert result.results.output == answer
    assert now() - start == pytest.approx(took, abs=0.1)
    assert result.metadata.usage.duration_seconds == pytest.approx(took, abs=0.1)
    assert "of 100 s (less 20 s for the wrap-up)" in result.error
    assert result.handoff.suggested_budget.max_duration_seconds == 200


@pytest.mark.parametrize("last", [Refuse(500), Say("word " * 9_000), Say(calls=[("search", {"page": 0})])])
async def test_it_is_one_request_and_a_failed_one_loses_nothing(provide, last):
    provider = provide(runaway(last))
    result = await run_graph(graph_of(searcher(provider.model())), "go", budget=ExecutionBudget(max_tool_calls=1))
    assert dimension(result) == "tool_calls"
    assert result.results.output is None
    assert result.results.partial_results == {"first": "the first finding"}
    assert statuses(result).count("ok") == 1
    assert sum(map(is_wrap_up, provider.requests)) == 1


async def test_it_gives_the_graphs_output_type(provide):
    class Advice(BaseModel):
        plan: str

    model = provide(runaway(Say(calls=[("final_result", {"plan": "team"})]))).model()
    for typed in ({"output_type": Advice}, {"synthesizer": Agent(model, output_type=NativeOutput(Advice))}):
        result = await run_graph(graph_of(searcher(model), **typed), "go", budget=ExecutionBudget(max_tool_calls=1))
        assert result.results.output == Advice(plan="team")


async def test_it_keeps_the_agents_settings_and_leaves_room_to_think(provide):
    provider = provide(runaway(Say("Best effort.", reasoning=5_000)))
    settings = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 5_000}, "extra_body": {"store": False}}
    graph = graph_of(searcher(provider.model("anthropic"), text="x" * 4_000, model_settings=settings))
    result = await run_graph(graph, "go", budget=ExecutionBudget(max_total_tokens=25_000))
    assert result.results.output == "Best effort."
    assert provider.requests[-1].body["store"] is False
    assert provider.tokens <= 25_000


@pytest.mark.parametrize("usd", [0.02, 0.05, 0.15, 1])
@pytest.mark.parametrize("options", [{"name": "gpt-5"}, {"settings": {"extra_body": {"n": 2}, "max_tokens": 900}}])
async def test_what_was_held_back_is_enough(provide, usd, options):
    async def spend_it_all(ctx):
        while True:
            async with current_run().spend("all", max_usd=current_run().remaining.max_cost_usd or 1):
                pass

    provider, budget = provide(runaway()), ExecutionBudget(max_cost_usd=usd)
    result = await run_graph(graph_of(spend_it_all, wrap_up=provider.model(**options)), "go", budget=budget)
    assert result.results.output == "Best effort."
    assert result.metadata.usage.cost_usd <= budget.max_cost_usd
    assert provider.requests[0].cap <= options.get("settings", {}).get("max_tokens", 10_000)


async def test_many_findings_do_not_crowd_the_question_out():
    writer, query = Scripted(lambda turn: "Best effort."), "Some context. " * 40 + "So which is cheaper?"
    worker = searcher(Scripted(lambda turn: [("search", {"page": turn})]).model, text="x" * 500)
    budget = ExecutionBudget(max_tool_calls=40, max_total_tokens=20_000)
    await run_graph(graph_of(worker, wrap_up=writer.model), query, budget=budget)
    assert query in writer.shown()


async def test_it_reaches_a_fallback(provide):
    model = FallbackModel(provide(lambda seen: Refuse(401)).model(), provide(runaway()).model())
    result = await run_graph(graph_of(searcher(model)), "go", budget=ExecutionBudget(max_model_requests=6))
    assert result.results.output == "Best effort."
    assert result.metadata.usage.model_requests == 6


@virtual_clock
async def test_it_is_told_what_is_in_doubt_and_what_never_finished():
    remote, writer = Remote(HANG), Scripted(lambda turn: "Best effort.")

    async def pay(ctx):
        await current_run().http.post(f"{API}/payments")

    budget = ExecutionBudget(max_duration_seconds=10)
    await run_graph(graph_of(pay, wrap_up=writer.model), "go", gateway=remote.gateway(), budget=budget)
    assert "/payments may or may not have taken effect" in writer.shown()
    assert "second: work" in writer.shown()


async def test_the_suggested_budget_allows_for_the_slice(store):
    async def build(ctx):
        async with current_run().spend("build", max_usd=8):
            return "built"

    runs = Chain(graph_of(build, wrap_up=Scripted(lambda turn: "Best effort.").model), store, prices=PRICES)
    suggested = (await runs.run(max_cost_usd=0.1)).handoff.suggested_budget
    assert output(await runs.resume(**dict(suggested))) == "built"


async def test_a_specialists_own_stop_is_wrapped_up_too(provide):
    worker = Specialist(searcher(provide(runaway()).model()), budget=ExecutionBudget(max_tool_calls=1))
    assert (await run_graph(graph_of(worker), "go")).results.output == "Best effort."


async def test_nothing_is_made_up_from_no_results():
    model = Scripted(lambda turn: "a guess")
    result = await run_graph(graph_of(done, wrap_up=model.model), "go", budget=ExecutionBudget(max_node_transitions=0))
    assert result.results.output is None
    assert model.requests == []


async def test_what_outlives_the_stop_cannot_spend_the_slice():
    writing, tried = asyncio.Event(), asyncio.Event()
    straggler = Scripted(lambda turn: "too late")

    async def write(turn):
        writing.set()
        await tried.wait()
        return "Best effort."

    async def straggle():
        await writing.wait()
        try:
            await Agent(straggler.model).run("go")
        finally:
            tried.set()

    async def leave_a_task(ctx):
        return asyncio.create_task(straggle())

    graph = AgentGraph(
        {"worker": leave_a_task}, plan(step("a"), step("b", "worker", "a")), wrap_up=Scripted(write).model
    )
    result = await run_graph(graph, "go", budget=ExecutionBudget(max_node_transitions=1))
    assert result.results.output == "Best effort."
    assert straggler.requests == []
    assert result.results.partial_results["a"].exception() is not None


async def test_a_nested_run_is_not_wrapped_up_past_its_parents_stop(provide):
    provider = provide(runaway())

    async def outer(ctx):
        return (await run_graph(graph_of(searcher(provider.model())), "go")).results.output

    result = await run_graph(outer, "go", budget=ExecutionBudget(max_tool_calls=1))
    assert dimension(result) == "tool_calls"
    assert not any(map(is_wrap_up, provider.requests))


async def test_a_wrapped_up_run_is_stored_and_resumes_as_if_it_had_not_been(store):
    tries = []

    async def flaky(ctx):
        tries.append(1)
        return await Agent(Scripted(lambda turn: "found").model).run("go") and "the second finding"

    steps = plan(step("a", "quick"), step("b", "flaky", "a", optional=True))
    writer = Scripted(lambda turn: "Best effort.")
    runs = Chain(AgentGraph({"quick": done, "flaky": flaky}, steps, wrap_up=writer.model), store)
    first = await runs.run(max_node_transitions=1)
    stored = await load_run(first.metadata.run_id, store=store)
    assert stored.results.output == "Best effort."
    wrap_up_entries = [it for it in audit_of(first, store) if it["step_id"] == "wrap_up" and it["channel"] == "model"]
    assert [it["phase"] for it in wrap_up_entries] == ["decision", "outcome"]
    second = await runs.resume()
    assert output(second) == "the second finding"
    assert second.results.unfinished == {}
    assert len(writer.requests) == 1


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    sizes=st.lists(st.integers(0, 60_000), min_size=1, max_size=30),
    text=st.sampled_from(["x", "é", "`", "😀"]),
    cap=st.sampled_from(["total_tokens", "cost_usd"]),
    tokens=st.integers(3_500, 400_000),
)
def test_however_large_the_results_the_request_is_admitted(sizes, text, cap, tokens):
    async def produce(ctx):
        return text * int(ctx.task)

    spender = searcher(Scripted(lambda turn: [("search", {"page": turn})], input_tokens=tokens // 20).model)
    steps = [step(f"s{number}", "produce", task=str(size)) for number, size in enumerate(sizes)]
    writer = Scripted(lambda turn: "Best effort.")
    graph = AgentGraph({"produce": produce, "worker": spender}, plan(*steps, step("last")), wrap_up=writer.model)
    limit = tokens if cap == "total_tokens" else Decimal(tokens) / 1_000_000
    options = {
        "budget": ExecutionBudget(**{f"max_{cap}": limit}),
        "prices": {"scripted": Price(input_mtok=1, output_mtok=1)},
    }
    result = run_virtually(run_graph(graph, "go", guards=LoopGuards(max_repeats=None), **options))
    assert dimension(result) == cap
    assert result.results.output == "Best effort."
    assert getattr(result.metadata.usage, cap) <= limit


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: graph_of(done), "no model to write the wrap-up"),
        (lambda: graph_of(done, wrap_up=1), "wrap_up must be"),
        (lambda: AgentGraph({"worker": done}, plan(step("wrap_up")), wrap_up="test"), "wrap_up"),
    ],
)
def test_a_graph_that_cannot_be_wrapped_up_is_refused(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make()


async def test_an_unpriced_model_is_refused_before_anything_is_spent(provide):
    with pytest.raises(ConfigurationError, match=r"wrap-up.*no known price"):
        await run_graph(graph_of(done, wrap_up=provide(runaway()).model(name="house-model")), "go")


@virtual_clock
async def test_a_tool_that_returns_during_the_wrap_up_keeps_its_result():
    async def slow() -> str:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(99)
        await asyncio.sleep(0.15)
        return "precious"

    specialists = {"quick": done, "slow": Agent(turns(("slow", {})).model, tools=[slow])}
    writer = Scripted(lambda turn: "Best effort.", seconds=0.3)
    graph = AgentGraph(specialists, plan(step("a", "quick"), step("b", "slow")), wrap_up=writer.model)
    result = await run_graph(graph, "go", budget=ExecutionBudget(max_duration_seconds=3))
    assert dimension(result) == "duration"
    assert statuses(result) == ["ok"]
    assert [it.result for it in result.results.unfinished["b"].tool_results] == ["precious"]


async def test_it_is_told_how_far_a_mapped_step_came_and_the_result_says_what_it_was_not_shown():
    model = Scripted(lambda turn: "So far, so good.")
    graph = mapped(giving("Nothing of note. " * 20), range(1_000), wrap_up=model.model)
    result = await run_graph(graph, "go", budget=ExecutionBudget(max_node_transitions=501))
    assert "with 500 of 1,000 items done" in model.shown()
    assert "Only some of the 501 findings follow" in model.shown()
    assert [(it.step_id, it.unread_bytes > 100_000) for it in result.results.cut_inputs] == [("wrap_up", True)]
