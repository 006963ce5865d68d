"""Which failures of a step are worth another try, and how long to wait for it."""

import random

from pydantic_ai import UsageLimitExceeded

from agent_utilities.models.errors import ApprovalRefused, ConfigurationError, causes, was_blocked
from agent_utilities.models.result import RunFailed

_FIRST_SECONDS, _MOST_DOUBLINGS = 0.5, 6


def back_off(retry: int) -> float:
    """Return the seconds to wait before this retry, from 1. The jitter keeps items that failed together apart."""
    return _FIRST_SECONDS * 2.0 ** min(retry - 1, _MOST_DOUBLINGS) * random.uniform(0.75, 1.25)


def is_ordinary(error: BaseException) -> bool:
    """Whether no limit, no person's decision and no mistake in the settings is behind `error`."""
    return not was_blocked(error) and not any(map(_is_final, causes(error, implicit=True)))


def _is_final(error: BaseException) -> bool:
    if isinstance(error, RunFailed):
        return error.result.metadata.outcome in ("budget_exceeded", "needs_review")
    return isinstance(error, UsageLimitExceeded | ApprovalRefused | ConfigurationError)
