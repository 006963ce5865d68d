"""Many runs in one process: how late they return from their deadlines, and what they leave in memory."""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import psutil
from pydantic_ai import Agent
from pydantic_ai.models.function import FunctionModel

from agent_utilities import AgentGraph, ExecutionBudget, Gateway, Plan, Step, StepContext, current_run, run_graph
from benchmarks.measuring import Work
from benchmarks.performance.ours import PRICES, searcher

CONCURRENT, ARRIVAL_SECONDS, DEADLINE_SECONDS = 1_000, 10, 15
RUNS, AT_A_TIME, READ_EVERY = 10_000, 20, 2_000


async def _wait(*_: object) -> Any:
    await asyncio.Future()


async def _waiting_function(ctx: StepContext) -> None:
    await _wait()


_WAITING_AGENT = Agent(FunctionModel(_wait, model_name="scripted"), name="waiter")


async def deadlines(store: Path) -> AsyncIterator[tuple[str, list[float]]]:
    """For each kind of load, by how much each run was late."""
    budget = ExecutionBudget(max_duration_seconds=DEADLINE_SECONDS)

    async def governed(worker: Any = _WAITING_AGENT, store: Path | None = None) -> None:
        metadata = (await run_graph(worker, "go", budget=budget, prices=PRICES, store=store)).metadata
        assert (metadata.budget_dimension, metadata.usage.node_transitions) == ("duration", 1)

    async def bare() -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(_WAITING_AGENT.run("go"), DEADLINE_SECONDS)

    for when, seconds in ((f"over {ARRIVAL_SECONDS} s", ARRIVAL_SECONDS), ("all at once", 0)):
        yield f"Function steps, started {when}", await _lateness(partial(governed, _waiting_function), seconds)
        yield f"Agents, started {when}", await _lateness(governed, seconds)
        gc.disable()
        yield "... with the garbage collector off", await _lateness(governed, seconds)
        gc.enable()
        yield "... with a SQLite store", await _lateness(partial(governed, store=store), seconds)
        yield "... on bare pydantic-ai, under `asyncio.wait_for`", await _lateness(bare, seconds)


async def _lateness(run: Work, arrival_seconds: float) -> list[float]:
    """By the caller's own clock, from just before its call."""

    async def one(number: int) -> float:
        await asyncio.sleep(arrival_seconds * number / CONCURRENT)
        due = time.monotonic() + DEADLINE_SECONDS
        await run()
        return time.monotonic() - due

    gc.collect()
    return await asyncio.gather(*map(one, range(CONCURRENT)))


@dataclass(frozen=True)
class Memory:
    runs: int
    resident_bytes: int
    objects: int


async def memory(store: Path) -> list[Memory]:
    """Each run has an agent with a tool, a write, a `spend` block and a store. They end in four ways, in turn."""

    async def export(ctx: StepContext) -> None:
        async with current_run().spend("export", max_usd=0.01):
            await current_run().http.post("https://api.example.test/exports", json=ctx.query)
        if ctx.query.endswith("fails"):
            raise RuntimeError(ctx.query)
        if ctx.query.endswith("hangs"):
            ctx.deps.set()
            await asyncio.Event().wait()

    steps = [Step(id="a", specialist="search", task=""), Step(id="b", specialist="export", task="", needs=["a"])]
    graph = AgentGraph({"search": searcher(1), "export": export}, Plan(steps=steps))
    gateway = Gateway(
        write=["https://api.example.test"], transport=httpx2.MockTransport(lambda _: httpx2.Response(201))
    )

    async def one(number: int) -> None:
        ending, hanging = ("ok", "budget_exceeded", "fails", "hangs")[number % 4], asyncio.Event()
        budget = ExecutionBudget(max_side_effects=int(ending != "budget_exceeded"))
        options = {"budget": budget, "prices": PRICES, "gateway": gateway, "store": store, "deps": hanging}
        run = asyncio.create_task(run_graph(graph, f"{number} {ending}", **options))
        if ending == "hangs":
            await hanging.wait()
            run.cancel()
        await asyncio.wait([run])
        assert run.cancelled() or run.result().metadata.outcome == ending.replace("fails", "error")

    logging.getLogger("agent_utilities").setLevel(logging.ERROR)
    readings = []
    for done in range(AT_A_TIME, RUNS + 1, AT_A_TIME):
        await asyncio.gather(*map(one, range(done - AT_A_TIME, done)))
        if done % READ_EVERY == 0 or done == READ_EVERY // 2:
            gc.collect()
            readings.append(Memory(done, psutil.Process().memory_info().rss, len(gc.get_objects())))
    return readings
