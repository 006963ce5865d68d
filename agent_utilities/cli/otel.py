"""Sets the OpenTelemetry SDK up from the standard `OTEL_*` variables. With none set, nothing is exported."""

import logging
import os
import sys
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import metrics, trace

from agent_utilities.budget.threads import THREADS
from agent_utilities.models.errors import ConfigurationError

_SECONDS_TO_FLUSH = 3
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


@contextmanager
def telemetry() -> Iterator[None]:
    """Export traces and metrics during the block, and flush them after it.

    A target that has set its own providers up, as `logfire.configure()` does, keeps them.
    """
    is_ours = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    if not is_ours or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        yield
        return
    try:
        providers = [*_tracer_providers(_exporters("traces")), *_meter_providers(_exporters("metrics"))]
    except ValueError as error:
        raise ConfigurationError(f"The OTEL_* variables are refused: {error}") from None
    if providers:
        _log_briefly()
    try:
        yield
    finally:
        if wait([THREADS.submit(it.shutdown) for it in providers], _SECONDS_TO_FLUSH).not_done:
            print("OpenTelemetry: the collector did not answer in time, so some data was not sent.", file=sys.stderr)


def _tracer_providers(exporters: list[Any]) -> Iterator[Any]:
    if exporters:
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        for exporter in exporters:
            provider.add_span_processor(BatchSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        yield provider


def _meter_providers(exporters: list[Any]) -> Iterator[Any]:
    if exporters:
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

        readers = [it if isinstance(it, MetricReader) else PeriodicExportingMetricReader(it) for it in exporters]
        metrics.set_meter_provider(provider := MeterProvider(readers, resource=_resource(), shutdown_on_exit=False))
        yield provider


def _exporters(signal: str) -> list[Any]:
    def setting(name: str) -> str | None:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}") or os.environ.get(
            f"OTEL_EXPORTER_OTLP_{name}"
        )

    variable, exporters = f"OTEL_{signal.upper()}_EXPORTER", []
    for name in map(
        str.strip, (os.environ.get(variable) or ("otlp" if setting("ENDPOINT") else "none")).lower().split(",")
    ):
        if name == "none":
            continue
        protocol = setting("PROTOCOL") or "http/protobuf"
        wanted = _OTLP_EXPORTERS.get(protocol, protocol) if name == "otlp" else name
        found = next(iter(entry_points(group=f"opentelemetry_{signal}_exporter", name=wanted)), None)
        if found is None:
            asked = f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}" if name == "otlp" else f"{variable} has {name!r}"
            raise ValueError(f"{asked}, and no exporter for that is installed.")
        exporters.append(found.load()(**({"out": sys.stderr} if name == "console" else {})))
    return exporters


def _resource() -> Any:
    from opentelemetry.sdk.resources import Resource

    resource = Resource.create()
    is_named = not str(resource.attributes["service.name"]).startswith("unknown_service")
    return resource if is_named else resource.merge(Resource({"service.name": "agent-utilities"}))


def _log_briefly() -> None:
    """Log OpenTelemetry's errors as one line each. A collector that is down is worth a line, not a traceback."""

    class OneLine(logging.Formatter):
        """Formats a record as its message alone, with no traceback."""

        def format(self, record: logging.LogRecord) -> str:
            return f"OpenTelemetry: {record.getMessage()}"

    handler = logging.StreamHandler()
    handler.setFormatter(OneLine())
    handler.setLevel(logging.ERROR)
    logger = logging.getLogger("opentelemetry")
    logger.addHandler(handler)
    logger.propagate = False
