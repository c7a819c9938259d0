"""Every key of generation_config.json, and what safeserve does about each."""

from typing import Any

import transformers

from safeserve.core.errors import FatalError

IMPLEMENTED = {
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("num_beams", "early_stopping", "length_penalty", "renormalize_logits", "exponential_decay_length_penalty"),
    *("repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("forced_bos_token_id", "forced_eos_token_id"),
}
# These choose how generate() works or what else it returns, and never the text. Logits that are not finite fail their
# request, so remove_invalid_values has nothing to do.
HARMLESS = {
    *("_from_model_config", "_commit_hash", "transformers_version", "remove_invalid_values"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "return_legacy_cache"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "speculation_type"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    *("assistant_ensemble_weight", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
}
# The caller says how many completions it wants, and how long it will wait.
LEFT_TO_THE_CALLER = {"num_return_sequences": 1, "max_time": None}
# Each with the value that asks for nothing.
REFUSED = {
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "token_healing": False,
    **dict.fromkeys(("dola_layers", "watermarking_config", "constraints", "force_words_ids", "forced_decoder_ids")),
}


def check(stated: dict[str, Any], warnings: list[str]) -> None:
    """Refuses a key that generate() would apply and safeserve would not. Adds to `warnings`."""
    known_to_generate = vars(transformers.GenerationConfig())
    for name, value in stated.items():
        if (
            value is None
            or name in IMPLEMENTED
            or name in HARMLESS
            or value == (REFUSED | LEFT_TO_THE_CALLER).get(name)
        ):
            continue
        if name in LEFT_TO_THE_CALLER:
            warnings.append(f"generation_config.json sets {name}, which safeserve leaves to each request.")
        elif name in known_to_generate:
            raise FatalError(
                f"generation_config.json sets {name}, which changes the text and which safeserve does not apply. To "
                "serve the model without it, remove it there."
            )
        else:
            warnings.append(f"generation_config.json sets {name}, which neither transformers nor safeserve applies.")
