"""Turns any value into JSON data or text without ever failing, and measures text."""

import dataclasses
import hashlib
import json
import sqlite3
import string
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic_ai.messages import AudioUrl, BinaryContent, DocumentUrl, ImageUrl, UploadedFile, VideoUrl
from pydantic_core import from_json, to_json

from agent_utilities.models.printing import valid_unicode

FILES = (BinaryContent, ImageUrl, AudioUrl, DocumentUrl, VideoUrl, UploadedFile)

_SCALARS, _SEQUENCES = (str, int, float), (list, tuple)
_SALVAGED_DEPTH = 8
_SHOWN_BYTES = 100_000

BYTES_PER_TOKEN = 4
_WORD_BYTES = (string.ascii_letters + " ").encode()
_OTHER_SCRIPTS = bytes(range(128, 256))


def as_json(value: Any) -> Any:
    """Return `value` as plain JSON data. What has no JSON form becomes its `repr`."""
    return _salvage(value, ())


def as_text(value: Any) -> str:
    """Return text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return valid_unicode(value)
    try:
        return _dump_sparing_iterators(value).decode()
    except Exception:
        return json.dumps(_salvage(value, ()), ensure_ascii=False, separators=(",", ":"))


def as_sent(value: Any) -> str:
    """Return what `as_text` would, but quicker, for a value that is about to be serialised for a provider anyway."""
    if isinstance(value, str):
        return value
    try:
        return _describe(value) if isinstance(value, Iterator) else _dump(value).decode()
    except Exception:
        return as_text(value)


def has_surrogate(value: Any) -> bool:
    """Whether `value` has a lone surrogate anywhere in its text or its JSON."""
    if value is None or (isinstance(value, str) and value.isascii()):
        return False
    try:
        if isinstance(value, str):
            value.encode()
        elif not isinstance(value, (BinaryContent, Iterator)):
            _dump(value)
    except Exception as error:
        return "surrogates not allowed" in str(error)  # pydantic keeps only the words of Python's error.
    return False


def without_files(value: Any) -> tuple[Any, list[Any]]:
    """Return `value` with a note in place of each image or file, and those files. It looks one level deep."""
    files: list[Any] = []

    def note(item: Any) -> Any:
        if not isinstance(item, FILES):
            return item
        files.append(item)
        return "(an attached file)"

    if isinstance(value, dict):
        noted: Any = {key: note(item) for key, item in value.items()}
    else:
        noted = [note(item) for item in value] if isinstance(value, list | tuple) else note(value)
    return (noted, files) if files else (value, [])


def for_a_person(body: Any, limit: int = _SHOWN_BYTES) -> Any:
    """Return bytes as JSON data if they are that, and otherwise as text, cut at `limit`. Other values pass through."""
    if not isinstance(body, bytes):
        return body
    if len(body) > limit:
        return f"{body[:limit].decode(errors='replace')} ... ({len(body):,} bytes in all)"
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")


def digest(value: Any) -> str:
    """Return a SHA-256 digest of `value`. It is the same for equal data, in whatever order its keys come."""
    return hashlib.sha256(json.dumps(as_json(value), sort_keys=True).encode()).hexdigest()


def byte_length(text: str) -> int:
    """Return the length of `text` in UTF-8."""
    return len(text) if text.isascii() else len(text.encode(errors="backslashreplace"))


def _dump(value: Any) -> bytes:
    return to_json(value, bytes_mode="base64", inf_nan_mode="null", fallback=_opened_or_described)


def _dump_sparing_iterators(value: Any) -> bytes:
    if holds_iterator(value):
        raise TypeError("Serialising an iterator would use it up, or never end.")
    return _dump(value)


def holds_iterator(value: Any) -> bool:
    """Whether `value` is or contains an iterator, which serialising would use up."""
    if value is None or isinstance(value, _SCALARS):
        return False
    if isinstance(value, _SEQUENCES):
        return any(map(holds_iterator, value))
    if (members := value if type(value) is dict else members_of(value)) is not None:
        return any(map(holds_iterator, members.values()))
    return isinstance(value, Iterator)


def members_of(value: Any) -> dict[Any, Any] | None:
    """Return the members that serialising `value` would go into, or None unless it is a model, dataclass or mapping."""
    if isinstance(value, BaseModel):
        hidden = {name for name, field in type(value).model_fields.items() if field.exclude}
        return {name: member for name, member in value if name not in hidden}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return value
    if isinstance(value, sqlite3.Row):  # A join can give two columns one name.
        names = value.keys()
        return {f"{it}:{n}" if (n := names[:at].count(it)) else it: value[at] for at, it in enumerate(names)}
    # A mapping that says how it is to be shown may be hiding secrets.
    if isinstance(value, Mapping) and repr_owner(value).__module__ in ("builtins", "collections"):
        with suppress(Exception):  # It may be a view of something that has been closed.
            return dict(value)
    return None


def repr_owner(value: object) -> type:
    """Return the class whose `repr` a value has."""
    return next(it for it in type(value).__mro__ if "__repr__" in vars(it))


def _opened_or_described(value: object) -> dict[Any, Any] | str:
    members = members_of(value)
    return _describe(value) if members is None else members


def _salvage(value: Any, parents: tuple[int, ...]) -> Any:
    """Return `value` as JSON data. If the whole has no JSON form, keep the parts that have."""
    if isinstance(value, str):
        return valid_unicode(value)
    try:
        return from_json(_dump_sparing_iterators(value))
    except Exception:
        if len(parents) < _SALVAGED_DEPTH and id(value) not in parents:
            parents = (*parents, id(value))
            if isinstance(value, list | tuple):
                return [_salvage(item, parents) for item in value]
            if (members := members_of(value)) is not None:
                return {as_text(key): _salvage(item, parents) for key, item in members.items()}
        return _describe(value)


def _describe(value: object) -> str:
    try:
        return valid_unicode(repr(value))
    except Exception:
        return repr(type(value))


def likely_tokens(text: str) -> int:
    """Estimate the tokens in `text`, on the high side.

    Latin words count at four bytes a token, other scripts at two, and digits and punctuation at one.
    """
    data = text.encode(errors="backslashreplace")
    not_latin = data.translate(None, _WORD_BYTES)
    dense = len(not_latin.translate(None, _OTHER_SCRIPTS))
    return dense + (len(not_latin) - dense) // 2 + (len(data) - len(not_latin)) // BYTES_PER_TOKEN
