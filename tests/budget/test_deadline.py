"""The deadline, cancellation, and getting out of a run."""

import asyncio
import subprocess
import sys
import textwrap
import threading
from contextlib import suppress

import anyio
import pytest
from pydantic_ai import Agent, Tool

from agent_utilities import ConfigurationError, ExecutionBudget, current_run, run_graph, run_graph_sync
from tests.clock import now, virtual_clock
from tests.helpers import (
    PRICES,
    Scripted,
    calls_then_answers,
    chain,
    dimension,
    done,
    fan,
    in_turn,
    output,
    statuses,
    turns,
)
from tests.provider import Say

pytestmark = pytest.mark.anyio


def seconds(limit):
    return ExecutionBudget(max_duration_seconds=limit)


async def ignore_cancellation(ctx=None) -> str:
    for _ in range(3):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(700)
    return "late"


@virtual_clock
@pytest.mark.parametrize("where", ["step", "tool"])
async def test_the_run_returns_within_100_ms_though_cancellation_is_ignored(where):
    async def stubborn() -> str:
        return await ignore_cancellation()

    agent = Agent(calls_then_answers(("stubborn", {})).model, tools=[stubborn])
    started = now()
    result = await run_graph(
        chain(a=done, b=agent if where == "tool" else ignore_cancellation), "go", budget=seconds(600)
    )
    assert 600 <= now() - started < 600.1
    before = result.model_dump_json()
    assert dimension(result) == "duration"
    assert result.results.partial_results == {"a": "done"}
    assert statuses(result) == (["timeout"] if where == "tool" else [])
    await asyncio.sleep(3_000)
    assert result.model_dump_json() == before


@pytest.mark.parametrize("where", ["step", "tool"])
async def test_the_run_returns_while_a_thread_still_blocks(where, test_is_over):
    woke = []

    def block() -> None:
        test_is_over.wait(30)
        woke.append(True)

    agent = Agent(calls_then_answers(("block", {})).model, tools=[block])
    result = await run_graph(agent if where == "tool" else lambda ctx: block(), "go", budget=seconds(0.5))
    assert dimension(result) == "duration"
    assert woke == []


@virtual_clock
async def test_the_deadline_covers_waiting_for_a_hold_and_charges_the_call_in_flight():
    scripted = Scripted(lambda turn: "answer", seconds=100)
    budget = ExecutionBudget(max_cost_usd=2, max_duration_seconds=5)
    result = await run_graph(fan(Agent(scripted.model), 3), "go", budget=budget, prices=PRICES)
    usage = result.metadata.usage
    assert dimension(result) == "duration"
    assert len(scripted.requests) == 1
    assert usage.model_requests == 1
    assert usage.cost_usd == 2
    assert usage.estimated_cost_usd == 2
    assert usage.reserved_cost_usd == 0


@virtual_clock
async def test_steps_see_the_one_deadline():
    async def look(ctx):
        await asyncio.sleep(4)
        return current_run().deadline, current_run().remaining.max_duration_seconds

    started = now()
    result = await run_graph(chain(a=look, b=look), "go", budget=seconds(10))
    assert result.results.partial_results == {"a": (started + 10, 6), "b": (started + 10, 2)}


@virtual_clock
@pytest.mark.parametrize("how", ["asyncio", "anyio"])
async def test_a_cancelled_caller_leaves_no_task_or_hold(how):
    runs, scripted = [], Scripted(lambda turn: "answer", seconds=100)

    async def work(ctx):
        runs.append(current_run())
        async with current_run().spend("build", max_usd=1):
            await Agent(scripted.model).run("go")

    before = asyncio.all_tasks()
    with pytest.raises(TimeoutError), anyio.fail_after(3 if how == "anyio" else None):
        async with asyncio.timeout(3 if how == "asyncio" else None):
            await run_graph(fan(work, 6), "go", prices=PRICES)
    assert asyncio.all_tasks() == before
    assert runs[0].usage.reserved_cost_usd == 0
    assert runs[0].usage.model_requests == len(scripted.requests)
    assert 0 < runs[0].usage.cost_usd <= 10


async def test_a_step_that_cancels_itself_or_exits_is_only_a_failure():
    async def cancelled(ctx):
        future = asyncio.Future()
        future.cancel()
        await future

    async def cancels_its_task(ctx):
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    def leave() -> None:
        sys.exit(3)

    tool_user = Agent(calls_then_answers(("leave", {})).model, tools=[leave])
    for worker in (cancelled, cancels_its_task, lambda ctx: leave(), lambda ctx: next(iter([])), tool_user):
        result = await run_graph(chain(a=done, b=worker), "go")
        assert result.metadata.outcome == "error"
        assert result.results.partial_results == {"a": "done"}


def test_run_graph_sync_can_use_one_model_again_and_again(provide):
    provider = provide(in_turn(Say("hi")))
    agent = Agent(provider.model())
    for _ in range(3):
        result = run_graph_sync(agent, "go")
        assert output(result) == "hi"
        assert result.metadata.usage.model_requests == 1


def test_a_sync_step_can_run_an_agent_and_a_graph_synchronously():
    scripted = Scripted(lambda turn: "answer")

    def work(ctx):
        return Agent(scripted.model).run_sync("go").output, output(run_graph_sync(Agent(scripted.model), "go"))

    result = run_graph_sync(work, "go")
    assert output(result) == ("answer", "answer")
    assert result.metadata.usage.model_requests == 2


async def test_run_graph_sync_refuses_to_block_an_event_loop():
    with pytest.raises(ConfigurationError, match="await run_graph"):
        run_graph_sync(done, "go")


@pytest.mark.parametrize(
    ("worker", "start"),
    [("blocks", "asyncio.run(run_graph"), ("offloads", "(run_graph_sync"), ("never_gives_up", "(run_graph_sync")],
)
def test_the_process_can_exit_past_work_that_never_ends(worker, start):
    program = f"""
        import asyncio, threading
        from agent_utilities import ExecutionBudget, run_graph, run_graph_sync

        def blocks(ctx):
            threading.Event().wait()

        async def offloads(ctx):
            await asyncio.to_thread(blocks, ctx)

        async def never_gives_up(ctx):
            while True:
                try:
                    await asyncio.sleep(1)
                except asyncio.CancelledError:
                    pass

        result = {start}({worker}, "go", budget=ExecutionBudget(max_duration_seconds=0.5)))
        print(result.metadata.budget_dimension)
    """
    ended = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True, timeout=60)
    assert ended.returncode == 0
    assert ended.stdout == "duration\n"
    assert ended.stderr == ""


async def test_a_tool_queued_in_an_abandoned_thread_does_not_start_after_the_run():
    is_over, has_unwound, sent = threading.Event(), threading.Event(), []

    def wait() -> None:
        is_over.wait(30)

    def send() -> None:
        sent.append(True)

    tools = [Tool(wait, sequential=True), Tool(send, sequential=True)]
    agent = Agent(calls_then_answers(("wait", {}), ("send", {})).model, tools=tools)

    def work(ctx):
        try:
            asyncio.run(agent.run("go"))
        finally:
            has_unwound.set()

    result = await run_graph(work, "go", budget=seconds(2))
    is_over.set()
    assert await asyncio.to_thread(has_unwound.wait, 30)
    assert dimension(result) == "duration"
    assert len(result.tool_calls) == 2
    assert sent == []


async def test_a_tool_that_is_cut_off_shows_none_of_our_files():
    async def hang() -> str:
        await asyncio.sleep(99)

    agent = Agent(turns(("hang", {})).model, tools=[hang])
    result = await run_graph(agent, "go", budget=ExecutionBudget(max_duration_seconds=0.3))
    assert [call.result_preview for call in result.tool_calls] == ["CancelledError"]


@virtual_clock
async def test_threads_take_short_turns_only_near_a_deadline():
    usual, seen = sys.getswitchinterval(), []

    async def look(ctx):
        for wait in (500, 99):
            await asyncio.sleep(wait)
            seen.append(sys.getswitchinterval())

    await asyncio.gather(run_graph(look, "go", budget=seconds(600)), run_graph(done, "go", budget=seconds(1)))
    assert seen[0] == usual
    assert seen[1] < usual / 10
    assert sys.getswitchinterval() == usual
