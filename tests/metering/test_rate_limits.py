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

from agent_utilities import AgentGraph, ExecutionBudget, budgeted, run_graph
from tests.clock import now, virtual_clock
from tests.helpers import Scripted, dimension, fan, in_turn, output, plan, step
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

        self.model = FunctionModel(reply)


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
async def test_a_run_that_cannot_wait_out_the_pause_still_has_its_try():
    limited = Limited(lambda it: len(it.asked) == 1, retry_after=3_600)
    assert (await run_graph(Agent(limited.model), "go")).metadata.outcome == "error"
    assert output(await run_graph(Agent(limited.model), "go", budget=ExecutionBudget(max_duration_seconds=5)))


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
        lambda first, second: Agent(first, capabilities=[ModelFallback(second)]),
    ],
)
@pytest.mark.parametrize("retry_after", [None, 30])
async def test_with_a_fallback_it_does_not_wait_long(agent_of, retry_after):
    agent = agent_of(Limited(always, retry_after=retry_after).model, Scripted(lambda turn: "second").model)
    for _ in range(5):
        result = await run_graph(agent, "go")
        assert output(result) == "second"
        assert result.metadata.usage.duration_seconds < 6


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
