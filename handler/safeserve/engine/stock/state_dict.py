"""Weights as a dict of plain tensors, for the files that transformers would misread."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import load_file

from safeserve.checkpoint.weights import QUANTISED, plain_name

State = dict[str, torch.Tensor]


def read(files: list[Path]) -> State:
    state: State = {}
    for path in files:
        saved = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        state |= {name: tensor for key, tensor in saved.items() if (name := plain_name(key))}
    layers: dict[str, State] = {}
    for found in list(filter(None, map(QUANTISED.match, state))):
        layers.setdefault(found[1], {})[found[2].removeprefix("weight.").partition(".")[0]] = state.pop(found[0])
    for layer, parts in layers.items():
        state[f"{layer}.weight"] = _expanded(state[f"{layer}.weight"], parts)
    return state


def _expanded(weight: torch.Tensor, parts: State) -> torch.Tensor:
    """bitsandbytes' formats, read without it, since it may have no kernel for this machine."""
    if "SCB" in parts:  # 8 bits, with a scale for each row
        return weight.float() * parts["SCB"].float()[:, None] / 127
    described, scales = json.loads(bytes(parts["quant_state"].tolist())), parts["absmax"]
    if "nested_absmax" in parts:  # The scales are quantised in turn.
        scales = _looked_up(scales, parts["nested_quant_map"], parts["nested_absmax"], described["nested_blocksize"])
        scales += described["nested_offset"]
    packed = weight.flatten().view(torch.uint8)
    codes = torch.stack([packed >> 4, packed & 15], dim=1).flatten()[: math.prod(described["shape"])]
    values = _looked_up(codes, parts["quant_map"], scales, described["blocksize"])
    return values.view(described["shape"]).to(getattr(torch, described["dtype"]))


def _looked_up(codes: torch.Tensor, table: torch.Tensor, scales: torch.Tensor, block: int) -> torch.Tensor:
    return table.float()[codes.long()] * scales.float().repeat_interleave(block)[: len(codes)]
