"""Brings under the ledger what would otherwise go round it: direct requests, embedders and thread pools.

Like the wrapper on `Agent.iter`, each of these hands a call on untouched outside a run.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic_ai import embeddings
from pydantic_ai.models import instrumented

from agent_utilities.metering.direct import metered_directly
from agent_utilities.metering.embeddings import MeteredEmbeddingModel
from agent_utilities.metering.scope import Scope, current_scope

# The last that `pydantic_ai.direct` and `Embedder` do with a model before they use it.
_SEAMS = (
    (instrumented, "instrument_model", metered_directly),
    (embeddings, "instrument_embedding_model", MeteredEmbeddingModel),
)


def can_be_closed() -> bool:
    return all(hasattr(module, name) for module, name, _ in _SEAMS)


@functools.cache
def close() -> None:
    for module, name, meter in _SEAMS:
        _meter_before(module, name, meter)
    _carry_the_scope_into_pools()


def _meter_before(module: object, name: str, meter: Callable[[Any, Scope], Any]) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def metering(model: Any, instrument: Any) -> Any:
        scope = current_scope.get()
        return original(meter(model, scope) if scope else model, instrument)

    setattr(module, name, metering)


def _carry_the_scope_into_pools() -> None:
    """A pool's task belongs to whoever submits it. A bare thread is left alone, since it may serve other runs too."""
    original: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(original)
    def submit(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scope = current_scope.get()
        if scope is None or type(pool).__module__ == "concurrent.futures.interpreter":  # That one pickles its tasks.
            return original(pool, function, *args, **kwargs)
        return original(pool, _call_in, scope, function, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[assignment, method-assign]


def _call_in(scope: Scope, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = current_scope.set(scope)
    try:
        return function(*args, **kwargs)
    finally:
        current_scope.reset(token)
