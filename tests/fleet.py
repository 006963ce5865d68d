"""Workers in the tests' own process, on a queue of their own."""

import asyncio
import uuid

from agent_utilities import ExecutionBudget
from agent_utilities.temporal import Client, run_worker
from tests.databases import sql
from tests.helpers import audit_of, command


class Fleet:
    def __init__(self, temporal, store, connection):
        self.address, self.store, self.queue = temporal.address, store, uuid.uuid4().hex
        self.connection, self.client, self.workers = connection, Client(connection, store), []
        self.flags = "--temporal", self.address, "--store", str(store)

    def add_worker(self, target, **options):
        options = {"temporal": self.connection, "store": self.store, "queue": self.queue} | options
        self.workers.append(asyncio.create_task(run_worker(target, **options)))

    async def stop_workers(self):
        workers, self.workers = self.workers, []
        for worker in workers:
            worker.cancel()
        assert all(
            isinstance(it, asyncio.CancelledError) for it in await asyncio.gather(*workers, return_exceptions=True)
        )

    async def submit(self, query="go", tenant=None, **caps):
        return await self.client.submit(self.queue, query, budget=ExecutionBudget(**caps), tenant=tenant)

    async def result(self, run_id):
        async with asyncio.timeout(40):
            return await self.client.result(run_id)

    async def workflow(self, run_id):
        [(started_at,)] = sql(self.store, f"SELECT started_at FROM runs WHERE id = '{run_id}'")
        return self.connection.get_workflow_handle(f"{run_id}@{started_at:.6f}")

    def log_of(self, result):
        """Checked against its head."""
        log = command("audit", "export", result.metadata.run_id, "--store", self.store).stdout
        assert command("audit", "verify", "-", "--head", result.metadata.audit_head, input=log).exit_code == 0
        return audit_of(result, self.store)
