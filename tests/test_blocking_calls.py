"""Blocking calls that share a graph and its clients: in turn, from threads and inside one another."""

import asyncio
import contextvars
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from agent_utilities import ExecutionBudget, Gateway, budgeted, current_run, run_graph, run_graph_sync
from tests.helpers import Scripted, dimension, done, output
from tests.provider import Say

BUDGET = ExecutionBudget(max_duration_seconds=20)


def model_of(provider, client):
    if client == "openai":
        own = AsyncOpenAI(base_url=f"{provider.url}/v1", api_key="none")
        return OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=own))
    if client == "anthropic":
        own = AsyncAnthropic(base_url=provider.url, api_key="none")
        return AnthropicModel("claude-sonnet-4-5", provider=AnthropicProvider(anthropic_client=own))
    return provider.model()


def in_threads(call, count):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda _: call(), range(count)))


async def its_loop(ctx):
    return id(asyncio.get_running_loop())


@pytest.mark.parametrize("client", ["openai", "anthropic", "the provider's"])
def test_threads_share_a_client(provide, client):
    provider = provide(lambda seen: Say("hi"))
    agent = Agent(model_of(provider, client))
    results = in_threads(lambda: run_graph_sync(agent, "go", budget=BUDGET), 12)
    assert [output(it) for it in results] == ["hi"] * 12
    assert sum(it.metadata.usage.model_requests for it in results) == len(provider.requests) == 12


def test_a_client_serves_blocking_calls_and_the_callers_own_loops_by_turns(provide):
    provider = provide(lambda seen: Say("hi"))
    agent = Agent(model_of(provider, "openai"))
    asyncio.run(agent.run("go"))
    for _ in range(2):
        assert output(run_graph_sync(agent, "go", budget=BUDGET)) == "hi"
        assert output(asyncio.run(run_graph(agent, "go", budget=BUDGET))) == "hi"
        assert asyncio.run(agent.run("go")).output == "hi"
    assert len(provider.requests) == 7
    asyncio.run(agent.model.client.close())


def test_any_async_client_serves_calls_in_turn_from_any_thread():
    requests, tasks = asyncio.Queue(), []

    async def serve():
        while answer := await requests.get():
            answer.set_result("served")

    async def ask(ctx):
        tasks[:] = tasks or [asyncio.create_task(serve())]
        requests.put_nowait(answer := ctx.deps and asyncio.Future())
        return await (answer or tasks[0])

    def call(deps=True):
        return output(run_graph_sync(ask, "go", deps=deps, budget=BUDGET))

    assert [call(), *in_threads(call, 1), call()] == ["served"] * 3
    with budgeted():
        assert call() == "served"
    call(deps=None)


def test_blocks_in_turn_await_their_approver_on_one_loop():
    loops = []

    async def approve(request):
        loops.append(asyncio.get_running_loop())
        return True

    for _ in range(2):
        with budgeted(gateway=Gateway(approver=approve)):
            current_run().approve("mail")
    assert loops[0] is loops[1]


def test_threads_share_an_agents_limit_on_concurrency():
    agent = Agent(Scripted(lambda turn: "answer", seconds=0.02).model, max_concurrency=1)
    assert in_threads(lambda: output(run_graph_sync(agent, "go", budget=BUDGET)), 3) == ["answer"] * 3


def test_a_call_runs_in_its_callers_thread_and_context():
    user, database = contextvars.ContextVar("user"), sqlite3.connect(":memory:")

    async def look_up(ctx):
        [(name,)] = database.execute("select ?", [user.get()])
        user.set("changed")
        return name

    for name in ("ada", "bo"):
        user.set(name)
        assert output(run_graph_sync(look_up, "go")) == user.get() == name
    database.close()


def test_a_step_that_blocks_its_loop_holds_up_no_other_call():
    async def waits_for_another_call(ctx):
        return in_threads(lambda: output(run_graph_sync(done, "go")), 1)

    assert output(run_graph_sync(waits_for_another_call, "go")) == ["done"]


def test_what_a_call_left_behind_goes_on_and_cannot_hold_up_the_next(test_is_over):
    is_blocking = threading.Event()

    async def stubborn(ctx):
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            await asyncio.sleep(0.3)
            is_blocking.set()
            test_is_over.wait(30)

    assert dimension(run_graph_sync(stubborn, "go", budget=ExecutionBudget(max_duration_seconds=0.2))) == "duration"
    assert is_blocking.wait(20)
    assert output(run_graph_sync(done, "go", budget=BUDGET)) == "done"


def test_ctrl_c_cancels_a_call_and_keeps_its_loop():
    unwound = []

    async def interrupted(ctx):
        try:
            signal.raise_signal(signal.SIGINT)
            await asyncio.sleep(60)
        finally:
            unwound.append(await its_loop(ctx))

    with pytest.raises(KeyboardInterrupt):
        run_graph_sync(interrupted, "go")
    assert unwound == [output(run_graph_sync(its_loop, "go"))]


def test_a_call_that_is_broken_off_does_not_go_on_in_the_next():
    was_cancelled = threading.Event()

    async def broken_off(ctx):
        asyncio.get_running_loop().call_soon(lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
        try:
            await asyncio.sleep(60)
        finally:
            was_cancelled.set()

    with pytest.raises(KeyboardInterrupt):
        run_graph_sync(broken_off, "go")
    assert was_cancelled.wait(20)
    assert output(run_graph_sync(done, "go")) == "done"
