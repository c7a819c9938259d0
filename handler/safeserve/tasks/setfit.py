"""SetFit: a sentence embedding, then a head. It needs neither setfit nor sentence-transformers installed."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from numpy.typing import NDArray

from safeserve.checkpoint.folder import LINEAR_HEAD, SETFIT_HEAD, Checkpoint, read_config
from safeserve.checkpoint.sentence import read_sentence_model
from safeserve.core.errors import StartError
from safeserve.tasks import pooling, pretrained
from safeserve.tasks.linear import Linear, load_linear
from safeserve.tasks.task import Batch, Network, Scores, Task
from safeserve.tasks.tokenizing import Tokenizer


class SetFit(Task):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._sentence = read_sentence_model(checkpoint)
        config = read_config(checkpoint.root / "config_setfit.json", {})
        self.model, tokenizer = pretrained.load(checkpoint, transformers.AutoModel, unused=("pooler.",))
        if self.model.config.is_encoder_decoder:
            self.model = self.model.get_encoder()
        bounds, self.warnings = pretrained.find_bounds(self.model, tokenizer, self._sentence.max_tokens)
        self.prepare = Tokenizer(tokenizer, bounds, self._clean)
        self._stages = pooling.load_stages(self._sentence)
        if config.get("normalize_embeddings"):
            self._stages.append(torch.nn.functional.normalize)
        size = self._embed(torch.ones(1, self.model.config.hidden_size * len(self._sentence.pooling))).shape[1]
        self.head: Callable[[NDArray[Any]], Scores]
        if checkpoint.head and checkpoint.head.name == LINEAR_HEAD:
            self.head = linear = load_linear(checkpoint.head, size)
            classes = linear.classes
        else:
            from safeserve.tasks import heads  # only a pickle needs scikit-learn

            pickled = heads.load_head(checkpoint.root / SETFIT_HEAD, size)
            self.head, classes = pickled.score, pickled.classes
            self.warnings += pickled.warnings
        self.labels = _name_classes(classes, config.get("labels"))
        self.smooth = isinstance(self.head, Linear)

    def _clean(self, text: str) -> str:
        text = self._sentence.prompt + text
        text = text.strip() if self._sentence.strip else text
        return text.lower() if self._sentence.lower_case else text

    def _embed(self, pooled: torch.Tensor) -> torch.Tensor:
        pooled = pooled.cpu()
        for stage in self._stages:
            pooled = stage(pooled)
        return pooled

    def network(self, packed: bool) -> Network:
        return Network(self.model, packed, "last_hidden_state")

    def vectors(self, output: torch.Tensor, batch: Batch, packed: bool) -> torch.Tensor:
        return self._embed(pooling.pool(output, batch, self._sentence.pooling))

    def stock_vector(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        ids = inputs["input_ids"]
        whole = Batch(torch.ones_like(ids).expand(4, -1, -1), ids.new_zeros(1), ids.new_tensor([ids.shape[1]]))
        return self.vectors(self.model(**inputs, return_dict=True).last_hidden_state, whole, packed=False)

    def score(self, vectors: NDArray[Any], function: str | None = None) -> Scores:
        return self.head(vectors)


def _name_classes(classes: list[Any], labels: list[Any] | None) -> list[str]:
    """As setfit does: a number is an index into the labels, and a string is already a label."""
    if not labels or any(isinstance(each, str) for each in classes):
        return [str(each) for each in classes]
    if not all(0 <= int(each) < len(labels) for each in classes):
        raise StartError(
            f"config_setfit.json has {len(labels)} labels, and the head predicts classes {min(classes)} to "
            f"{max(classes)}. List one label for each class from 0, or set labels to null."
        )
    return [str(labels[int(each)]) for each in classes]
