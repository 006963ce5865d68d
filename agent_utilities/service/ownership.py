"""Which runs of a store are a server's. Other graphs can share the store, and theirs are not for its callers."""

import os

from agent_utilities.orchestration.request import as_graph
from agent_utilities.store.history import load_opening
from agent_utilities.store.journal import Opening
from agent_utilities.store.sql.address import Address
from agent_utilities.targets.loading import NO_NAMES, Origin, Target


def is_served(store: Address, run_id: str, tenant: str | None, target: Target, origin: Origin | None) -> bool:
    """Whether a stored run belongs to this tenant and this server's graph.

    It reads the disk, so call it in a thread.
    """
    row, opening = load_opening(store, run_id)
    if row.tenant != tenant:
        return False
    # An operator who resumes one of its runs may know the graph by another name or path.
    return _is_of(opening, target, origin) or (
        row.root_id != row.id and _is_of(load_opening(store, row.root_id)[1], target, origin)
    )


def _is_of(run: Opening, target: Target, origin: Origin | None) -> bool:
    is_same_path = _path_of(run.origin) == _path_of(origin) if run.origin and origin else None
    if run.name != target.name:
        if not (run.name in NO_NAMES and is_same_path):  # Its file may have been given a name since.
            return False
    elif target.has_own_name:  # From any folder, so that replicas and later releases serve the same runs.
        return True
    return is_same_path is not False and run.workers.keys() <= as_graph(target.setup.graph, "").team.keys()


def _path_of(origin: Origin) -> str:
    return str(os.path.normpath(os.path.join(origin["folder"], os.path.expanduser(origin["target"]))))
