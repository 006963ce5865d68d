"""Run a planner and its specialist agents under a budget that the run cannot pass."""

from agent_utilities.graph.definition import AgentGraph, Specialist, Worker
from agent_utilities.models.errors import BudgetExceeded, ConfigurationError
from agent_utilities.models.plan import Plan, Step, StepContext, Verdict
from agent_utilities.models.result import GraphResult, RunFailed
from agent_utilities.models.usage import ExecutionBudget, Price, Usage
from agent_utilities.orchestration.current import current_run
from agent_utilities.orchestration.engine import run_graph
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.sync import run_graph_sync

__all__ = [
    "AgentGraph",
    "BudgetExceeded",
    "ConfigurationError",
    "ExecutionBudget",
    "GraphResult",
    "LoopGuards",
    "Plan",
    "Price",
    "RunFailed",
    "Specialist",
    "Step",
    "StepContext",
    "Usage",
    "Verdict",
    "Worker",
    "current_run",
    "run_graph",
    "run_graph_sync",
]
