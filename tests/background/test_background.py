"""Runs that outlive whoever started them: starting, following and cancelling."""

import asyncio
import os
import signal
import time
import uuid

import pytest
from pydantic_ai import Agent

from agent_utilities import (
    ConfigurationError,
    ExecutionBudget,
    UnknownRun,
    cancel_run,
    cancel_run_sync,
    current_run,
    events,
    finish_background_runs,
    follow_run,
    list_runs,
    load_run,
    run_graph,
    set_quota,
    start_graph,
    start_resume,
    stream_graph,
)
from tests.databases import in_postgres, in_sqlite, sql
from tests.helpers import Gate, chain, command, done, mapped, output, pending, soon
from tests.provider import Say

pytestmark = pytest.mark.anyio


async def followed(run_id, store, **options):
    async with asyncio.timeout(30):
        return [it async for it in follow_run(run_id, store=store, **options)]


async def result_of(run_id, store):
    return (await followed(run_id, store))[-1][1].result


async def test_a_follower_is_told_what_a_stream_would_tell_from_any_point(provide, store):
    text = " ".join(f"word{number}" for number in range(300))
    graph = chain(first=done, agent=Agent(provide(lambda seen: Say(text)).model()))
    id = await start_graph(graph, "go", store=store)
    live = await followed(id, store)
    streamed = [it async for it in stream_graph(graph, "go")]
    assert [number for number, _ in live] == list(range(1, len(live) + 1))
    assert [it.type for _, it in live if it.type != "text_delta"] == [
        it.type for it in streamed if it.type != "text_delta"
    ]
    assert "".join(it.text for _, it in live if it.type == "text_delta") == output(live[-1][1].result) == text
    for after in (0, 3, len(live) - 1, len(live)):
        assert await followed(id, store, after=after) == live[after:]


class StoppedClock(asyncio.SelectorEventLoop):
    """No timer fires for the first 20 s."""

    def __init__(self):
        self._starts_at = time.monotonic() + 20
        super().__init__()

    def time(self):
        return max(time.monotonic() - self._starts_at, 0)


@pytest.mark.parametrize("anyio_backend", [("asyncio", {"loop_factory": StoppedClock})], ids=["stopped"])
async def test_no_poll_is_waited_for_to_catch_up_or_to_learn_that_a_run_of_this_process_has_ended(store):
    wide = await start_graph(
        mapped(done, [0] * 300), "go", store=store, budget=ExecutionBudget(max_node_transitions=None)
    )
    assert output(await result_of(wide, store)) == ["done"] * 300
    assert len(await followed(wide, store)) > 600
    stuck = await start_graph(Gate().step, "go", store=store)
    assert (await cancel_run(stuck, store=store)).metadata.outcome == "cancelled"
    assert asyncio.get_running_loop().time() == 0


async def test_events_come_while_it_runs_and_leaving_does_not_stop_it(store):
    id = await start_graph(chain(first=done, wait=(gate := Gate()).step), "go", store=store)
    async for last, event in follow_run(id, store=store):  # noqa: B007
        if isinstance(event, events.StepStarted) and event.step_id == "wait":
            break
    rest = [asyncio.create_task(followed(id, store, after=last)) for _ in range(20)]
    gate.open.set()
    for told in await asyncio.gather(*rest):
        assert [it.type for _, it in told] == ["step_finished", "run_finished"]
        assert output(told[-1][1].result) == "through"


@in_sqlite
async def test_thousands_of_events_all_arrive(store):
    budget = ExecutionBudget(max_node_transitions=None)
    id = await start_graph(mapped(done, list(range(700))), "go", store=store, budget=budget)
    await result_of(id, store)
    assert sum(it.type == "step_finished" for _, it in await followed(id, store)) == 702


@in_sqlite
async def test_a_resume_goes_on_in_the_background(store):
    async def ask(ctx):
        return await current_run().ask("Which?")

    first = await start_graph(ask, "go", store=store)
    assert pending(await result_of(first, store)) == ["question"]
    with pytest.raises(ConfigurationError, match="string"):
        await start_resume(ask, first, store=store, budget=ExecutionBudget(), decisions={"question-1": ("answer", [])})
    given = {"budget": ExecutionBudget(), "decisions": {"question-1": ("answer", "17")}}
    assert output(await result_of(await start_resume(ask, first, store=store, **given), store)) == "17"


@in_sqlite
async def test_a_run_that_was_not_in_the_background_is_followed_to_its_result(store):
    running = asyncio.create_task(run_graph((gate := Gate()).step, "go", store=store, run_id="one"))
    await gate.entered.acquire()
    following = asyncio.create_task(followed("one", store))
    gate.open.set()
    assert [(id, it.result.metadata) for id, it in await following] == [(1, (await running).metadata)]


async def test_cancelling_keeps_the_finished_work_and_is_harmless_afterwards(store):
    id = await start_graph(chain(first=done, wait=(gate := Gate()).step), "go", store=store)
    await gate.entered.acquire()
    result = await cancel_run(id, store=store)
    assert gate.cancelled.is_set()
    assert result.metadata.outcome == "cancelled"
    assert result.results.partial_results == {"first": "done"}
    assert await cancel_run(id, store=store) == await result_of(id, store) == result
    finished = await run_graph(done, "go", store=store)
    assert output(await cancel_run(finished.metadata.run_id, store=store)) == "done"


@in_sqlite
async def test_a_caller_whose_run_is_cancelled_from_outside_gets_its_result(store):
    running = asyncio.create_task(run_graph((gate := Gate()).step, "go", store=store, run_id="one"))
    await gate.entered.acquire()
    assert (await asyncio.to_thread(command, "cancel", "one", "--store", store)).exit_code == 0
    assert (await running).metadata.outcome == "cancelled"


def wait_in_the_background(store):
    async def main():
        await start_graph(chain(first=done, wait=Gate().step), "go", store=store, run_id="one")
        await asyncio.sleep(60)

    asyncio.run(main())


async def test_another_process_can_follow_and_cancel_it(store, start):
    start(wait_in_the_background, store)
    await soon(lambda: list_runs(store=store))
    async for _, event in follow_run("one", store=store):
        if isinstance(event, events.StepStarted) and event.step_id == "wait":
            await cancel_run("one", store=store)
    assert event.result.metadata.outcome == "cancelled"
    assert event.result.results.partial_results == {"first": "done"}


@in_sqlite
async def test_a_follower_is_told_when_the_runs_process_has_died(store, start):
    process = start(wait_in_the_background, store)
    await soon(lambda: list_runs(store=store))
    async for _, event in follow_run("one", store=store):
        if isinstance(event, events.StepStarted) and event.step_id == "wait":
            process.kill()
            await asyncio.to_thread(process.join)
            sql(store, "UPDATE runs SET lease_until = 0")
    assert event.result.metadata.outcome == "error"
    assert event.result.results.partial_results == {"first": "done"}


@in_postgres
async def test_a_follower_waits_for_a_run_whose_lease_has_lapsed_for_a_moment(store, start):
    process = start(wait_in_the_background, store)
    await soon(lambda: list_runs(store=store))
    os.kill(process.pid, signal.SIGSTOP)
    sql(store, f"UPDATE runs SET lease_until = {time.time() - 1}")
    following = asyncio.create_task(result_of("one", store))
    await asyncio.sleep(0.3)
    os.kill(process.pid, signal.SIGCONT)
    await soon(lambda: list_runs(store=store, outcome="running"))
    await cancel_run("one", store=store)
    assert (await following).metadata.outcome == "cancelled"


async def test_an_id_of_any_size_leaves_other_followers_alone(store):
    id = await start_graph((gate := Gate()).step, "go", store=store)
    followers = asyncio.gather(*(followed(id, store, after=after) for after in (0, 2**31 - 1)))
    await asyncio.sleep(0.1)
    gate.open.set()
    assert [len(it) for it in await followers] == [5, 0]


@in_sqlite
async def test_a_shutdown_lets_runs_finish_for_a_while_and_stores_the_rest(store):
    quick, slow = [await start_graph(it, "go", store=store) for it in (lambda ctx: time.sleep(0.1), Gate().step)]
    await finish_background_runs(grace_seconds=1)
    assert [(await load_run(it, store=store)).metadata.outcome for it in (quick, slow)] == ["ok", "cancelled"]


@in_sqlite
async def test_a_step_that_a_cancellation_catches_between_calls_has_not_failed(store, caplog):
    async def busy(ctx):
        while True:
            await current_run().write(uuid.uuid4().hex, lambda: asyncio.sleep(0))

    for _ in range(6):  # About every other one is refused a call before the cancellation reaches it.
        id = await start_graph(busy, "go", store=store, budget=ExecutionBudget(max_side_effects=None))
        assert (await cancel_run(id, store=store)).metadata.outcome == "cancelled"
        assert {it.cause for _, it in await followed(id, store) if isinstance(it, events.StepFailed)} <= {"cancelled"}
    assert caplog.text == ""


@in_sqlite
def test_it_is_stored_as_cancelled_when_its_event_loop_ends(store):
    id = asyncio.run(start_graph(Gate().step, "go", store=store))
    assert cancel_run_sync(id, store=store).metadata.outcome == "cancelled"


async def test_another_tenants_run_is_like_one_that_is_not_there(store):
    await set_quota("*", max_cost_usd=1, per="day", store=store)
    id = await start_graph((gate := Gate()).step, "go", store=store, tenant="acme")
    for run_id in (id, "nothing"):
        for call in (followed, cancel_run, load_run):
            with pytest.raises(UnknownRun, match=f"no run '{run_id}'"):
                await call(run_id, store=store, tenant="globex")
    assert not gate.cancelled.is_set()
    assert (await cancel_run(id, store=store, tenant="acme")).metadata.outcome == "cancelled"


@in_sqlite
async def test_its_events_are_deleted_with_it(store):
    await result_of(id := await start_graph(done, "go", store=store), store)
    assert sql(store, "SELECT count(*) FROM events") != [(0,)]
    command("runs", "delete", id, "--store", store)
    assert sql(store, "SELECT count(*) FROM events") == [(0,)]


@in_sqlite
async def test_a_mistake_is_raised_by_the_call_that_starts_it(store):
    async def escape(ctx):
        with pytest.raises(ConfigurationError, match="escape the budget"):
            await start_graph(done, "go", store=store)

    await start_graph(done, "go", store=store, run_id="taken")
    for options, cause in (({}, "needs store="), ({"store": store, "run_id": "taken"}, "taken")):
        with pytest.raises(ConfigurationError, match=cause):
            await start_graph(done, "go", **options)
    with pytest.raises(ConfigurationError, match="after must be"):
        await followed("taken", store, after="3")
    output(await run_graph(escape, "go"))
    assert output(await result_of("taken", store)) == "done"
