"""Giving way before a stop, and what a stopped run suggests."""

import asyncio
from typing import Annotated

import pytest
from pydantic import BaseModel, PlainSerializer
from pydantic_ai import Agent, Tool

from agent_utilities import (
    AgentGraph,
    ExecutionBudget,
    LoopGuards,
    Specialist,
    Verdict,
    current_run,
    resume_graph,
    run_graph,
    set_quota,
)
from tests.clock import virtual_clock
from tests.helpers import (
    PRICES,
    Chain,
    Scripted,
    broken,
    dimension,
    done,
    fan,
    in_turn,
    output,
    plan,
    searcher,
    step,
    turns,
)
from tests.provider import Say

pytestmark = pytest.mark.anyio


def with_an_optional_step(*more, tool_calls=2, **options):
    """A graph whose step "extra" needs five tool calls."""
    agent = searcher(turns(*(("search", {"page": it}) for it in range(5))).model)
    team = {"worker": done, "bad": broken, "dig": Specialist(agent, budget=ExecutionBudget(max_tool_calls=tool_calls))}
    return AgentGraph(team, plan(step("a"), step("extra", "dig", optional=True), *more), **options)


class TestAnOptionalStepThatUsesUpItsOwnBudget:
    async def test_the_answer_is_written_and_checked_without_it(self):
        writer, checked = Scripted(lambda turn: "answer"), []
        verifier = lambda ctx: checked.append(ctx.output) or Verdict(ok=True)  # noqa: E731
        graph = with_an_optional_step(
            step("b", "worker", "extra"), synthesizer=writer.model, verifier=verifier, wrap_up=True
        )
        result = await run_graph(graph, "go")

        assert dimension(result) == "tool_calls"
        assert [result.results.output] == checked == ["answer"]
        assert result.results.partial_results.keys() == {"a", "b"}
        assert len(writer.requests) == 1
        assert "Step 'extra' ran out of budget" in writer.shown()
        assert "went on without the optional step 'extra'" in result.error

    @pytest.mark.parametrize(
        ("more", "options", "reason"),
        [([step("b", "bad")], {}, "no such table"), ([], {"verifier": lambda ctx: Verdict(ok=False)}, "rejected")],
    )
    async def test_any_other_setback_still_leaves_no_answer(self, more, options, reason):
        result = await run_graph(with_an_optional_step(*more, **options), "go")
        assert dimension(result) == "tool_calls"
        assert result.results.output is None
        assert reason in result.error

    async def test_a_planner_that_lists_it_again_does_not_start_it_again(self):
        fixed = with_an_optional_step()
        graph = AgentGraph(fixed.specialists, lambda ctx: plan(*fixed.planner.steps, final=bool(ctx.inputs)))
        result = await run_graph(graph, "go")
        assert result.results.output == {"a": "done"}
        assert result.metadata.usage.tool_calls == 2

    async def test_a_step_in_its_place_does_not_write_again(self):
        paid = []
        pay = Tool(lambda: paid.append(1), name="pay", metadata={"effect": "write"})
        agent = Agent(turns(("pay", {}), ("pay", {"twice": True})).model, tools=[pay])
        plans = iter([plan(step("a", optional=True), final=False), plan(step("b", optional=True))])
        team = {"worker": Specialist(agent, budget=ExecutionBudget(max_tool_calls=1))}
        result = await run_graph(AgentGraph(team, lambda ctx: next(plans)), "go")
        assert result.metadata.usage_by_step["b"].tool_calls == len(paid) == 1

    async def test_its_id_cannot_hide_other_work(self):
        fixed = with_an_optional_step()
        graph = AgentGraph(
            fixed.specialists,
            lambda ctx: plan(step("extra")) if ctx.inputs else plan(*fixed.planner.steps, final=False),
        )
        result = await run_graph(graph, "go")
        assert result.results.output is None
        assert "Use a new id" in result.error

    async def test_the_handoff_says_when_a_resume_would_leave_it_out(self):
        result = await run_graph(with_an_optional_step(step("b", "worker", "extra")), "go")
        assert "start a new run" in result.handoff.other_limits[0]

    async def test_a_resume_with_more_room_finishes_it_and_writes_the_answer_again(self, store):
        runs = Chain(with_an_optional_step(synthesizer=lambda ctx: sorted(ctx.inputs)), store)
        first = await runs.run()
        assert first.results.output == ["a"]
        assert "Raise max_tool_calls in the budget of the specialist 'dig', from 2" in str(first.handoff)

        runs.graph = with_an_optional_step(tool_calls=9, synthesizer=lambda ctx: sorted(ctx.inputs))
        assert output(await runs.resume()) == ["a", "extra"]


class TestTheSuggestedBudget:
    @pytest.mark.only_in("sqlite")
    @pytest.mark.parametrize(
        "caps",
        [
            {"max_cost_usd": 0.5, "max_model_requests": 30, "max_tool_calls": 20, "max_total_tokens": 2_000},
            {"max_node_transitions": 5, "max_cost_usd": 1, "max_model_requests": 20},
        ],
    )
    async def test_one_resume_finishes_a_fixed_plan(self, store, caps):
        model = turns(("search", {"page": 1}))
        graph = fan(searcher(model.model, model_settings={"max_tokens": 10}), 60, max_concurrency=2, synthesizer=done)
        prices = {"scripted": PRICES["scripted"].model_copy(update={"input_mtok": 1, "output_mtok": 5_000})}
        first = await run_graph(graph, "go", store=store, budget=ExecutionBudget(**caps), prices=prices)
        suggested = first.handoff.suggested_budget

        second = await resume_graph(graph, first.metadata.run_id, store=store, budget=suggested)
        assert output(second) == "done"
        assert suggested.max_cost_usd < 2 * second.metadata.usage.cost_usd
        assert suggested.max_side_effects == ExecutionBudget().max_side_effects

    @virtual_clock
    @pytest.mark.parametrize("is_a_chain", [False, True])
    async def test_it_has_time_for_the_rest(self, is_a_chain):
        async def slow(ctx):
            await asyncio.sleep(10)

        steps = [step(f"s{n}", "worker", *[f"s{n - 1}"] * (n > 0 and is_a_chain)) for n in range(40)]
        graph = AgentGraph({"worker": slow}, plan(*steps), max_concurrency=4)
        result = await run_graph(graph, "go", budget=ExecutionBudget(max_duration_seconds=15))
        needed = 390 if is_a_chain else 90
        assert needed < result.handoff.suggested_budget.max_duration_seconds < 2 * needed

    @pytest.mark.only_in("sqlite")
    @pytest.mark.parametrize("caps", [{"max_node_transitions": 5, "max_cost_usd": 0.05}, {"max_cost_usd": 0}])
    async def test_it_has_room_for_models_that_have_not_been_asked_yet(self, store, provide, caps):
        model = provide(in_turn(Say("word " * 100))).model()
        reads, sums = (
            [step(f"{it}{n}", it, *[f"read{n}"] * (it == "sum")) for n in range(20)] for it in ("read", "sum")
        )
        runs = Chain(
            AgentGraph(
                {"read": lambda ctx: "word " * 2_000, "sum": Agent(model)}, plan(*reads, *sums), synthesizer=model
            ),
            store,
        )
        suggested = (await runs.run(**caps)).handoff.suggested_budget
        assert output(await runs.resume(**dict(suggested)))

    async def test_money_that_bought_no_tokens_does_not_price_the_synthesizer(self, provide):
        model = provide(in_turn(Say("hi"))).model()

        async def buy(ctx):
            async with current_run().spend("it", max_usd=1):
                return (await Agent(model).run("go")).output

        result = await run_graph(fan(buy, 18, max_concurrency=1, synthesizer=model), "go")
        assert result.handoff.suggested_budget.max_cost_usd == 20

    async def test_a_large_result_is_not_written_out_to_be_measured(self):
        written = []

        class Row(BaseModel):
            text: Annotated[str, PlainSerializer(lambda it: written.append(it) or it)]

        graph = fan(lambda ctx: [Row(text=f"{n:>100}") for n in range(5_000)], 2, synthesizer=turns().model)
        result = await run_graph(graph, "go", budget=ExecutionBudget(max_node_transitions=1, max_total_tokens=10))
        assert result.handoff.suggested_budget.max_total_tokens > 64_000
        assert len(written) < 20

    async def test_it_knows_what_steps_cost_in_earlier_runs(self, store):
        runs = Chain(fan(searcher(turns(("search", {"page": 1})).model), 30, max_concurrency=1), store)
        await runs.run(max_node_transitions=2)
        result = await runs.resume(max_node_transitions=0, max_tool_calls=1)
        assert result.handoff.suggested_budget.max_tool_calls >= 28

    async def test_the_handoff_names_a_guard_that_has_to_change(self):
        guards = LoopGuards(per_request_input_tokens_limit=100)
        result = await run_graph(Agent(turns().model), "word " * 800, guards=guards)
        assert result.handoff.suggested_budget == ExecutionBudget()
        assert "Raise per_request_input_tokens_limit in LoopGuards, to more than 1,000" in result.handoff.safe[0]


@virtual_clock
async def test_a_model_planner_is_told_what_is_left_and_what_its_steps_cost():
    plans = iter([plan(step("first"), final=False), plan(step("second"))])
    planner = Scripted(lambda turn: [("final_result", next(plans).model_dump())], input_tokens=1, output_tokens=1)
    graph = AgentGraph(
        {"worker": Agent(Scripted(lambda turn: "found", seconds=30).model)}, planner.model, synthesizer=done
    )
    budget = ExecutionBudget(max_cost_usd=1_000, max_total_tokens=90_000, max_duration_seconds=100)
    assert output(await run_graph(graph, "go", budget=budget, prices=PRICES))

    assert "$1,000.00, 90,000 tokens, 100 seconds" in planner.shown(0)
    assert "$999.978, 89,978 tokens, 70 seconds" in planner.shown(1)
    assert "Step 'first' used $0.02, 20 tokens, 30 seconds" in planner.shown(1)
    assert planner.requests[0][1].instructions == planner.requests[1][1].instructions


async def test_it_is_told_of_a_quota_that_has_less(store):
    planner = Scripted(lambda turn: [("final_result", plan(step("a")).model_dump())])
    await set_quota("acme", max_cost_usd=0.05, per="day", store=store)
    await run_graph(AgentGraph({"worker": done}, planner.model), "go", store=store, tenant="acme")
    assert "$0.05, 500,000 tokens" in planner.shown()
