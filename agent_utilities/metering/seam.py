"""The wrapper on `Agent.iter`, through which every agent in a run is governed.

pydantic-ai does not pass capabilities on to an agent that is run inside a tool, so a delegate would spend unseen.
Every way of running an agent goes through `Agent.iter`. Inside a run, the wrapper adds a `Governor`; outside one,
it hands the call on untouched.
"""

import asyncio
import functools
import inspect
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from pydantic_ai import Agent, UserError
from pydantic_ai.capabilities import AbstractCapability

from agent_utilities.graph.state import Payloads
from agent_utilities.metering import bypasses
from agent_utilities.metering.conversation import Conversation
from agent_utilities.metering.governor import Governor, JournallingGovernor
from agent_utilities.metering.scope import Scope, current_scope
from agent_utilities.metering.turns import Turns
from agent_utilities.models.errors import ConfigurationError

_HOOKS = (
    "prepare_model_request",
    "wrap_model_request",
    "after_model_request",
    "wrap_tool_execute",
    "handle_deferred_tool_calls",
    "get_wrapper_toolset",
)

_lock = threading.Lock()
_checked: tuple[object, object] | None = None
_is_probing: ContextVar[bool] = ContextVar("agent_utilities_probe", default=False)


class _Reached(Exception):
    pass


async def install() -> None:
    """Put the wrapper in place, and refuse to go on unless agents really run through it."""
    global _checked
    with _lock:
        if _checked == (Agent.run, getattr(Agent, "iter", None)):
            return
        if not (_has_seams() and bypasses.has_seams()):
            raise _seam_is_gone()
        bypasses.install()
        Agent.iter = _wrap(Agent.iter)  # type: ignore[method-assign]
    token = _is_probing.set(True)
    try:
        with suppress(UserError):  # It has no model, should it get past the wrapper.
            await Agent(name="probe").run("")
    except _Reached:
        _checked = (Agent.run, Agent.iter)
    else:
        raise _seam_is_gone()
    finally:
        _is_probing.reset(token)


def _has_seams() -> bool:
    if not hasattr(Agent, "iter") or not all(hasattr(AbstractCapability, hook) for hook in _HOOKS):
        return False
    try:
        inspect.signature(Agent.iter).bind_partial(capabilities=[], usage_limits=None)
    except TypeError:
        return False
    return True


def _seam_is_gone() -> ConfigurationError:
    return ConfigurationError(
        "Agents no longer run through Agent.iter and its capabilities, so their spending cannot be governed. "
        "Install pydantic-ai-slim 2.85, or remove whatever patches Agent."
    )


def _wrap(original: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def iter(agent: Agent[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
        if _is_probing.get():
            raise _Reached
        scope = current_scope.get()
        # Another library's patch can leave two of these wrappers, one around the other.
        if scope is None or any(isinstance(it, Governor) and it.is_new for it in kwargs.get("capabilities") or ()):
            return original(agent, *args, **kwargs)
        return _governed(scope, agent.name, functools.partial(original, agent, *args), kwargs)

    return iter


@asynccontextmanager
async def _governed(
    outer: Scope, name: str | None, start: Callable[..., Any], kwargs: dict[str, Any]
) -> AsyncIterator[Any]:
    guards = outer.run.guards
    is_delegate = outer.payloads is None
    ledger = outer.ledger.child() if is_delegate else outer.ledger
    this_run = object()
    scope = replace(outer, ledger=ledger, within=(*outer.within, this_run, asyncio.current_task()), payloads=None)
    conversation, payloads = Conversation(scope, this_run), outer.payloads or Payloads(guards.max_payload_bytes)
    if scope.unit:
        turns = Turns(scope, is_the_steps_own=not is_delegate)
        governor: Governor = JournallingGovernor(conversation, name, payloads, turns)
    else:
        governor = Governor(conversation, name, payloads)
    spans = [outer.run.tracing.for_agent()] if outer.run.tracing else []
    kwargs["capabilities"] = [*(kwargs.get("capabilities") or ()), *spans, governor]
    kwargs["usage_limits"] = guards.usage_limits(kwargs.get("usage_limits"))
    current_scope.set(scope)
    error = None
    try:
        async with start(**kwargs) as agent_run:
            governor.is_new = False
            yield agent_run
    except BaseException as raised:
        error = raised
        raise
    finally:
        current_scope.set(outer)  # Not `reset`: a stream can be closed from another context.
        if is_delegate:
            ledger.end()
        governor.close(error)
