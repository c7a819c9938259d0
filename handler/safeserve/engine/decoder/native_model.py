"""A generator in the mode native. The stock model shares its weights, and stays for the probe and for generate()."""

from typing import Any

import torch

from safeserve.engine import memory, probing, racing
from safeserve.engine.decoder.kv_cache import KVCache
from safeserve.engine.decoder.model import DecoderModel
from safeserve.engine.decoder.native_runners import KernelRunner, Native, TorchRunner
from safeserve.engine.decoder.runner import Runner
from safeserve.engine.decoder.stock_parts import StockParts
from safeserve.engine.modes import CudaGraphs, Eager, Mode
from safeserve.engine.native import cpu
from safeserve.engine.native.on_torch.attention import find_kernel
from safeserve.engine.native.on_torch.cached_attention import CachedAttention
from safeserve.engine.native.on_torch.operations import TorchOperations


class NativeDecoderModel(DecoderModel):
    def native_mode(self) -> Mode:
        # Moving the layers onto our kernels would speed eager up too, so it is timed first.
        calls = self._probe.timed_calls(self._runner) if self._runner else self._probe.calls_without_cache()
        [self._eager_seconds] = racing.race(calls)
        self._cores_were_busy = racing.found_cores_busy()
        del calls
        self._runner, self.state, self.network = None, [], self.task.model  # frees its KV cache
        memory.give_back()
        self._setup.device.release_memory()
        if self.task.model.dtype == torch.float32:
            self._use_kernels(self.task.model)
        parts = StockParts(self.task.model, self.task.budgets.max_total_tokens)
        self._runner = self._make_native_runner(parts, self._make_cache(parts.sizes.slot_shapes))
        return self._runner.mode

    def prove(self, mode: Mode, thorough: bool = False) -> None:
        assert self._runner
        self._probe.check(self._runner)
        if thorough:
            self._probe.check_shapes(self._runner, self._reference, thorough)

    def speedup(self, mode: Mode) -> float | None:
        assert self._runner
        [seconds] = racing.race(self._probe.timed_calls(self._runner))
        comparable = self._cores_were_busy == racing.found_cores_busy()
        return probing.speedup(self._eager_seconds, seconds) if comparable else None

    def _make_native_runner(self, parts: StockParts, kv_cache: KVCache) -> Runner:
        device, sizes = self._setup.device, parts.sizes
        network = parts.network(TorchOperations(parts.linears, parts.others, parts.epsilon))
        kernel = find_kernel(device, self.task.model.dtype, sizes.key_heads, sizes.size) if device.gpu else None
        attention = CachedAttention(network, kv_cache.tensors, parts.others.get("rotations"), kernel)
        shared: dict[str, Any] = {"task": self.task, "device": device, "kv_cache": kv_cache}
        # The plainest of the three. The others' largest steps are compared with it.
        self._reference = TorchRunner(**shared, mode=Native(network), attention=attention)
        if kernel:
            return TorchRunner(**shared, mode=CudaGraphs(Eager(attention.decode), device), attention=attention)
        if not self.info.kernels or not (arrays := parts.for_kernels()):
            return self._reference
        kernels, cache = cpu.load_kernels(self.info.kernels), [each.numpy() for each in kv_cache.tensors]
        operations = cpu.CpuOperations(kernels, arrays, parts.epsilon)
        return KernelRunner(
            **shared, mode=Native(parts.network(operations)), kernels=kernels, operations=operations, cache=cache
        )
