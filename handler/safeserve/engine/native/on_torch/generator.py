"""A generator's steps on torch's operations. On a GPU, those that only decode are CUDA graphs."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import numpy as np
import torch

from safeserve.engine.device import open_device
from safeserve.engine.generator.kv_cache import UNREAD_SLOT, ZERO_SLOT, KVCache
from safeserve.engine.generator.on_torch import TensorRunner
from safeserve.engine.generator.runner import GeneratorRunner, Part, new_tokens, padded_rows
from safeserve.engine.modes import CudaGraphs, Eager, Native, Network
from safeserve.engine.native.generator import NativeGeneratorModel, slot_shapes
from safeserve.engine.native.loading import read_weights
from safeserve.engine.native.on_torch.attention import DECODE, MASKED, PREFILL, Spans, find_kernel
from safeserve.engine.native.on_torch.cached_attention import CachedAttention
from safeserve.engine.native.on_torch.operations import TorchOperations
from safeserve.families.family import Family
from safeserve.families.operations import Tokens


@dataclass(frozen=True, kw_only=True)
class TorchRunner(TensorRunner):
    """With a mode that captures, the sequences that decode go through a graph, and the prefills after them."""

    attention: CachedAttention
    largest_span: float = math.inf  # Each sequence attends only to its own slots, so padding costs little.

    def forward(self, parts: list[Part]) -> torch.Tensor:
        if not self.mode.bucketed:
            return self._one_by_one(self.mode, parts)
        decoding = [place for place, (_, count) in enumerate(parts) if count == 1]
        if len(decoding) == len(parts):
            return self._decode(parts)
        prefilling = [place for place, (_, count) in enumerate(parts) if count > 1]
        logits = [self._decode([parts[place] for place in decoding])] if decoding else []
        logits.append(self._prefill([parts[place] for place in prefilling]))
        return torch.cat(logits).index_select(0, self.device.upload(np.argsort(decoding + prefilling)))

    def _one_by_one(self, network: Network, parts: list[Part]) -> torch.Tensor:
        upload, (ids, positions, wanted) = self.device.upload, new_tokens(parts)
        slots = [upload(self.attention.in_view(entry.slots(entry.cached + count), count)) for entry, count in parts]
        on_device, places = upload(ids), upload(positions)
        attend = self.attention.one_by_one(places, slots, [count for _, count in parts])
        return network(Tokens(on_device, places, on_device, attend, None if wanted is None else upload(wanted)))

    def _prefill(self, parts: list[Part]) -> torch.Tensor:
        slots = [entry.slots(entry.cached + count) for entry, count in parts]
        window, counts = self.attention.family.attention.window, [count for _, count in parts]
        if not self.attention.prefill_kernel or (window and max(map(len, slots)) > window):
            return self._one_by_one(self.attention.run, parts)
        upload, (ids, positions, wanted) = self.device.upload, new_tokens(parts)
        assert wanted is not None
        new = np.concatenate([own[-count:] for own, count in zip(slots, counts, strict=True)])
        asking, seen = (
            Spans(upload(np.cumsum([0, *sizes], dtype=np.int32)), max(sizes)) for sizes in (counts, [*map(len, slots)])
        )
        on_device, places = upload(ids), upload(positions)
        attend = self.attention.together(places, upload(new), upload(np.concatenate(slots)), asking, seen)
        return self.attention.run(Tokens(on_device, places, on_device, attend, upload(wanted)))

    def _decode(self, parts: list[Part]) -> torch.Tensor:
        rows = padded_rows(len(parts))
        slots = [self.attention.in_view(entry.slots(entry.cached + 1), 1) for entry, _ in parts]
        grid = np.zeros((3, rows), dtype=np.int64)
        grid[2] = UNREAD_SLOT
        grid[:, : len(parts)] = *new_tokens(parts)[:2], [each[-1] for each in slots]
        slots += [np.array([ZERO_SLOT])] * (rows - len(parts))
        offsets = np.cumsum([0, *map(len, slots)], dtype=np.int32)
        seen = np.full(self.padded_span(offsets[-1]), ZERO_SLOT)
        seen[: offsets[-1]] = np.concatenate(slots)
        return self.mode(*map(self.device.upload, (grid, seen, offsets)))[: len(parts)]


class TorchGeneratorModel(NativeGeneratorModel):
    def _make_runner(self, family: Family) -> GeneratorRunner:
        setup, task, dtype = self._setup, self._task, getattr(torch, self._precision)
        assert setup.budgets
        task.budgets, self.set_threads = setup.budgets, torch.set_num_threads
        torch.set_num_threads(setup.threads)
        device = open_device(setup.device, setup.gpu, lambda: None)
        operations = TorchOperations(read_weights(setup.checkpoint, family, self._precision), device, dtype, setup.beat)
        zeros = functools.partial(device.zeros, dtype=dtype)
        kv_cache = KVCache(slot_shapes(family), zeros, task.budgets.max_batch_total_tokens, device.idle_cache_tokens)
        attention = CachedAttention(family, operations, kv_cache.tensors, task.budgets.max_total_tokens)
        plain = TorchRunner(
            task=task, device=device, kv_cache=kv_cache, mode=Native(attention.run), attention=attention
        )
        self.device = device
        if not device.gpu:
            return plain
        decode, causes = find_kernel(device, dtype, family.attention, DECODE)
        if not decode:
            self.attention = MASKED
            self.warnings = (f"Decoding is slow, and has no CUDA graphs: {', and '.join(causes)}.",)
            return plain
        prefill, _ = find_kernel(device, dtype, family.attention, PREFILL)
        self.attention = decode.__name__
        if prefill is not decode:
            self.attention += f", and {prefill.__name__ if prefill else MASKED} for prompts"
        self._plain, attention = plain, dataclasses.replace(attention, decode_kernel=decode, prefill_kernel=prefill)
        return dataclasses.replace(plain, mode=CudaGraphs(Eager(attention.decode), device), attention=attention)
