"""Reads a generator's traits off its configs and its tokenizer."""

import inspect
from typing import Any, NamedTuple

import transformers

from safeserve.checkpoint import budgets, vocabulary
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.settings import Settings
from safeserve.engine.generator import chat_template, sampling
from safeserve.engine.generator.prompts import GeneratorTraits, task_name
from safeserve.engine.metadata import generation_keys


class Tables(NamedTuple):
    """Of the part of a model that reads, or the part that writes."""

    words: int
    first_position: int


def load_generation_config(checkpoint: Checkpoint) -> Any:
    """As a model's from_pretrained does. Older checkpoints keep these keys in config.json."""
    try:
        return transformers.GenerationConfig.from_pretrained(checkpoint.body, local_files_only=True)
    except OSError:
        return transformers.GenerationConfig.from_pretrained(
            checkpoint.body, "config.json", local_files_only=True, _from_model_config=True
        )


def read_traits(
    model_config: Any,
    generation_config: Any,
    tokenizer: Any,
    writer: Tables,
    reader: Tables,
    checkpoint: Checkpoint,
    settings: Settings,
    warnings: list[str],
) -> GeneratorTraits:
    """It also has a causal model's tokenizer cut on the left."""
    seq2seq, config, writable, readable = checkpoint.seq2seq, model_config.to_dict(), writer.words, reader.words
    if not seq2seq:
        tokenizer.truncation_side = "left"
    warnings += vocabulary.check_sizes(readable, tokenizer.vocab_size, len(tokenizer))
    specials = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))
    specials |= {token: each.content for token, each in tokenizer.added_tokens_decoder.items() if each.special}

    stated = generation_config.to_diff_dict()
    if seq2seq:  # As the pipelines do. For a causal model these only hold a max_length that cuts prompts off.
        stated |= (config.get("task_specific_params") or {}).get(task_name(checkpoint, settings), {})
    prefix = stated.pop("prefix", None) or getattr(model_config, "prefix", None) or ""
    generation_keys.check(stated, warnings)
    implemented = {name: value for name, value in stated.items() if name in generation_keys.IMPLEMENTED}
    defaults = sampling.checked_defaults(implemented, tokenizer, writable, seq2seq, warnings)
    turn_ends = dict.fromkeys([*defaults.get("eos_token_id", []), *chat_template.end_ids(tokenizer)])
    return GeneratorTraits(
        vocabulary=writable,
        readable=readable,
        source=budgets.positions(config, "encoder", reader.first_position) if seq2seq else None,
        target=budgets.positions(config, "decoder", writer.first_position),
        window=budgets.shortest_window(config),
        specials=list(specials.items()),
        prefix=prefix,
        defaults=defaults,
        turn_ends=[token for token in turn_ends if token < writable],
        template_variables=sorted(chat_template.variables(tokenizer)),
        continues_replies="continue_final_message" in inspect.signature(tokenizer.apply_chat_template).parameters,
        warnings=warnings,
    )
