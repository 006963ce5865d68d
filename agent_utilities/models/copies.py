"""Makes deep copies of data, so that changing an input or an answer cannot change what the run keeps."""

import dataclasses
import io
import logging
import math
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from pydantic import BaseModel

logger = logging.getLogger("agent_utilities")

_CONTAINERS = frozenset({list, tuple, dict, set, bytearray, deque, defaultdict, OrderedDict, Counter})
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_MOST_SPLITS = 8


class TooLarge(Exception):
    """Raised by `copy_of` when a value has more than `most_parts` parts, which would take too long to copy."""


def copy_of(value: Any, most_parts: float = math.inf, depth: int = 0) -> Any:
    """Copy all the containers, pydantic models and dataclasses in a value. A connection, a lock or a client is shared.

    `deepcopy` cannot be told what to share, so the value goes through `pickle`, in memory. Raise `TooLarge` if it
    has over `most_parts` parts.
    """
    if not _is_data(value):
        return value
    buffer, shared = io.BytesIO(), list[Any]()
    try:
        _Pickler(buffer, shared, most_parts).dump(value)
        return _Unpickler(io.BytesIO(buffer.getvalue()), shared).load()
    except TooLarge:
        raise
    except Exception as error:  # Some part is nested hundreds deep, or its class forbids it. Copy the others.
        if type(value) is dict and depth < _MOST_SPLITS:
            return {key: copy_of(it, most_parts, depth + 1) for key, it in value.items()}
        if type(value) in (list, tuple) and depth < _MOST_SPLITS:
            return type(value)(copy_of(it, most_parts, depth + 1) for it in value)
        logger.warning("A %s could not be copied, so it is shared: %s", type(value).__name__, error)
        return value


class _Pickler(pickle.Pickler):
    """Pickles data, and puts all else in `shared`, to be passed by reference."""

    def __init__(self, file: io.BytesIO, shared: list[Any], most_parts: float) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._shared, self._parts_left = shared, most_parts

    def persistent_id(self, value: Any) -> int | None:
        self._parts_left -= 1
        if self._parts_left < 0:
            raise TooLarge
        if _is_data(value):
            return None
        self._shared.append(value)
        return len(self._shared) - 1


class _Unpickler(pickle.Unpickler):
    """Loads what `_Pickler` wrote, with the shared objects back in their places."""

    def __init__(self, file: io.BytesIO, shared: list[Any]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_load(self, index: Any) -> Any:
        return self._shared[index]


def _is_data(value: Any) -> bool:
    """Whether a value is to be copied. One with private attributes, or equal only to itself, is a handle."""
    kind: Any = type(value)
    if kind in _CONTAINERS or kind in _SCALARS:
        return kind in _CONTAINERS
    # Copying an exception calls its constructor again, and a copy's `__del__` would end the original.
    if isinstance(value, BaseException) or hasattr(kind, "__del__"):
        return False
    if isinstance(value, BaseModel):
        return not value.__pydantic_private__
    if kind.__eq__ is object.__eq__ or not dataclasses.is_dataclass(kind):
        return False
    names = vars(value) if hasattr(value, "__dict__") else [it.name for it in dataclasses.fields(value)]
    return not any(name.startswith("_") for name in names)
