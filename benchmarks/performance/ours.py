"""The work, on this engine. Each piece checks its own answer."""

import asyncio
from pathlib import Path
from typing import Any

from pydantic_ai import Agent, ModelMessage, ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.function import AgentInfo, FunctionModel

from agent_utilities import AgentGraph, ExecutionBudget, Plan, Price, Step, StepContext, run_graph
from benchmarks.measuring import Work

PRICES = {"scripted": Price(input_mtok=2.5, output_mtok=10)}
LANES = 4


def lane_seconds(lane: int, step: int) -> float:
    return 0.1 if lane == step else 0.01


async def add_one(ctx: StepContext) -> int:
    return sum(ctx.inputs.values()) + 1


def chain(steps: int, *, times: int = 1, store: Path | None = None) -> Work:
    plan = Plan(steps=[Step(id=f"s{i}", specialist="add", task="", needs=[f"s{i - 1}"][:i]) for i in range(steps)])
    graph, budget = AgentGraph({"add": add_one}, plan), ExecutionBudget(max_node_transitions=steps)

    async def run() -> None:
        for _ in range(times):
            assert (await run_graph(graph, "go", budget=budget, store=store)).results.output == steps

    return run


def side_by_side(steps: int, *, times: int = 1) -> Work:
    plan = Plan(steps=[Step(id=f"s{i}", specialist="add", task="") for i in range(steps)])
    graph = AgentGraph({"add": add_one}, plan, max_concurrency=steps)
    budget = ExecutionBudget(max_node_transitions=steps)

    async def run() -> None:
        for _ in range(times):
            assert sum((await run_graph(graph, "go", budget=budget)).results.output.values()) == steps

    return run


def mapped(items: int, *, times: int = 1, at_once: int | None = None) -> Work:
    async def zeros(ctx: StepContext) -> list[int]:
        return [0] * items

    async def add(ctx: StepContext) -> int:
        return ctx.item + 1

    plan = Plan(steps=[Step(id="list", specialist="zeros"), Step(id="each", specialist="add", over="list")])
    graph = AgentGraph({"zeros": zeros, "add": add}, plan, **({"max_concurrency": at_once} if at_once else {}))
    budget = ExecutionBudget(max_node_transitions=items + 1)

    async def run() -> None:
        for _ in range(times):
            assert (await run_graph(graph, "go", budget=budget)).results.output == [1] * items

    return run


def lanes() -> Work:
    async def wait(ctx: StepContext) -> int:
        await asyncio.sleep(float(ctx.task))
        return sum(ctx.inputs.values()) + 1

    steps = [
        Step(id=f"{lane}.{i}", specialist="wait", task=str(lane_seconds(lane, i)), needs=[f"{lane}.{i - 1}"][:i])
        for lane in range(LANES)
        for i in range(LANES)
    ]
    graph = AgentGraph({"wait": wait}, Plan(steps=steps))

    async def run() -> None:
        assert sum((await run_graph(graph, "go")).results.output.values()) == len(steps)

    return run


async def search(page: int) -> str:
    return f"Page {page}: " + "nothing of note here. " * 10


def searcher(turns: int) -> Agent[None, str]:
    async def reply(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        turn = len(messages) // 2
        part = ToolCallPart("search", {"page": turn}) if turn < turns else TextPart("found")
        # With usage given, FunctionModel skips its own slow estimate, which would pad both sides of the ratio.
        return ModelResponse([part], usage=RequestUsage(input_tokens=100 + 80 * turn, output_tokens=20))

    return Agent(FunctionModel(reply, model_name="scripted"), name="searcher", tools=[search])


def tool_loops(turns: int) -> tuple[Work, Work]:
    """One agent, governed and bare."""
    agent = searcher(turns)

    async def governed() -> None:
        result = await run_graph(agent, "go", prices=PRICES)
        assert (result.results.output, result.metadata.usage.tool_calls) == ("found", turns)

    async def bare() -> None:
        result = await agent.run("go")
        assert (result.output, result.usage.tool_calls) == ("found", turns)

    return governed, bare


class _EmptyHooks(AbstractCapability[None]):
    """What pydantic-ai charges for the hooks that governing needs."""

    async def prepare_model_request(self, ctx: Any, request_context: Any) -> Any:
        return request_context

    async def after_model_request(self, ctx: Any, *, request_context: Any, response: Any) -> Any:
        return response

    async def wrap_tool_execute(self, ctx: Any, *, call: Any, tool_def: Any, args: Any, handler: Any) -> Any:
        return await handler(args)


def tool_loops_with_empty_hooks(turns: int) -> tuple[Work, Work]:
    agent = searcher(turns)
    return lambda: agent.run("go", capabilities=[_EmptyHooks()]), lambda: agent.run("go")
