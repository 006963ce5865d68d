"""Which runs of a store are a server's. Other graphs can share the store, and theirs are not for its callers."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from fastapi import HTTPException

from agent_utilities.budget.threads import call
from agent_utilities.models.errors import ConfigurationError, NoStore, UnknownRun
from agent_utilities.models.text import as_text, digest
from agent_utilities.orchestration.conversations import load_conversation
from agent_utilities.orchestration.listing import ListedRun, find_runs
from agent_utilities.orchestration.request import as_graph
from agent_utilities.service.launch import store_errors
from agent_utilities.store.history import opening_of
from agent_utilities.store.journal import Opening
from agent_utilities.store.sql import runs
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.database import Database
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.sql.runs import RunRow
from agent_utilities.store.sql.search import RunFilter
from agent_utilities.store.writer import wait_for_endings
from agent_utilities.targets.loading import NO_NAMES, Origin, Target


@dataclass(frozen=True)
class Owner:
    """One tenant, or the callers with none, of one server's graph. It can reach no other runs than its own."""

    store: Address
    tenant: str | None
    target: Target
    origin: Origin | None

    async def find(self, run_id: str) -> RunRow:
        """Return a run's row, or raise a 404, as for another tenant's or graph's run too."""
        with store_errors(), suppress(NoStore):
            if row := await call(self._find, run_id):
                return cast(RunRow, row)
        raise no_such_run(run_id)

    async def list_runs(self, wanted: RunFilter, limit: int, before: str | None) -> list[ListedRun]:
        with store_errors(), suppress(NoStore):
            return [run for _, run in await call(find_runs, self.store, wanted, limit, before, self._owns)]
        return []

    async def check_conversation(self, id: str | None) -> None:
        """Raise a 409 for another graph's conversation. The store keys it by a name, which files can have in common."""
        if id is None or self.target.has_own_name or self.origin is None:
            return
        with store_errors():
            for turn in await load_conversation(
                self.target.setup.graph, id, store=self.store, tenant=self.tenant, limit=1
            ):
                if not await call(self._find, turn.run_id):
                    raise HTTPException(409, "Another graph of the same default name has a conversation of that id.")

    def signed(self, name: str | None) -> str | None:
        """Return who the audit log is to say made a decision. No caller can leave its tenant out of that."""
        return " ".join(filter(None, [self.tenant and f"tenant:{self.tenant}", name])) or None

    def _find(self, run_id: str) -> RunRow | None:
        wait_for_endings(self.store)
        with in_transaction(self.store, "read") as database:
            for id in dict.fromkeys(map(as_text, (own_id(self.tenant, run_id), run_id))):
                with suppress(UnknownRun):
                    if self._owns(database, row := runs.row(database, id)):
                        return row
        return None

    def _owns(self, database: Database, row: RunRow) -> bool:
        if row.tenant != self.tenant:
            return False
        if self.target.has_own_name and row.graph == self.target.name:
            return True
        # An operator who resumes one of its runs may know the graph by another name or path.
        ids = dict.fromkeys([row.id, row.root_id])
        return any(_is_of(opening_of(database, id), self.target, self.origin) for id in ids)


def require_identity(target: Target) -> None:
    """Raise `ConfigurationError` for a graph that has neither a name nor a path by which to know its stored runs."""
    if target.reference is None and target.name in NO_NAMES:
        raise ConfigurationError(
            "A server knows its stored runs and chats by the graph's name. This one has none, so its callers could "
            "reach those of any other such graph. Give it one: name= on the Agent or the AgentGraph, or a def in "
            "place of a lambda."
        )


def no_such_run(run_id: str) -> HTTPException:
    return HTTPException(404, f"There is no run {run_id!r:.200}.")


def own_id(tenant: str | None, run_id: str | None) -> str | None:
    """Prefix a run's id with its tenant, so that no tenant can take an id from another, or learn that it is taken."""
    if not (tenant and run_id):
        return run_id
    # With a colon, one tenant's name could begin another's id. With a slash, no route would match.
    is_plain = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.@+|-]*", tenant)
    prefix = tenant if is_plain else f"_{digest(tenant)[:32]}"
    return f"{prefix}:{run_id.removeprefix(f'{prefix}:')}"


def _is_of(run: Opening, target: Target, origin: Origin | None) -> bool:
    is_same_path = _path_of(run.origin) == _path_of(origin) if run.origin and origin else None
    if run.name in NO_NAMES:  # Only its path says whose it is. Its file may have been given a name since.
        if not is_same_path:
            return False
    elif run.name != target.name:
        return False
    elif target.has_own_name:  # From any folder, so that replicas and later releases serve the same runs.
        return True
    return is_same_path is not False and run.workers.keys() <= as_graph(target.setup.graph, "").team.keys()


def _path_of(origin: Origin) -> str:
    return str(os.path.normpath(os.path.join(origin["folder"], os.path.expanduser(origin["target"]))))
