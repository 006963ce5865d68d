"""Holds a slice of the budget back, and after a stop spends it on one request for the best answer there is."""

import asyncio
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Self, get_origin

from pydantic import TypeAdapter
from pydantic_ai import Agent, ModelSettings, UserError
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.models import Model, ModelRequestParameters

from agent_utilities.budget.deadline import run_to_deadline
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.prices import Rates
from agent_utilities.budget.slice import MOST_ANSWER_TOKENS, MOST_PROMPT_BYTES, Slice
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
from agent_utilities.models.text import as_text, byte_length
from agent_utilities.models.usage import ExecutionBudget

logger = logging.getLogger("agent_utilities")

_FRAMING, _FRAMING_OF_A_SCHEMA = 200, 1_000
_REASONING_TOKENS = 2_000


class WrapUp:
    @classmethod
    async def set_aside(cls, state: GraphState, run: Run) -> Self:
        writer = state.graph.wrapper_up
        assert writer is not None
        try:
            lender = writer.agent if isinstance(writer, ModelRole) else writer
            self = cls(state, run, await dry_run(lender, state.request.deps), getattr(lender, "model_settings", None))
        except (UserError, ValueError, ImportError) as error:
            raise ConfigurationError(f"The wrap-up: {error}") from error
        self._slice.set_aside(run.ledger)
        return self

    def __init__(self, state: GraphState, run: Run, model: Model, settings: Any) -> None:
        self._state, self._run, output_type = state, run, _output_type(state.graph)
        self._agent = Agent(model, name=WRAP_UP, output_type=output_type, model_settings=settings, retries=0)
        senders = [(leaf, Options(leaf, None if callable(settings) else settings)) for leaf in leaves(model)]
        self._slice = _slice_for(senders, output_type, run)
        self._settings = _settings_for(senders, self._slice.thinking)

    async def write(self, unfinished: Mapping[str, Unfinished], pending: Sequence[Pending]) -> None:
        """Call it once the run's own ledger is closed."""
        state, sections = self._state, sections_of(self._state, unfinished, pending)
        with state.ledger.after_stop() as whole:
            prompt_bytes, answer_tokens = self._slice.room_in(whole)
            prompt_bytes = min(prompt_bytes, self._run.guards.per_request_input_tokens_limit or prompt_bytes)
            if not sections or whole.stop or whole.fault or prompt_bytes < 4 * LEAST_SECTION_BYTES:
                return
            caps: dict[str, Any] = dict.fromkeys(ExecutionBudget.model_fields)
            one_request = ExecutionBudget(**caps | {"max_model_requests": self._slice.requests, "max_tool_calls": 0})
            ledger = whole.child(one_request, WRAP_UP)
            state.step_ledgers.append((WRAP_UP, ledger))
            state.emit(StepStarted(WRAP_UP, [WRAP_UP], is_wrap_up=True))
            ending = await run_to_deadline(self._ask(ledger, prompt_of(sections, prompt_bytes), answer_tokens), ledger)
            if isinstance(ending, Answer):
                state.wrapped_up = ending
                state.emit(RoleFinished(WRAP_UP, ending.value))
            else:
                state.emit(StepFailed(WRAP_UP, cause_of(ending) if ending else "duration"))

    async def _ask(self, ledger: Ledger, prompt: str, answer_tokens: int) -> Answer | Exception:
        run, words = self._run, min(answer_tokens, self._settings["max_tokens"]) // 3
        current_scope.set(Scope(run, WRAP_UP, ledger, None, (), asyncio.current_task(), Payloads(None)))
        try:
            with run.in_step(WRAP_UP):
                instructions, deps = prompts.TO_WRAP_UP.format(words=words), self._state.request.deps
                result = await self._agent.run(
                    prompt, instructions=instructions, deps=deps, model_settings=self._settings
                )
            if result.response.finish_reason == "length":
                raise ReplyCut("Its reply was cut short.")
            return Answer(self._state.graph.output.conform(result.output))
        except Exception as error:
            logger.warning("The wrap-up of run %s failed: %s", run.id, "It had no room." if ledger.stop else error)
            return error


def _slice_for(senders: list[tuple[Model, Options]], output_type: Any, run: Run) -> Slice:
    plain, has_cost_cap = ModelRequestParameters(), run.ledger.has_cost_cap
    rates = [
        tariff_for(leaf, run, has_cost_cap=has_cost_cap).dearest(
            MOST_PROMPT_BYTES, its.terms(contents_of([], plain), plain)
        )
        for leaf, its in senders
    ]
    overhead = _FRAMING + len(prompts.TO_WRAP_UP) + max(byte_length(as_text(its.body)) for _, its in senders)
    if output_type is not str:
        overhead += _FRAMING_OF_A_SCHEMA + len(json.dumps(TypeAdapter(output_type).json_schema()))
    budget = max(its.thinking_budget for _, its in senders)
    always_thinks = any(leaf.profile.get("thinking_always_enabled") for leaf, _ in senders)
    return Slice(
        rates=Rates(*(max(getattr(it, name) for it in rates) for name in ("input_token", "output_token", "request"))),
        requests=len(senders),
        choices=max(its.choices for _, its in senders),
        overhead=overhead,
        thinking=max(budget, _REASONING_TOKENS * always_thinks),
        least_thinking=budget,
    )


def _settings_for(senders: list[tuple[Model, Options]], thinking: int) -> ModelSettings:
    """The ledger lowers the output cap to fit, so what a short prompt spares goes to the reply."""
    caps = [MOST_ANSWER_TOKENS + 3 * thinking, *(its.users_output_cap for _, its in senders)]
    settings = ModelSettings(max_tokens=min(filter(None, caps)), max_retries=0, tool_choice="auto")
    is_set_for_the_provider = any("_thinking" in it or "_reasoning" in it for _, its in senders for it in its.settings)
    if not is_set_for_the_provider and any(leaf.profile.get("supports_thinking") for leaf, _ in senders):
        settings["thinking"] = "low" if thinking else False
    return settings


def _output_type(graph: AgentGraph[Any, Any]) -> Any:
    """That of a run that finishes, where it is known. An output function could do anything, so that is not used."""
    synthesizer = graph.roles.get(SYNTHESIZER)
    own = output_type_of(synthesizer) if isinstance(synthesizer, AbstractAgent) else None
    return graph.output_type or (own if isinstance(own, type) or get_origin(own) else str)
