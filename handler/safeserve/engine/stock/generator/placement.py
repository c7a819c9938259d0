"""In which number type a generator is loaded, and onto which devices."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

from safeserve.checkpoint.identity import file_stamp
from safeserve.core import extras
from safeserve.core.scratch import scratch_folder
from safeserve.engine.stock import compat
from safeserve.engine.stock.interface import Setup

_for_the_engines_life = contextlib.ExitStack()


def natural_dtype(setup: Setup) -> str:
    """The checkpoint's own, since a lower one would change the text. If the device only emulates that, float32."""
    if (asked := setup.settings.precision) not in ("auto", "int8"):
        return "float32" if asked == "int16" else asked
    if (saved := setup.checkpoint.saved_dtype) not in ("bfloat16", "float16"):
        return "float32"
    device, native = setup.device, setup.device.lower_precisions()
    if not _has_room_for_float32(setup):
        return saved if saved in native or device.name == "cpu" or not native else native[0]  # float16 on a T4
    on_kernels = device.name == "cpu" and (asked == "int8" or setup.native_leads)
    return saved if saved in native and not on_kernels else "float32"  # which is what the kernels start from


def wider_dtype(setup: Setup) -> str:
    """For a model that overflows float16. Where bfloat16 is emulated, it is slow, but takes no more memory."""
    return (
        "float32" if "bfloat16" not in setup.device.lower_precisions() and _has_room_for_float32(setup) else "bfloat16"
    )


def _has_room_for_float32(setup: Setup) -> bool:
    shapes = setup.checkpoint.weights.shapes  # With 4 bits, a number holds two weights.
    widened = sum((8 if f"{name}.quant_map" in shapes else 4) * math.prod(shape) for name, shape in shapes.items())
    return 1.5 * widened / setup.settings.num_shard <= free_memory(setup)


def free_memory(setup: Setup) -> float:
    """For each shard. They all get the same figure, so that they all decide alike."""
    free = setup.device.free_memory(setup.settings.model_parallel)
    if setup.shards:
        return setup.shards.least(free / setup.settings.num_shard if setup.device.name == "cpu" else free)
    return free


def placement(setup: Setup) -> dict[str, Any]:
    settings = setup.settings
    if not settings.is_spread:
        return {}
    extras.require("shards", f"{'num_shard' if setup.shards else 'model_parallel'} is set", "accelerate")
    if setup.shards:
        return compat.tensor_parallel(settings.num_shard)
    limits: dict[int | str, Any] = {
        int(place) if place.isdecimal() else place: size
        for place, _, size in (each.partition("=") for each in settings.max_memory)
    }
    if setup.device.name == "cpu":
        limits = {"cpu": limits.get("cpu", int(setup.device.free_memory()))}
    offload = _for_the_engines_life.enter_context(scratch_folder("offload"))
    return {"device_map": "auto", "max_memory": limits or None, "offload_folder": str(offload)}


def guard_layers_on_disk(model: Any, files: list[Path]) -> None:
    """Those layers are read from the model's own files at every step, so a step counts only if these are unchanged."""
    if "disk" not in getattr(model, "hf_device_map", {}).values():
        return
    stamps = list(map(file_stamp, files))

    def check(*_: Any) -> None:
        if list(map(file_stamp, files)) != stamps:
            os._exit(1)  # The next engine names the file that has changed.

    model.register_forward_hook(check)
