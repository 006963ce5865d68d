"""pydantic-ai's `UsageLimits`, and its `timeout=` for the deadline."""

import asyncio
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from decimal import Decimal
from typing import Any

from genai_prices.data_snapshot import DataSnapshot, get_snapshot, set_custom_snapshot
from genai_prices.types import ClauseEquals, ModelInfo, ModelPrice
from pydantic_ai import Agent, RunUsage, UsageLimits, capture_run_messages
from pydantic_ai.exceptions import (
    ModelAPIError,
    RunTimedOut,
    UnexpectedModelBehavior,
    UsageLimitExceeded,
    UsageLimitUnavailableWarning,
)
from pydantic_ai.messages import TextPart, ToolReturnPart

from benchmarks.overshoot.agents import agent_of, model_of
from benchmarks.overshoot.scenarios import SIZED
from benchmarks.overshoot.trial import AN_ANSWER, AN_ERROR, INPUT_MTOK, OUTPUT_MTOK, PROMPT, THE_CAP, Ending, Trial

NAME = "pydantic-ai"

ONE_AT_A_TIME = "`max_concurrency=1`"
NO_RETRIES = "`max_retries=0`"
TOOL_RETRIES = "`retries` one below the cap"
HANDED = "`usage=` and the limits handed on"
EXECUTOR = "`using_thread_executor`"
PRICE = "a price in genai-prices"
STRICT = "`UsageLimitUnavailableWarning` as an error"

EXTRAS = {
    "loop": [SIZED],
    "parallel": [SIZED, ONE_AT_A_TIME],
    "large_result": [SIZED],
    "long": [SIZED],
    "errors": [NO_RETRIES],
    "failing_tool": [TOOL_RETRIES],
    "delegate": [SIZED, HANDED],
    "deadline": [EXECUTOR],
    "no_price": [SIZED, PRICE],
    "no_usage": [SIZED, STRICT],
    "timeouts": [SIZED, NO_RETRIES],
    "small_cents": [SIZED],
    "small_dollars": [SIZED],
    "small_tokens": [SIZED],
}

_ENDINGS = {
    UsageLimitExceeded: THE_CAP,
    RunTimedOut: THE_CAP,
    UsageLimitUnavailableWarning: "the warning about usage",
    UnexpectedModelBehavior: "the limit on retries",
    ModelAPIError: AN_ERROR,
}


async def run(trial: Trial, extras: list[str]) -> Ending:
    scenario, limits = trial.scenario, _limits(trial, extras)
    agent = _agent(trial, extras, limits)
    usage = RunUsage()  # Shared by parallel agents, or each would have a cap of its own.
    timeout = scenario.cap if scenario.dimension == "duration" else None
    results: list[Any] = []

    async def one() -> str:
        with capture_run_messages() as messages:
            try:
                await agent.run(PROMPT, usage=usage, usage_limits=limits, timeout=timeout)
            except tuple(_ENDINGS) as error:
                return next(by for kind, by in _ENDINGS.items() if isinstance(error, kind))
            finally:
                parts = [part for message in messages for part in message.parts]
                results.extend(part.content for part in parts if isinstance(part, TextPart | ToolReturnPart))
        return AN_ANSWER

    with _process_settings(trial, extras), trial.timed():
        endings = await asyncio.gather(*(one() for _ in range(scenario.agents)))
    return Ending(THE_CAP if THE_CAP in endings else endings[0], results)


def _limits(trial: Trial, extras: list[str]) -> UsageLimits:
    cap = trial.scenario.cap
    limit = {
        "cost_usd": {"cost_limit": Decimal(str(cap))},
        "total_tokens": {"total_tokens_limit": cap},
        "model_requests": {"request_limit": cap},
        "tool_calls": {"tool_calls_limit": cap},
        "duration": {},
    }[trial.scenario.dimension]
    # The default of 50 requests is lifted, since it is not the cap under test.
    return UsageLimits(**{"request_limit": None} | limit, count_tokens_before_request=SIZED in extras)


def _agent(trial: Trial, extras: list[str], limits: UsageLimits) -> Agent:
    settings, options = {}, {}
    if SIZED in extras:  # Of OpenAI's two APIs, only Responses has a token counter.
        settings |= {"wire": "responses", "max_tokens": trial.scenario.max_tokens}
    if NO_RETRIES in extras:
        settings["max_retries"] = 0
    if ONE_AT_A_TIME in extras:
        options["max_concurrency"] = 1
    if TOOL_RETRIES in extras:
        options["retries"] = trial.scenario.cap - 1
    return agent_of(trial, model_of(trial, **settings), shared=limits if HANDED in extras else None, **options)


@contextmanager
def _process_settings(trial: Trial, extras: list[str]) -> Iterator[None]:
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("error" if STRICT in extras else "ignore", UsageLimitUnavailableWarning)
        if EXECUTOR in extras:
            stack.enter_context(Agent.using_thread_executor(executor := ThreadPoolExecutor()))
            stack.callback(executor.shutdown, wait=False)
        if PRICE in extras:
            name = trial.scenario.model
            price = ModelPrice(input_mtok=Decimal(INPUT_MTOK), output_mtok=Decimal(OUTPUT_MTOK))
            model = ModelInfo(id=name, match=ClauseEquals(name), prices=price)
            openai = next(it for it in get_snapshot().providers if it.id == "openai")
            set_custom_snapshot(DataSnapshot([replace(openai, models=[model])], from_auto_update=False))
            stack.callback(set_custom_snapshot, None)
        yield
