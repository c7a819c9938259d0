"""The encoder's network with its pooling or head, as a function of one tensor, which a CUDA graph can hold."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.core import task_names
from safeserve.engine.device import Device, open_device
from safeserve.engine.encoder.batch import IDS, POSITIONS, SEGMENTS, TYPES, Batch
from safeserve.engine.encoder.packing import LEAST_LENGTH, Arrangement, native_buckets
from safeserve.engine.encoder.pooling import token_shares
from safeserve.engine.encoder.probe import LONGEST_PROBED
from safeserve.engine.encoder.runner import EncoderRunner, PackingRunner, Vectors
from safeserve.engine.encoder.scheduler import EncoderScheduler
from safeserve.engine.modes import CudaGraphs, Eager
from safeserve.engine.native.encoder import NativeEncoder, NativeEncoderModel
from safeserve.engine.native.loading import read_weights
from safeserve.engine.native.on_torch import attention
from safeserve.engine.native.on_torch.operations import TorchOperations
from safeserve.engine.tasks.base import Task
from safeserve.engine.tokens.tokenizer import Encoding
from safeserve.families.family import Family, Weights
from safeserve.families.operations import Tokens

# These planes follow a batch's four. The last is repeated for each mode of pooling, and holds float32.
_OFFSETS, _PICKS, _SHARES = range(4, 7)


def _most_texts(rows: int, width: int) -> int:
    return max(math.ceil(rows * width / LEAST_LENGTH), rows)


class GraphEncoder:
    def __init__(
        self, family: Family, weights: Weights, encoder: NativeEncoder, device: Device, dtype: torch.dtype
    ) -> None:
        self._family, self._operations = family, TorchOperations(weights, device, dtype)
        self._encoder, self._task, self._pooling = encoder, family.task, encoder.pooling
        self._summed = self._pooling.modes if self._pooling and "max" not in self._pooling.modes else []
        if self._task == task_names.CLASSIFICATION and family.classifies == "mean":
            self._summed = ["mean"]
        plain = all(attention.fits_a_kernel(family.attention_in(layer)) for layer in range(family.layers))
        self.kernel = (
            attention.find_kernel(device, dtype, family.attention, attention.WHOLE_TEXTS)[0] if plain else None
        )

    def planes(self, batch: Batch) -> NDArray[Any]:
        """All that a pass needs, as one array [planes, rows, width]."""
        _, rows, width = batch.grid.shape
        planes = np.zeros((_SHARES + len(self._summed), rows * width), dtype=np.int32)
        planes[:_OFFSETS] = batch.grid.reshape(_OFFSETS, -1)
        if not self._encoder.takes_types:
            planes[TYPES] = 0
        # Padding counts as texts, none of them longer than a row, so that attention writes every token's output.
        begins = np.diff(planes[SEGMENTS], prepend=-1) != 0
        begins[::width] |= planes[SEGMENTS, ::width] == 0
        planes[_OFFSETS] = rows * width
        planes[_OFFSETS, : begins.sum()] = np.flatnonzero(begins)
        planes[_PICKS, : len(batch.picks)] = batch.picks
        for plane, mode in enumerate(self._summed, _SHARES):
            planes[plane].view(np.float32)[batch.picks] = token_shares(mode, batch)
        return planes.reshape(-1, rows, width)

    def __call__(self, planes: torch.Tensor) -> torch.Tensor:
        """A vector for each text that there is room for, or else one for each token."""
        flat, (_, rows, width) = planes.flatten(1), planes.shape
        texts = _most_texts(rows, width)
        spans = attention.Spans(flat[_OFFSETS, : texts + rows + 2], width)
        by_offsets = functools.partial(self.kernel, spans, spans) if self.kernel else None
        attend = attention.WithinTexts(self._operations, planes[SEGMENTS], flat[POSITIONS], by_offsets)
        wanted = flat[_PICKS, :texts] if self._task == task_names.CLASSIFICATION and not self._summed else None
        states = self._family.body(self._operations, Tokens(flat[IDS], flat[POSITIONS], flat[TYPES], attend, wanted))
        if self._summed:
            weighted = (flat[_SHARES:].view(torch.float32).T[:, :, None] * states[:, None]).flatten(1)
            sums = weighted.new_zeros(1 + texts, weighted.shape[1]).index_add_(0, flat[SEGMENTS], weighted)[1:]
            return self._family.head(self._operations, sums.to(states.dtype)) if self._task else sums
        return states if self._task == task_names.FILL_MASK else self._family.head(self._operations, states)

    def wanted(self, output: torch.Tensor, batch: Batch, device: Device) -> torch.Tensor:
        if self._summed or self._task == task_names.CLASSIFICATION:
            return output[: len(batch.starts)]
        picked = output.index_select(0, device.upload(batch.picks))
        # A whole vocabulary for every token would be most of the work.
        return self._family.head(self._operations, picked) if self._task == task_names.FILL_MASK else picked

    def by_text(self, wanted: NDArray[Any], batch: Batch) -> Vectors:
        if self._pooling:
            wanted = self._pooling.stages(wanted) if self._summed else self._pooling(wanted, batch)
        return batch.by_text(wanted, self._encoder.per_token)


@dataclass(frozen=True)
class GraphRunner(PackingRunner):
    encoder: NativeEncoder
    device: Device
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
        batch = self.lay_out(list(map(self.encoder.narrowed, texts)), arrangement)
        output = self.mode(self.device.upload(self.network.planes(batch)))
        copied = self.device.download(self.network.wanted(output, batch, self.device))
        return lambda: self.network.by_text(copied(), batch)


class TorchEncoderModel(NativeEncoderModel):
    def _make_runner(self, task: Task[Any], encoder: NativeEncoder) -> EncoderRunner:
        setup, family = self._setup, self._family
        self.set_threads = torch.set_num_threads
        torch.set_num_threads(setup.threads)
        device, weights = open_device(setup.device, setup.gpu, lambda: None), read_weights(setup.checkpoint, family)
        network = GraphEncoder(family, weights, encoder, device, getattr(torch, self._precision))
        self.device, self.attention = device, network.kernel.__name__ if network.kernel else attention.MASKED
        longest = min(LONGEST_PROBED, max(len(sample.tokens.ids) for sample in self._samples))
        packer = native_buckets(longest, setup.settings.batch_tokens or device.batch_tokens, network.kernel is not None)
        self._graphs = GraphRunner(task, encoder, device, packer, CudaGraphs(Eager(network), device), network)
        return self._graphs

    def scheduler(self) -> EncoderScheduler:
        return EncoderScheduler(self._graphs, self._setup.beat, self._setup.settings, self._graphs.launch)
