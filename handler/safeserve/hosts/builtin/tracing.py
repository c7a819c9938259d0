"""OpenTelemetry's spans, set up by its own variables. Its middleware is shown nothing that a caller wrote."""

import os
from collections.abc import Awaitable, Callable

from starlette.types import Message, Receive, Scope, Send

from safeserve import __version__
from safeserve.core import extras
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.hosts.builtin.exchange import Exchange

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_SHOWN_KEYS = ("type", "method", "scheme", "http_version", "server", "client")
_SHOWN_HEADERS = (b"traceparent", b"tracestate", b"b3", b"x-amzn-trace-id", b"uber-trace-id")


def from_environment() -> "Tracing | None":
    usual = "otlp" if any(map(os.environ.get, _ENDPOINTS)) else "none"
    exporter = os.environ.get("OTEL_TRACES_EXPORTER") or usual
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    try:
        return Tracing(exporter)
    except ImportError:  # A platform may set these variables for every container.
        log.warning("no traces are sent, though OpenTelemetry's variables ask for them. %s", extras.remedy("otel"))
        return None


class Tracing:
    def __init__(self, exporter: str) -> None:
        from importlib.metadata import entry_points

        from opentelemetry import trace
        from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        if exporter == "otlp":
            protocol = os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL")
            exporter = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
        if not (found := entry_points(group="opentelemetry_traces_exporter", name=exporter)):
            raise FatalError(f"OTEL_TRACES_EXPORTER is {exporter}, and no exporter of that name is installed.")
        ours = Resource.create({"service.name": "safeserve", "service.version": __version__})
        provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
        provider.add_span_processor(BatchSpanProcessor(found[exporter].load()()))
        self._middleware = OpenTelemetryMiddleware(_go_on, tracer_provider=provider, exclude_spans=["receive", "send"])
        self._current_span = trace.get_current_span

    async def run(self, exchange: Exchange, handle: Callable[[], Awaitable[None]]) -> None:
        """The span has the route's pattern in place of the path, and no query."""

        async def within_span(receive: Receive, send: Send) -> None:
            span = self._current_span()
            span.set_attributes({"http.route": exchange.route, "safeserve.request_id": exchange.name})
            exchange.trace_id = f"{span.get_span_context().trace_id:032x}"

            async def describe_and_send(message: Message) -> None:
                if message["type"] == "http.response.start" and exchange.model:
                    model, version = exchange.model.name, exchange.version or ""
                    span.set_attributes({"safeserve.model": model, "safeserve.model_version": version})
                await send(message)

            exchange.receive, exchange.transmit = receive, describe_and_send
            await handle()

        shown = {name: exchange.scope.get(name) for name in _SHOWN_KEYS}
        shown |= {"path": exchange.route, "query_string": b"", "within_span": within_span}
        shown["headers"] = [pair for pair in exchange.scope["headers"] if pair[0] in _SHOWN_HEADERS]
        await self._middleware(shown, exchange.receive, exchange.transmit)


async def _go_on(shown: Scope, receive: Receive, send: Send) -> None:
    await shown["within_span"](receive, send)
