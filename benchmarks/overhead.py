"""What governing costs in CPU, as ratios measured side by side. Prints reports/performance.md."""

import asyncio
import gc
import os
import platform
import statistics
import time
from collections.abc import Awaitable, Callable
from importlib.metadata import version

import pydantic_ai
from pydantic_ai import Agent, ModelMessage, ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

from agent_utilities import AgentGraph, ExecutionBudget, Plan, Price, Step, StepContext, run_graph

TURNS = 30
ROUNDS = 201
PRICES = {"scripted": Price(input_mtok=2.5, output_mtok=10)}

Work = Callable[[], Awaitable[None]]


async def reply(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    turn = len(messages) // 2
    part = ToolCallPart("search", {"page": turn}) if turn < TURNS else TextPart("found")
    # With usage given, FunctionModel skips its own slow estimate, which would pad both sides of the ratio.
    return ModelResponse([part], usage=RequestUsage(input_tokens=100 + 80 * turn, output_tokens=20))


async def search(page: int) -> str:
    return f"Page {page}: " + "nothing of note here. " * 10


def tool_loops() -> tuple[Work, Work]:
    agent = Agent(FunctionModel(reply, model_name="scripted"), name="searcher", tools=[search])

    async def governed() -> None:
        result = await run_graph(agent, "go", prices=PRICES)
        assert (result.results.output, result.metadata.usage.tool_calls) == ("found", TURNS)

    async def bare() -> None:
        result = await agent.run("go")
        assert (result.output, result.usage.tool_calls) == ("found", TURNS)

    return governed, bare


def steps(count: int, *, chained: bool, times: int) -> Work:
    async def nothing(ctx: StepContext) -> None:
        pass

    plan = Plan(
        steps=[
            Step(id=f"s{i}", specialist="nothing", task="", needs=[f"s{i - 1}"] if chained and i else [])
            for i in range(count)
        ]
    )
    graph = AgentGraph({"nothing": nothing}, plan)

    async def run() -> None:
        for _ in range(times):
            result = await run_graph(graph, "go", budget=ExecutionBudget(max_node_transitions=count))
            assert len(result.results.partial_results) == count

    return run


async def cpu_seconds(work: Work) -> float:
    gc.collect()
    started = time.process_time()
    await work()
    return time.process_time() - started


async def row(title: str, work: Work, baseline: Work, *, units: int, target: float) -> str:
    await work(), await baseline()  # Warm up.
    pairs = [(await cpu_seconds(work), await cpu_seconds(baseline)) for _ in range(ROUNDS)]
    low, ratio, high = statistics.quantiles([ours / theirs for ours, theirs in pairs], n=4)
    ours, theirs = (statistics.median(side) / units * 1e6 for side in zip(*pairs, strict=True))
    return f"| {title} | {ours:,.0f} µs | {theirs:,.0f} µs | **{ratio:.2f}** | {low:.2f} to {high:.2f} | {target:.2f} |"


async def main() -> None:
    pydantic_ai.BANNER_ENABLED = False
    rows = [
        await row(
            f"A turn of a {TURNS}-turn tool loop, against bare pydantic-ai", *tool_loops(), units=TURNS, target=1.15
        )
    ]
    for shape, chained in (("in a chain", True), ("side by side", False)):
        long, short = steps(2_000, chained=chained, times=1), steps(200, chained=chained, times=10)
        rows.append(await row(f"A step of 2,000 {shape}, against one of 200", long, short, units=2_000, target=1.2))
    table = "\n".join(rows)
    print(f"""\
# Performance

| Work | CPU | Baseline | Ratio | Middle half of the ratios | Target |
|---|---|---|---|---|---|
{table}

## Method

```sh
python benchmarks/overhead.py > reports/performance.md
```

Each row runs its work and its baseline in turn, {ROUNDS} times, in one process. CPU and Baseline are medians of process
CPU time, and Ratio is the median over the pairs, which cancels drift in the machine's speed.

The tool loop runs one agent on an in-process model, with the default budget and guards and a price to
meter. No SDK runs, so governing is a larger share here than with a provider. Steps are functions that do nothing.

Measured on {os.cpu_count()} cores ({platform.machine()}, {platform.system()}), Python {platform.python_version()}, \
pydantic-ai {version("pydantic-ai-slim")}.""")


if __name__ == "__main__":
    asyncio.run(main())
