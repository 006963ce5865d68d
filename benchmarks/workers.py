"""What a run costs a worker, PostgreSQL and Temporal, and how soon it is taken over. Prints reports/workers.md."""

import asyncio
import os
import platform
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from importlib.metadata import version
from pathlib import Path

import uvicorn

from agent_utilities import ExecutionBudget, load_quota, set_quota
from agent_utilities.temporal import Client
from benchmarks.service import COMMAND, GRAPH, REPLY_SECONDS, TOOLS, Provider
from tests.databases import sql
from tests.servers import Postgres, Temporal

BUSY_RUNS, REQUESTS, IDLE_RUNS, IDLE_SECONDS, EMPTY_RUNS = 100, 10, 1_000, 20, 500
SLEEPER = "import asyncio\nasync def sleep(ctx):\n    await asyncio.sleep(float(ctx.query))\n"


def cpu_seconds(pid: int) -> float:
    """With its children, live or gone."""
    while True:
        with suppress(OSError):  # A child has ended meanwhile.
            ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
            children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
            ticks += (
                it for id in children for it in Path(f"/proc/{id}/stat").read_text().rpartition(")")[2].split()[11:13]
            )
            return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        assert Path(f"/proc/{pid}").exists()


def megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


@dataclass
class Cluster:
    postgres: Postgres
    temporal: Temporal
    client: Client
    provider: Provider
    provider_url: str
    folder: str

    @asynccontextmanager
    async def worker(self, target: str, queue: str, max_runs: int = 100) -> AsyncIterator[int]:
        words = [COMMAND, "worker", target, "--temporal", self.temporal.address, "--queue", queue]
        variables = {"OPENAI_BASE_URL": self.provider_url, "OPENAI_API_KEY": "none"}
        environment = os.environ | variables | {"AGENT_UTILITIES_STORE": self.postgres.url}
        process = await asyncio.create_subprocess_exec(
            *words, "--max-runs", str(max_runs), cwd=self.folder, env=environment, stderr=subprocess.PIPE
        )
        assert process.stderr is not None
        assert (await process.stderr.readline()).startswith(b"Working")
        draining = asyncio.create_task(process.stderr.read())
        try:
            yield process.pid
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()
            if log := await draining:
                print(log.decode()[-500:], file=sys.stderr)

    def cpu(self, worker: int) -> list[float]:
        postmaster = int((self.postgres.folder / "data/postmaster.pid").read_text().split()[0])
        return [cpu_seconds(pid) for pid in (worker, postmaster, self.temporal.pid)]

    def cpu_since(self, before: list[float], worker: int, per: float) -> str:
        return " | ".join(
            f"{1e3 * (now - then) / per:,.2f}" for then, now in zip(before, self.cpu(worker), strict=True)
        )

    def stored_bytes(self) -> int:
        tables = "SELECT sum(pg_total_relation_size(name)) FROM unnest(ARRAY['runs', 'journal', 'audit']) name"
        return int(sql(self.postgres.url, tables)[0][0])

    def running(self) -> int:
        return sql(self.postgres.url, "SELECT count(*) FROM runs WHERE holder IS NOT NULL AND outcome IS NULL")[0][0]

    async def submit(self, queue: str, queries: list[str], **caps: int) -> list[str]:
        await set_quota(queue, max_cost_usd=1_000, per="total", store=self.postgres.url)
        return [await self.client.submit(queue, it, budget=ExecutionBudget(**caps), tenant=queue) for it in queries]


async def busy(cluster: Cluster) -> tuple[str, str]:
    async with cluster.worker("graph.yaml", "busy") as worker:
        await cluster.client.result(*await cluster.submit("busy", ["run-warm"], max_model_requests=1))
        cpu, size = cluster.cpu(worker), cluster.stored_bytes()
        ids = await cluster.submit("busy", [f"run-busy{n}" for n in range(BUSY_RUNS)], max_model_requests=REQUESTS)
        results = await asyncio.gather(*map(cluster.client.result, ids))
        row = cluster.cpu_since(cpu, worker, requests := BUSY_RUNS * REQUESTS)
        assert (await load_quota("busy", store=cluster.postgres.url)).cost_usd == cluster.provider.bills.total()
        stretches = [it.metadata.usage.duration_seconds / (REQUESTS * REPLY_SECONDS) for it in results]
        return f"| A model request and its tool call | {row} |", (
            f"With {BUSY_RUNS} such runs on one worker, a run took {statistics.median(stretches):.2f} times as long as "
            f"its model did at the median, and {max(stretches):.2f} at worst.\nThe worker had {megabytes(worker):.0f} MB. "
            f"The store grew by {(cluster.stored_bytes() - size) / requests / 1e3:.1f} kB a request, with its indexes."
        )


async def empty(cluster: Cluster) -> tuple[str, str]:
    async with cluster.worker("sleeper.py:sleep", "empty") as worker:
        latencies = []
        for _ in range(21):
            began = time.monotonic()
            await cluster.client.result(await cluster.client.submit("empty", "0"))
            latencies.append(time.monotonic() - began)
        cpu = cluster.cpu(worker)
        await asyncio.gather(*map(cluster.client.result, await cluster.submit("empty", ["0"] * EMPTY_RUNS)))
        return f"| A run that does nothing | {cluster.cpu_since(cpu, worker, EMPTY_RUNS)} |", (
            f"A run that does nothing takes {1e3 * statistics.median(latencies):.0f} ms from `submit` to its result."
        )


async def idle(cluster: Cluster) -> tuple[str, str]:
    async with cluster.worker("sleeper.py:sleep", "idle", IDLE_RUNS) as worker:
        memory = megabytes(worker)
        await cluster.submit("idle", ["500"] * IDLE_RUNS)
        while cluster.running() < IDLE_RUNS:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        cpu = cluster.cpu(worker)
        await asyncio.sleep(IDLE_SECONDS)
        row = cluster.cpu_since(cpu, worker, IDLE_RUNS * IDLE_SECONDS)
        lost = "SELECT count(*) FROM journal JOIN runs ON id = run_id WHERE queue = 'idle' AND kind = 'taken_over'"
        return f"| A second of a run that waits | {row} |", (
            f"With {IDLE_RUNS:,} runs waiting on one worker, each added {1e3 * (megabytes(worker) - memory) / IDLE_RUNS:.0f} "
            f"kB to it, and {sql(cluster.postgres.url, lost)[0][0]} were taken for dead."
        )


async def takeover(cluster: Cluster, number: signal.Signals) -> str:
    provider, queue = cluster.provider, number.name
    names = [f"run-{queue}{n}" for n in range(BUSY_RUNS)]
    async with cluster.worker("graph.yaml", queue) as first:
        ids = await cluster.submit(queue, names, max_model_requests=REQUESTS)
        async with cluster.worker("graph.yaml", queue):
            while not all(provider.requests[it] >= 2 for it in names):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            os.kill(first, number)
            signalled_at = time.time()
            results = await asyncio.gather(*map(cluster.client.result, ids))
    taken = "SELECT started_at + (data::json->>'us')::float / 1e6 FROM journal JOIN runs ON id = run_id"
    times = [
        it - signalled_at
        for (it,) in sql(cluster.postgres.url, f"{taken} WHERE queue = '{queue}' AND kind = 'taken_over'")
    ]
    usages = [it.metadata.usage for it in results]
    assert all(provider.bills[name] <= usage.cost_usd for name, usage in zip(names, usages, strict=True))
    quota = await load_quota(queue, store=cluster.postgres.url)
    assert (sum(provider.bills[it] for it in names) <= quota.cost_usd, quota.reserved_cost_usd) == (True, 0)
    cells = [
        f"`{queue}`",
        len(times),
        f"{statistics.median(times):.1f} s",
        f"{max(times):.1f} s",
        sum(it.estimated_cost_usd > Decimal(0) for it in usages),
        f"{max(provider.requests[it] for it in names)} of {REQUESTS}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


async def measure(postgres: Postgres, temporal: Temporal, folder: str) -> tuple[list[tuple[str, str]], list[str]]:
    for name, text in (("graph.yaml", GRAPH), ("tools.py", TOOLS), ("sleeper.py", SLEEPER)):
        Path(folder, name).write_text(text)  # noqa: ASYNC240
    provider, listener = Provider(), socket.create_server(("127.0.0.1", 0), backlog=1_024)
    server = uvicorn.Server(uvicorn.Config(provider, log_level="critical", lifespan="off", interface="asgi3"))
    serving = asyncio.create_task(server.serve([listener]))
    client = await Client.connect(temporal.address, store=postgres.url)
    cluster = Cluster(postgres, temporal, client, provider, f"http://127.0.0.1:{listener.getsockname()[1]}/v1", folder)
    try:
        costs = [await busy(cluster), await empty(cluster)]
        takeovers = [await takeover(cluster, it) for it in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP)]
        return [*costs, await idle(cluster)], takeovers
    finally:
        server.should_exit = True
        await serving


def main() -> None:
    postgres, temporal = Postgres(fsync=True), Temporal()
    try:
        with tempfile.TemporaryDirectory() as folder:
            costs, takeovers = asyncio.run(measure(postgres, temporal, folder))
        [(server,)] = sql(postgres.url, "SHOW server_version")
    finally:
        temporal.close()
        postgres.close()
    rows, notes = ("\n".join(it) for it in zip(*costs, strict=True))
    takeover_rows = "\n".join(takeovers)
    print(f"""\
# Workers

## Costs

CPU time in milliseconds, for each:

| | Worker | PostgreSQL | Temporal |
|---|---|---|---|
{rows}

{notes}

## Takeovers

One of two workers gets a signal, with up to {BUSY_RUNS} runs in the middle of model requests. The target after a kill is 15 s.

| Signal | Runs taken over | Median | Slowest | Runs with an estimated charge | Most requests of any run |
|---|---|---|---|---|---|
{takeover_rows}

## Method

```sh
python -m benchmarks.workers > reports/workers.md
```

It needs Linux, PostgreSQL's server and the `temporal` command. Workers are `agent-utilities worker` processes, and every run
has a tenant. The model is that of [the service's report](service.md): it calls a tool for ever, takes {REPLY_SECONDS} s a reply, and
keeps its own bill, which the tenant's total is checked against. Each run ends at its cap of {REQUESTS} requests. The first row
includes a tenth of what a run itself costs. The second is over {EMPTY_RUNS} runs, and the third over {IDLE_SECONDS} s of {IDLE_RUNS:,} runs.
A takeover's time is from the signal to the next worker's first journal entry.

Temporal is its development server, which keeps its state in memory; a production cluster has other costs. Measured once, on
{os.cpu_count()} cores ({platform.machine()}, {platform.system()}) that everything shares. Python {platform.python_version()}, \
PostgreSQL {server.split()[0]}, temporalio {version("temporalio")}.""")


if __name__ == "__main__":
    main()
