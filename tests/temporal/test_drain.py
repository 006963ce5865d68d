"""A run that is called off while its worker drains. Temporal cannot be made to time that, so this plays the worker."""

import asyncio

import pytest

from agent_utilities import Setup, load_run
from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.store.sql.address import address_of
from agent_utilities.temporal.drain import Drain
from agent_utilities.temporal.submitting import submit
from agent_utilities.temporal.takeover import take_over
from tests.helpers import audit_of, chain, soon

pytestmark = pytest.mark.anyio


async def test_its_step_is_audited_as_interrupted(store):
    began = asyncio.Event()

    async def hang(ctx):
        began.set()
        await asyncio.sleep(99)

    address, setup, drain = address_of(store), Setup(chain(hang=hang)), Drain()
    row = await submit(address, "queue", "go", None, None, None, "one", None)
    work = asyncio.create_task(take_over(setup.graph, address, row.ticket, drain, **setup.options))
    await soon(began.is_set)
    await drain.come_to_rest(work, 0.1)
    drain.is_called_off = True
    await cancel_and_wait([work])

    records = audit_of(await load_run("one", store=store), store)
    assert [(it["channel"], it["outcome"]) for it in records[-2:]] == [("step", "interrupted"), ("run", "cancelled")]
