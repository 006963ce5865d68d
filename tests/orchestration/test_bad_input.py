"""Mistakes are refused before any spend, with the fix in the message."""

import subprocess
import sys

import pytest
from pydantic import ValidationError
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.test import TestModel

from agent_utilities import AgentGraph, ConfigurationError, ExecutionBudget, LoopGuards, Price, Specialist, run_graph
from tests.helpers import chain, done, in_turn, output, plan, step
from tests.provider import Say

pytestmark = pytest.mark.anyio

TEAM = {"worker": done}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ExecutionBudget(max_cost=1), "Did you mean max_cost_usd"),
        (lambda: ExecutionBudget(max_cost_usd=-1), "max_cost_usd=-1 .* greater than or equal to 0"),
        (lambda: ExecutionBudget(max_cost_usd=float("inf")), "finite.*None"),
        (lambda: ExecutionBudget(max_duration_seconds=float("nan")), "finite"),
        (lambda: ExecutionBudget(max_tool_calls=1.5), "integer"),
        (lambda: ExecutionBudget(max_tool_calls=False), "a number is needed"),
        (lambda: LoopGuards(max_repeats=1), "max_repeats=1"),
        (lambda: LoopGuards(tool_timeout=1), "Did you mean tool_timeout_seconds"),
        (lambda: Price(input_mtok=1), "output_mtok is required"),
        (lambda: AgentGraph({}, plan(step("a"))), "needs specialists"),
        (lambda: AgentGraph({"worker": "openai:gpt-5.2"}, plan(step("a"))), "'worker'.*an Agent or a function"),
        (lambda: AgentGraph({"worker": lambda: 1}, plan(step("a"))), "function of one StepContext"),
        (lambda: AgentGraph(TEAM, None), "planner must be a Plan"),
        (lambda: AgentGraph(TEAM, plan()), "no steps"),
        (lambda: AgentGraph(TEAM, plan(step("a"), final=False)), "Drop final=False"),
        (lambda: AgentGraph(TEAM, plan(step("a", "worker", "b"), step("b", "worker", "a"))), "cycle: a -> b -> a"),
        (lambda: AgentGraph(TEAM, plan(step("a", "wroker"))), "unknown specialist 'wroker'. Use one of 'worker'"),
        (lambda: AgentGraph(TEAM, plan(step("a")), max_concurrency=0), "at least 1"),
        (lambda: ExecutionBudget().model_copy(update={"max_tool_call": 0}), "Did you mean max_tool_calls"),
        (lambda: AgentGraph({"worker": lambda ctx: (yield)}, plan(step("a"))), "function of one StepContext"),
        (lambda: AgentGraph(TEAM, plan(step("a")), output_type=[int, str]), "must be a type"),
        (lambda: AgentGraph(TEAM, plan(step("a")), output_type=NativeOutput(int)), "make the synthesizer an Agent"),
        (lambda: AgentGraph(TEAM, plan(step("a")), synthesizer="test", output_type=range), "synthesizer a function"),
        (lambda: Specialist(done, budget={"max_cost_usd": 1}), "must be an ExecutionBudget"),
    ],
)
def test_a_senseless_definition_is_refused(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make()


def test_a_budget_is_frozen():
    with pytest.raises(ValidationError):
        ExecutionBudget().max_cost_usd = 99


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"graph": "openai:gpt-5.2"}, "graph must be"),
        ({"query": None}, "query must be text"),
        ({"query": [b"bytes"]}, "query must be text"),
        ({"budget": {"max_cost_usd": 1}}, "ExecutionBudget"),
        ({"guards": 5}, "LoopGuards"),
        ({"prices": {"m": (1, 2)}}, "must be a Price"),
        ({"message_history": ["hello"]}, "new_messages"),
    ],
)
async def test_senseless_arguments_are_refused(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        await run_graph(**{"graph": done, "query": "go"} | arguments)


@pytest.mark.parametrize("role", ["specialist", "fallback", "synthesizer", "verifier"])
async def test_an_unpriced_model_anywhere_is_refused_before_the_first_step(provide, role):
    provider = provide(in_turn(Say("hi")))
    priced, unpriced = provider.model(), provider.model(name="house-model")
    last = Agent({"specialist": unpriced, "fallback": FallbackModel(priced, unpriced)}.get(role, priced))
    roles = {role: unpriced} if role in ("synthesizer", "verifier") else {}
    graph = AgentGraph(
        {"first": Agent(priced), "last": last}, plan(step("a", "first"), step("b", "last", "a")), **roles
    )
    with pytest.raises(ConfigurationError, match=r"prices=\{'house-model': Price\("):
        await run_graph(graph, "go")
    assert provider.requests == []


async def test_a_listing_with_no_token_price_is_not_free(provide):
    with pytest.raises(ConfigurationError, match="no known price"):
        await run_graph(Agent(provide(in_turn(Say("hi"))).model("google", "gemma-3")), "go")


async def test_an_unpriced_model_needs_no_price_without_a_cost_cap(provide):
    agent = Agent(provide(in_turn(Say("hi"))).model(name="house-model"))
    result = await run_graph(agent, "go", budget=ExecutionBudget(max_cost_usd=None))
    assert output(result) == "hi"


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (AgentGraph(TEAM, "openai:gpt-5.2"), "The planner: .*OPENAI_API_KEY"),
        (AgentGraph(TEAM, plan(step("a")), verifier="anthropic:claude-opus-4-6"), "The verifier: .*ANTHROPIC_API_KEY"),
        (chain(a=done, b=Agent("openai:gpt-5.2", defer_model_check=True)), "Specialist 'b': .*OPENAI_API_KEY"),
        (AgentGraph(TEAM, "nobody:nothing"), "Unknown"),
        (Agent(), "model"),
    ],
)
async def test_a_missing_key_or_model_is_refused(graph, message):
    with pytest.raises(ConfigurationError, match=message):
        await run_graph(graph, "go")


async def test_an_agent_overridden_with_a_test_model_needs_no_key():
    agent = Agent("openai:gpt-5.2", defer_model_check=True)
    with agent.override(model=TestModel(custom_output_text="hi")):
        result = await run_graph(agent, "go")
    assert output(result) == "hi"
    assert result.metadata.usage.cost_usd == 0


async def test_an_agent_that_cannot_take_its_roles_output_type_is_refused():
    verifier = Agent("test")
    verifier.output_validator(lambda text: text)
    with pytest.raises(ConfigurationError, match="Make that Agent with output_type=Verdict"):
        await run_graph(AgentGraph(TEAM, plan(step("a")), verifier), "go")


def test_importing_the_package_has_no_side_effects():
    program = """
import logging, os, sys, threading
from pydantic_ai import Agent, NativeOutput

def snapshot():
    return Agent.iter, dict(os.environ), threading.active_count(), list(logging.root.handlers)

def watch(event, args):
    assert not event.startswith(("socket.", "subprocess.")), event

before = snapshot()
sys.addaudithook(watch)
import agent_utilities
assert snapshot() == before
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode == 0
    assert ended.stdout == ""
    assert ended.stderr == ""
