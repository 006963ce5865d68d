"""Patches `MCPToolset`, so that runs on any event loop share its session, and a server that died is started again.

A session works only on the loop that opened it, so other loops hand their requests to that one. A blocking call opens
it on a background loop, where no run's own code can hold it up. A request is never sent twice: a dead server is
started again before the next one.
"""

import asyncio
import atexit
import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import anyio
from wrapt import register_post_import_hook

from agent_utilities.budget.threads import LastingLoop, background_loop, cancel_tasks, running_loop
from agent_utilities.context import current_caller, detached
from agent_utilities.metering.effects import is_mcp_error
from agent_utilities.models.errors import NotWritten, describe

T = TypeVar("T")

_REQUESTS = (
    "direct_call_tool",
    "list_tools",
    "list_prompts",
    "get_prompt",
    "list_resources",
    "list_resource_templates",
    "read_resource",
    "call_tool_for_app",
    "read_resource_for_app",
)
_WAIT_AT_EXIT_SECONDS = 3  # The SDK gives a server two seconds to exit, and then ends it.

_lock = threading.Lock()
_sessions: WeakKeyDictionary[Any, "_Session"] = WeakKeyDictionary()
"""By the toolset's client."""


class ServerUnavailable(RuntimeError):
    """An MCP server could not be started or reached."""


def patch(mcp: ModuleType) -> None:
    """Patch the `MCPToolset` of `pydantic_ai.mcp`. One that no run has used is left alone."""
    methods: dict[str, Callable[..., Any]] = dict.fromkeys(_REQUESTS, _Session.request)
    methods |= {"call_tool": _Session.call_tool, "__aenter__": _Session.enter, "__aexit__": _Session.exit}
    for name, method in methods.items():
        if original := getattr(mcp.MCPToolset, name, None):
            setattr(mcp.MCPToolset, name, _through_the_session(original, method))
    register_post_import_hook(_stop_servers_on_their_loop, "fastmcp.client.transports")


def _stop_servers_on_their_loop(transports: ModuleType) -> None:
    """Patch `StdioTransport.__del__`, which is not thread-safe, to run on the background loop that has its server."""
    if not (original := getattr(transports.StdioTransport, "__del__", None)):
        return

    def stop_server(transport: Any) -> None:
        task = getattr(transport, "_connect_task", None)
        if task and isinstance(loop := task.get_loop(), LastingLoop) and loop.is_running():
            loop.call_soon_threadsafe(original, transport)
        else:
            original(transport)

    transports.StdioTransport.__del__ = stop_server


def _through_the_session(original: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    async def patched(toolset: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, toolset, *args, **kwargs)
        if not (running_loop() and (toolset.client in _sessions or current_caller())):
            return await call()
        with _lock:
            session = _session_of(toolset)
            session.users += 1
        try:
            return await method(session, toolset, call)
        finally:
            with _lock:
                session.users -= 1

    return patched


class _Session:
    """A toolset's session with its server, and the event loop that it is on."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.process = loop, os.getpid()
        self.users = 0
        """How many calls of the toolset's methods are under way."""
        self._changing = asyncio.Lock()
        self._failures, self._why = 0, ""
        """How often the server has failed to start, and why it did last."""
        self._is_forgotten = False
        """Whether the server has said that it no longer knows the session."""
        self._was_restarted = False
        """Whether this has entered the client itself, and so has to leave it."""

    async def request(self, toolset: Any, send: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Send a request. The toolset enters itself for each, which starts a dead server again."""
        try:
            return await self._on_its_loop(toolset, send())
        except Exception as error:
            self._is_forgotten |= is_mcp_error(error, "SessionNotFoundError")
            raise

    async def call_tool(self, toolset: Any, send: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Call a tool. If the server is down and stays so, the call is known not to have left."""
        if self._is_dead(toolset):
            try:
                await self._on_its_loop(toolset, self._open(toolset))
            except ServerUnavailable as error:
                raise NotWritten(str(error)) from error
        return await self.request(toolset, send)

    async def enter(self, toolset: Any, enter: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Enter the toolset, with a session that works."""
        entered: concurrent.futures.Future[None] = concurrent.futures.Future()

        async def enter_unless_given_up() -> None:
            await self._open(toolset, enter)
            if not entered.set_running_or_notify_cancel():
                await toolset.__aexit__(None, None, None)

        try:
            await self._on_its_loop(toolset, enter_unless_given_up())
        except asyncio.CancelledError:
            if not entered.cancel():  # The cancellation crossed with the other loop's answer.
                await toolset.__aexit__(None, None, None)
            raise
        return toolset

    async def exit(self, toolset: Any, exit: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        """Leave the toolset, even if the caller is cancelled. The last to leave closes the session."""

        async def leave() -> None:
            async with self._changing:
                try:
                    await exit()
                finally:
                    if self._was_restarted and not toolset.is_running:
                        self._was_restarted = False
                        await toolset.client.__aexit__(None, None, None)

        with anyio.CancelScope(shield=True):
            await asyncio.shield(self._on_its_loop(toolset, leave()))

    async def _open(self, toolset: Any, enter: Callable[[], Coroutine[Any, Any, Any]] | None = None) -> None:
        """Start the server again if it has died, and then enter the toolset if asked to."""
        failures = self._failures
        async with self._changing:
            if self._failures > failures:  # Those who waited for a try share its failure, rather than each try in turn.
                raise ServerUnavailable(self._why)
            try:
                if self._is_dead(toolset):
                    # Beneath the toolset, which would close its session only when every run had left it.
                    with suppress(Exception):  # It raises whatever ended the session.
                        await toolset.client.close()
                    with _outside_the_run_if_kept(toolset):
                        await toolset.client.__aenter__()
                    self._was_restarted = True
                self._is_forgotten = False
                if enter:
                    with _outside_the_run_if_kept(toolset):
                        await enter()
            except Exception as error:
                message = f"The MCP server {_name_of(toolset)} could not be started or reached: {describe(error)}."
                self._failures, self._why = self._failures + 1, message
                raise ServerUnavailable(message) from error

    def _is_dead(self, toolset: Any) -> bool:
        """Whether the toolset holds a session that no longer works."""
        has_connected = toolset.is_running and hasattr(toolset, "capabilities")
        return (has_connected or self._was_restarted) and (self._is_forgotten or _has_closed(toolset.client))

    async def _on_its_loop(self, toolset: Any, work: Coroutine[Any, Any, T]) -> T:
        if running_loop() is self.loop:
            return await work
        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError(f"The event loop that had the MCP server {_name_of(toolset)} open has ended.") from None


def _outside_the_run_if_kept(toolset: Any) -> AbstractContextManager[None]:
    """Leave the run while starting a server that stays up between sessions.

    Such a server stops when its toolset is collected, which it never would be if the server's task referred to the run.
    One that can call the user's handlers stays in the run all the same, so that what they spend is not let through.
    """
    is_kept = getattr(toolset.client.transport, "keep_alive", False)
    return detached() if is_kept and not _has_handlers(toolset.client) else nullcontext()


def _session_of(toolset: Any) -> _Session:
    """Return the toolset's session, on the loop that it is connected on if that still runs."""
    session = _sessions.get(toolset.client)
    is_inherited = session is not None and session.process != os.getpid()
    if session and (session.users or toolset.is_running) and session.loop.is_running() and not is_inherited:
        return session
    loop = _connected_on(toolset.client)
    if is_inherited or (loop and not loop.is_running() and not loop.is_closed()):
        _abandon_connection(toolset)
        session = loop = None
    if not (loop and loop.is_running()):
        loop = asyncio.get_running_loop()
        loop = _sessions_loop(os.getpid()) if isinstance(loop, LastingLoop) else loop
    if session is None or session.loop is not loop:
        session = _sessions[toolset.client] = _Session(loop)
    return session


def _abandon_connection(toolset: Any) -> None:
    """Give the toolset a new client. The old connection is a parent process's, or on a loop that has stopped."""
    from fastmcp.client.transports import StdioTransport

    toolset.client = toolset.client.new()
    if isinstance(it := toolset.client.transport, StdioTransport):  # It keeps the connection, and is not copied.
        StdioTransport.__init__(it, it.command, it.args, it.env, it.cwd, it.keep_alive, it.log_file)


@functools.cache
def _sessions_loop(process: int) -> asyncio.AbstractEventLoop:
    """Return the loop of blocking calls' sessions. Their servers are stopped when the process exits."""
    loop = background_loop("mcp")

    @atexit.register
    def stop_servers() -> None:
        if os.getpid() == process:
            cancel_tasks(loop, _WAIT_AT_EXIT_SECONDS)

    return loop


def _name_of(toolset: Any) -> str:
    """Name a server by its id, its host or its program. Its other arguments and its URL's path can be secrets."""
    transport = toolset.client.transport
    if url := getattr(transport, "url", None):
        host = urlsplit(str(url)).netloc.rpartition("@")[2]
        return f"at {host}" if toolset.id in (None, urlsplit(str(url)).hostname) else f"{toolset.id!r} at {host}"
    if toolset.id is None and (command := getattr(transport, "command", None)):
        files = (it for it in transport.args if os.path.isfile(os.path.join(transport.cwd or "", it)))
        return repr(" ".join(Path(it).name for it in (command, *files)))
    return repr(toolset.id or type(transport).__name__)


# FastMCP and the SDK have no public way to ask these things. tests/metering/test_mcp_sessions.py rests on each.


def _connected_on(client: Any) -> asyncio.AbstractEventLoop | None:
    """Return the event loop of a client's session, or of the server process that it keeps between sessions."""
    task = getattr(getattr(client, "_session_state", None), "session_task", None)
    task = task or getattr(client.transport, "_connect_task", None)
    return task.get_loop() if task else None


def _has_handlers(client: Any) -> bool:
    """Whether a client's server can ask it for sampling or elicitation."""
    options = getattr(client, "_session_kwargs", {})
    return bool(options.get("sampling_callback") or options.get("elicitation_callback"))


def _has_closed(client: Any) -> bool:
    """Whether a client's connection has closed. A ping would cost a round trip, and the protocol has dropped it."""
    return not client.is_connected() or getattr(getattr(client.session, "_dispatcher", None), "_closed", False)


def _forget_the_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):  # Another of the parent's threads may have held it.
    os.register_at_fork(after_in_child=_forget_the_lock)
