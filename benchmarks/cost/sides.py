"""Each library's way of doing a piece of work, with its defaults unless its name says otherwise."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.tools import StructuredTool
from pydantic_ai import Agent, Tool, UsageLimits
from pydantic_ai.capabilities import Caching

from agent_utilities import AgentGraph, ExecutionBudget, Plan, Step, run_graph
from benchmarks.cost.work import Work
from tests.caching_provider import MODEL, CachingProvider

_ANY_ARGUMENTS = {"type": "object", "properties": {}}

Turn = Callable[[list[str], list[Any]], Awaitable[list[Any]]]
"""Sends the texts of one message after a history, and returns the history with the new messages."""


async def ours(work: Work, provider: CachingProvider, cap: float = 100) -> float:
    """Do the work with `cap` for each run, and return what the dearest run cost. Raise `RunFailed` on a stop."""
    agent, budget, costs = _agent(work, provider), ExecutionBudget(max_cost_usd=cap, max_total_tokens=None), []

    async def run(graph: Any, query: str, history: list[Any]) -> list[Any]:
        before = provider.bill
        result = (await run_graph(graph, query, message_history=history, budget=budget)).raise_for_outcome()
        costs.append(provider.bill - before)
        return [*history, *result.new_messages()]

    if work.document:
        steps = [Step(id=f"q{n}", specialist="read", task=it, needs=["get"]) for n, [it] in enumerate(work.chats)]
        plan = Plan(steps=[Step(id="get", specialist="get", task="Fetch it."), *steps])
        await run(AgentGraph({"get": lambda ctx: work.document, "read": agent}, plan), "Review the document.", [])
    else:
        await _hold_chats(work, lambda texts, history: run(agent, texts[0], history))
    return max(costs)


async def pydantic_ai(work: Work, provider: CachingProvider, *, caching: bool) -> None:
    agent, limits = _agent(work, provider, capabilities=[Caching()] * caching), UsageLimits(request_limit=None)

    async def turn(texts: list[str], history: list[Any]) -> list[Any]:
        return (await agent.run(texts, message_history=history, usage_limits=limits)).all_messages()

    await _hold_chats(work, turn)


async def langchain(work: Work, provider: CachingProvider, *, caching: bool) -> None:
    agent = create_agent(
        ChatAnthropic(model=MODEL, base_url=provider.url, api_key="none", max_tokens=8_192),
        [
            StructuredTool(name=name, description=name, args_schema=_ANY_ARGUMENTS, func=it)
            for name, it in work.tools.items()
        ],
        system_prompt=work.instructions,
        middleware=[AnthropicPromptCachingMiddleware()] * caching,
    )

    async def turn(texts: list[str], history: list[Any]) -> list[Any]:
        message = {"role": "user", "content": [{"type": "text", "text": it} for it in texts]}
        return (await agent.ainvoke({"messages": [*history, message]}, {"recursion_limit": 1_000}))["messages"]

    await _hold_chats(work, turn)


def _agent(work: Work, provider: CachingProvider, **options: Any) -> Agent:
    tools = [Tool.from_schema(it, name, name, _ANY_ARGUMENTS) for name, it in work.tools.items()]
    return Agent(provider.claude(), instructions=work.instructions, tools=tools, **options)


async def _hold_chats(work: Work, turn: Turn) -> None:
    if work.document:
        await asyncio.gather(*(turn([work.document, *it], []) for it in work.chats))
        return
    for chat in work.chats:
        history: list[Any] = []
        for text in chat:
            history = await turn([text], history)
