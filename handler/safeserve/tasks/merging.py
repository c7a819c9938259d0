"""Merges a LoRA or DoRA adapter into its base, with PEFT."""

import re
import warnings
from typing import Any

import torch

from safeserve.checkpoint.adapter import MERGE_STEPS, Adapter
from safeserve.checkpoint.weights import LOW_RANK
from safeserve.core.errors import StartError
from safeserve.diagnostics.catalogue import describe
from safeserve.tasks.state import State

_ADAPTER_NAME = re.compile(r"(\.(?:lora|trainable_tokens)_\w+)\.(?!weight$|bias$)\w+")


def merge(model: Any, adapter: Adapter, state: State, rows: int | None) -> set[str]:
    """`state` is the adapter's, and `rows` the size of its vocabulary. Returns the whole weights that it brought."""
    try:
        import peft
    except ImportError:
        raise StartError(
            f"{adapter.folder} holds an adapter, and peft is not installed. Install it, or serve an archive from "
            "`safeserve package`, which merges the adapter."
        ) from None
    path = adapter.weights.files[0]
    low_rank = {_ADAPTER_NAME.sub(r"\1", name): tensor for name, tensor in state.items() if LOW_RANK.search(name)}
    if len(low_rank) != sum(map(bool, map(LOW_RANK.search, state))):
        raise StartError(f"{path} holds several adapters. {MERGE_STEPS}")
    dump = adapter.base == adapter.folder and not path.name.startswith("adapter_")
    trained = {} if dump else {name: tensor for name, tensor in state.items() if not LOW_RANK.search(name)}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if rows and rows != model.get_input_embeddings().weight.shape[0]:
                model.resize_token_embeddings(rows)
            _untie(model, [*low_rank, *trained])
            unknown = model.load_state_dict(trained, strict=False).unexpected_keys
            config = peft.LoraConfig.from_pretrained(str(adapter.folder))
            # The whole modules are in place by now. A dump's base also holds what PiSSA's start would take out of it.
            config.modules_to_save, config.init_lora_weights = None, dump or config.init_lora_weights
            wrapped = peft.PeftModel(model, config)
            report = peft.set_peft_model_state_dict(wrapped, {f"base_model.model.{n}": t for n, t in low_rank.items()})
            absent = [name for name in report.missing_keys if ".lora_" in name]
            if stray := [*unknown, *report.unexpected_keys, *absent]:
                raise ValueError(f"they differ in {len(stray)} weights, such as {stray[0]}")
            wrapped.merge_and_unload(safe_merge=True)
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise StartError(
            f"{path} does not fit {adapter.base} ({' '.join(describe(error).split())[:300]}). Check that "
            "base_model_name_or_path names the model that it was trained on."
        ) from None
    vars(model).pop("peft_config", None)
    return set(trained)


def _untie(model: Any, names: list[str]) -> None:
    """Unmerged, an adapter changes only the one of two tied layers that it is on."""
    tied = reader, writer = model.get_input_embeddings(), model.get_output_embeddings()
    if writer is not None and writer.weight is reader.weight:
        prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in tied)
        if any(name.startswith(prefixes) for name in names):
            writer.weight = torch.nn.Parameter(writer.weight.clone())
            model.config.tie_word_embeddings = False
