"""`current_run()` and its `spend` blocks."""

import asyncio
import concurrent.futures
import threading
from decimal import Decimal

import pytest
from pydantic_ai import Agent, ModelRequest
from pydantic_ai.direct import model_request

from agent_utilities import ExecutionBudget, Gateway, current_run, run_graph
from tests.clock import now, virtual_clock
from tests.helpers import PRICES, Scripted, calls_then_answers, chain, dimension, fan, in_a_step, output, statuses

pytestmark = pytest.mark.anyio

TWELVE = ExecutionBudget(max_cost_usd=12)


async def test_a_hold_is_taken_from_what_remains_and_the_unspent_part_comes_back():
    async def build(ctx):
        run = current_run()
        async with run.spend("create_build", max_usd=8.50) as hold:
            during = run.remaining.max_cost_usd, run.usage.reserved_cost_usd
            hold.settle(6.20)
        return during, run.remaining.max_cost_usd, run.run_id

    result = await run_graph(build, "go", budget=TWELVE, run_id="mine")
    assert output(result) == ((Decimal("3.50"), Decimal("8.50")), Decimal("5.80"), "mine")
    assert result.metadata.usage.cost_usd == Decimal("6.20")
    assert result.metadata.usage.estimated_cost_usd == 0


async def test_an_overage_is_booked_and_the_next_block_never_runs():
    ran = []

    async def build(ctx):
        while True:
            async with current_run().spend("create_build", max_usd=8.50) as hold:
                ran.append(True)
                hold.settle(9.10)

    result = await run_graph(build, "go", budget=TWELVE)
    assert dimension(result) == "cost_usd"
    assert result.metadata.usage.cost_usd == Decimal("9.10")
    assert len(ran) == 1
    assert "used $9.10 of $12.00, and going on needs room for $8.50 more" in result.error


async def test_a_block_left_unsettled_is_charged_its_hold():
    async def build(ctx):
        async with current_run().spend("create_build", max_usd=2):
            raise OSError("no answer")

    usage = (await run_graph(build, "go")).metadata.usage
    assert usage.cost_usd == 2
    assert usage.estimated_cost_usd == 2


@pytest.mark.parametrize(
    ("most", "settlements", "message"),
    [(-1, [], "0 or more"), (float("nan"), [], "finite"), (1, [-1], "0 or more"), (1, [1, 0], "Settle it once")],
)
async def test_senseless_amounts_are_refused(most, settlements, message):
    async def build(ctx):
        async with current_run().spend("build", max_usd=most) as hold:
            for amount in settlements:
                hold.settle(amount)

    result = await run_graph(build, "go")
    assert message in result.error
    assert result.metadata.usage.cost_usd == bool(settlements)


@virtual_clock
async def test_blocks_wait_for_each_others_holds_in_order():
    entered = []

    async def buy(name, most):
        async with current_run().spend(name, max_usd=most) as hold:
            entered.append((name, now() - started))
            await asyncio.sleep(1)
            hold.settle(0)

    async def shop(ctx):
        await asyncio.gather(buy("first", 8), buy("large", 12), buy("small", 1))

    started = now()
    output(await run_graph(shop, "go", budget=TWELVE))
    assert entered == [("first", 0), ("large", 1), ("small", 2)]


@virtual_clock
@pytest.mark.parametrize(("held", "outcome"), [(5, "ok"), (5.9, "budget_exceeded")])
async def test_model_calls_inside_blocks_go_on_with_what_is_free_or_are_denied(held, outcome):
    scripted = Scripted(lambda turn: "answer", seconds=1)

    async def build(ctx):
        async with current_run().spend("build", max_usd=held) as hold:
            await asyncio.sleep(1)
            try:
                await Agent(scripted.model).run("go")
            finally:
                hold.settle(0)

    result = await run_graph(fan(build, 2), "go", budget=TWELVE, prices=PRICES)
    assert result.metadata.outcome == outcome
    assert result.metadata.usage.duration_seconds <= 3


async def test_threads_share_the_ledger():
    bought = []

    def buy() -> None:
        for _ in range(50):
            with current_run().spend("stamp", max_usd=0.25) as hold:
                bought.append(True)
                hold.settle(0.25)

    agent = Agent(calls_then_answers(*[("buy", {})] * 8).model, tools=[buy])
    result = await run_graph(agent, "go", budget=TWELVE)
    assert dimension(result) == "cost_usd"
    assert len(bought) == 48
    assert result.metadata.usage.cost_usd == 12
    assert statuses(result) == ["interrupted"] * 8


async def test_a_blocking_hold_is_refused_in_async_code():
    async def build(ctx):
        with current_run().spend("build", max_usd=1):
            pass

    assert "use `async with" in (await run_graph(build, "go")).error


def test_there_is_no_current_run_outside_one():
    with pytest.raises(RuntimeError, match="only inside"):
        current_run()


@virtual_clock
async def test_a_model_or_a_block_made_outside_a_block_does_not_wait_for_it():
    async def build(ctx):
        run = current_run()
        model, inner = run.model(Scripted(lambda turn: "answer").model), run.spend("inner", max_usd=2)
        async with run.spend("outer", max_usd=11):
            await model_request(model, [ModelRequest.user_text_prompt("go")])
            async with inner:
                pass

    result = await run_graph(build, "go", budget=TWELVE, prices=PRICES)
    assert dimension(result) == "cost_usd"
    assert result.metadata.usage.duration_seconds == 0
    assert "used $0.02 of $12.00, with $11.00 more held, and going on needs room for $2.00 more" in result.error


async def test_a_tool_that_was_cut_off_can_spend_nothing_more():
    go_on, ending = threading.Event(), concurrent.futures.Future()

    def slow() -> None:
        go_on.wait(30)
        try:
            with current_run().spend("late", max_usd=2):
                ending.set_result("it spent")
        except RuntimeError as error:
            ending.set_result(str(error))

    async def afterwards(ctx):
        go_on.set()
        return await asyncio.wrap_future(ending)

    agent = Agent(calls_then_answers(("slow", {})).model, tools=[slow], tool_timeout=0.2)
    result = await run_graph(chain(a=agent, b=afterwards), "go")
    assert "was cut off" in output(result)
    assert result.metadata.usage.cost_usd == 0


@pytest.mark.parametrize(("cap", "outcome"), [(12, "budget_exceeded"), (None, "ok")])
async def test_after_an_overage_no_other_block_is_admitted_under_a_cost_cap(cap, outcome):
    async def work(run):
        async with run.spend("build", max_usd=8.50) as hold:
            hold.settle(9.10)
        async with run.spend("ping", max_usd=0.01) as hold:
            hold.settle(0)

    result = await in_a_step(work, max_cost_usd=cap)
    assert result.metadata.outcome == outcome
    assert result.metadata.usage.overage_cost_usd == Decimal("0.60")
    names_the_overage = "cost $0.60 more than it held" in (result.error or "")
    assert names_the_overage == bool(cap)


async def spend_slowly(max_usd, seconds, cost):
    async with current_run().spend("work", max_usd=max_usd) as hold:
        await asyncio.sleep(seconds)
        hold.settle(cost)


@virtual_clock
async def test_a_block_that_was_queued_before_an_overage_is_not_admitted():
    async def work(run):
        blocks = [spend_slowly(8.5, 1, 9.1), spend_slowly(3, 2, 0), spend_slowly(2, 0, 2)]
        await asyncio.gather(*blocks, return_exceptions=True)

    result = await in_a_step(work, max_cost_usd=12)
    assert dimension(result) == "cost_usd"
    assert result.metadata.usage.cost_usd == Decimal("9.1")


@virtual_clock
async def test_an_enlargement_that_comes_after_its_block_holds_nothing():
    async def yes(request):
        return True

    async def grow():
        async with current_run().spend("build", max_usd=1) as hold:
            growing = asyncio.create_task(hold.enlarge(max_usd=6))
            await asyncio.sleep(1)
        with pytest.raises(RuntimeError, match="not open"):
            await growing

    result = await in_a_step(lambda run: asyncio.gather(spend_slowly(8, 5, 0), grow()), Gateway(approver=yes))
    assert result.metadata.outcome == "ok"
    assert result.metadata.usage.cost_usd == 1
