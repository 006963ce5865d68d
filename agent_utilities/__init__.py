"""Run a planner and its specialist agents under a budget that the run cannot pass."""

from agent_utilities.gateway.credentials import Credential
from agent_utilities.gateway.definition import Gateway
from agent_utilities.gateway.retries import Retry
from agent_utilities.gateway.scopes import UrlScope
from agent_utilities.gateway.ssh_scopes import SshScope
from agent_utilities.graph.definition import AgentGraph, Specialist, Worker
from agent_utilities.models.errors import (
    AlreadyResumed,
    AmbiguousWrite,
    ApprovalRefused,
    BudgetExceeded,
    ConfigurationError,
    GatewayError,
    ScopeDenied,
)
from agent_utilities.models.external import ApprovalRequest
from agent_utilities.models.handoff import Handoff
from agent_utilities.models.plan import Plan, Step, StepContext, Verdict
from agent_utilities.models.result import GraphResult, RunFailed
from agent_utilities.models.usage import ExecutionBudget, Price, Usage
from agent_utilities.orchestration.current import current_run
from agent_utilities.orchestration.engine import run_graph
from agent_utilities.orchestration.loading import load_run
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.resume import resume_graph
from agent_utilities.orchestration.sync import load_run_sync, resume_graph_sync, run_graph_sync
from agent_utilities.orchestration.toolset import gateway_tools
from agent_utilities.store.definition import Audit

__all__ = [
    "AgentGraph",
    "AlreadyResumed",
    "AmbiguousWrite",
    "ApprovalRefused",
    "ApprovalRequest",
    "Audit",
    "BudgetExceeded",
    "ConfigurationError",
    "Credential",
    "ExecutionBudget",
    "Gateway",
    "GatewayError",
    "GraphResult",
    "Handoff",
    "LoopGuards",
    "Plan",
    "Price",
    "Retry",
    "RunFailed",
    "ScopeDenied",
    "Specialist",
    "SshScope",
    "Step",
    "StepContext",
    "UrlScope",
    "Usage",
    "Verdict",
    "Worker",
    "current_run",
    "gateway_tools",
    "load_run",
    "load_run_sync",
    "resume_graph",
    "resume_graph_sync",
    "run_graph",
    "run_graph_sync",
]
