"""Finds the underlying models, those that really send, inside wrappers and fallback chains."""

import copy
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NoReturn

from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from agent_utilities.metering.fallbacks import PassingOver

_TEST_MODULES = ("pydantic_ai.models.function", "pydantic_ai.models.test")


class NamedModel(Model):
    """A model that is only described, not called: one that a raw client asks, or that a provider may fall back on."""

    def __init__(self, name: str, system: str, base_url: str | None) -> None:
        self._name, self._system, self._base_url = name, system, base_url
        super().__init__()

    @property
    def model_name(self) -> str:
        return self._name

    @property
    def system(self) -> str:
        return self._system

    @property
    def base_url(self) -> str | None:
        return self._base_url

    async def request(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError


named_model = lru_cache(maxsize=256)(NamedModel)
"""Return a `NamedModel`. Each is kept, since its profile is slow to look up."""


def map_underlying(
    model: Model,
    change: Callable[[Model], Model],
    *,
    stop_at: type[Model] | None = None,
    around_fallbacks: Callable[[FallbackModel], Model] | None = None,
) -> Model:
    """Return `model` with `change` applied to each underlying model, or to a wrapper of the type `stop_at`.

    The user's own wrappers are copied, since other runs share them.
    """
    if not isinstance(model, WrapperModel | FallbackModel) or type(model) is stop_at:
        return change(model)
    inside = partial(map_underlying, change=change, stop_at=stop_at, around_fallbacks=around_fallbacks)
    if around_fallbacks and isinstance(model, PassingOver):
        return inside(model.models[0])
    changed = copy.copy(model)
    # Not only `wrapped` and `models`: a wrapper that routes keeps its other models under names of its own.
    for name, value in vars(model).items():
        if isinstance(value, Model):
            vars(changed)[name] = inside(value)
        elif isinstance(value, list | tuple) and value and all(isinstance(item, Model) for item in value):
            vars(changed)[name] = list(map(inside, value))
        elif isinstance(value, dict) and value and all(isinstance(item, Model) for item in value.values()):
            vars(changed)[name] = {key: inside(item) for key, item in value.items()}
    return around_fallbacks(changed) if around_fallbacks and isinstance(changed, FallbackModel) else changed


def underlying_models(model: Model) -> list[Model]:
    """List the models that really send, inside any wrappers and fallback chains."""
    found: list[Model] = []

    def note(underlying: Model) -> Model:
        found.append(underlying)
        return underlying

    map_underlying(model, note)
    return found


def is_test_model(model: object) -> bool:
    """Whether `model` is pydantic-ai's `TestModel` or `FunctionModel`, or a subclass of one."""
    # By module, since FunctionModel's is slow to import.
    return any(it.__module__ in _TEST_MODULES for it in type(model).__mro__)


def has_native_output(model: Model) -> bool:
    """Whether every underlying model supports output by JSON schema, and is no test model."""
    return all(
        it.profile.get("supports_json_schema_output") and not is_test_model(it) for it in underlying_models(model)
    )
