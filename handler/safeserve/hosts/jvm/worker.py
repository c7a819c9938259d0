"""The host adapter: finds the model, starts the service, and reports to the host."""

import dataclasses
import os
import re
import time
from pathlib import Path
from typing import Any

from safeserve.checkpoint import archive, hub
from safeserve.checkpoint.folder import inspect
from safeserve.checkpoint.locate import has_model
from safeserve.core import machine
from safeserve.core.errors import FatalError
from safeserve.core.log import log, log_to_stderr
from safeserve.core.settings import KEY_VARIABLE, Settings, trusts_code
from safeserve.hosts.jvm import manifest, status_files
from safeserve.hosts.jvm.batches import BatchHandler
from safeserve.hosts.jvm.contexts import is_torchserve
from safeserve.hosts.jvm.launch import Launch
from safeserve.hosts.jvm.status_files import Losses
from safeserve.ipc.messages import ModelSpec
from safeserve.service.hooks import Hooks, find_hooks
from safeserve.service.metrics import Metrics
from safeserve.service.service import Service
from safeserve.supervisor.supervisor import Status, Supervisor

_HOST_START_TIMEOUT = 120  # TorchServe's, for an archive that sets none


class Worker:
    def __init__(self, context: Any, prefer_hub: bool = False) -> None:
        log_to_stderr()
        # We want the bytes: the host's own decoding loses charsets, and on MMS a bad body kills the worker.
        os.environ["TS_DECODE_INPUT_REQUEST"] = os.environ["MMS_DECODE_INPUT_REQUEST"] = "false"
        self._context = context
        self._status_dir = os.environ.get("SAFESERVE_STATUS_DIR", "")
        self._launch = launch = Launch.read()
        self._inherited = status_files.take_over(Path(self._status_dir), launch.began) if launch else Losses()
        self._metrics = Metrics(lost_workers=min(1, self._inherited.workers))
        self._published: tuple[float, Status] = (0.0, {})
        self._service: Service | None = None
        self._files_version: str | None = None
        self._busy_until = 0.0
        supervisor = None
        try:
            if KEY_VARIABLE in os.environ:
                raise FatalError(f"{KEY_VARIABLE} is set, and this host cannot check it. Use --server builtin.")
            model, code = _find_model(context, prefer_hub, launch)
            # Our code may have come in SageMaker's code folder, and the model from elsewhere.
            beside = archive.PACKAGE.parent
            hooks = Hooks(find_hooks(beside if beside.name == "code" else code))
            self._settings, self._status_dir = model.settings, model.settings.status_dir
            supervisor = Supervisor(model, self._observe)
            proven = launch.files_version if launch else None
            service = Service(supervisor, model.settings, self._metrics, hooks, self._with_losses, files_version=proven)
            continuous = bool(_host_config(context).get("continuousBatching"))
            self.batches = BatchHandler(service, continuous, hooks.defined, launch.port if launch else None)
        except FatalError as error:
            if supervisor:
                supervisor.close()
            log.error("the model cannot serve: %s", error)
            self._write_status({"ready": False, "error": str(error)})
            raise FatalError(str(error)) from None
        self._files_version, self._service = supervisor.files_version, service

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[bytes]:
        self._busy_until = time.monotonic() + manifest.response_timeout(self._settings)
        try:
            return self.batches.handle(data, context)
        finally:
            self._busy_until = 0.0

    def _with_losses(self, status: Status) -> Status:
        return status | {
            "restarts": status["restarts"] + self._inherited.engines,
            "worker_restarts": self._inherited.workers,
        }

    def _observe(self, status: Status) -> None:
        """Called on the supervisor's thread."""
        service = self._service
        if leaving := status["error"] and service:
            log.error("the model can no longer serve, so this worker exits: %s", status["error"])
            time.sleep(1)  # for the replies to the open requests, since the launcher ends the host on reading the error
        if service and self._launch and (launch := Launch.read()) and launch.stop_at:
            service.admission.stop_by(launch.stop_at)
        now = time.monotonic()
        drained = bool(service and service.admission.drained(now))
        if service and service.admission.out_of_time(now):  # A reply that says so is better than a reset.
            service.refuse_the_rest()
        status = status | {
            "ready": status["ready"] and bool(service),
            "drained": drained,
            "files_version": self._files_version,
        }
        then, before = self._published
        if now - then >= 1 or any(status[name] != before[name] for name in ("ready", "mode", "error", "drained")):
            self._published = (now, status)
            self._write_status(self._with_losses(status) | {"busy": now < self._busy_until or not service})
            self._send_metrics(status)
        if leaving:
            os._exit(1)

    def _write_status(self, status: Status) -> None:
        if self._status_dir:
            status_files.write(Path(self._status_dir), status)

    def _send_metrics(self, status: Status) -> None:
        if not is_torchserve(self._context):
            return
        from ts.metrics.dimension import Dimension
        from ts.metrics.metric_type_enum import MetricTypes

        for (name, label), value, gauge in self._metrics.updates(status):
            labels = [label] if label else []
            if gauge:  # Counters from several workers add up; their gauges would overwrite each other.
                labels.append(("gpu", str(self._context.system_properties.get("gpu_id") or 0)))
            # TorchServe's metric lines are split at colons and commas, and a backend's name may hold one.
            dimensions = [Dimension(key, re.sub(r"[^\w.-]", ".", text)) for key, text in labels]
            kind = MetricTypes.GAUGE if gauge else MetricTypes.COUNTER
            self._context.metrics.add_metric(name, round(value, 3), "count", None, dimensions, kind)


def _find_model(context: Any, prefer_hub: bool, launch: Launch | None) -> tuple[ModelSpec, Path]:
    model_dir, named = Path(context.system_properties["model_dir"]).resolve(), os.environ.get("HF_MODEL_ID")
    if named and (prefer_hub or not has_model(model_dir)):
        model_dir = hub.download(named, trusts_code(os.environ))
    checkpoint = inspect(model_dir)
    settings, config = Settings(**checkpoint.chosen(os.environ)), _host_config(context)
    gpu = context.system_properties.get("gpu_id")
    if not settings.workers and gpu is None:  # Unless told otherwise, both hosts start a worker for each core.
        settings = dataclasses.replace(settings, workers=config.get("minWorkers") or machine.cpu_limit())
    if is_torchserve(context):  # It kills a worker that is still loading at its own limit, so ours has to come first.
        limit = 0.9 * config.get("startupTimeout", _HOST_START_TIMEOUT)
        settings = dataclasses.replace(settings, start_timeout=min(settings.start_timeout, limit))
    version = launch.archive_version if launch else checkpoint.version  # The launcher writes a manifest of its own.
    return ModelSpec(checkpoint.root.resolve(), settings, gpu or 0, version), checkpoint.code


def _host_config(context: Any) -> dict[str, Any]:
    return getattr(context, "model_yaml_config", None) or {}
