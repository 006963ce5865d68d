"""A run's OpenTelemetry spans and metrics, sent to the providers that the application has set.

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
from agent_utilities.models.calls import CallKey, key_of
from agent_utilities.models.caps import CAPS
from agent_utilities.models.masking import Masker
from agent_utilities.models.result import GraphResult, Metadata
from agent_utilities.models.usage import ExecutionBudget, Usage, limit_of, use_of

_CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@dataclass(frozen=True)
class RunName:
    """The names and the ids that identify a run in spans and metrics."""

    graph: str
    id: str
    root_id: str
    resumed_from: str | None
    tenant: str | None


class Telemetry:
    """Reads one run's events into spans and metrics."""

    def __init__(self, name: RunName, budget: ExecutionBudget, masker: Masker, *, is_nested: bool) -> None:
        provider = trace.get_tracer_provider()
        self.is_tracing = not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
        self._tracer = provider.get_tracer("agent_utilities") if self.is_tracing else trace.NoOpTracer()
        self._run, self._budget, self._masker, self._is_nested = name, budget, masker, is_nested
        self._root: Span = trace.INVALID_SPAN
        self._open: dict[CallKey | None, Span] = {}

    @contextmanager
    def span_of_run(self, ledger: Ledger) -> Iterator[None]:
        """Open the run's root span for the length of the block, if the run is traced."""
        if not self.is_tracing:
            yield
            return
        run, name = self._run, self._run.graph
        attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            # The conventions have had each of these for the workflow's name.
            "gen_ai.workflow.name": name,
            "gen_ai.agent.name": name,
            **_ours(run_id=run.id, root_run_id=run.root_id, resumed_from=run.resumed_from, tenant=run.tenant),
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

    def count_denial(self, event: events.Event) -> None:
        """Add a denial to the metrics."""
        channel: str
        match event:
            case events.Denied():
                channel = event.channel
            case events.ToolCallEnded(status="denied"):
                channel = "tool"
            case events.ExternalCallEnded(status="denied"):
                channel = "gateway"
            case _:
                return
        _denials.add(1, {"gen_ai.workflow.name": self._run.graph, **_ours(channel=channel, cause=event.cause)})

    def report(self, result: GraphResult[Any]) -> None:
        """Add a run's outcome and usage to its root span and, unless it is nested, to the metrics."""
        metadata = result.metadata
        if not self._is_nested:
            _count_run(metadata, self._run.graph)
        if not self.is_tracing:
            return
        usage = metadata.usage
        self._root.set_attributes(
            _ours(outcome=metadata.outcome, budget_dimension=metadata.budget_dimension)
            | _ours(estimated_cost_usd=usage.estimated_cost_usd)
            | _cache_use(usage)
            | _ours(**{f"budget.{cap}.limit": limit_of(self._budget, cap) for cap in CAPS})
            | _ours(**{f"budget.{cap}.consumed": use_of(usage, cap) for cap in CAPS})
        )
        if metadata.outcome != "ok":
            _fail(self._root, metadata.outcome, metadata.budget_dimension)

    def read(self, event: events.Event) -> None:
        """Start or end the span of an event. A nested run's work reaches the run above too, and is traced there."""
        if self._is_nested and isinstance(event, events.WorkEvent):
            return
        key = key_of(event)
        match event:
            case events.StepStarted(step_id):
                above = trace.set_span_in_context(self._open.get(("step", event.item_of), self._root))
                name = f"item of {self._name(event.item_of)}" if event.item_of else f"step {self._name(step_id)}"
                self._start(key, name, step_id, _ours(items=event.items), within=above)
            case events.StepFinished() | events.RoleFinished():
                self._end(key, {}, None)
            case events.StepFailed(_, cause):
                self._end(key, {}, cause)
            case events.Held(step_id, _, channel):
                held = _ours(held_tokens=event.tokens, held_cost_usd=event.cost_usd)
                name = f"attempt {event.on}" if channel == "model" else f"spend {self._name(event.on)}"
                self._start(key, name, step_id, held)
            case events.Spent():
                tokens = _ours(input_tokens=event.input_tokens, output_tokens=event.output_tokens)
                cost = _ours(cost_usd=event.cost_usd, estimated_cost_usd=event.estimated_cost_usd)
                self._end(key, tokens | _cache_use(event) | cost, event.failure)
            case events.Denied(step_id, channel, on, cause):
                self._note_denial(step_id, channel, on, cause)
            case events.ToolCallEnded(is_cut_off=False):
                self._end_tool(event, self._name(event.start.tool_name))
            case events.ExternalCallStarted():
                self._start_call(event)
            case events.ExternalCallEnded():
                self._end_call(event)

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
            self._start(key_of(event), f"execute_tool {name}", event.step_id, attributes, within=step)
            self._end(key_of(event), ending, None if event.status == "ok" else event.status)

    def _start_call(self, event: events.ExternalCallStarted) -> None:
        method = self._name(event.method)
        attributes = _ours(channel=event.channel, effect=event.effect, seq=event.seq)
        attributes |= _ours(repeats=event.repeats.seq if event.repeats else None)
        if event.channel == "http":
            attributes["http.request.method"] = method
        if _captures_content():
            attributes |= _ours(target=self._masker.text(event.target))
        if event.reach == "scoped":  # Otherwise a model may have written it.
            attributes["server.address"] = _host_of(event.target)
        name = method if event.channel == "http" else f"{event.channel} {method}"
        self._start(key_of(event), name, event.step_id, attributes, kind=SpanKind.CLIENT)

    def _end_call(self, event: events.ExternalCallEnded) -> None:
        is_http = event.start.channel == "http"
        attributes = _ours(status=event.status, cause=event.cause or None)
        failure: str | None = None if event.status in ("answered", "replayed") else event.status
        if event.code is not None:
            attributes["http.response.status_code" if is_http else "process.exit.code"] = event.code
            failure = failure or (str(event.code) if (event.code >= 400 if is_http else event.code) else None)
        self._end(key_of(event), attributes, failure)

    def _start(
        self,
        key: CallKey | None,
        name: str,
        step_id: str,
        attributes: dict[str, Any],
        *,
        within: context.Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> None:
        attributes |= _ours(run_id=self._run.id, step_id=self._name(step_id))
        self._open[key] = self._tracer.start_span(name, within, kind, attributes)

    def _end(self, key: CallKey | None, attributes: dict[str, Any], failure: str | None) -> None:
        if span := self._open.pop(key, None):
            span.set_attributes(attributes)
            if failure:
                _fail(span, failure)
            span.end()

    def _name(self, name: str) -> str:
        return fit_to_show(name, self._masker.text)


@dataclass
class _InstrumentedOnce(AbstractCapability[Any]):
    """Instruments an agent.

    One that the application instruments keeps those settings, and gets no second set of spans.
    """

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


def _cache_use(usage: Usage | events.Spent) -> dict[str, Any]:
    return _ours(cache_read_tokens=usage.cache_read_tokens, cache_write_tokens=usage.cache_write_tokens)


def _captures_content() -> bool:
    return os.environ.get(_CAPTURE_CONTENT, "").lower() in ("true", "span_only", "span_and_event")


def _host_of(target: str) -> str:
    return urlsplit(target if "://" in target else f"//{target}").hostname or ""


def _ours(**values: object) -> dict[str, Any]:
    """Return the values that are not None as attributes in our namespace. No attribute for budgets is agreed on."""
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


def _count_run(metadata: Metadata, graph: str) -> None:
    attributes = {"gen_ai.workflow.name": graph, "agent_utilities.outcome": metadata.outcome}
    if metadata.budget_dimension:
        attributes["agent_utilities.budget_dimension"] = metadata.budget_dimension
    _runs.add(1, attributes)
    _cost.add(float(metadata.usage.cost_usd), attributes)
    _run_cost.record(float(metadata.usage.cost_usd), attributes)
    _run_duration.record(metadata.usage.duration_seconds, attributes)
