"""`worker`, `cancel`, and the runs that `run` and `resume` submit."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from agent_utilities.cli import exporting
from agent_utilities.cli.common import cancel_on, only_to_standard_error, store_address, stored_runs, tune_for_many_runs
from agent_utilities.cli.origin import Origin, loaded
from agent_utilities.models.printing import one_line
from agent_utilities.models.result import GraphResult
from agent_utilities.orchestration.host import Host
from agent_utilities.orchestration.sync import run_blocking
from agent_utilities.store.address import Address
from agent_utilities.temporal import Client, run_worker


def work(target: str, temporal: str, store: str | None, queue: str | None, max_runs: int, grace_seconds: float) -> None:
    setup, address = loaded(target).setup, store_address(store)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")

    def on_ready(queue: str) -> None:
        tune_for_many_runs()
        print(f"Working on {target}, from the queue {queue!r}. Runs are in {address}.", file=sys.stderr)

    async def until_told_to_stop() -> None:
        cancel_on("SIGTERM", "SIGHUP")
        with suppress(asyncio.CancelledError):
            await run_worker(
                setup,
                temporal=temporal,
                store=address,
                queue=queue,
                max_runs=max_runs,
                grace_seconds=grace_seconds,
                on_ready=on_ready,
            )

    with exporting.telemetry(), only_to_standard_error():  # Temporal logs to standard output.
        run_blocking(until_told_to_stop())


async def submitted(
    submit: Callable[[Client], Awaitable[str]], temporal: str, address: Address, origin: Origin, *, waits: bool
) -> GraphResult[Any] | str:
    """Its result, or else its id. Ctrl-C cancels it; any other end of this process leaves it going."""
    client = await Client.connect(temporal, store=address)
    run_id = await Host(origin=origin).run(lambda: submit(client))
    if not waits:
        return run_id
    print(f"Submitted as {one_line(run_id)}.", file=sys.stderr)
    try:
        return await client.result(run_id)
    except asyncio.CancelledError:
        return await client.cancel(run_id)


def cancel(run_id: str, temporal: str, store: str | None) -> GraphResult[Any]:
    async def connect_and_cancel() -> GraphResult[Any]:
        return await (await Client.connect(temporal, store=stored_runs(store))).cancel(run_id)

    with only_to_standard_error():
        return run_blocking(connect_and_cancel())
