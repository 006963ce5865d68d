"""Blocking forms of `run_graph` and the other entry points, for code that has no event loop."""

from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from agent_utilities.background.ending import cancel_run
from agent_utilities.budget.loop_pool import LoopPool
from agent_utilities.budget.threads import run_blocking, running_loop
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.signatures import named
from agent_utilities.orchestration.conversations import load_conversation
from agent_utilities.orchestration.engine import run_graph
from agent_utilities.orchestration.listing import list_runs
from agent_utilities.orchestration.loading import load_run
from agent_utilities.quota.api import adjust_quota, load_quota, set_quota
from agent_utilities.resume.api import resume_graph

P = ParamSpec("P")
T = TypeVar("T")


_LOOPS = LoopPool()


def _blocking(
    run: Callable[P, Coroutine[Any, Any, T]], on_a_loop: Callable[[Coroutine[Any, Any, T]], T] = run_blocking
) -> Callable[P, T]:
    name = run.__name__

    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        if running_loop():
            raise ConfigurationError(f"{name}_sync would block the running event loop. Use `await {name}(...)`.")
        return on_a_loop(run(*args, **kwargs))

    return named(blocking, f"{name}_sync", f"Run `{name}` in this thread, and block until it returns.", like=run)


# Only these two use the caller's clients. The others leave the pool's first loop free for them.
run_graph_sync = _blocking(run_graph, _LOOPS.run)
"""Run `run_graph` in this thread, and block until it returns.

Calls in turn run on the same event loop, and calls that overlap have one each.
"""
resume_graph_sync = _blocking(resume_graph, _LOOPS.run)
"""Run `resume_graph` in this thread, and block until it returns."""
load_run_sync = _blocking(load_run)
"""Run `load_run` in this thread, and block until it returns."""
list_runs_sync = _blocking(list_runs)
"""Run `list_runs` in this thread, and block until it returns."""
load_conversation_sync = _blocking(load_conversation)
"""Run `load_conversation` in this thread, and block until it returns."""
cancel_run_sync = _blocking(cancel_run)
"""Run `cancel_run` in this thread, and block until it returns."""
set_quota_sync = _blocking(set_quota)
"""Run `set_quota` in this thread, and block until it returns."""
adjust_quota_sync = _blocking(adjust_quota)
"""Run `adjust_quota` in this thread, and block until it returns."""
load_quota_sync = _blocking(load_quota)
"""Run `load_quota` in this thread, and block until it returns."""
