"""The work of the `worker` and `cancel` commands, and of `run` and `resume` when they submit to workers."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from temporalio.runtime import Runtime, TelemetryConfig

from agent_utilities.budget.threads import call, run_blocking
from agent_utilities.cli import otel
from agent_utilities.cli.common import FAILED, fail, store_address, stored_runs
from agent_utilities.cli.origin import loaded
from agent_utilities.cli.process import cancel_on, only_to_standard_error, tune_for_many_runs
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.printing import one_line
from agent_utilities.models.result import GraphResult
from agent_utilities.store.history import load_row
from agent_utilities.store.sql.address import Address
from agent_utilities.targets.loading import Origin
from agent_utilities.temporal import Client, run_worker
from agent_utilities.temporal.connection import connected


def work(target: str, temporal: str, store: str | None, queue: str | None, max_runs: int, grace_seconds: float) -> None:
    """Run a worker for a target until a signal stops it."""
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

    with otel.telemetry(), only_to_standard_error():  # Temporal logs to standard output.
        run_blocking(until_told_to_stop())


async def submitted(
    submit: Callable[[Client], Awaitable[str]], temporal: str, address: Address, origin: Origin, *, waits: bool
) -> GraphResult[Any] | str:
    """Submit a run, and return its result if it `waits`, or else its id.

    Ctrl-C cancels the run; any other end of this process leaves it going.
    """
    with _with_our_log_only():
        client = await Client.connect(temporal, store=address)
        client.origin = origin
        run_id = await submit(client)
        if not waits:
            return run_id
        try:
            queue = (await call(load_row, address, run_id)).queue
            print(f"Submitted as {one_line(run_id)}, to the queue {queue!r}.", file=sys.stderr)
            return await client.result(run_id)
        except asyncio.CancelledError:
            return await _cancelled(client, run_id)


def cancel(run_id: str, temporal: str, store: str | None) -> GraphResult[Any]:
    """Cancel a submitted run, and return its result."""

    async def connect_and_cancel() -> GraphResult[Any]:
        load_row(address := stored_runs(store), run_id)  # A wrong id or store is misuse.
        return await _cancelled(Client(await connected(temporal, lazily=True), address), run_id)

    with _with_our_log_only():
        return run_blocking(connect_and_cancel())


async def _cancelled(client: Client, run_id: str) -> GraphResult[Any]:
    try:
        return await client.cancel(run_id)
    except ConfigurationError as error:
        fail(error, FAILED)


@contextmanager
def _with_our_log_only() -> Iterator[None]:
    """Show our log, and silence Temporal's, which would go to standard output with a line for each retry."""
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)), error_if_already_set=False)
    logger, handler = logging.getLogger("agent_utilities"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
