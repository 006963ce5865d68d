"""Copies the results that a function is given, so that changing its inputs cannot change what the run keeps."""

import copy
import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection
from typing import Any

from pydantic import BaseModel

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = frozenset({list, dict, set, bytearray, deque, defaultdict, OrderedDict, Counter})
_MOST_DEPTH = 50
_MOST_ITEMS = 5_000  # It is done on the event loop, for each step that needs the result.


def copy_of(result: Any) -> Any:
    """Unlike `deepcopy`, it copies only data. A connection, a lock or a data frame is handed on as it is."""
    return result if type(result) in _ATOMS else _Copier().copy(result, 0)


class _Copier:
    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}
        self._items_left = _MOST_ITEMS

    def copy(self, value: Any, depth: int) -> Any:
        if type(value) in _ATOMS or depth > _MOST_DEPTH:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if type(value) is tuple:
            return tuple([self.copy(it, depth + 1) for it in value]) if self._has_room_for(value) else value
        if type(value) not in _CONTAINERS and not _is_a_record(value):
            return value
        try:
            twin = self._copies[id(value)] = copy.copy(value)
        except Exception:  # Its class does not allow it.
            return value
        self._copy_members(twin, depth + 1)
        return twin

    def _copy_members(self, twin: Any, depth: int) -> None:
        if isinstance(twin, list | deque | dict):
            if self._has_room_for(twin):
                for key in list(twin) if isinstance(twin, dict) else range(len(twin)):
                    twin[key] = self.copy(twin[key], depth)
        elif type(twin) not in _CONTAINERS:
            if self._has_room_for(names := _attributes(twin)):
                for name in names:
                    object.__setattr__(twin, name, self.copy(getattr(twin, name), depth))
            if isinstance(twin, BaseModel) and twin.model_extra:
                self._copy_members(twin.model_extra, depth)

    def _has_room_for(self, members: Collection[Any]) -> bool:
        if len(members) > self._items_left:
            return False
        self._items_left -= len(members)
        return True


def _is_a_record(value: Any) -> bool:
    """One that has private attributes, or is equal only to itself, is a handle whose state must stay shared."""
    if hasattr(type(value), "__del__"):  # The copy's end would be the original's too.
        return False
    if isinstance(value, BaseModel):
        return not value.__pydantic_private__
    is_a_value = dataclasses.is_dataclass(type(value)) and _has_its_own_equality(type(value))
    return is_a_value and not any(name.startswith("_") for name in _attributes(value))


def _has_its_own_equality(kind: Any) -> bool:
    return kind.__eq__ is not object.__eq__


def _attributes(record: Any) -> list[str]:
    if hasattr(record, "__dict__"):
        return list(vars(record))
    return [it.name for it in dataclasses.fields(record) if hasattr(record, it.name)]
