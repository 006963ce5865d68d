"""Describes users' objects well enough to know them again in another process, where they have other addresses."""

import dis
import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_ai.agent import AbstractAgent

from agent_utilities.models.text import as_text
from agent_utilities.store.forms import FORMS

_DEEPEST = 5
_SCALARS = (str, int, float, type(None))


def traits_of(deps: Any, shared: Any = None) -> Any:
    """What is in the run's own `shared` deps is known by its name there, since tools may change it."""
    names = {id(member): name for name, member in _members(shared).items() if not isinstance(member, _SCALARS)}
    try:
        return _describe(deps, names | {id(shared): ""}, _DEEPEST)
    except Exception:
        return type(deps).__qualname__


def traits_of_worker(worker: Any) -> Any:
    """Its name, and the names and ids that it is bound to. Counters and logs that it changes are left out."""
    if isinstance(worker, AbstractAgent):
        return worker.description
    if isinstance(worker, partial):
        return traits_of_worker(worker.func), [_labels(it) for it in (*worker.args, *worker.keywords.values())]
    if not inspect.isfunction(worker):
        return getattr(worker, "__qualname__", type(worker).__qualname__), _labels(getattr(worker, "__self__", worker))
    rebound = {it.argval for it in dis.get_instructions(worker) if it.opname == "STORE_DEREF"}
    bound = [*(worker.__defaults__ or ()), *(worker.__kwdefaults__ or {}).values()]
    for name, cell in zip(worker.__code__.co_freevars, worker.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            bound += [] if name in rebound else [cell.cell_contents]
    return worker.__qualname__, [_labels(it) for it in bound]


def _describe(value: Any, names: dict[int, str], depth: int) -> Any:
    kind = type(value)
    if isinstance(value, _SCALARS):
        return value
    if id(value) in names:
        return ["shared", names[id(value)]]
    if depth == 0 or inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return getattr(value, "__qualname__", kind.__qualname__)
    if isinstance(value, list | tuple):
        return [_describe(it, names, depth - 1) for it in value]
    if isinstance(value, set | frozenset):
        return sorted(as_text(_describe(it, names, depth - 1)) for it in value)
    if kind in FORMS and not isinstance(value, Mapping):
        return _describe(FORMS[kind].simplify(value), names, depth - 1)
    return [kind.__qualname__, {name: _describe(it, names, depth - 1) for name, it in _members(value).items()}]


def _labels(value: Any) -> Any:
    if isinstance(value, _SCALARS) or (type(value) in FORMS and not isinstance(value, Mapping) and value.__hash__):
        return traits_of(value)
    if isinstance(value, AbstractAgent) or inspect.ismodule(value) or inspect.isclass(value):
        return None
    members = _members(value).items()
    return {name: traits_of(it) for name, it in members if isinstance(it, str) or name.lower().endswith("id")}


def _members(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {as_text(key): item for key, item in value.items()}
    slots = [it for kind in type(value).__mro__ for it, slot in vars(kind).items() if inspect.ismemberdescriptor(slot)]
    own = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return own | dict(getattr(value, "__dict__", None) or {})
