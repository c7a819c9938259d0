"""What the engine needs from a task, and the tensors that it hands one."""

import inspect
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from safeserve.core.requests import Options, Prediction
from safeserve.tasks import versions
from safeserve.tasks.tokenizing import Tokenizer, Tokens

IDS, TYPES, POSITIONS, SEGMENTS = range(4)


class Batch(NamedTuple):
    grid: torch.Tensor  # [4, rows, width]: ids, token types, positions, and the text's number from 1 (0: padding)
    starts: torch.Tensor  # [texts]: where each begins, with the rows laid end to end
    lengths: torch.Tensor  # [texts]


class Scores(NamedTuple):
    values: NDArray[Any]  # [texts, labels]
    best: NDArray[Any]  # [texts]: the model's own pick, which is not always its highest score


class Network(torch.nn.Module):
    """The stock model as a function of one tensor. This is the part that gets compiled."""

    def __init__(self, model: Any, packed: bool, output: str) -> None:
        super().__init__()
        self.model = model
        self.packed = packed
        self.output = output
        self.takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        # A decoder's classifier would look the types up among its words, and its tokenizer sends none.
        self.takes_types &= hasattr(model.config, "type_vocab_size") or model.config.model_type == "xlnet"
        self.dtype = model.dtype

    def forward(self, grid: torch.Tensor) -> torch.Tensor:
        segments = grid[SEGMENTS]
        inputs = {"token_type_ids": grid[TYPES]} if self.takes_types else {}
        if self.packed:
            inputs["position_ids"] = grid[POSITIONS]
            inputs["attention_mask"] = versions.block_mask(segments[:, :, None] == segments[:, None, :], self.dtype)
        else:
            inputs["attention_mask"] = (segments > 0).long()
        return getattr(self.model(input_ids=grid[IDS], return_dict=True, **inputs), self.output)


class Task(ABC):
    """A text becomes tokens, then a vector (an embedding, or logits), then scores."""

    name = "text-classification"
    model: Any
    prepare: Tokenizer
    labels: list[str]
    warnings: list[str]
    smooth = True  # a small error in a vector stays a small error in the scores, so precision may be lowered
    functions: tuple[str, ...] = ()  # what function_to_apply may ask for

    @abstractmethod
    def network(self, packed: bool) -> Network: ...

    @abstractmethod
    def vectors(self, output: torch.Tensor, batch: Batch, packed: bool) -> torch.Tensor:
        """From the network's output to [texts, size]."""

    @abstractmethod
    def stock_vector(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """The reference: [1, size] for one unpadded text, from the model called as its own library calls it."""

    @abstractmethod
    def score(self, vectors: NDArray[Any], function: str | None = None) -> Scores: ...

    def finish(self, vectors: NDArray[Any], tokens: list[Tokens], options: list[Options]) -> list[Prediction]:
        by_function = {function: self.score(vectors, function) for function in {each.function for each in options}}
        if not all(np.isfinite(scores.values).all() for scores in by_function.values()):
            raise FloatingPointError("the model's scores are not finite")
        predictions = []
        for row, (text, wanted) in enumerate(zip(tokens, options, strict=True)):
            scores = by_function[wanted.function]
            values, best = scores.values[row], int(scores.best[row])
            if not wanted.ranked:
                order = list(range(len(values)))
            elif wanted.top_k == 1:
                order = [best]
            else:
                order = [best, *(column for column in np.argsort(-values, kind="stable").tolist() if column != best)]
            # Seven digits are all that float32 holds.
            pairs = [(self.labels[column], float(f"{values[column]:.7g}")) for column in order[: wanted.top_k]]
            predictions.append(Prediction(pairs, text.truncated))
        return predictions


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    shifted = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return shifted / shifted.sum(axis=-1, keepdims=True)


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    return np.exp(-np.logaddexp(0, -logits))
