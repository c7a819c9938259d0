"""The ASGI application: its routes, and the errors of requests that reach no model."""

import asyncio
import base64
import functools
import gc
import hashlib
import logging
import re
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from starlette.routing import Match, Route, Router
from starlette.types import Receive, Scope, Send

from safeserve.core.errors import Kind, RequestError
from safeserve.hosts.builtin import client_routes, openapi, reports, tracing
from safeserve.hosts.builtin.exchange import CallerLeft, Exchange
from safeserve.hosts.builtin.guard import Guard, with_cors
from safeserve.hosts.builtin.instance import BUSY
from safeserve.hosts.builtin.keeper import Keeper
from safeserve.hosts.builtin.options import Options
from safeserve.hosts.builtin.predictions import Predictions
from safeserve.hosts.builtin.sagemaker import MultiModel
from safeserve.hosts.builtin.version import server_settings
from safeserve.service.metrics import ABANDONED, Metrics
from safeserve.service.service import as_request_error, log_departure, log_failure
from safeserve.wire import render
from safeserve.wire.message import Reply, RouteRules

Handler = Callable[[Exchange], Awaitable[Reply | None]]  # None: it has sent the reply itself

_BY_NAME = "/predictions/{name}"
_OPENAI = RouteRules(openai_errors=True)
# On these, the body's keys say what is wanted. They are TorchServe's, but for the root.
_GENERAL = {
    **dict.fromkeys(("/invocations", _BY_NAME, f"{_BY_NAME}/v1", "/models/{name}/invoke"), RouteRules()),
    f"{_BY_NAME}/v1/{{rest:path}}": _OPENAI,
    "/": RouteRules(is_root=True),
}


def prepare_process() -> None:
    """For the process that runs the application, from within its event loop."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(256))  # Each model that loads has one waiting.
    sys.setswitchinterval(0.0001)  # how long a thread that parses a large body may keep the event loop waiting
    gc.freeze()  # A full collection stops every thread, so it should not walk the imports.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # It would quote bodies.


@dataclass(frozen=True)
class _Endpoint:
    """Starlette hands a request to an object as plain ASGI, so that a handler can watch for its caller leaving."""

    app: "App"
    route: str
    handler: Handler
    rules: RouteRules
    guarded: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self.route, self.rules)
        handle = functools.partial(self.app.handle, exchange, self.handler, self.guarded)
        await (self.app.tracing.run(exchange, handle) if self.app.tracing else handle())


class App:
    def __init__(self, keeper: Keeper, options: Options) -> None:
        self._keeper, self._models, self._options = keeper, keeper.models, options
        self._settings = server_settings(options.flags)
        self.predictions = Predictions(self._models, self._settings)
        self.tracing = tracing.from_environment()
        self._guard = Guard(options)
        self._unassigned = Metrics()
        self._prometheus = reports.Prometheus(self._models, self._unassigned)
        self._routes = self._make_routes()
        self._router = with_cors(Router(self._routes, redirect_slashes=False), options)
        second_port = _Endpoint(self, "/metrics", self._metrics_as_on_torchserve, RouteRules(), guarded=True)
        self._metrics_router = Router([Route("/metrics", second_port, methods=["GET"])])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        metrics_port = self._options.metrics_port
        for_metrics = metrics_port is not None and scope["server"][1] == metrics_port
        await (self._metrics_router if for_metrics else self._router)(scope, receive, send)

    def _make_routes(self) -> list[Route]:
        routes: list[Route] = []

        def add(
            methods: str, path: str, handler: Handler, rules: RouteRules | None = None, guarded: bool = True
        ) -> None:
            endpoint = _Endpoint(self, path, handler, rules or RouteRules(), guarded)
            routes.append(Route(path, endpoint, methods=methods.split() or None))

        answer = self.predictions.answer
        for prefix in ("", _BY_NAME):
            add("POST", f"{prefix}/v1/responses", _point_to_chat, _OPENAI)
        for path, rules in _GENERAL.items():
            add("POST PUT", path, answer, rules)
        add("GET POST", "/ping", self._health, guarded=False)
        add("GET", "/health", self._health, guarded=False)
        for prefix in ("", _BY_NAME):
            for each in client_routes.ROUTES:
                add("POST", prefix + each.path, functools.partial(answer, route=each), each.rules)
            add("GET", f"{prefix}/info", self._info)
            add("GET", f"{prefix}/v1/models", self._list, _OPENAI)
        add("POST PUT", "/explanations/{name}", functools.partial(answer, explains=True))
        add("GET", "/v1/models/{name}", self._describe, _OPENAI)
        add("GET", "/metrics", self._metrics)
        add("GET", "/openapi.json", self._openapi)
        add("GET", "/execution-parameters", self._execution_parameters)
        add("GET", "/", self._page)
        if self._options.model_root:
            multi_model = MultiModel(self._models, self._options.model_root)
            add("POST", "/models", multi_model.load)
            add("GET", "/models", multi_model.list)
            add("GET", "/models/{name}", multi_model.describe)
            add("DELETE", "/models/{name}", multi_model.unload)
        if self._options.any_path:
            add("POST PUT", "/explanations", functools.partial(answer, explains=True))
            add("POST PUT", "/{path:path}", answer)
        add("", "/v1/{path:path}", self._no_route, _OPENAI)
        add("", "/{path:path}", self._no_route)
        return routes

    async def handle(self, exchange: Exchange, handler: Handler, guarded: bool) -> None:
        try:
            if guarded:
                await self._guard.check(exchange)
            if reply := await handler(exchange):
                await exchange.send(reply)
        except (CallerLeft, asyncio.CancelledError) as left:  # Ray cancels the task of a caller who has left.
            self._count(exchange, ABANDONED)
            log_departure(exchange.name, exchange.began)
            if not isinstance(left, CallerLeft):
                raise
        except Exception as raised:
            error = as_request_error(raised)
            self._count(exchange, error.kind.label)
            log_failure(exchange.name, error, BUSY)
            if exchange.status is None:
                reply = render.error_for_caller(error, exchange.headers, exchange.rules, self._settings, BUSY)
                await exchange.send(reply, self._headers_for(error, exchange.scope))
        finally:
            if self._options.access_log:
                exchange.log()

    def _count(self, exchange: Exchange, outcome: str) -> None:
        version = exchange.model.version if exchange.model else None
        (version.metrics if version else self._unassigned).count_request(outcome, exchange.began)

    def _headers_for(self, error: RequestError, scope: Scope) -> dict[str, str]:
        if error.kind is Kind.UNAUTHORIZED:  # A browser asks its user only for a password.
            is_page = scope["method"] == "GET" and scope["path"].rstrip("/") == scope.get("root_path", "").rstrip("/")
            return {"WWW-Authenticate": 'Basic realm="safeserve", charset="UTF-8"' if is_page else "Bearer"}
        return {"Allow": ", ".join(self._methods(scope))} if error.kind is Kind.WRONG_METHOD else {}

    def _methods(self, scope: Scope) -> list[str]:
        others = [route for route in self._routes if route.matches(scope)[0] is Match.PARTIAL]
        return sorted({method for route in others for method in route.methods or ()})

    async def _no_route(self, exchange: Exchange) -> Reply:
        if methods := self._methods(exchange.scope):
            is_preflight = "access-control-request-method" in exchange.headers
            hint = " For a page in a browser, give the server --cors-origin." if is_preflight else ""
            raise RequestError(Kind.WRONG_METHOD, f"This route takes {' or '.join(methods)}.{hint}")
        last = "/" + exchange.scope["path"].rstrip("/").rpartition("/")[2]
        similar = [each.path for each in client_routes.ROUTES if each.path.endswith(last)]
        hint = f"Did you mean {' or '.join(similar)}?" if similar else "/openapi.json lists the routes."
        raise RequestError(Kind.NOT_FOUND, f"There is no such route. {hint}", exchange.scope["path"])

    @property
    def _is_healthy(self) -> bool:
        may_be_empty = self._options.model_root is not None
        return not self._keeper.draining and (may_be_empty or any(model.can_serve for model in self._models))

    async def _health(self, _: Exchange) -> Reply:
        """It needs no key, so it names no model and no cause."""
        if self._is_healthy:
            return render.json_reply({"status": "Healthy"})
        return render.json_reply({"status": "Draining" if self._keeper.draining else "Unhealthy"}, 503)

    async def _list(self, exchange: Exchange) -> Reply:
        name = exchange.scope["path_params"].get("name")
        models = [self._models.named(name)] if name else sorted(self._models, key=lambda model: model.name)
        listed = list(map(reports.listed, models))
        about_server = {"warnings": self._models.warnings, "needs_key": self._options.key_digest is not None}
        return render.json_reply({"object": "list", "data": listed, **about_server})

    async def _describe(self, exchange: Exchange) -> Reply:
        return render.json_reply(reports.listed(self._models.named(exchange.scope["path_params"]["name"])))

    async def _info(self, exchange: Exchange) -> Reply:
        model = self.predictions.model_in_url(exchange) or await self._models.suiting(())
        return render.json_reply(reports.info(model, await model.ready()))

    async def _metrics(self, _: Exchange) -> Reply:
        return self._prometheus.reply()

    async def _metrics_as_on_torchserve(self, _: Exchange) -> Reply:
        """--metrics-port has the same series on either server."""
        return reports.Prometheus(self._models, self._unassigned, last_bucket="Inf").reply()

    async def _openapi(self, _: Exchange) -> Reply:
        needs_key = self._options.key_digest is not None
        return render.json_reply(openapi.describe([model.name for model in self._models], needs_key))

    async def _execution_parameters(self, _: Exchange) -> Reply:
        """With two requests open, one is parsed while the other runs. SageMaker allows 100 MB for both together."""
        limits = [model.version.settings.max_body_bytes for model in self._models if model.version]
        megabytes = min(max(1, min(limits, default=self._settings.max_body_bytes) // 2**20), 50)
        return render.json_reply(
            {"MaxConcurrentTransforms": 2, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": megabytes}
        )

    async def _page(self, _: Exchange) -> Reply:
        """TEI's and TGI's health checks ask for the root, so its status is that of the ping."""
        return _page()._replace(status=200 if self._is_healthy else 503)


async def _point_to_chat(_: Exchange) -> Reply:
    message = (
        "OpenAI's Responses API is not offered. Post to /v1/chat/completions: in Vercel's AI SDK, that is "
        "openai.chat(MODEL), and in OpenAI's own, client.chat.completions."
    )
    raise RequestError(Kind.NOT_FOUND, message)


@functools.cache
def _page() -> Reply:
    """Its policy lets a browser run the page's own script and style, and nothing else."""
    page = Path(__file__).with_name("page.html").read_bytes()
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for tag, content in re.findall(rb"(?s)<(script|style)>(.*?)</\1>", page):
        policy += f"; {tag.decode()}-src 'sha256-{base64.b64encode(hashlib.sha256(content).digest()).decode()}'"
    return Reply(200, "text/html; charset=utf-8", page, headers={"Content-Security-Policy": policy})
