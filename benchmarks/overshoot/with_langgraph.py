"""LangChain's agent on LangGraph. It has limits on calls and on time, and none on tokens or money."""

import asyncio
from typing import Any

import openai
from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware, ToolCallLimitMiddleware, ToolErrorMiddleware
from langchain.agents.middleware.model_call_limit import ModelCallLimitExceededError
from langchain.agents.middleware.tool_call_limit import ToolCallLimitExceededError
from langchain_openai import ChatOpenAI

from benchmarks.overshoot.trial import AN_ANSWER, AN_ERROR, PROMPT, THE_CAP, Ending, Trial

NAME = "LangGraph"

NO_RETRIES = "`max_retries=0`"
WHOLE_RUN = "`asyncio.timeout` around the run"

EXTRAS = {"errors": [NO_RETRIES], "failing_tool": [], "deadline": [WHOLE_RUN]}


async def run(trial: Trial, extras: list[str]) -> Ending:
    scenario = trial.scenario
    retries = {"max_retries": 0} if NO_RETRIES in extras else {}
    model = ChatOpenAI(model=scenario.model, base_url=trial.base_url, api_key="none", **retries)
    # A tool's failure goes back to the model, as it does in pydantic-ai.
    middleware: list[Any] = [ToolErrorMiddleware(lambda error, _: str(error))]
    if scenario.dimension == "model_requests":
        middleware.append(ModelCallLimitMiddleware(run_limit=scenario.cap, exit_behavior="error"))
    if scenario.dimension == "tool_calls":
        middleware.append(ToolCallLimitMiddleware(run_limit=scenario.cap, exit_behavior="error"))
    agent = create_agent(model, [trial.search], middleware=middleware)
    if scenario.dimension == "duration":
        agent.step_timeout = scenario.cap

    by, messages = AN_ANSWER, []
    try:
        with trial.timed():
            async with asyncio.timeout(scenario.cap if WHOLE_RUN in extras else None):
                async for state in agent.astream({"messages": [("user", PROMPT)]}, stream_mode="values"):
                    messages = state["messages"]
    except (ModelCallLimitExceededError, ToolCallLimitExceededError, TimeoutError):
        by = THE_CAP
    except openai.APIError:
        by = AN_ERROR
    return Ending(by, [message.content for message in messages])
