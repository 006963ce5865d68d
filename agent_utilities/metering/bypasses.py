"""Brings under the ledger what would otherwise go round it: direct requests, embedders and thread pools.

Like the wrapper on `Agent.iter`, each of these hands a call on untouched outside a run.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from pydantic_ai import embeddings
from pydantic_ai.embeddings import EmbeddingModel, WrapperEmbeddingModel
from pydantic_ai.models import Model, instrumented

from agent_utilities.budget.pace import ON_A_POOL
from agent_utilities.metering.conversation import Conversation
from agent_utilities.metering.embeddings import MeteredEmbeddingModel
from agent_utilities.metering.leaves import map_leaves
from agent_utilities.metering.model import MeteredModel, meter
from agent_utilities.metering.scope import Scope, current_scope


def _metered_model(model: Model, scope: Scope) -> Model:
    """What came from `current_run().model` is left as it is."""
    conversation = Conversation(scope, is_private=True)

    def metered(leaf: Model) -> Model:
        return leaf if isinstance(leaf, MeteredModel) else meter(leaf, conversation)

    return map_leaves(model, metered, leaf_type=MeteredModel)


def _metered_embedder(model: EmbeddingModel, scope: Scope) -> EmbeddingModel:
    inner = model
    while isinstance(inner, WrapperEmbeddingModel):
        if isinstance(inner, MeteredEmbeddingModel):
            return model
        inner = inner.wrapped
    return model if model.system == "sentence-transformers" else MeteredEmbeddingModel(model, scope)


# The last that `pydantic_ai.direct` and `Embedder` do with a model before they use it.
_SEAMS = (
    (instrumented, "instrument_model", _metered_model),
    (embeddings, "instrument_embedding_model", _metered_embedder),
)


def has_seams() -> bool:
    return all(hasattr(module, name) for module, name, _ in _SEAMS)


@functools.cache
def install() -> None:
    for module, name, metered in _SEAMS:
        _meter_before(module, name, metered)
    _carry_the_scope_into_pools()


def _meter_before(module: object, name: str, metered: Callable[[Any, Scope], Any]) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def metering(model: Any, instrument: Any) -> Any:
        scope = current_scope.get()
        return original(metered(model, scope) if scope else model, instrument)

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
    token = current_scope.set(replace(scope, within=(*scope.within, ON_A_POOL)))
    try:
        return function(*args, **kwargs)
    finally:
        current_scope.reset(token)
