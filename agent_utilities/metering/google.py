"""Turns off the Google SDK's automatic continuation.

The SDK follows continuation tokens inside one call, with no limit, and each hop bills the input and the whole
output cap again. pydantic-ai has no setting for that, so the switch goes in on the way to the SDK.
"""

import copy
import sys
from functools import cache
from typing import Any

from pydantic_ai.models import Model


def without_continuations(model: Model) -> Model:
    google = sys.modules.get("pydantic_ai.models.google")  # An extra: if it is not imported, this is no such model.
    if google is None or not isinstance(model, google.GoogleModel):
        return model
    changed: Model = copy.copy(model)
    model_type: type = type(model)
    changed.__class__ = _with_single_hop_client(model_type)
    return changed


@cache
def _with_single_hop_client(model_type: Any) -> Any:
    client = property(lambda model: _SingleHop(model_type.client.fget(model)))
    return type(model_type.__name__, (model_type,), {"client": client})


class _SingleHop:
    """Stands in for the client, and for its `aio.models`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        if name in ("aio", "models"):
            return _SingleHop(found)
        if name in ("generate_content", "generate_content_stream"):
            return lambda *, config, **rest: found(config={**config, "automatic_continuation": False}, **rest)
        return found
