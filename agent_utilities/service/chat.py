"""Chats with a browser: each turn is a background run, and the store has the history."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fastapi import HTTPException, Request, Response

from agent_utilities.background.following import follow_run
from agent_utilities.background.starting import start_with
from agent_utilities.models.labels import checked_conversation_id
from agent_utilities.models.settings import checked_line, checked_tenant
from agent_utilities.models.text import digest
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.engine import Runnable
from agent_utilities.orchestration.request import RunOptions
from agent_utilities.service.access import allow_only_answers
from agent_utilities.service.front_ends import ChatRequest, FrontEnd, Protocol, Vercel, checked_chat_id, read_chat
from agent_utilities.service.launch import Launch
from agent_utilities.service.ownership import Owner, no_such_run, require_identity
from agent_utilities.service.responses import event_stream
from agent_utilities.store.sql.address import Location, address_of
from agent_utilities.store.sql.search import RunFilter
from agent_utilities.targets.loading import as_target
from agent_utilities.targets.setup import Setup

_MOST_USER_BYTES = 255


async def chat_response(
    request: Request,
    target: Setup[Any, Any] | Runnable[Any, Any],
    *,
    store: Location,
    protocol: Protocol,
    user: str | None,
    tenant: str | None = None,
    deps: Any = None,
    labels: Mapping[str, str] | None = None,
    user_decides: bool = False,
    max_body_bytes: int = 1_000_000,
) -> Response:
    """Answer a request of the Vercel AI SDK or of AG-UI with a turn of its chat, which runs in the background.

    `user` is who your route has found the caller to be, and keeps their chats from others'. With None, anyone who
    knows a chat's id can go on with it. `deps` takes the place of the `Setup`'s own. The user can answer questions and
    refuse, and makes other decisions only with `user_decides`. A request that is refused raises an `HTTPException`.
    """
    chats = replace(_chats_of(target, store, tenant, user), labels=labels, user_decides=user_decides)
    asked = await read_chat(request, protocol, max_body_bytes)

    async def start(launch: Launch) -> str:
        if deps is not None:
            launch = replace(launch, setup=replace(launch.setup, deps=deps))
        with launch.refusals():
            run_id = await start_with(launch.run, RunOptions())
        assert run_id is not None
        return run_id

    return chats.response(asked.front_end, await chats.run_for(asked, start), None)


async def rejoin_chat(
    chat_id: str,
    target: Setup[Any, Any] | Runnable[Any, Any],
    *,
    store: Location,
    user: str | None,
    tenant: str | None = None,
) -> Response:
    """Answer the Vercel AI SDK's `resumeStream` with the turn that is running, from its start, or else with a 204."""
    return await _chats_of(target, store, tenant, user).rejoin(chat_id, None)


@dataclass(frozen=True)
class Chats:
    """One caller's chats with one graph."""

    owner: Owner
    user: str | None = None
    labels: Mapping[str, str] | None = None
    user_decides: bool = False

    async def run_for(self, asked: ChatRequest, start: Callable[[Launch], Awaitable[str]]) -> str:
        """Start a request's run and return its id, or return that of the run which the same request started before.

        The id is made from the request, so the store refuses a second run, whichever process is asked for it.
        """
        owner, conversation_id = self.owner, self._conversation_id(asked.chat_id)
        run_id = asked.key and digest([owner.tenant, owner.target.name, conversation_id, asked.key])[:32]
        try:
            return await start(await self._launch_of(asked, conversation_id, run_id))
        except HTTPException as refusal:
            if run_id and refusal.status_code == 409:
                with suppress(HTTPException):
                    if (first := await owner.find(run_id)).conversation_id == conversation_id:
                        return first.id
            raise

    async def _launch_of(self, asked: ChatRequest, conversation_id: str | None, run_id: str | None) -> Launch:
        """Return the run for a request: a new turn, or the resume of one of that chat's own."""
        owner, setup = self.owner, self.owner.target.setup
        budget = setup.budget or ExecutionBudget()
        launch = Launch(setup, owner.store, budget, {"labels": self.labels}, is_for_a_browser=True)
        if asked.resume is None:
            await owner.check_conversation(conversation_id)
            arguments = launch.arguments | {
                "tenant": owner.tenant,
                "conversation_id": conversation_id,
                "run_id": run_id,
            }
            return replace(launch, query=asked.query, arguments=arguments)
        run = await owner.find(asked.resume.run_id)
        if run.conversation_id != conversation_id:
            raise no_such_run(asked.resume.run_id)
        if not self.user_decides:
            allow_only_answers(asked.resume.decisions, "the server lets its callers decide")
        arguments = launch.arguments | {"decisions": asked.resume.decisions, "decided_by": owner.signed(self.user)}
        return replace(launch, resumes=run.id, arguments=arguments | {"new_run_id": run_id})

    def response(self, front_end: FrontEnd, run_id: str, closing: asyncio.Event | None) -> Response:
        """Return the response that tells a front end of a run, from its start."""
        events = (event async for _, event in follow_run(run_id, store=self.owner.store))
        frames = front_end.frames(run_id, events)
        return event_stream(frames, closing, front_end.headers, front_end.cut_off(run_id), run_id)

    async def rejoin(self, chat_id: str, closing: asyncio.Event | None) -> Response:
        """Return the response for the latest turn of a chat that is running, or a 204."""
        try:
            conversation_id = self._conversation_id(checked_chat_id(chat_id))
        except ValueError as error:
            raise HTTPException(422, f"The chat's id is refused: {error}.") from None
        running = await self.owner.list_runs(RunFilter(conversation_id, "running"), 1, None)
        return self.response(Vercel(), running[0].run_id, closing) if running else Response(status_code=204)

    def _conversation_id(self, chat_id: str) -> str | None:
        return checked_conversation_id(chat_id if self.user is None else f"{self.user}:{chat_id}")


def _chats_of(target: Any, store: Location, tenant: str | None, user: str | None) -> Chats:
    owner = Owner(address_of(store), None if tenant is None else checked_tenant(tenant), as_target(target), None)
    require_identity(owner.target)
    return Chats(owner, None if user is None else checked_line("user", user, _MOST_USER_BYTES))
