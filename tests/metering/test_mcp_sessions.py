"""An MCP server that runs on many event loops share, that dies, or that cannot start."""

import asyncio
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fastmcp.client.transports import StdioTransport
from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset

from agent_utilities import ExecutionBudget, current_run, run_graph, run_graph_sync
from tests.helpers import Scripted, output, pending, statuses, turns
from tests.provider import Say

pytestmark = pytest.mark.anyio

SERVER = Path(__file__).parents[1] / "light_mcp_server.py"
BUDGET = ExecutionBudget(max_duration_seconds=30)
PID, CHARGE = ("pid", {}), ("charge", {})


def toolset_in(folder, **options):
    transport = StdioTransport(sys.executable, ["-S", str(SERVER), str(folder)], log_file=folder / "log")
    return MCPToolset(transport, **options)


@pytest.fixture
def server(tmp_path):
    return toolset_in(tmp_path)


def caller(server, *calls):
    return Agent(turns(*calls).model, toolsets=[server])


def pid_in(result):
    assert output(result) == "answer"
    return int(result.tool_calls[-1].result_preview)


async def kill(pid):
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(ProcessLookupError):
        while True:
            os.kill(pid, 0)
            await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)


def test_blocking_calls_share_one_server_from_any_threads(server):
    all_have_it_open = threading.Barrier(3, timeout=20)

    def script(turn):
        all_have_it_open.wait()
        return "answer" if turn else [PID]

    agent = Agent(Scripted(script).model, toolsets=[server])
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: run_graph_sync(agent, "go", budget=BUDGET), range(6)))
    assert len({pid_in(it) for it in results}) == 1
    assert not server.is_running


def test_a_server_stops_once_its_toolset_is_dropped(tmp_path):
    pid = pid_in(run_graph_sync(caller(toolset_in(tmp_path), PID), "go", budget=BUDGET))
    with pytest.raises(ProcessLookupError):
        for _ in range(50):
            gc.collect()
            time.sleep(0.1)
            os.kill(pid, 0)


def test_a_servers_sampling_handler_is_inside_the_run(tmp_path):
    def sample(*_):
        return current_run().run_id

    server = toolset_in(tmp_path, sampling_handler=sample)
    result = run_graph_sync(caller(server, ("pid", {"sample": True})), "go", budget=BUDGET, run_id="one")
    assert result.tool_calls[-1].result_preview == "one"


async def test_a_thread_uses_the_session_that_the_app_opened(server):
    async with (agent := caller(server, PID)):
        from_a_thread = await asyncio.to_thread(run_graph_sync, agent, "go", budget=BUDGET)
        assert pid_in(from_a_thread) == pid_in(await run_graph(agent, "go"))


def test_a_server_serves_blocking_calls_and_the_callers_own_loops_by_turns(server):
    agent = caller(server, PID)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as stopped_between_runs:
        pid_in(asyncio.run(run_graph(agent, "go", budget=BUDGET)))
        stopped_between_runs.run(agent.run("go"))
        pid = pid_in(run_graph_sync(agent, "go", budget=BUDGET))
        assert str(pid) in str(stopped_between_runs.run(agent.run("go")).all_messages())
    assert pid_in(asyncio.run(run_graph(agent, "go", budget=BUDGET))) == pid


async def test_a_write_that_it_dies_in_is_not_resent_when_it_starts_again(server, tmp_path):
    async with server:
        crashed = await run_graph(caller(server, ("charge", {"crash": True}), CHARGE), "go")
        pid_in(await run_graph(caller(server, PID), "go"))
    assert pending(crashed) == ["ambiguous_write"]
    assert (tmp_path / "charges").read_text() == "charged\n"
    assert not server.client.is_connected()


async def test_a_run_goes_on_after_a_read_that_it_died_in(server):
    result = await run_graph(caller(server, ("pid", {"crash": True}), PID), "go")
    assert statuses(result) == ["error", "ok"]


async def test_writes_after_it_died_between_calls_start_it_once_and_are_done(server, tmp_path):
    async with server:
        for _ in range(2):
            await kill(pid_in(await run_graph(caller(server, PID), "go")))
            results = await asyncio.gather(*(run_graph(caller(server, CHARGE), "go") for _ in range(3)))
            assert len({pid_in(it) for it in results}) == 1
    assert (tmp_path / "charges").read_text() == "charged\n" * 6


async def test_a_write_is_not_in_doubt_if_it_cannot_start_again(server, tmp_path):
    async def script(turn):
        if turn:
            return "It is down."
        (tmp_path / "broken").touch()
        await kill(pid)
        return [CHARGE]

    async with server:
        pid = pid_in(await run_graph(caller(server, PID), "go"))
        result = await run_graph(Agent(Scripted(script).model, toolsets=[server]), "go")
        (tmp_path / "broken").unlink()
        assert pid_in(await run_graph(caller(server, PID), "go")) != pid
    assert output(result) == "It is down."
    assert f"{SERVER.name}' could not be started" in result.tool_calls[0].result_preview


async def test_runs_that_waited_for_a_start_that_failed_do_not_each_try_again(server, tmp_path):
    (tmp_path / "broken").touch()
    await run_graph(caller(server, PID), "go")
    one_runs_tries = (tmp_path / "broken").read_text()

    results = await asyncio.gather(*(run_graph(caller(server, PID), "go") for _ in range(4)))
    assert all("could not be started" in it.error for it in results)
    assert (tmp_path / "broken").read_text() == one_runs_tries * 2


async def test_one_that_cannot_be_reached_is_named_without_its_secrets(tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unheard.getsockname()[1]}"
        for name, server in {
            f"at {host}": MCPToolset(f"http://{host}/CANARY/mcp"),
            f"'wiki' at {host}": MCPToolset(f"http://{host}/mcp", id="wiki"),
            "'absent'": MCPToolset(StdioTransport(str(tmp_path / "absent"), ["--token", "CANARY"])),
        }.items():
            error = (await run_graph(caller(server), "go")).error
            assert f"The MCP server {name} could not be started or reached" in error
            assert "CANARY" not in error


FORKS = """
import os, sys
from fastmcp.client.transports import StdioTransport
from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset
from agent_utilities import run_graph_sync

agent = Agent("openai-chat:gpt-4o", toolsets=[MCPToolset(StdioTransport(sys.executable, sys.argv[1:]))])

def ask():
    print(run_graph_sync(agent, "go").raise_for_outcome().tool_calls[0].result_preview, flush=True)

ask()
if os.fork():
    os.wait()
ask()
"""


def test_a_forked_process_has_its_own_clients_and_each_stops_its_server(provide_as_openai, tmp_path):
    provide_as_openai(lambda seen: Say(calls=[PID]) if seen.number % 2 else Say("answer"))
    words = [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", FORKS, SERVER, tmp_path]
    ended = subprocess.run(words, capture_output=True, text=True, timeout=90)
    assert (ended.returncode, ended.stderr) == (0, "")
    parent, child, parent_again = map(int, ended.stdout.split())
    assert parent == parent_again != child
    for pid in (parent, child):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
