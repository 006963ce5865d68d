"""Stores values as JSON and restores them with their types.

Anything that JSON lacks becomes `{"$": tag, "v": data}`. A class must be one that the caller offers, or a data
class that is loaded already: nothing is imported.

The tags are part of the store's format.
"""

import base64
import dataclasses
import ipaddress
import json
import sqlite3
import sys
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from zoneinfo import ZoneInfo

import httpx2
import pydantic
from pydantic_core import PydanticSerializationError, to_json

from agent_utilities.models.errors import describe
from agent_utilities.models.text import as_json, as_text
from agent_utilities.store.codec.objects import SchemaMismatch, as_shown, is_restorable, members_of, rebuilt


@dataclass(frozen=True)
class Form:
    """How values of one type that JSON lacks are stored and restored."""

    tag: str
    simplify: Callable[[Any], Any]
    restore: Callable[[Any], Any]
    show: Callable[[Any], Any] | None = None
    """Replaces `restore` when decoding with no classes: the members are then plain data, which may not be hashable."""


_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, Decimal, Counter)}
_WRITTEN_AS_TEXT = [
    *(Decimal, Fraction, complex, uuid.UUID, PurePosixPath, PureWindowsPath),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network),
    *(pydantic.AnyUrl, pydantic.AnyHttpUrl, pydantic.HttpUrl, httpx2.URL),
]


def _pairs(mapping: dict[Any, Any]) -> list[list[Any]]:
    return [[key, value] for key, value in mapping.items()]


def _shown_mapping(pairs: list[list[Any]]) -> dict[str, Any]:
    return {as_text(key): value for key, value in pairs}


def _simple_defaultdict(mapping: defaultdict[Any, Any]) -> list[Any]:
    name = getattr(mapping.default_factory, "__name__", "")
    return [name if _FACTORIES.get(name) is mapping.default_factory else mapping.default_factory, _pairs(mapping)]


def _simple_moment(moment: datetime) -> list[Any]:
    return [moment.isoformat(), moment.tzinfo.key if isinstance(moment.tzinfo, ZoneInfo) else None, moment.fold]


def _moment(stored: list[Any]) -> datetime:
    moment = datetime.fromisoformat(stored[0])
    return moment.replace(tzinfo=ZoneInfo(stored[1]), fold=stored[2]) if stored[1] else moment


def _simple_response(response: httpx2.Response) -> dict[str, Any]:
    # The content has been decoded already.
    headers = [list(it) for it in response.headers.multi_items() if it[0] not in ("content-encoding", "content-length")]
    try:
        request = [response.request.method, str(response.request.url)]
    except RuntimeError:  # It was made by hand.
        request = None
    return {"status": response.status_code, "headers": headers, "content": response.content, "request": request}


def _response(stored: dict[str, Any]) -> httpx2.Response:
    request = httpx2.Request(*stored["request"]) if stored["request"] else None
    headers = [(name.encode(), value.encode()) for name, value in stored["headers"]]
    return httpx2.Response(stored["status"], headers=headers, content=stored["content"], request=request)


@lru_cache
def _cursor_with(*columns: str) -> sqlite3.Cursor:
    """Return a cursor that has these columns. A row can get its names in no other way."""
    quoted = (it.replace('"', '""') for it in columns)
    with closing(sqlite3.connect(":memory:")) as database:
        return database.execute("select " + ", ".join(f'null as "{it}"' for it in quoted))


FORMS: dict[type, Form] = {
    sqlite3.Row: Form("Row", lambda it: [it.keys(), list(it)], lambda it: sqlite3.Row(_cursor_with(*it[0]), (*it[1],))),
    int: Form("int", hex, lambda it: int(it, 16)),
    bytes: Form("bytes", lambda it: base64.b64encode(it).decode(), base64.b64decode),
    bytearray: Form("bytearray", bytes, bytearray),
    tuple: Form("tuple", list, tuple),
    set: Form("set", list, set, list),
    frozenset: Form("frozenset", list, frozenset, list),
    deque: Form("deque", lambda it: [list(it), it.maxlen], lambda it: deque(*it)),
    range: Form("range", lambda it: [it.start, it.stop, it.step], lambda it: range(*it)),
    dict: Form("dict", _pairs, dict, _shown_mapping),
    OrderedDict: Form("OrderedDict", _pairs, OrderedDict, _shown_mapping),
    Counter: Form("Counter", _pairs, lambda it: Counter(dict(it)), _shown_mapping),
    defaultdict: Form(
        "defaultdict",
        _simple_defaultdict,
        lambda it: defaultdict(_FACTORIES.get(it[0]), it[1]),
        lambda it: _shown_mapping(it[1]),
    ),
    datetime: Form("datetime", _simple_moment, _moment),
    date: Form("date", date.isoformat, date.fromisoformat),
    time: Form("time", time.isoformat, time.fromisoformat),
    timedelta: Form("timedelta", lambda it: [it.days, it.seconds, it.microseconds], lambda it: timedelta(*it)),
    type(Path()): Form("Path", str, Path),
    pydantic.SecretStr: Form("SecretStr", pydantic.SecretStr.get_secret_value, pydantic.SecretStr),
    pydantic.SecretBytes: Form("SecretBytes", pydantic.SecretBytes.get_secret_value, pydantic.SecretBytes),
    httpx2.Response: Form("Response", _simple_response, _response),
    **{kind: Form(kind.__name__, str, kind) for kind in _WRITTEN_AS_TEXT},
}
FORMS_BY_TAG = {form.tag: form for form in FORMS.values()}


_LARGEST_PLAIN_INT = 2**63
_DESCRIBED = ("not kept", "refused")


class NotKept(ValueError):
    """Raised on restoring a value that had no form as data, so that only a description of it was stored."""


class Classes:
    """The classes to restore values with, in preference to those of loaded modules.

    They can be local to a function, or in a module that has another name now.
    """

    def __init__(self, classes: Iterable[type]) -> None:
        self._named: dict[str, list[type]] = {}
        for kind in classes:
            self._named.setdefault(kind.__qualname__, []).append(kind)

    def find(self, name: str, module: str) -> type:
        """Return the class with this qualified name, or raise `SchemaMismatch`."""
        # A script's module is `__main__` in one process and has a name in the next, so the module only breaks ties.
        named = self._named.get(name, [])
        found = next((kind for kind in named if kind.__module__ == module), named[0] if len(named) == 1 else None)
        if found := found or _loaded(name, module):
            return found
        raise SchemaMismatch(
            f"its class {name} is neither named by the graph nor loaded. Import it, or annotate it as the result"
        )


def _loaded(name: str, module: str) -> type | None:
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # A module's `__getattr__` can import.
    if found is None and module.startswith("agent_utilities."):  # One of our public classes, which has moved since.
        found = getattr(sys.modules["agent_utilities"], name, None)
    return found if isinstance(found, type) and is_restorable(found) else None


@dataclasses.dataclass(frozen=True, slots=True)
class Stored:
    """A value as the journal has it."""

    data: Any
    shown: Any = None

    def restored(self, classes: Classes) -> Any:
        """Return the value with its types. Raise `SchemaMismatch` or `NotKept` if that fails, and nothing else."""
        try:
            return decode(self.data, classes)
        except (SchemaMismatch, NotKept):
            raise
        except Exception as error:  # A class can run code of its own, as in hashing a member of a set.
            raise SchemaMismatch(f"rebuilding it raised {describe(error)}") from error

    @property
    def is_whole(self) -> bool:
        """Whether all of the value was stored as data, and no part only as a description."""
        return _is_whole(self.data)

    @property
    def is_refused(self) -> bool:
        """Whether the value was too large to store."""
        return isinstance(self.data, dict) and self.data.get("$") == "refused"

    def plain(self) -> Any:
        """Return the value as JSON data, for a reader who has no classes."""
        return as_json(decode(self.data, None)) if self.shown is None else self.shown


def encode(value: Any) -> Any:
    """Encode a value as JSON data. It never fails: what cannot be restored is kept as a description."""
    try:
        return _encode(value)
    except Exception:
        return _not_kept(value)


def refused(description: str) -> Stored:
    """Return what is stored in the place of a value that is too large."""
    return Stored({"$": "refused", "v": description}, description)


def is_same(data: Any, value: Any) -> bool:
    """Whether a value equals its encoding, as plain JSON data does."""
    try:
        return bool(data == value)
    except Exception:  # An array compares item by item.
        return False


def dumps(data: Any) -> str:
    """Write JSON data as the store has it."""
    try:
        return to_json(data, ensure_ascii=True, inf_nan_mode="constants").decode()
    except PydanticSerializationError:  # It has a lone surrogate, or is nested very deep.
        return json.dumps(data, separators=(",", ":"))


def decode(data: Any, classes: Classes | None) -> Any:
    """Decode what `encode` made. With no `classes`, objects come back as dicts of what they would show in JSON."""
    if isinstance(data, list):
        return [decode(item, classes) for item in data]
    if not isinstance(data, dict):
        return data
    if "$" not in data:
        return {key: decode(item, classes) for key, item in data.items()}
    tag = data["$"]
    if tag == "plain" or (tag in _DESCRIBED and classes is None):
        return data["v"]
    if tag == "refused":
        raise NotKept("it was too large to store")
    if tag == "not kept":
        raise NotKept(f"it holds a value of class {data['class']}, which cannot be stored")
    if tag == "object":
        parts = {key: decode(item, classes) for key, item in data.items()}
        return as_shown(parts) if classes is None else rebuilt(classes.find(data["class"], data["module"]), parts)
    form, inner = FORMS_BY_TAG[tag], decode(data["v"], classes)
    return form.restore(inner) if classes or form.show is None else form.show(inner)


def _is_whole(data: Any) -> bool:
    if isinstance(data, dict):
        tag = data.get("$")
        return tag == "plain" or (tag not in _DESCRIBED and all(map(_is_whole, data.values())))
    return not isinstance(data, list) or all(map(_is_whole, data))


def _encode(value: Any) -> Any:
    kind = type(value)
    if (
        kind is str
        or value is None
        or kind is bool
        or kind is float
        or (kind is int and abs(value) < _LARGEST_PLAIN_INT)
    ):
        return value
    if kind is list:
        return [_encode(item) for item in value]
    if kind is dict and "$" not in value and all(type(key) is str for key in value):
        return {key: _encode(item) for key, item in value.items()}
    if kind is Stored:
        return value.data
    if form := FORMS.get(kind):
        return {"$": form.tag, "v": _encode(form.simplify(value))}
    if is_restorable(kind):
        return {"$": "object", "class": kind.__qualname__, "module": kind.__module__, **_encode(members_of(value))}
    return _not_kept(value)


def _not_kept(value: Any) -> dict[str, Any]:
    return {"$": "not kept", "class": type(value).__qualname__, "v": as_json(value)}
