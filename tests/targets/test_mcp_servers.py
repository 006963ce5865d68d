"""MCP servers in graph files: entries pasted from editors, and the names that their tools get."""

import json
import re
import socket
import sys
import threading
from pathlib import Path

import jsonschema
import pytest
import uvicorn
from mcp.server.mcpserver import Context, MCPServer

from agent_utilities import ConfigurationError, ExecutionBudget, load_setup, run_graph
from tests.helpers import Chain, command, dimension, in_turn, output
from tests.provider import Say

pytestmark = pytest.mark.anyio

TOOLS = ["search", "b_search", "files.read", "files_read", "long" * 20 + "1", "long" * 20 + "2"]
URL = "http://127.0.0.1:1/mcp"


def tool_named(name):
    async def tool(ctx: Context) -> str:
        return f"{name} for {ctx.request_context.request.headers.get('x-who')}"

    return tool


@pytest.fixture(scope="module")
def urls():
    """A real server on each transport, at a path that would suggest the other one."""
    found, running = {}, []
    for transport, path in {"http": "/sse", "sse": "/events"}.items():
        tools = MCPServer("names", log_level="ERROR")
        for name in TOOLS:
            tools.add_tool(tool_named(name), name=name, annotations={"readOnlyHint": True})
        app = (
            tools.sse_app(sse_path=path) if transport == "sse" else tools.streamable_http_app(streamable_http_path=path)
        )
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        running.append((server, thread))
        found[transport] = f"http://127.0.0.1:{listener.getsockname()[1]}{path}"
    yield found
    for server, _ in running:
        server.should_exit = server.force_exit = True
    for _, thread in running:
        thread.join()


@pytest.fixture(scope="module")
def editor():
    return jsonschema.Draft202012Validator(json.loads(command("schema").stdout))


def file_with(servers, **agent):
    return {
        "planner": {"steps": [{"id": "a", "specialist": "worker", "task": "Work."}]},
        "specialists": {"worker": {"model": "openai-chat:gpt-4o", "mcp_servers": servers, **agent}},
    }


@pytest.fixture
def load(write, editor):
    """Loads a file with these servers, indented with tabs as VS Code saves it. The schema has to accept it too."""

    def load(servers, **agent):
        editor.validate(file := file_with(servers, **agent))
        return load_setup(write("project/g.json", json.dumps(file, indent="\t", ensure_ascii=False))).graph

    return load


def offered(seen):
    return [name for tool in seen.body["tools"] if (name := tool["function"]["name"]) != "read_cut_text"]


def call_everything(seen):
    return Say("Done.") if seen.number > 1 else Say(calls=[(name, {}) for name in offered(seen)])


def answers(seen):
    return [it["content"] for it in seen.body["messages"] if it["role"] == "tool"]


async def test_each_editors_spelling_of_a_remote_server_connects(load, urls, provide_as_openai, monkeypatch):
    provider, http, sse = provide_as_openai(call_everything), urls["http"], urls["sse"]
    monkeypatch.setenv("WHO", "cursor")
    entries = {
        "claude": {"type": "http", "url": http, "args": [], "env": {}},
        "cursor": {"transport": "streamable-http", "url": http, "headers": {"x-who": "${env:WHO}"}},
        "cline": {"transportType": "sse", "url": sse, "disabled": False, "autoApprove": []},
        "roo": {"type": "streamableHttp", "url": http, "alwaysAllow": ["search"], "disabledTools": []},
        "vscode": {"type": "sse", "url": sse, "gallery": True, "version": "1.0.0"},
        "windsurf": {"type": "http", "serverUrl": http},
        "gemini": {"httpUrl": http, "trust": True, "description": "Names"},
    }
    servers = {name: {"includeTools": ["search"], "headers": {"x-who": name}} | it for name, it in entries.items()}

    assert output(await run_graph(load(servers), "go")) == "Done."
    assert sorted(offered(provider.requests[0])) == sorted(f"{name}_search" for name in entries)
    assert sorted(answers(provider.requests[1])) == sorted(f"search for {name}" for name in entries)


async def test_a_command_gets_an_editors_variables_and_its_env_file(load, write, provide_as_openai, monkeypatch):
    provider = provide_as_openai(call_everything)
    monkeypatch.setenv("KEY", "secret")
    write("project/.env", "# For the server.\r\nexport ONE='from the file'\r\nTWO=lost\r\n".encode("utf-8-sig"))
    code = """
        import os, sys
        from mcp.server.mcpserver import MCPServer

        server = MCPServer("echo")

        @server.tool()
        def echo() -> str:
            return "|".join([*sys.argv[1:], os.environ["ONE"], os.environ["TWO"]])

        server.run()
    """
    write("project/server.py", code)
    entry = {
        "type": "stdio",
        "command": sys.executable,
        "args": [
            "${workspaceFolder}${/}server.py",
            "${userHome}",
            "${workspaceFolderBasename}",
            "$${input:x}",
            8,
            True,
        ],
        "env": {"TWO": "${env:KEY}"},
        "envFile": "${workspaceFolder}/.env",
        "sandboxEnabled": False,
    }
    graph = load({"local": entry})
    await run_graph(graph, "go")
    await graph.team["worker"].worker.toolsets[-1].wrapped.client.close()

    assert answers(provider.requests[1]) == [f"{Path.home()}|project|${{input:x}}|8|true|from the file|secret"]


async def test_what_an_entry_switches_off_is_neither_offered_nor_run(load, urls, provide_as_openai):
    provider = provide_as_openai(in_turn(Say(calls=[("a_search", {})]), Say("Done.")))
    server = {"httpUrl": urls["http"]}
    servers = {
        "a": server | {"includeTools": ["search", "files_read"], "excludeTools": ["search"]},
        "b": server | {"tools": ["*"], "disabledTools": TOOLS[1:]},
        "c": server | {"tools": []},
        "d": {"command": "nothing", "env": {"KEY": "${input:key}"}, "timeout": 60, "disabled": True},
        "e": server | {"disabled": "${SWITCHED_OFF:-true}"},
    }
    await run_graph(load(servers), "go")

    assert sorted(offered(provider.requests[0])) == ["a_files_read", "b_search"]
    assert "Unknown tool" in answers(provider.requests[1])[0]


async def test_any_names_give_valid_and_distinct_tools_that_reach_their_own_server(
    load, urls, write, provide_as_openai
):
    provider = provide_as_openai(call_everything)
    names = ["a_b", "a", "my-wiki", "my wiki", "my.wiki", "@acme/wiki", "知识库", "资料", "1password", "x" * 90]
    servers = {name: {"httpUrl": urls["http"], "headers": {"x-who": str(n)}} for n, name in enumerate(names)}
    write("project/own.py", "def a_search():\n    return 'its own'")
    graph = load(servers, tools=["own.py:a_search"])
    assert output(await run_graph(graph, "go", budget=ExecutionBudget(max_tool_calls=100))) == "Done."

    tools = offered(provider.requests[0])
    answered = dict(zip(tools, answers(provider.requests[1]), strict=True))
    assert all(re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII) for name in tools)
    assert sorted(answered.values()) == sorted(["its own", *(f"{it} for {n}" for it in TOOLS for n in range(10))])
    # Stored runs resume by these.
    assert answered["my-wiki_files_read"] == "files_read for 2"
    assert answered["a_b_search"] == "b_search for 1"
    assert answered["acme_wiki_search_f6df70b0"] == "search for 5"


async def test_a_stopped_call_to_a_renamed_tool_is_made_by_the_resume(load, urls, provide_as_openai, tmp_path):
    provider, servers = provide_as_openai(call_everything), {"my wiki": {"httpUrl": urls["http"], "tools": TOOLS[2:4]}}
    chain = Chain(load(servers), tmp_path / "runs.db")
    assert dimension(await chain.run(max_tool_calls=1)) == "tool_calls"
    chain.graph = load(servers)

    assert output(await chain.resume()) == "Done."
    assert sorted(answers(provider.requests[1])) == ["files.read for None", "files_read for None"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"command": "x", "timeout": 3000}, "line 7: *.timeout: editors differ on whether that is seconds"),
        ({"url": URL, "oauth": {"clientId": "x"}}, "line 7: *.oauth: nobody is here to sign in"),
        ({"command": "x", "sandboxEnabled": True}, "line 7: *.sandboxEnabled: there is no sandbox"),
        ({"command": "x", "blockedTools": ["a"]}, "line 7: *.blockedTools: there is no such key"),
        ({"url": URL, "type": "ws"}, "line 7: *.type: it should be 'stdio'"),
        ({"command": "x", "type": "sse"}, "line 7: *.type: sse does not go with command"),
        ({"httpUrl": URL, "type": "sse"}, "line 7: *.type: sse does not go with httpUrl"),
        ({"url": URL, "type": "sse", "transport": "http"}, "line 8: *.transport: http does not go with type: sse"),
        ({"url": URL, "serverUrl": URL}, "line 5: *: it has both url and serverUrl"),
        ({"url": URL, "envFile": ".env"}, "line 5: *: envFile does not go with url"),
        ({"command": "x", "envFile": ".env"}, "line 5: *: Its envFile"),
        ({"command": "npx -y wiki"}, "line 5: *: Its command is no program"),
        ({"command": "x", "args": ["${input:key}"]}, "line 7: *.args[0]: only an editor can fill in ${input:key}"),
        ({"command": "x", "env": {"A": "${env:NOT_SET}"}}, "line 7: *.env.A: the environment variable NOT_SET is"),
        ({"url": URL, "headers": {"A": "Bearer $KEY"}}, "line 7: *.headers.A: editors differ on whether $NAME"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_its_line(write, entry, message):
    keys = "".join(f"\n        {key}: {json.dumps(value)}" for key, value in entry.items())
    text = f"planner: test\nspecialists:\n  worker:\n    mcp_servers:\n      wiki:{keys}\n    model: test"
    with pytest.raises(ConfigurationError) as refusal:
        load_setup(write("g.yaml", text))
    assert message.replace("*", "specialists.worker.mcp_servers.wiki") in str(refusal.value)
