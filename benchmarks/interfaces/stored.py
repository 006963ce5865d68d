"""What is done with a store: resumes, chats, lists and quotas. Each piece is a `Prepare`, and checks its own answer."""

import asyncio
import json
import shutil
from pathlib import Path
from typing import Any

from pydantic_ai import ModelMessage, ModelRequest, ModelResponse, TextPart
from typer.testing import CliRunner

from agent_utilities import (
    adjust_quota,
    list_runs,
    load_conversation,
    resume_graph,
    run_graph,
    set_quota,
)
from agent_utilities.cli.app import app
from benchmarks.interfaces.inputs import OPTIONS, SENTENCE, UNLIMITED, chain, fill, output_of, speaker
from benchmarks.measuring import Work
from benchmarks.performance.ours import searcher

_chats: dict[int, Path] = {}


async def steps(size: int, store: Path) -> Work:
    graph = chain(size)

    async def work() -> None:
        assert output_of(await run_graph(graph, "go", store=store, **OPTIONS)) == size

    return work


async def resume_of_steps(size: int, store: Path) -> Work:
    return await _resume(chain(size), size, store, max_node_transitions=size - 1)


async def resume_of_a_tool_loop(size: int, store: Path) -> Work:
    return await _resume(searcher(size), "found", store, max_tool_calls=size - 1)


async def _resume(graph: object, answer: object, store: Path, **caps: int) -> Work:
    first = await run_graph(graph, "go", store=store, **OPTIONS | {"budget": UNLIMITED.model_copy(update=caps)})
    assert first.metadata.outcome == "budget_exceeded"

    async def work() -> None:
        assert output_of(await resume_graph(graph, first.metadata.run_id, store=store, **OPTIONS)) == answer

    return work


async def chat_turn(size: int, store: Path) -> Work:
    agent = speaker()
    await _chat(store, size)

    async def work() -> None:
        assert output_of(await run_graph(agent, SENTENCE, store=store, conversation_id="chat", **OPTIONS))

    return work


async def bare_chat_turn(size: int, store: Path) -> Work:
    agent, history = speaker(), list[ModelMessage]()
    for _ in range(size):
        history += [ModelRequest.user_text_prompt(SENTENCE), ModelResponse([TextPart("word " * 20)])]
    return lambda: agent.run(SENTENCE, message_history=history)


async def reading_a_chat(size: int, store: Path) -> Work:
    agent = speaker()
    await _chat(store, size)

    async def work() -> None:
        assert len(await load_conversation(agent, "chat", store=store, limit=size)) == size

    return work


async def _chat(store: Path, turns: int) -> None:
    if turns not in _chats:
        _chats[turns], agent = store.with_name(f"chat-{turns}.db"), speaker()
        for _ in range(turns):
            await run_graph(agent, SENTENCE, store=_chats[turns], conversation_id="chat", **OPTIONS)
    shutil.copy(_chats[turns], store)


async def listing_by_label(size: int, store: Path) -> Work:
    await fill(store, size * 10)

    async def work() -> None:
        assert len(await list_runs(store=store, labels={"team": "1"}, limit=size)) == size

    return work


async def listing_what_waits(size: int, store: Path) -> Work:
    await fill(store, size * 10)

    async def work() -> None:
        assert sum(len(it.pending) for it in await list_runs(store=store, outcome="needs_review", limit=size)) == size

    return work


async def statistics(size: int, store: Path) -> Work:
    await fill(store, size)

    async def work() -> None:
        assert (await _runs("stats", "--store", str(store)))["runs"] == size

    return work


async def pruning(size: int, store: Path) -> Work:
    await fill(store, size)

    async def work() -> None:
        pruned = await _runs("prune", "--older-than", "0s", "--store", str(store))
        assert len(pruned["deleted"]) + len(pruned["kept"]) == size

    return work


async def _runs(*words: str) -> Any:
    return json.loads((await asyncio.to_thread(CliRunner().invoke, app, ["runs", *words, "--json"])).stdout)


async def adjustments(size: int, store: Path) -> Work:
    await set_quota("acme", max_cost_usd=1_000, per="month", store=store)

    async def work() -> None:
        for _ in range(size):
            quota = await adjust_quota("acme", total_tokens=1, reason="A correction.", store=store)
        assert quota.total_tokens == size

    return work


async def tenants_of_the_default_quota(size: int, store: Path) -> Work:
    agent = speaker()
    await set_quota("*", max_cost_usd=1_000, per="month", store=store)

    async def work() -> None:
        runs = (run_graph(agent, "go", store=store, tenant=f"tenant-{n}", **OPTIONS) for n in range(size))
        assert all(map(output_of, await asyncio.gather(*runs)))

    return work


async def runs_at_once(size: int, store: Path) -> Work:
    agent = speaker()

    async def work() -> None:
        runs = (run_graph(agent, "go", store=store, **OPTIONS) for _ in range(size))
        assert all(map(output_of, await asyncio.gather(*runs)))

    return work
