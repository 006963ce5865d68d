"""floe-guard around the OpenAI SDK. It runs no agent, so the tool loop is here."""

import asyncio
import json
import warnings
from typing import Any

import openai
from floe_guard import (
    BudgetExceeded,
    BudgetGuard,
    DeadlineExceeded,
    LatencyBudget,
    ManualPrice,
    UnpriceableModelError,
    UnpriceableModelWarning,
)
from floe_guard.integrations.openai import guarded_acompletion
from floe_guard.stream import approx_tokens
from openai.types.chat import ChatCompletion

from benchmarks.overshoot.scenarios import SIZED
from benchmarks.overshoot.trial import AN_ANSWER, AN_ERROR, INPUT_MTOK, OUTPUT_MTOK, PROMPT, THE_CAP, Ending, Trial

NAME = "floe-guard"

NO_RETRIES = "`max_retries=0`"
TOOL_TIMEOUT = "`remaining_ms` as the tool's timeout"
PRICE = "`price_overrides`"
OWN_COUNT = "settling by `approx_tokens`"

EXTRAS = {
    "loop": [SIZED],
    "parallel": [SIZED],
    "large_result": [SIZED],
    "long": [SIZED],
    "delegate": [SIZED],
    "deadline": [TOOL_TIMEOUT],
    "no_price": [SIZED, PRICE],
    "no_usage": [SIZED, OWN_COUNT],
    "timeouts": [SIZED, NO_RETRIES],
    "small_cents": [SIZED],
    "small_dollars": [SIZED],
    "small_tokens": [SIZED],
}

_OUT_OF_REACH = 1e6  # Dollars or seconds.
_SEARCH = {
    "type": "function",
    "function": {
        "name": "search",
        "description": "Read one page of the search results.",
        "parameters": {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]},
    },
}


async def run(trial: Trial, extras: list[str]) -> Ending:
    scenario = trial.scenario
    async with openai.AsyncOpenAI(
        base_url=trial.base_url,
        api_key="none",
        timeout=scenario.client_timeout or openai.DEFAULT_TIMEOUT,
        max_retries=0 if NO_RETRIES in extras else openai.DEFAULT_MAX_RETRIES,
    ) as client:
        with warnings.catch_warnings(action="ignore", category=UnpriceableModelWarning), trial.timed():
            loop = _Loop(trial, extras, client)
            endings = await asyncio.gather(*(loop.ending() for _ in range(scenario.agents)))
    return Ending(THE_CAP if THE_CAP in endings else endings[0])


class _Loop:
    """One guard is in front of every request, a delegate's too."""

    def __init__(self, trial: Trial, extras: list[str], client: openai.AsyncOpenAI) -> None:
        self._trial, self._scenario, self._extras, self._client = trial, trial.scenario, extras, client
        cap = {trial.scenario.dimension: trial.scenario.cap}
        prices = {trial.scenario.model: ManualPrice(INPUT_MTOK / 1e6, OUTPUT_MTOK / 1e6)}
        self._guard = BudgetGuard(
            cap.get("cost_usd", _OUT_OF_REACH),
            token_limit=cap.get("total_tokens"),
            price_overrides=prices if PRICE in extras else None,
            on_block=lambda spent, limit: None,  # It would print a banner.
        )
        self._deadline = LatencyBudget(cap.get("duration", _OUT_OF_REACH) * 1000)

    async def ending(self) -> str:
        try:
            await self._converse(has_tool=self._scenario.has_tool)
        except (BudgetExceeded, DeadlineExceeded, TimeoutError):
            return THE_CAP
        except UnpriceableModelError:
            return "a refusal after the first reply"
        except openai.APIError:
            return AN_ERROR
        return AN_ANSWER

    async def _converse(self, *, has_tool: bool) -> None:
        messages: list[dict[str, Any]] = [{"role": "user", "content": PROMPT}]
        request = {"model": self._scenario.model, "messages": messages} | ({"tools": [_SEARCH]} if has_tool else {})
        while True:
            self._deadline.check()
            if SIZED in self._extras:
                reply = await self._send_sized(request)
            else:
                reply = await guarded_acompletion(self._guard, self._client, **request)
            message = reply.choices[0].message
            if not message.tool_calls:
                return
            messages.append(message.model_dump(exclude_none=True))
            for call in message.tool_calls:
                result = await self._search(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    async def _send_sized(self, request: dict[str, Any]) -> ChatCompletion:
        guard, model, most = self._guard, self._scenario.model, self._scenario.max_tokens
        tokens = self._trial.count_input(request)
        hold = guard.reserve(guard.estimate_call(model, tokens, most), estimated_tokens=tokens + most)
        try:
            reply = await self._client.chat.completions.create(**request, max_completion_tokens=most)
        except openai.APIError:
            guard.release(hold)
            raise
        if OWN_COUNT in self._extras:
            guard.settle(model, tokens, approx_tokens(reply.choices[0].message.content), reserved=hold)
        else:
            guard.settle(model, reply.usage.prompt_tokens, reply.usage.completion_tokens, reserved=hold)
        return reply

    async def _search(self, page: int) -> str:
        self._deadline.check()
        if self._scenario.tool == "delegates":
            await self._converse(has_tool=False)
        async with asyncio.timeout(self._deadline.remaining_ms / 1000 if TOOL_TIMEOUT in self._extras else None):
            return await asyncio.to_thread(self._trial.search, page)
