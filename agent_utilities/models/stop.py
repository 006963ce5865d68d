"""Why a budget ended a run or a step."""

from dataclasses import dataclass
from datetime import datetime

from agent_utilities.models.caps import Amount, Cap, Dimension, field_of, show


@dataclass(frozen=True)
class QuotaWindow:
    """The tenant and the period of a quota that stopped a run, and when it resets."""

    tenant: str
    per: str
    resets_at: datetime | None


@dataclass(frozen=True)
class Stop:
    """Why a limit stopped a run or a step, as a value. Its message is made from it and never parsed back."""

    dimension: Dimension
    limit: Amount
    used: Amount
    needed: Amount
    """The worst case of the call that was denied; 0 if `used` alone reached or passed the limit."""
    at: float
    """When it stopped, on the event loop's clock."""
    step_id: str | None = None
    """The step whose own budget tripped; None for the run's."""

    held: Amount = 0
    """The amount that was in the way and could not be waited for: holds whose own calls were waiting."""
    note: str = ""
    set_aside: Amount = 0
    """The part of `limit` that was kept for the wrap-up."""
    quota: tuple[Cap, QuotaWindow] | None = None
    """The quota's cap that tripped, and its window. Only for `tenant_quota`."""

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
