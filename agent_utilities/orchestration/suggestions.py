"""What a run that did not finish needs in order to: a budget for the rest, and any other limit to raise."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import ROUND_CEILING, Context, Decimal
from graphlib import TopologicalSorter
from typing import Any

from pydantic_ai.agent import AbstractAgent

from agent_utilities.graph.definition import PLANNER, ModelRole
from agent_utilities.graph.state import GraphState
from agent_utilities.models.caps import CAPS, HELD_CAPS, INPUT_LIMIT, Amount, Cap, field_of, show
from agent_utilities.models.plan import Step
from agent_utilities.models.stop import Stop
from agent_utilities.models.text import BYTES_PER_TOKEN, as_text, byte_length, without_files
from agent_utilities.models.usage import ExecutionBudget, Usage, limit_of, use_of
from agent_utilities.orchestration.loop_guards import LoopGuards

_MARGIN = 1.5
_LARGEST_CAP = 10**15
_ROLES_REPLY_TOKENS, _ROLES_SECONDS, _ROLES_REQUESTS = 4_096, 60, 3
_TITLE_BYTES = 100
_RESULTS_SAMPLED = 8
_THREE_FIGURES = Context(prec=3, rounding=ROUND_CEILING)

Needs = dict[Cap, float]


def suggested_budget(budget: ExecutionBudget, state: GraphState, guards: LoopGuards) -> ExecutionBudget:
    """Return `budget` with room in every cap for the rest of the plan, and at least twice the cap that stopped it."""
    stop, wraps_up = state.ledger.stop, state.graph.wrap_up_role is not None
    budget, needs = with_more_room(budget, stop, wraps_up=wraps_up), _needs_of_the_rest(state, guards)
    if stop and stop.dimension in HELD_CAPS:
        needs[stop.dimension] += float(stop.needed)
    raised = {}
    for cap, needed in needs.items():
        if wraps_up and cap in (*HELD_CAPS, "duration", "model_requests"):
            needed *= 1.25  # It holds back a fifth.
        if (limit := limit_of(budget, cap)) is not None and needed > limit:
            raised[field_of(cap)] = _rounded_up(cap, needed)
    return budget.model_copy(update=raised) if raised else budget


def with_more_room(budget: ExecutionBudget, stop: Stop | None, *, wraps_up: bool) -> ExecutionBudget:
    """Return `budget` with the cap that stopped the run at least doubled. Any other stop leaves it as it is."""
    if stop is None or stop.step_id or (name := field_of(stop.dimension)) not in ExecutionBudget.model_fields:
        return budget
    amounts: list[Any] = [stop.limit, stop.used, stop.held, stop.needed]
    needed = sum(amounts[1:])
    room = max(2 * amounts[0], 2 * needed if wraps_up else needed)  # A wrap-up holds back half a cap at most.
    if stop.dimension == "duration":
        room = math.ceil(min(room, _LARGEST_CAP))
    return budget.model_copy(update={name: min(room, _LARGEST_CAP) or getattr(ExecutionBudget(), name)})


def other_limits(state: GraphState) -> list[str]:
    """Name each limit that stopped some work, and that no budget of the run's can raise."""
    specialists = {step.id: step.specialist for step in (*state.finished.values(), *state.plan.steps)}
    advice = {}
    for stop in filter(None, [state.ledger.stop, *state.step_stops]):
        if stop.dimension == "request_input_tokens":
            limit = f"{INPUT_LIMIT} in LoopGuards, to more than {stop.used:,}"
        elif stop.quota:
            limit = f"{field_of(stop.quota[0])} in the quota of {stop.quota[1].tenant!r}"
            limit += ", or wait for it to reset" if stop.quota[1].resets_at else ""
        elif stop.step_id in specialists and stop.dimension in CAPS:
            limit = f"{field_of(stop.dimension)} in the budget of the specialist {specialists[stop.step_id]!r}"
            limit += f", from {show(stop.dimension, stop.limit)}"
        else:
            continue
        advice[limit] = f"Raise {limit}: the run's budget alone will not help."
    return list(advice.values())


def _needs_of_the_rest(state: GraphState, guards: LoopGuards) -> Needs:
    """Estimate what the unfinished steps and the roles after them need of each cap."""
    used, steps = state.used_by_step(), [it for it in state.plan.steps if it.id not in state.finished]
    by_specialist = defaultdict(list)
    for id, step in state.finished.items():
        if id in used:
            by_specialist[step.specialist].append(used[id])
    means = {name: _mean(usages) for name, usages in by_specialist.items()}
    # A specialist that has finished nothing is taken to need as much as any step has.
    most: Needs = {cap: max((float(use_of(it, cap)) for it in used.values()), default=0) for cap in CAPS}
    each = {step.id: means.get(step.specialist, most) for step in steps}

    needs: Needs = {cap: _MARGIN * sum(it[cap] for it in each.values()) for cap in CAPS}
    seconds = {id: it["duration"] for id, it in each.items()}
    needs["duration"] = needs["duration"] / state.graph.max_concurrency + _MARGIN * _longest_chain(steps, seconds)
    needs["node_transitions"] = max(needs["node_transitions"] / _MARGIN, len(steps))
    for cap in HELD_CAPS if steps else ():  # The last request holds a token for each byte, and has to fit too.
        needs[cap] += BYTES_PER_TOKEN * most[cap]
    roles = _needs_of_the_roles(state, guards, used)
    return {cap: amount + roles.get(cap, 0) for cap, amount in needs.items()}


def _needs_of_the_roles(state: GraphState, guards: LoopGuards, used: Mapping[str, Usage]) -> Needs:
    """Estimate what the synthesizer and the verifier need, and the planner if it is to be consulted again."""
    roles = [it for name, it in state.graph.roles.items() if name != PLANNER or not state.plan.final]
    models = sum(isinstance(it, ModelRole | AbstractAgent) for it in roles)
    if not models:
        return {"node_transitions": len(roles)}
    sample = list(state.results.values())[-_RESULTS_SAMPLED:]
    size = statistics.fmean([byte_length(as_text(without_files(it)[0])) for it in sample] or [0]) + _TITLE_BYTES
    prompt = size * len({*state.finished, *(it.id for it in state.plan.steps)})
    tokens = min(prompt, BYTES_PER_TOKEN * (guards.per_request_input_tokens_limit or prompt))
    tokens += byte_length(state.request.query) + _ROLES_REPLY_TOKENS
    price = max((float(it.cost_usd) / it.total_tokens for it in used.values() if it.total_tokens), default=0)
    return {
        "node_transitions": len(roles),
        "model_requests": models * _ROLES_REQUESTS,
        "total_tokens": models * tokens,
        "cost_usd": models * tokens * price,
        "duration": models * _ROLES_SECONDS,
    }


def _mean(usages: Sequence[Usage]) -> Needs:
    return {cap: statistics.fmean(float(use_of(it, cap)) for it in usages) for cap in CAPS}


def _longest_chain(steps: Sequence[Step], seconds: Mapping[str, float]) -> float:
    """Return the time of the longest chain of steps that each need the one before."""
    needs, ends = {it.id: it.needs for it in steps}, dict[str, float]()
    for id in TopologicalSorter(needs).static_order():
        ends[id] = seconds.get(id, 0) + max((ends[it] for it in needs.get(id, ())), default=0)
    return max(ends.values(), default=0)


def _rounded_up(cap: Cap, amount: float) -> Amount:
    amount = min(amount, _LARGEST_CAP)
    return Decimal(f"{_THREE_FIGURES.create_decimal(amount):f}") if cap == "cost_usd" else math.ceil(amount)
