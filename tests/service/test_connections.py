"""How long the `serve` command waits for its callers. The server's clock runs fast."""

import asyncio
import json
import selectors
import socket
from contextlib import suppress

import pytest

from agent_utilities.cli.app import app
from tests.helpers import soon
from tests.servers import free_port

pytestmark = pytest.mark.anyio

SPEED = 50
LARGE = 6_000_000  # More than the kernel buffers.


class FastSelector(selectors.DefaultSelector):
    def select(self, timeout=None):
        return super().select(timeout and timeout / SPEED)


class FastLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(FastSelector())

    def time(self):
        return super().time() * SPEED


async def job(ctx):
    if ctx.query == "large":
        return "x " * (LARGE // 4)  # The result has it twice.
    await asyncio.sleep(float(ctx.query))
    return "rested"


def serve(port, store):
    asyncio.new_event_loop = FastLoop
    app(["serve", f"{__name__}:job", "--port", str(port), "--store", str(store), "--max-duration-seconds", "9000"])


def post(**body):
    content = json.dumps(body)
    return f"POST /invocations HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n{content}"


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"


def connect(port):
    with suppress(ConnectionError):
        connection = socket.create_connection(("127.0.0.1", port))
        connection.setblocking(False)
        return connection


async def heard(port, request, *, dripping="", deaf_until=None):
    """Send a request, and return all that comes until the server ends the connection."""
    loop, answer = asyncio.get_running_loop(), bytearray()

    async def drip():
        with suppress(OSError):
            while dripping:
                await asyncio.sleep(1 / SPEED)
                await loop.sock_sendall(connection, dripping.encode())

    with await soon(lambda: connect(port)) as connection, suppress(ConnectionError):
        await loop.sock_sendall(connection, request.encode())
        drips = asyncio.create_task(drip())
        if deaf_until:
            await deaf_until
        try:
            while chunk := await asyncio.wait_for(loop.sock_recv(connection, 2**20), 20):
                answer += chunk
        finally:
            drips.cancel()
    return answer.decode()


async def test_a_caller_that_stalls_is_cut_off_and_one_that_waits_is_not(start, tmp_path):
    port = free_port()
    start(serve, port, tmp_path / "runs.db")
    assert len(await heard(port, post(prompt="large", run_id="large"))) > LARGE

    async with asyncio.TaskGroup() as group:
        ask = lambda *args, **options: group.create_task(heard(port, *args, **options))  # noqa: E731
        long_run, quiet_stream = ask(post(prompt="120")), ask(post(prompt="120", stream=True))
        silent, idle = ask(""), ask(get("/ping"))
        half_headers = ask("GET /ping HTTP/1.1\r\nX-Slow: ", dripping="a")
        half_a_second_request = ask(get("/ping") + "GET /", dripping="a")
        half_body = ask(post(prompt="0" * 9_000)[:200], dripping="0")
        half_a_refused_body = ask(post(prompt="0" * 9_000).replace("localhost", "elsewhere")[:200], dripping="0")
        never_reads = ask(get("/runs/large"), deaf_until=long_run)

    assert '"output":"rested"' in long_run.result()
    assert '"output":"rested"' in quiet_stream.result()
    assert silent.result() == half_headers.result() == ""
    assert idle.result().count("Healthy") == half_a_second_request.result().count("Healthy") == 1
    assert half_body.result().startswith("HTTP/1.1 408")
    assert half_a_refused_body.result().startswith("HTTP/1.1 403")
    assert 0 < len(never_reads.result()) < LARGE
