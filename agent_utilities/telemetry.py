"""A run's OpenTelemetry spans and metrics, sent to the providers that the host has set.

pydantic-ai makes the spans of agents, model requests and tool calls. The rest are read from the run's events, each of
which is emitted where its parent's span is the current one.
"""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import context, metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from pydantic_ai import InstrumentationSettings, RunContext
from pydantic_ai.capabilities import AbstractCapability, Instrumentation

from agent_utilities.audit.records import fit_to_show
from agent_utilities.budget.ledger import Ledger
from agent_utilities.models import events
from agent_utilities.models.denials import Denials
from agent_utilities.models.masking import Masker
from agent_utilities.models.result import GraphResult, Metadata
from agent_utilities.models.stop import CAPS
from agent_utilities.models.usage import ExecutionBudget, limit_of, use_of
from agent_utilities.orchestration.request import RunRequest

_CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Telemetry:
    def __init__(self, order: RunRequest, budget: ExecutionBudget, masker: Masker, *, is_nested: bool) -> None:
        provider = trace.get_tracer_provider()
        self.is_tracing = not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
        self._tracer = provider.get_tracer("agent_utilities") if self.is_tracing else trace.NoOpTracer()
        self._order, self._budget, self._masker, self._is_nested = order, budget, masker, is_nested
        self._root: Span = trace.INVALID_SPAN
        self._open: dict[tuple[str, object], Span] = {}
        self._tools: dict[int, str] = {}
        self._http: set[int] = set()
        self._denials = Denials()

    @contextmanager
    def span_of_run(self, ledger: Ledger) -> Iterator[None]:
        if not self.is_tracing:
            yield
            return
        order, name = self._order, self._order.graph.name
        attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            # The conventions have had each of these for the workflow's name.
            "gen_ai.workflow.name": name,
            "gen_ai.agent.name": name,
            **_ours(run_id=order.run_id, root_run_id=order.root_id),
            **_ours(resumed_from=order.runs_before[-1].row.id if order.runs_before else None, tenant=order.tenant),
        }
        began = time.time_ns() - int(ledger.seconds_open * 1e9)
        self._root = self._tracer.start_span(f"invoke_workflow {name}", attributes=attributes, start_time=began)
        with trace.use_span(self._root, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            yield

    def in_step(self, step_id: str) -> AbstractContextManager[object]:
        span = self._open.get(("step", step_id), self._root)
        return trace.use_span(span, record_exception=False, set_status_on_exception=False)

    def for_agent(self) -> AbstractCapability[Any]:
        return _InstrumentedOnce()

    def note_denied_tool(self) -> None:
        trace.get_current_span().set_attributes(_ours(status="denied") | {"error.type": "denied"})

    def readers(self) -> list[events.Emit]:
        """The work of a nested run reaches the run above too, and is told there."""

        def read(event: events.Event) -> None:
            if not (self._is_nested and isinstance(event, events.WorkEvent)) and self._denials.should_record(event):
                self._trace(event)

        counters = [] if self._is_nested else [_denial_counter(self._order.graph.name)]
        return [*counters, read] if self.is_tracing else counters

    def report(self, result: GraphResult[Any]) -> None:
        metadata = result.metadata
        if not self._is_nested:
            _count_run(metadata, self._order.graph.name)
        if not self.is_tracing:
            return
        usage = metadata.usage
        self._root.set_attributes(
            _ours(outcome=metadata.outcome, budget_dimension=metadata.budget_dimension)
            | _ours(estimated_cost_usd=usage.estimated_cost_usd)
            | _ours(**{f"budget.{cap}.limit": limit_of(self._budget, cap) for cap in CAPS})
            | _ours(**{f"budget.{cap}.consumed": use_of(usage, cap) for cap in CAPS})
        )
        if metadata.outcome != "ok":
            _fail(self._root, metadata.outcome, metadata.budget_dimension)

    def _trace(self, event: events.Event) -> None:
        match event:
            case events.StepStarted(step_id):
                within = trace.set_span_in_context(self._root)
                self._start(("step", step_id), f"step {self._name(step_id)}", step_id, {}, within=within)
            case events.StepFinished(step_id) | events.RoleFinished(step_id):
                self._end(("step", step_id), {}, None)
            case events.StepFailed(step_id, cause):
                self._end(("step", step_id), {}, cause)
            case events.Held(step_id, hold_id, channel):
                held = _ours(held_tokens=event.tokens, held_cost_usd=event.cost_usd)
                name = f"attempt {event.on}" if channel == "model" else f"spend {self._name(event.on)}"
                self._start(("hold", hold_id), name, step_id, held)
            case events.Spent(_, hold_id):
                tokens = _ours(input_tokens=event.input_tokens, output_tokens=event.output_tokens)
                cost = _ours(cost_usd=event.cost_usd, estimated_cost_usd=event.estimated_cost_usd)
                self._end(("hold", hold_id), tokens | cost, event.failure)
            case events.Denied(step_id, channel, on, cause):
                self._note_denial(step_id, channel, on, cause)
            case events.ToolCallStarted():
                self._tools[event.attempt_id] = event.tool_name
            case events.ToolCallEnded() if event.attempt_id in self._tools:
                self._end_tool(event, self._name(self._tools.pop(event.attempt_id)))
            case events.ExternalCallStarted():
                self._start_call(event)
            case events.ExternalCallEnded():
                self._end_call(event)
            case events.RunFinished():
                for key in list(self._open):
                    self._end(key, {}, event.stop.dimension if event.stop else "cancelled")

    def _note_denial(self, step_id: str, channel: str, name: str, cause: str) -> None:
        denial = _ours(step_id=self._name(step_id), channel=channel, name=self._name(name), cause=cause)
        self._root.add_event("agent_utilities.denied", denial)

    def _end_tool(self, event: events.ToolCallEnded, name: str) -> None:
        ending = _ours(status=event.status, cause=event.cause or None)
        if event.status == "denied":
            self._note_denial(event.step_id, "tool", name, event.cause)
        if event.reached == "execution" and (event.status != "interrupted" or event.cause):
            trace.get_current_span().set_attributes(ending)
        elif event.reached == "nothing":  # So pydantic-ai made no span of it.
            step = trace.set_span_in_context(self._open.get(("step", event.step_id), self._root))
            attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
            self._start(("tool", event.attempt_id), f"execute_tool {name}", event.step_id, attributes, within=step)
            self._end(("tool", event.attempt_id), ending, None if event.status == "ok" else event.status)

    def _start_call(self, event: events.ExternalCallStarted) -> None:
        method = self._name(event.method)
        attributes = _ours(channel=event.channel, effect=event.effect, seq=event.seq)
        attributes |= _ours(repeats=event.repeats.seq if event.repeats else None)
        if event.channel == "http":
            attributes["http.request.method"] = method
            self._http.add(event.seq)
        if _captures_content():
            attributes |= _ours(target=self._masker.text(event.target))
        if event.reach == "scoped":  # Otherwise a model may have written it.
            attributes["server.address"] = _host_of(event.target)
        name = method if event.channel == "http" else f"ssh {method}"
        self._start(("call", event.seq), name, event.step_id, attributes, kind=SpanKind.CLIENT)

    def _end_call(self, event: events.ExternalCallEnded) -> None:
        is_http = event.seq in self._http
        self._http.discard(event.seq)
        attributes = _ours(status=event.status, cause=event.cause or None)
        failure: str | None = None if event.status in ("answered", "replayed") else event.status
        if event.code is not None:
            attributes["http.response.status_code" if is_http else "process.exit.code"] = event.code
            failure = failure or (str(event.code) if (event.code >= 400 if is_http else event.code) else None)
        self._end(("call", event.seq), attributes, failure)

    def _start(
        self,
        key: tuple[str, object],
        name: str,
        step_id: str,
        attributes: dict[str, Any],
        *,
        within: context.Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> None:
        attributes |= _ours(run_id=self._order.run_id, step_id=self._name(step_id))
        self._open[key] = self._tracer.start_span(name, within, kind, attributes)

    def _end(self, key: tuple[str, object], attributes: dict[str, Any], failure: str | None) -> None:
        if span := self._open.pop(key, None):
            span.set_attributes(attributes)
            if failure:
                _fail(span, failure)
            span.end()

    def _name(self, name: str) -> str:
        return fit_to_show(name, self._masker.text)


@dataclass
class _InstrumentedOnce(AbstractCapability[Any]):
    """An agent that the host instruments keeps the host's settings, and gets no second set of spans."""

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        if not isinstance(ctx.tracer, trace.NoOpTracer) or getattr(ctx.agent, "instrument", None) is False:
            return self
        content = _captures_content()
        settings = InstrumentationSettings(
            tracer_provider=trace.get_tracer_provider(),
            include_content=content,
            include_binary_content=False,
            include_model_request_parameters=content,
        )
        return await Instrumentation(settings).for_run(ctx)


def _captures_content() -> bool:
    return os.environ.get(_CAPTURE_CONTENT, "").lower() in ("true", "span_only", "span_and_event")


def _host_of(target: str) -> str:
    return urlsplit(target if "://" in target else f"//{target}").hostname or ""


def _ours(**values: object) -> dict[str, Any]:
    """No attribute for budgets is agreed on, so these have a namespace of their own."""
    return {
        f"agent_utilities.{name}": float(value) if isinstance(value, Decimal) else value
        for name, value in values.items()
        if value is not None
    }


def _fail(span: Span, kind: str, detail: str | None = None) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, f"{kind}: {detail}" if detail else kind)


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


def _denial_counter(graph: str) -> events.Emit:
    def read(event: Any) -> None:
        if (channel := _CHANNELS.get(type(event))) is not None and (not channel or event.status == "denied"):
            kind = {"agent_utilities.channel": channel or event.channel, "agent_utilities.cause": event.cause}
            _denials.add(1, {"gen_ai.workflow.name": graph, **kind})

    return read


def _count_run(metadata: Metadata, graph: str) -> None:
    attributes = {"gen_ai.workflow.name": graph, "agent_utilities.outcome": metadata.outcome}
    if metadata.budget_dimension:
        attributes["agent_utilities.budget_dimension"] = metadata.budget_dimension
    _runs.add(1, attributes)
    _cost.add(float(metadata.usage.cost_usd), attributes)
    _run_cost.record(float(metadata.usage.cost_usd), attributes)
    _run_duration.record(metadata.usage.duration_seconds, attributes)
