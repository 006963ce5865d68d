"""Finds the models that really send, inside wrappers and fallback chains."""

import copy
from collections.abc import Callable

from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

_TEST_MODULES = ("pydantic_ai.models.function", "pydantic_ai.models.test")


def map_leaves(model: Model, change: Callable[[Model], Model], *, leaf_type: type[Model] | None = None) -> Model:
    """`model` with each leaf changed. The user's own wrappers are copied, since other runs share them."""
    if not isinstance(model, WrapperModel | FallbackModel) or type(model) is leaf_type:
        return change(model)
    changed = copy.copy(model)
    # Not only `wrapped` and `models`: a wrapper that routes keeps its other models under names of its own.
    for name, value in vars(model).items():
        if isinstance(value, Model):
            vars(changed)[name] = map_leaves(value, change, leaf_type=leaf_type)
        elif isinstance(value, list | tuple) and value and all(isinstance(item, Model) for item in value):
            vars(changed)[name] = [map_leaves(item, change, leaf_type=leaf_type) for item in value]
        elif isinstance(value, dict) and value and all(isinstance(item, Model) for item in value.values()):
            vars(changed)[name] = {key: map_leaves(item, change, leaf_type=leaf_type) for key, item in value.items()}
    return changed


def leaves(model: Model) -> list[Model]:
    found: list[Model] = []

    def note(leaf: Model) -> Model:
        found.append(leaf)
        return leaf

    map_leaves(model, note)
    return found


def is_test_model(model: object) -> bool:
    # By module, since FunctionModel's is slow to import.
    return any(it.__module__ in _TEST_MODULES for it in type(model).__mro__)


def has_native_output(model: Model) -> bool:
    return all(it.profile.get("supports_json_schema_output") and not is_test_model(it) for it in leaves(model))
