"""The table of caps. Accounts, flags, gauges, charts, spans and messages are all made from it.

A new cap takes a name and a row here, its fields in `usage.py`, and where it is used a `Ledger.count` and a
`CapCounted` event.
"""

from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, get_args

CountedCap = Literal["node_transitions", "tool_calls", "external_attempts", "side_effects"]
"""The caps that are used up one at a time, before the action."""
HeldCap = Literal["total_tokens", "cost_usd"]
"""The caps whose use is known only afterwards, so that a call holds its worst case."""
Cap = Literal[CountedCap, HeldCap, "duration", "model_requests"]
Dimension = Cap | Literal["request_input_tokens", "polls", "tenant_quota"]
"""Any limit that can stop a run: a cap of its budget, or one that is kept elsewhere."""
Amount = int | float | Decimal


@dataclass(frozen=True)
class CapRow:
    """How one cap is named and shown."""

    label: str
    help: str
    """The help text of the cap's command-line flag."""
    unit: Literal["N", "USD", "SECONDS"] = "N"


CAPS: dict[Cap, CapRow] = {
    "cost_usd": CapRow("cost", "Money, for models and spend blocks.", "USD"),
    "total_tokens": CapRow("tokens", "Tokens, in and out."),
    "duration": CapRow("time", "One deadline, over every wait.", "SECONDS"),
    "model_requests": CapRow("model requests", "Requests, retries too."),
    "tool_calls": CapRow("tool calls", "Attempts to call a tool."),
    "node_transitions": CapRow("node transitions", "Starts of a step or a role."),
    "external_attempts": CapRow("external attempts", "Attempts through the gateway."),
    "side_effects": CapRow("side effects", "Attempts to change something outside."),
}
HELD_CAPS: tuple[HeldCap, ...] = get_args(HeldCap)
INPUT_LIMIT = "per_request_input_tokens_limit"
"""The one field of `LoopGuards` that has a flag."""


def is_dimension(cause: str) -> bool:
    """Whether `cause` names something that stops a run, rather than the class of an error."""
    return any(cause in get_args(names) for names in get_args(Dimension))


def field_of(dimension: Dimension) -> str:
    """Return a cap's field in `ExecutionBudget`. Its field in `Usage` is the same without `max_`."""
    return "max_duration_seconds" if dimension == "duration" else f"max_{dimension}"


def flag_of(field: str) -> str:
    """Return the command-line flag of a limit's field."""
    return f"--{field.replace('_', '-')}"


def show(dimension: Dimension, amount: Amount) -> str:
    """Format an amount with its unit."""
    if dimension == "cost_usd":
        dollars, _, fraction = f"{amount:,.6f}".partition(".")
        return f"${dollars}.{fraction.rstrip('0'):0<2}"
    return f"{round(amount, 3):,g} s" if dimension == "duration" else f"{amount:,}"


def show_cache_use(read: int, written: int) -> str:
    """Format the tokens that were read from a prompt cache and written to it, or return "" if there were none."""
    return f"{read:,} read from the cache, {written:,} written to it" if read or written else ""
