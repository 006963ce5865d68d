"""`run_graph` for code that has no event loop."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from agent_utilities.budget.threads import DaemonThreads, running_loop
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.orchestration.engine import run_graph

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(run: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    def run_graph_sync(*args: P.args, **kwargs: P.kwargs) -> T:
        """`run_graph`, on an event loop of its own."""
        if running_loop():
            raise ConfigurationError("run_graph_sync would block the running event loop. Use `await run_graph(...)`.")
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        runner.get_loop().set_default_executor(DaemonThreads())
        try:
            return runner.run(run(*args, **kwargs))
        finally:
            if asyncio.all_tasks(runner.get_loop()):
                # Closing waits for what outlived the deadline, which the caller must not have to.
                threading.Thread(target=runner.close, daemon=True).start()
            else:
                runner.close()

    vars(run_graph_sync)["__signature__"] = inspect.signature(run)
    return run_graph_sync


run_graph_sync = _blocking(run_graph)
