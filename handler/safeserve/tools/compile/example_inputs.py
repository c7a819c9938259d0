"""What `safeserve.compile` was given: the module whose forward does the work, and ways to call it as its user will."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from safeserve.engine import probing

_SHAPES = ((3, 24), (1, 9), (2, 40), (1, 2), (8, 16))  # texts, and words or tokens; a batch first, for the compiler


class Target(NamedTuple):
    module: torch.nn.Module
    calls: list[Callable[[], Any]]  # empty if we cannot tell what it takes


def find_target(model: Any, examples: list[Any] | None) -> Target:
    body: Any = getattr(model, "model_body", model)  # SetFit's
    if not hasattr(body, "named_modules"):
        raise TypeError(
            "safeserve.compile takes a torch module, a SentenceTransformer or a SetFitModel; got "
            f"{type(model).__name__}."
        )
    if hasattr(body, "encode") and (
        inner := next((each for each in body.modules() if hasattr(each, "base_model")), None)
    ):
        # Through encode(), so that the proof is of the very path that requests take.
        batches = examples or [
            [probing.text(words - row % words, row) for row in range(rows)] for rows, words in _SHAPES
        ]
        options = {"convert_to_tensor": True, "show_progress_bar": False}
        return Target(inner, [functools.partial(body.encode, texts, **options) for texts in batches])
    return Target(body, [functools.partial(_call, body, each) for each in examples or _guess(body)])


def _call(module: torch.nn.Module, example: Any) -> Any:
    with torch.no_grad():
        if isinstance(example, Mapping):
            return module(**example)
        return module(*example) if isinstance(example, tuple) else module(example)


def _guess(module: Any) -> list[Any]:
    """For a transformers encoder, or a module that starts with a linear layer or an embedding."""
    first = next((each for each in module.modules() if isinstance(each, torch.nn.Linear | torch.nn.Embedding)), None)
    if first is None:
        return []
    random, place = torch.Generator().manual_seed(0), first.weight.device
    if isinstance(first, torch.nn.Linear):
        return [torch.randn(rows, first.in_features, generator=random).to(first.weight) for rows, _ in _SHAPES]
    config, examples = getattr(module, "config", None), list[Any]()
    for rows, width in _SHAPES:
        width = min(width, getattr(config, "max_position_embeddings", 66) - 2)
        ids = torch.randint(
            min(first.num_embeddings, getattr(config, "vocab_size", 1000)), (rows, width), generator=random
        ).to(place)
        if config is None or "input_ids" not in inspect.signature(module.forward).parameters:
            examples.append(ids)
            continue
        mask = (torch.arange(width) < (width - torch.arange(rows) % width)[:, None]).long().to(place)
        examples.append({"input_ids": ids, "attention_mask": mask})
        if getattr(config, "type_vocab_size", 0) > 1:  # Such a model's tokenizer sends these too.
            examples[-1]["token_type_ids"] = torch.zeros_like(ids)
    return examples
