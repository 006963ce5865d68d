"""Lets a run's model requests share one copy of each SDK client.

We turn an SDK's own retries off, for which pydantic-ai copies its client at every request. Each new copy then starts
with a trip to a thread, to look up the platform. That would be a fifth of all that governing a turn costs.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from agent_utilities.context import current_caller

_CLIENTS = {"openai": "AsyncOpenAI", "anthropic": "AsyncAnthropic", "groq": "AsyncGroq"}


def share_client_copies() -> None:
    """Patch `with_options` in each SDK that the process has imported, and any that it imports later."""
    for name in _CLIENTS:
        register_post_import_hook(_patch, name)


def _patch(sdk: ModuleType) -> None:
    if client_type := getattr(sdk, _CLIENTS[sdk.__name__], None):
        client_type.with_options = _sharing(client_type.with_options)


def _sharing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def with_options(client: object, **options: Any) -> Any:
        caller = current_caller()
        if caller is None or caller.enclosing.request is None:
            return original(client, **options)
        copies, source = caller.run.client_copies, (options, dict(vars(client)))  # Its key can change mid-run.
        last = copies.get(client)  # Read once, since another thread can ask for other options.
        if last is None or last[0] != source:
            last = copies[client] = source, original(client, **options)
        return last[1]

    return with_options
