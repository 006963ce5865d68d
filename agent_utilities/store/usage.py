"""What a stored run used, worked out from its events."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from agent_utilities.budget.account import usage_of
from agent_utilities.budget.money import to_picos
from agent_utilities.models import events
from agent_utilities.models.usage import Usage


def open_holds_in(journal: Sequence[events.Event]) -> list[events.Held]:
    settled = {event.hold_id for event in journal if isinstance(event, events.Spent)}
    return [event for event in journal if isinstance(event, events.Held) and event.hold_id not in settled]


def usage_by_step_in(journal: Sequence[events.Event], *, is_alive: bool) -> dict[str, Usage]:
    """Unknown is not free: if the run's process died, each open hold is charged whole."""
    used: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for event in journal:
        if amounts := use_in(event):
            used[getattr(event, "step_id", "")].update(amounts)
    for hold in open_holds_in(journal):
        cost = to_picos(hold.cost_usd)
        if is_alive:
            used[hold.step_id].update(reserved_cost_usd=cost)
        else:
            used[hold.step_id].update(_tokens_of(hold), cost_usd=cost, estimated_cost_usd=cost)
    return {step_id: usage_of(amounts) for step_id, amounts in used.items()}


def seconds_by_step_in(timed: Iterable[tuple[float | None, events.Event]]) -> defaultdict[str, float]:
    seconds: defaultdict[str, float] = defaultdict(float)
    running: set[str] = set()
    last = 0.0
    for time, event in timed:
        if isinstance(event, events.TakenOver):
            running.clear()
        for id in running:
            seconds[id] += (time or last) - last
        last = time or last
        if isinstance(event, events.StepStarted):
            running.add(event.step_id)
        elif isinstance(event, events.StepFinished | events.RoleFinished | events.StepFailed):
            running.discard(event.step_id)
    return seconds


def use_in(event: events.Event) -> dict[str, int]:
    match event:
        case events.Nested():
            return use_in(event.event)
        case events.StepStarted(is_wrap_up=False, goes_on=False):
            return {"node_transitions": 1}
        case events.Held(channel="model"):
            return {"model_requests": 1}
        case events.Spent():
            money = ("cost_usd", "estimated_cost_usd", "overage_cost_usd")
            return _tokens_of(event) | {name: to_picos(getattr(event, name)) for name in money}
        case events.ToolCallStarted(is_admitted=True):
            return {"tool_calls": 1}
        case events.ToolCallEnded(status="ok"):
            return {"successful_tool_calls": 1}
        case events.ExternalCallStarted(is_admitted=True):
            return {"external_attempts": 1}
        case events.SideEffectCounted():
            return {"side_effects": 1}
    return {}


def _tokens_of(event: events.Held | events.Spent) -> dict[str, int]:
    total = event.tokens
    return {"input_tokens": event.input_tokens, "output_tokens": event.output_tokens, "total_tokens": total}
