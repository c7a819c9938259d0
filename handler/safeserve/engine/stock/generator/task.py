"""Loads a generator with transformers, reads its traits off it, and takes its answers for the probe."""

from typing import Any

import torch

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.settings import Settings
from safeserve.engine.generator.logits import Scores
from safeserve.engine.generator.prompts import GenerationTask
from safeserve.engine.generator.samples import ONE_TOKEN
from safeserve.engine.metadata.generation import Tables, read_traits
from safeserve.engine.stock import compat, pretrained


class StockTask(GenerationTask):
    def __init__(self, checkpoint: Checkpoint, settings: Settings, precision: str, placement: dict[str, Any]) -> None:
        self.model, tokenizer, warnings = pretrained.load(checkpoint, precision, **placement)
        model = self.model
        parts = (model.get_decoder(), model.get_encoder()) if checkpoint.seq2seq else (model, model)
        writer, reader = (Tables(_rows(part, model), pretrained.first_position(part)) for part in parts)
        traits = read_traits(
            model.config, model.generation_config, tokenizer, writer, reader, checkpoint, settings, warnings
        )
        super().__init__(traits, tokenizer, checkpoint, settings)
        self.first_position = writer.first_position
        # generate() fills in from here whatever a call leaves unset, and we want it to add nothing.
        self.model.generation_config = compat.bare_generation_config(traits.defaults.get("decoder_start_token_id"))

    def read_text(self, device: torch.device, text: str) -> None:
        """For calibrating int8."""
        prompt = self.prepare(text, ONE_TOKEN)
        ids = [*prompt.ids, *(token % self.vocabulary for token in prompt.source)]
        self.last_logits(prompt.source, ids[: self.budgets.max_total_tokens], 1, device)

    @torch.no_grad()
    def last_logits(self, source: list[int], ids: list[int], count: int, device: torch.device) -> Scores:
        inputs = {"input_ids": source, "decoder_input_ids": ids} if self.seq2seq else {"input_ids": ids}
        tensors = {name: torch.tensor([row], device=device) for name, row in inputs.items()}
        logits = self.model(**tensors, return_dict=True).logits[0, -count:, : self.vocabulary]
        return logits.to("cpu", torch.float32, copy=True).numpy()


def _rows(part: Any, model: Any) -> int:
    try:
        table = part.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        table = model.get_input_embeddings()
    return table.weight.shape[0]
