"""Blocking forms of `run_graph` and the other entry points, for code that has no event loop."""

import inspect
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from agent_utilities.background.ending import cancel_run
from agent_utilities.budget.threads import run_blocking, running_loop
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.orchestration.conversations import load_conversation
from agent_utilities.orchestration.engine import run_graph
from agent_utilities.orchestration.listing import list_runs
from agent_utilities.orchestration.loading import load_run
from agent_utilities.quota.api import adjust_quota, load_quota, set_quota
from agent_utilities.resume.api import resume_graph

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(run: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    name = run.__name__

    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        if running_loop():
            raise ConfigurationError(f"{name}_sync would block the running event loop. Use `await {name}(...)`.")
        return run_blocking(run(*args, **kwargs))

    blocking.__name__ = blocking.__qualname__ = f"{name}_sync"
    blocking.__doc__ = f"Run `{name}` on an event loop of its own, and block until it returns."
    vars(blocking)["__signature__"] = inspect.signature(run)
    return blocking


run_graph_sync = _blocking(run_graph)
"""Run `run_graph` on an event loop of its own, and block until it returns."""
resume_graph_sync = _blocking(resume_graph)
"""Run `resume_graph` on an event loop of its own, and block until it returns."""
load_run_sync = _blocking(load_run)
"""Run `load_run` on an event loop of its own, and block until it returns."""
list_runs_sync = _blocking(list_runs)
"""Run `list_runs` on an event loop of its own, and block until it returns."""
load_conversation_sync = _blocking(load_conversation)
"""Run `load_conversation` on an event loop of its own, and block until it returns."""
cancel_run_sync = _blocking(cancel_run)
"""Run `cancel_run` on an event loop of its own, and block until it returns."""
set_quota_sync = _blocking(set_quota)
"""Run `set_quota` on an event loop of its own, and block until it returns."""
adjust_quota_sync = _blocking(adjust_quota)
"""Run `adjust_quota` on an event loop of its own, and block until it returns."""
load_quota_sync = _blocking(load_quota)
"""Run `load_quota` on an event loop of its own, and block until it returns."""
