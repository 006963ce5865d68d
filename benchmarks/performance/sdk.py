"""A tool loop through the OpenAI SDK, with the provider in another process so that its CPU is not counted."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agent_utilities import run_graph
from benchmarks.measuring import Work
from benchmarks.performance.ours import search


@contextmanager
def provider() -> Iterator[str]:
    """Start a provider whose model calls `search` as many times as its prompt says, and give its URL."""
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    process = processes.Process(target=_serve, args=(theirs,))
    process.start()
    try:
        yield ours.recv()
    finally:
        ours.close()
        process.join()


def _serve(parent: Connection) -> None:
    from tests.provider import Provider, Say, Seen  # With other SDKs, which the measured process should not hold.

    def script(seen: Seen) -> Say:
        server.requests.clear()  # It would take so many for a runaway.
        prompt, *turns = seen.body["messages"]
        page = len(turns) // 2
        return Say(calls=[("search", {"page": page})]) if page < int(prompt["content"]) else Say("found")

    server = Provider(script)
    parent.send(server.url)
    parent.poll(None)


def tool_loops(url: str, calls: int, *, times: int = 1, store: Path | None = None) -> tuple[Work, Work]:
    """One agent, governed and bare. Its runs are made one after another."""
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
    agent = Agent(model, name="searcher", tools=[search])

    async def governed() -> None:
        for _ in range(times):
            result = await run_graph(agent, str(calls), store=store)
            assert (result.results.output, result.metadata.usage.tool_calls) == ("found", calls)

    async def bare() -> None:
        for _ in range(times):
            result = await agent.run(str(calls))
            assert (result.output, result.usage.tool_calls) == ("found", calls)

    return governed, bare
