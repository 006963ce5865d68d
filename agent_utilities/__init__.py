"""Run a planner and its specialist agents under a budget that the run cannot pass."""

from importlib import import_module
from typing import TYPE_CHECKING

# Each name is imported when it is first used, so that the command can answer `--help` without pydantic-ai.
_HOMES = {
    "audit.log": ["Audit"],
    "background.ending": ["cancel_run"],
    "background.following": ["follow_run"],
    "background.starting": ["finish_background_runs", "start_graph", "start_resume"],
    "context": ["detached"],
    "gateway.credentials": ["Credential"],
    "gateway.definition": ["Gateway"],
    "gateway.retries": ["Retry"],
    "gateway.scopes": ["UrlScope"],
    "gateway.ssh_scopes": ["SshScope"],
    "gateway.tools": ["gateway_tools"],
    "graph.definition": ["AgentGraph", "Specialist", "Worker"],
    "models.errors": [
        "AlreadyResumed",
        "AmbiguousWrite",
        "ApprovalRefused",
        "BudgetExceeded",
        "ConfigurationError",
        "GatewayError",
        "NotWritten",
        "ReplyCut",
        "ScopeDenied",
        "UnknownRun",
    ],
    "models.external": ["ApprovalRequest"],
    "models.handoff": ["Handoff"],
    "models.plan": ["Plan", "Step", "StepContext", "Verdict"],
    "models.result": ["GraphResult", "RunFailed"],
    "models.turns": ["Turn"],
    "models.usage": ["ExecutionBudget", "Price", "Usage"],
    "orchestration.block": ["budgeted"],
    "orchestration.conversations": ["load_conversation"],
    "orchestration.current": ["current_run"],
    "orchestration.engine": ["run_graph"],
    "orchestration.listing": ["ListedRun", "list_runs"],
    "orchestration.loading": ["load_run"],
    "orchestration.loop_guards": ["LoopGuards"],
    "quota.api": ["adjust_quota", "load_quota", "set_quota"],
    "quota.terms": ["Quota"],
    "resume.api": ["resume_graph"],
    "streaming.api": ["RunStream", "stream_graph", "stream_resume"],
    "sync": [
        "adjust_quota_sync",
        "cancel_run_sync",
        "list_runs_sync",
        "load_conversation_sync",
        "load_quota_sync",
        "load_run_sync",
        "resume_graph_sync",
        "run_graph_sync",
        "set_quota_sync",
    ],
    "targets.loading": ["load_setup"],
    "targets.setup": ["Setup"],
}

if TYPE_CHECKING:
    from agent_utilities import events as events
    from agent_utilities.audit.log import Audit as Audit
    from agent_utilities.background.ending import cancel_run as cancel_run
    from agent_utilities.background.following import follow_run as follow_run
    from agent_utilities.background.starting import (
        finish_background_runs as finish_background_runs,
        start_graph as start_graph,
        start_resume as start_resume,
    )
    from agent_utilities.context import detached as detached
    from agent_utilities.gateway.credentials import Credential as Credential
    from agent_utilities.gateway.definition import Gateway as Gateway
    from agent_utilities.gateway.retries import Retry as Retry
    from agent_utilities.gateway.scopes import UrlScope as UrlScope
    from agent_utilities.gateway.ssh_scopes import SshScope as SshScope
    from agent_utilities.gateway.tools import gateway_tools as gateway_tools
    from agent_utilities.graph.definition import AgentGraph as AgentGraph, Specialist as Specialist, Worker as Worker
    from agent_utilities.models.errors import (
        AlreadyResumed as AlreadyResumed,
        AmbiguousWrite as AmbiguousWrite,
        ApprovalRefused as ApprovalRefused,
        BudgetExceeded as BudgetExceeded,
        ConfigurationError as ConfigurationError,
        GatewayError as GatewayError,
        NotWritten as NotWritten,
        ReplyCut as ReplyCut,
        ScopeDenied as ScopeDenied,
        UnknownRun as UnknownRun,
    )
    from agent_utilities.models.external import ApprovalRequest as ApprovalRequest
    from agent_utilities.models.handoff import Handoff as Handoff
    from agent_utilities.models.plan import Plan as Plan, Step as Step, StepContext as StepContext, Verdict as Verdict
    from agent_utilities.models.result import GraphResult as GraphResult, RunFailed as RunFailed
    from agent_utilities.models.turns import Turn as Turn
    from agent_utilities.models.usage import ExecutionBudget as ExecutionBudget, Price as Price, Usage as Usage
    from agent_utilities.orchestration.block import budgeted as budgeted
    from agent_utilities.orchestration.conversations import load_conversation as load_conversation
    from agent_utilities.orchestration.current import current_run as current_run
    from agent_utilities.orchestration.engine import run_graph as run_graph
    from agent_utilities.orchestration.listing import ListedRun as ListedRun, list_runs as list_runs
    from agent_utilities.orchestration.loading import load_run as load_run
    from agent_utilities.orchestration.loop_guards import LoopGuards as LoopGuards
    from agent_utilities.quota.api import adjust_quota as adjust_quota, load_quota as load_quota, set_quota as set_quota
    from agent_utilities.quota.terms import Quota as Quota
    from agent_utilities.resume.api import resume_graph as resume_graph
    from agent_utilities.streaming.api import (
        RunStream as RunStream,
        stream_graph as stream_graph,
        stream_resume as stream_resume,
    )
    from agent_utilities.sync import (
        adjust_quota_sync as adjust_quota_sync,
        cancel_run_sync as cancel_run_sync,
        list_runs_sync as list_runs_sync,
        load_conversation_sync as load_conversation_sync,
        load_quota_sync as load_quota_sync,
        load_run_sync as load_run_sync,
        resume_graph_sync as resume_graph_sync,
        run_graph_sync as run_graph_sync,
        set_quota_sync as set_quota_sync,
    )
    from agent_utilities.targets.loading import load_setup as load_setup
    from agent_utilities.targets.setup import Setup as Setup
else:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> object:
        if name == "events":
            return import_module(f"{__name__}.events")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
