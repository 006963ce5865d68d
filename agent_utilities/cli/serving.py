"""The work of the `serve` command."""

import asyncio
import logging
import os
import re
import socket
import sys
from collections.abc import Collection
from types import FrameType

import uvicorn

from agent_utilities.budget.threads import run_blocking
from agent_utilities.cli import otel
from agent_utilities.cli.caps import Flags
from agent_utilities.cli.common import store_address
from agent_utilities.cli.origin import for_new_run
from agent_utilities.cli.process import tune_for_many_runs
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.settings import ANY_TENANT
from agent_utilities.quota import sql as quotas
from agent_utilities.service.access import Access, is_loopback
from agent_utilities.service.app import app_of
from agent_utilities.service.capacity import Capacity
from agent_utilities.service.connections import Connection
from agent_utilities.service.launch import workers_for
from agent_utilities.service.runs import Service
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.targets.setup import check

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
    temporal: str | None,
    queue: str | None,
) -> None:
    """Check a target, and serve it over HTTP until a signal stops the server."""
    if not (is_loopback(address[0]) or access.token or access.tenants is not None or access.behind_auth):
        raise ConfigurationError(
            f"On {address[0]!r}, anyone who can reach the port could spend your money. Set AGENT_UTILITIES_TOKEN, or "
            "give --behind-auth if something in front authenticates."
        )
    (found, origin), path = for_new_run(target, flags), store_address(store)
    workers = workers_for(found, temporal, queue)
    app = app_of(Service(found, path, origin, access, capacity, max_body_bytes, workers))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    config = uvicorn.Config(
        app,
        http=Connection,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH + _SECONDS_TO_STORE,
    )

    async def check_and_serve() -> None:
        await check(found.setup, path)
        if workers:
            await workers.client(path, origin)
        _warn_of_missing_quotas(access.named_tenants, path)
        tune_for_many_runs()
        with _listening(*address) as listener, otel.telemetry():
            host = f"[{address[0]}]" if ":" in address[0] else address[0]
            print(f"Serving {target} at http://{host}:{listener.getsockname()[1]}. Runs go to {path}.", file=sys.stderr)
            await _Server(config, capacity).serve([listener])

    run_blocking(check_and_serve())


def tenants_of(pairs: list[str] | None) -> dict[str, list[str]] | None:
    """Parse `TENANT=TOKEN` pairs into each tenant's tokens. Return None if the server is to have no tenants."""
    if not pairs and "AGENT_UTILITIES_TENANT_TOKENS" not in os.environ:  # An empty one must not open the server.
        return None
    tenants: dict[str, list[str]] = {}
    listed = re.findall(r"[^\s,;\ufeff]+", " ".join(pairs or ()))
    for number, (tenant, _, token) in enumerate((it.partition("=") for it in listed), 1):
        if not token.strip("="):
            raise ConfigurationError(f"Tenant token {number} is not of the form TENANT=TOKEN.")
        tenants.setdefault(tenant, []).append(token)
    return tenants


class _Server(uvicorn.Server):
    """A uvicorn server that drains its runs when it is told to stop."""

    def __init__(self, config: uvicorn.Config, capacity: Capacity) -> None:
        super().__init__(config)
        self._capacity, self._loop = capacity, asyncio.get_running_loop()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await self._capacity.wait_until_idle()  # Runs in the background have no connection for uvicorn to wait for.

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to shut down.

        Runs get a moment to finish, which a second signal cuts short. The rest are cancelled, and stored.

        Uvicorn's own handler would end the process by the same signal, before the last spans were sent.
        """
        seconds, self.should_exit = 0 if self.should_exit else _SECONDS_TO_FINISH, True
        self._loop.call_soon_threadsafe(self._capacity.drain)
        self._loop.call_soon_threadsafe(self._loop.call_later, seconds, self._capacity.closing.set)


def _warn_of_missing_quotas(tenants: Collection[str], store: Address) -> None:
    """Warn of tenants that have no quota. It does not fail: one tenant is no reason to keep the others waiting."""
    with in_transaction(store, "read") as database:
        known = {it.tenant for it in quotas.read(database)} if tenants else set()
    if ANY_TENANT not in known and (missing := set(tenants) - known):
        print(
            f"These tenants have no quota, so their runs will be refused: {', '.join(sorted(missing))}.",
            file=sys.stderr,
        )


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigurationError(f"Cannot listen on {host}, port {port}: {reason}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each small answer waits 40 ms for an ACK.
    return listener
