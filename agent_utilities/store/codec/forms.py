"""How the values of well-known classes are stored. The tags are part of the store's format."""

import base64
import ipaddress
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from zoneinfo import ZoneInfo

import httpx2
import pydantic

from agent_utilities.models.text import as_text


@dataclass(frozen=True)
class Form:
    tag: str
    simplify: Callable[[Any], Any]
    restore: Callable[[Any], Any]
    show: Callable[[Any], Any] | None = None
    """In place of `restore` when the members are plain data, which may not be hashable."""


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


FORMS: dict[type, Form] = {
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
