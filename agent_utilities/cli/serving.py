"""`serve`."""

import asyncio
import gc
import logging
import socket
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn

from agent_utilities.cli import exporting
from agent_utilities.cli.caps import Flags
from agent_utilities.cli.common import store_path
from agent_utilities.cli.origin import first_time
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.arguments import Order
from agent_utilities.orchestration.engine import Execution, open_ledger
from agent_utilities.orchestration.host import Host
from agent_utilities.orchestration.sync import run_blocking
from agent_utilities.service.access import Access, is_loopback
from agent_utilities.service.app import Service
from agent_utilities.service.capacity import Capacity
from agent_utilities.store.schema import as_callers_mistake, open_store
from agent_utilities.targets.setup import Setup

_SECONDS_TO_FINISH = 5
_SECONDS_TO_STORE = 2


def serve(
    target: str,
    flags: Flags,
    store: str | None,
    address: tuple[str, int],
    access: Access,
    capacity: Capacity,
    max_body_bytes: int,
) -> None:
    if not (is_loopback(address[0]) or access.token or access.behind_auth):
        raise ConfigurationError(
            f"On {address[0]!r}, anyone who can reach the port could spend your money. Set AGENT_UTILITIES_TOKEN, or "
            "give --behind-auth if something in front authenticates."
        )
    (setup, origin), path = first_time(target, flags), store_path(store)
    service = Service(setup, path, origin, is_shared=store is None)
    app = service.app(access, capacity, max_body_bytes)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH + _SECONDS_TO_STORE,
    )

    async def check_and_serve() -> None:
        await _check(setup, path)
        _tune_for_many_runs()
        with _listening(*address) as listener, exporting.telemetry():
            host = f"[{address[0]}]" if ":" in address[0] else address[0]
            print(f"Serving {target} at http://{host}:{listener.getsockname()[1]}. Runs go to {path}.", file=sys.stderr)
            await _Server(config, capacity).serve([listener])

    run_blocking(check_and_serve())


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, capacity: Capacity) -> None:
        super().__init__(config)
        self._capacity, self._loop = capacity, asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Runs get a moment to finish, which a second signal cuts short. The rest are cancelled, and stored.

        Uvicorn's own handler would end the process by the same signal, before the last spans were sent.
        """
        seconds, self.should_exit = 0 if self.should_exit else _SECONDS_TO_FINISH, True
        self._loop.call_soon_threadsafe(self._capacity.drain)
        self._loop.call_soon_threadsafe(self._loop.call_later, seconds, self._capacity.closing.set)


async def _check(setup: Setup[Any, Any], store: Path) -> None:
    """Fail now on what would fail every request: a missing key, an unpriced model, a store that will not do."""
    order = Order.checked(
        setup.graph, "", setup.budget, setup.guards, setup.deps, None, setup.prices, setup.gateway, None, None, None
    )
    await Execution(order, open_ledger(setup.budget or ExecutionBudget()), None, Host()).prepare()
    with as_callers_mistake(store):
        open_store(store, "create").close()


def _tune_for_many_runs() -> None:
    gc.freeze()  # Each full collection would go through all that was imported, and hold every deadline up.
    sys.setswitchinterval(0.0005)  # The store's thread needs the interpreter back from a busy loop after every row.


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigurationError(f"Cannot listen on {host}, port {port}: {reason}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each small answer waits 40 ms for an ACK.
    return listener
