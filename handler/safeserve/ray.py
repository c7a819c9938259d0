"""A Ray Serve application: `serve run safeserve.ray:app model=./my-model max_replicas=8`."""

import asyncio
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from starlette.types import ASGIApp

from safeserve.archives.source import for_other_machines, name_of
from safeserve.core import extras
from safeserve.core.errors import FatalError
from safeserve.core.log import log, log_to_stderr
from safeserve.core.settings import KEY_VARIABLE
from safeserve.hosts.builtin import guard
from safeserve.hosts.builtin.app import App, prepare_process
from safeserve.hosts.builtin.keeper import Keeper
from safeserve.hosts.builtin.options import Options
from safeserve.hosts.builtin.version import server_settings

extras.require("ray", "This is an application for Ray Serve")
from ray import serve  # noqa: E402

__all__ = ["app"]

_TARGET_REQUESTS = 8  # in a replica, where they share forward passes


def app(args: Mapping[str, Any]) -> serve.Application:
    """Takes `model`, Ray's `min_replicas`, `max_replicas`, `num_cpus` and `num_gpus`, and any setting."""
    flags = dict(args)
    if not (model := str(flags.pop("model", ""))):
        raise FatalError("Name the model, as in: serve run safeserve.ray:app model=./my-model")
    gpus, cores = float(flags.pop("num_gpus", 0)), float(flags.pop("num_cpus", 1))
    least = int(flags.pop("min_replicas", 1))
    most = int(flags.pop("max_replicas", max(least, 4)))
    hosts, origins = _listed(flags.pop("allowed_host", [])), _listed(flags.pop("cors_origin", []))
    options = Options(
        models={name_of(model): for_other_machines(model)},
        flags=flags,
        # Ray does not hide a node's GPUs from a replica that has reserved none, so all would crowd onto the first.
        defaults={"threads": max(1, int(cores))} | ({} if gpus else {"device": "cpu"}),
        key_digest=guard.digest_of(os.environ.get(KEY_VARIABLE)),
        allowed_hosts=guard.host_names(hosts),
        cors_origins=guard.origins(origins),
        any_path=True,
    )
    most_open = server_settings(flags).max_open_requests
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="safeserve",
        autoscaling_config={"min_replicas": least, "max_replicas": most, "target_ongoing_requests": _TARGET_REQUESTS},
        # Requests that wait in Ray's proxy are outside our admission and our time-out.
        max_ongoing_requests=most_open,
        max_queued_requests=most_open,
        health_check_period_s=2,
        ray_actor_options={"num_cpus": cores, "num_gpus": gpus},
    )
    return deployment.bind(options)


def _listed(value: Any) -> list[str]:
    return value.split(",") if isinstance(value, str) else list(value)


class _Replica:
    """Ray sends it no request until the model has answered, and replaces it if the model no longer can."""

    async def __init__(self, options: Options) -> None:  # type: ignore[misc]
        own_key = guard.digest_of(os.environ.pop(KEY_VARIABLE, None))  # No engine, hook or compiler needs it.
        options = dataclasses.replace(options, key_digest=options.key_digest or own_key)
        log_to_stderr()
        if not options.key_digest:  # With a config file, Ray runs none of our code where its user set the variable.
            log.warning("%s is not set on the cluster, so anyone who can reach Ray's proxy is answered", KEY_VARIABLE)
        prepare_process()
        self._keeper = Keeper(options)
        self._application = App(self._keeper, options)
        await self._keeper.load()
        self._watching = asyncio.create_task(self._keeper.watch())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._application

    async def __del__(self) -> None:
        await self._keeper.models.close()

    async def check_health(self) -> None:
        if self._watching.done():
            self._watching.result()
