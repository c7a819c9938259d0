"""Quantizes a linear layer's weights, and lays them out for linear.c. Every mode gets them from here.

In int8, each output's weights have a scale of their own, and so has each token's input. That is not enough: a few
channels of a transformer are far larger than the rest. So each channel's mean is moved into the bias, where it stays
exact, and its spread is shared with the weights that it meets, as in SmoothQuant. Both are then rotated, which leaves
their product as it is, and spreads what is left of an outlier over a whole block.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.core import machine

PANEL = 16  # outputs, and also the multiple that the inputs have to be
FEW_WEIGHTS = 1e6  # With fewer in its layers, a model gains nothing from integers.
_LARGEST_SHORT, _LONGEST_GROUP = 16383, 46000  # as in linear.c
_WIDEST_TILE = 64
_GROUP = 128  # inputs that share a scale in int16, as in linear.c
# These calibrate int8. They are not the texts that judge it.
ORDINARY_TEXTS = (
    "The committee met on 4 March, and agreed to repair the bridge before winter. Nobody knew what it would cost.",
    "Can you tell me where the nearest station is? I have lost my ticket, and my phone isn't working!",
    "Plants turn sunlight, water and carbon dioxide into sugar; in doing so, they give off the oxygen that we breathe.",
    'She opened the letter slowly, read it twice, and laughed. "So he is coming after all," she said to the cat.',
    "Revenue rose by 12% to $3.4 million in the third quarter, although prices in Germany and Japan fell.",
    "Il pleut depuis lundi. Das Essen war leider kalt. Mañana será otro día.",
)


class Quantized(NamedTuple):
    weight: NDArray[Any]  # [outputs, inputs]: integers, or float32 with scales of 1
    scales: NDArray[Any]  # [outputs]
    bias: NDArray[Any]
    balance: NDArray[Any] | None = (
        None  # [2, inputs]: before rotating, int8 multiplies by the first row and adds the second
    )


def is_tiny(shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """By the saved weights of its numbered layers."""
    return sum(math.prod(shape) for name, shape in shapes.items() if re.search(r"\.\d+\.", name)) < FEW_WEIGHTS


def in_float32(weight: NDArray[Any], bias: NDArray[Any]) -> Quantized:
    return Quantized(weight, np.ones_like(bias), bias)


def in_int16(weight: NDArray[Any], bias: NDArray[Any]) -> Quantized:
    largest = np.maximum(weight.max(axis=1), -weight.min(axis=1))
    groups = (weight[:, start : start + _GROUP] for start in range(0, weight.shape[1], _GROUP))
    lengths = np.sqrt(np.max([np.einsum("ij,ij->i", each, each) for each in groups], axis=0))
    scales = np.maximum(np.maximum(largest / _LARGEST_SHORT, lengths / _LONGEST_GROUP), 1e-30, dtype=np.float32)
    return Quantized(np.rint(weight / scales[:, None]).astype(np.int16), scales, bias)


def rotation(inputs: int) -> NDArray[np.float32]:
    """The Hadamard matrix that int8 multiplies each block of a layer's inputs by, as linear.c does."""
    size, matrix = next(size for size in (128, 64, 16) if inputs % size == 0), np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


def in_int8(weight: NDArray[Any], bias: NDArray[Any], seen: NDArray[Any], on_gpu: bool = False) -> Quantized:
    """`seen` is [tokens, inputs], from ordinary texts."""
    means = seen.mean(axis=0)
    spreads, sizes = seen.std(axis=0), np.sqrt(np.einsum("ij,ij->j", weight, weight) / len(weight))
    # A channel that was quiet in these texts may not be in others, so none is taken for less than the usual.
    spreads, sizes = np.maximum(spreads, np.median(spreads)), np.maximum(sizes, np.median(sizes) / 10)
    gains = np.sqrt((sizes + 1e-6) / (spreads + 1e-6), dtype=np.float32)
    turn = rotation(weight.shape[1])
    rotated = ((weight / gains).reshape(-1, len(turn)) @ (turn / len(turn))).reshape(weight.shape)
    largest = np.abs(rotated).max(axis=1)
    # Without VNNI, x86 adds each two neighbours' products in 16 bits, which holds 255 times 128.
    flags = set(machine.cpu_flags())
    if not on_gpu and "avx2" in flags and not {"avx512_vnni", "avx_vnni"} & flags:
        largest = np.maximum(largest, np.abs(rotated[:, ::2] + rotated[:, 1::2]).max(axis=1))
    scales = np.maximum(largest, 1e-30, dtype=np.float32) / 127
    rounded = np.rint(rotated / scales[:, None]).astype(np.int8)
    return Quantized(rounded, scales, weight @ means + bias, np.stack([gains, -means * gains]))


def lay_out(layer: Quantized) -> tuple[NDArray[Any], NDArray[Any]]:
    """The panels, [panels, steps, PANEL], and the columns, [3, padded outputs]. A step is 4 bytes for each output."""
    weight, padding = layer.weight, -len(layer.weight) % _WIDEST_TILE
    totals = weight.sum(axis=1) * layer.scales if weight.dtype == np.int8 else np.zeros_like(layer.scales)
    columns = np.pad(np.stack([layer.bias, layer.scales, totals]).astype(np.float32), ((0, 0), (0, padding)))
    steps = np.ascontiguousarray(np.pad(weight, ((0, padding), (0, 0))) if padding else weight).view(np.int32)
    return np.ascontiguousarray(steps.reshape(-1, PANEL, steps.shape[1]).transpose(0, 2, 1)), columns
