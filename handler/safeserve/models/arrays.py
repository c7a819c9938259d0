"""A model's weights as NumPy arrays in float32."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from safeserve.checkpoint.weights import QUANTISED, plain_name


def read(files: list[Path]) -> dict[str, NDArray[Any]]:
    """It imports torch only for what NumPy cannot read: a pickle, bfloat16, or bitsandbytes' formats."""
    if not all(map(_is_plain, files)):
        from safeserve.models import state_dict

        return {name: tensor.float().numpy().copy() for name, tensor in state_dict.read(files).items()}
    found: dict[str, NDArray[Any]] = {}
    for path in files:
        with safe_open(str(path), "np") as file:
            names = {key: name for key in file.keys() if (name := plain_name(key))}  # noqa: SIM118
            found |= {name: file.get_tensor(key).astype(np.float32) for key, name in names.items()}
    return found


def _is_plain(path: Path) -> bool:
    if path.suffix != ".safetensors":
        return False
    with safe_open(str(path), "np") as file:
        keys = file.keys()
        return not any(QUANTISED.match(key) or file.get_slice(key).get_dtype().startswith(("BF", "F8")) for key in keys)
