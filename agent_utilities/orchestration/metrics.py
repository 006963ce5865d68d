"""OpenTelemetry metrics of outcomes, cost and denials. They do nothing until the host sets a meter provider."""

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

_CHANNELS = {events.ToolCallEnded: "tool", events.ExternalCallEnded: "gateway"}


def count(event: events.Event, graph: str) -> None:
    if isinstance(event, events.Denied):
        _count_denial(graph, event.channel, event.cause)
    elif isinstance(event, events.ToolCallEnded | events.ExternalCallEnded) and event.status == "denied":
        _count_denial(graph, _CHANNELS[type(event)], event.cause)


def count_run(metadata: Metadata, graph: str) -> None:
    attributes = {"gen_ai.workflow.name": graph, "agent_utilities.outcome": metadata.outcome}
    if metadata.budget_dimension:
        attributes["agent_utilities.budget_dimension"] = metadata.budget_dimension
    _runs.add(1, attributes)
    _cost.add(float(metadata.usage.cost_usd), attributes)
    _run_cost.record(float(metadata.usage.cost_usd), attributes)
    _run_duration.record(metadata.usage.duration_seconds, attributes)


def _count_denial(graph: str, channel: str, cause: str) -> None:
    _denials.add(1, {"gen_ai.workflow.name": graph, "agent_utilities.channel": channel, "agent_utilities.cause": cause})
