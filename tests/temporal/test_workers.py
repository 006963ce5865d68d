"""Runs on workers, through a real Temporal server."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import pytest
import temporalio.client
from pydantic_ai import Agent, BinaryContent, ModelRequest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agent_utilities import (
    AgentGraph,
    AlreadyResumed,
    Audit,
    ConfigurationError,
    ExecutionBudget,
    Gateway,
    NotWritten,
    Setup,
    Specialist,
    Verdict,
    current_run,
    load_quota,
    load_run,
    run_graph,
    set_quota,
)
from agent_utilities.cli.app import app
from agent_utilities.temporal import Client, run_worker
from tests.databases import allow_writes, connect, in_postgres, in_sqlite, lock, refuse_writes, sql
from tests.fleet import Fleet
from tests.helpers import (
    PRICES,
    Scripted,
    chain,
    command,
    dimension,
    done,
    events_in,
    output,
    pending,
    plan,
    searcher,
    soon,
    statuses,
    step,
    turns,
)
from tests.provider import Say
from tests.servers import free_port
from tests.site import API, Page, Remote

pytestmark = [pytest.mark.anyio, in_postgres]


@pytest.fixture
async def fleet(temporal, store):
    yield (fleet := Fleet(temporal, store, await temporalio.client.Client.connect(temporal.address)))
    await fleet.stop_workers()


def endless(seconds=0.1):
    return Scripted(lambda turn: [("search", {"page": turn})], seconds=seconds)


async def forever(ctx):
    await asyncio.Event().wait()


class TestARun:
    @pytest.mark.only_in("sqlite", "postgres")
    async def test_goes_to_a_worker_and_nothing_of_it_to_temporal(self, fleet):
        async def repeat(ctx):
            return (
                f"{ctx.query}|{ctx.attachments[0].data.decode()}|{ctx.message_history[0].parts[0].content}|{ctx.deps}"
            )

        fleet.add_worker(Setup(repeat, deps="secret deps"))
        query = ["secret query", BinaryContent(b"secret file", media_type="image/png")]
        id = await fleet.client.submit(
            fleet.queue, query, message_history=[ModelRequest.user_text_prompt("secret chat")]
        )
        result = await fleet.result(id)
        assert output(result) == "secret query|secret file|secret chat|secret deps"
        assert result.metadata.takeovers == 0
        assert [it["outcome"] for it in fleet.log_of(result) if it["channel"] == "run"] == ["allowed", "ok"]
        await (workflow := await fleet.workflow(id)).result()
        history = b"".join(it.SerializeToString() for it in (await workflow.fetch_history()).events)
        assert id.encode() in history
        assert b"secret" not in history

    async def test_shows_temporal_no_error_either(self, fleet):
        id = await fleet.submit()
        sql(fleet.store, "ALTER TABLE audit RENAME COLUMN seq TO secret")  # The server's hint would name it.
        fleet.add_worker(lambda ctx: int("secret"))
        workflow = await fleet.workflow(id)

        async def failed_attempt():
            return next(
                (it for it in (await workflow.describe()).raw_description.pending_activities if it.attempt > 1), None
            )

        failure = (await soon(failed_attempt)).last_failure
        assert failure.message == "ConfigurationError"
        assert not failure.HasField("cause")
        sql(fleet.store, "ALTER TABLE audit RENAME COLUMN secret TO seq")
        assert "secret" in (await fleet.result(id)).error
        await workflow.result()
        history = await workflow.fetch_history()
        assert not any(b"secret" in it.SerializeToString() for it in history.events)

    async def test_has_the_caps_that_it_was_given_and_else_its_workers_and_a_stop_is_not_retried(self, fleet):
        model = endless(0)
        fleet.add_worker(
            Setup(searcher(model.model), budget=ExecutionBudget(max_tool_calls=2, max_cost_usd=None), prices=PRICES)
        )
        for caps, calls in (({"max_model_requests": 9}, 2), ({"max_tool_calls": 4}, 4)):
            model.requests.clear()
            result = await fleet.result(id := await fleet.submit(**caps))
            assert dimension(result) == "tool_calls"
            assert result.metadata.usage.tool_calls == calls
            await (await fleet.workflow(id)).result()
            assert len(model.requests) == calls + 1

    async def test_that_needs_review_is_resumed_on_a_worker_once(self, fleet):
        async def ask(ctx):
            await current_run().approve("Go on")
            return "approved"

        await set_quota("acme", max_cost_usd=1, per="day", store=fleet.store)
        fleet.add_worker(chain(first=lambda ctx: uuid.uuid4().hex, ask=ask))
        first = await fleet.result(id := await fleet.submit(tenant="acme"))
        given = {"budget": ExecutionBudget(), "decisions": {"approval-1": "approve"}, "reason": "Checked"}
        second = await fleet.result(await fleet.client.resume(id, **given))
        assert pending(first) == ["approval"]
        assert output(second) == "approved"
        assert second.metadata.tenant == "acme"
        assert second.results.partial_results["first"] == first.results.partial_results["first"]
        assert second.metadata.resumed_from == id
        assert second.metadata.total_usage.node_transitions == 3
        assert [(it["outcome"], it["reason"]) for it in fleet.log_of(second)[:2]] == [
            ("allowed", "Checked"),
            ("approve", "decisions"),
        ]
        with pytest.raises(AlreadyResumed):
            await fleet.client.resume(id, **given)

    @pytest.mark.parametrize("a_worker_comes", [False, True])
    async def test_spends_its_deadline_in_the_queue(self, fleet, a_worker_comes):
        id = await fleet.submit(max_duration_seconds=0.5)
        assert (await load_run(id, store=fleet.store)).metadata.outcome == "running"
        assert "queued" in command("runs", "list", "--store", fleet.store).stdout
        if a_worker_comes:
            await asyncio.sleep(0.5)
            fleet.add_worker(done)
            await (await fleet.workflow(id)).result()
        result = await fleet.result(id)
        assert dimension(result) == "duration"
        assert result.metadata.usage.node_transitions == 0
        assert result.metadata.usage.duration_seconds >= 0.5
        assert fleet.log_of(result)[-1]["reason"] == "duration"
        if not a_worker_comes:
            assert f"on the queue {fleet.queue!r}" in result.error

    @pytest.mark.parametrize("days_off", [-40, 40])
    async def test_keeps_the_databases_time_whatever_the_workers_clock_says(self, fleet, monkeypatch, days_off):
        async def left(ctx):
            async with current_run().spend("it", max_usd=0.5):
                return current_run().remaining.max_duration_seconds

        before = await set_quota("acme", max_cost_usd=1, per="month", store=fleet.store)
        id, true_time = await fleet.submit(tenant="acme", max_duration_seconds=100), time.time
        await asyncio.sleep(0.3)
        monkeypatch.setattr(time, "time", lambda: true_time() + days_off * 86_400)
        fleet.add_worker(left)
        assert 50 < output(await fleet.result(id)) < 99.7
        after = await load_quota("acme", store=fleet.store)
        assert after.cost_usd == Decimal("0.5")
        assert after.resets_at == before.resets_at

    async def test_is_cancelled_in_the_queue_or_on_its_worker(self, fleet):
        waiting = asyncio.create_task(fleet.result(id := await fleet.submit()))
        assert (await fleet.client.cancel(id)).metadata.outcome == "cancelled"
        assert (await waiting).metadata.outcome == "cancelled"
        assert ["digest" in it for it in fleet.log_of(await waiting)] == [False] * 2  # Its worker might have sealed it.

        fleet.add_worker(chain(first=done, second=forever))
        id = await fleet.submit()
        await soon(lambda: sql(fleet.store, "SELECT 1 FROM journal WHERE kind = 'step_finished'"))
        result = await fleet.client.cancel(id)
        assert result.metadata.outcome == "cancelled"
        assert result.results.partial_results == {"first": "done"}
        assert result.metadata.takeovers == 0
        assert "digest" in fleet.log_of(result)[0]
        assert await fleet.client.cancel(id) == result

    async def test_is_cancelled_from_temporals_side_too(self, fleet, tmp_path):
        await (workflow := await fleet.workflow(id := await fleet.submit())).cancel()
        command("audit", "keygen", tmp_path / "it")
        fleet.add_worker(Setup(forever, audit=Audit(public_key=(tmp_path / "it.pub").read_text())))
        with pytest.raises(temporalio.client.WorkflowFailureError):
            await workflow.result()
        result = await load_run(id, store=fleet.store)
        assert result.metadata.outcome == "cancelled"
        assert ["sealed" in it for it in fleet.log_of(result)] == [True] * 2

    async def test_is_delivered_again_if_its_store_fails(self, fleet):
        tries = []

        async def second(ctx):
            tries.append(1)
            if len(tries) == 1:
                refuse_writes(fleet.store)
                try:
                    await current_run().write("it", lambda: tries.append("never"))
                finally:
                    allow_writes(fleet.store)

        fleet.add_worker(chain(first=done, second=second))
        result = await fleet.result(await fleet.submit())
        assert output(result) is None
        assert tries == [1, 1]
        assert result.metadata.takeovers == 1


class TestAHandover:
    async def hand_over(self, fleet, condition, target, **options):
        await soon(condition)
        await fleet.stop_workers()
        fleet.add_worker(target, **options)

    async def test_cuts_no_call_off_and_keeps_one_budget_and_one_record(self, fleet):
        model, remote, heads = endless(), Remote(Page(seconds=0.1)), []

        async def search(page: int) -> str:
            return f"{page} {(await current_run().http.post(API, json=page)).text}"

        graph = chain(first=done, search=Agent(model.model, tools=[search], model_settings={"max_tokens": 300}))
        setup = Setup(
            graph, gateway=remote.gateway(), prices=PRICES, audit=Audit(on_head=lambda *head: heads.append(head))
        )
        await set_quota("acme", max_cost_usd=5, per="day", store=fleet.store)
        fleet.add_worker(setup)
        id = await fleet.submit(tenant="acme", max_model_requests=8, max_node_transitions=2)
        await self.hand_over(fleet, lambda: len(model.requests) >= 2, setup)
        await self.hand_over(fleet, lambda: len(remote.hits) >= 4, setup)
        result = await fleet.result(id)

        metadata, usage = result.metadata, result.metadata.usage
        assert dimension(result) == "model_requests"
        assert metadata.run_id == id
        assert metadata.resumed_from is None
        assert metadata.takeovers == 2
        assert len(model.requests) == 8
        assert [json.loads(hit.body) for hit in remote.hits] == list(range(8))
        assert usage.cost_usd == Decimal("0.16")
        assert usage.estimated_cost_usd == 0
        assert usage.tool_calls == 8
        assert usage.side_effects == 8
        assert metadata.total_usage == usage
        assert metadata.usage_by_step["search"].cost_usd == usage.cost_usd
        assert statuses(result) == ["ok"] * 8
        assert [it.seq for it in result.external_calls] == list(range(1, 9))
        assert (await load_quota("acme", store=fleet.store)).cost_usd == usage.cost_usd
        log = fleet.log_of(result)
        run_outcomes = [it["outcome"] for it in log if it["channel"] == "run"]
        assert run_outcomes[1:-1] == ["handed_over", "taken_over"] * 2
        admitted = [it for it in log if it["channel"] in ("model", "tool") and it["outcome"] != "denied"]
        records_per_call = Counter(it["operation"] for it in admitted)
        assert set(records_per_call.values()) == {2}
        _, _, last_head = heads[-1]
        assert last_head == metadata.audit_head
        page = command("report", id, "-o", "-", "--store", fleet.store).stdout
        assert "Taken over 2 time(s)" in page
        bars = re.findall(r'left:([\d.]+)%;width:([\d.]+)%"\s+title="search: (?:interrupted|failed)', page)
        starts, ends = [float(left) for left, _ in bars], [float(left) + float(width) for left, width in bars]
        assert len(bars) == 3
        assert all(end <= start + 0.02 for end, start in zip(ends, starts[1:], strict=False))  # They are rounded.

    @pytest.mark.parametrize("owner", ["specialist", "nested run"])
    async def test_keeps_the_budgets_inside_the_run_too(self, fleet, owner):
        model, own = endless(), ExecutionBudget(max_model_requests=5)
        agent = searcher(model.model, model_settings={"max_tokens": 300})

        async def nest(ctx):
            return (await run_graph(agent, "go", budget=own)).metadata.usage.model_requests

        setup = Setup(chain(it=Specialist(agent, budget=own) if owner == "specialist" else nest), prices=PRICES)
        fleet.add_worker(setup, grace_seconds=0.4)
        id = await fleet.submit()
        await self.hand_over(fleet, lambda: model.requests, setup)
        result = await fleet.result(id)
        assert len(model.requests) == 5
        assert result.metadata.usage_by_step["it"].model_requests == 5
        assert result.metadata.takeovers == 1
        if owner == "specialist":
            assert dimension(result) == "model_requests"
        else:
            assert output(result) == 5

    async def test_pays_for_a_nested_runs_wrap_up_once(self, fleet):
        model, answers = Scripted(lambda turn: "the gist"), []
        inner = AgentGraph({"it": done}, plan(step("a", "it"), step("b", "it", "a")), wrap_up=model.model)

        async def nest(ctx):
            answers.append(
                (
                    await run_graph(inner, "go", budget=ExecutionBudget(max_node_transitions=1, max_cost_usd=None))
                ).results.output
            )
            return answers if len(answers) > 1 else await forever(ctx)

        setup = Setup(nest, prices=PRICES, budget=ExecutionBudget(max_cost_usd=None))
        fleet.add_worker(setup, grace_seconds=0)
        id = await fleet.submit()
        await self.hand_over(fleet, lambda: answers, setup)
        assert output(await fleet.result(id)) == ["the gist"] * 2
        assert len(model.requests) == 1

    async def test_tries_no_failed_step_again_and_takes_no_interrupted_one_for_finished(self, fleet):
        deploys, waits = [], []

        async def deploy(ctx):
            deploys.append(1)
            raise NotWritten("no such host")

        async def stubborn(ctx):
            waits.append(1)
            try:
                return "whole" if len(waits) > 1 else await forever(ctx)
            except BaseException:
                return "partial"

        team = {"deploy": Specialist(deploy, effect="write"), "stubborn": stubborn}
        fleet.add_worker(graph := AgentGraph(team, plan(step("a", "deploy"), step("b", "stubborn"))), grace_seconds=0)
        id = await fleet.submit()
        await self.hand_over(fleet, lambda: sql(fleet.store, "SELECT 1 FROM journal WHERE kind = 'step_failed'"), graph)
        result = await fleet.result(id)
        assert deploys == [1]
        assert result.results.partial_results == {"b": "whole"}
        assert result.error == "Step 'a' failed: NotWritten: no such host"

    @pytest.mark.parametrize("inside", ["a declared write", "a spend block", "a tool that would be barred"])
    async def test_gives_the_whole_grace_to_what_would_be_lost(self, fleet, inside):
        remote = Remote(Page(seconds=0.2))

        async def fetch(ctx=None):
            return len([await current_run().http.get(API) for _ in range(9)])

        async def pay(ctx):
            async with current_run().spend("it", max_usd=6):
                return await fetch()

        async def tool() -> int:
            return await fetch()

        agent = Agent(turns(("tool", {})).model, tools=[tool], model_settings={"max_tokens": 300})
        worker = {"a declared write": Specialist(fetch, effect="write"), "a spend block": pay}.get(inside, agent)
        setup = Setup(
            chain(it=worker, last=Specialist(done, budget=ExecutionBudget(max_duration_seconds=0.5))),
            gateway=remote.gateway(),
            prices=PRICES,
        )
        fleet.add_worker(setup, grace_seconds=3)
        id = await fleet.submit(max_tool_calls=1)
        await soon(lambda: remote.hits)
        await fleet.stop_workers()
        await asyncio.sleep(0.5)  # The last step has not begun, so this is none of its time.
        fleet.add_worker(setup)
        result = await fleet.result(id)
        assert output(result) == "done"
        assert len(remote.hits) == 9
        assert result.metadata.takeovers == 1

    async def test_parks_a_function_between_its_writes_and_can_still_be_cancelled(self, fleet):
        remote = Remote(Page(seconds=0.1))

        async def post_forever(ctx):
            for number in range(1_000):
                await current_run().http.post(API, json=number)

        setup = Setup(post_forever, gateway=remote.gateway())
        fleet.add_worker(setup, grace_seconds=1)
        id = await fleet.submit(max_side_effects=1_000, max_external_attempts=1_000)
        await self.hand_over(fleet, lambda: remote.hits, setup, grace_seconds=600)
        sent = len(remote.hits)
        await soon(lambda: len(remote.hits) > sent)
        stopping = asyncio.create_task(fleet.stop_workers())
        await asyncio.sleep(0.3)
        async with asyncio.timeout(20):
            assert (await fleet.client.cancel(id)).metadata.outcome == "cancelled"
        await stopping
        assert [json.loads(hit.body) for hit in remote.hits] == list(range(len(remote.hits)))

    @pytest.mark.parametrize("waits_by", ["timeout", "wait"])
    async def test_is_not_seen_by_a_steps_own_timeouts(self, fleet, waits_by):
        remote, is_over = Remote(Page(seconds=0.05)), asyncio.Event()

        async def post_each(ctx):
            for number in range(30):
                post = current_run().http.post(API, json=number)
                if waits_by == "timeout":
                    with suppress(TimeoutError):
                        await asyncio.wait_for(post, 0.5)
                elif not (await asyncio.wait([asyncio.gather(post, return_exceptions=True)], timeout=0.5))[0]:
                    return "gave up"
            return "posted"

        team = {"post": post_each, "slow": lambda ctx: is_over.wait()}
        setup = Setup(AgentGraph(team, plan(step("a", "post"), step("b", "slow"))), gateway=remote.gateway())
        fleet.add_worker(setup, grace_seconds=1.6)
        id = await fleet.submit(max_side_effects=30)
        await self.hand_over(fleet, lambda: remote.hits, setup)
        is_over.set()
        assert output(await fleet.result(id))["a"] == "posted"
        assert [json.loads(hit.body) for hit in remote.hits] == list(range(30))

    async def test_that_cuts_a_declared_write_off_leaves_it_in_doubt_whatever_it_returns(self, fleet):
        async def deploy(ctx):
            with suppress(asyncio.CancelledError):
                await forever(ctx)

        fleet.add_worker(graph := chain(deploy=Specialist(deploy, effect="write")), grace_seconds=0)
        id = await fleet.submit()
        await self.hand_over(
            fleet, lambda: sql(fleet.store, "SELECT 1 FROM journal WHERE kind = 'write_changed'"), graph
        )
        assert pending(await fleet.result(id)) == ["ambiguous_write"]

    async def test_goes_on_polling_the_same_job(self, fleet):
        is_done, remote = False, Remote(lambda hit: Page(body={"done": is_done}))

        async def export(ctx):
            await current_run().http.post(API, json="export")
            job = await current_run().poll(API, operation="job", until=lambda it: it.json()["done"], interval=0.1)
            return job.json()

        fleet.add_worker(setup := Setup(export, gateway=remote.gateway()), grace_seconds=0.6)
        id = await fleet.submit()
        await self.hand_over(fleet, lambda: len(remote.hits) > 1, setup)
        is_done = True
        result = await fleet.result(id)
        assert output(result) == {"done": True}
        assert remote.seen.count("POST /") == 1
        assert result.metadata.takeovers == 1

    async def test_as_a_run_is_being_taken_up_is_no_death(self, fleet):
        id = await fleet.submit()
        with connect(fleet.store) as database:
            lock(database)
            fleet.add_worker(done)
            await soon(lambda: sql(fleet.store, "SELECT 1 FROM pg_locks WHERE NOT granted"))
            stopping = asyncio.create_task(fleet.stop_workers())
            await asyncio.sleep(0.3)
            database.rollback()
        await stopping
        fleet.add_worker(done)
        result = await fleet.result(id)
        assert output(result) == "done"
        assert [it["reason"] for it in fleet.log_of(result) if it["outcome"] == "taken_over"] == [""]

    async def test_gives_no_more_replans(self, fleet):
        plans = []

        async def planner(ctx):
            plans.append(1)
            await asyncio.sleep(0.2)
            return plan(step(f"s{len(plans)}"))

        graph = AgentGraph({"worker": done}, planner, lambda ctx: Verdict(ok=False, feedback="No."))
        fleet.add_worker(graph)
        id = await fleet.submit()
        await self.hand_over(fleet, lambda: len(plans) == 2, graph)
        result = await fleet.result(id)
        assert result.metadata.outcome == "unverified"
        assert len(plans) == 3
        assert result.metadata.takeovers == 1

    async def test_gives_no_more_time_and_charges_what_outlasts_the_grace(self, fleet):
        model = endless(60)
        setup = Setup(searcher(model.model, model_settings={"max_tokens": 300}), prices=PRICES)
        fleet.add_worker(setup, grace_seconds=0.1)
        id = await fleet.submit(max_duration_seconds=4)
        await self.hand_over(fleet, lambda: model.requests, setup)
        await (await fleet.workflow(id)).result()
        result = await fleet.result(id)
        usage = result.metadata.usage
        assert dimension(result) == "duration"
        assert len(model.requests) == 2
        assert usage.model_requests == 2
        assert usage.cost_usd == usage.estimated_cost_usd > Decimal("0.6")
        deadlines_ms = [it["remaining"]["duration_ms"] + it["elapsed_ms"] for it in fleet.log_of(result)[:-3]]
        assert all(it <= 4_000 for it in deadlines_ms)

    async def test_does_not_undo_a_stop(self, fleet):
        async def greedy(ctx):
            await soon(lambda: started)
            async with current_run().spend("it", max_usd=2):
                return "bought"

        async def slow(ctx):
            started.append(1)
            await forever(ctx)

        started, graph = [], AgentGraph({"greedy": greedy, "slow": slow}, plan(step("a", "greedy"), step("b", "slow")))
        await set_quota("acme", max_cost_usd=1, per="day", store=fleet.store)
        fleet.add_worker(graph, grace_seconds=0)
        id = await fleet.submit(tenant="acme")
        await soon(lambda: sql(fleet.store, "SELECT 1 FROM journal WHERE kind = 'step_failed'"))
        await set_quota("acme", max_cost_usd=10, per="day", store=fleet.store)
        await self.hand_over(fleet, lambda: True, graph)
        result = await fleet.result(id)
        assert dimension(result) == "tenant_quota"
        assert started == [1]
        assert result.metadata.usage.cost_usd == 0
        assert "of $1.00 a day" in result.error

    async def test_to_a_graph_that_no_longer_fits_ends_the_run_and_keeps_its_work(self, fleet):
        fleet.add_worker(chain(first=done, second=forever), grace_seconds=0)
        id = await fleet.submit()
        await self.hand_over(
            fleet, lambda: sql(fleet.store, "SELECT 1 FROM journal WHERE kind = 'step_finished'"), done
        )
        result = await fleet.result(id)
        assert result.metadata.outcome == "error"
        assert result.results.partial_results == {"first": "done"}
        assert "The graph no longer fits" in result.error
        await self.hand_over(fleet, lambda: True, chain(first=forever, second=done))
        resumed_id = await fleet.client.resume(id, budget=ExecutionBudget())
        assert output(await fleet.result(resumed_id)) == "done"


def shop_setup():
    """What the worker processes run: a write, an agent whose tool writes, and another write."""
    site, diary = os.environ["SITE"], Path(os.environ["DIARY"])

    async def post(ctx):
        with diary.open("a") as file:
            file.write(f"{os.getpid()}\n")
        return (await current_run().http.post(site, json=f"step {len(ctx.inputs)}")).text

    async def mail(page: int) -> str:
        return f"{page} {(await current_run().http.post(site, json=page)).text}"

    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=os.environ["PROVIDER"], api_key="none"))
    agent = Agent(model, tools=[mail], model_settings={"max_tokens": 1_000})
    return Setup(replace(chain(first=post, agent=agent, last=post), name="shop"), gateway=Gateway(write=[site]))


def work(variables, words):
    os.environ.update(variables)
    sys.modules[__name__].SHOP = shop_setup()
    app(["worker", f"{__name__}:SHOP", *words])


class Shop:
    """Two worker processes. The one that has the run gets `signal` while its second model request is in flight."""

    def __init__(self, fleet, start, provide, serve, folder, number):
        self.fleet, self.diary, self.site, self.provider = fleet, folder / "diary", serve(), provide(self._reply)
        self._number, self.victim = number, None
        self.variables = {"SITE": self.site.url, "DIARY": str(self.diary), "PROVIDER": f"{self.provider.url}/v1"}
        self.processes = {
            it.pid: it for it in (start(work, self.variables, [*fleet.flags, "--queue", fleet.queue]) for _ in range(2))
        }

    def _reply(self, seen):
        if seen.number == 2:
            self.victim = self.processes[int(self.diary.read_text())]
            os.kill(self.victim.pid, self._number)
        turn = sum(message["role"] == "tool" for message in seen.body["messages"])
        return Say(calls=[("mail", {"page": turn})], reasoning=800) if turn < 3 else Say("mailed")

    async def run(self):
        await set_quota("acme", max_cost_usd=1, per="total", store=self.fleet.store)
        result = await self.fleet.result(
            await self.fleet.submit(tenant="acme", max_cost_usd=0.06, max_node_transitions=3)
        )
        assert output(result) == "ok"
        assert result.metadata.takeovers == 1
        await self.check(result)
        return result

    async def check(self, result):
        usage, quota = result.metadata.usage, await load_quota("acme", store=self.fleet.store)
        assert [json.loads(hit.body) for hit in self.site.hits] == ["step 0", 0, 1, 2, "step 1"]
        first_steps_pid, last_steps_pid = map(int, self.diary.read_text().split())
        assert first_steps_pid == self.victim.pid
        assert last_steps_pid != self.victim.pid
        assert self.provider.usd() - 1e-9 <= usage.cost_usd <= Decimal("0.06")
        assert quota.cost_usd == usage.cost_usd
        assert quota.estimated_cost_usd == usage.estimated_cost_usd
        assert quota.reserved_cost_usd == 0
        assert usage.model_requests == len(self.provider.requests)
        assert await load_run(result.metadata.run_id, store=self.fleet.store) == result


@pytest.mark.skipif(os.name != "posix", reason="It sends POSIX signals.")
class TestWorkerProcesses:
    @pytest.fixture
    def shop(self, fleet, start, provide, serve, tmp_path):
        return lambda number: Shop(fleet, start, provide, serve, tmp_path, number)

    async def test_after_a_kill_another_takes_the_run_over_within_15_s(self, shop):
        result = await (shop := shop(signal.SIGKILL)).run()
        assert len(shop.provider.requests) == 5
        assert result.metadata.usage.estimated_cost_usd > 0
        log = shop.fleet.log_of(result)
        [taken] = (number for number, it in enumerate(log) if it["outcome"] == "taken_over")
        before_the_kill = [it for it in log[:taken] if it["phase"] == "decision"][-1]
        assert before_the_kill["channel"] == "model"
        assert log[taken]["reason"] == "its worker was lost"
        assert log[taken]["elapsed_ms"] - before_the_kill["elapsed_ms"] < 15_000

    async def test_a_caller_that_lost_its_connection_and_its_worker_rejoins(self, shop, host, monkeypatch):
        fleet = (shop := shop(signal.SIGKILL)).fleet
        for name, value in shop.variables.items():
            monkeypatch.setenv(name, value)
        await set_quota("acme", max_cost_usd=1, per="total", store=fleet.store)
        options = {"store": fleet.store, "temporal": fleet.address, "queue": fleet.queue, "tenants": {"acme": "a" * 16}}
        one, other = [await host(shop_setup(), **options) for _ in range(2)]
        for client in (one, other):
            client.headers["authorization"], client.timeout = f"Bearer {'a' * 16}", 40
        body = {"prompt": "go", "background": True, "conversation_id": "c1", "budget": {"max_cost_usd": 0.06}}
        id = (await one.post("/invocations", json=body)).json()["run_id"]
        async with one.stream("GET", f"/runs/{id}/events") as answer:
            first = await anext(it async for it in answer.aiter_lines() if it.startswith("id: "))
        assert (await one.get("/ping")).json()["status"] == "HealthyBusy"
        rest = (await other.get(f"/runs/{id}/events", headers={"last-event-id": first.removeprefix("id: ")})).text
        told = events_in(rest)
        assert re.findall(r"^id: (\d+)", rest, re.MULTILINE) == [str(it) for it in range(2, len(told) + 2)]
        assert told[-1]["result"]["results"]["output"] == "ok", told[-1]["result"]["error"]
        assert shop.victim.exitcode == -signal.SIGKILL
        kinds = Counter(it["type"] for it in told)
        assert kinds["taken_over"] == 1
        assert kinds["step_started"] == kinds["step_finished"] + kinds["step_failed"]
        assert kinds["held"] == kinds["spent"]
        assert [it["output"] for it in (await other.get("/conversations/c1")).json()["turns"]] == ["ok"]
        await shop.check(await load_run(id, store=fleet.store))

    async def test_one_that_was_paused_past_its_lease_spends_nothing_when_it_wakes(self, shop):
        result = await (shop := shop(signal.SIGSTOP)).run()
        os.kill(shop.victim.pid, signal.SIGCONT)
        await asyncio.sleep(1.5)  # Its model's reply is waiting for it, with a write to make.
        shop.victim.terminate()
        await asyncio.to_thread(shop.victim.join, 30)
        assert shop.victim.exitcode == 0
        assert len(shop.provider.requests) == 5
        await shop.check(result)

    async def test_one_that_is_told_to_stop_hands_its_run_over_and_nothing_is_paid_twice(self, shop):
        result = await (shop := shop(signal.SIGTERM)).run()
        await asyncio.to_thread(shop.victim.join, 30)
        assert shop.victim.exitcode == 0
        assert len(shop.provider.requests) == 4
        assert result.metadata.usage.estimated_cost_usd == 0


class TestTheService:
    @pytest.fixture
    async def client(self, fleet, host):
        graph = replace(chain(a=done), name=fleet.queue)
        return await host(graph, store=fleet.store, temporal=fleet.address, max_runs=1, max_queued=0)

    async def test_has_room_again_once_a_queued_run_is_cancelled(self, client):
        async def start():
            return (await client.post("/invocations", json={"prompt": "go", "background": True})).json().get("run_id")

        id = await start()
        assert await start() is None
        assert (await client.post(f"/runs/{id}/cancel")).json()["metadata"]["outcome"] == "cancelled"
        async with asyncio.timeout(4):  # Less than a client waits between looks.
            id = await soon(start)
        await client.post(f"/runs/{id}/cancel")

    async def test_answers_503_while_temporal_is_down(self, host, store):
        client = await host(replace(chain(a=done), name="shop"), store=store, temporal=f"127.0.0.1:{free_port()}")
        assert (await client.post("/invocations", json={"prompt": "go", "background": True})).status_code == 503


class TestCommands:
    async def command(self, fleet, *words):
        return await asyncio.to_thread(command, *words, *fleet.flags)

    async def test_run_submits_and_waits_and_resume_goes_on(self, fleet, write):
        write(
            "jobs.py",
            f"from tests.helpers import *\nfrom dataclasses import replace\n"
            f"graph = replace(chain(a=done, b=done), name={fleet.queue!r})",
        )
        fleet.add_worker("jobs.py:graph", queue=None)
        await asyncio.sleep(0)  # It loads the file now, and not while the command's thread does.
        stopped = await self.command(
            fleet, "run", "jobs.py:graph", "go", "--max-node-transitions", "1", "--run-id", "one"
        )
        assert stopped.exit_code == 3
        assert f"--max-node-transitions 2 --temporal {fleet.address}" in stopped.stderr
        resumed = await self.command(fleet, "resume", "one")
        assert resumed.exit_code == 0
        assert resumed.stdout == "done\n"

    async def test_a_run_is_cancelled_by_its_id_or_by_ctrl_c(self, fleet):
        words = "run", "tests.helpers:done", "go", "--queue", fleet.queue
        detached = await self.command(fleet, *words, "--detach")
        id, down = detached.stdout.strip(), f"127.0.0.1:{free_port()}"
        assert "Cancel it first" in command("runs", "delete", id, "--store", fleet.store).stderr
        cancelled = await asyncio.to_thread(command, "cancel", id, "--temporal", down, "--store", fleet.store)
        assert cancelled.stdout == "Cancelled.\n"

        with subprocess.Popen(
            [sys.executable, "-m", "agent_utilities", *words, *fleet.flags], stderr=subprocess.PIPE, text=True
        ) as process:
            assert process.stderr.readline().endswith(f"to the queue {fleet.queue!r}.\n")
            process.send_signal(signal.SIGINT)
            assert process.stderr.read().startswith("cancelled")
            assert process.wait() == 1
        assert sql(fleet.store, "SELECT outcome FROM runs") == [("cancelled",)] * 2


@in_sqlite
class TestMistakes:
    async def test_are_refused_before_anything_is_queued(self, fleet):
        await run_graph(done, "go", store=fleet.store, run_id="local")
        for call, message in (
            (fleet.submit(tenant="acme"), "has no quota"),
            (fleet.client.submit(fleet.queue, "go", run_id="local"), "already has a run"),
            (fleet.client.submit("", "go"), "A queue is named"),
            (fleet.client.cancel("local"), "was not submitted"),
            (fleet.client.result("other"), "has no run"),
            (fleet.client.resume("local", budget=None), "needs budget="),
            (Client.connect(f"127.0.0.1:{free_port()}", store=fleet.store), "reached at .{17}: Connection refused.$"),
            (fleet.client.resume("local", budget=ExecutionBudget()), "never on a queue"),
            (run_worker(Agent(name="a"), temporal=fleet.address, store=fleet.store), "must either be set"),
            (run_worker(chain(a=done), temporal=fleet.address, store=fleet.store), "Name the graph"),
            (run_worker(lambda ctx: 1, temporal=fleet.address, store=fleet.store), "Name the graph"),
        ):
            with pytest.raises(ConfigurationError, match=message):
                await call
        assert sql(fleet.store, "SELECT id FROM runs") == [("local",)]

    async def test_no_command_sends_a_run_to_a_queue_that_another_folders_graph_can_have(self, fleet, write):
        text = (
            "specialists: {a: {function: 'tests.helpers:done'}}\nplanner: {steps: [{id: a, specialist: a, task: go}]}\n"
        )
        write("graph.yaml", text)
        write("agent.yaml", text)
        write("named.yaml", f"{text}name: {fleet.queue!r}")  # Unquoted, some hex names are numbers.
        write("main.py", "from tests.helpers import *\ngraph, agent = chain(a=done), Agent('test')")
        await run_graph(done, "go", store=fleet.store, run_id="local")

        async def submit(*words):
            return await asyncio.to_thread(command, *words, "--detach", *fleet.flags)

        for target in ("graph.yaml", "agent.yaml", "main.py:graph", "main.py:agent", "main.py:done"):
            for words in (("run", target, "go"), ("resume", "local", "--target", target)):
                refused = await submit(*words)
                assert "has no name of its own" in refused.stderr
        accepted = await submit("run", "named.yaml", "go")
        assert accepted.exit_code == 0, accepted.stderr
        assert sql(fleet.store, "SELECT queue FROM runs WHERE id <> 'local'") == [(fleet.queue,)]

    async def test_a_run_that_temporal_does_not_take_leaves_nothing(self, fleet):
        elsewhere = await temporalio.client.Client.connect(fleet.address, namespace="nowhere")
        with pytest.raises(ConfigurationError, match="Temporal did not take the run"):
            await Client(elsewhere, fleet.store).submit(fleet.queue, "go")
        assert sql(fleet.store, "SELECT id FROM runs") == []
        with pytest.raises(ConfigurationError, match=r"worker: Namespace nowhere is not found\.$"):
            await run_worker(done, temporal=elsewhere, store=fleet.store)

    async def test_a_worker_with_another_store(self, fleet, tmp_path):
        fleet.add_worker(done, store=tmp_path / "another.db")
        result = await fleet.result(await fleet.submit())
        assert "the same store" in result.error

    async def test_a_run_with_which_workers_keep_dying_is_ended(self, fleet):
        id, starts = await fleet.submit(), []
        for stint in range(5):
            fleet.add_worker(lambda ctx: starts.append(1) or forever(ctx), grace_seconds=0)
            await soon(lambda stint=stint: len(starts) > stint)
            await fleet.stop_workers()
            sql(fleet.store, "DELETE FROM journal WHERE kind = 'handed_over'")  # As a kill would have left it.
        fleet.add_worker(done)
        result = await fleet.result(id)
        assert result.metadata.outcome == "error"
        assert "5 workers died with this run" in result.error
