"""The ASGI application: its routes, the key that guards them, and the errors of requests that reach no model."""

import base64
import functools
import hashlib
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

from starlette.routing import Match, Route, Router
from starlette.types import Receive, Scope, Send

from safeserve.builtin import client_routes, openapi, parts, reports
from safeserve.builtin.exchange import CallerLeft, Exchange
from safeserve.builtin.instance import BUSY
from safeserve.builtin.models import Models
from safeserve.builtin.predictions import Predictions
from safeserve.builtin.sagemaker import MultiModel
from safeserve.core.errors import Kind, RequestError
from safeserve.core.settings import Settings
from safeserve.service.metrics import ABANDONED, Metrics
from safeserve.service.service import as_request_error, log_departure, log_failure
from safeserve.wire import render
from safeserve.wire.message import Reply

Handler = Callable[[Exchange], Awaitable[Reply | None]]  # None: it has sent the reply itself

_BY_NAME = "/predictions/{name}"
# Those of TorchServe, where the body's keys say what is wanted. TEI and TGI answer at the root in the same way.
_GENERAL = ("/invocations", _BY_NAME, f"{_BY_NAME}/v1", f"{_BY_NAME}/v1/{{rest:path}}", "/models/{name}/invoke", "/")


class App:
    def __init__(self, models: Models, settings: Settings, key: str | None, model_root: Path | None) -> None:
        """With `model_root`, it is a SageMaker multi-model endpoint."""
        self.predictions = Predictions(models, settings)
        self.draining = False
        self._models, self._settings = models, settings
        self._key = key.encode() if key else None
        self._may_be_empty = model_root is not None
        self._unassigned = Metrics()
        self._prometheus = reports.Prometheus(models, self._unassigned)
        self._routes = self._make_routes(model_root)
        self._router = Router(self._routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    def _make_routes(self, model_root: Path | None) -> list[Route]:
        def route(methods: str, path: str, handler: Handler, guarded: bool = True) -> Route:
            return Route(path, _Endpoint(self, handler, guarded), methods=methods.split())

        answer = self.predictions.answer
        routes = [route("POST PUT", path, functools.partial(answer, route=None)) for path in _GENERAL]
        routes += [
            route("GET POST", "/ping", self._health, guarded=False),
            route("GET", "/health", self._health, False),
        ]
        for prefix in ("", _BY_NAME):
            routes += [
                route("POST", prefix + each.path, functools.partial(answer, route=each))
                for each in client_routes.ROUTES
            ]
            routes += [route("GET", f"{prefix}/info", self._info), route("GET", f"{prefix}/v1/models", self._list)]
        routes += [
            route("POST PUT", "/explanations/{name}", self._explain),
            route("GET", "/v1/models/{name}", self._describe),
            route("GET", "/metrics", self._metrics),
            route("GET", "/openapi.json", self._openapi),
            route("GET", "/execution-parameters", self._execution_parameters),
            route("GET", "/", self._page),
        ]
        if model_root:
            endpoint = MultiModel(self._models, model_root)
            routes += [route("POST", "/models", endpoint.load), route("GET", "/models", endpoint.list)]
            routes += [
                route("GET", "/models/{name}", endpoint.describe),
                route("DELETE", "/models/{name}", endpoint.unload),
            ]
        return [*routes, Route("/{path:path}", _Endpoint(self, self._no_route))]

    async def handle(self, exchange: Exchange, handler: Handler, guarded: bool) -> None:
        try:
            if guarded and self._key and not exchange.has_key(self._key):
                raise RequestError(Kind.UNAUTHORIZED, "The key is missing or wrong. Send 'Authorization: Bearer KEY'.")
            if reply := await handler(exchange):
                await exchange.send(reply)
        except CallerLeft:
            self._count(exchange, ABANDONED)
            log_departure(exchange.name, exchange.began)
        except Exception as raised:
            error = as_request_error(raised)
            self._count(exchange, error.kind.label)
            log_failure(exchange.name, error, BUSY)
            if not exchange.replying:
                reply = render.error_for_caller(error, exchange.headers, self._settings, BUSY)
                await exchange.send(reply, self._headers_for(error, exchange.scope))

    def _count(self, exchange: Exchange, outcome: str) -> None:
        version = exchange.model.version if exchange.model else None
        (version.metrics if version else self._unassigned).count_request(outcome, exchange.began)

    def _headers_for(self, error: RequestError, scope: Scope) -> dict[str, str]:
        if error.kind is Kind.UNAUTHORIZED:  # A browser asks its user only for a password.
            is_page = (scope["method"], scope["path"]) == ("GET", "/")
            return {"WWW-Authenticate": 'Basic realm="safeserve", charset="UTF-8"' if is_page else "Bearer"}
        return {"Allow": ", ".join(self._methods(scope))} if error.kind is Kind.WRONG_METHOD else {}

    def _methods(self, scope: Scope) -> list[str]:
        others = [route for route in self._routes if route.matches(scope)[0] is Match.PARTIAL]
        return sorted({method for route in others for method in route.methods or ()})

    async def _no_route(self, exchange: Exchange) -> Reply:
        if methods := self._methods(exchange.scope):
            raise RequestError(Kind.WRONG_METHOD, f"This route takes {' or '.join(methods)}.")
        last = "/" + exchange.scope["path"].rstrip("/").rpartition("/")[2]
        similar = [each.path for each in client_routes.ROUTES if each.path.endswith(last)]
        hint = f"Did you mean {' or '.join(similar)}?" if similar else "/openapi.json lists the routes."
        raise RequestError(Kind.NOT_FOUND, f"There is no such route. {hint}", exchange.scope["path"])

    async def _explain(self, exchange: Exchange) -> None:
        exchange.headers["explain"] = "True"  # as TorchServe tells its worker
        await self.predictions.answer(exchange, route=None)

    async def _health(self, _: Exchange) -> Reply:
        """It needs no key, so it names no model and no cause."""
        healthy = not self.draining and (self._may_be_empty or any(model.can_serve for model in self._models))
        status = "Healthy" if healthy else "Draining" if self.draining else "Unhealthy"
        return render.json_reply({"status": status}, 200 if healthy else 503)

    async def _list(self, exchange: Exchange) -> Reply:
        name = exchange.scope["path_params"].get("name")
        models = [self._models.named(name)] if name else sorted(self._models, key=lambda model: model.name)
        return render.json_reply({"object": "list", "data": list(map(reports.listed, models))})

    async def _describe(self, exchange: Exchange) -> Reply:
        return render.json_reply(reports.listed(self._models.named(exchange.scope["path_params"]["name"])))

    async def _info(self, exchange: Exchange) -> Reply:
        in_url = parts.split(bytearray(), "", exchange.scope["query_string"]).get("model")
        name = exchange.scope["path_params"].get("name") or (in_url and in_url.content.decode(errors="replace"))
        model = self._models.named(name) if name else await self._models.suiting(())
        return render.json_reply(reports.info(model, await model.ready()))

    async def _metrics(self, _: Exchange) -> Reply:
        return self._prometheus.reply()

    async def _openapi(self, _: Exchange) -> Reply:
        return render.json_reply(openapi.describe([model.name for model in self._models], self._key is not None))

    async def _execution_parameters(self, _: Exchange) -> Reply:
        """With two requests open, one is parsed while the other runs. SageMaker allows 100 MB for both together."""
        limits = [model.version.settings.max_body_bytes for model in self._models if model.version]
        megabytes = min(max(1, min(limits, default=self._settings.max_body_bytes) // 2**20), 50)
        return render.json_reply(
            {"MaxConcurrentTransforms": 2, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": megabytes}
        )

    async def _page(self, _: Exchange) -> Reply:
        return _page()


class _Endpoint:
    """Starlette hands a request to an object as plain ASGI, so that a handler can watch for its caller leaving."""

    def __init__(self, app: App, handler: Handler, guarded: bool = True) -> None:
        self._app, self._handler, self._guarded = app, handler, guarded

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app.handle(Exchange(scope, receive, send), self._handler, self._guarded)


@functools.cache
def _page() -> Reply:
    """Its policy lets a browser run the page's own script and style, and nothing else."""
    page = Path(__file__).with_name("page.html").read_bytes()
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for tag, content in re.findall(rb"(?s)<(script|style)>(.*?)</\1>", page):
        policy += f"; {tag.decode()}-src 'sha256-{base64.b64encode(hashlib.sha256(content).digest()).decode()}'"
    return Reply(200, "text/html; charset=utf-8", page, headers={"Content-Security-Policy": policy})
