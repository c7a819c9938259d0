"""An encoder that is a transformers model, with the part of it that gets compiled."""

import inspect
from abc import abstractmethod
from typing import Any

import torch
from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.settings import Settings
from safeserve.engine.encoder.base import TokenizingEncoder
from safeserve.engine.encoder.batch import IDS, SEGMENTS, TYPES, Batch
from safeserve.engine.metadata.tokenizer import for_encoder
from safeserve.engine.stock import pretrained
from safeserve.engine.tokens.tokenizer import Encoding

HIDDEN_STATES = ("last_hidden_state",)


class Network(torch.nn.Module):
    """The stock model as a function of one tensor. This is the part that gets compiled."""

    def __init__(self, model: Any, takes_types: bool, outputs: tuple[str, ...] = HIDDEN_STATES) -> None:
        super().__init__()
        self.model = model
        self.takes_types = takes_types
        self.outputs = outputs
        arguments = inspect.signature(model.forward).parameters
        self.fixed = {"return_dict": True} | ({"use_cache": False} if "use_cache" in arguments else {})

    def forward(self, grid: torch.Tensor) -> torch.Tensor:
        inputs = {"attention_mask": (grid[SEGMENTS] > 0).long()} | (
            {"token_type_ids": grid[TYPES]} if self.takes_types else {}
        )
        return joined(self.model(input_ids=grid[IDS], **self.fixed, **inputs), self.outputs)


def joined(output: Any, names: tuple[str, ...]) -> torch.Tensor:
    return getattr(output, names[0]) if len(names) == 1 else torch.stack([getattr(output, name) for name in names], -1)


def to_host(tensor: torch.Tensor) -> NDArray[Any]:
    """Copying waits for the device, so its errors surface here, and frees a buffer that the next pass reuses."""
    return tensor.to("cpu", torch.float32, copy=True).numpy()


class NetworkEncoder(TokenizingEncoder):
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.model, stock, self.warnings = pretrained.load(checkpoint)
        self.config = self.model.config.to_dict()
        rows, first = self.model.get_input_embeddings().num_embeddings, pretrained.first_position(self.model)
        tokenizer = for_encoder(stock, checkpoint, settings, self.config, rows, first, self.warnings)
        self.use_tokenizer(tokenizer, checkpoint.sentence)
        # GPT-2 looks token types up among its words, so it gets them only if its tokenizer sends them.
        expects_types = hasattr(self.model.config, "type_vocab_size") or "token_type_ids" in stock("a")
        self.takes_types = expects_types and "token_type_ids" in inspect.signature(self.model.forward).parameters

    def answer(self, text: Encoding) -> NDArray[Any]:
        """For the probe, which takes them while the model is still in float32."""
        types = (text.types or [0] * len(text.ids)) if self.takes_types else None
        inputs = {"input_ids": text.ids, "attention_mask": [1] * len(text.ids), "token_type_ids": types}
        device = next(self.model.parameters()).device
        with torch.no_grad():
            return self.stock_vectors({name: torch.tensor([row], device=device) for name, row in inputs.items() if row})

    @abstractmethod
    def network(self, layout: str) -> Network: ...

    @abstractmethod
    def vectors(self, output: torch.Tensor, batch: Batch, layout: str) -> NDArray[Any]:
        """From the network's output to [texts, size], or to [picks, size]."""

    @abstractmethod
    def stock_vectors(self, inputs: dict[str, torch.Tensor]) -> NDArray[Any]:
        """The probe's reference: [1, size] or [tokens, size] for one unpadded text, from the whole stock model."""
