"""`create_app`, and the service's routes."""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response

from agent_utilities.budget.threads import call
from agent_utilities.models.errors import ConfigurationError, NoStore, StoreUnreachable, UnknownRun
from agent_utilities.models.result import GraphResult
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.engine import Runnable, run_with
from agent_utilities.orchestration.loading import load_run
from agent_utilities.orchestration.request import RunOptions
from agent_utilities.resume.api import resume_with
from agent_utilities.service.access import Access, Tenants
from agent_utilities.service.bodies import Body, Invocation, Resumption
from agent_utilities.service.capacity import Capacity
from agent_utilities.service.exchange import Exchange, ServerSettings, as_response, store_is_down
from agent_utilities.service.ownership import is_served
from agent_utilities.store.sql.address import Address, Location, address_of
from agent_utilities.targets.loading import Origin, Target, as_target
from agent_utilities.targets.setup import Setup


def create_app(
    target: Setup[Any, Any] | Runnable[Any, Any] | str | os.PathLike[str],
    *,
    store: Location | None = None,
    token: str | None = None,
    tenants: Tenants | None = None,
    tenants_decide: bool = False,
    behind_auth: bool = False,
    allowed_origins: Collection[str] = (),
    max_runs: int = 256,
    max_queued: int = 256,
    max_body_bytes: int = 1_000_000,
) -> FastAPI:
    """Serve a graph. The budget of its `Setup` or graph file is the most that a request can have.

    Without a `token` it answers only callers on this machine, unless `behind_auth` says that something in front
    authenticates them. Web pages are refused, except those of `allowed_origins`.

    `tenants` takes the place of `token`. It maps each tenant to its tokens, or is a function from a token to its tenant
    or None. A caller's runs draw on that tenant's quota, and no other caller can see them. A tenant can approve
    its own run's actions, or settle its ambiguous writes, only with `tenants_decide`.
    """
    found = as_target(target)
    service = Service(found, None if store is None else address_of(store), found.origin({}))
    access = Access(token, tenants, behind_auth, allowed_origins, tenants_decide=tenants_decide)
    return service.app(access, Capacity(max_runs, max_queued), max_body_bytes)


class Service:
    """Runs, resumes and reads one target's runs for HTTP callers."""

    def __init__(self, target: Target, store: Address | None, origin: Origin | None) -> None:
        if target.setup.audit and store is None:
            raise ConfigurationError("The audit log is kept in the store, so audit= needs store= too.")
        self._target, self._setup, self._store, self._origin = target, target.setup, store, origin

    def app(self, access: Access, capacity: Capacity, max_body_bytes: int) -> FastAPI:
        """Build the FastAPI app with the service's routes."""
        if access.tenants is not None and self._store is None:
            raise ConfigurationError("Quotas are kept in the store, so tenants= needs store= too.")
        settings = ServerSettings(self._setup.budget or ExecutionBudget(), capacity, max_body_bytes, self._origin)
        app = FastAPI(
            title="agent-utilities",
            version=version("agent-utilities"),
            docs_url=None,  # These pages load their scripts from elsewhere.
            redoc_url=None,
            telemetry={"operation_spans": False, "exclude": lambda scope: scope["path"].endswith("/ping")},
        )
        guarded = APIRouter(dependencies=[Depends(access.check)])

        @app.get("/ping")
        async def ping() -> dict[str, str | int]:
            """The health check of AgentCore Runtime."""
            # The platform ends a session once this time is older than its idle timeout.
            active_at = time.time() if capacity.taken else capacity.idle_since
            return {"status": "HealthyBusy" if capacity.taken else "Healthy", "time_of_last_update": int(active_at)}

        @guarded.post("/invocations", response_model=GraphResult, openapi_extra=_takes(Invocation))
        async def invoke(request: Request) -> Response:
            """Run the graph. Every outcome is a 200."""
            return Exchange(
                request, settings, Invocation, partial(self._run, request.state.tenant), status_of_a_mistake=500
            )

        @guarded.get("/runs/{run_id}", response_model=GraphResult)
        async def read(run_id: str, request: Request) -> Response:
            """A stored run's result, or how far it has come."""
            return as_response(await self._read(request.state.tenant, run_id))

        @guarded.post("/runs/{run_id}/resume", response_model=GraphResult, openapi_extra=_takes(Resumption))
        async def resume(run_id: str, request: Request) -> Response:
            """Go on with a stored run, as a new run."""
            start = partial(self._resume, access, request.state.tenant, run_id)
            return Exchange(request, settings, Resumption, start, status_of_a_mistake=422)

        app.include_router(guarded)
        return app

    async def _run(
        self, tenant: str | None, body: Invocation, budget: ExecutionBudget, options: RunOptions
    ) -> GraphResult[Any]:
        arguments: dict[str, Any] = self._setup.options | {"budget": budget, "run_id": _own_id(tenant, body.run_id)}
        return await run_with(
            options, self._setup.graph, as_text(body.prompt), store=self._store, tenant=tenant, **arguments
        )

    async def _resume(
        self,
        access: Access,
        tenant: str | None,
        run_id: str,
        body: Resumption,
        budget: ExecutionBudget,
        options: RunOptions,
    ) -> GraphResult[Any]:
        store, run_id = await self._find(tenant, run_id)
        access.check_decisions(body.decisions)
        arguments: dict[str, Any] = self._setup.options | {
            "budget": budget,
            "new_run_id": _own_id(tenant, body.run_id),
            "reason": body.reason,
        }
        return await resume_with(options, self._setup.graph, run_id, store=store, decisions=body.decisions, **arguments)

    async def _read(self, tenant: str | None, run_id: str) -> GraphResult[Any]:
        try:
            store, stored_id = await self._find(tenant, run_id)
            return await load_run(stored_id, store=store)
        except UnknownRun:  # It was deleted just now.
            raise _no_such_run(run_id) from None
        except StoreUnreachable as error:
            raise store_is_down(error) from None

    async def _find(self, tenant: str | None, run_id: str) -> tuple[Address, str]:
        """Return a run's store and its id there, or raise a 404, as for another tenant's or graph's run too."""
        if self._store is None:
            raise HTTPException(404, "This server keeps no runs, since it has no store.")
        for id in dict.fromkeys(map(as_text, (_own_id(tenant, run_id), run_id))):
            with suppress(UnknownRun, NoStore):
                if await call(is_served, self._store, id, tenant, self._target, self._origin):
                    return self._store, id
        raise _no_such_run(run_id)


def _own_id(tenant: str | None, run_id: str | None) -> str | None:
    """Prefix a run's id with its tenant, so that no tenant can take an id from another, or learn that it is taken."""
    return f"{tenant}:{run_id.removeprefix(f'{tenant}:')}" if tenant and run_id else run_id


def _no_such_run(run_id: str) -> HTTPException:
    return HTTPException(404, f"There is no run {run_id!r:.200}.")


def _takes(model: type[Body]) -> dict[str, Any]:
    """Return the OpenAPI entry for a request's body.

    The body is read by hand, to bound it, so FastAPI does not know its schema.
    """
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    del schema["$defs"]  # The result has a budget too.
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
