"""Why a budget ended a run or a step."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Literal, get_args

Counted = Literal["node_transitions", "tool_calls", "external_attempts", "side_effects"]
Cap = Literal[Counted, "total_tokens", "cost_usd", "duration", "model_requests"]
Dimension = Cap | Literal["request_input_tokens", "polls", "tenant_quota"]
Amount = int | float | Decimal

LABELS: dict[Cap, str] = {
    "cost_usd": "cost",
    "total_tokens": "tokens",
    "duration": "time",
    "model_requests": "model requests",
    "tool_calls": "tool calls",
    "node_transitions": "node transitions",
    "external_attempts": "external attempts",
    "side_effects": "side effects",
}
CAPS = tuple(LABELS)


@dataclass(frozen=True)
class QuotaWindow:
    tenant: str
    per: str
    resets_at: datetime | None


@dataclass(frozen=True)
class Stop:
    """A denial, as a value. Its message is made from it and never parsed back."""

    dimension: Dimension
    limit: Amount
    used: Amount
    needed: Amount
    """The worst case of the call that was denied; 0 if `used` alone reached or passed the limit."""
    at: float
    """When, on the event loop's clock."""
    step_id: str | None = None
    """The step whose own budget tripped; None for the run's."""

    held: Amount = 0
    """What was in the way and could not be waited for: holds whose own calls were waiting."""
    note: str = ""
    set_aside: Amount = 0
    """The part of `limit` that was kept for the wrap-up."""
    quota: tuple[Cap, QuotaWindow] | None = None
    """For `tenant_quota`, which of its caps it was."""

    def __str__(self) -> str:
        if self.dimension == "request_input_tokens":
            return (
                f"Stopped by request_input_tokens: one request came to {self.used:,} input tokens, over the limit "
                f"of {self.limit:,}. Send less, or raise per_request_input_tokens_limit in LoopGuards."
            )
        if self.dimension == "polls":
            return f"Stopped by polls: {self.note}"
        if self.quota:
            cap, window = self.quota
            unit, per = "" if cap == "cost_usd" else " tokens", "in all" if window.per == "total" else f"a {window.per}"
            resets = f"resets at {window.resets_at:%Y-%m-%d %H:%M} UTC" if window.resets_at else "never resets"
            return (
                f"Stopped by tenant_quota: {window.tenant!r} has used {show(cap, self.used)} of "
                f"{show(cap, self.limit)}{unit} {per}{self._shortfall(cap)}. The quota {resets}. "
                f"{'Wait for that, or raise' if window.resets_at else 'Raise'} its {field_of(cap)}. {self.note}"
            ).rstrip()
        subject, owner = (f"Step {self.step_id!r} stopped", "its specialist's") if self.step_id else ("Stopped", "the")
        used, limit = show(self.dimension, self.used), show(self.dimension, self.limit)
        aside = f" (less {show(self.dimension, self.set_aside)} for the wrap-up)" if self.set_aside else ""
        return (
            f"{subject} by {self.dimension}: used {used} of {limit}{aside}{self._shortfall(self.dimension)}. "
            f"Raise {field_of(self.dimension)} in {owner} ExecutionBudget. {self.note}"
        ).rstrip()

    def _shortfall(self, cap: Dimension) -> str:
        held = f", with {show(cap, self.held)} more held" if self.held else ""
        return held + (f", and going on needs room for {show(cap, self.needed)} more" if self.needed else "")


def is_dimension(cause: str) -> bool:
    return any(cause in get_args(names) for names in get_args(Dimension))


def field_of(dimension: Dimension) -> str:
    """The cap's name in `ExecutionBudget`."""
    return "max_duration_seconds" if dimension == "duration" else f"max_{dimension}"


def show(dimension: Dimension, amount: Amount) -> str:
    if dimension == "cost_usd":
        dollars, _, fraction = f"{amount:,.6f}".partition(".")
        return f"${dollars}.{fraction.rstrip('0'):0<2}"
    return f"{round(amount, 3):,g} s" if dimension == "duration" else f"{amount:,}"
