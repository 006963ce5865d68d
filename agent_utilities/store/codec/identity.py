"""Digests users' objects by value, to know them again in another process. What has no value is never known again."""

import inspect
import json
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from pydantic import BaseModel
from pydantic_ai.agent import AbstractAgent

from agent_utilities.models.text import as_text, digest
from agent_utilities.store.codec.values import FORMS, Stored, encode

_MOST_VALUES = 50_000
_FINGERPRINT_ITEMS, _FINGERPRINT_VALUES = 100, 1_000
_PICKLE_PROTOCOL = 4


def traits_of(value: Any, shared: Any, most_values: int = _MOST_VALUES) -> str | None:
    """Digest a value, or return None if it is too large or holds what is not data, such as a lock or a connection.

    The run's own `shared` deps count as one thing, since tools change them.
    """
    try:
        return digest(_Describer(shared, most_values).describe(value))
    except Exception:
        return None


def content_of(item: Any, shared: Any) -> str | None:
    """Digest an item of a list, alike before it is stored and once it is restored. Return None if it has no value."""
    try:
        return digest(_Describer(shared, _MOST_VALUES, sees_twins=False).describe(item))
    except Exception:
        stored = Stored(encode(item))  # It may only be large.
        return digest(json.dumps(stored.data, sort_keys=True)) if stored.is_whole else None


def fingerprint_of(value: Any) -> str | list[Any] | None:
    """Capture what a value holds now, cheaply: a small one's digest, or a large collection's length and first items."""
    if traits := traits_of(value, None, _FINGERPRINT_VALUES):
        return traits
    if isinstance(value, dict | list | set | deque):
        return [len(value), *islice(value.items() if isinstance(value, dict) else value, _FINGERPRINT_ITEMS)]
    return None


def are_other_data(one: Any, other: Any) -> bool:
    """Whether two values differ in their data: as wholes, or in a member if they also hold such things as a client."""
    if one is other:
        return False
    first, second = _public_members(one), _public_members(other)
    return _differ(one, other) or any(_differ(first[it], second[it]) for it in first.keys() & second.keys())


def _public_members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    return {name: it for name, it in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


def _differ(one: Any, other: Any) -> bool:
    if one is other:
        return False
    first, second = traits_of(one, None), traits_of(other, None)
    return None not in (first, second) and first != second


def name_of(worker: Any) -> str:
    """Return the name that identifies a specialist's function or agent across runs, even if its code changes."""
    if isinstance(worker, AbstractAgent):
        return worker.description or ""
    return (
        name_of(worker.func)
        if isinstance(worker, partial)
        else getattr(worker, "__qualname__", type(worker).__qualname__)
    )


def bound_to(function: Any) -> dict[str, Any]:
    """Return the values that a callable brings along, by name: its object, its defaults and its closure."""
    if isinstance(function, partial):
        return (
            bound_to(function.func)
            | dict(zip(map(str, range(len(function.args))), function.args, strict=True))
            | function.keywords
        )
    if not inspect.isfunction(function):
        return {"self": getattr(function, "__self__", function)}
    code = function.__code__
    bound = dict(
        zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    )
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            bound[name] = cell.cell_contents
    return bound | (function.__kwdefaults__ or {})


def bound_traits(functions: Mapping[str, Any], shared: Any) -> dict[str, str | None]:
    """Digest each value that these functions are bound to."""
    return {
        f"{owner}.{name}": traits_of(value, shared)
        for owner, function in functions.items()
        if callable(function)
        for name, value in bound_to(function).items()
    }


class _Describer:
    """Turns a value into plain data to digest. It raises `OverflowError` after `most_values` values."""

    def __init__(self, shared: Any, most_values: int, *, sees_twins: bool = True) -> None:
        self._shared, self._left = shared, most_values
        self._sees_twins = sees_twins
        """Whether one object in two places differs from two equal ones. The store does not keep that."""
        self._seen: dict[int, tuple[int, object]] = {}

    def describe(self, value: Any) -> Any:
        kind, self._left = type(value), self._left - 1
        if self._left < 0:
            raise OverflowError
        if value is None or isinstance(value, str | int | float):
            return value
        if value is self._shared:
            return ["shared"]
        if isinstance(value, list | tuple):
            return [self.describe(it) for it in value]
        if isinstance(value, set | frozenset):
            return sorted(as_text(self.describe(it)) for it in value)
        if kind in FORMS and not isinstance(value, dict):
            return self.describe(FORMS[kind].simplify(value))
        if id(value) in self._seen:
            return ["as before", self._seen[id(value)][0]]
        self._seen[id(value)] = len(self._seen), value
        name = getattr(value, "__qualname__", kind.__qualname__)
        if isinstance(value, AbstractAgent) or inspect.isclass(value) or inspect.ismodule(value):  # They are code.
            return [name, None]
        members = {as_text(key): self.describe(it) for key, it in _members(value).items()}
        if not self._sees_twins:
            del self._seen[id(value)]
        return [name, members]


def _members(value: Any) -> Mapping[Any, Any]:
    """Return all that makes up an object, as `copy` would take it apart. Raise if it cannot be taken apart."""
    if isinstance(value, dict):
        return value
    if inspect.isfunction(value) or inspect.ismethod(value):
        return bound_to(value)
    if isinstance(value, BaseModel):
        return {**vars(value), **(value.model_extra or {}), **(value.__pydantic_private__ or {})}
    reduced = value.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(reduced, str):  # It is a global, such as a built-in function.
        return {"global": reduced}
    parts: list[Any] = [*reduced, None]
    _, arguments, state, *contents = parts
    if arguments == (type(value),) and isinstance(state, dict | None) and not any(contents):
        return state or {}
    return {"arguments": arguments, "state": state, "contents": [list(it) for it in contents[:2] if it]}
