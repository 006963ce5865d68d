"""Decides whether a failed request is sent again, and waits until it may be."""

from dataclasses import dataclass

from pydantic_ai.embeddings import EmbeddingModel
from pydantic_ai.models import Model

from agent_utilities.budget.ledger import Ledger
from agent_utilities.metering import failures
from agent_utilities.metering.throttle import Throttle, client_of


def retries_of_client(model: Model | EmbeddingModel) -> int | None:
    """Return the `max_retries` of a model's SDK client, unless that is the SDKs' default."""
    most = getattr(client_of(model), "max_retries", None)
    return most if isinstance(most, int) and most != failures.MOST_RETRIES else None


@dataclass(slots=True)
class Retries:
    """The failures and the cut reply that one request has had so far, over its attempts."""

    most: int | None = None
    """How often it may be sent again. By default twice, not counting the rate limits that cost nothing."""
    failed: int = 0
    cut_at: int | None = None
    """The output cap that cut its reply."""

    async def waited_after(
        self, error: BaseException, throttle: Throttle, ledger: Ledger, *, was_charged: bool
    ) -> bool:
        """Wait until the request may be sent again after `error`, and return True.

        Return False, at once, if that would not help, it has had its retries, or the wait would pass the deadline.
        """
        is_rate_limit, earlier = failures.is_rate_limit(error), self.failed
        if self.most is not None or was_charged or not is_rate_limit:
            self.failed += 1
            if earlier >= (failures.MOST_RETRIES if self.most is None else self.most):
                return False
        if is_rate_limit:
            delay = max(throttle.pause_left(ledger), getattr(error, "retry_after", None) or 0)
        else:
            delay = failures.back_off(error, earlier)
        if not (failures.is_transient(error) and ledger.has_time_for(delay)):
            return False
        if ledger.left("model_requests") != 0:  # Otherwise the denial may as well come now.
            await ledger.pause(delay)
        return True
