"""OpenTelemetry spans. They hold names, ids and outcomes, and no state, arguments or receipts."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from perdure.core.errors import Refused

_PROTOCOLS = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def is_on() -> bool:
    """Whether this process has a tracer provider. Without one, tracing costs not even its imports."""
    trace: Any = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )


def start_from_environment() -> None:
    """Export as the OTEL_* variables say, unless the user's code has set a provider of its own."""
    wanted = os.environ.get("OTEL_TRACES_EXPORTER") or (any(map(os.environ.get, _ENDPOINTS)) and "otlp")
    if not wanted or wanted == "none" or is_on():
        return
    from opentelemetry import trace
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    is_named = "service.name=" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    name = {} if is_named or os.environ.get("OTEL_SERVICE_NAME") else {"service.name": "perdure"}
    provider = TracerProvider(resource=Resource.create(name))
    for kind in wanted.split(","):
        provider.add_span_processor(BatchSpanProcessor(_exporter(kind.strip())))
    trace.set_tracer_provider(provider)


def flush() -> None:
    """Export waiting spans, in a process that is about to end without running its exit handlers."""
    if is_on():
        provider = sys.modules["opentelemetry.trace"].get_tracer_provider()
        getattr(provider, "force_flush", lambda milliseconds: None)(2000)


@contextmanager
def span(name: str, **attributes: str | int) -> Iterator[dict[str, str]]:
    """Trace the block. It may add attributes to what it is given, and an `error` marks the span as failed."""
    more: dict[str, str] = {}
    if not is_on():
        yield more
        return
    from opentelemetry import trace

    with trace.get_tracer("perdure").start_as_current_span(
        name, attributes=_named(attributes), record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield more
        finally:
            current.set_attributes(_named(more))
            if "error" in more:
                current.set_status(trace.StatusCode.ERROR, more["error"])


def current_ids() -> dict[str, str]:
    """Return the current trace's and span's ids, for a log line."""
    context = sys.modules["opentelemetry.trace"].get_current_span().get_span_context() if is_on() else None
    if context is None or not context.is_valid:
        return {}
    return {"trace_id": f"{context.trace_id:032x}", "span_id": f"{context.span_id:016x}"}


def _named(attributes: dict[str, Any]) -> dict[str, Any]:
    return {f"perdure.{name}": value for name, value in attributes.items()}


def _exporter(kind: str) -> Any:
    from importlib.metadata import entry_points

    if kind == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter(out=sys.stderr)
    protocol = next(filter(None, map(os.environ.get, _PROTOCOLS)), None)
    name = kind if kind != "otlp" else "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    for found in entry_points(group="opentelemetry_traces_exporter", name=name):
        return found.load()()
    raise Refused(
        f"The trace exporter {name!r} is not installed. Install its package, or set OTEL_TRACES_EXPORTER to "
        "otlp, console or none, and OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf."
    )
