"""Spans and metrics: in this process, through the command to an OTLP receiver, and with Logfire."""

import asyncio
import json
import os
import subprocess
import sys
from collections import Counter

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic_ai import Agent, InstrumentationSettings, ModelRetry, Tool
from pydantic_ai.capabilities import Instrumentation

from agent_utilities import AgentGraph, ExecutionBudget, Gateway, Retry, current_run, run_graph
from tests.clock import virtual_clock
from tests.helpers import PRICES, chain, command, done, in_turn, output, plan, search_forever, searcher, step, turns
from tests.provider import Refuse, Say
from tests.site import Page

pytestmark = pytest.mark.anyio


@pytest.fixture
def spans(monkeypatch):
    """OpenTelemetry lets a process set its provider only once."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter.get_finished_spans


def paths(spans):
    by_id = {span.context.span_id: span for span in spans}

    def path(span):
        return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

    return Counter(map(path, spans))


def named(spans, name):
    return [span for span in spans if span.name == name]


@pytest.mark.parametrize("captures_content", ["false", "true"])
async def test_a_webhooks_secret_stays_out_of_spans(spans, serve, monkeypatch, captures_content):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", captures_content)
    url = f"{serve(Page(404)).url}/hooks/FAKE0123456789secret"

    async def notify():
        (await current_run().http.post(url)).raise_for_status()

    await run_graph(Agent(turns(("notify", {})).model, tools=[notify]), "go", gateway=Gateway(write=[url]))
    leaking = [span.name for span in spans() if "FAKE" in span.to_json()]
    assert named(spans(), "POST")
    assert "POST" not in leaking if captures_content == "true" else not leaking  # Captured content is left as it is.


async def test_a_run_is_one_tree(spans, provide, serve):
    site = serve(Page(503), Page(200))

    def fetch() -> int:
        with trace.get_tracer_provider().get_tracer("host").start_as_current_span("own work"):
            return current_run().http.get(f"{site.url}/page").status_code

    provider = provide(in_turn(Refuse(500), Say(calls=[("fetch", {})]), Say("ok")))
    graph = AgentGraph(
        {"worker": Agent(provider.model(), name="reader", tools=[fetch])}, plan(step("a")), name="survey"
    )
    output(await run_graph(graph, "go", gateway=Gateway(read=[site.url], read_retry=Retry(delays=[0]))))

    agent = "invoke_workflow survey > step a > invoke_agent reader"
    assert paths(spans()) == {
        "invoke_workflow survey": 1,
        "invoke_workflow survey > step a": 1,
        agent: 1,
        f"{agent} > chat gpt-4o": 2,
        f"{agent} > chat gpt-4o > attempt gpt-4o": 3,
        f"{agent} > execute_tool fetch": 1,
        f"{agent} > execute_tool fetch > own work": 1,
        f"{agent} > execute_tool fetch > own work > GET": 2,
    }
    calls = [(it.attributes["http.response.status_code"], it.status.is_ok) for it in named(spans(), "GET")]
    assert calls == [(503, False), (200, True)]
    assert named(spans(), "invoke_workflow survey")[0].status.is_ok


async def test_what_the_cache_served_is_on_the_attempt_and_the_run(spans, provide):
    provider = provide(lambda seen: Say("hi", input=900, cache_read=700, cache_write=100))
    await run_graph(Agent(provider.model("anthropic")), "go")
    names = ("agent_utilities.cache_read_tokens", "agent_utilities.cache_write_tokens")
    found = [tuple(it.attributes[name] for name in names) for it in spans() if names[0] in it.attributes]
    assert found == [(700, 100)] * 2


async def test_a_stop_is_an_error_with_the_limit_and_use_of_each_cap(spans):
    agent, budget = (
        searcher(turns(*[("search", {"page": n}) for n in range(3)]).model),
        ExecutionBudget(max_tool_calls=1),
    )
    await run_graph(chain(look=agent), "go", budget=budget, prices=PRICES, run_id="r")

    [run] = named(spans(), "invoke_workflow graph")
    ours = {name.removeprefix("agent_utilities."): value for name, value in run.attributes.items()}
    assert run.status.is_ok is False
    assert run.status.description == "budget_exceeded: tool_calls"
    assert ours["run_id"] == "r"
    assert ours["outcome"] == "budget_exceeded"
    assert ours["budget_dimension"] == "tool_calls"
    assert ours["budget.cost_usd.limit"] == 10
    assert ours["budget.cost_usd.consumed"] == 0.04
    assert sum(name.endswith(".limit") for name in ours) == 8
    assert sum(name.endswith(".consumed") for name in ours) == 8
    assert named(spans(), "step look")[0].attributes["error.type"] == "tool_calls"


async def test_every_tool_attempt_has_one_span(spans):
    def good(number: int) -> int:
        return number

    def fussy() -> None:
        raise ModelRetry("Again.")

    calls = [("good", {"number": 1}), ("good", {"number": "x"}), ("good", "{"), ("fussy", {}), ("unknown", {})]
    model = turns([*calls, ("risky", {"number": 2})], ("good", {"number": 3})).model
    agent = Agent(model, tools=[good, fussy, Tool(good, name="risky", requires_approval=True)], retries=5)
    options = {"budget": ExecutionBudget(max_tool_calls=6), "gateway": Gateway(approver=lambda request: False)}
    result = await run_graph(agent, "go", **options)

    attempts = [it for it in spans() if it.name.startswith("execute_tool")]
    traced = Counter(it.attributes["gen_ai.tool.name"] for it in attempts)
    recorded = Counter(it.tool_name for it in result.tool_calls)
    assert traced == recorded
    assert sum(it.attributes.get("agent_utilities.status") == "denied" for it in attempts) == 2
    assert len(attempts) == 7
    assert sum(it.status.is_ok for it in attempts) == 1


@pytest.mark.parametrize("is_asked_for", [False, True])
async def test_content_is_left_out_unless_it_is_asked_for(spans, monkeypatch, serve, is_asked_for):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", str(is_asked_for))
    site = serve(Page(200))

    async def fetch(word: str) -> str:
        await current_run().http.get(f"{site.url}/PRIVATE-path")
        if word == "PRIVATE-fail":
            raise ValueError("PRIVATE-error")
        return "PRIVATE-result"

    model = turns(("fetch", {"word": "PRIVATE-argument"}), ("fetch", {"word": "PRIVATE-fail"})).model
    agent = Agent(model, instructions="PRIVATE-instructions", tools=[fetch])
    graph = AgentGraph({"worker": agent}, plan(step("find the PRIVATE-id of Ms X", task="PRIVATE-task")))
    await run_graph(graph, "PRIVATE-query", gateway=Gateway(read=[site.url]))

    exported = "".join(span.to_json() for span in spans())
    for word in ("query", "task", "instructions", "argument", "result", "error", "path"):
        assert (f"PRIVATE-{word}" in exported) == is_asked_for, word
    assert ("PRIVATE" in exported) == is_asked_for


@pytest.mark.parametrize("by", ["capability", "attribute"])
async def test_an_agent_that_the_host_instruments_keeps_its_settings_and_is_traced_once(spans, by):
    settings = InstrumentationSettings(tracer_provider=trace.get_tracer_provider())
    agent = Agent(turns().model, capabilities=[Instrumentation(settings)] if by == "capability" else [])
    agent.instrument = settings if by == "attribute" else None
    await run_graph(agent, "PRIVATE-query")
    [request] = named(spans(), "chat scripted")
    assert "PRIVATE-query" in request.to_json()


async def test_a_nested_run_is_under_its_step_and_told_once(spans):
    async def buy(ctx):
        async with current_run().spend("stamp", max_usd=1):
            pass

    async def outer(ctx):
        await run_graph(buy, "go")

    await run_graph(outer, "go")
    deepest = max(paths(spans()), key=len)
    assert deepest == "invoke_workflow outer > step main > invoke_workflow buy > step main > spend stamp"
    assert len(spans()) == 5


@virtual_clock
async def test_a_cancelled_run_ends_its_spans(spans):
    async def hang(ctx):
        await asyncio.sleep(100)

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run_graph(chain(a=done, b=hang), "go"), 1)
    failures = {span.name: span.attributes.get("error.type") for span in spans()}
    assert failures == {"step a": None, "step b": "cancelled", "invoke_workflow graph": "cancelled"}


GRAPH = """
    planner: {steps: [{id: look, specialist: searcher, task: Search.}]}
    specialists: {searcher: {model: "openai-chat:gpt-4o", tools: [tools.py:search]}}
"""


def test_the_command_exports_to_the_receiver_that_the_variables_name(write, provide_as_openai, serve):
    write("tools.py", "def search(page: int) -> int:\n    return page")
    provider, receiver = provide_as_openai(search_forever), serve(Page(200, b""))
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_SERVICE_NAME": "shop"}
    words = ["-m", "agent_utilities", "run", write("g.yaml", GRAPH), "PRIVATE-query", "--max-tool-calls", "2"]
    ended = subprocess.run([sys.executable, *words], env=os.environ | environment, capture_output=True, timeout=60)
    assert ended.returncode == 3, ended.stderr

    bodies = {it.path: it.body for it in receiver.hits}
    [traces] = ExportTraceServiceRequest.FromString(bodies["/v1/traces"]).resource_spans
    sent = [span for scope in traces.scope_spans for span in scope.spans]
    resource = {it.key: it.value.string_value for it in traces.resource.attributes}
    assert resource["service.name"] == "shop"
    assert Counter(span.name.split()[0] for span in sent) == {
        "invoke_workflow": 1,
        "step": 1,
        "invoke_agent": 1,
        "chat": 4,
        "attempt": 3,
        "execute_tool": 3,
    }
    assert len({span.trace_id for span in sent}) == 1
    assert b"PRIVATE" not in b"".join(bodies.values())

    [measures] = ExportMetricsServiceRequest.FromString(bodies["/v1/metrics"]).resource_metrics
    points = {it.name: it.sum.data_points for scope in measures.scope_metrics for it in scope.metrics}
    [runs], [cost] = points["agent_utilities.runs"], points["agent_utilities.cost"]
    assert runs.as_int == 1
    assert {it.value.string_value for it in runs.attributes} == {"g", "budget_exceeded", "tool_calls"}
    assert cost.as_double == pytest.approx(provider.usd())
    assert sum(it.as_int for it in points["agent_utilities.denials"]) == 2


@pytest.mark.parametrize(("size", "exporter", "message"), [("2048", "pigeon", "'pigeon'"), ("1", "console", "queue")])
def test_variables_that_will_not_do_are_misuse(write, monkeypatch, size, exporter, message):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", exporter)
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", size)
    ended = command("run", write("g.py", "graph = lambda ctx: 1") + ":graph", "go")
    assert ended.exit_code == 2
    assert message in ended.stderr


def test_logfire_gets_the_same_tree(write):
    script = """
        import json, logfire
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from pydantic_ai import Agent
        from agent_utilities import ExecutionBudget, run_graph_sync

        def ping() -> str:
            return "pong"

        exporter = InMemorySpanExporter()
        processors = [SimpleSpanProcessor(exporter)]
        logfire.configure(send_to_logfire=False, console=False, additional_span_processors=processors)
        agent = Agent("test", name="a", tools=[ping])
        for _ in range(2):
            with logfire.span("request"):
                run_graph_sync(agent, "go", budget=ExecutionBudget(max_model_requests=1))
            spans = exporter.get_finished_spans()
            names = {it.context.span_id: it.name for it in spans}
            print(json.dumps(sorted([it.name, names[it.parent.span_id], it.status.is_ok] for it in spans if it.parent)))
            exporter.clear()
            logfire.instrument_pydantic_ai()
    """
    ended = subprocess.run([sys.executable, write("host.py", script)], capture_output=True, text=True, timeout=60)
    ours, with_its_instrumentation = map(json.loads, ended.stdout.splitlines())
    assert ours == with_its_instrumentation
    assert ["invoke_workflow a", "request", False] in ours
    assert ["execute_tool ping", "invoke_agent a", True] in ours
