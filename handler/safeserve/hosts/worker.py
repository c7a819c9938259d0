"""The host adapter: translates between TorchServe's calls and the service."""

import contextlib
import dataclasses
import json
import os
import re
import time
from pathlib import Path
from typing import Any

from safeserve.checkpoint.folder import inspect
from safeserve.core.cache import write_json
from safeserve.core.errors import StartError
from safeserve.core.log import log, log_to_stderr
from safeserve.core.protocol import Model
from safeserve.core.settings import Settings, gather
from safeserve.hosts import manifest
from safeserve.hosts.metrics import Metrics
from safeserve.hosts.service import Service
from safeserve.supervisor.supervisor import Status, Supervisor
from safeserve.wire.message import JSON, Incoming, Part

_HOST_START_TIMEOUT = 120  # TorchServe's, for an archive that sets none


class Worker:
    def __init__(self, context: Any) -> None:
        log_to_stderr()
        # We want the bytes: the host's own decoding loses charsets, and on MMS a bad body kills the worker.
        os.environ["TS_DECODE_INPUT_REQUEST"] = os.environ["MMS_DECODE_INPUT_REQUEST"] = "false"
        self._context = context
        self._metrics = Metrics()
        self._status_dir = os.environ.get("SAFESERVE_STATUS_DIR", "")
        self._published: tuple[float, Status] = (0.0, {})
        self._loaded = False
        self._busy_until = 0.0
        supervisor = None
        try:
            model = _find_model(context)
            self._settings, self._status_dir = model.settings, model.settings.status_dir
            supervisor = Supervisor(model, self._observe)
            self._service = Service(supervisor, model.settings, self._metrics)
        except StartError as error:
            if supervisor:
                supervisor.close()
            log.error("the model cannot serve: %s", error)
            self._write_status({"ready": False, "error": str(error)})
            raise StartError(str(error)) from None
        self._loaded = True

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[bytes]:
        self._busy_until = time.monotonic() + self._settings.request_timeout + manifest.RESPONSE_MARGIN
        batch = [_incoming(fields, context.get_all_request_header(place)) for place, fields in enumerate(data)]
        replies = self._service.handle(batch, [context.get_request_id(place) for place in range(len(data))])
        for place, reply in enumerate(replies):
            context.set_response_status(reply.status, "", place)  # Any other phrase can kill the worker.
            context.set_response_content_type(place, reply.content_type)
        self._busy_until = 0.0
        return [reply.body for reply in replies]

    def _observe(self, status: Status) -> None:
        """Called on the supervisor's thread."""
        now = time.monotonic()
        status = status | {"ready": status["ready"] and self._loaded}
        then, before = self._published
        if now - then >= 1 or any(status[name] != before[name] for name in ("ready", "mode", "error")):
            self._published = (now, status)
            self._write_status(status | {"busy": now < self._busy_until or not self._loaded})
            self._send_metrics(status)
        if status["error"] and self._loaded:
            log.error("the model can no longer serve, so this worker exits: %s", status["error"])
            time.sleep(1)  # for the replies to the open requests
            os._exit(1)

    def _write_status(self, status: Status) -> None:
        if self._status_dir:
            with contextlib.suppress(OSError):
                Path(self._status_dir).mkdir(parents=True, exist_ok=True)
                write_json(Path(self._status_dir, f"{os.getpid()}.json"), status)

    def _send_metrics(self, status: Status) -> None:
        if not type(self._context).__module__.startswith("ts."):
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


def _find_model(context: Any) -> Model:
    model_dir = Path(context.system_properties["model_dir"]).resolve()
    manifest.check_format(model_dir)
    folder = inspect(model_dir).root.resolve()
    settings = Settings(**gather(folder, os.environ))
    # The host kills a worker that is still loading at its own limit, so ours has to come first.
    host_limit = (getattr(context, "model_yaml_config", None) or {}).get("startupTimeout", _HOST_START_TIMEOUT)
    settings = dataclasses.replace(settings, start_timeout=min(settings.start_timeout, 0.9 * host_limit))
    return Model(folder, settings, context.system_properties.get("gpu_id") or 0)


def _incoming(fields: dict[str, Any], raw_headers: dict[str, Any]) -> Incoming:
    """The host keeps each field's content type among the headers, as a dict under the field's name."""
    parts = {}
    for name, value in fields.items():
        about = raw_headers.get(name)
        if isinstance(value, bytes | bytearray):
            parts[name] = Part(bytes(value), about.get("content-type", "") if isinstance(about, dict) else "")
        else:  # An envelope, or a handler that wraps ours, has already parsed it.
            parts[name] = Part(json.dumps(value).encode(), JSON)
    return Incoming(parts, {name.lower(): value for name, value in raw_headers.items() if isinstance(value, str)})
