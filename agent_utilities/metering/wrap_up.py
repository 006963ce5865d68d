"""Holds a slice of the budget back, and after a stop spends it on one request for the best answer there is."""

import asyncio
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, get_origin

from pydantic import TypeAdapter
from pydantic_ai import Agent, ModelSettings, UserError
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.models import Model, ModelRequestParameters

from agent_utilities.budget.deadline import run_to_deadline
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.prices import Rates
from agent_utilities.graph import prompts
from agent_utilities.graph.definition import SYNTHESIZER, WRAP_UP, AgentGraph, ModelRole
from agent_utilities.graph.routes import Answer
from agent_utilities.graph.state import GraphState, Payloads
from agent_utilities.graph.work_so_far import LEAST_SECTION_BYTES, prompt_of, sections_of
from agent_utilities.metering.contents import contents_of
from agent_utilities.metering.leaves import leaves
from agent_utilities.metering.options import Options
from agent_utilities.metering.preflight import dry_run
from agent_utilities.metering.scope import Run, Scope, current_scope
from agent_utilities.metering.tariffs import tariff_for
from agent_utilities.metering.workers import output_type_of
from agent_utilities.models.errors import ConfigurationError, ReplyCut, cause_of
from agent_utilities.models.events import RoleFinished, StepFailed, StepStarted
from agent_utilities.models.handoff import Pending
from agent_utilities.models.result import Unfinished
from agent_utilities.models.stop import Cap
from agent_utilities.models.text import as_text, byte_length
from agent_utilities.models.usage import ExecutionBudget

logger = logging.getLogger("agent_utilities")

_SHARE_OF_A_CAP = 5
_MOST_SECONDS = 60
# As on any first request, a byte of the prompt is held as a token.
_MOST_PROMPT_BYTES, _LEAST_PROMPT_BYTES = 40_000, 900
_MOST_ANSWER_TOKENS, _LEAST_ANSWER_TOKENS = 4_000, 300
_FRAMING, _FRAMING_OF_A_SCHEMA = 200, 1_000
_REASONING_TOKENS = 2_000


@dataclass
class WrapUp:
    state: GraphState
    run: Run
    agent: Agent[Any, Any]
    model: Model
    rates: Rates
    overhead: int
    """The most input tokens that the request has besides its prompt."""
    settings: ModelSettings
    thinking: int
    """The output tokens to allow for besides its answer."""
    least_thinking: int

    @classmethod
    async def set_aside(cls, state: GraphState, run: Run) -> Self:
        """A fifth of each cap, but no more than the request can use, and no less than it needs if half will do."""
        try:
            self = await cls._prepared(state, run)
        except (UserError, ValueError, ImportError) as error:
            raise ConfigurationError(f"The wrap-up: {error}") from error
        (caps, *_), tries = run.ledger.balance(), len(leaves(self.model))
        amounts: dict[Cap, int] = {"model_requests": min(caps.get("model_requests", 0) // 2, tries)}
        while self.thinking > self.least_thinking and any(
            cap in caps and least > caps[cap] // 2
            for cap, least in self._worst_case(_LEAST_PROMPT_BYTES, _LEAST_ANSWER_TOKENS).items()
        ):
            self.thinking = max(self.thinking // 2, self.least_thinking)
        largest = self._worst_case(_MOST_PROMPT_BYTES, _MOST_ANSWER_TOKENS)
        for cap, least in self._worst_case(_LEAST_PROMPT_BYTES, _LEAST_ANSWER_TOKENS).items():
            if least <= (limit := caps.get(cap, 0)) // 2:
                amounts[cap] = min(max(limit // _SHARE_OF_A_CAP, least), largest[cap])
        run.ledger.set_aside(amounts, min((run.ledger.seconds_allowed or 0) / _SHARE_OF_A_CAP, _MOST_SECONDS))
        return self

    @classmethod
    async def _prepared(cls, state: GraphState, run: Run) -> Self:
        writer, output_type = state.graph.wrapper_up, _output_type(state.graph)
        assert writer is not None
        lender = writer.agent if isinstance(writer, ModelRole) else writer
        model, settings = await dry_run(lender, state.request.deps), getattr(lender, "model_settings", None)
        models, plain = leaves(model), ModelRequestParameters()
        options = [Options(leaf, None if callable(settings) else settings) for leaf in models]
        rates = [
            tariff_for(leaf, run, has_cost_cap=run.ledger.has_cost_cap).dearest(
                _MOST_PROMPT_BYTES, its.terms(contents_of([], plain), plain)
            )
            for leaf, its in zip(models, options, strict=True)
        ]
        overhead = _FRAMING + len(prompts.TO_WRAP_UP) + max(byte_length(as_text(it.body)) for it in options)
        if output_type is not str:
            overhead += _FRAMING_OF_A_SCHEMA + len(json.dumps(TypeAdapter(output_type).json_schema()))

        budget = max(it.thinking_budget for it in options)
        thinking = max(budget, _REASONING_TOKENS * any(it.profile.get("thinking_always_enabled") for it in models))
        # The ledger lowers this cap to fit, so what a short prompt spares goes to the reply.
        own = ModelSettings(max_tokens=_MOST_ANSWER_TOKENS + 3 * thinking, max_retries=0, tool_choice="auto")
        is_set = any("_thinking" in name or "_reasoning" in name for it in options for name in it.settings)
        if not is_set and any(it.profile.get("supports_thinking") for it in models):
            own["thinking"] = "low" if thinking else False
        agent = Agent(model, name=WRAP_UP, output_type=output_type, model_settings=settings, retries=0)
        return cls(
            state, run, agent, model, max(rates, key=lambda it: it.output_token), overhead, own, thinking, budget
        )

    async def write(self, unfinished: Mapping[str, Unfinished], pending: Sequence[Pending]) -> None:
        """Call it once the run's own ledger is closed."""
        state, sections = self.state, sections_of(self.state, unfinished, pending)
        with state.ledger.after_stop() as whole:
            prompt_bytes, answer_tokens = self._room(whole)
            if not sections or whole.stop or whole.fault or prompt_bytes < 4 * LEAST_SECTION_BYTES:
                return
            caps: dict[str, Any] = dict.fromkeys(ExecutionBudget.model_fields)
            one_request = ExecutionBudget(**caps | {"max_model_requests": len(leaves(self.model)), "max_tool_calls": 0})
            ledger = whole.child(one_request, WRAP_UP)
            state.step_ledgers[WRAP_UP] = [ledger]
            state.emit(StepStarted(WRAP_UP, [WRAP_UP], is_wrap_up=True))
            ending = await run_to_deadline(self._ask(ledger, prompt_of(sections, prompt_bytes), answer_tokens), ledger)
            if isinstance(ending, Answer):
                state.wrapped_up = ending
                state.emit(RoleFinished(WRAP_UP, ending.value))
            else:
                state.emit(StepFailed(WRAP_UP, cause_of(ending) if ending else "duration"))

    async def _ask(self, ledger: Ledger, prompt: str, answer_tokens: int) -> Answer | Exception:
        run = self.run
        current_scope.set(Scope(run, WRAP_UP, ledger, None, (), asyncio.current_task(), Payloads(None)))
        try:
            with run.in_step(WRAP_UP):
                instructions, deps = prompts.TO_WRAP_UP.format(words=answer_tokens // 3), self.state.request.deps
                result = await self.agent.run(
                    prompt, instructions=instructions, deps=deps, model_settings=self.settings
                )
            if result.response.finish_reason == "length":
                raise ReplyCut("Its reply was cut short.")
            return Answer(self.state.graph.output.conform(result.output))
        except Exception as error:
            logger.warning("The wrap-up of run %s failed: %s", run.id, "It had no room." if ledger.stop else error)
            return error

    def _room(self, ledger: Ledger) -> tuple[int, int]:
        """The bytes of prompt and the tokens of answer that fit what is left."""
        largest, rates = self._worst_case(_MOST_PROMPT_BYTES, _MOST_ANSWER_TOKENS), self.rates
        left = {cap: most if (it := ledger.left(cap)) is None else min(it, most) for cap, most in largest.items()}
        answer = min(_MOST_ANSWER_TOKENS * left[cap] // most for cap, most in largest.items() if most)
        answer = max(answer, _LEAST_ANSWER_TOKENS)
        spare = {cap: left[cap] - taken for cap, taken in self._worst_case(0, answer).items()}
        limits = [
            spare["total_tokens"],
            spare["cost_usd"] // rates.input_token if rates.input_token else None,
            self.run.guards.per_request_input_tokens_limit,
        ]
        return min(it for it in limits if it is not None), answer

    def _worst_case(self, prompt_bytes: int, answer_tokens: int) -> dict[Cap, int]:
        tokens_in, tokens_out, rates = prompt_bytes + self.overhead, answer_tokens + self.thinking, self.rates
        cost = tokens_in * rates.input_token + tokens_out * rates.output_token + rates.request
        return {"total_tokens": tokens_in + tokens_out, "cost_usd": cost}


def _output_type(graph: AgentGraph[Any, Any]) -> Any:
    """That of a run that finishes, where it is known. An output function could do anything, so that is not used."""
    synthesizer = graph.roles.get(SYNTHESIZER)
    own = output_type_of(synthesizer) if isinstance(synthesizer, AbstractAgent) else None
    return graph.output_type or (own if isinstance(own, type) or get_origin(own) else str)
