"""What a failed request means: whether it may have been billed, and whether to send it again."""

import random
import re
from dataclasses import dataclass

from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelHTTPError,
    ModelQuotaExceededError,
    ModelRateLimitError,
    ModelServerError,
    ModelUnavailableError,
    UserError,
)

from agent_utilities.metering.options import LEAST_OUTPUT

_FIRST_DELAY_SECONDS = 0.5

_NUMBER = re.compile(r"(?<![\w.-])(\d+)(?![\w-]|\.\d)( \(exclusive\))?")
_CAP_FIELD = re.compile(r"max_?(completion_?|output_?|new_?)?tokens", re.IGNORECASE)
_CONTEXT = re.compile(r"context (length|limit|size)|max_model_len", re.IGNORECASE)


def may_be_billed(error: BaseException) -> bool:
    if isinstance(error, ModelAPIError) and error.in_stream:
        return True
    if isinstance(error, ModelHTTPError):
        return error.status_code in (504, 524) or error.status_code < 400  # A proxy gave up; the model may not have.
    if isinstance(error, ModelConnectionError):
        return error.phase not in ("pool", "connect")
    return not isinstance(error, UserError | NotImplementedError)  # Those come before anything is sent.


def retry_delay(error: BaseException, failures: int) -> float | None:
    """Seconds to wait before sending again; None if that would not help."""
    if isinstance(error, ModelQuotaExceededError) or not isinstance(error, ModelAPIError):
        return None
    is_transient = isinstance(error, ModelConnectionError | ModelRateLimitError | ModelServerError)
    if isinstance(error, ModelHTTPError):
        is_transient = is_transient or error.status_code in (408, 429) or error.status_code >= 500
    if not (is_transient or isinstance(error, ModelUnavailableError)):
        return None
    if error.retry_after is not None:
        return error.retry_after
    return _FIRST_DELAY_SECONDS * 2.0**failures * random.uniform(0.5, 1)


@dataclass(frozen=True)
class LowerCap:
    tokens: int
    is_models_limit: bool
    """The provider named it. Otherwise it is a guess, or depends on how full the context is."""


def lower_cap(error: BaseException, cap: int) -> LowerCap | None:
    """What to try instead, if `error` rejects `cap` as too large. Providers say that only in words."""
    if not isinstance(error, ModelHTTPError) or error.status_code not in (400, 413, 422):
        return None
    text = str(error.body)
    numbers = [int(digits) - bool(exclusive) for digits, exclusive in _NUMBER.findall(text) if len(digits) < 10]
    stated = max((n for n in numbers if LEAST_OUTPUT <= n < cap and n != error.status_code), default=None)
    names_field = _CAP_FIELD.search(text)
    if names_field and stated and not _CONTEXT.search(text):
        return LowerCap(stated, is_models_limit=True)
    if cap in numbers or (names_field and re.search(r"too (large|high|big)|exceed", text)):
        return LowerCap(cap // 2, is_models_limit=False)
    return None
