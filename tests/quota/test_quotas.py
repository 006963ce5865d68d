"""Tenants' quotas, in either store."""

import asyncio
import json
import os
import random
import signal
import time
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pydantic_ai import Agent, Embedder
from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agent_utilities import (
    ConfigurationError,
    ExecutionBudget,
    Gateway,
    adjust_quota,
    current_run,
    load_quota,
    load_quota_sync,
    resume_graph,
    run_graph,
    run_graph_sync,
    set_quota,
    set_quota_sync,
)
from tests.databases import in_sqlite, sql
from tests.helpers import Scripted, chain, command, dimension, done, fan, output, search_forever, searcher, soon
from tests.kills import processes
from tests.provider import Say
from tests.servers import until

pytestmark = pytest.mark.anyio


class Acme:
    def __init__(self, store):
        self.store = store

    async def may_use(self, usd, per="day", **more):
        await set_quota("acme", max_cost_usd=usd, per=per, store=self.store, **more)

    def run(self, graph, gateway=None, **caps):
        budget = ExecutionBudget(**{"max_duration_seconds": 30} | caps)
        return asyncio.create_task(
            run_graph(graph, "go", store=self.store, tenant="acme", budget=budget, gateway=gateway)
        )

    async def use(self):
        """Spent, estimated and held."""
        quota = await load_quota("acme", store=self.store)
        return float(quota.cost_usd), float(quota.estimated_cost_usd), float(quota.reserved_cost_usd)

    async def has_rows(self, count):
        await soon(lambda: sql(self.store, "SELECT count(*) FROM holds") == [(count,)])


@pytest.fixture
async def acme(store):
    await (acme := Acme(store)).may_use(1)
    return acme


def buying(most, cost=None, then=None):
    async def buy(ctx):
        async with current_run().spend("it", max_usd=most) as hold:
            if then:
                await then()
            if cost is not None:
                hold.settle(cost)
        return "bought"

    return buy


class TestADenial:
    async def test_names_the_quota_and_its_reset_and_keeps_the_work(self, acme, provide):
        await acme.may_use(0.05)
        provider = provide(lambda seen: search_forever(seen, reasoning=500))
        result = await acme.run(chain(first=done, search=searcher(provider.model())))
        quota = await load_quota("acme", store=acme.store)
        assert dimension(result) == "tenant_quota"
        assert result.results.partial_results == {"first": "done"}
        assert 0.045 < provider.usd() <= 0.05
        assert float(quota.cost_usd) == float(result.metadata.usage.cost_usd) == pytest.approx(provider.usd())
        assert quota.total_tokens == provider.tokens
        assert quota.reserved_cost_usd == 0
        assert result.metadata.usage.model_requests == len(provider.requests)
        assert result.metadata.quota_resets_at == quota.resets_at
        assert "of $0.05 a day" in result.error
        assert f"resets at {quota.resets_at:%Y-%m-%d} 00:00 UTC" in result.error

    async def test_can_be_of_tokens(self, acme, provide):
        await acme.may_use(1, "total", max_total_tokens=3_000)
        provider = provide(lambda seen: search_forever(seen, reasoning=200))
        result = await acme.run(searcher(provider.model()), max_total_tokens=None, max_cost_usd=None)
        assert dimension(result) == "tenant_quota"
        assert 2_000 < provider.tokens <= 3_000
        assert "of 3,000 tokens in all" in result.error
        assert "never resets. Raise its max_total_tokens." in result.error

    async def test_names_the_money_if_tokens_are_short_too(self, acme, provide):
        await acme.may_use(0.000001, "total", max_total_tokens=10)
        result = await acme.run(Agent(provide(lambda seen: Say("Hi.")).model()))
        assert dimension(result) == "tenant_quota"
        assert "Raise its max_cost_usd." in result.error

    async def test_follows_a_reply_that_the_quota_cut(self, acme, provide):
        await acme.may_use(0.02)
        provider = provide(lambda seen: Say("word " * 8_000))
        result = await acme.run(Agent(provider.model()), max_total_tokens=None, max_cost_usd=None)
        assert dimension(result) == "tenant_quota"
        assert len(provider.requests) == 1
        assert provider.usd() <= 0.02
        assert result.results.unfinished["main"].text.startswith("word word")

    async def test_is_final_though_it_is_caught(self, acme):
        def stubborn(ctx):
            for usd in (2, 0.1):
                try:
                    with current_run().spend("it", max_usd=usd):
                        return "bought"
                except Exception:
                    continue
            return "nothing"

        assert dimension(await acme.run(stubborn)) == "tenant_quota"
        assert await acme.use() == (0, 0, 0)

    async def test_comes_only_past_the_quota(self, acme):
        assert output(await acme.run(buying(1, 1))) == "bought"
        assert output(await acme.run(Agent("test"))) != ""
        assert dimension(await acme.run(buying(0.000001))) == "tenant_quota"

    async def test_follows_a_bill_above_its_hold_which_is_booked_whole(self, acme):
        await acme.run(buying(0.5, 1.25))
        assert await acme.use() == (1.25, 0, 0)
        assert dimension(await acme.run(buying(0.01))) == "tenant_quota"


class TestABackstop:
    async def test_neither_replaces_nor_refills_a_budget(self, acme):
        await acme.may_use(100)
        result = await acme.run(chain(a=buying(0.3), b=buying(0.3)), max_cost_usd=0.5)
        assert dimension(result) == "cost_usd"
        assert await acme.use() == (0.3, 0.3, 0)

    async def test_takes_back_no_call_that_the_budget_had_admitted(self, acme, provide):
        agent = Agent(provide(lambda seen: Say("answer")).model())
        result = await acme.run(fan(agent, 4), max_model_requests=3)
        assert dimension(result) == "model_requests"
        assert len(result.results.partial_results) == 3

    async def test_is_kept_by_a_resumed_run(self, acme, store):
        graph, more = chain(a=buying(0.6, 0.6), b=buying(0.6, 0.6)), {"store": store, "budget": ExecutionBudget()}
        second = await resume_graph(graph, (await acme.run(graph)).metadata.run_id, **more)
        assert dimension(second) == "tenant_quota"
        assert second.metadata.tenant == "acme"
        await set_quota("globex", max_cost_usd=5, per="day", store=store)
        with pytest.raises(ConfigurationError, match="belongs to another tenant"):
            await resume_graph(graph, second.metadata.run_id, tenant="globex", **more)
        await acme.may_use(1.2)
        assert output(await resume_graph(graph, second.metadata.run_id, **more)) == "bought"
        assert await acme.use() == (1.2, 0, 0)

    async def test_covers_nested_runs_and_they_cannot_leave_it(self, acme):
        nested = await acme.run(lambda ctx: run_graph(fan(buying(0.4), 3), "go", tenant="acme"))
        assert dimension(nested) == "tenant_quota"
        assert await acme.use() == (0.8, 0.8, 0)
        as_another = await acme.run(lambda ctx: run_graph(done, "go", tenant="globex"))
        assert "Drop its tenant" in as_another.error

    async def test_covers_embeddings(self, acme, provide):
        provider = provide(lambda seen: Say())
        client = OpenAIProvider(base_url=f"{provider.url}/v1", api_key="none")

        async def embed_forever(ctx):
            model = current_run().embedding_model(OpenAIEmbeddingModel("text-embedding-3-small", provider=client))
            while True:
                await Embedder(model).embed_query("word " * 100)

        await acme.may_use(1, max_total_tokens=1_500)
        assert dimension(await acme.run(embed_forever)) == "tenant_quota"
        assert 900 < provider.tokens <= 1_500
        assert (await load_quota("acme", store=acme.store)).total_tokens == provider.tokens

    async def test_refuses_a_model_with_no_price_though_the_run_has_no_cost_cap(self, acme, provide):
        with pytest.raises(ConfigurationError, match="price"):
            await acme.run(Agent(provide(search_forever).model(name="home-made")), max_cost_usd=None)

    @pytest.mark.parametrize(("cap", "held"), [(10, 1), (0.25, 0.25)])
    async def test_bounds_a_spend_with_no_bound(self, acme, cap, held):
        result = await acme.run(buying(None), Gateway(approver=lambda request: True), max_cost_usd=cap)
        assert output(result) == "bought"
        assert result.metadata.usage.cost_usd == held
        assert await acme.use() == (held, held, 0)

    async def test_is_not_staked_whole_on_one_by_a_run_with_no_cap(self, acme):
        result = await acme.run(buying(None), Gateway(approver=lambda request: True), max_cost_usd=None)
        assert "give the run a max_cost_usd" in result.error
        assert await acme.use() == (0, 0, 0)

    async def test_can_be_lowered_under_a_run(self, acme):
        result = await acme.run(chain(a=buying(0.1, then=lambda: acme.may_use(0)), b=buying(0.1)))
        assert dimension(result) == "tenant_quota"
        assert list(result.results.partial_results) == ["a"]


class TestHeldIsNotSpent:
    async def test_calls_wait_for_other_runs_holds_in_order(self, acme):
        go_on, order = asyncio.Event(), []
        runs = [acme.run(buying(0.7, 0.1, go_on.wait))]
        await acme.has_rows(1)
        for most in (0.8, 0.25):  # The second would fit now, and would then keep the first out.

            async def note(most=most):
                order.append(most)

            runs.append(acme.run(buying(most, 0.1, note)))
            await acme.has_rows(len(runs))
        assert await acme.use() == (0, 0, 0.7)
        assert order == []
        go_on.set()
        assert [output(await it) for it in runs] == ["bought"] * 3
        assert await acme.use() == (0.3, 0, 0)
        assert order == [0.8, 0.25]

    @pytest.mark.parametrize("ending", ["deadline", "cancellation"])
    async def test_one_that_gives_up_waiting_owes_nothing(self, acme, ending):
        holder = acme.run(buying(1, then=asyncio.Event().wait))
        await acme.has_rows(1)
        if ending == "deadline":
            late = await acme.run(buying(0.5), max_duration_seconds=0.3)
            assert dimension(late) == "duration"
            assert late.metadata.usage.cost_usd == 0
        else:
            waiter = acme.run(buying(0.5))
            await acme.has_rows(2)
            waiter.cancel()
        await acme.has_rows(1)
        assert await acme.use() == (0, 0, 1)
        holder.cancel()
        await acme.has_rows(0)
        assert await acme.use() == (1, 1, 0)

    @pytest.mark.parametrize(("inner", "outcomes"), [(0.2, ["ok", "ok"]), (0.3, ["budget_exceeded", "ok"])])
    async def test_holders_that_wait_for_each_other_do_not_deadlock(self, acme, inner, outcomes):
        together = asyncio.Barrier(2)

        async def inside():
            await together.wait()
            await buying(inner, 0)(None)

        async def buy(ctx):
            async with current_run().spend("outer", max_usd=0.4) as hold:
                try:
                    await inside()
                finally:
                    hold.settle(0)

        results = await asyncio.gather(acme.run(buy), acme.run(buy))
        assert sorted(it.metadata.outcome for it in results) == outcomes
        assert {it.metadata.budget_dimension for it in results} <= {None, "tenant_quota"}

    @pytest.mark.parametrize("are_stored_apart", [False, True])
    async def test_one_that_waits_for_the_tenant_gives_way_to_a_holder_in_its_run(self, acme, are_stored_apart):
        async def then_buy_more():
            await acme.has_rows(3)
            await buying(0.1, 0.01)(None)

        async def both(ctx):
            async def call(step):
                if not are_stored_apart:
                    return await step(ctx)
                return output(await run_graph(step, "go", store=acme.store, tenant="acme"))

            holder = asyncio.create_task(call(buying(0.6, 0.01, then_buy_more)))
            await acme.has_rows(2)
            return await asyncio.gather(holder, call(buying(0.45, 0.01)))

        where = {} if are_stored_apart else {"store": acme.store, "tenant": "acme"}
        budget = ExecutionBudget(max_cost_usd=1.1, max_duration_seconds=30)
        tight = asyncio.create_task(run_graph(both, "go", budget=budget, **where))
        await acme.has_rows(1)
        bystander = acme.run(buying(0.5, 0.01))
        assert output(await tight) == ["bought"] * 2
        assert output(await bystander) == "bought"

    async def test_an_outage_longer_than_a_lease_makes_nobody_dead(self, acme):
        go_on = asyncio.Event()
        holder = acme.run(buying(0.7, 0.05, go_on.wait))
        await acme.has_rows(1)
        waiter = acme.run(buying(0.5, 0.05))
        await acme.has_rows(2)
        for _ in range(10):  # As whoever is back first finds them.
            sql(acme.store, "UPDATE runs SET lease_until = lease_until - 10")
            await asyncio.sleep(0.05)
        go_on.set()
        assert output(await holder) == "bought"
        assert output(await waiter) == "bought"
        assert await acme.use() == (0.1, 0, 0)

    async def test_a_model_inside_a_block_makes_do_with_what_is_free(self, acme, provide):
        provider = provide(lambda seen: Say("answer"))
        result = await acme.run(buying(0.99, 0.5, lambda: Agent(provider.model()).run("go")))
        assert output(result) == "bought"
        assert 256 <= provider.requests[0].cap < 1_000

    @pytest.mark.parametrize("seed", range(4))
    async def test_random_blocks_pass_no_quota_leak_no_hold_and_never_hang(self, acme, seed):
        dice, open_now, spent = random.Random(seed), [], []

        async def block(depth):
            async with current_run().spend("it", max_usd=(most := Decimal(dice.randint(1, 40)) / 100)) as hold:
                open_now.append(most)
                exposures.append(sum(open_now) + sum(spent))
                try:
                    await asyncio.sleep(dice.random() / 200)
                    await asyncio.gather(
                        *(block(depth - 1) for _ in range(dice.randint(0, depth))), return_exceptions=True
                    )
                finally:
                    open_now.remove(most)
                    spent.append(most * dice.randint(0, 3) / 10)
                    hold.settle(spent[-1])

        exposures, graph = [], fan(lambda ctx: block(2), 3)
        results = await asyncio.gather(*(acme.run(graph, max_cost_usd=dice.choice([0.5, 0.8, 5])) for _ in range(6)))
        assert {it.metadata.budget_dimension for it in results} <= {None, "cost_usd", "tenant_quota"}
        assert 0.6 < max(exposures) <= 1
        assert await acme.use() == (float(sum(spent)), 0, 0)
        assert sql(acme.store, "SELECT * FROM holds") == []


@in_sqlite
class TestWindows:
    @pytest.fixture
    def travel(self, monkeypatch):
        def travel(*to):
            offset = datetime(*to, tzinfo=UTC).timestamp() - time.monotonic()
            monkeypatch.setattr(time, "time", lambda: time.monotonic() + offset)

        travel(2127, 1, 30, 12)
        return travel

    @pytest.mark.parametrize(
        ("per", "resets_at", "outcomes"),
        [("day", (2127, 1, 31), [True, True]), ("month", (2127, 2, 1), [False, True]), ("total", None, [False, False])],
    )
    async def test_reset_at_midnight_utc(self, travel, acme, per, resets_at, outcomes):
        await acme.may_use(1, per)
        stopped = await acme.run(chain(a=buying(0.6), b=buying(0.6)))
        assert stopped.metadata.quota_resets_at == (resets_at and datetime(*resets_at, tzinfo=UTC))
        for day, is_ok in zip([(2127, 1, 31), (2127, 2, 1)], outcomes, strict=True):
            travel(*day)
            result = await acme.run(buying(0.6))
            assert (result.metadata.outcome == "ok") == is_ok

    async def test_a_hold_counts_against_the_window_in_which_it_is_settled(self, travel, acme):
        async def past_midnight():
            travel(2127, 1, 31, 0, 0, 0)
            assert await acme.use() == (0, 0, 0.7)

        travel(2127, 1, 30, 23, 59, 58)
        await acme.run(buying(0.3, 0.3))
        assert output(await acme.run(buying(0.7, 0.5, past_midnight))) == "bought"
        assert await acme.use() == (0.5, 0, 0)
        await acme.may_use(1, "month")
        travel(2127, 1, 29)
        assert await acme.use() == (0.8, 0, 0)
        await acme.may_use(1, "day")
        assert await acme.use() == (0.5, 0, 0)


def race(url, store, together):
    agent = searcher(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none")))

    async def three_runs():
        return await asyncio.gather(*(Acme(store).run(agent, max_duration_seconds=60) for _ in range(3)))

    together.wait()
    results = asyncio.run(three_runs())
    assert {dimension(it) for it in results} == {"tenant_quota"}
    assert sum(it.metadata.usage.model_requests for it in results) > 0


def hold_and_signal(store, number, usd):
    async def pause():
        os.kill(os.getpid(), number)

    run_graph_sync(chain(a=buying(usd, 0.1, pause), b=buying(0.01, 0.01)), "go", store=store, tenant="acme")


@pytest.mark.skipif(os.name != "posix", reason="It forks, and sends POSIX signals.")
class TestAcrossProcesses:
    def test_four_that_race_are_billed_nearly_the_quota_and_no_more(self, store, provide, start):
        set_quota_sync("acme", max_cost_usd=1, per="total", store=store)
        provider, together = provide(lambda seen: search_forever(seen, reasoning=1_500)), processes.Barrier(4)
        for process in [start(race, provider.url, store, together) for _ in range(4)]:
            process.join()
            assert process.exitcode == 0
        assert 0.85 <= provider.usd() <= 1
        assert float(load_quota_sync("acme", store=store).cost_usd) == pytest.approx(provider.usd())

    def test_the_holds_of_the_dead_are_charged_and_one_that_was_only_paused_is_put_right(self, store, start):
        def use():
            return asyncio.run(Acme(store).use())

        set_quota_sync("acme", max_cost_usd=1, per="total", store=store)
        start(hold_and_signal, store, signal.SIGKILL, 0.5).join()
        paused = start(hold_and_signal, store, signal.SIGSTOP, 0.3)
        until(lambda: use() == (0, 0, 0.8))
        waited = run_graph_sync(buying(0.6), "go", store=store, tenant="acme")
        assert dimension(waited) == "tenant_quota"
        until(lambda: use() == (0.8, 0.8, 0))
        assert dimension(run_graph_sync(buying(0.3), "go", store=store, tenant="acme")) == "tenant_quota"

        os.kill(paused.pid, signal.SIGCONT)
        paused.join()
        assert use() == (0.61, 0.5, 0)
        assert sql(store, "SELECT count(*) FROM holds") == [(1,)]


class TestChangingOne:
    async def test_keeps_each_term_that_is_left_out(self, store):
        async def terms(**given):
            quota = await set_quota("acme", store=store, **given)
            return quota.max_cost_usd, quota.max_total_tokens, quota.per

        assert await terms(max_cost_usd=50, max_total_tokens=1_000, per="month") == (50, 1_000, "month")
        assert await terms(max_cost_usd=60, per="month") == (60, 1_000, "month")
        assert await terms(max_cost_usd=70) == (70, 1_000, "month")
        assert await terms(per="day") == (70, 1_000, "day")
        assert await terms(max_total_tokens=None) == (70, None, "day")
        with pytest.raises(ConfigurationError, match="max_cost_usd=None is refused"):
            await terms(max_cost_usd=None)
        with pytest.raises(ConfigurationError, match=r"'globex' has no quota yet\. Give its per too"):
            await set_quota("globex", max_cost_usd=1, store=store)

    @in_sqlite
    def test_by_the_command(self, store):
        def terms(flags):
            [shown] = json.loads(command("quota", "set", "acme", *flags.split(), "--json", "--store", store).stdout)
            return float(shown["max_cost_usd"]), shown["max_total_tokens"], shown["per"]

        first = command("quota", "set", "acme", "--max-total-tokens", "5", "--store", store)
        assert first.exit_code == 2
        assert "max_cost_usd and per" in first.stderr
        assert not store.exists()
        assert terms("--max-cost-usd 50 --max-total-tokens 1000 --per month") == (50, 1_000, "month")
        assert terms("--max-cost-usd 60") == (60, 1_000, "month")
        assert terms("--max-total-tokens none") == (60, None, "month")


class TestTheDefaultQuota:
    async def test_gives_each_new_tenant_one_of_its_own(self, store):
        async def buy(ctx):
            async with current_run().spend("parts", max_usd=0.6) as hold:
                hold.settle(0.6)

        async def outcomes(tenant):
            results = [await run_graph(buy, "go", store=store, tenant=tenant) for _ in range(2)]
            return [it.metadata.budget_dimension or it.metadata.outcome for it in results]

        await set_quota("*", max_cost_usd=1, per="day", store=store)
        await set_quota("acme", max_cost_usd=5, per="day", store=store)
        both = await asyncio.gather(outcomes("auth0|123"), outcomes("https://id.example/u:7"))
        assert both == [["ok", "tenant_quota"]] * 2
        assert await outcomes("acme") == ["ok", "ok"]
        assert (await load_quota("auth0|123", store=store)).cost_usd == Decimal("0.6")
        assert (await load_quota("*", store=store)).cost_usd == 0
        with pytest.raises(ConfigurationError, match="tenant"):
            await run_graph(done, "go", store=store, tenant="*")

    async def test_is_copied_once_by_first_runs_that_start_together(self, store):
        await set_quota("*", max_cost_usd=1, per="day", store=store)
        results = await asyncio.gather(*(run_graph(done, "go", store=store, tenant="new") for _ in range(8)))
        assert list(map(output, results)) == ["done"] * 8
        await set_quota("*", max_cost_usd=2, store=store)
        assert [(await load_quota(it, store=store)).max_cost_usd for it in ("new", "newer")] == [1, 2]


class TestMistakes:
    @pytest.mark.parametrize("has_others", [False, True])
    async def test_a_tenant_with_no_quota(self, store, has_others):
        model = Scripted(lambda turn: "answer")
        if has_others:
            await set_quota("globex", max_cost_usd=1, per="day", store=store)
        with pytest.raises(ConfigurationError, match=r"'acme' has no quota.*quota set"):
            await run_graph(Agent(model.model), "go", store=store, tenant="acme")
        assert model.requests == []
        if has_others:
            assert sql(store, "SELECT * FROM runs") == []

    async def test_a_tenant_with_no_store(self):
        with pytest.raises(ConfigurationError, match="tenant= needs store="):
            await run_graph(done, "go", tenant="acme")

    @in_sqlite
    @pytest.mark.parametrize("tenant", ["", " acme", "a b", "café", "a" * 256, 7])
    async def test_what_is_no_name(self, store, tenant):
        for call in (
            run_graph(done, "go", store=store, tenant=tenant),
            set_quota(tenant, max_cost_usd=1, per="day", store=store),
        ):
            with pytest.raises(ConfigurationError, match="cannot name a tenant"):
                await call
        assert not store.exists()

    @in_sqlite
    @pytest.mark.parametrize(
        "flags",
        ["--max-cost-usd -1", "--max-cost-usd nan", "--max-cost-usd none", "--max-cost-usd 1 --max-total-tokens 1.5"],
    )
    def test_what_is_no_limit(self, store, flags):
        ended = command("quota", "set", "acme", *flags.split(), "--per", "day", "--store", store)
        assert ended.exit_code == 2
        last_flag = flags.split()[-2]
        assert last_flag in ended.stderr
        assert not store.exists()


def test_the_commands_set_show_and_draw_on_a_quota(store, write):
    write("jobs.py", "from tests.quota.test_quotas import buying\nbuy = buying(0.6, 0.45)")
    for tenant, flags in (("acme", "--per month --max-total-tokens 9000"), ("globex", "--per total")):
        ended = command("quota", "set", tenant, "--max-cost-usd", "1", *flags.split(), "--store", store)
        assert ended.exit_code == 0
    runs = [command("run", "jobs.py:buy", "go", "--tenant", "acme", "--store", store) for _ in range(2)]
    assert [it.exit_code for it in runs] == [0, 3]
    assert "Stopped by tenant_quota" in runs[1].stderr

    _, acme, globex = (line.split() for line in command("quota", "show", "--store", store).stdout.splitlines())
    assert acme[:8] == ["acme", "month", "$1.00", "$0.45", "$0.00", "$0.00", "9,000", "0"]
    assert globex[-3:] == ["none", "0", "never"]
    [shown] = json.loads(command("quota", "show", "acme", "--json", "--store", store).stdout)
    assert shown["cost_usd"] == "0.45"
    day_and_time = shown["resets_at"][len("YYYY-MM") :]
    assert day_and_time == "-01T00:00:00Z"
    assert command("quota", "show", "initech", "--store", store).exit_code == 2


class TestAdjusting:
    async def test_what_is_given_back_can_be_spent_again_and_is_on_record(self, acme):
        assert output(await acme.run(buying(0.9)))
        quota = await adjust_quota("acme", cost_usd=-0.5, total_tokens=7, reason=" Never billed ", store=acme.store)

        assert quota == await load_quota("acme", store=acme.store)
        assert await acme.use() == (0.4, 0.4, 0)
        [made] = quota.adjustments
        assert (made.cost_usd, made.total_tokens, made.reason) == (Decimal("-0.5"), 7, "Never billed")
        assert abs((made.at - datetime.now(UTC)).total_seconds()) < 60
        assert output(await acme.run(buying(0.6)))

    async def test_what_is_added_counts_in_every_kind_of_window(self, acme):
        shown = command(
            "quota", "adjust", "acme", "--cost-usd", "0.75", "--reason", "Invoice\x1b[2J", "--store", acme.store
        )
        assert "+0.75" in shown.stdout
        assert "\x1b" not in shown.stdout
        await acme.may_use(1, per="total")
        assert dimension(await acme.run(buying(0.5))) == "tenant_quota"

    @pytest.mark.parametrize(
        ("given", "message"),
        [
            ({"cost_usd": -0.01}, r"more than the \$0.00"),
            ({"total_tokens": -1}, "more than the 0"),
            ({}, "give a cost_usd or a total_tokens"),
            ({"cost_usd": float("nan")}, "cost_usd=nan"),
            ({"cost_usd": 1, "reason": " "}, "reason="),
            ({"cost_usd": 1, "tenant": "nobody"}, "has no quota"),
        ],
    )
    async def test_a_bad_correction_is_refused_and_changes_nothing(self, acme, given, message):
        before = await load_quota("acme", store=acme.store)
        with pytest.raises(ConfigurationError, match=message):
            await adjust_quota(**{"tenant": "acme", "reason": "why", "store": acme.store} | given)
        assert await load_quota("acme", store=acme.store) == before
