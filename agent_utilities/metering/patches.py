"""The patches that bring every agent, direct request, embedder, HTTP client and thread in a run under its ledger.

pydantic-ai does not pass capabilities on to an agent that is run inside a tool, so a delegate would spend unseen.
Every way of running an agent goes through `Agent.iter`. Inside a run, the patch on it adds a `Governor`. Outside a
run, each patch hands the call on untouched.
"""

import asyncio
import functools
import inspect
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from types import MethodType
from typing import Any

from pydantic_ai import Agent, UserError, embeddings
from pydantic_ai.capabilities import AbstractCapability, ModelFallback
from pydantic_ai.embeddings import EmbeddingModel, WrapperEmbeddingModel
from pydantic_ai.models import Model, instrumented
from wrapt import register_post_import_hook

from agent_utilities.budget.threads import running_loop
from agent_utilities.context import AgentRun, Caller, Enclosing, current_caller, detached
from agent_utilities.graph.state import Payloads
from agent_utilities.metering import mcp_sessions
from agent_utilities.metering.client_copies import share_client_copies
from agent_utilities.metering.conversation import Conversation
from agent_utilities.metering.deferred import is_declared_in
from agent_utilities.metering.embeddings import MeteredEmbeddingModel
from agent_utilities.metering.governor import Governor, JournallingGovernor
from agent_utilities.metering.model import meter
from agent_utilities.metering.paging import Paging
from agent_utilities.metering.providers.sentence_transformers import runs_locally
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.resume.turns import Turns

_HOOKS = (
    "prepare_model_request",
    "wrap_model_request",
    "after_model_request",
    "wrap_tool_execute",
    "handle_deferred_tool_calls",
    "get_wrapper_toolset",
)
_BUILT_IN = ("ToolSearch", "PendingMessageDrainCapability")

_lock = threading.Lock()
_checked: tuple[object, object] | None = None
_is_probing: ContextVar[bool] = ContextVar("agent_utilities_probe", default=False)


class _Reached(Exception):
    """Raised by the patch on `Agent.iter` during the probe, to show that agents run through it."""


async def install() -> None:
    """Put the patches in place, and raise `ConfigurationError` unless agents really run through them."""
    from agent_utilities.metering.transport import libraries  # Only a run needs it, and importing is to be quick.

    global _checked
    with _lock:
        libraries.patch()
        if _checked == (Agent.run, getattr(Agent, "iter", None)):
            return
        if not (_can_patch_agents() and _can_patch_the_rest()):
            raise _cannot_patch()
        _patch_the_rest()
        Agent.iter = _wrap(Agent.iter)  # type: ignore[method-assign]
    token = _is_probing.set(True)
    try:
        with suppress(UserError):  # It has no model, should it get past the wrapper.
            await Agent(name="probe").run("")
    except _Reached:
        _checked = (Agent.run, Agent.iter)
    else:
        raise _cannot_patch()
    finally:
        _is_probing.reset(token)


def _can_patch_agents() -> bool:
    if not hasattr(Agent, "iter") or not all(hasattr(AbstractCapability, hook) for hook in _HOOKS):
        return False
    try:
        inspect.signature(Agent.iter).bind_partial(capabilities=[], usage_limits=None)
    except TypeError:
        return False
    return True


def _cannot_patch() -> ConfigurationError:
    return ConfigurationError(
        "Agents no longer run through Agent.iter and its capabilities, so their spending cannot be governed. "
        "Install pydantic-ai-slim 2.85, or remove whatever patches Agent."
    )


def _wrap(original: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def iter(agent: Agent[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
        if _is_probing.get():
            raise _Reached
        caller = current_caller()
        # Another library's patch can leave two of these wrappers, one around the other.
        if caller is None or any(isinstance(it, Governor) and it.is_new for it in kwargs.get("capabilities") or ()):
            return original(agent, *args, **kwargs)
        return _governed(caller, agent, functools.partial(original, agent, *args), kwargs)

    return iter


@asynccontextmanager
async def _governed(
    outer: Caller, agent: Agent[Any, Any], start: Callable[..., Any], kwargs: dict[str, Any]
) -> AsyncIterator[Any]:
    """Run an agent with a `Governor`. A delegate gets a ledger of its own, for its fair share."""
    guards, is_delegate = outer.run.guards, outer.payloads is None
    ledger = outer.ledger.child() if is_delegate else outer.ledger
    this_run = AgentRun(asyncio.current_task())
    enclosing = outer.enclosing.around(Enclosing(agents=(this_run,)))
    caller = replace(outer, ledger=ledger, enclosing=enclosing, payloads=None, brief=None, writes_the_answer=False)
    given = [*(kwargs.get("capabilities") or ())]
    others = [*given, *_capabilities_of(agent)]
    conversation = Conversation(
        caller,
        this_run,
        agent,
        outer.brief,
        _fallbacks_in(others),
        outer.is_private,
        writes_the_answer=outer.writes_the_answer,
        returns_deferred_calls=is_delegate and is_declared_in(kwargs.get("output_type") or agent.output_type),
    )
    payloads = outer.payloads or Payloads(guards.max_payload_bytes)
    if caller.node:
        turns = Turns(caller, is_the_steps_own=not is_delegate)
        governor: Governor = JournallingGovernor(conversation, agent.name, payloads, turns)
    else:
        governor = Governor(conversation, agent.name, payloads)
    spans = [outer.run.tracing.for_agent()] if outer.run.tracing else []
    if payloads.max_bytes and (others or kwargs.get("spec")):
        given.insert(0, Paging(payloads))
    elif payloads.max_bytes:  # Nothing can come between it and the model, and one capability fewer is quicker.
        governor.paging = Paging(payloads)
    kwargs["capabilities"] = [*given, *spans, governor]
    kwargs["usage_limits"] = guards.usage_limits(kwargs.get("usage_limits"))
    error = None
    try:
        with caller:
            async with start(**kwargs) as agent_run:
                governor.is_new = False
                yield agent_run
    except BaseException as raised:
        error = raised
        raise
    finally:
        if is_delegate:
            ledger.end()
        governor.close(error)


def _capabilities_of(agent: Agent[Any, Any]) -> list[AbstractCapability[Any]]:
    """List an agent's capabilities, besides those that pydantic-ai gives to all."""
    return [it for it in agent.effective_root_capability.capabilities if type(it).__name__ not in _BUILT_IN]


def _fallbacks_in(capabilities: list[Any]) -> int:
    found: list[AbstractCapability[Any]] = []
    for it in capabilities:
        if isinstance(it, AbstractCapability):
            it.apply(found.append)
    return sum(len(it.models) for it in found if isinstance(it, ModelFallback))


def _metered_model(model: Model, caller: Caller) -> Model:
    """Return `model` metered for a direct request. What came from `current_run().model` is left as it is."""
    return meter(model, Conversation(caller, is_private=True), keeps_metered=True)


def _metered_embedder(model: EmbeddingModel, caller: Caller) -> EmbeddingModel:
    inner = model
    while isinstance(inner, WrapperEmbeddingModel):
        if isinstance(inner, MeteredEmbeddingModel):
            return model
        inner = inner.wrapped
    return model if runs_locally(model) else MeteredEmbeddingModel(model, caller)


# The last functions that `pydantic_ai.direct` and `Embedder` pass a model through before they use it.
_PATCHES = (
    (instrumented, "instrument_model", _metered_model),
    (embeddings, "instrument_embedding_model", _metered_embedder),
)


def _can_patch_the_rest() -> bool:
    return all(hasattr(module, name) for module, name, _ in _PATCHES)


@functools.cache
def _patch_the_rest() -> None:
    for module, name, metered in _PATCHES:
        _meter_before(module, name, metered)
    _carry_the_caller_into_pools()
    _carry_the_caller_into_threads()
    share_client_copies()
    register_post_import_hook(mcp_sessions.patch, "pydantic_ai.mcp")  # It is slow to import.


def _meter_before(module: object, name: str, metered: Callable[[Any, Caller], Any]) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def metering(model: Any, instrument: Any) -> Any:
        caller = current_caller()
        return original(metered(model, caller) if caller else model, instrument)

    setattr(module, name, metering)


def _carry_the_caller_into_pools() -> None:
    """Patch `ThreadPoolExecutor.submit`, so that a pool's job runs as the caller that submitted it."""
    original: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(original)
    def submit(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        caller = current_caller()
        if caller is None or type(pool).__module__ == "concurrent.futures.interpreter":  # That one pickles its tasks.
            return original(pool, function, *args, **kwargs)
        in_the_job = caller.within(Enclosing(started_from=running_loop(), may_block_the_loop=True))
        with detached():  # A thread that the pool starts now will serve others too.
            return original(pool, _call_as, in_the_job, function, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[assignment, method-assign]


def _carry_the_caller_into_threads() -> None:
    """Patch `Thread.start`, so that a thread runs as the caller that started it, until that one's run has finished."""
    original = threading.Thread.start

    @functools.wraps(original)
    def start(thread: threading.Thread) -> None:
        if (caller := current_caller()) and thread.ident is None:
            inside = Enclosing(started_from=running_loop(), may_block_the_loop=True, is_on_its_own_thread=True)
            # A method, since Sentry's patch unbinds it.
            vars(thread)["run"] = MethodType(functools.partial(_run_thread, caller.within(inside), thread.run), thread)
        original(thread)

    threading.Thread.start = start  # type: ignore[assignment, method-assign]


def _run_thread(caller: Caller, run: Callable[[], None], thread: threading.Thread) -> None:
    vars(thread).pop("run", None)  # Or the thread's object would keep the run alive.
    _call_as(caller, run)


def _call_as(caller: Caller, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with caller:
        return function(*args, **kwargs)
