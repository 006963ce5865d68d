"""What a run that is not `ok` hands over."""

from decimal import Decimal

import pytest

from agent_utilities import AgentGraph, ExecutionBudget, Verdict, current_run, run_graph
from tests.clock import virtual_clock
from tests.helpers import Scripted, broken, chain, dimension, done, in_a_step, plan, searcher, step
from tests.site import API, DROP, Page, Remote

pytestmark = [pytest.mark.anyio, virtual_clock]


async def objects(ctx):
    return Verdict(ok=False)


async def waits(ctx):
    await current_run().approve("Go on")


@pytest.mark.parametrize(
    ("outcome", "graph"),
    [
        ("error", chain(a=done, b=broken)),
        ("needs_review", chain(a=done, b=waits)),
        ("unverified", AgentGraph({"worker": done}, plan(step("a")), objects)),
        ("stalled", chain(a=done, b=searcher(Scripted(lambda turn: [("search", {"page": 1})]).model))),
        ("budget_exceeded", chain(a=done, b=done, c=done)),
    ],
)
async def test_every_ending_but_ok_has_one(outcome, graph):
    result = await run_graph(graph, "Count, with password=hunter22", budget=ExecutionBudget(max_node_transitions=2))
    handoff = result.handoff
    assert result.metadata.outcome == outcome
    assert handoff.reason == result.error
    assert handoff.used == result.metadata.usage
    assert handoff.objective == "Count, with password=***"
    assert handoff.completed[0].id == "a"
    assert handoff.remaining.max_node_transitions == 0
    assert handoff.remaining.max_side_effects == 10
    assert (await run_graph(done, "go")).handoff is None


async def test_it_reads_in_a_few_lines_and_hides_nothing_behind_a_stop():
    async def export(ctx):
        await current_run().http.post(f"{API}/exports")

    async def wait(ctx):
        run = current_run()
        with pytest.raises(Exception, match="may or may not"):
            await run.http.post(f"{API}/mail")
        await run.poll(API, operation="ea91", until=lambda response: False, max_checks=2)

    gateway = Remote(Page(202), DROP, Page(body=b"running\n\x1b[2J")).gateway()
    result = await run_graph(chain(export=export, wait=wait), "Export March.", gateway=gateway)
    assert str(result.handoff).splitlines() == [
        "Objective: Export March.",
        "Ended: Stopped by polls: the job 'ea91' was not done after 2 checks. "
        "Raise max_checks or interval for its poll.",
        "Used: $0.00, 0 tokens, 4 external attempts, 2 side effects, 2 s",
        f"Completed: export, POST {API}/exports",
        f"Pending: write-2 (step wait): POST {API}/mail may or may not have taken effect. "
        "To avoid this, give it to `write` with a lookup, or use a read scope for a POST that only asks.",
        "Pending: ea91 (step wait): The job is not known to have ended. Resume to poll it again, or decide "
        '"skip" to go on without it. '
        "Last state: running  [2J",
        "Safe: Use the finished steps' results. Ask the other side whether write-2 took effect. "
        "Check on the job ea91 by its id. Start a new run for the rest; "
        "resuming this one needs a store, and it had none.",
        "Unsafe: Sending write-2 again before it is settled. Submitting the job ea91 again. "
        "Running it all again, which would repeat write-1.",
    ]


@pytest.mark.parametrize(("cap", "suggested"), [(8, 16), (1, Decimal("8.5")), (0, Decimal("8.5"))])
async def test_the_suggested_budget_has_room_for_the_call_that_was_denied(cap, suggested):
    async def work(run):
        async with run.spend("build", max_usd=8.5):
            ...

    result = await in_a_step(work, max_cost_usd=cap, max_tool_calls=3)
    budget = result.handoff.suggested_budget
    assert dimension(result) == "cost_usd"
    assert budget == ExecutionBudget(max_cost_usd=suggested, max_tool_calls=3)
    assert (await in_a_step(work, **dict(budget))).handoff is None
