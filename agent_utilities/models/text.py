"""Turns any value into JSON data or text, without ever failing."""

import json
import reprlib
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json, to_json


def as_json(value: Any) -> Any:
    """`value` as plain JSON data. What has no JSON form becomes its `repr`."""
    if isinstance(value, str):
        return _valid_unicode(value)
    try:
        return from_json(_dump(value))
    except Exception:
        return _salvage(value, depth=8)


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return _valid_unicode(value)
    try:
        return _dump(value).decode()
    except Exception:
        return json.dumps(_salvage(value, depth=8), ensure_ascii=False)


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="backslashreplace"))


def _dump(value: Any) -> bytes:
    if _holds_iterator(value):
        raise TypeError("Serialising an iterator would use it up, or never end.")
    return to_json(value, bytes_mode="base64", inf_nan_mode="null", fallback=_describe)


def _holds_iterator(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_iterator, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_iterator, value))
    return not isinstance(value, str | int | float) and isinstance(value, Iterator)


def _salvage(value: Any, depth: int, parents: tuple[int, ...] = ()) -> Any:
    """Keep the parts of a container that do have a JSON form."""
    if isinstance(value, str):
        return _valid_unicode(value)
    if depth and id(value) not in parents:
        parents = (*parents, id(value))
        if isinstance(value, dict):
            return {as_text(key): _salvage(item, depth - 1, parents) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [_salvage(item, depth - 1, parents) for item in value]
    try:
        return from_json(_dump(value))
    except Exception:
        return _describe(value)


def _describe(value: object) -> str:
    try:
        return _valid_unicode(repr(value))
    except Exception:
        return reprlib.repr(type(value))


def _valid_unicode(text: str) -> str:
    # File names that are not UTF-8 arrive as lone surrogates, which JSON cannot carry.
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
