"""A Ray Serve application: `serve run safeserve.ray:app model=./my-model max_replicas=8`."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import anyio
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from safeserve.archives.source import for_other_machines, open_model
from safeserve.builtin import parts
from safeserve.builtin.version import server_settings
from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.settings import KEY_VARIABLE
from safeserve.local.session import Session
from safeserve.wire import render
from safeserve.wire.message import Incoming, Reply

__all__ = ["app"]

_OPEN_REQUESTS = 32  # in a replica, where they share forward passes


def app(args: Mapping[str, Any]) -> serve.Application:
    """Takes `model`, Ray's `min_replicas`, `max_replicas`, `num_cpus` and `num_gpus`, and any setting."""
    flags = dict(args)
    if not (model := flags.pop("model", None)):
        raise FatalError("Name the model, as in: serve run safeserve.ray:app model=./my-model")
    _refuse_a_key()
    gpus = float(flags.pop("num_gpus", 0))
    # Ray does not hide a node's GPUs from a replica that has reserved none, so all of them would crowd onto the first.
    defaults: dict[str, Any] = {} if gpus else {"device": "cpu"}
    least, cores = int(flags.pop("min_replicas", 1)), float(flags.pop("num_cpus", 1))
    most = int(flags.pop("max_replicas", max(least, 4)))
    deployment = serve.deployment(
        _Replica,
        name="safeserve",
        autoscaling_config={
            "min_replicas": least,
            "max_replicas": most,
            "target_ongoing_requests": _OPEN_REQUESTS // 4,
        },
        max_ongoing_requests=_OPEN_REQUESTS,
        # Those in Ray's proxy are outside our admission and our time-out.
        max_queued_requests=server_settings(flags).max_open_requests,
        health_check_period_s=2,
        ray_actor_options={"num_cpus": cores, "num_gpus": gpus},
    )
    return deployment.bind(for_other_machines(str(model)), flags, defaults | {"threads": max(1, int(cores))})


def _refuse_a_key() -> None:
    if KEY_VARIABLE in os.environ:
        raise FatalError(f"{KEY_VARIABLE} is set, and Ray Serve cannot check it. Use safeserve serve --server builtin.")


class _Replica:
    """Ray sends it no request until the model has answered, and replaces it if the model no longer can."""

    def __init__(self, model: str, flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._resources = contextlib.ExitStack()
        _refuse_a_key()
        source = self._resources.enter_context(open_model(model, flags))
        self._session = self._resources.enter_context(contextlib.closing(Session(source, flags, defaults)))

    def __del__(self) -> None:
        self._resources.close()

    def check_health(self) -> None:
        if not (status := self._session.status())["ready"]:
            raise FatalError(status["error"])

    async def __call__(self, request: Request) -> Response:
        route = request.url.path.rstrip("/").split("/")
        if route[-1] in ("ping", "health"):
            ready = self._session.status()["ready"]
            return JSONResponse({"status": "Healthy" if ready else "Unhealthy"}, 200 if ready else 503)
        headers = dict(request.headers) | ({"explain": "True"} if "explanations" in route[-2:] else {})
        try:
            reply = await self._answer(request, headers)
        except RequestError as error:
            reply = render.error_for_caller(error, headers, self._session.settings, busy_status=503)
        ours = {"X-Safeserve-Model": self._session.model_version, "X-Safeserve-Warning": reply.warning}
        sent = {name: value for name, value in {**reply.headers, **ours}.items() if value}
        return Response(reply.body, reply.status, sent, reply.content_type)

    async def _answer(self, request: Request, headers: dict[str, str]) -> Reply:
        body, most = bytearray(), self._session.settings.max_body_bytes
        async for piece in request.stream():
            body += piece
            if len(body) > most:
                raise RequestError(Kind.TOO_LARGE, f"The body has more than {most:,} bytes (max_body_bytes). Split it.")
        found = parts.split(body, headers.get("content-type", ""), request.scope["query_string"])
        return await anyio.to_thread.run_sync(self._session.send, Incoming(found, headers))
