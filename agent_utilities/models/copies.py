"""Makes deep copies of data, so that changing an input or an answer cannot change what the run keeps."""

import dataclasses
import io
import logging
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

logger = logging.getLogger("agent_utilities")

_CONTAINERS = frozenset({list, tuple, dict, set, bytearray, deque, defaultdict, OrderedDict, Counter})
_PICKLED = _CONTAINERS | {int, float, bool, type(None)}
_LONG_TEXT = 100  # Text cannot be changed, so any that is worth the trouble is shared.
_MOST_SPLITS = 8


class CopyAbandoned(Exception):
    """The caller no longer wants the copy."""


def copy_of(value: Any, abandons: Callable[[int], bool] = lambda size: False, depth: int = 0) -> Any:
    """Copy all the containers, pydantic models and dataclasses in a value. A connection, a lock or a client is shared.

    `deepcopy` cannot be told what to share, so the value goes through `pickle`, in memory. `abandons` is given the
    bytes so far, about every 64 kB, and can have this raise `CopyAbandoned`.
    """
    if not is_data(value):
        return value
    buffer, shared = _Buffer(abandons), list[Any]()
    try:
        _Pickler(buffer, shared).dump(value)
        buffer.seek(0)
        return _Unpickler(buffer, shared).load()
    except CopyAbandoned:
        raise
    except Exception as error:  # Some part is nested hundreds deep, or its class forbids it. Copy the others.
        if type(value) is dict and depth < _MOST_SPLITS:
            return {key: copy_of(it, abandons, depth + 1) for key, it in value.items()}
        if type(value) in (list, tuple) and depth < _MOST_SPLITS:
            return type(value)(copy_of(it, abandons, depth + 1) for it in value)
        logger.warning("A %s could not be copied, so it is shared: %s", type(value).__name__, error)
        return value


class _Buffer(io.BytesIO):
    """Asks whether to go on at each of pickle's frames. That also lets other threads have their turn."""

    def __init__(self, abandons: Callable[[int], bool]) -> None:
        super().__init__()
        self._abandons = abandons

    def write(self, data: Any) -> int:
        self._check()
        return super().write(data)

    def read(self, size: int | None = -1) -> bytes:
        self._check()
        return super().read(size)

    def _check(self) -> None:
        if self._abandons(self.tell()):
            raise CopyAbandoned


class _Pickler(pickle.Pickler):
    """Pickles data, and puts all else in `shared`, to be passed by reference."""

    def __init__(self, file: io.BytesIO, shared: list[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._shared = shared

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        if kind in _PICKLED or (kind is str and len(value) < _LONG_TEXT) or is_data(value):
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


def is_data(value: Any) -> bool:
    """Whether a value is to be copied. One with private attributes, or equal only to itself, is a handle."""
    kind: Any = type(value)
    if not _holds_data(kind):
        return False
    if kind in _CONTAINERS or issubclass(kind, tuple):
        return True
    if isinstance(value, BaseModel):
        return not value.__pydantic_private__
    names = vars(value) if hasattr(value, "__dict__") else [it.name for it in dataclasses.fields(value)]
    return not any(name.startswith("_") and name != "__orig_class__" for name in names)


@lru_cache(maxsize=1_024)
def _holds_data(kind: Any) -> bool:
    # Copying an exception calls its constructor again, and a copy's `__del__` would end the original.
    if issubclass(kind, BaseException) or hasattr(kind, "__del__"):
        return False
    if kind in _CONTAINERS or issubclass(kind, BaseModel) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return True
    return dataclasses.is_dataclass(kind) and _has_its_own_equality(kind)


def _has_its_own_equality(kind: Any) -> bool:
    return kind.__eq__ is not object.__eq__
