"""What a request through the gateway costs, against a bare httpx2 one. Prints reports/gateway.md."""

import asyncio
import json
import multiprocessing
import re
import socket
from typing import Any

import httpx2

from agent_utilities import Credential, ExecutionBudget, Gateway, StepContext, current_run, run_graph
from benchmarks.measuring import Work, compare, machine

REQUESTS = 100
ROUNDS = 101
TARGET = 1.40
BUDGET = ExecutionBudget(max_external_attempts=REQUESTS, max_side_effects=REQUESTS)
AUTHORIZATION = {"Authorization": "Bearer 0123456789abcdef"}
BODY = json.dumps([{"id": n, "state": "running"} for n in range(32)]).encode()
SSL = httpx2.create_ssl_context()  # The gateway makes its own only once too.


def serve(listener: socket.socket, body: bytes = BODY) -> None:
    """As little work as will do, so that the server pads neither side."""
    while True:
        with listener.accept()[0] as connection, connection.makefile("rb") as reader:
            while head := b"".join(iter(lambda: reader.readline().strip(), b"")):
                if length := re.search(rb"(?i)content-length: (\d+)", head):
                    reader.read(int(length[1]))
                connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


def pair(url: str, method: str, *, is_sync: bool = False) -> tuple[Work, Work]:
    credentials = {"api": Credential(url=url, headers=AUTHORIZATION)}
    gateway = Gateway(read=[url], write=[url], credentials=credentials)
    calls: list[dict[str, Any]] = [
        {"method": method, "url": f"{url}/items/{n}", "json": {"n": n} if method == "POST" else None}
        for n in range(REQUESTS)
    ]

    async def send(client: httpx2.AsyncClient) -> None:
        for call in calls:
            assert (await client.request(**call)).content == BODY

    def send_sync(client: httpx2.Client) -> None:
        for call in calls:
            assert client.request(**call).content == BODY

    async def step(ctx: StepContext) -> None:
        await send(current_run().http)

    def sync_step(ctx: StepContext) -> None:
        send_sync(current_run().http_sync)

    async def governed() -> None:
        result = await run_graph(sync_step if is_sync else step, "go", gateway=gateway, budget=BUDGET)
        assert len(result.raise_for_outcome().external_calls) == REQUESTS

    async def bare() -> None:
        if is_sync:
            with httpx2.Client(verify=SSL, headers=AUTHORIZATION, trust_env=False) as sync_client:
                await asyncio.to_thread(send_sync, sync_client)
        else:
            async with httpx2.AsyncClient(verify=SSL, headers=AUTHORIZATION, trust_env=False) as client:
                await send(client)

    return governed, bare


async def row(title: str, work: Work, baseline: Work, *, at_most: float | None = TARGET) -> str:
    it = await compare(work, baseline, rounds=ROUNDS)
    ours, theirs = it.ours / REQUESTS * 1e6, it.theirs / REQUESTS * 1e6
    target = "" if at_most is None else f"{at_most:.2f}{' **missed**' if it.ratio > at_most else ''}"
    return f"| {title} | {ours:,.0f} µs | {theirs:,.0f} µs | **{it.ratio:.2f}** | {it.middle_half} | {target} |"


async def report(url: str) -> None:
    rows = [
        await row("GET", *pair(url, "GET")),
        await row("POST", *pair(url, "POST")),
        await row("GET from a `def` step, against `httpx2.Client`", *pair(url, "GET", is_sync=True), at_most=None),
    ]
    table = "\n".join(rows)
    print(f"""\
# The gateway's cost

| Request | Gateway | Bare httpx2 | Ratio | Middle half of the ratios | At most |
|---|---|---|---|---|---|
{table}

Both sides use httpx2's own transport. A POST also pays for its key and its entry in the write log. A `def` step hands
each request to the run's event loop, where it can be timed and cancelled, and pays for the change of thread.

## Method

```sh
python -m benchmarks.gateway > reports/gateway.md
```

Each side sends {REQUESTS} requests in a row over one connection, to a minimal server in another process on loopback,
and reads {len(BODY):,} bytes for each. The sides take turns {ROUNDS} times. Times are medians of wall time per request,
and Ratio is the median over the pairs. A real network would add the same wait to both sides.

The gateway's side is a whole `run_graph`, with a credential to add and to scrub, and the record of calls. Both sides
have their default timeouts.

Measured on {machine("httpx2")}.""")


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.Process(target=serve, args=(listener,), daemon=True).start()
        asyncio.run(report(f"http://127.0.0.1:{listener.getsockname()[1]}/v1"))
