"""transformers' own generate(), a step at a time, for beam search and for models that cannot share the KV cache.

generate() has no way to pause, so it gets a thread, and waits in a logits processor until its next turn. Only one
thread runs at any time.
"""

import threading
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
import transformers

from safeserve.engine.device import Device
from safeserve.engine.generator.on_torch import summarize
from safeserve.engine.generator.sequence import Sequence
from safeserve.engine.stock.generator.task import StockTask


class _Stopped(BaseException):
    pass


class GenerateFallback:
    def __init__(self, task: StockTask, device: Device, sequence: Sequence) -> None:
        self._task, self._sequence, self._device = task, sequence, device
        self._orders: SimpleQueue[bool] = SimpleQueue()
        self._reports: SimpleQueue[Exception | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def step(self) -> None:
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._orders.put(True)
        if error := self._reports.get():
            raise error

    def survives(self, error: Exception) -> bool:
        return self._device.usable()

    def close(self) -> None:
        self._orders.put(False)
        if self._thread.ident is not None:
            self._thread.join()

    def _run(self) -> None:
        sequence = self._sequence
        try:
            self._device.enter_thread()
            outputs = self._task.model.generate(**self._arguments())
            # Only beam search gets here.
            sequence.end_with(
                outputs[min(sequence.prompt.options.rank, len(outputs) - 1), len(sequence.ids) :].tolist()
            )
            self._reports.put(None)
        except _Stopped:
            pass
        except Exception as error:
            self._reports.put(error)

    def _arguments(self) -> dict[str, Any]:
        prompt, config = self._sequence.prompt, self._sequence.prompt.config
        ids = torch.tensor([prompt.source or self._sequence.ids], device=self._device.target)
        arguments = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "max_new_tokens": prompt.budget - len(self._sequence.tokens),
            "logits_processor": transformers.LogitsProcessorList([self._take_turn]),
            "pad_token_id": config.get("pad_token_id", 0),
        }
        if prompt.source:
            arguments["decoder_input_ids"] = torch.tensor([self._sequence.ids], device=self._device.target)
        if prompt.beams > 1:
            names = ("num_beams", "eos_token_id", "length_penalty", "early_stopping", "renormalize_logits")
            arguments |= {name: config[name] for name in names if name in config}
            arguments["num_return_sequences"] = prompt.options.rank + 1
        return arguments

    def _take_turn(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        summaries = summarize(scores[:, : self._task.vocabulary], self._device)
        allowed = torch.full_like(scores, -torch.inf)
        if self._sequence.prompt.beams > 1:
            rows = zip(ids.tolist(), summaries, strict=True)
            adjusted = np.stack([self._sequence.sampler.adjust(beam, logits.whole()) for beam, logits in rows])
            allowed[:, : adjusted.shape[1]] = torch.from_numpy(adjusted).to(scores.device)
        else:  # We choose, so that seeds and stop strings work as they do in a batch.
            self._sequence.choose(summaries[0])
            allowed[0, self._sequence.ids[-1]] = 0
        self._reports.put(None)
        if not self._orders.get():
            raise _Stopped
        return allowed
