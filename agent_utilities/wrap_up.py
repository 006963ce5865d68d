"""Holds a slice of the budget back, and after a stop spends it on one request for the best answer there is."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, get_origin

from pydantic import TypeAdapter
from pydantic_ai import Agent, ModelSettings, UserError
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.models import Model, ModelRequestParameters

from agent_utilities.budget.deadline import run_to_deadline
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.prices import Rates
from agent_utilities.context import Caller, Run
from agent_utilities.graph import prompts
from agent_utilities.graph.definition import PLANNER, SYNTHESIZER, WRAP_UP, AgentGraph, ModelRole, output_type_of
from agent_utilities.graph.endings import Output
from agent_utilities.graph.items import ItemCount
from agent_utilities.graph.prompts import fenced
from agent_utilities.graph.state import GraphState, Payloads
from agent_utilities.metering.conversation import ModelLimits, tariff_for
from agent_utilities.metering.estimate import contents_of
from agent_utilities.metering.preflight import dry_run
from agent_utilities.metering.providers import quirks_of
from agent_utilities.metering.settings import RequestSettings
from agent_utilities.metering.underlying import underlying_models
from agent_utilities.models.caps import Cap
from agent_utilities.models.errors import ConfigurationError, ReplyCut, cause_of
from agent_utilities.models.events import InputCut, RoleFinished, StepFailed, StepStarted
from agent_utilities.models.handoff import Pending
from agent_utilities.models.result import Unfinished
from agent_utilities.models.text import as_text, byte_length, without_files
from agent_utilities.models.usage import ExecutionBudget

logger = logging.getLogger("agent_utilities")

_FRAMING, _FRAMING_OF_A_SCHEMA = 72, 1_000
_REASONING_TOKENS = 2_000

# As on any first request, a byte of the prompt is held as a token.
MOST_PROMPT_BYTES, _LEAST_PROMPT_BYTES = 40_000, 900
MOST_ANSWER_TOKENS, _LEAST_ANSWER_TOKENS = 4_000, 300
_SHARE_OF_A_CAP = 5
_MOST_SECONDS = 60

LEAST_SECTION_BYTES = 120
_TITLE_CHARACTERS = 60
_CUT = " [cut] "
_REQUEST, _UNFINISHED = "Request", "Steps that did not finish"
_NOT_ALL = "Only some of the {count:,} findings follow. Say so.\n\n"
_IN_DOUBT = "Not known to have happened, so do not say that it has"


class WrapUp:
    """Writes an answer from a stopped run's partial results, with the budget that was set aside for it."""

    @classmethod
    async def set_aside(cls, state: GraphState, run: Run) -> Self:
        """Prepare a run's wrap-up, and set its slice of the budget aside."""
        writer = state.graph.wrap_up_role
        assert writer is not None
        try:
            lender = writer.agent if isinstance(writer, ModelRole) else writer
            self = cls(state, run, await dry_run(lender, state.request.deps), getattr(lender, "model_settings", None))
        except (UserError, ValueError, ImportError) as error:
            raise ConfigurationError(f"The wrap-up: {error}") from error
        self._reserve.set_aside(run.ledger)
        return self

    def __init__(self, state: GraphState, run: Run, model: Model, settings: Any) -> None:
        self._state, self._run, output_type = state, run, _output_type(state.graph)
        self._agent = Agent(model, name=WRAP_UP, output_type=output_type, model_settings=settings, retries=0)
        senders = [
            (sender, RequestSettings(sender, quirks_of(sender), None if callable(settings) else settings))
            for sender in underlying_models(model)
        ]
        self._reserve = _reserve_for(senders, output_type, run)
        self._settings = _settings_for(senders, self._reserve.thinking)

    async def write(self, unfinished: Mapping[str, Unfinished], pending: Sequence[Pending]) -> None:
        """Ask for the answer and put it in the state, if there are findings and room.

        Call it once the run's own ledger is closed.
        """
        state, sections = self._state, sections_of(self._state, unfinished, pending)
        with _reopened(state.ledger) as whole:
            prompt_bytes, answer_tokens = self._reserve.room_in(whole)
            prompt_bytes = min(prompt_bytes, self._run.guards.per_request_input_tokens_limit or prompt_bytes)
            if not sections or whole.stop or whole.fault or prompt_bytes < 4 * LEAST_SECTION_BYTES:
                return
            caps: dict[str, Any] = dict.fromkeys(ExecutionBudget.model_fields)
            one_request = ExecutionBudget(**caps | {"max_model_requests": self._reserve.requests, "max_tool_calls": 0})
            ledger = whole.child(one_request, WRAP_UP)
            state.step_ledgers.append((WRAP_UP, ledger))
            state.emit(StepStarted(WRAP_UP, [WRAP_UP], is_wrap_up=True))
            prompt, found, unshown = _prompt_of(sections, prompt_bytes)
            if unshown > 0:
                state.emit(InputCut(WRAP_UP, "(findings)", found, unshown))
            ending = await run_to_deadline(self._ask(ledger, prompt, answer_tokens), ledger)
            if isinstance(ending, Output):
                state.wrapped_up = ending
                state.emit(RoleFinished(WRAP_UP, ending.value))
            else:
                state.emit(StepFailed(WRAP_UP, cause_of(ending) if ending else "duration"))

    async def _ask(self, ledger: Ledger, prompt: str, answer_tokens: int) -> Output | Exception:
        run, words = self._run, min(answer_tokens, self._settings["max_tokens"]) // 3
        caller = Caller(run, WRAP_UP, ledger, None, payloads=Payloads(None))
        try:
            with caller, run.in_step(WRAP_UP):
                instructions, deps = prompts.TO_WRAP_UP.format(words=words), self._state.request.deps
                result = await self._agent.run(
                    prompt, instructions=instructions, deps=deps, model_settings=self._settings
                )
            if result.response.finish_reason == "length":
                raise ReplyCut("Its reply was cut short.")
            return Output(self._state.graph.output.conform(result.output))
        except Exception as error:
            logger.warning("The wrap-up of run %s failed: %s", run.id, "It had no room." if ledger.stop else error)
            return error


@contextmanager
def _reopened(closed: Ledger) -> Iterator[Ledger]:
    """Open a second ledger on the totals of a closed one, with its whole caps. The first still admits nothing."""
    with closed.admission.lock:
        ledger = Ledger(closed.admission, (closed.account.reopened(), *closed.chain[1:]), closed.quota)
    try:
        yield ledger
    finally:
        # So that `close` does not give up the share of the budgets above a second time.
        ledger.account.ended_at = closed.account.ended_at = closed.clock()
        ledger.close()


def _reserve_for(senders: list[tuple[Model, RequestSettings]], output_type: Any, run: Run) -> "WrapUpReserve":
    plain, has_cost_cap = ModelRequestParameters(), run.ledger.has_cost_cap
    rates = [
        tariff_for(sender, run, needs_a_price=has_cost_cap).dearest(
            MOST_PROMPT_BYTES, its.terms(contents_of([], plain), wants_images=False)
        )
        for sender, its in senders
    ]
    overhead = (
        _FRAMING
        + len(prompts.TO_WRAP_UP)
        + max(byte_length(as_text(its.body)) + its.quirks.overhead for _, its in senders)
    )
    if output_type is not str:
        overhead += _FRAMING_OF_A_SCHEMA + len(json.dumps(TypeAdapter(output_type).json_schema()))
    budget = max(its.thinking_budget if its.obeys_cap else ModelLimits(it).uncapped_output(run) for it, its in senders)
    always_thinks = any(sender.profile.get("thinking_always_enabled") for sender, _ in senders)
    return WrapUpReserve(
        rates=Rates(*(max(getattr(it, name) for it in rates) for name in ("input_token", "output_token", "request"))),
        requests=len(senders),
        choices=max(its.choices for _, its in senders),
        overhead=overhead,
        thinking=max(budget, _REASONING_TOKENS * always_thinks),
        least_thinking=budget,
    )


def _settings_for(senders: list[tuple[Model, RequestSettings]], thinking: int) -> ModelSettings:
    """Return the request's settings.

    The ledger lowers the output cap to fit, so what a short prompt spares goes to the reply.
    """
    caps = [MOST_ANSWER_TOKENS + 3 * thinking, *(its.users_output_cap for _, its in senders)]
    settings = ModelSettings(max_tokens=min(filter(None, caps)), max_retries=0, tool_choice="auto")
    is_set_for_the_provider = any("_thinking" in it or "_reasoning" in it for _, its in senders for it in its.settings)
    if not is_set_for_the_provider and any(sender.profile.get("supports_thinking") for sender, _ in senders):
        settings["thinking"] = "low" if thinking else False
    return settings


def _output_type(graph: AgentGraph[Any, Any]) -> Any:
    """Return the output type of a run that finishes, where it is known, and otherwise `str`.

    An output function could do anything, so that is not used.
    """
    synthesizer = graph.roles.get(SYNTHESIZER)
    own = output_type_of(synthesizer) if isinstance(synthesizer, AbstractAgent) else None
    return graph.output_type or (own if isinstance(own, type) or get_origin(own) else str)


@dataclass(kw_only=True)
class WrapUpReserve:
    """Sizes the slice of the budget that the wrap-up's request needs."""

    rates: Rates
    requests: int
    """How many requests to allow for: one, or one for each model of a fallback."""
    choices: int
    overhead: int
    """The most input tokens that the request has besides its prompt."""
    thinking: int
    """The output tokens to allow for besides its answer."""
    least_thinking: int

    def set_aside(self, ledger: Ledger) -> None:
        """Keep back a fifth of each cap.

        That is no more than the request can use, and no less than it needs if half the cap will do.
        """
        account, caps = ledger.account, ledger.account.caps
        while self.thinking > self.least_thinking and any(
            cap in caps and least > caps[cap] // 2 for cap, least in self._smallest.items()
        ):
            self.thinking = max(self.thinking // 2, self.least_thinking)
        amounts: dict[Cap, int] = {"model_requests": min(caps.get("model_requests", 0) // 2, self.requests)}
        for cap, least in self._smallest.items():
            if least <= (limit := caps.get(cap, 0)) // 2:
                amounts[cap] = min(max(limit // _SHARE_OF_A_CAP, least), self._largest[cap])
        account.keep_back(amounts, min((account.seconds or 0) / _SHARE_OF_A_CAP, _MOST_SECONDS))

    def room_in(self, ledger: Ledger) -> tuple[int, int]:
        """Return the bytes of prompt and the tokens of answer that fit what `ledger` has left."""
        largest = self._largest
        left = {cap: most if (it := ledger.left(cap)) is None else min(it, most) for cap, most in largest.items()}
        shares = [
            (left[cap] - fixed) / (largest[cap] - fixed)
            for cap, fixed in self._worst_case(0, 0).items()
            if largest[cap] > fixed
        ]
        answer = max(int(MOST_ANSWER_TOKENS * min(shares)), _LEAST_ANSWER_TOKENS)
        spare = {cap: left[cap] - taken for cap, taken in self._worst_case(0, answer).items()}
        paid_for = spare["cost_usd"] // self.rates.input_token if self.rates.input_token else MOST_PROMPT_BYTES
        return min(spare["total_tokens"], paid_for, MOST_PROMPT_BYTES), answer

    @property
    def _smallest(self) -> dict[Cap, int]:
        return self._worst_case(_LEAST_PROMPT_BYTES, _LEAST_ANSWER_TOKENS)

    @property
    def _largest(self) -> dict[Cap, int]:
        return self._worst_case(MOST_PROMPT_BYTES, MOST_ANSWER_TOKENS)

    def _worst_case(self, prompt_bytes: int, answer_tokens: int) -> dict[Cap, int]:
        tokens_in, rates = prompt_bytes + self.overhead, self.rates
        tokens_out = (answer_tokens + self.thinking) * self.choices
        cost = tokens_in * rates.input_token + tokens_out * rates.output_token + rates.request
        return {"total_tokens": tokens_in + tokens_out, "cost_usd": cost}


def sections_of(state: GraphState, unfinished: Mapping[str, Unfinished], pending: Sequence[Pending]) -> dict[str, Any]:
    """Return the prompt's sections by title, the most telling first. It is empty if nothing has been found."""
    found = {"Draft answer": state.draft.value} if state.draft else {}
    if state.draft and state.objection:
        found["Objection to this draft, or an earlier one"] = state.objection.feedback
    for id, result in reversed(state.results.items()):
        found[f"Result of step {id!r} ({state.finished[id].summary:.{_TITLE_CHARACTERS}})"] = result
    for id, work in unfinished.items():
        if work.text and id != PLANNER:
            found[f"Text of unfinished step {id!r}"] = work.text
        found |= {f"Result of {inner!r} in step {id!r}": result for inner, result in work.partial_results.items()}
        for number, call in reversed(list(enumerate(work.tool_results, 1))):
            found[f"Call {number} of step {id!r}, {call.tool_name} {as_text(call.args):.{_TITLE_CHARACTERS}}"] = (
                call.result
            )
    caveats = {
        _IN_DOUBT: [it.summary for it in pending],
        _UNFINISHED: [
            f"{it.id}: {it.summary}{_progress(it.id, state)}" for it in state.plan.steps if it.id not in state.finished
        ],
    }
    return found and {
        _REQUEST: state.request.query,
        **{title: "\n".join(lines) for title, lines in caveats.items() if lines},
        **found,
    }


def _progress(id: str, state: GraphState) -> str:
    items = state.items.get(id)
    return f", with {ItemCount(len(items.values), items.finished)} done" if items and items.values else ""


def _prompt_of(values: dict[str, Any], room: int) -> tuple[str, int, int]:
    """Join the sections into a prompt of at most `room` bytes. Also return the findings' bytes, and how many it lacks.

    The request and the caveats come first, with up to half the room. Findings that get too little are left out.
    """
    texts = {title: as_text(without_files(value)[0]) for title, value in values.items()}
    first = {title: texts.pop(title) for title in (_REQUEST, _IN_DOUBT, _UNFINISHED) if title in texts}
    found = sum(map(byte_length, map(_whole, texts, texts.values())))
    opening = _shared(first, max(room // 2, room - found))
    room -= byte_length(opening)
    if len(texts) > room // LEAST_SECTION_BYTES:
        note = _NOT_ALL.format(count=len(texts))
        opening, room = opening + note, room - len(note)
    findings = _shared(dict(list(texts.items())[: room // LEAST_SECTION_BYTES]), room)
    return (opening + findings).rstrip(), found, found - byte_length(findings)


def _shared(texts: dict[str, str], room: int) -> str:
    """Join sections so that they share `room`. Short ones stay whole, and leave what they spare to the rest."""
    sections = dict.fromkeys(texts, "")
    for done, title in enumerate(sorted(texts, key=lambda title: byte_length(texts[title]))):
        sections[title] = _section(title, texts[title], room // (len(texts) - done))
        room -= byte_length(sections[title])
    return "".join(sections.values())


def _section(title: str, text: str, room: int) -> str:
    """Return one section, cut to fit `room`.

    It is cut in the middle, since a question or a conclusion often comes last.
    """
    data, section = text.encode(), _whole(title, text)
    kept = min(len(data), 2 * room)
    while (over := byte_length(section) - room) > 0:
        kept = max(kept - over, kept // 2)  # By no more than half at a time, since its fence shrinks with it.
        if kept < 2:
            return ""
        start, end = (it.decode(errors="ignore") for it in (data[: kept // 2], data[-(kept // 2) :]))
        section = _whole(title, f"{start}{_CUT}{end}")
    return section


def _whole(title: str, text: str) -> str:
    return f"{title}:\n{fenced(text)}\n\n"
