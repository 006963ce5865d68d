"""A specialist's retries."""

import json

import pytest
from pydantic_ai import Agent, UsageLimitExceeded

from agent_utilities import (
    ConfigurationError,
    ExecutionBudget,
    NotWritten,
    Specialist,
    current_run,
    run_graph,
    stream_graph,
)
from tests.clock import now, virtual_clock
from tests.helpers import Chain, Scripted, chain, dimension, done, mapped, output, pending
from tests.site import API, DROP, Remote

pytestmark = pytest.mark.anyio


def failing(times, error=None, then=done):
    async def work(ctx):
        work.tries.append((now(), ctx.feedback))
        result = await then(ctx)
        if len(work.tries) <= times:
            raise error or RuntimeError("Not now.")
        return result

    work.tries = []
    return work


async def post(ctx):
    return (await current_run().http.post(API, json=ctx.item)).status_code


@virtual_clock
class TestOnTheClock:
    async def test_a_failure_is_tried_again_after_longer_and_longer_waits(self):
        work = failing(2)
        result = await run_graph(chain(a=Specialist(work, retries=2)), "go")
        (_, first), (second_at, second), (third_at, _) = work.tries
        assert (output(result), result.metadata.usage.node_transitions) == ("done", 3)
        assert 0.375 <= second_at <= 0.625
        assert 0.75 <= third_at - second_at <= 1.25
        assert first is None
        assert "RuntimeError: Not now." in second

    async def test_the_last_failure_is_the_steps(self):
        work = failing(9)
        async with stream_graph(chain(a=Specialist(work, retries=1)), "go") as stream:
            retried = [it.will_retry async for it in stream if it.type == "step_failed"]
        assert (stream.result.metadata.outcome, retried, len(work.tries)) == ("error", [True, False], 2)

    async def test_each_item_has_its_own_retries(self):
        seen = []

        async def once_each(ctx):
            seen.append(ctx.item)
            return 1 / (seen.count(ctx.item) - 1)

        assert output(await run_graph(mapped(Specialist(once_each, retries=1), [1, 2, 3]), "go")) == [1, 1, 1]

    async def test_the_tries_share_the_specialists_budget_and_a_stop_is_final(self):
        async def buy(ctx):
            async with current_run().spend("it", max_usd=1):
                pass

        work = failing(9, then=buy)
        result = await run_graph(chain(a=Specialist(work, retries=5, budget=ExecutionBudget(max_cost_usd=2))), "go")
        assert (dimension(result), result.metadata.usage.cost_usd, len(work.tries)) == ("cost_usd", 2, 3)

    async def test_the_runs_transitions_bound_the_tries(self):
        work = failing(99)
        result = await run_graph(
            chain(a=Specialist(work, retries=99)), "go", budget=ExecutionBudget(max_node_transitions=3)
        )
        assert (dimension(result), len(work.tries)) == ("node_transitions", 3)

    async def test_no_wait_is_begun_that_would_pass_the_deadline(self):
        graph = chain(a=Specialist(failing(9), retries=9))
        result = await run_graph(graph, "go", budget=ExecutionBudget(max_duration_seconds=0.3))
        assert ("Not now." in result.error, result.metadata.usage.duration_seconds) == (True, 0)

    @pytest.mark.parametrize("error", [ConfigurationError("No key."), UsageLimitExceeded("The agent's own limit.")])
    async def test_a_mistake_or_a_limit_is_not_tried_again(self, error):
        work = failing(9, error)
        await run_graph(chain(a=Specialist(work, retries=2)), "go")
        assert len(work.tries) == 1

    async def test_the_stop_of_a_nested_run_is_not_tried_again(self):
        async def nested(ctx):
            (await run_graph(done, "go", budget=ExecutionBudget(max_node_transitions=0))).raise_for_outcome()

        work = failing(0, then=nested)
        await run_graph(chain(a=Specialist(work, retries=2)), "go")
        assert len(work.tries) == 1

    async def test_a_new_try_retraces_the_writes_of_the_last(self):
        remote = Remote()
        result = await run_graph(
            mapped(Specialist(failing(3, then=post), retries=3), [1, 2]), "go", gateway=remote.gateway()
        )
        assert output(result) == [200, 200]
        assert sorted(json.loads(it.body) for it in remote.hits) == [1, 2]

    async def test_an_agents_tool_does_not_write_again(self):
        async def mail() -> int:
            return (await current_run().http.post(API, json="Hello.")).status_code

        def script(turn):
            if turn and len(model.requests) == 2:
                raise RuntimeError("The provider fell over.")
            return "Sent." if turn else [("mail", {})]

        remote, model = Remote(), Scripted(script)
        graph = chain(a=Specialist(Agent(model.model, tools=[mail]), retries=1))
        assert output(await run_graph(graph, "go", gateway=remote.gateway())) == "Sent."
        assert len(remote.hits) == 1

    async def test_a_write_in_doubt_is_not_tried_again(self):
        remote, work = Remote(DROP), failing(0, then=post)
        result = await run_graph(chain(a=Specialist(work, retries=2)), "go", gateway=remote.gateway())
        assert (pending(result), len(work.tries)) == (["ambiguous_write"], 1)

    @pytest.mark.parametrize(("error", "tries"), [(NotWritten("Refused."), 2), (TimeoutError(), 1)])
    async def test_a_declared_write_is_tried_again_only_if_it_is_known_not_to_have_happened(self, error, tries):
        work = failing(1, error)
        await run_graph(chain(a=Specialist(work, retries=2, effect="write")), "go")
        assert len(work.tries) == tries


async def test_a_resume_after_a_retry_repeats_no_write(tmp_path):
    async def post_twice(ctx):
        await post(ctx)
        if len(work.tries) > 1:
            await current_run().http.post(API, json="second")

    remote, work = Remote(), failing(1, then=post_twice)
    runs = Chain(chain(a=Specialist(work, retries=1)), tmp_path / "runs.db", gateway=remote.gateway())
    assert dimension(await runs.run(max_side_effects=1)) == "side_effects"
    assert output(await runs.resume()) is None
    assert [it.body for it in remote.hits] == [b"", b'"second"']


@virtual_clock
async def test_the_suggested_budget_has_room_for_the_retries_that_are_to_come():
    async def work(ctx):
        if ctx.item >= 20 and not ctx.feedback:
            raise RuntimeError("Not now.")
        return ctx.item

    worker, rest = Specialist(work, retries=1), list(range(4, 30))
    stopped = await run_graph(mapped(worker, range(30)), "go", budget=ExecutionBudget(max_node_transitions=5))
    assert output(await run_graph(mapped(worker, rest), "go", budget=stopped.handoff.suggested_budget)) == rest
