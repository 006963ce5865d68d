"""Holds a slice of the budget back, and after a stop spends it on one request for the best answer there is."""

import asyncio
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import TypeAdapter
from pydantic_ai import Agent, NativeOutput, UserError
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.models import Model

from agent_utilities.budget.deadline import run_to_deadline
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.prices import Rates, Terms
from agent_utilities.graph import prompts
from agent_utilities.graph.definition import PLANNER, SYNTHESIZER, WRAP_UP, AgentGraph, ModelRole
from agent_utilities.graph.routes import Answer
from agent_utilities.graph.state import GraphState, Payloads
from agent_utilities.metering.leaves import has_native_output, leaves
from agent_utilities.metering.preflight import dry_run
from agent_utilities.metering.scope import Run, Scope, current_scope
from agent_utilities.metering.tariffs import tariff_for
from agent_utilities.models.errors import ConfigurationError, ReplyCut, cause_of
from agent_utilities.models.events import RoleFinished, StepFailed, StepStarted
from agent_utilities.models.result import Unfinished
from agent_utilities.models.stop import Cap
from agent_utilities.models.text import as_text, byte_length, without_files
from agent_utilities.models.usage import ExecutionBudget

logger = logging.getLogger("agent_utilities")

_SHARE_OF_A_CAP = 5
_MOST_SECONDS = 60
# In tokens of input and of output. As on any first request, a byte of input is held as a token.
_LARGEST, _SMALLEST = (40_000, 4_000), (900, 300)
_FRAMING, _FRAMING_OF_A_SCHEMA = 200, 1_000
_LEAST_SECTION_BYTES = 120
_CUT = " [cut]"

_ONE_REQUEST = ExecutionBudget(
    max_model_requests=1, max_tool_calls=0, max_total_tokens=None, max_cost_usd=None, max_duration_seconds=None
)


@dataclass
class WrapUp:
    state: GraphState
    run: Run
    model: Model
    rates: Rates
    output_type: Any
    overhead: int
    """The most input tokens that a request has besides its prompt."""

    @classmethod
    async def set_aside(cls, state: GraphState, run: Run) -> Self:
        """A fifth of each cap, but no more than the request can use, and no less than it needs if half will do."""
        ledger, writer, output_type = run.ledger, state.graph.wrapper_up, _output_type(state.graph)
        assert writer is not None
        try:
            model = await dry_run(writer.agent if isinstance(writer, ModelRole) else writer, state.request.deps)
            tariffs = [tariff_for(leaf, run, has_cost_cap=ledger.has_cost_cap) for leaf in leaves(model)]
        except (UserError, ValueError, ImportError) as error:
            raise ConfigurationError(f"The wrap-up: {error}") from error
        dearest = max((it.dearest(_LARGEST[0], Terms()) for it in tariffs), key=lambda it: it.output_token)
        overhead = _FRAMING + len(prompts.TO_WRAP_UP)
        if output_type is not str:
            overhead += _FRAMING_OF_A_SCHEMA + len(json.dumps(TypeAdapter(output_type).json_schema()))
        self = cls(state, run, model, dearest, output_type, overhead)

        caps, *_ = ledger.balance()
        amounts: dict[Cap, int] = {"model_requests": int(caps.get("model_requests", 0) > 1)}
        for cap, least in self._worst_case(*_SMALLEST).items():
            limit = caps.get(cap, 0)
            if least <= limit // 2:
                amounts[cap] = min(max(limit // _SHARE_OF_A_CAP, least), self._worst_case(*_LARGEST)[cap])
        ledger.set_aside(amounts, min((ledger.seconds_allowed or 0) / _SHARE_OF_A_CAP, _MOST_SECONDS))
        return self

    async def write(self, unfinished: Mapping[str, Unfinished]) -> None:
        """Call it once the run's own ledger is closed."""
        state, work = self.state, _work_so_far(self.state, unfinished)
        with state.ledger.after_stop() as whole:
            prompt_bytes, output_tokens = self._room(whole)
            if not work or whole.stop or whole.fault or prompt_bytes < 2 * _LEAST_SECTION_BYTES:
                return
            ledger = whole.child(_ONE_REQUEST, WRAP_UP)
            state.step_ledgers[WRAP_UP] = [ledger]
            state.emit(StepStarted(WRAP_UP, [WRAP_UP], is_wrap_up=True))
            prompt = _prompt({"Request": state.request.query, **work}, prompt_bytes)
            ending = await run_to_deadline(self._ask(ledger, prompt, output_tokens), ledger)
            if isinstance(ending, Answer):
                state.wrapped_up = ending
                state.emit(RoleFinished(WRAP_UP, ending.value))
            else:
                state.emit(StepFailed(WRAP_UP, cause_of(ending) if ending else "duration"))

    async def _ask(self, ledger: Ledger, prompt: str, output_tokens: int) -> Answer | Exception:
        run, is_text = self.run, self.output_type is str
        current_scope.set(Scope(run, WRAP_UP, ledger, None, (), asyncio.current_task(), Payloads(None)))
        try:
            agent = Agent(
                self.model,
                name=WRAP_UP,
                instructions=prompts.TO_WRAP_UP.format(words=output_tokens // 3),
                output_type=self.output_type
                if is_text or not has_native_output(self.model)
                else NativeOutput(self.output_type),
                model_settings={"max_tokens": output_tokens, "max_retries": 0},
                retries=0,
            )
            with run.in_step(WRAP_UP):
                result = await agent.run(prompt)
            if result.response.finish_reason == "length":
                raise ReplyCut(f"The reply was cut short at {output_tokens:,} tokens.")
            return Answer(self.state.graph.output.conform(result.output))
        except Exception as error:
            logger.warning("The wrap-up of run %s failed: %s", run.id, error)
            return error

    def _room(self, ledger: Ledger) -> tuple[int, int]:
        """The bytes of prompt and the tokens of output that fit what is left."""
        largest, rates = self._worst_case(*_LARGEST), self.rates
        left = {cap: most if (it := ledger.left(cap)) is None else min(it, most) for cap, most in largest.items()}
        output = min(_LARGEST[1] * left[cap] // most for cap, most in largest.items() if most)
        output = max(output, _SMALLEST[1])
        spare = {cap: left[cap] - taken for cap, taken in self._worst_case(0, output).items()}
        limits = [
            spare["total_tokens"],
            spare["cost_usd"] // rates.input_token if rates.input_token else None,
            self.run.guards.per_request_input_tokens_limit,
        ]
        return min(it for it in limits if it is not None), output

    def _worst_case(self, prompt_bytes: int, output_tokens: int) -> dict[Cap, int]:
        tokens, rates = prompt_bytes + self.overhead, self.rates
        cost = tokens * rates.input_token + output_tokens * rates.output_token + rates.request
        return {"total_tokens": tokens + output_tokens, "cost_usd": cost}


def _output_type(graph: AgentGraph[Any, Any]) -> Any:
    synthesizer = graph.roles.get(SYNTHESIZER)
    own = synthesizer.output_type if isinstance(synthesizer, AbstractAgent) else None
    return graph.output_type or (own if isinstance(own, type) else str)


def _work_so_far(state: GraphState, unfinished: Mapping[str, Unfinished]) -> dict[str, Any]:
    """The most telling first."""
    work = {"Draft answer": state.draft.value} if state.draft else {}
    if state.draft and state.objection:
        work["Objection to an earlier draft, or to this one"] = state.objection.feedback
    work |= {f"Result of step {id!r}": result for id, result in reversed(state.results.items())}
    for id, it in unfinished.items():
        if it.text and id != PLANNER:
            work[f"Text of unfinished step {id!r}"] = it.text
        work |= {f"Result of {inner!r} in step {id!r}": result for inner, result in it.partial_results.items()}
        for number, call in reversed(list(enumerate(it.tool_results, 1))):
            work[f"Call {number} of step {id!r}, {call.tool_name} {as_text(call.args)[:80]}"] = call.result
    return work


def _prompt(values: dict[str, Any], room: int) -> str:
    """Short sections stay whole, and leave what they spare to the rest. Those that get too little are left out."""
    kept = list(values.items())[: room // _LEAST_SECTION_BYTES]
    texts = {title: as_text(without_files(value)[0]) for title, value in kept}
    sections = dict.fromkeys(texts, "")
    for done, title in enumerate(sorted(texts, key=lambda title: byte_length(texts[title]))):
        fair, text = room // (len(texts) - done), texts[title]
        if (over := byte_length(section := f"{title}:\n{prompts.fenced(text)}\n\n") - fair) > 0:
            text = text.encode()[: -(over + len(_CUT))].decode(errors="ignore")
            section = f"{title}:\n{prompts.fenced(text + _CUT)}\n\n" if text else ""
        sections[title] = section
        room -= byte_length(section)
    return "".join(sections.values()).rstrip()
