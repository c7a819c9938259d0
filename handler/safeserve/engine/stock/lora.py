"""Merges a LoRA or DoRA adapter into its base, with PEFT."""

import re
import warnings
from typing import Any

import torch

from safeserve.checkpoint.adapter import MERGE_STEPS, Adapter
from safeserve.checkpoint.weights import LOW_RANK
from safeserve.core import extras
from safeserve.core.errors import FatalError
from safeserve.diagnostics.catalogue import describe
from safeserve.engine.stock.state_dict import State

_ADAPTER_NAME = re.compile(r"(\.(?:lora|trainable_tokens)_\w+)\.(?!weight$|bias$)\w+")
_HEAD = re.compile(r"(pre_)?classifier|score|qa_outputs|classification_head")


def merge(model: Any, adapter: Adapter, state: State, rows: int | None) -> set[str]:
    """`state` is the adapter's, and `rows` the size of its vocabulary. Returns the whole weights that it brought."""
    extras.require("adapters", f"{adapter.folder} holds an adapter, which only an archive has merged", "peft")
    import peft

    path = adapter.weights.files[0]
    low_rank = {_ADAPTER_NAME.sub(r"\1", name): tensor for name, tensor in state.items() if LOW_RANK.search(name)}
    if len(low_rank) != sum(map(bool, map(LOW_RANK.search, state))):
        raise FatalError(f"{path} holds several adapters. {MERGE_STEPS}")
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
            config.modules_to_save, config.init_lora_weights = None, dump or config.init_lora_weights or True
            config.megatron_config = None  # It would import whatever module the file names.
            wrapped = peft.PeftModel(model, config)
            report = peft.set_peft_model_state_dict(wrapped, {f"base_model.model.{n}": t for n, t in low_rank.items()})
            # A head that was trained whole may match the targets. Its fresh adapter adds nothing.
            bare = {
                name.removeprefix("base_model.model.").partition(".lora_")[0]
                for name in report.missing_keys
                if ".lora_" in name
            }
            absent = sorted(
                name for name in bare if f"{name}.weight" not in trained and not (dump and _HEAD.match(name))
            )
            if stray := [*unknown, *report.unexpected_keys, *absent]:
                raise ValueError(f"they differ in {len(stray)} weights, such as {stray[0]}")
            wrapped.merge_and_unload(safe_merge=True)
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise FatalError(
            f"{path} does not fit {adapter.base} ({' '.join(describe(error).split())[:300]}). Check that "
            "base_model_name_or_path names the model that it was trained on."
        ) from None
    vars(model).pop("peft_config", None)
    return set(trained)


def _untie(model: Any, names: list[str]) -> None:
    """Unmerged, an adapter changes only the one of the tied layers that it is on."""
    words = model.get_input_embeddings().weight
    tied = {
        name: each
        for name, each in model.named_modules(remove_duplicate=False)
        if getattr(each, "weight", None) is words
    }
    if len(tied) > 1 and any(name.startswith(tuple(f"{each}." for each in tied)) for name in names):
        if model.config.is_encoder_decoder:  # These scale their output, or not, by whether they are tied.
            raise FatalError(f"The adapter changes an embedding that the encoder and the decoder share. {MERGE_STEPS}")
        model.get_output_embeddings().weight = torch.nn.Parameter(words.clone())
        model.config.tie_word_embeddings = False
