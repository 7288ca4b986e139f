"""OpenTelemetry spans, sent to the collector that the standard `OTEL_*` variables name. Without them nothing is loaded.

The tracer is never made the global one. The MCP SDK would then add spans of its own, which quote
error messages, and would send the trace's id to other services.
"""

import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING
from urllib.parse import unquote

from harness_site import logs
from harness_site.errors import HarnessError

if TYPE_CHECKING:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 2
PROTOCOL = "http/protobuf"

Attributes = Mapping[str, str | int | float | bool | tuple[str, ...] | None]

_tracer: "trace.Tracer | None" = None
_current: ContextVar[str] = ContextVar("traceparent", default="")


class Span:
    """Takes names and numbers only: never a prompt, an argument, a result or an error's message."""

    def __init__(self, recorded: "trace.Span | None" = None, traceparent: str = "") -> None:
        self._recorded = recorded
        self.traceparent = traceparent
        """Makes this span the parent of work elsewhere. Empty when traces are off."""

    def set(self, attributes: Attributes) -> None:
        if self._recorded:
            self._recorded.set_attributes(_given(attributes))

    def fail(self, error_type: str) -> None:
        if self._recorded:
            from opentelemetry.trace import StatusCode

            self._recorded.set_attribute("error.type", error_type)
            self._recorded.set_status(StatusCode.ERROR)


def are_on() -> bool:
    return _tracer is not None


@contextmanager
def span(
    operation: str, subject: str, attributes: Attributes, *, parent: str = "", is_client: bool = False
) -> Iterator[Span]:
    """A GenAI operation. `parent` is a W3C `traceparent`, and by default the surrounding span's."""
    if not _tracer:
        yield Span()
        return
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator, carrier = TraceContextTextMapPropagator(), {"traceparent": parent or _current.get()}
    recorded = _tracer.start_span(
        f"{operation} {subject}".strip(),
        context=propagator.extract(carrier),
        kind=trace.SpanKind.CLIENT if is_client else trace.SpanKind.INTERNAL,
        attributes=_given({"gen_ai.operation.name": operation, **attributes}),
    )
    propagator.inject(carrier, trace.set_span_in_context(recorded))
    started = Span(recorded, carrier["traceparent"])
    token = _current.set(started.traceparent)
    try:
        yield started
    except Exception as error:
        started.fail(error.code if isinstance(error, HarnessError) else type(error).__name__)
        raise
    finally:
        recorded.end()
        _current.reset(token)


def _given(attributes: Attributes) -> dict[str, str | int | float | bool | tuple[str, ...]]:
    return {name: value for name, value in attributes.items() if value not in (None, "")}


@contextmanager
def exporting() -> Iterator[None]:
    """Wraps the lifetime of a process that does work. A thread sends the spans from a bounded queue."""
    global _tracer
    if not (provider := _provider()):
        yield
        return
    _tracer = provider.get_tracer("harness")
    try:
        yield
    finally:
        _tracer = None
        # The SDK would wait 30 s for a collector that does not answer.
        flushing = threading.Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip()


def _otlp_variable(name: str) -> str:
    return _variable(f"EXPORTER_OTLP_TRACES_{name}") or _variable(f"EXPORTER_OTLP_{name}")


def _provider() -> "TracerProvider | None":
    exporters = _variable("TRACES_EXPORTER").lower() or ("otlp" if _otlp_variable("ENDPOINT") else "none")
    if exporters == "none" or _variable("SDK_DISABLED").lower() == "true":
        return None
    # Warnings and not errors, since a shell may have these variables for another program.
    if "otlp" not in exporters or _otlp_variable("PROTOCOL") not in ("", PROTOCOL):
        logger.warning(
            "No traces are sent: Harness sends them only as OTLP over HTTP. Set OTEL_TRACES_EXPORTER=otlp and "
            "OTEL_EXPORTER_OTLP_PROTOCOL=%s, and use the collector's HTTP port, which is usually 4318.",
            PROTOCOL,
        )
        return None
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        logger.warning(
            "No traces are sent: OTEL_* variables ask for them, but the otel extra is not installed. "
            "Install Harness with it, as in: pip install '.[otel]'"
        )
        return None
    # The SDK quotes a header that it cannot parse in its log.
    headers = [header.strip() for header in _otlp_variable("HEADERS").split(",")]
    logs.conceal(*headers, *(unquote(header.partition("=")[2]) for header in headers))
    try:
        resource = Resource.create({"service.name": "harness"}).merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except ValueError as error:
        logger.warning("No traces are sent: an OTEL_* variable is wrong. %s", error)
        return None
    return provider
