import importlib
import os
import socket
import sys
import textwrap
import threading
import uuid
from contextlib import AsyncExitStack
from dataclasses import replace

import httpx2
import pytest
import uvicorn
from fastapi import FastAPI
from pydantic_ai import Agent

from agent_utilities import AgentGraph, Setup
from agent_utilities.service import create_app
from agent_utilities.store.writer import wait_for_endings
from tests.caching_provider import CachingProvider
from tests.databases import sql
from tests.kills import processes
from tests.provider import Provider
from tests.servers import NotInstalled, Postgres, Temporal
from tests.site import Site

os.environ.update(PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1")
# Here and not in a fixture, since the servers and the process that tests fork from start before any.
for variable in [it for it in os.environ if it.lower().endswith("_proxy")]:
    del os.environ[variable]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return 4  # However few the cores: the slow tests wait for leases and heartbeats.


def pytest_collection_modifyitems(items):
    """The longest first, so that none is left for the end."""
    items.sort(key=lambda item: item.path.stem not in ("test_workers", "test_crashes", "test_postgres"))


def pytest_generate_tests(metafunc):
    """Whatever uses a store is tested in both kinds."""
    if "store" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only_in")
        metafunc.parametrize("store", only.args if only else ["sqlite", "postgres"], indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs all that the tests need, so a skip there hides something."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Nothing may be skipped in CI. {report.longrepr[-1]}"
    return report


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def nothing_of_the_users(monkeypatch, tmp_path_factory):
    """No real provider, collector, store or proxy setting. Importing the benchmarks makes one."""
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_AUTH_TOKEN", "_proxy")) or name.startswith(
            ("OTEL_", "AGENT_UTILITIES_", "TEMPORAL_", "PG")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.getbasetemp() / "data" / uuid.uuid4().hex))


def _servers(kind):
    started = []

    def start(*script, **options):
        started.append(kind(*script, **options))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def provide():
    yield from _servers(Provider)


@pytest.fixture
def provide_caching():
    yield from _servers(CachingProvider)


@pytest.fixture
def serve():
    yield from _servers(Site)


def _named(target):
    """Give a graph or an agent the name that a server with a store asks for, unless it has one."""
    if isinstance(target, Setup):
        return replace(target, graph=_named(target.graph))
    if isinstance(target, AgentGraph) and target.name == AgentGraph.name:
        return replace(target, name="served")
    if isinstance(target, Agent):
        target.name = target.name or "served"
    return target


@pytest.fixture
async def host():
    """Serves an app or a target on loopback, and returns a client of it."""

    async def start(app, **options):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        app = app if isinstance(app, FastAPI) else create_app(_named(app) if "store" in options else app, **options)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", proxy_headers=False))
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        await server.startup([listener])
        stack.callback(server.servers[0].close)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        return await stack.enter_async_context(
            httpx2.AsyncClient(base_url=url, timeout=20, trust_env=False, verify=False)
        )

    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
def test_is_over():
    """For a thread or a reply that must outlast the run."""
    event = threading.Event()
    yield event
    event.set()


def _real(kind):
    try:
        server = kind()
    except NotInstalled as reason:
        pytest.skip(str(reason))
    yield server
    server.close()


@pytest.fixture(scope="session")
def postgres():
    yield from _real(Postgres)


@pytest.fixture(scope="session")
def temporal():
    yield from _real(Temporal)


@pytest.fixture
def store(request, tmp_path):
    if request.param == "sqlite":
        yield tmp_path / "runs.db"
        return
    yield (url := request.getfixturevalue("postgres").url)
    wait_for_endings()
    sql(url, "DROP SCHEMA IF EXISTS agent_utilities CASCADE")


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into the current folder. What is imported from there is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip().encode())
        importlib.invalidate_caches()
        return name

    yield write
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def provide_as_openai(provide, monkeypatch):
    """For a model that is given by its name."""

    def start(script):
        provider = provide(script)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        return provider

    return start


@pytest.fixture
def start():
    """Calls a function in a process of its own."""
    started = []

    def start(target, *args):
        started.append(processes.Process(target=target, args=args))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()
