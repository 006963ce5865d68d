"""`create_app`, and the service's routes."""

import os
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from agent_utilities.background.starting import finish_background_runs
from agent_utilities.models.result import GraphResult
from agent_utilities.models.settings import MOST_PROBLEMS
from agent_utilities.orchestration.engine import Runnable
from agent_utilities.service.access import Access, Tenants
from agent_utilities.service.bodies import Body, Invocation, Listing, PageSize, Resumption
from agent_utilities.service.capacity import Capacity
from agent_utilities.service.exchange import Exchange
from agent_utilities.service.front_ends import Protocol
from agent_utilities.service.launch import workers_for
from agent_utilities.service.responses import RunPage, Started, TurnPage, as_response
from agent_utilities.service.runs import Service
from agent_utilities.store.sql.address import Location, address_of
from agent_utilities.targets.loading import as_target
from agent_utilities.targets.setup import Setup

if TYPE_CHECKING:
    from agent_utilities.temporal.connection import Temporal

_STARTED: dict[int | str, dict[str, Any]] = {202: {"model": Started, "description": "It goes on in the background."}}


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
    temporal: "Temporal | None" = None,
    queue: str | None = None,
) -> FastAPI:
    """Serve a graph. The budget of its `Setup` or graph file is the most that a request can have.

    Without a `token` it answers only callers on this machine, unless `behind_auth` says that something in front
    authenticates them. Web pages are refused, except those of `allowed_origins`.

    `tenants` takes the place of `token`. It maps each tenant to its tokens, or is a function from a token to its tenant
    or None. A caller's runs draw on that tenant's quota, and no other caller can see them. A tenant can approve
    its own run's actions, or settle its ambiguous writes, only with `tenants_decide`.

    With `temporal`, which is an address or a client, background runs go to the workers on `queue`.
    """
    found, address = as_target(target), None if store is None else address_of(store)
    access = Access(token, tenants, behind_auth, allowed_origins, tenants_decide=tenants_decide)
    capacity, workers = Capacity(max_runs, max_queued), workers_for(found, temporal, queue)
    return app_of(Service(found, address, found.origin({}), access, capacity, max_body_bytes, workers))


def app_of(service: Service) -> FastAPI:
    """Build the FastAPI app with a service's routes."""
    app = FastAPI(
        title="agent-utilities",
        version=version("agent-utilities"),
        docs_url=None,  # These pages load their scripts from elsewhere.
        redoc_url=None,
        lifespan=_lifespan,
        exception_handlers={RequestValidationError: _refuse},
        telemetry={"operation_spans": False, "exclude": lambda scope: scope["path"].endswith("/ping")},
    )
    guarded, settings = APIRouter(dependencies=[Depends(service.access.check)]), service.settings
    capacity = settings.capacity

    @app.get("/ping")
    async def ping() -> dict[str, str | int]:
        """The health check of AgentCore Runtime."""
        # The platform ends a session once this time is older than its idle timeout.
        active_at = time.time() if capacity.taken else capacity.idle_since
        return {"status": "HealthyBusy" if capacity.taken else "Healthy", "time_of_last_update": int(active_at)}

    @guarded.post("/invocations", response_model=GraphResult, responses=_STARTED, openapi_extra=_takes(Invocation))
    async def invoke(request: Request) -> Response:
        """Run the graph. Every outcome is a 200."""
        return Exchange(request, settings, Invocation, partial(service.new_run, request.state.tenant))

    @guarded.get("/runs", response_model=RunPage)
    async def list_runs(request: Request, listing: Annotated[Listing, Query()]) -> Response:
        """The caller's runs, the newest first."""
        return as_response(await service.list_runs(request.state.tenant, listing))

    @guarded.get("/runs/{run_id}", response_model=GraphResult)
    async def read(run_id: str, request: Request) -> Response:
        """A stored run's result, or how far it has come."""
        return as_response(await service.read(request.state.tenant, run_id))

    @guarded.get("/runs/{run_id}/events")
    async def events(
        run_id: str, request: Request, last_event_id: Annotated[int, Header(ge=0, lt=10**18)] = 0
    ) -> Response:
        """A background run's events, as server-sent events with ids. It is a 204 if the last has been read."""
        return await service.events(request.state.tenant, run_id, last_event_id)

    @guarded.post("/runs/{run_id}/cancel", response_model=GraphResult)
    async def cancel(run_id: str, request: Request) -> Response:
        """Stop a run, and answer with its result."""
        return as_response(await service.cancel(request.state.tenant, run_id))

    @guarded.post(
        "/runs/{run_id}/resume", response_model=GraphResult, responses=_STARTED, openapi_extra=_takes(Resumption)
    )
    async def resume(run_id: str, request: Request) -> Response:
        """Go on with a stored run, as a new run."""
        return Exchange(request, settings, Resumption, partial(service.resumption, request.state.tenant, run_id))

    @guarded.get("/conversations/{conversation_id:path}", response_model=TurnPage)
    async def conversation(
        conversation_id: str, request: Request, limit: Annotated[PageSize, Query()] = 100
    ) -> Response:
        """The latest turns of one of the caller's conversations."""
        return as_response(await service.conversation(request.state.tenant, conversation_id, limit))

    @guarded.post("/chat/{protocol}")
    async def chat(protocol: Protocol, request: Request) -> Response:
        """A turn of a chat, in the protocol of the Vercel AI SDK or of AG-UI."""
        return await service.chat(request, protocol)

    @guarded.get("/chat/vercel/{chat_id}/stream")
    async def rejoin(chat_id: str, request: Request) -> Response:
        """The turn of a chat that is running, from its start. It is a 204 if none is."""
        return await service.chats(request.state.tenant).rejoin(chat_id, capacity.closing)

    app.include_router(guarded)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.finishes_background_runs = True  # A mounted app never gets here.
    yield
    await finish_background_runs()


async def _refuse(_: Request, error: RequestValidationError) -> Response:
    """Refuse a wrong query string or header with a sentence, as a wrong body is."""
    problems = (f"{it['loc'][-1]!s:.200}: {it['msg']}." for it in error.errors()[:MOST_PROBLEMS])
    return JSONResponse({"detail": " ".join(problems)}, 422)


def _takes(model: type[Body]) -> dict[str, Any]:
    """Return the OpenAPI entry for a request's body.

    The body is read by hand, to bound it, so FastAPI does not know its schema.
    """
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    del schema["$defs"]  # The result has a budget too.
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
