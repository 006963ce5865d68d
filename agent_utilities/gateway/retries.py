"""How often a call is tried, and how long it waits in between."""

import random
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Annotated, Self

import httpx2
from pydantic import AfterValidator, Field

from agent_utilities.models.settings import NUMBER, Seconds, Settings


class Retry(Settings):
    """How one class of call is retried. In a `Gateway`, a field that is not set keeps that class's default."""

    attempts: Annotated[int, Field(ge=1), NUMBER] = 3
    """The most attempts in all, the first one included."""
    delays: Annotated[Sequence[Seconds], Field(min_length=1), AfterValidator(tuple)] = (2, 8)
    """The seconds to wait before each retry, give or take a quarter. The last one serves for any more."""
    statuses: Annotated[Sequence[Annotated[int, Field(ge=400, le=599)]], AfterValidator(tuple)] = (
        408,
        429,
        502,
        503,
        504,
    )
    """The HTTP statuses after which to retry."""

    def over(self, defaults: Self) -> Self:
        """Return `defaults`, overridden by the fields that were set on this."""
        return defaults.model_copy(update=self.model_dump(exclude_unset=True))

    def delay_after(self, attempts: int) -> float:
        """Return the seconds to wait after this many attempts, with jitter."""
        return self.delays[min(attempts, len(self.delays)) - 1] * random.uniform(0.75, 1.25)


READ_RETRY = Retry()
IDEMPOTENT_RETRY = Retry(attempts=2, statuses=(408, 429, 503))
WRITE_RETRY = Retry(attempts=1, statuses=(429, 503))


def retry_after(headers: httpx2.Headers) -> float | None:
    """Return `Retry-After` in seconds, from either of its forms. None if it is missing or unreadable."""
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    if when := _date(value):  # By the server's own clock, if it tells it: ours may differ.
        return max((when - (_date(headers.get("date", "")) or datetime.now(UTC))).total_seconds(), 0)
    return None


def _date(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        when = parsedate_to_datetime(text)
        return when if when.tzinfo else when.replace(tzinfo=UTC)
    return None
