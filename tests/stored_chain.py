"""The chain of runs in `tests/stores/`. `python -m tests.stored_chain` makes the store of a new format."""

import asyncio
import json
import os
import signal
import time
from datetime import date
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel
from pydantic_ai import Agent, BinaryContent, ModelRequest

from agent_utilities import (
    AgentGraph,
    Audit,
    ExecutionBudget,
    Setup,
    Specialist,
    Verdict,
    current_run,
    load_run,
    resume_graph,
    run_graph,
    set_quota,
)
from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.store.sql.schema import MIGRATIONS
from agent_utilities.temporal.drain import Drain
from agent_utilities.temporal.submitting import submit
from agent_utilities.temporal.takeover import take_over
from tests.helpers import PRICES, Scripted, chain, command, plan, searcher, soon, step, turns
from tests.kills import processes
from tests.site import API, Page, Remote

# The stores up to format 3 tell writes apart by these too, and were made with this httpx2.
AS_THEN = {"user-agent": "python-httpx2/2.18.4", "accept-encoding": "gzip, deflate"}
STORES = Path(__file__).parent / "stores"


class Quote(BaseModel):
    usd: Decimal
    until: date


class Shop:
    """A replanned graph with a typed result, an agent, a nested run, a job, an approval and writes."""

    def __init__(self, *, dies=False):
        self.ran, self.model = [], turns(("look", {"page": 1}), ("look", {"page": 2}))
        self.remote = Remote(
            lambda hit: os.kill(os.getpid(), signal.SIGKILL) if dies and b"pay" in hit.body else Page()
        )
        agent = Agent(self.model.model, tools=[self.look], model_settings={"max_tokens": 300})
        team = {"quote": self.quote, "research": agent, "order": self.order}
        self.graph = AgentGraph(team, self.plan, lambda ctx: Verdict(ok="order" in ctx.inputs, feedback="Order it."))
        self.options = {"gateway": self.remote.gateway(), "prices": PRICES}

    async def plan(self, ctx):
        self.ran.append("plan")
        if not ctx.feedback:
            return plan(step("quote", "quote"))
        return plan(step("research", "research"), step("order", "order", "quote", "research"))

    async def quote(self, ctx) -> Quote:
        self.ran.append("quote")
        return Quote(usd="4.50", until=date(2027, 1, 31))

    async def look(self, page: int) -> str:
        self.ran.append(page)
        return f"page {page}"

    async def order(self, ctx):
        run = current_run()
        stock = await run_graph(chain(count=lambda ctx: self.ran.append("count") or (3, b"\xff")), "Count the stock.")
        await run.http.post(f"{API}/orders", json="order", headers=AS_THEN)
        await run.poll(f"{API}/orders/1", operation="order-1", until=lambda response: True)
        await run.approve("Pay for the order")
        async with run.spend("payment", max_usd=5) as hold:
            await run.http.post(f"{API}/payments", json="pay", headers=AS_THEN)
            hold.settle(ctx.inputs["quote"].usd)
        return ctx.inputs["quote"], ctx.inputs["research"], stock.results.output, ctx.attachments[0].data


def die_paying(store):
    shop, given = Shop(dies=True), {"decisions": {"approval-1": "approve"}, "new_run_id": "killed", "tenant": "acme"}
    asyncio.run(resume_graph(shop.graph, "waiting", store=store, budget=ExecutionBudget(), **given, **shop.options))


def searching():
    """Five requests are all that its one specialist may make."""
    model = Scripted(lambda turn: [("search", {"page": turn})], seconds=0.1)
    agent = searcher(model.model, model_settings={"max_tokens": 300})
    return model, Setup(chain(search=Specialist(agent, budget=ExecutionBudget(max_model_requests=5))), prices=PRICES)


async def leave_to_workers(store):
    """One run that no worker has had, and one that was handed over after two requests."""
    budget, (model, setup), drain = ExecutionBudget(max_duration_seconds=None), searching(), Drain()
    for id in ("queued", "handed-over"):
        row = await submit(store.resolve(), "stored", "Search.", budget=budget, run_id=id, tenant="acme")
    work = asyncio.create_task(take_over(setup.graph, store.resolve(), row.ticket, drain, **setup.options))
    await soon(lambda: len(model.requests) == 2)
    await drain.come_to_rest(work, 5)
    await cancel_and_wait([work])


async def make(folder):
    store, shop, more = folder / "runs.db", Shop(), ExecutionBudget()
    query, chat = (
        ["Buy a café table.", BinaryContent(b"\x89PNG", media_type="image/png")],
        [ModelRequest.user_text_prompt("Hi.")],
    )
    folder.mkdir()
    options = {"store": store, **shop.options}
    await run_graph(
        shop.graph, query, run_id="stopped", budget=ExecutionBudget(max_tool_calls=1), message_history=chat, **options
    )
    await resume_graph(shop.graph, "stopped", new_run_id="waiting", budget=more, reason="More calls", **options)
    await run_graph(shop.graph, query, run_id="half-done", budget=ExecutionBudget(max_model_requests=2), **options)
    command("audit", "keygen", folder / "test-only")
    audit = Audit(public_key=(folder / "test-only.pub").read_text())
    await run_graph(shop.quote, "Quote it.", run_id="sealed", store=store, audit=audit)
    await set_quota("acme", max_cost_usd=20, max_total_tokens=10**6, per="total", store=store)
    await leave_to_workers(store)
    (process := processes.Process(target=die_paying, args=(store,))).start()
    process.join()
    time.sleep(7)
    ids = ("stopped", "waiting", "killed", "half-done", "sealed")
    results = {id: (await load_run(id, store=store)).model_dump(mode="json") for id in ids}
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    from tests import stored_chain  # So that its classes are not stored as those of `__main__`.

    asyncio.run(stored_chain.make(STORES / f"format-{len(MIGRATIONS)}"))
