"""A tool's own `max_calls` and `cost_usd`."""

import asyncio
from decimal import Decimal

import pytest
from pydantic_ai import Agent, CallDeferred, ModelRetry, Tool
from pydantic_ai.capabilities import HandleDeferredToolCalls

from agent_utilities import AgentGraph, ConfigurationError, ExecutionBudget, Gateway, run_graph
from tests.helpers import Chain, Scripted, dimension, fan, in_turn, output, plan, statuses, step, turns
from tests.metering.test_raw_clients import CHAT, gpt
from tests.provider import Say

pytestmark = pytest.mark.anyio


def search_tool(pages, *, requires_approval=False, **metadata):
    async def search(page: int) -> str:
        pages.append(page)
        await asyncio.sleep(0)
        if page < 0:
            raise ModelRetry("There is no such page.")
        return "found"

    return Tool(search, metadata=metadata, requires_approval=requires_approval)


def calls(*pages):
    return [("search", {"page": it}) for it in pages]


@pytest.mark.parametrize("effect", ["read", "write"])
async def test_a_tool_that_is_used_up_says_so_and_the_run_goes_on(effect):
    pages, model = [], turns(calls(1), calls(2, 3, 4), calls(5))
    tool = search_tool(pages, max_calls=2, cost_usd=0.25, effect=effect)
    result = await run_graph(Agent(model.model, tools=[tool]), "go")
    assert output(result) == "answer"
    assert pages == [1, 2]
    assert statuses(result) == ["ok", "ok", "denied", "denied", "denied"]
    assert "'search' is used up" in model.shown()
    assert (result.metadata.usage.cost_usd, result.metadata.usage.estimated_cost_usd) == (Decimal("0.5"), 0)


async def test_the_limit_is_for_all_of_a_runs_steps_and_for_no_other_run():
    pages = []
    graph = fan(Agent(turns(calls(1)).model, tools=[search_tool(pages, max_calls=3)]), 8)
    for _ in range(2):
        assert output(await run_graph(graph, "go"))
    assert len(pages) == 6


async def test_a_call_that_fails_is_charged_and_a_malformed_one_is_not():
    agent = Agent(turns(calls("one"), calls(-1)).model, tools=[search_tool([], cost_usd=1, max_calls=1)], retries=3)
    usage = (await run_graph(agent, "go")).metadata.usage
    assert usage.cost_usd == usage.estimated_cost_usd == 1


async def test_a_price_that_does_not_fit_stops_the_run_and_a_resume_pays_only_for_the_rest(store):
    pages = []
    runs = Chain(Agent(turns(calls(1, 2, 3)).model, tools=[search_tool(pages, cost_usd=1)]), store)
    assert dimension(await runs.run(max_cost_usd=2.5)) == "cost_usd"
    assert len(pages) == 2
    assert (await runs.resume()).metadata.total_usage.cost_usd == len(pages) == 3


async def test_a_model_request_inside_a_priced_tool_does_not_wait_for_the_tools_own_hold():
    inner = Agent(turns().model)

    async def search(page: int) -> str:
        return (await inner.run("go")).output

    agent = Agent(turns(calls(1)).model, tools=[Tool(search, metadata={"cost_usd": 1})])
    assert output(await run_graph(agent, "go", budget=ExecutionBudget(max_cost_usd=1, max_duration_seconds=5)))


@pytest.mark.parametrize("limits", [{"max_calls": 1}, {"cost_usd": 6}])
async def test_a_write_that_is_answered_from_the_record_needs_no_call_and_no_money(limits):
    pages, answers = [], iter([None, "paid"])

    def script(turn):
        return calls(1) if turn == 0 else next(answers).upper()  # The first answer fails its step.

    agent = Agent(Scripted(script).model, tools=[search_tool(pages, effect="write", **limits)])
    result = await run_graph(AgentGraph({"worker": agent}, lambda ctx: plan(step("a"))), "go")
    assert output(result) == "PAID"
    assert (pages, statuses(result)) == ([1], ["ok", "replayed"])


async def test_a_tools_price_does_not_stand_in_for_a_models(provide):
    provider = provide(in_turn(Say("hi")))

    def search(page: int) -> str:
        return gpt(provider).chat.completions.create(**CHAT | {"model": "house"}).id

    result = await run_graph(Agent(turns(calls(1)).model, tools=[Tool(search, metadata={"cost_usd": 0.01})]), "go")
    assert "no known price" in result.error
    assert provider.requests == []


async def test_a_call_whose_result_comes_from_outside_is_counted_and_charged():
    def search(page: int) -> str:
        raise CallDeferred

    def answer(ctx, requests):
        return requests.build_results(calls={it.tool_call_id: "found" for it in requests.calls})

    tool, model = Tool(search, metadata={"max_calls": 2, "cost_usd": 1}), turns(*calls(1, 2, 3)).model
    result = await run_graph(Agent(model, tools=[tool], capabilities=[HandleDeferredToolCalls(answer)]), "go")
    assert (result.metadata.usage.cost_usd, statuses(result)[-1]) == (2, "denied")


async def test_nobody_is_asked_to_approve_a_tool_that_is_used_up():
    asked, tool = [], search_tool([], requires_approval=True, max_calls=1, cost_usd=2)
    gateway = Gateway(approver=lambda request: asked.append(request) or True)
    result = await run_graph(Agent(turns(calls(1), calls(2)).model, tools=[tool]), "go", gateway=gateway)
    assert statuses(result) == ["ok", "denied"]
    assert len(asked) == 1


@pytest.mark.parametrize(
    "metadata", [{"max_calls": -1}, {"max_calls": True}, {"cost_usd": "cheap"}, {"cost_usd": float("nan")}]
)
async def test_a_bad_limit_is_refused_before_the_run(metadata):
    with pytest.raises(ConfigurationError, match=f"Tool 'search': in its metadata, {next(iter(metadata))}="):
        await run_graph(Agent(turns().model, tools=[search_tool([], **metadata)]), "go")
