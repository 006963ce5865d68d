"""A quota's terms and windows: what all of a tenant's runs may use together, and what they have used."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints, model_validator

from agent_utilities.models.documented import Documented
from agent_utilities.models.settings import NUMBER, Count, Settings
from agent_utilities.models.usage import Usd, of_bounded_length

Per = Literal["day", "month", "total"]


class QuotaTerms(Settings):
    """The limits of a tenant's quota, and the kind of window that they apply to."""

    max_cost_usd: Usd
    max_total_tokens: Count | None = None
    per: Per

    if TYPE_CHECKING:

        def __init__(self, *, max_cost_usd: object, max_total_tokens: object, per: object) -> None: ...


def checked_terms(given: Mapping[str, object]) -> dict[str, object]:
    """Validate some of a quota's terms, and return them. Call it before the store is opened for the rest."""
    whole = QuotaTerms(**{"max_cost_usd": 0, "max_total_tokens": None, "per": "total", **given})
    return {name: getattr(whole, name) for name in given}


class Correction(Settings):
    """An amount to add to what a tenant has spent, and why."""

    cost_usd: Annotated[Decimal, Field(ge=-(10**15), le=10**15), NUMBER, AfterValidator(of_bounded_length)]
    total_tokens: Annotated[int, NUMBER]
    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1_000)]

    if TYPE_CHECKING:

        def __init__(self, *, cost_usd: object, total_tokens: object, reason: object) -> None: ...

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not (self.cost_usd or self.total_tokens):
            raise ValueError("give a cost_usd or a total_tokens to add, or a negative one to give back")
        return self


class Adjustment(Documented):
    """A correction that was made to a tenant's total. Negative amounts were given back."""

    model_config = ConfigDict(frozen=True)

    at: datetime
    cost_usd: Decimal
    total_tokens: int
    reason: str


class Quota(Documented):
    """A tenant's limits, and its use in the current window."""

    model_config = ConfigDict(frozen=True)

    tenant: str
    max_cost_usd: Decimal
    max_total_tokens: int | None
    per: Per
    cost_usd: Decimal
    estimated_cost_usd: Decimal
    """The part of `cost_usd` that was assumed, as for the calls that a worker had in flight when it died."""
    reserved_cost_usd: Decimal
    """Held right now for calls in flight; not part of `cost_usd`."""
    total_tokens: int
    reserved_tokens: int
    """Held right now for calls in flight; not part of `total_tokens`."""
    resets_at: datetime | None
    """In UTC. None for a total."""
    adjustments: list[Adjustment]
    """The corrections that were made in the current window, oldest first."""


def window_at(per: Per, time: float) -> tuple[float, datetime | None]:
    """Return when the window that has `time` in it began, and when the next does, which is None for a total."""
    if per == "total":
        return 0, None
    day = datetime.fromtimestamp(time, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if per == "day":
        return day.timestamp(), day + timedelta(days=1)
    month = day.replace(day=1)
    return month.timestamp(), (month + timedelta(days=31)).replace(day=1)
