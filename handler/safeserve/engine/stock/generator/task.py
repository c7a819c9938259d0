"""Loads a generator with transformers, reads its traits off it, and takes its answers for the probe."""

import inspect
import itertools
from typing import Any

import numpy as np
import torch

from safeserve.checkpoint import budgets, vocabulary
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import FatalError, RequestError
from safeserve.core.options import SamplingParams
from safeserve.core.settings import Settings
from safeserve.engine import probing
from safeserve.engine.generator import chat_template, sampling
from safeserve.engine.generator.logits import Scores
from safeserve.engine.generator.probe import GeneratorSample
from safeserve.engine.generator.prompts import GenerationTask, GeneratorTraits, task_name
from safeserve.engine.stock import compat, pretrained
from safeserve.engine.stock.generator import saved_config

_ONE_TOKEN = SamplingParams({"max_new_tokens": 1, "num_beams": 1})


class StockTask(GenerationTask):
    def __init__(self, checkpoint: Checkpoint, settings: Settings, precision: str, placement: dict[str, Any]) -> None:
        self.model, tokenizer, warnings = pretrained.load(checkpoint, precision, **placement)
        if not checkpoint.seq2seq:
            tokenizer.truncation_side = "left"
        traits = _read_traits(self.model, tokenizer, checkpoint, settings, warnings)
        super().__init__(traits, tokenizer, checkpoint, settings)
        self.first_position = pretrained.first_position(self.model.get_decoder() if self.seq2seq else self.model)
        # generate() fills in from here whatever a call leaves unset, and we want it to add nothing.
        self.model.generation_config = compat.bare_generation_config(traits.defaults.get("decoder_start_token_id"))

    def take_sample(self, length: int, device: torch.device) -> GeneratorSample:
        """Of a made-up prompt with this many tokens."""
        steps = min(probing.ROUNDS + 1, self.budgets.max_total_tokens)
        try:
            prompt = self.prepare(probing.text(length + steps, length), _ONE_TOKEN)
        except RequestError as error:
            raise FatalError(f"The tokenizer does not fit the model: an ordinary text {error.message}") from None
        words = itertools.cycle(token % self.vocabulary for token in prompt.source or prompt.ids)
        total = min(length + steps - 1, self.budgets.max_total_tokens)
        ids = [*(prompt.ids if self.seq2seq else []), *itertools.islice(words, total)][:total]
        logits = self.last_logits(prompt.source, ids, steps, device)
        if not np.isfinite(logits.max(axis=1)).all():
            raise FatalError("The model's output is not finite for an ordinary text. Its weights probably hold NaN.")
        return GeneratorSample(prompt.source, ids, logits)

    def read_text(self, device: torch.device, text: str) -> None:
        """For calibrating int8."""
        prompt = self.prepare(text, _ONE_TOKEN)
        ids = [*prompt.ids, *(token % self.vocabulary for token in prompt.source)]
        self.last_logits(prompt.source, ids[: self.budgets.max_total_tokens], 1, device)

    @torch.no_grad()
    def last_logits(self, source: list[int], ids: list[int], count: int, device: torch.device) -> Scores:
        inputs = {"input_ids": source, "decoder_input_ids": ids} if self.seq2seq else {"input_ids": ids}
        tensors = {name: torch.tensor([row], device=device) for name, row in inputs.items()}
        logits = self.model(**tensors, return_dict=True).logits[0, -count:, : self.vocabulary]
        return logits.to("cpu", torch.float32, copy=True).numpy()


def _read_traits(
    model: Any, tokenizer: Any, checkpoint: Checkpoint, settings: Settings, warnings: list[str]
) -> GeneratorTraits:
    seq2seq, config = checkpoint.seq2seq, model.config.to_dict()
    writer, reader = (model.get_decoder(), model.get_encoder()) if seq2seq else (model, model)
    writable, readable = _rows(writer, model), _rows(reader, model)
    warnings += vocabulary.check_sizes(readable, tokenizer.vocab_size, len(tokenizer))
    specials = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))
    specials |= {token: each.content for token, each in tokenizer.added_tokens_decoder.items() if each.special}

    stated = model.generation_config.to_diff_dict()
    if seq2seq:  # As the pipelines do. For a causal model these only hold a max_length that cuts prompts off.
        stated |= (config.get("task_specific_params") or {}).get(task_name(checkpoint, settings), {})
    prefix = stated.pop("prefix", None) or getattr(model.config, "prefix", None) or ""
    saved_config.check(stated, warnings)
    implemented = {name: value for name, value in stated.items() if name in saved_config.IMPLEMENTED}
    defaults = sampling.checked_defaults(implemented, tokenizer, writable, seq2seq, warnings)
    turn_ends = dict.fromkeys([*defaults.get("eos_token_id", []), *chat_template.end_ids(tokenizer)])
    return GeneratorTraits(
        vocabulary=writable,
        readable=readable,
        source=budgets.positions(config, "encoder", pretrained.first_position(reader)) if seq2seq else None,
        target=budgets.positions(config, "decoder", pretrained.first_position(writer)),
        window=budgets.shortest_window(config),
        specials=list(specials.items()),
        prefix=prefix,
        defaults=defaults,
        turn_ends=[token for token in turn_ends if token < writable],
        template_variables=sorted(chat_template.variables(tokenizer)),
        continues_replies="continue_final_message" in inspect.signature(tokenizer.apply_chat_template).parameters,
        warnings=warnings,
    )


def _rows(part: Any, model: Any) -> int:
    try:
        table = part.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        table = model.get_input_embeddings()
    return table.weight.shape[0]
