"""What a failed request means: whether it may have been billed, and whether to send it again."""

import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import httpx2
from pydantic_ai import models
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelHTTPError,
    ModelOverloadedError,
    ModelQuotaExceededError,
    ModelRateLimitError,
    ModelRequestRejectedError,
    ModelServerError,
    ModelUnavailableError,
    UserError,
)

from agent_utilities.models.errors import causes

MOST_RETRIES = 2
_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.5, 30

_NUMBER = re.compile(r"(?<![\w.-])(\d+)(?![\w-]|\.\d)( \(exclusive\))?")
_CAP_FIELD = re.compile(r"max(imum)?[_ ]?(completion_?|output_?|new_?)?tokens", re.IGNORECASE)
_DEPENDS_ON_INPUT = re.compile(r"context (length|limit|size)|max_model_len|inputs?\W+tokens|prompt", re.IGNORECASE)
_OVER_RATE_LIMIT = re.compile(r"too large.{0,200}Limit (\d{1,9}), Requested (\d{1,9})")
_NEVER_PASSES = re.compile(r"insufficient_quota|too large.{0,200}Limit \d+, Requested")
_OVER_CREDIT = re.compile(r"can only afford (\d{1,9})")
_LEAST_MODEL_LIMIT = 1_024
_MESSAGE_FIELDS = ("error", "errors", "message", "msg", "detail", "param", "loc", "code", "metadata", "raw")


def may_be_billed(error: BaseException) -> bool:
    """Whether the provider may bill a request that failed with `error`. True unless it is known not to."""
    if isinstance(error, ModelAPIError) and error.in_stream:
        return True
    if isinstance(error, ModelHTTPError):
        return error.status_code in (504, 524) or error.status_code < 300  # A proxy gave up; the model may not have.
    if isinstance(error, ModelConnectionError):
        return error.phase not in ("pool", "connect") and not any(map(_kept_it_from_leaving, causes(error)))
    if type(error) is RuntimeError and not models.ALLOW_MODEL_REQUESTS:
        return False
    # These come before anything is sent, or before the model begins.
    return not isinstance(error, UserError | NotImplementedError | ModelRequestRejectedError) and not is_busy(error)


def is_busy(error: BaseException | None) -> bool:
    """Whether `error` says that the provider had no room for the request."""
    return isinstance(error, ModelRateLimitError | ModelUnavailableError)


def message_of(error: BaseException) -> str:
    """Return the provider's own words in an error. Some SDKs put the reply's headers in its body too."""

    def words(value: object) -> Iterator[str]:
        if isinstance(value, Mapping):
            value = [it for name, it in value.items() if str(name).lower() in _MESSAGE_FIELDS]
        if isinstance(value, list | tuple):
            yield from (text for it in value for text in words(it))
        elif isinstance(value, str):
            yield value

    return " ".join(words(getattr(error, "body", None)))


def _kept_it_from_leaving(error: BaseException) -> bool:
    """Whether `error` kept the request from being sent, as a URL with no scheme or a key with a line break does."""
    if isinstance(error, httpx2.LocalProtocolError):  # Over HTTP/2, it can also come while the reply is read.
        return str(error).startswith("Illegal header")
    return isinstance(error, httpx2.UnsupportedProtocol | httpx2.InvalidURL)


def is_rate_limit(error: BaseException) -> bool:
    """Whether `error` says that the provider gets too many requests for now, so that sending fewer will help."""
    is_one = isinstance(error, ModelRateLimitError | ModelOverloadedError)
    if not (is_one or (isinstance(error, ModelHTTPError) and error.status_code in (429, 529))):
        return False
    return not (isinstance(error, ModelQuotaExceededError) or _NEVER_PASSES.search(message_of(error)))


def is_transient(error: BaseException) -> bool:
    """Whether the same request may succeed if it is sent again."""
    if is_rate_limit(error) or isinstance(error, ModelConnectionError | ModelServerError | ModelUnavailableError):
        return True
    return isinstance(error, ModelHTTPError) and (error.status_code in (200, 408) or error.status_code >= 500)


def back_off(error: BaseException, failures: int) -> float:
    """Return the seconds to wait after `error`, which followed this many failures.

    The provider's own `Retry-After` is taken at its word until it has twice proved too short.
    """
    asked: float | None = getattr(error, "retry_after", None)
    if asked is not None and (failures < MOST_RETRIES or not is_rate_limit(error)):
        return asked
    delay = min(_FIRST_DELAY_SECONDS * 2.0 ** min(failures, 10), _LONGEST_DELAY_SECONDS)
    return max(delay * random.uniform(0.5, 1), asked or 0)


@dataclass(frozen=True)
class LowerCap:
    """An output cap to try after the provider has rejected a larger one."""

    tokens: int
    is_models_limit: bool
    """Whether the provider named it as the model's limit. If not, it is a guess or depends on the context's size."""


def lower_cap(error: BaseException, cap: int) -> LowerCap | None:
    """Return the cap to try instead, if `error` rejects `cap` as too large. Providers say that only in words."""
    if not isinstance(error, ModelHTTPError) or error.status_code not in (400, 402, 413, 422, 429):
        return None
    text = message_of(error)
    if (affordable := _OVER_CREDIT.search(text)) and int(affordable[1]) < cap:
        return LowerCap(int(affordable[1]), is_models_limit=False)
    if over := _OVER_RATE_LIMIT.search(text):  # Some count the cap against a limit per minute, so waiting is no use.
        return LowerCap(min(cap - (int(over[2]) - int(over[1])), cap // 2), is_models_limit=False)
    if error.status_code in (402, 429):
        return None
    numbers = [int(digits) - bool(exclusive) for digits, exclusive in _NUMBER.findall(text) if len(digits) < 10]
    stated = max((n for n in numbers if _LEAST_MODEL_LIMIT <= n < cap), default=None)
    names_field = _CAP_FIELD.search(text)
    if names_field and stated and not _DEPENDS_ON_INPUT.search(text):
        return LowerCap(stated, is_models_limit=True)
    if cap in numbers or (names_field and re.search(r"too (large|high|big)|exceed", text)):
        return LowerCap(cap // 2, is_models_limit=False)
    return None
