"""An encoder in the mode native on a GPU. The stock model stays only for the probe."""

import dataclasses

import torch

from safeserve.core.layouts import PACKED
from safeserve.engine.encoder.model import EncoderModel
from safeserve.engine.encoder.packing import Packer, TokenBuckets
from safeserve.engine.encoder.runner import Runner
from safeserve.engine.encoder.scheduler import Scheduler
from safeserve.engine.heartbeat import Beat
from safeserve.engine.modes import CudaGraphs, Eager, Mode
from safeserve.engine.native.on_torch.encoder import LEAST_LENGTH, GraphEncoder, GraphRunner
from safeserve.engine.recording import architecture_of
from safeserve.ipc.messages import ModelInfo


class NativeEncoderModel(EncoderModel):
    def follow(self, info: ModelInfo, mode: str) -> None:
        super().follow(info, mode)
        setup, stock = self._setup, self._encoder
        dtype = getattr(torch, info.precision)
        self.native = GraphEncoder(setup.checkpoint, architecture_of(stock), stock.pooling, setup.device, dtype)

    def native_mode(self) -> Mode:
        return CudaGraphs(Eager(self.native), self._setup.device)

    def runner(self, mode: Mode) -> Runner:
        return self._native_runner(mode) if mode.compiled else super().runner(mode)

    def scheduler(self, mode: Mode, beat: Beat) -> Scheduler:
        runner = self._native_runner(mode)
        self._encoder.model.to("meta")  # frees its weights, which its head holds too
        self._setup.device.release_memory()
        return Scheduler(runner, beat, self._setup.settings, runner.launch)

    def _packer(self, bucketed: bool = False) -> Packer:
        stock = super()._packer()
        return (
            TokenBuckets(PACKED, stock.max_tokens, stock.budget, True, least_length=LEAST_LENGTH) if bucketed else stock
        )

    def _native_runner(self, mode: Mode) -> GraphRunner:
        buckets = self._packer(bucketed=True)
        assert isinstance(buckets, TokenBuckets)
        packer = dataclasses.replace(buckets, end_to_end=self.native.kernel is not None)
        return GraphRunner(self.task, self._encoder, self._setup.device, packer, mode, network=self.native)
