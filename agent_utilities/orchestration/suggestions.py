"""What a run that did not finish needs in order to: a budget for the rest, and any other limit to raise."""

import math
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any

from agent_utilities.context import Run
from agent_utilities.graph.state import GraphState
from agent_utilities.models.caps import CAPS, HELD_CAPS, INPUT_LIMIT, Amount, Cap, field_of, show
from agent_utilities.models.stop import Stop
from agent_utilities.models.usage import ExecutionBudget, limit_of
from agent_utilities.orchestration.forecast import Forecast

_LARGEST_CAP = 10**15
_THREE_FIGURES = Context(prec=3, rounding=ROUND_CEILING)


def suggested_budget(budget: ExecutionBudget, state: GraphState, run: Run) -> ExecutionBudget:
    """Return `budget` with room in every cap for the rest of the plan, and at least twice the cap that stopped it."""
    wraps_up, raised = state.graph.wrap_up_role is not None, {}
    budget = with_more_room(budget, state.ledger.stop, wraps_up=wraps_up)
    for cap, needed in Forecast(state, run).needs().items():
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
    advice, began = {}, {id for id, _ in state.step_ledgers} | state.finished.keys()
    built_on = {need for step in state.plan.steps if step.id in began for need in step.waits_for}
    mapped = state.items.items() if state.step_stops else ()
    steps: dict[str | None, str] = {item: id for id, it in mapped for item, _ in it.starts(finished_too=True)}
    for stop in filter(None, [state.ledger.stop, *state.step_stops]):
        if stop.dimension == "request_input_tokens":
            limit = f"{INPUT_LIMIT} in LoopGuards, to more than {stop.used:,}"
        elif stop.quota:
            limit = f"{field_of(stop.quota[0])} in the quota of {stop.quota[1].tenant!r}"
            limit += ", or wait for it to reset" if stop.quota[1].resets_at else ""
        elif (id := steps.get(stop.step_id, stop.step_id)) in specialists and stop.dimension in CAPS:
            limit = f"{field_of(stop.dimension)} in the budget of the specialist {specialists[id]!r}"
            limit += f", from {show(stop.dimension, stop.limit)}"
            if id in built_on:
                limit += ", and start a new run, since a resume leaves out a step that others have gone on without"
        else:
            continue
        advice[limit] = f"Raise {limit}: the run's budget alone will not help."
    return list(advice.values())


def _rounded_up(cap: Cap, amount: float) -> Amount:
    amount = min(amount, _LARGEST_CAP)
    return Decimal(f"{_THREE_FIGURES.create_decimal(amount):f}") if cap == "cost_usd" else math.ceil(amount)
