"""OpenTelemetry metrics of outcomes, cost and denials. They do nothing until the host sets a meter provider."""

from typing import Any

from opentelemetry import metrics

from agent_utilities.models import events
from agent_utilities.models.result import Metadata

_meter = metrics.get_meter("agent_utilities")
_runs = _meter.create_counter("agent_utilities.runs", "{run}", "Runs that ended, by outcome.")
_cost = _meter.create_counter("agent_utilities.cost", "{USD}", "What runs spent, estimates included.")
_denials = _meter.create_counter("agent_utilities.denials", "{call}", "Calls and steps that were not admitted.")
_run_cost = _meter.create_histogram(
    "agent_utilities.run.cost",
    "{USD}",
    "What one run spent.",
    explicit_bucket_boundaries_advisory=[0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100],
)
_run_duration = _meter.create_histogram(
    "agent_utilities.run.duration",
    "s",
    "How long one run took.",
    explicit_bucket_boundaries_advisory=[0.1, 0.3, 1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600],
)

_CHANNELS: dict[type, str] = {events.ToolCallEnded: "tool", events.ExternalCallEnded: "gateway", events.Denied: ""}


def denial_counter(graph: str) -> events.Emit:
    def read(event: Any) -> None:
        if (channel := _CHANNELS.get(type(event))) is not None and (not channel or event.status == "denied"):
            kind = {"agent_utilities.channel": channel or event.channel, "agent_utilities.cause": event.cause}
            _denials.add(1, {"gen_ai.workflow.name": graph, **kind})

    return read


def count_run(metadata: Metadata, graph: str) -> None:
    attributes = {"gen_ai.workflow.name": graph, "agent_utilities.outcome": metadata.outcome}
    if metadata.budget_dimension:
        attributes["agent_utilities.budget_dimension"] = metadata.budget_dimension
    _runs.add(1, attributes)
    _cost.add(float(metadata.usage.cost_usd), attributes)
    _run_cost.record(float(metadata.usage.cost_usd), attributes)
    _run_duration.record(metadata.usage.duration_seconds, attributes)
