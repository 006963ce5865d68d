"""What the service's routes do with one graph's runs, for a caller who can reach only its own."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fastapi import HTTPException, Request, Response

from agent_utilities.background.ending import cancel_run
from agent_utilities.background.following import follow_run, has_nothing_after
from agent_utilities.budget.threads import call
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.labels import checked_conversation_id, labels_in
from agent_utilities.models.result import GraphResult
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.conversations import load_conversation
from agent_utilities.orchestration.listing import checked_filter
from agent_utilities.orchestration.loading import load_run
from agent_utilities.service.access import Access
from agent_utilities.service.bodies import Invocation, Listing, Resumption
from agent_utilities.service.capacity import Capacity
from agent_utilities.service.chat import Chats
from agent_utilities.service.exchange import ServerSettings
from agent_utilities.service.front_ends import Protocol, read_chat
from agent_utilities.service.launch import Launch, Workers, start_in_background, store_errors
from agent_utilities.service.ownership import Owner, own_id, require_identity
from agent_utilities.service.responses import RunPage, TurnPage, event_stream, frame
from agent_utilities.store.sql.address import Address
from agent_utilities.targets.loading import Origin, Target


class Service:
    """Runs, resumes, finds, follows and cancels one target's runs for HTTP callers."""

    def __init__(
        self,
        target: Target,
        store: Address | None,
        origin: Origin | None,
        access: Access,
        capacity: Capacity,
        max_body_bytes: int,
        workers: Workers | None,
    ) -> None:
        if store is None:
            for given, kept, name in (
                (target.setup.audit, "The audit log is", "audit"),
                (access.tenants, "Quotas are", "tenants"),
                (workers, "Workers' runs are", "temporal"),
            ):
                if given is not None:
                    raise ConfigurationError(f"{kept} kept in the store, so {name}= needs store= too.")
        else:
            require_identity(target)
        self.access = access
        self.settings = ServerSettings(
            target.setup.budget or ExecutionBudget(), capacity, max_body_bytes, origin, workers
        )
        self._target, self._store = target, store

    async def new_run(self, tenant: str | None, body: Invocation, budget: ExecutionBudget) -> Launch:
        if body.conversation_id is not None:
            if self._store is None:
                raise HTTPException(422, "This server has no store, which a conversation needs.")
            await self._owner(tenant).check_conversation(body.conversation_id)
        arguments = {"run_id": own_id(tenant, body.run_id), "tenant": tenant, "labels": body.labels}
        arguments["conversation_id"] = body.conversation_id
        return Launch(self._target.setup, self._store, budget, arguments, query=as_text(body.prompt))

    async def resumption(self, tenant: str | None, run_id: str, body: Resumption, budget: ExecutionBudget) -> Launch:
        owner = self._owner(tenant)
        run_id = (await owner.find(run_id)).id
        self.access.check_decisions(body.decisions)
        arguments: dict[str, Any] = {
            "new_run_id": own_id(tenant, body.run_id),
            "labels": body.labels,
            "reason": body.reason,
        }
        arguments |= {"decisions": body.decisions, "decided_by": owner.signed(body.decided_by)}
        return Launch(self._target.setup, self._store, budget, arguments, resumes=run_id)

    async def read(self, tenant: str | None, run_id: str) -> GraphResult[Any]:
        owner = self._owner(tenant)
        with store_errors():
            return await load_run((await owner.find(run_id)).id, store=owner.store)

    async def cancel(self, tenant: str | None, run_id: str) -> GraphResult[Any]:
        owner = self._owner(tenant)
        with store_errors():
            return await cancel_run((await owner.find(run_id)).id, store=owner.store)

    async def events(self, tenant: str | None, run_id: str, after: int) -> Response:
        owner = self._owner(tenant)
        run_id = (await owner.find(run_id)).id
        with store_errors():
            if after and await call(has_nothing_after, owner.store, run_id, after):
                return Response(status_code=204)  # It tells a browser's EventSource not to connect again.
        frames = (frame(event, id) async for id, event in follow_run(run_id, store=owner.store, after=after))
        return event_stream(frames, self.settings.capacity.closing)

    async def list_runs(self, tenant: str | None, listing: Listing) -> RunPage:
        owner, limit = self._owner(tenant), listing.limit
        with _as_bad_requests():
            labels = labels_in(listing.label)
            wanted = checked_filter(listing.outcome, labels, tenant, self._target.name, listing.conversation_id)
        before = None if listing.before is None else (await owner.find(listing.before)).id
        found = await owner.list_runs(wanted, limit + 1, before)
        return RunPage(runs=found[:limit], next=found[limit - 1].run_id if len(found) > limit else None)

    async def conversation(self, tenant: str | None, id: str, limit: int) -> TurnPage:
        with _as_bad_requests():
            checked_conversation_id(id)
        graph, owner = self._target.setup.graph, self._owner(tenant)
        await owner.check_conversation(id)
        with store_errors():
            return TurnPage(turns=await load_conversation(graph, id, store=owner.store, tenant=tenant, limit=limit))

    async def chat(self, request: Request, protocol: Protocol) -> Response:
        settings, arrived_at = self.settings, asyncio.get_running_loop().time()
        chats = self.chats(request.state.tenant)

        async def start(launch: Launch) -> str:
            options = settings.options_for(launch, arrived_at)
            return await start_in_background(launch, options, settings.capacity, place, settings.workers)

        with ExitStack() as place:
            place.enter_context(settings.capacity.place())
            asked = await read_chat(request, protocol, settings.max_body_bytes)
            run_id = await chats.run_for(asked, start)
        return chats.response(asked.front_end, run_id, settings.capacity.closing)

    def chats(self, tenant: str | None) -> Chats:
        return Chats(self._owner(tenant), user_decides=self.access.tenants_decide)

    def _owner(self, tenant: str | None) -> Owner:
        if self._store is None:
            raise HTTPException(404, "This server keeps no runs, since it has no store.")
        return Owner(self._store, tenant, self._target, self.settings.origin)


@contextmanager
def _as_bad_requests() -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:
        raise HTTPException(422, str(error)) from None
