"""The encoder's network with its pooling or head, as a function of one tensor, which a CUDA graph can hold."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from safeserve.checkpoint.families import FAMILIES, head_of
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.encoders.batch import IDS, POSITIONS, SEGMENTS, TYPES, Batch
from safeserve.encoders.pooling import Pooling, token_shares
from safeserve.engine.device import Device
from safeserve.engine.encoder.packing import Arrangement
from safeserve.engine.encoder.runner import Runner
from safeserve.engine.native import weights
from safeserve.engine.native.answers import Architecture
from safeserve.engine.native.network import Network, Tokens
from safeserve.engine.native.on_torch import attention
from safeserve.engine.native.on_torch.operations import TorchOperations
from safeserve.models.tokenizer import Encoding

LEAST_LENGTH = 8  # A graph has room for a text in every so many tokens.

# These planes follow a batch's four. The last is repeated for each mode of pooling, and holds float32.
_OFFSETS, _STARTS, _SHARES = range(4, 7)

Vectors = list[NDArray[Any]]


def _most_texts(rows: int, width: int) -> int:
    return max(math.ceil(rows * width / LEAST_LENGTH), rows)


class GraphEncoder:
    def __init__(
        self, checkpoint: Checkpoint, sizes: Architecture, pooling: Pooling | None, device: Device, dtype: torch.dtype
    ) -> None:
        def tensor(array: NDArray[Any]) -> torch.Tensor:
            return torch.from_numpy(array).to(device.target, dtype)

        saved, self._task = weights.read(checkpoint, sizes.layers), head_of(checkpoint)
        linears = {
            name: functools.partial(functional.linear, weight=tensor(weight), bias=tensor(bias))
            for name, (weight, bias) in saved.linears.items()
        }
        others = {name: tensor(array) for name, array in saved.others.items()}
        activation = FAMILIES[checkpoint.config["model_type"]].classifier[1]
        self.operations = TorchOperations(linears, others, sizes.epsilon)
        self._network = Network(self.operations, sizes.layers, sizes.heads, "types" in others, self._task, activation)
        self._sizes, self._pooling, self._dtype = sizes, pooling, dtype
        self._summed = pooling.modes if pooling and "max" not in pooling.modes else []
        # The kernels that take offsets cannot add MPNet's bias.
        head_size = others["words"].shape[1] // sizes.heads
        self.kernel = None if "distances" in others else attention.find_kernel(device, dtype, sizes.heads, head_size)

    def planes(self, batch: Batch) -> NDArray[Any]:
        """All that a pass needs, as one array [planes, rows, width]."""
        _, rows, width = batch.grid.shape
        planes = np.zeros((_SHARES + len(self._summed), rows * width), dtype=np.int32)
        planes[:_OFFSETS] = batch.grid.reshape(_OFFSETS, -1)
        if not self._sizes.takes_types:
            planes[TYPES] = 0
        # Padding counts as texts, none of them longer than a row, so that attention writes every token's output.
        begins = np.diff(planes[SEGMENTS], prepend=-1) != 0
        begins[::width] |= planes[SEGMENTS, ::width] == 0
        planes[_OFFSETS] = rows * width
        planes[_OFFSETS, : begins.sum()] = np.flatnonzero(begins)
        planes[_STARTS, : len(batch.starts)] = batch.starts
        for plane, mode in enumerate(self._summed, _SHARES):
            planes[plane].view(np.float32)[batch.picks] = token_shares(mode, batch)
        return planes.reshape(-1, rows, width)

    def __call__(self, planes: torch.Tensor) -> torch.Tensor:
        """A vector for each text that there is room for, or else one for each token."""
        flat, (_, rows, width) = planes.flatten(1), planes.shape
        texts = _most_texts(rows, width)
        if self.kernel:
            spans = attention.Spans(flat[_OFFSETS, : texts + rows + 2], width)
            attend = functools.partial(self.kernel, spans, spans)
        else:
            mask = attention.rows_mask(planes[SEGMENTS], self.operations.others.get("distances"), self._dtype)
            attend = functools.partial(attention.in_rows, mask)
        wanted = flat[_STARTS, :texts] if self._task == task_names.CLASSIFICATION else None
        states = self._network.body(Tokens(flat[IDS], flat[POSITIONS], flat[TYPES], attend, wanted), lambda: None)
        if self._summed:
            weighted = (flat[_SHARES:].view(torch.float32).T[:, :, None] * states[:, None]).flatten(1)
            return weighted.new_zeros(1 + texts, weighted.shape[1]).index_add_(0, flat[SEGMENTS], weighted)[1:]
        return states if self._task == task_names.FILL_MASK else self._network.head(states)

    def wanted(self, output: torch.Tensor, batch: Batch, device: Device) -> torch.Tensor:
        if self._summed or self._task == task_names.CLASSIFICATION:
            return output[: len(batch.starts)]
        picked = output.index_select(0, device.upload(batch.picks))
        # A whole vocabulary for every token would be most of the work.
        return self._network.head(picked) if self._task == task_names.FILL_MASK else picked

    def by_text(self, wanted: NDArray[Any], batch: Batch) -> Vectors:
        if self._pooling:
            wanted = self._pooling.stages(wanted) if self._summed else self._pooling(wanted, batch)
        return batch.by_text(wanted, self._sizes.per_token)


@dataclass(frozen=True, kw_only=True)
class GraphRunner(Runner):
    network: GraphEncoder

    def __call__(self, texts: list[Encoding]) -> Vectors:
        return self.launch(texts)()

    def run(self, texts: list[Encoding], arrangement: Arrangement) -> Vectors:
        return self._launch_pass(texts, arrangement)()

    def launch(self, texts: list[Encoding]) -> Callable[[], Vectors]:
        """Queues every pass on the GPU. Calling the result waits for them."""
        passes = [(each.order, self._launch_pass(texts, each)) for each in self.arrange(texts)]

        def wait() -> Vectors:
            found = {place: each for order, done in passes for place, each in zip(order, done(), strict=True)}
            return [found[place] for place in range(len(texts))]

        return wait

    @torch.no_grad()
    def _launch_pass(self, texts: list[Encoding], arrangement: Arrangement) -> Callable[[], Vectors]:
        batch = self.lay_out(texts, arrangement)
        output = self.mode(self.device.upload(self.network.planes(batch)))
        copied = self.device.download(self.network.wanted(output, batch, self.device))
        return lambda: self.network.by_text(copied(), batch)
