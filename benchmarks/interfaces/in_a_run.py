"""What is done inside a run or a `budgeted` block. Each piece is a `Prepare`, and checks its own answer."""

import asyncio
import json
import multiprocessing
import socket
from collections import Counter
from functools import cache
from pathlib import Path

import httpx2
import openai

from agent_utilities import (
    AgentGraph,
    Gateway,
    Plan,
    Specialist,
    Step,
    StepContext,
    budgeted,
    current_run,
    detached,
    resume_graph,
    run_graph,
)
from benchmarks.gateway import serve
from benchmarks.interfaces.inputs import OPTIONS, SENTENCE, UNLIMITED, Prepare, output_of, over, speaker
from benchmarks.measuring import Work
from benchmarks.performance.ours import PRICES

_COMPLETION = {
    "id": "1",
    "object": "chat.completion",
    "created": 1,
    "model": "scripted",
    "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hello."}}],
    "usage": {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12},
}


async def agent_runs(size: int, store: Path) -> Work:
    agent = speaker()

    async def work() -> None:
        for _ in range(size):
            assert (await agent.run("go")).output

    return work


async def sdk_requests(size: int, store: Path) -> Work:
    client, messages = openai.AsyncOpenAI(api_key="none", base_url=_provider()), [{"role": "user", "content": SENTENCE}]

    async def work() -> None:
        async with client:
            for _ in range(size):
                assert (await client.chat.completions.create(model="scripted", messages=messages)).choices

    return work


@cache
def _provider() -> str:
    """Start a process that gives every request the same completion, and return its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reply = json.dumps(_COMPLETION).encode()
        multiprocessing.get_context("spawn").Process(target=serve, args=(listener, reply), daemon=True).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}/v1"


def in_a_block(prepare: Prepare) -> Prepare:
    async def prepare_in_a_block(size: int, store: Path) -> Work:
        bare = await prepare(size, store)

        async def work() -> None:
            async with budgeted(UNLIMITED, prices=PRICES) as run:
                await bare()
            assert (run.usage.model_requests, run.usage.estimated_cost_usd) == (size, 0)

        return work

    return prepare_in_a_block


async def detached_tasks(size: int, store: Path) -> Work:
    async def work() -> None:
        async with budgeted():
            for _ in range(size):
                with detached():
                    await asyncio.create_task(asyncio.sleep(0))

    return work


async def once(size: int, store: Path) -> Work:
    async def step(ctx: StepContext) -> int:
        return sum([await current_run().once(f"id-{n}", lambda: 1) for n in range(size)])

    return _run(step, size, store=store)


async def named_writes(size: int, store: Path) -> Work:
    async def send() -> int:
        return 1

    async def step(ctx: StepContext) -> int:
        return sum([await current_run().write(f"row-{n}", send) for n in range(size)])

    return _run(step, size, store=store)


async def retraced_writes(size: int, store: Path) -> Work:
    url, sent = "https://shop.example", []

    def answer(request: httpx2.Request) -> httpx2.Response:
        sent.append(request)
        return httpx2.Response(201)

    async def step(ctx: StepContext) -> int:
        for n in range(size):
            await current_run().http.post(f"{url}/orders", json={"n": n})
        return await current_run().ask("Is that all?", int)

    options = OPTIONS | {"store": store, "gateway": Gateway(write=[url], transport=httpx2.MockTransport(answer))}
    first = await run_graph(step, "go", **options)

    async def work() -> None:
        decisions = {it.id: ("answer", size) for it in first.handoff.pending}
        assert output_of(await resume_graph(step, first.metadata.run_id, decisions=decisions, **options)) == len(sent)

    return work


async def mapped_functions(size: int, store: Path) -> Work:
    async def add(ctx: StepContext) -> int:
        return ctx.item + 1

    return _run(over(list(range(size)), add), list(range(1, size + 1)), store=store)


async def mapped_agents(size: int, store: Path) -> Work:
    return _run(over([f"Page {n}. {SENTENCE}" for n in range(size)], speaker(1)), ["word "] * size)


async def steps_with_arguments_and_a_retry(size: int, store: Path) -> Work:
    tries: Counter[int] = Counter()

    async def flaky(ctx: StepContext, number: int) -> int:
        tries[number] += 1
        if tries[number] == 1:
            raise ConnectionError("Try again.")
        return number

    plan = Plan(steps=[Step(id=f"s{n}", specialist="flaky", args={"number": n}) for n in range(size)])
    graph = AgentGraph({"flaky": Specialist(flaky, retries=1)}, plan, max_concurrency=size)

    async def work() -> None:
        (await run_graph(graph, "go", **OPTIONS)).raise_for_outcome()
        assert tries.total() == 2 * size

    return work


async def condensing(size: int, store: Path) -> Work:
    findings = [{"page": n, "summary": SENTENCE * 25} for n in range(size)]
    graph = over(findings, speaker(), task="Sum it up.", needs=["list"])

    async def work() -> None:
        result = (await run_graph(graph, "go", **OPTIONS)).raise_for_outcome()
        assert bool(result.results.condensed_inputs) == (size > 1)

    return work


async def questions(size: int, store: Path) -> Work:
    async def ask(ctx: StepContext) -> int:
        return await current_run().ask(f"How many of item {ctx.item}?", int)

    graph = over(list(range(size)), ask)

    async def work() -> None:
        first = await run_graph(graph, "go", store=store, **OPTIONS)
        decisions = {it.id: ("answer", 1) for it in first.handoff.pending}
        second = await resume_graph(graph, first.metadata.run_id, store=store, decisions=decisions, **OPTIONS)
        assert output_of(second) == [1] * size

    return work


def _run(graph: object, answer: object, store: Path | None = None) -> Work:
    async def work() -> None:
        assert output_of(await run_graph(graph, "go", store=store, **OPTIONS)) == answer

    return work
