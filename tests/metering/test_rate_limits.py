"""A provider that says to slow down."""

import asyncio
import threading
import time

import openai
import pytest
from pydantic_ai import Agent, ModelResponse, TextPart
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agent_utilities import AgentGraph, ExecutionBudget, LoopGuards, budgeted, current_run, run_graph
from tests.clock import now, virtual_clock
from tests.helpers import PRICES, Scripted, dimension, fan, in_turn, output, plan, step
from tests.metering.test_raw_clients import CHAT, gpt
from tests.provider import Refuse, Say

pytestmark = pytest.mark.anyio


class Limited:
    """A model that refuses a request whenever `refuses(self)`."""

    def __init__(self, refuses, *, status=429, retry_after=None, seconds=0.1):
        self.asked, self.taken, self.in_flight = [], [], 0

        async def reply(messages, info):
            self.asked.append(now())
            if refuses(self):
                raise ModelHTTPError(status, "limited", retry_after=retry_after)
            self.taken.append(now())
            self.in_flight += 1
            await asyncio.sleep(seconds)
            self.in_flight -= 1
            return ModelResponse([TextPart("hi")])

        self.model = FunctionModel(reply, model_name="scripted")


def always(model):
    return True


@virtual_clock
@pytest.mark.parametrize("retry_after", [None, 0, 1])
@pytest.mark.parametrize(
    ("refuses", "seconds", "least_time"),
    [(lambda it: sum(now() - at < 1 for at in it.taken[-2:]) == 2, 0.1, 100), (lambda it: it.in_flight == 3, 2, 133)],
    ids=["two a second", "three at once"],
)
async def test_a_wide_fan_out_finishes_within_the_default_requests(refuses, seconds, least_time, retry_after):
    limited = Limited(refuses, retry_after=retry_after, seconds=seconds)
    graph = fan(Agent(limited.model), 200, max_concurrency=16)
    result = await run_graph(graph, "go", budget=ExecutionBudget(max_node_transitions=200))
    assert len(output(result)) == 200
    assert result.metadata.usage.duration_seconds < 2 * least_time


@virtual_clock
@pytest.mark.parametrize("status", [429, 529])
async def test_runs_share_one_back_off_and_then_get_their_speed_back(status):
    began = now()
    limited = Limited(lambda it: len(it.asked) == 1, status=status, retry_after=20)
    first = asyncio.create_task(run_graph(Agent(limited.model), "go"))
    await asyncio.sleep(1)
    assert output(await run_graph(Agent(limited.model), "go")) == output(await first)
    assert min(limited.taken) - began == pytest.approx(20)

    result = await run_graph(fan(Agent(limited.model), 8), "go")
    assert result.metadata.usage.duration_seconds == pytest.approx(0.1)


@virtual_clock
async def test_it_waits_as_long_as_the_deadline_and_the_requests_allow():
    late = await run_graph(Agent(Limited(always).model), "go")
    assert "429" in late.error
    assert 570 < late.metadata.usage.duration_seconds < 600
    assert late.metadata.usage.model_requests < 50

    few = await run_graph(Agent(Limited(always).model), "go", budget=ExecutionBudget(max_model_requests=5))
    assert dimension(few) == "model_requests"


@virtual_clock
async def test_a_pause_that_outlasts_the_deadline_fails_the_steps_with_nothing_more_sent():
    limited = Limited(always, retry_after=30)
    result = await run_graph(fan(Agent(limited.model), 40), "go", budget=ExecutionBudget(max_duration_seconds=10))
    assert (result.metadata.outcome, result.metadata.usage.cost_usd) == ("error", 0)
    assert "rate limited" in result.error
    assert len(limited.asked) <= 8


@virtual_clock
async def test_a_request_that_waits_for_its_budget_keeps_no_other_from_its_turn():
    agent = Agent(Limited(lambda it: len(it.asked) == 1, retry_after=1).model)

    async def behind_a_block(ctx):
        await asyncio.sleep(0.5)
        return await agent.run("go")

    async def in_a_block(ctx):
        await asyncio.sleep(0.2)
        async with current_run().spend("all of it", max_usd=10) as hold:
            await asyncio.sleep(99)
            hold.settle(0)

    graph = AgentGraph({"ask": behind_a_block, "spend": in_a_block}, plan(step("a", "ask"), step("b", "spend")))
    waiting = asyncio.create_task(run_graph(graph, "go", prices=PRICES))
    results = await asyncio.gather(*(run_graph(agent, "go") for _ in range(3)))
    assert max(it.metadata.usage.duration_seconds for it in results) < 4
    assert output(await waiting)


@virtual_clock
async def test_requests_that_were_queued_for_the_budget_keep_to_a_pause_that_began_meanwhile():
    limited = Limited(lambda it: len(it.asked) == 2, retry_after=20)
    result = await run_graph(fan(Agent(limited.model), 8), "go", prices=PRICES, budget=ExecutionBudget(max_cost_usd=5))
    assert output(result)
    assert limited.asked[2] - limited.asked[1] >= 20
    assert result.metadata.usage.model_requests == 9


@virtual_clock
async def test_requests_whose_holds_are_slow_to_get_still_take_turns():
    class SlowToCount(FunctionModel):
        async def count_tokens(self, *_):
            await asyncio.sleep(1.2)
            raise NotImplementedError

    agent = Agent(SlowToCount(Limited(lambda it: len(it.asked) == 1).model.function))
    result = await run_graph(fan(agent, 24), "go", guards=LoopGuards(count_tokens_before_request=True))
    assert output(result)
    assert result.metadata.usage.duration_seconds < 15


@virtual_clock
async def test_an_overload_that_was_charged_is_retried_only_twice():
    async def reply(messages, info):
        raise ModelHTTPError(529, "busy", in_stream=True)

    assert (await run_graph(Agent(FunctionModel(reply)), "go")).metadata.usage.model_requests == 3


async def test_a_limit_on_one_key_leaves_another_alone(provide):
    provider = provide(in_turn(Refuse(429, retry_after="50"), Say("hi")))
    other = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=f"{provider.url}/v1", api_key="other"))
    budget = ExecutionBudget(max_duration_seconds=20)
    assert (await run_graph(Agent(provider.model()), "go", budget=budget)).metadata.outcome == "error"
    assert output(await run_graph(Agent(other), "go", budget=budget)) == "hi"


@virtual_clock
@pytest.mark.parametrize("status", [429, 500])
@pytest.mark.parametrize("most", [0, 1, 6])
async def test_the_users_max_retries_is_kept_to(status, most):
    limited = Limited(always, status=status)
    await run_graph(Agent(limited.model, model_settings={"max_retries": most}), "go")
    assert len(limited.asked) == most + 1


@pytest.mark.parametrize("most", [0, 4])
async def test_so_is_that_of_the_users_own_client(provide, most):
    provider = provide(in_turn(Refuse(500)))
    async with openai.AsyncOpenAI(base_url=f"{provider.url}/v1", api_key="none", max_retries=most) as client:
        await run_graph(Agent(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client))), "go")
    assert len(provider.requests) == most + 1


@virtual_clock
@pytest.mark.parametrize(
    "agent_of",
    [
        lambda first, second: Agent(FallbackModel(first, second)),
        lambda first, second: Agent(FallbackModel(first, second, fallback_on=(KeyError,))),
        lambda first, second: Agent(first, capabilities=[ModelFallback(second)]),
    ],
)
@pytest.mark.parametrize("retry_after", [None, 30])
async def test_with_a_fallback_it_does_not_wait_long(agent_of, retry_after):
    second = FunctionModel(Scripted(lambda turn: "second").model.function)
    result = await run_graph(fan(agent_of(Limited(always, retry_after=retry_after).model, second), 40), "go")
    assert set(output(result).values()) == {"second"}
    assert result.metadata.usage.duration_seconds < 20


@virtual_clock
async def test_the_last_model_of_a_fallback_waits_as_a_sole_one_does():
    began = now()
    first, second = (Limited(lambda it: now() < began + 5, retry_after=5).model for _ in range(2))
    agent = Agent(first, capabilities=[ModelFallback(FunctionModel(second.function))])
    assert output(await run_graph(agent, "go")) == "hi"


async def test_a_raw_client_shares_the_back_off_with_agents(provide):
    times = []
    provider = provide(
        lambda seen: times.append(time.monotonic()) or in_turn(Refuse(429, retry_after="1"), Say("hi"))(seen)
    )

    def ask():
        return gpt(provider).with_options(max_retries=0).chat.completions.create(**CHAT)

    async with budgeted():
        with pytest.raises(openai.RateLimitError):
            ask()
        (thread := threading.Thread(target=ask)).start()
        await Agent(provider.model()).run("go")
        await asyncio.to_thread(thread.join)

    assert [it - times[0] >= 1 for it in times[1:]] == [True, True]


async def test_an_error_from_many_steps_is_a_few_lines():
    def fail(ctx):
        raise (ValueError, KeyError, OSError, TypeError, EOFError)[int(ctx.task) // 8](ctx.task)

    graph = AgentGraph({"worker": fail}, plan(*(step(f"s{n}", task=str(n)) for n in range(40))), max_concurrency=1)
    lines = (await run_graph(graph, "go")).error.splitlines()
    assert lines[0] == "Step 's0' failed: ValueError: 0"
    assert lines[1] == "The same kind of error ended steps 's1', 's2', 's3', 's4', 's5' and 2 more."
    assert lines[6:] == ["Other errors ended steps 's24', 's25', 's26', 's27', 's28' and 11 more."]
