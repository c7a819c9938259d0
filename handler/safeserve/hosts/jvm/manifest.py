"""The files that make a folder, or a zip of one, into a model that a host loads with our handler."""

import json
import math
import re

from safeserve.checkpoint import archive
from safeserve.core.settings import Settings

MODEL_FOLDER = "model"
RESPONSE_MARGIN = 30  # seconds by which the host's time-out follows ours, so that the caller gets our 504


def model_name(name: str) -> str:
    """As close to `name` as TorchServe allows."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).lstrip("_.-") or "model"


def response_timeout(settings: Settings) -> float:
    """The host's, which has to outlast ours."""
    return max(settings.request_timeout, settings.stream_timeout or 0) + RESPONSE_MARGIN


def host_files(name: str, version: str, settings: Settings, continuous: bool) -> dict[str, str]:
    """With `continuous`, a request is answered as soon as it is done, rather than with the rest of its batch."""
    # An idle worker holds the lock on TorchServe's queue, and one with open requests would wait for it.
    continuous &= settings.workers <= 1
    manifest = {
        "runtime": "python",
        "model": {
            "modelName": name,
            "modelVersion": version,
            "handler": "safeserve.handler:handle",
            "configFile": "model-config.yaml",
        },
        **archive.mark(),
    }
    config = {
        # Left alone, TorchServe starts a worker per core, each with its own copy of the model.
        "minWorkers": settings.workers or 1,
        "maxWorkers": settings.workers or 1,
        # With room to spare, so that a request that does not fit reaches us and is refused, and does not wait unseen.
        "batchSize": settings.max_open_requests + 128 if continuous else 32,
        "continuousBatching": json.dumps(continuous),
        "maxBatchDelay": 1,  # 0 would be read as 100 ms
        "responseTimeout": math.ceil(response_timeout(settings)),
        "startupTimeout": math.ceil(settings.start_timeout / 0.9),
    }
    return {
        archive.MANIFEST: json.dumps(manifest, indent=2) + "\n",
        "model-config.yaml": "".join(f"{key}: {value}\n" for key, value in config.items()),
    }
