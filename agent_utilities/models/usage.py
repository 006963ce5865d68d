"""What a run may use, and what it used."""

from decimal import ROUND_CEILING, Context, Decimal, localcontext
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, ConfigDict, Field

from agent_utilities.models.caps import Amount, Cap, field_of
from agent_utilities.models.documented import Documented
from agent_utilities.models.settings import NUMBER, Count, Seconds, Settings

_PLACES = 18


def of_bounded_length(usd: Decimal) -> Decimal:
    """Round an amount up to `_PLACES` decimal places. Exact arithmetic on 1e-999999999 would take hours."""
    if abs(int(usd.as_tuple().exponent)) <= _PLACES:
        return usd
    return usd.quantize(Decimal(f"1e-{_PLACES}"), ROUND_CEILING, Context(prec=40))


Usd = Annotated[Decimal, Field(ge=0, le=10**15), NUMBER, AfterValidator(of_bounded_length)]


class ExecutionBudget(Settings):
    """The caps on a run's totals. Zero allows nothing, exactly the cap is allowed, and only `None` lifts a cap."""

    max_node_transitions: Count | None = 50
    """The most starts of the planner, a step, the verifier or the synthesizer. A fixed `Plan` is free."""
    max_tool_calls: Count | None = 200
    """The most attempts to call a tool, failed and malformed ones too. Output tools do not count."""
    max_total_tokens: Count | None = 500_000
    """The most tokens, input and output together, cached and reasoning tokens included."""
    max_cost_usd: Usd | None = Decimal(10)
    """The most money, in USD, for models and `spend` blocks together."""
    max_duration_seconds: Seconds | None = 600
    """The longest that the run may take. It is one deadline, counted from the call, over every wait."""
    max_model_requests: Count | None = 300
    """The most requests sent to models, retries and fallbacks too."""
    max_external_attempts: Count | None = 100
    """The most attempts through the gateway: each HTTP request, retry, redirect hop, poll and SSH connection."""
    max_side_effects: Count | None = 10
    """The most attempts to change something outside: gateway writes, and tools and steps declared as writes."""

    if TYPE_CHECKING:
        # Money goes in as any number and comes out as a Decimal.
        def __init__(
            self,
            *,
            max_node_transitions: int | None = ...,
            max_tool_calls: int | None = ...,
            max_total_tokens: int | None = ...,
            max_cost_usd: Decimal | float | None = ...,
            max_duration_seconds: float | None = ...,
            max_model_requests: int | None = ...,
            max_external_attempts: int | None = ...,
            max_side_effects: int | None = ...,
        ) -> None: ...


class Price(Settings):
    """A model's price in USD per million tokens. Cached tokens cost the same as other input unless priced here."""

    input_mtok: Usd
    output_mtok: Usd
    cache_read_mtok: Usd | None = None
    cache_write_mtok: Usd | None = None

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            input_mtok: Decimal | float,
            output_mtok: Decimal | float,
            cache_read_mtok: Decimal | float | None = ...,
            cache_write_mtok: Decimal | float | None = ...,
        ) -> None: ...


class Usage(Documented):
    """What a run or one of its steps has used."""

    model_config = ConfigDict(frozen=True)

    node_transitions: int = 0
    tool_calls: int = 0
    successful_tool_calls: int = 0
    model_requests: int = 0
    external_attempts: int = 0
    side_effects: int = 0
    input_tokens: int = 0
    cache_read_tokens: int = 0
    """The part of `input_tokens` that was read from a provider's prompt cache."""
    cache_write_tokens: int = 0
    """The part of `input_tokens` that was written to a provider's prompt cache."""
    output_tokens: int = 0
    total_tokens: int = 0
    cost_usd: Decimal = Decimal(0)
    estimated_cost_usd: Decimal = Decimal(0)
    """The part of `cost_usd` that was assumed, not reported."""
    overage_cost_usd: Decimal = Decimal(0)
    """The part of `cost_usd` that `spend` blocks settled above their holds."""
    reserved_cost_usd: Decimal = Decimal(0)
    """The money that is held right now for calls in flight. It is not part of `cost_usd`."""
    duration_seconds: float = 0

    def __add__(self, other: "Usage") -> "Usage":
        with localcontext(prec=40):  # Whatever the caller has set.
            return Usage(**{name: amount + getattr(other, name) for name, amount in self})


def limit_of(budget: ExecutionBudget, cap: Cap) -> Amount | None:
    """Return the budget's limit for `cap`, or None if it has none."""
    limit: Amount | None = getattr(budget, field_of(cap))
    return limit


def use_of(usage: Usage, cap: Cap) -> Amount:
    """Return how much of `cap` has been used."""
    use: Amount = getattr(usage, usage_field_of(cap))
    return use


def usage_field_of(cap: Cap) -> str:
    """Return a cap's field in `Usage`."""
    return field_of(cap).removeprefix("max_")
