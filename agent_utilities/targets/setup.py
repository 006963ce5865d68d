"""A graph, with what it is run with."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Generic

from agent_utilities.audit.log import Audit
from agent_utilities.budget.threads import call
from agent_utilities.gateway.definition import Gateway
from agent_utilities.models.plan import DepsT
from agent_utilities.models.result import OutputT
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.orchestration.engine import Runnable, prepare
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.request import RunOptions, RunRequest, as_graph, checked_prices, require
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.opening import prepare_store


@dataclass(frozen=True)
class Setup(Generic[DepsT, OutputT]):
    """A graph and the arguments to run it with. A graph file loads as one, and a command or a server takes one."""

    graph: Runnable[DepsT, OutputT]
    _: KW_ONLY
    budget: ExecutionBudget | None = None
    guards: LoopGuards | None = None
    deps: DepsT | None = None
    prices: Mapping[str, Price] | None = None
    gateway: Gateway | None = None
    audit: Audit | None = None

    def __post_init__(self) -> None:
        as_graph(self.graph, "")
        for name, kind in (("budget", ExecutionBudget), ("guards", LoopGuards), ("gateway", Gateway), ("audit", Audit)):
            require(name, getattr(self, name), kind)
        checked_prices(self.prices)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments to run the graph with, as in `run_graph(setup.graph, query, **setup.options)`."""
        return {it.name: getattr(self, it.name) for it in fields(self) if it.name != "graph"}


async def check(setup: Setup[Any, Any], store: Address) -> None:
    """Fail now on what would fail every run: a missing key, an unpriced model, a store that will not do."""
    await prepare(RunRequest.checked(setup.graph, "", **setup.options | {"audit": None}), RunOptions())
    await call(prepare_store, store)
