"""Runs that are streamed, followed or served. Each piece is a `Prepare`, and checks its own answer."""

import asyncio
import json
from collections.abc import AsyncIterable
from pathlib import Path
from typing import Any

import httpx2
from fastapi import FastAPI, Request, Response
from pydantic_ai.capabilities import ProcessEventStream
from pydantic_ai.ui.ag_ui import AGUIAdapter
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from agent_utilities import Setup, StepContext, cancel_run, follow_run, run_graph, start_graph, stream_graph
from agent_utilities.service import create_app
from benchmarks.interfaces.inputs import OPTIONS, Prepare, chain, output_of, speaker
from benchmarks.measuring import Work

_ADAPTERS = {"vercel": VercelAIAdapter, "ag-ui": AGUIAdapter}
_CHATS = {
    "vercel": {
        "id": "chat",
        "trigger": "submit-message",
        "messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "go"}]}],
    },
    "ag-ui": {"threadId": "chat", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "go"}]},
}


async def unwatched_steps(size: int, store: Path) -> Work:
    graph = chain(size)
    return lambda: run_graph(graph, "go", **OPTIONS)


async def streamed_steps(size: int, store: Path) -> Work:
    graph = chain(size)

    async def work() -> None:
        assert output_of([it async for it in stream_graph(graph, "go", **OPTIONS)][-1].result) == size

    return work


async def streamed_text(size: int, store: Path) -> Work:
    agent = speaker(size)

    async def work() -> None:
        assert "".join([it async for it in stream_graph(agent, "go", **OPTIONS).text()]) == "word " * size

    return work


async def bare_streamed_text(size: int, store: Path) -> Work:
    agent = speaker(size)

    async def read(ctx: object, events: AsyncIterable[object]) -> None:
        async for _ in events:
            pass

    async def work() -> None:
        assert (await agent.run("go", capabilities=[ProcessEventStream(read)])).output == "word " * size

    return work


async def followed_steps(size: int, store: Path) -> Work:
    graph = chain(size)

    async def work() -> None:
        assert await _follow(await start_graph(graph, "go", store=store, **OPTIONS), store) == size

    return work


async def followed_runs(size: int, store: Path) -> Work:
    agent = speaker()

    async def start_and_follow() -> None:
        assert await _follow(await start_graph(agent, "go", store=store, **OPTIONS), store)

    return lambda: asyncio.gather(*(start_and_follow() for _ in range(size)))


async def followers(size: int, store: Path) -> Work:
    graph = chain(10)

    async def work() -> None:
        run_id = await start_graph(graph, "go", store=store, **OPTIONS)
        assert await asyncio.gather(*(_follow(run_id, store) for _ in range(size))) == [10] * size

    return work


async def following_an_ended_run(size: int, store: Path) -> Work:
    await _follow(run_id := await start_graph(chain(size), "go", store=store, **OPTIONS), store)
    return lambda: _follow(run_id, store)


async def _follow(run_id: str, store: Path) -> Any:
    return output_of([event async for _, event in follow_run(run_id, store=store)][-1].result)


async def cancelling(size: int, store: Path) -> Work:
    is_at_the_last = asyncio.Event()

    async def hang(ctx: StepContext) -> None:
        is_at_the_last.set()
        await asyncio.Future()

    run_id = await start_graph(chain(size + 1, hang), "go", store=store, **OPTIONS)
    await is_at_the_last.wait()

    async def work() -> None:
        assert len((await cancel_run(run_id, store=store)).results.partial_results) == size

    return work


async def served_steps(size: int, store: Path) -> Work:
    client = await _client_of(create_app(Setup(chain(size), **OPTIONS), store=store))

    async def work() -> None:
        assert (await client.post("/invocations", json={"prompt": "go"})).json()["results"]["output"] == size

    return work


async def served_events(size: int, store: Path) -> Work:
    client = await _client_of(create_app(Setup(chain(size), **OPTIONS), store=store))

    async def work() -> None:
        answer = await client.post("/invocations", json={"prompt": "go", "stream": True})
        assert json.loads(answer.text.rpartition("data: ")[2])["result"]["results"]["output"] == size

    return work


async def served_runs(size: int, store: Path) -> Work:
    client = await _client_of(create_app(Setup(speaker(), **OPTIONS), store=store))

    async def work() -> None:
        answers = await asyncio.gather(*(client.post("/invocations", json={"prompt": "go"}) for _ in range(size)))
        assert all(it.json()["results"]["output"] for it in answers)

    return work


def front_end(protocol: str) -> Prepare:
    async def prepare(size: int, store: Path) -> Work:
        return await _chat(create_app(Setup(speaker(size), **OPTIONS), store=store), protocol, size)

    return prepare


def bare_front_end(protocol: str) -> Prepare:
    async def prepare(size: int, store: Path) -> Work:
        app, agent = FastAPI(), speaker(size)

        @app.post(f"/chat/{protocol}")
        async def chat(request: Request) -> Response:
            return await _ADAPTERS[protocol].dispatch_request(request, agent=agent)

        return await _chat(app, protocol, size)

    return prepare


async def _chat(app: FastAPI, protocol: str, words: int) -> Work:
    client = await _client_of(app)

    async def work() -> None:
        assert (await client.post(f"/chat/{protocol}", json=_CHATS[protocol])).text.count("word ") == words

    return work


async def _client_of(app: FastAPI) -> httpx2.AsyncClient:
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")
    await client.get("/nowhere")  # An app builds its routes and its middleware on its first request.
    return client
