"""Embeddings, as sentence-transformers makes them. A model without a pooling module gives a vector for each token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import (
    Embedding,
    Prediction,
    Text,
    expect,
    expect_all,
)
from safeserve.core.layouts import PACKED
from safeserve.core.options import EmbedOptions, EncoderOptions
from safeserve.models import pretrained
from safeserve.models.tokenizer import Encoding, Tokenizer
from safeserve.tasks import pooling
from safeserve.tasks.base import TRIAL, Batch, Network, Task, TokenizedInput, in_one_window


class Embedder(Task[TokenizedInput[EncoderOptions]]):
    also: Sequence[str] = (task_names.SIMILARITY,)
    trial: tuple[str, EncoderOptions] = (TRIAL, EmbedOptions())

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._sentence = sentence = checkpoint.sentence
        self.model, tokenizer, self.warnings = pretrained.load(checkpoint)
        if self.model.config.is_encoder_decoder:
            self.model = self.model.get_encoder()
        stated = sentence.max_tokens if sentence else None
        self.tokenizer = Tokenizer(tokenizer, pretrained.find_bounds(self.model, tokenizer, self.warnings, stated))
        self.per_token, self.dimensions = sentence is None, self.model.config.hidden_size
        self.stages = pooling.load_stages(sentence) if sentence else []
        if sentence:
            self.dimensions = self._staged(torch.ones(1, self.dimensions * len(sentence.pooling))).shape[1]

    def _staged(self, pooled: torch.Tensor) -> torch.Tensor:
        pooled = pooled.cpu()
        for stage in self.stages:
            pooled = stage(pooled)
        return pooled

    def network(self, layout: str) -> Network:
        return Network(self.model, layout == PACKED)

    def vectors(self, output: torch.Tensor, batch: Batch, layout: str = "") -> torch.Tensor:
        states = output.flatten(0, 1)[batch.picks].float()
        return self._staged(pooling.pool(states, batch, self._sentence.pooling)) if self._sentence else states

    def stock_vectors(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        ids = inputs["input_ids"]
        places = torch.arange(ids.shape[1], device=ids.device)
        whole = Batch(ids, places[:1], places[-1:] + 1, places)
        return self.vectors(self.model(**inputs, return_dict=True).last_hidden_state, whole)

    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions
    ) -> list[TokenizedInput[EncoderOptions] | RequestError]:
        options = expect(EmbedOptions, options)
        if (options.dimensions or 0) > self.dimensions:
            message = f"dimensions must be at most {self.dimensions:,}, the model's."
            raise RequestError(Kind.INVALID_PARAMETER, message, options.dimensions)
        return self.prompted(expect_all(str, texts), options, self._prompt(options))

    def _prompt(self, options: EmbedOptions) -> str:
        prompts = self._sentence.prompts if self._sentence else {}
        if options.prompt is not None:
            return options.prompt
        if options.prompt_name is None:
            return self._sentence.prompt if self._sentence else ""
        if options.prompt_name not in prompts:
            message = f"prompt_name must be one of the model's prompts: {', '.join(prompts) or 'it has none'}."
            raise RequestError(Kind.INVALID_PARAMETER, message, options.prompt_name)
        return prompts[options.prompt_name]

    def prompted(
        self, texts: Sequence[str], options: EncoderOptions, prompt: str
    ) -> list[TokenizedInput[EncoderOptions] | RequestError]:
        inputs = in_one_window(self.tokenizer, [self._cleaned(prompt + text) for text in texts], options)
        if not prompt or not self._sentence or self._sentence.pools_prompt:
            return inputs
        [alone] = self.tokenizer([self._cleaned(prompt)], options)
        if isinstance(alone, Encoding):
            ends_with_mark = alone.ids[-1] in self.tokenizer.stock.all_special_ids
            skipped = len(alone.ids) - 1 if ends_with_mark else len(alone.ids)
            for windows in (each.windows for each in inputs if isinstance(each, TokenizedInput)):
                length = len(windows[0].ids)
                windows[0] = windows[0]._replace(picks=range(min(skipped, length - 1), length))
        return inputs

    def _cleaned(self, text: str) -> str:
        text = text.strip() if self._sentence and self._sentence.strip else text
        return text.lower() if self._sentence and self._sentence.lower_case else text

    def finish(
        self, inputs: list[TokenizedInput[EncoderOptions]], vectors: list[list[NDArray[Any]]]
    ) -> Sequence[Prediction]:
        embeddings = []
        for tokenized, [vector] in zip(inputs, vectors, strict=True):
            options = expect(EmbedOptions, tokenized.options)
            if options.pooled or self._sentence:
                vector = vector.mean(axis=0)
            vector = vector[..., : options.dimensions or (self._sentence and self._sentence.dimensions)]
            if options.normalize:
                vector = vector / np.maximum(np.linalg.norm(vector, axis=-1, keepdims=True), 1e-12)
            embeddings.append(Embedding(vector, tokenized.truncated, tokenized.tokens))
        return embeddings
