"""Reservations a second against one tenant, from four processes. Prints reports/quotas.md."""

import asyncio
import os
import platform
import sqlite3
import statistics
import sys
import tempfile
import time
import uuid
from decimal import Decimal
from typing import Any

from agent_utilities import ExecutionBudget, StepContext, current_run, load_quota_sync, run_graph, set_quota_sync
from tests.databases import sql
from tests.kills import processes
from tests.servers import Postgres

PROCESSES, SECONDS, ROUNDS = 4, 5, 3
HOLD, COST = Decimal("0.01"), Decimal("0.001")


def reserve(store: str, tenant: str | None, runs: int, together: Any, counts: Any) -> None:
    async def spend_until(ctx: StepContext[float]) -> int:
        count = 0
        while time.monotonic() < ctx.deps:
            async with current_run().spend("it", max_usd=HOLD) as hold:
                hold.settle(COST)
            count += 1
        return count

    async def all_runs(seconds: float) -> int:
        given: dict[str, Any] = {"store": store, "tenant": tenant, "budget": ExecutionBudget(max_cost_usd=None)}
        ends_at = time.monotonic() + seconds
        results = await asyncio.gather(*(run_graph(spend_until, "go", deps=ends_at, **given) for _ in range(runs)))
        return sum(it.raise_for_outcome().results.output for it in results)

    asyncio.run(all_runs(0))  # Warm up.
    together.wait()
    counts.put(asyncio.run(all_runs(SECONDS)))


def rate(store: str, runs: int, *, has_tenant: bool) -> float:
    set_quota_sync(tenant := uuid.uuid4().hex, max_cost_usd=1_000, per="total", store=store)
    together, counts = processes.Barrier(PROCESSES + 1), processes.Queue()
    arguments = (store, tenant if has_tenant else None, runs, together, counts)
    for process in (started := [processes.Process(target=reserve, args=arguments) for _ in range(PROCESSES)]):
        process.start()
    together.wait()
    began = time.monotonic()
    total = sum(counts.get(timeout=60) for _ in started)
    seconds = time.monotonic() - began
    for process in started:
        process.join()
    quota = load_quota_sync(tenant, store=store)
    assert (quota.cost_usd, quota.reserved_cost_usd) == (total * COST * has_tenant, 0)
    return total / seconds


def row(name: str, store: str, runs: int) -> str:
    pairs = [(rate(store, runs, has_tenant=True), rate(store, runs, has_tenant=False)) for _ in range(ROUNDS)]
    with_tenant, without = zip(*pairs, strict=True)
    line = (
        f"| {name} | {runs} | **{statistics.median(with_tenant):,.0f}** | {min(with_tenant):,.0f} to "
        f"{max(with_tenant):,.0f} | {statistics.median(without):,.0f} | {statistics.median(a / b for a, b in pairs):.2f} |"
    )
    print(line, file=sys.stderr)
    return line


def main() -> None:
    postgres = Postgres(fsync=True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            stores = {"PostgreSQL": postgres.url, "SQLite": f"{folder}/runs.db"}
            rows = "\n".join(row(name, store, runs) for name, store in stores.items() for runs in (25, 1))
        [(server,)] = sql(postgres.url, "SHOW server_version")
    finally:
        postgres.close()
    print(f"""\
# Quotas

Reservations a second against one tenant, from {PROCESSES} processes. The target is 1,000.

| Store | Runs in each process | With the tenant | Range | With no tenant | Ratio |
|---|---|---|---|---|---|
{rows}

A process commits for all its runs at once, so the rate grows with the runs that it has. With one run, a reservation
waits for three commits in turn: its grant, its place in the journal, and its bill.

## Method

```sh
python -m benchmarks.quotas > reports/quotas.md
```

Each run is a `run_graph` whose step opens and settles `spend` blocks for {SECONDS} s. So a reservation here includes its
settlement, two journal entries and two audit records, and the time includes starting and ending the runs. The quota has
room throughout, and its total must afterwards equal the sum of the bills. Each figure is the median of {ROUNDS} rounds, which
alternate with and without the tenant. Both stores sync every commit, and PostgreSQL is reached over TCP on loopback.

Measured on {os.cpu_count()} cores ({platform.machine()}, {platform.system()}), which the processes share with the \
database. Python {platform.python_version()}, PostgreSQL {server.split()[0]}, SQLite {sqlite3.sqlite_version}.""")


if __name__ == "__main__":
    main()
