"""Which models can be asked for a stream in place of a whole reply, at no loss.

What a server does is found out by trying, and is kept for the life of the process.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from pydantic_ai.exceptions import ModelHTTPError, UnexpectedModelBehavior
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model

from agent_utilities.metering.leaves import is_test_model

_ABOUT_STREAMS = re.compile(r"(?<![\w-])stream(s|ed|ing|_options)?\b", re.IGNORECASE)
_KNOWN_SYSTEMS = ("anthropic", "google", "bedrock")

_verdicts: dict[tuple[str, str | None], Literal["streams", "on trial", "does not"]] = {}


def can_stream(model: Model, *, may_try: bool) -> bool:
    """A subclass with a `request` of its own does something there that a stream would skip."""
    owner = next(it for it in (model, *type(model).__mro__) if vars(it).keys() & {"request", "request_stream"})
    if "request_stream" not in vars(owner) or getattr(model, "stream_function", True) is None:
        return False
    return _verdicts.get(_key(model), "streams" if may_try or _is_known(model) else None) == "streams"


@contextmanager
def trying(model: Model) -> Iterator[None]:
    """A stream with no usage costs its whole hold, so a server that may send one is tried by one request at a time."""
    key = _key(model)
    is_trial = not _is_known(model) and key not in _verdicts
    if is_trial:
        _verdicts[key] = "on trial"
    try:
        yield
    finally:
        if is_trial and _verdicts.get(key) == "on trial":
            del _verdicts[key]


def note_stream(model: Model, reply: ModelResponse) -> None:
    if not is_test_model(model):
        _verdicts[_key(model)] = "does not" if reply.usage.unmeasured_requests else "streams"


@contextmanager
def falling_back(model: Model, error: BaseException) -> Iterator[None]:
    """Around the request for a whole reply. If that is turned down too, streaming was not the trouble."""
    key = _key(model)
    if isinstance(error, ModelHTTPError) or _verdicts.get(key) == "on trial":
        _verdicts[key] = "does not"
    try:
        yield
    except ModelHTTPError:
        _verdicts.pop(key, None)
        raise


def may_not_stream(error: BaseException) -> bool:
    """Providers say only in words that a model, or an account, may not. Some servers just send a whole reply."""
    if isinstance(error, UnexpectedModelBehavior | NotImplementedError):
        return True
    if not isinstance(error, ModelHTTPError) or error.status_code not in (400, 403, 422, 501):
        return False
    return bool(_ABOUT_STREAMS.search(str(error.body)))


def _is_known(model: Model) -> bool:
    return is_test_model(model) or model.system.startswith(_KNOWN_SYSTEMS) or "//api.openai.com/" in str(model.base_url)


def _key(model: Model) -> tuple[str, str | None]:
    return model.model_id, model.base_url
