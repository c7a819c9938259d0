"""How many tokens a generator may read and write: for one prompt, in one step, and for all prompts at once."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from safeserve.core.errors import FatalError
from safeserve.core.settings import Settings

_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_HAVE_A_SWITCH = ("qwen2", "qwen3", "smollm3")  # The other families ignore use_sliding_window.
_WITHOUT_TABLE = 2048
_DEFAULT_LENGTH = 8192  # tokens, of one sequence
_SEQUENCES = 64  # that can run at once, so that a larger cache would stay empty
_CACHE_SHARE = 0.3  # of free memory, since two engines are alive during a switch


@dataclass(frozen=True)
class Budgets:
    max_input_tokens: int
    max_total_tokens: int  # of the decoder: for a causal model, the prompt and the new tokens
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int


class Positions(NamedTuple):
    most: int
    fixed: bool  # a table or the training length sets it, so no setting may raise it


def positions(config: dict[str, Any], side: str, first: int) -> Positions:
    """`side` is encoder or decoder. `first` is the row of the position table that the first token takes."""
    config = config.get(side) or config.get("text_config") or config
    stated = [config.get(key) for key in (f"max_{side}_position_embeddings", *_POSITION_KEYS)]
    most = next((each for each in stated if isinstance(each, int) and each > 0), None)
    if most is None or "relative_attention_num_buckets" in config:
        return Positions(most or _WITHOUT_TABLE, fixed=False)
    return Positions(most - first, fixed=True)


def shortest_window(config: dict[str, Any]) -> int | None:
    """The length past which some layer stops attending to everything, or changes how it counts positions."""
    config = config.get("text_config") or config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    lengths = [config.get("attention_chunk_size")]
    if config.get("use_sliding_window", True) or not str(config.get("model_type")).startswith(_HAVE_A_SWITCH):
        lengths.append(config.get("sliding_window"))
    if rope.get("rope_type", rope.get("type")) == "longrope":
        lengths.append(rope.get("original_max_position_embeddings", config.get("original_max_position_embeddings")))
    return min(filter(None, lengths), default=None)


def work_out(source: Positions | None, target: Positions, settings: Settings, room: float, step: int) -> Budgets:
    """`source` is the encoder's, if there is one. `room` is how many tokens' cache would fill the free memory."""
    share = max(4, int(_CACHE_SHARE * room))
    cache = settings.max_batch_total_tokens or min(share, 2 * _DEFAULT_LENGTH)
    if source:
        total = _chosen("max_total_tokens", settings.max_total_tokens, target, cache // 2)
        inputs = _chosen("max_input_tokens", settings.max_input_tokens, source, cache // 2)
    else:
        total = _chosen(
            "max_total_tokens",
            settings.max_total_tokens,
            target,
            max(cache if settings.max_batch_total_tokens else cache // 2, settings.max_input_tokens + 1),
        )
        inputs = settings.max_input_tokens or total - 1
    if total < 2 or (inputs >= total and not source):
        raise FatalError(
            f"max_input_tokens ({inputs:,}) and max_total_tokens ({total:,}) leave no room for a new token."
        )
    longest = total + (inputs if source else 0)
    if 0 < settings.max_batch_total_tokens < longest:
        raise FatalError(f"max_batch_total_tokens is {cache:,}, and one prompt may need {longest:,}. Raise it.")
    if (cache := max(settings.max_batch_total_tokens or min(share, _SEQUENCES * longest), longest)) > room:
        raise FatalError(
            f"The free memory holds the cache of {int(room):,} tokens, and {cache:,} are asked for. "
            "Lower max_total_tokens or max_batch_total_tokens."
        )
    return Budgets(inputs, total, settings.max_batch_prefill_tokens or step, cache)


def _chosen(name: str, asked: int, model: Positions, default: int) -> int:
    if asked > model.most and model.fixed:
        raise FatalError(f"{name} is {asked:,}, and the model has {model.most:,} positions. Lower it.")
    return asked or min(model.most, default)
