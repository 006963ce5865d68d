"""Copies the results that a function is given, so that changing its inputs cannot change what the run keeps."""

import copy
import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from pydantic import BaseModel

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = frozenset({list, dict, set, bytearray, deque, defaultdict, OrderedDict, Counter})
_MOST_DEPTH = 100


def copy_of(value: Any) -> Any:
    """Unlike `deepcopy`, it copies only data. A connection, a lock or a data frame is handed on as it is."""
    return _copy(value, {}, 0)


def _copy(value: Any, copies: dict[int, Any], depth: int) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is tuple and depth < _MOST_DEPTH:
        return tuple([_copy(item, copies, depth + 1) for item in value])
    if depth >= _MOST_DEPTH or not (type(value) in _CONTAINERS or _is_a_record(value)):
        return value
    twin = copies[id(value)] = copy.copy(value)
    if isinstance(twin, list | deque | dict):
        for key, item in twin.items() if isinstance(twin, dict) else enumerate(value):
            if type(item) not in _ATOMS:
                twin[key] = _copy(item, copies, depth + 1)
    elif type(value) not in _CONTAINERS:
        for name in _attributes(value):
            object.__setattr__(twin, name, _copy(getattr(value, name), copies, depth + 1))
    return twin


def _is_a_record(value: Any) -> bool:
    """One with private attributes is likely a client or a handle, whose state must stay shared."""
    if isinstance(value, BaseModel):
        return not value.__pydantic_private__
    return dataclasses.is_dataclass(type(value)) and not any(name.startswith("_") for name in _attributes(value))


def _attributes(record: Any) -> list[str]:
    if hasattr(record, "__dict__"):
        return list(vars(record))
    return [it.name for it in dataclasses.fields(record) if hasattr(record, it.name)]
