"""Every cap, tripped in every role."""

import asyncio
import itertools
import json
from decimal import Decimal, localcontext

import pytest
from pydantic_ai import Agent, UsageLimits

from agent_utilities import (
    AgentGraph,
    BudgetExceeded,
    ExecutionBudget,
    LoopGuards,
    Plan,
    Specialist,
    Verdict,
    current_run,
    run_graph,
)
from tests.clock import now, virtual_clock
from tests.helpers import PRICES, Scripted, chain, dimension, done, fan, in_turn, output, plan, searcher, step
from tests.provider import Say

pytestmark = pytest.mark.anyio

ROLES = [
    "planner",
    "replanner",
    "dynamic round",
    "specialist",
    "delegate",
    "nested",
    "synthesizer",
    "verifier",
    "direct",
]


def graph_with(agent, role):
    """A graph that reaches `agent` in `role`, and the steps that finish before it does."""
    first = step("first", "done")

    async def delegating(ctx):
        return (await agent.run("go")).output

    async def nesting(ctx):
        return (await run_graph(agent, "go")).raise_for_outcome()

    async def second_time_plan(ctx):
        if ctx.inputs:
            return (await agent.run("go", output_type=Plan)).output
        return plan(first, final=role == "replanner")

    if role == "direct":
        return agent, {}
    if role == "planner":
        return AgentGraph({"done": done}, agent), {}
    if role in ("replanner", "dynamic round"):
        verifier = lambda ctx: Verdict(ok=False)  # noqa: E731
        graph = AgentGraph({"done": done}, second_time_plan, verifier=_async(verifier))
    elif role in ("synthesizer", "verifier"):
        graph = AgentGraph({"done": done}, plan(first), **{role: agent})
    else:
        worker = {"specialist": agent, "delegate": delegating, "nested": nesting}[role]
        graph = AgentGraph({"done": done, "worker": worker}, plan(first, step("second", "worker", "first")))
    return graph, {"first": "done"}


def _async(function):
    async def call(ctx):
        return function(ctx)

    return call


def runaway(**options):
    return Scripted(lambda turn: [("search", {"page": turn})], **options)


@virtual_clock
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    ("cap", "limit"),
    [("tool_calls", 3), ("model_requests", 3), ("total_tokens", 5_000), ("cost_usd", 5), ("duration_seconds", 3.5)],
)
async def test_a_cap_stops_a_runaway_in_any_role_and_nothing_is_sent_afterwards(role, cap, limit):
    scripted = runaway(seconds=1, input_tokens=100, output_tokens=200)
    graph, finished = graph_with(searcher(scripted.model), role)
    result = await run_graph(graph, "go", budget=ExecutionBudget(**{f"max_{cap}": limit}), prices=PRICES)

    usage = result.metadata.usage
    assert dimension(result) == cap.removesuffix("_seconds")
    assert f"Raise max_{cap}" in result.error
    assert 0 < getattr(usage, cap) <= limit
    assert result.results.output is None
    assert result.results.partial_results == finished
    assert usage.reserved_cost_usd == 0
    assert json.loads(result.model_dump_json())["metadata"]["outcome"] == "budget_exceeded"
    await asyncio.sleep(100)
    requests_by_cap = {"model_requests": 3, "tool_calls": 4, "duration_seconds": 4}
    assert len(scripted.requests) == usage.model_requests
    assert usage.model_requests == requests_by_cap.get(cap, usage.total_tokens // 300)


@pytest.mark.parametrize(
    ("role", "starts_before"),
    [
        ("planner", 0),
        ("replanner", 3),
        ("dynamic round", 2),
        ("specialist", 1),
        ("nested", 2),
        ("synthesizer", 1),
        ("verifier", 1),
        ("direct", 0),
    ],
)
async def test_the_transition_cap_keeps_any_role_from_starting(role, starts_before):
    scripted = runaway()
    graph, finished = graph_with(searcher(scripted.model), role)
    result = await run_graph(graph, "go", budget=ExecutionBudget(max_node_transitions=starts_before))
    assert dimension(result) == "node_transitions"
    assert result.metadata.usage.node_transitions == starts_before
    assert scripted.requests == []
    assert result.results.partial_results == finished


@pytest.mark.parametrize("role", ROLES)
async def test_the_input_limit_keeps_any_role_from_sending(role):
    scripted = runaway()
    graph, finished = graph_with(searcher(scripted.model, instructions="long " * 2_000), role)
    result = await run_graph(graph, "go", guards=LoopGuards(per_request_input_tokens_limit=2_000))
    assert dimension(result) == "request_input_tokens"
    assert scripted.requests == []
    assert result.results.partial_results == finished
    assert "per_request_input_tokens_limit" in result.error


@pytest.mark.parametrize("role", ROLES)
async def test_any_role_can_read_the_input_limit_and_has_no_hidden_request_limit(role):
    seen = []
    agent = Agent(runaway().model)

    @agent.tool
    async def search(ctx, page: int):
        seen.append((ctx.usage_limits.per_request_input_tokens_limit, ctx.usage_limits.request_limit))

    await run_graph(graph_with(agent, role)[0], "go", budget=ExecutionBudget(max_tool_calls=1))
    assert seen == [(50_000, None)]


async def test_a_request_that_proves_oversized_stops_the_run_and_its_reply_is_kept(provide):
    provider = provide(in_turn(Say("an answer", input=60_000)))
    result = await run_graph(chain(first=Agent(provider.model()), second=done), "go")
    assert dimension(result) == "request_input_tokens"
    assert result.results.partial_results == {"first": "an answer"}


async def test_steps_that_were_started_finish_before_the_start_that_is_one_too_many():
    worker = Agent(Scripted(lambda turn: "answer").model)
    result = await run_graph(fan(worker, 5), "go", budget=ExecutionBudget(max_node_transitions=3))
    assert dimension(result) == "node_transitions"
    assert len(result.results.partial_results) == 3


@virtual_clock
async def test_a_request_in_flight_at_a_stop_finishes_and_is_kept():
    slow, quick = Agent(Scripted(lambda turn: "slow answer", seconds=10).model), searcher(runaway(seconds=1).model)
    graph = AgentGraph(
        {"slow": slow, "quick": quick, "done": done},
        plan(step("a", "slow"), step("b", "quick"), step("c", "done", "a")),
    )
    result = await run_graph(graph, "go", budget=ExecutionBudget(max_tool_calls=2))
    assert dimension(result) == "tool_calls"
    assert result.results.partial_results == {"a": "slow answer"}
    assert [it.result for it in result.results.unfinished["b"].tool_results] == ["0 a page", "1 a page"]


@virtual_clock
async def test_code_that_swallows_denials_gains_nothing_and_cannot_outlast_the_deadline():
    scripted = Scripted(lambda turn: "answer")

    async def stubborn(ctx):
        while True:
            try:
                await Agent(scripted.model).run("again")
            except BudgetExceeded:
                await asyncio.sleep(1)

    result = await run_graph(stubborn, "go", budget=ExecutionBudget(max_model_requests=2, max_duration_seconds=5))
    assert dimension(result) == "model_requests"
    assert len(scripted.requests) == 2


async def test_none_lifts_a_cap():
    lifted = ExecutionBudget(**dict.fromkeys(ExecutionBudget.model_fields))
    agent = searcher(
        Scripted(lambda turn: "found" if turn == 5 else [("search", {"page": turn})], output_tokens=10**6).model
    )
    result = await run_graph(agent, "go", budget=lifted, prices=PRICES)
    assert output(result) == "found"
    assert result.metadata.usage.cost_usd == Decimal("6000.06")


async def test_sums_are_exact_whatever_the_decimal_context():
    async def three_dimes(ctx):
        for _ in range(3):
            async with current_run().spend("dime", max_usd=0.1) as hold:
                hold.settle(0.1)
        async with current_run().spend("rest", max_usd=1234.5678):
            pass

    with localcontext(prec=2):
        result = await run_graph(three_dimes, "go", budget=ExecutionBudget(max_cost_usd=1234.8678))
    assert result.metadata.outcome == "ok"
    assert result.metadata.usage.cost_usd == Decimal("1234.8678")


class TestASpecialistsOwnBudget:
    def graph(self, worker, budget, planner_calls):
        async def planner(ctx):
            planner_calls.append(ctx)
            return plan(step("a", "capped"), step("after", "done", "a"), step("b", "slow"), step("c", "done", "b"))

        async def slow(ctx):
            await asyncio.sleep(50)

        return AgentGraph({"capped": Specialist(worker, budget=budget), "slow": slow, "done": done}, planner)

    @virtual_clock
    @pytest.mark.parametrize(
        ("cap", "limit"),
        [
            ("tool_calls", 2),
            ("model_requests", 2),
            ("total_tokens", 2_000),
            ("cost_usd", 2),
            ("duration_seconds", 2.5),
            ("node_transitions", 0),
        ],
    )
    async def test_stops_that_step_alone_and_nothing_is_replanned(self, cap, limit):
        calls, worker = [], searcher(runaway(seconds=1, output_tokens=200).model, model_settings={"max_tokens": 256})
        result = await run_graph(
            self.graph(worker, ExecutionBudget(**{f"max_{cap}": limit}), calls), "go", prices=PRICES
        )
        assert dimension(result) == cap.removesuffix("_seconds")
        assert result.error.startswith("Step 'a' stopped")
        assert list(result.results.partial_results) == ["b", "c"]
        assert len(calls) == 1
        if limit:
            assert 0 < getattr(result.metadata.usage_by_step["a"], cap) <= limit

    async def test_applies_only_the_caps_that_were_set(self):
        async def look(ctx):
            return current_run().remaining

        graph = fan(Specialist(look, budget=ExecutionBudget(max_tool_calls=7)), 1)
        result = await run_graph(graph, "go", budget=ExecutionBudget(max_cost_usd=99, max_duration_seconds=None))
        remaining = output(result)
        assert remaining.max_tool_calls == 7
        assert remaining.max_cost_usd == 99
        assert remaining.max_duration_seconds is None

    @virtual_clock
    async def test_is_named_if_it_tripped_before_the_runs(self):
        graph = self.graph(searcher(runaway().model), ExecutionBudget(max_tool_calls=1), [])
        result = await run_graph(graph, "go", budget=ExecutionBudget(max_duration_seconds=10))
        assert dimension(result) == "tool_calls"


class TestDelegates:
    @pytest.mark.parametrize("how", ["plain", "usage", "model", "thread", "stream", "override"])
    async def test_are_counted_once(self, provide, how):
        provider = provide(lambda seen: Say(calls=[("ask", {})]) if seen.number == 1 else Say("answer"))
        delegate, boss = Agent(provider.model(), name="delegate"), Agent(provider.model())

        @boss.tool
        async def ask(ctx):
            if how == "thread":
                return (await asyncio.to_thread(lambda: asyncio.run(Agent(provider.model()).run("go")))).output
            if how == "stream":
                async with delegate.run_stream("go") as stream:
                    return await stream.get_output()
            with delegate.override(**{"capabilities": [], "model": provider.model()} if how == "override" else {}):
                handed = {
                    "usage": {"usage": ctx.usage, "usage_limits": ctx.usage_limits},
                    "model": {"model": ctx.model},
                }
                return (await delegate.run("go", **handed.get(how, {}))).output

        result = await run_graph(boss, "go")
        assert output(result) == "answer"
        assert result.metadata.usage.model_requests == 3
        assert result.metadata.usage.total_tokens == provider.tokens
        assert result.metadata.usage_by_step["main"].total_tokens == provider.tokens

    async def test_keep_the_limits_that_the_user_passes(self):
        scripted = runaway()

        async def limited(ctx):
            await searcher(scripted.model).run("go", usage_limits=UsageLimits(request_limit=2))

        result = await run_graph(limited, "go")
        assert result.metadata.outcome == "error"
        assert len(scripted.requests) == 2

    async def test_outside_a_run_are_left_alone(self):
        await run_graph(done, "go")
        scripted = Scripted(lambda turn: "answer")
        await Agent(scripted.model).run("go")
        _, info = scripted.requests[0]
        assert not info.model_settings

    @virtual_clock
    async def test_that_outlive_their_run_can_spend_nothing(self):
        scripted = Scripted(lambda turn: "answer")

        async def later():
            await asyncio.sleep(5)
            await Agent(scripted.model).run("go")

        async def leave_behind(ctx):
            return [asyncio.create_task(later())]

        [task] = output(await run_graph(leave_behind, "go"))
        with pytest.raises(RuntimeError, match="has ended"):
            await task
        assert scripted.requests == []

    async def test_called_between_a_streams_events_do_not_wait_for_its_hold(self, provide):
        provider = provide(in_turn(Say("answer")))

        async def moderate(ctx):
            writer = Agent(provider.model(), model_settings={"max_tokens": 4_000})
            async with writer.run_stream_events("go") as events:
                return {(await Agent(provider.model()).run("is it fine?")).output async for _ in events}

        budget = ExecutionBudget(max_total_tokens=6_000, max_duration_seconds=20)
        assert output(await run_graph(moderate, "go", budget=budget)) == {"answer"}

    async def test_that_stream_side_by_side_do_wait_for_each_other(self, provide):
        agent = searcher(provide(in_turn(Say("answer"))).model(), streamed=True)

        async def gather(ctx):
            return [it.output for it in await asyncio.gather(*(agent.run("go") for _ in range(3)))]

        result = await run_graph(gather, "go", budget=ExecutionBudget(max_total_tokens=3_000))
        assert output(result) == ["answer"] * 3

    async def test_inside_an_open_stream_do_not_wait_for_its_hold(self, provide):
        provider = provide(in_turn(Say("answer")))

        async def moderate(ctx):
            async with Agent(provider.model(), model_settings={"max_tokens": 4_000}).run_stream("go") as stream:
                verdict = await Agent(provider.model()).run("is it fine?")
                return verdict.output, await stream.get_output()

        budget = ExecutionBudget(max_total_tokens=6_000, max_duration_seconds=20)
        assert output(await run_graph(moderate, "go", budget=budget)) == ("answer", "answer")


class TestNestedRuns:
    async def test_a_nested_budget_trips_without_stopping_the_parent(self):
        async def outer(ctx):
            inner = await run_graph(searcher(runaway().model), "go", budget=ExecutionBudget(max_tool_calls=2))
            return inner.metadata.budget_dimension

        result = await run_graph(outer, "go", prices=PRICES)
        assert output(result) == "tool_calls"
        calls = [(call.step_id, call.status) for call in result.tool_calls]
        assert calls == [("main", "ok"), ("main", "ok"), ("main", "denied")]
        assert result.metadata.usage.cost_usd == Decimal("0.06")

    @virtual_clock
    async def test_a_nested_run_cannot_extend_the_deadline_and_its_finished_steps_are_kept(self):
        async def forever(ctx):
            await asyncio.sleep(1_000)

        async def outer(ctx):
            await run_graph(chain(a=done, b=forever), "go", budget=ExecutionBudget(max_duration_seconds=500))
            await forever(ctx)

        started = now()
        result = await run_graph(outer, "go", budget=ExecutionBudget(max_duration_seconds=5))
        assert dimension(result) == "duration"
        assert now() - started == pytest.approx(5, abs=0.1)
        assert result.results.unfinished["main"].partial_results == {"a": "done"}


async def test_runs_that_share_a_graph_share_nothing_else():
    graph, counts = fan(searcher(runaway().model), 2), itertools.islice(itertools.count(1), 6)
    results = await asyncio.gather(*(run_graph(graph, "go", budget=ExecutionBudget(max_tool_calls=n)) for n in counts))
    assert [result.metadata.usage.tool_calls for result in results] == [1, 2, 3, 4, 5, 6]
    assert len({result.metadata.run_id for result in results}) == 6
