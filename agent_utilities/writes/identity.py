"""Gives each write a key, which equal writes share."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from agent_utilities.models.text import digest

_CREDENTIALS = (b"authorization", b"proxy-authorization", b"cookie", b"x-api-key", b"api-key")
_TRACING = (b"traceparent", b"tracestate", b"baggage", b"sentry-trace", b"x-amzn-trace-id", b"x-request-id")
_ENCODING = (b"accept-encoding", b"content-type", b"content-length", b"transfer-encoding")
_NOT_CONTENT = frozenset((*_CREDENTIALS, *_TRACING, *_ENCODING, b"date", b"user-agent"))


def request_key(target: object, headers: Mapping[bytes, bytes]) -> str:
    """Return the key of an HTTP request, which ignores credentials, tracing and encoding.

    `target` has its method, URL and body, and the names of `headers` are in lower case.
    """
    content = sorted(header for header in headers.items() if header[0] not in _NOT_CONTENT)
    return hashlib.sha256(ascii((target, content)).encode()).hexdigest()


def command_key(destination: str, command: tuple[str, ...]) -> str:
    return digest(["ssh", destination, command])


def tool_key(name: str, arguments: Any) -> str:
    return digest([name, arguments])


def step_key(specialist: str, asked: object) -> str:
    return digest(["step", specialist, asked])


def name_key(name: str) -> str:
    return f"name:{name}"


def code_of(sender: Callable[..., Any]) -> object:
    """Return a value that two senders share if they are written alike, wherever they stand."""
    if isinstance(sender, partial):
        return code_of(sender.func)
    function = inspect.unwrap(getattr(sender, "__func__", sender))
    if not inspect.isfunction(function):
        return getattr(function, "__qualname__", type(function))
    return function.__code__.replace(co_name="", co_qualname="", co_firstlineno=1, co_linetable=b"")
