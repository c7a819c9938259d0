"""The files that make a folder, or a zip of one, into a model that TorchServe loads with our handler."""

import json
import math
import re
from pathlib import Path

from safeserve import __version__
from safeserve.core.cache import read_json
from safeserve.core.errors import StartError
from safeserve.core.settings import Settings

FORMAT = 1
MODEL_FOLDER = "model"
PACKAGE = Path(__file__).parent.parent
RESPONSE_MARGIN = 30  # seconds by which the host's time-out follows ours, so that the caller gets our 504

MANIFEST = "MAR-INF/MANIFEST.json"


def model_name(name: str) -> str:
    """As close to `name` as TorchServe allows."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).lstrip("_.-") or "model"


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
        "safeserve": {"format": FORMAT, "version": __version__},
    }
    config = {
        # Left alone, TorchServe starts a worker per core, each with its own copy of the model.
        "minWorkers": settings.workers or 1,
        "maxWorkers": settings.workers or 1,
        "batchSize": 128 if continuous else 32,
        "continuousBatching": json.dumps(continuous),
        "maxBatchDelay": 1,  # 0 would be read as 100 ms
        "responseTimeout": math.ceil(settings.request_timeout + RESPONSE_MARGIN),
        "startupTimeout": math.ceil(settings.start_timeout / 0.9),
    }
    return {
        MANIFEST: json.dumps(manifest, indent=2) + "\n",
        "model-config.yaml": "".join(f"{key}: {value}\n" for key, value in config.items()),
    }


def check_format(folder: Path) -> None:
    found = read_json(folder / MANIFEST).get("safeserve", {}).get("format", FORMAT)
    if found != FORMAT:
        raise StartError(f"The archive has format {found}, and this safeserve reads {FORMAT}. Upgrade safeserve.")
