"""A generator's steps in the mode native: on our kernels, or on torch's operations."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.engine.decoder.kv_cache import BLOCK, UNREAD_SLOT, ZERO_SLOT
from safeserve.engine.decoder.runner import Part, Runner, padded_rows
from safeserve.engine.modes import Mode
from safeserve.engine.native.cpu import CpuOperations, Kernels
from safeserve.engine.native.on_torch.cached_attention import CachedAttention


class Native(Mode):
    """The native network, as it is. Its arguments are not all tensors."""

    def __init__(self, network: Any) -> None:
        self._network = network

    def __call__(self, *inputs: Any) -> Any:
        self.runs += 1
        return self._network(*inputs)


def _new_tokens(parts: list[Part]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]:
    """Their ids and positions, and each sequence's last one unless those are all."""
    ids = np.array([token for entry, count in parts for token in entry.ids[entry.cached : entry.cached + count]])
    positions = np.array([at for entry, count in parts for at in range(entry.cached, entry.cached + count)])
    return ids, positions, np.cumsum([count for _, count in parts]) - 1 if len(ids) > len(parts) else None


@dataclass(frozen=True, kw_only=True)
class KernelRunner(Runner):
    kernels: Kernels
    operations: CpuOperations
    cache: list[NDArray[Any]]  # the KV cache's tensors

    def forward(self, parts: list[Part]) -> torch.Tensor:
        ids, positions, wanted = _new_tokens(parts)
        sequences = np.empty((len(parts), 3), dtype=np.int64)
        blocks, first = np.full((len(parts), positions.max() // BLOCK + 1), -1), 0
        for row, (entry, count) in enumerate(parts):
            used = (entry.cached + count - 1) // BLOCK + 1
            sequences[row], blocks[row, :used] = (first, count, entry.cached), np.array(entry.blocks)[np.arange(used)]
            first += count
        # The kernel trusts these.
        if positions.max() >= self.task.budgets.max_total_tokens or blocks.max() * BLOCK >= self.kv_cache.size:
            raise IndexError("a sequence lies outside the KV cache")
        self.kernels.threads = torch.get_num_threads()
        attend = functools.partial(self.operations.cached_attention, self.cache, sequences, blocks)
        network: Any = self.mode
        return torch.from_numpy(network(ids, positions, attend, wanted, self.beat or int))


@dataclass(frozen=True, kw_only=True)
class TorchRunner(Runner):
    """With a mode that captures, the sequences that decode go through a graph, and the prefills after them."""

    attention: CachedAttention

    def forward(self, parts: list[Part]) -> torch.Tensor:
        if not self.mode.bucketed:
            return self._one_by_one(self.mode, parts)
        decoding = [place for place, (_, count) in enumerate(parts) if count == 1]
        if len(decoding) == len(parts):
            return self._decode(parts)
        prefilling = [place for place, (_, count) in enumerate(parts) if count > 1]
        logits = [self._decode([parts[place] for place in decoding])] if decoding else []
        logits.append(self._one_by_one(self.attention.network, [parts[place] for place in prefilling]))
        return torch.cat(logits).index_select(0, self.device.upload(np.argsort(decoding + prefilling)))

    def _one_by_one(self, network: Any, parts: list[Part]) -> torch.Tensor:
        upload = self.device.upload
        ids, positions, wanted = (each if each is None else upload(each) for each in _new_tokens(parts))
        slots = [upload(entry.slots(entry.cached + count)) for entry, count in parts]
        attend = self.attention.one_by_one(positions, slots, [count for _, count in parts])
        return network(ids, positions, attend, wanted, self.beat or int)

    def _decode(self, parts: list[Part]) -> torch.Tensor:
        rows, slots = padded_rows(len(parts)), [entry.slots(entry.cached + 1) for entry, _ in parts]
        grid = np.zeros((3, rows), dtype=np.int64)
        grid[2] = UNREAD_SLOT
        grid[:, : len(parts)] = *_new_tokens(parts)[:2], [each[-1] for each in slots]
        slots += [np.array([ZERO_SLOT])] * (rows - len(parts))
        offsets = np.cumsum([0, *map(len, slots)], dtype=np.int32)
        seen = np.full(self.padded_span(offsets[-1]), ZERO_SLOT)
        seen[: offsets[-1]] = np.concatenate(slots)
        return self.mode(*map(self.device.upload, (grid, seen, offsets)))[: len(parts)]
