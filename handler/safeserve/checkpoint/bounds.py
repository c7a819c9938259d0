"""The largest index that each of a model's tables accepts."""

from dataclasses import dataclass
from typing import Any

_WITHOUT_POSITION_TABLE = 512  # such models take any length, so memory sets the limit
DEFAULT_LONGEST = 8192  # Attention grows with the square of the length, so a longer text has to be asked for.
_T5_FAMILY = ("t5", "mt5", "umt5", "longt5")  # Their positions are relative, and n_positions limits nothing.


@dataclass(frozen=True)
class Bounds:
    vocabulary: int
    token_types: int  # 0: the model has no such table
    first_position: int
    max_tokens: int
    pad_id: int


def own_limit(config: dict[str, Any], first_position: int, stated: float | None) -> int | None:
    """`stated` is the length that the tokenizer or sentence-transformers claims; unset, it reads as about 1e30."""
    positions = config.get("max_position_embeddings") or config.get("n_positions") or -1
    limits = [stated or 0] if config.get("model_type") in _T5_FAMILY else [stated or 0, positions - first_position]
    return min((int(limit) for limit in limits if 0 < limit < 1e9), default=None)


def reads_any_length(config: dict[str, Any]) -> bool:
    """NomicBERT is saved to read more tokens than it has positions. Its first version stretches them to do so."""
    stretched = config.get("rotary_scaling_factor") or (config.get("rope_parameters") or {}).get("factor")
    return config.get("model_type") == "nomic_bert" and not stretched


def longest_text(own: int | None, asked: int, warnings: list[str]) -> int:
    """In tokens. `asked` is the setting max_input_tokens. Adds to `warnings`."""
    if own is None:
        return asked or _WITHOUT_POSITION_TABLE
    if asked > own:
        warnings.append(f"max_input_tokens is {asked:,}, and the model reads {own:,}, so that is the limit.")
    elif not asked and own > DEFAULT_LONGEST:
        warnings.append(
            f"The model reads {own:,} tokens, and texts are cut at {DEFAULT_LONGEST:,}. To read more, set "
            "max_input_tokens."
        )
    return min(own, asked or DEFAULT_LONGEST)


def changes_after(config: dict[str, Any]) -> int | None:
    """The length past which the model attends or counts positions differently, for every text in the forward pass."""
    if config.get("attention_type") == "block_sparse":  # BigBird
        return (5 + 2 * config["num_random_blocks"]) * config["block_size"]
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) == "longrope":
        return rope.get("original_max_position_embeddings", config.get("original_max_position_embeddings"))
    return None


def work_out(config: dict[str, Any], rows: int, first_position: int, max_tokens: int, pad_id: int | None) -> Bounds:
    pad_ids = [token for token in (config.get("pad_token_id"), pad_id) if isinstance(token, int) and 0 <= token < rows]
    return Bounds(
        vocabulary=rows,
        token_types=config.get("type_vocab_size") or 0,
        first_position=first_position,
        max_tokens=max_tokens,
        pad_id=pad_ids[0] if pad_ids else 0,
    )
