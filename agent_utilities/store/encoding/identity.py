"""Describes users' objects well enough to know them again in another process, where they have other addresses."""

import dis
import inspect
import sys
from contextlib import suppress
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

from pydantic_ai.agent import AbstractAgent

from agent_utilities.models.text import as_text, digest
from agent_utilities.store.encoding.forms import FORMS
from agent_utilities.store.encoding.objects import is_restorable

_MOST_VALUES = 50_000
_SCALARS = (str, int, float, type(None))


def traits_of(deps: Any, shared: Any) -> str | None:
    """None if they are too many to tell. The run's own `shared` deps count as one thing, since tools change them."""
    try:
        return digest(_Describer(shared).describe(deps))
    except Exception:
        return None


def traits_of_worker(worker: Any) -> Any:
    """Its name, and the names and ids that it is bound to. Counters and lists that it changes are left out."""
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


class _Describer:
    def __init__(self, shared: Any) -> None:
        self._shared, self._left = shared, _MOST_VALUES
        self._seen: dict[int, tuple[int, object]] = {}

    def describe(self, value: Any) -> Any:
        kind, self._left = type(value), self._left - 1
        if self._left < 0:
            raise OverflowError
        if isinstance(value, _SCALARS):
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
        is_data = isinstance(value, dict | SimpleNamespace) or is_restorable(kind)
        if (
            isinstance(value, AbstractAgent)
            or inspect.isclass(value)
            or (_is_a_library(kind.__module__) and not is_data)
        ):
            return [getattr(value, "__qualname__", kind.__qualname__), _labels(value)]  # A client's state changes.
        return [kind.__qualname__, {name: self.describe(it) for name, it in _members(value).items()}]


def _labels(value: Any) -> Any:
    if isinstance(value, _SCALARS) or (type(value) in FORMS and not isinstance(value, dict) and value.__hash__):
        return traits_of(value, None)
    if isinstance(value, AbstractAgent) or inspect.ismodule(value) or inspect.isclass(value):
        return None
    members = ((name, it) for name, it in _members(value).items() if isinstance(it, str) or name.lower().endswith("id"))
    return {name: traits_of(it, None) for name, it in members if isinstance(it, _SCALARS) or type(it) in FORMS}


def _members(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {as_text(key): item for key, item in dict.items(value)}
    slots = [it for kind in type(value).__mro__ for it, slot in vars(kind).items() if inspect.ismemberdescriptor(slot)]
    members: dict[str, Any] = {}
    for name in slots:
        with suppress(Exception):
            members |= {} if name.startswith("__") else {name: getattr(value, name)}
    with suppress(Exception):
        members |= vars(value)
    return members


@lru_cache(maxsize=1_024)
def _is_a_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in sys.stdlib_module_names or "-packages" in file
