"""The largest index that each of a model's tables accepts."""

from dataclasses import dataclass
from typing import Any

_WITHOUT_POSITION_TABLE = 512  # such models take any length, so memory sets the limit


@dataclass(frozen=True)
class Bounds:
    vocabulary: int
    token_types: int  # 0: the model has no such table
    first_position: int
    max_tokens: int
    pad_id: int


def work_out(config: dict[str, Any], rows: int, first_position: int, stated: int | None, pad_id: int | None) -> Bounds:
    """`stated` is the length that the tokenizer or sentence-transformers claims; unset, it reads as about 1e30."""
    positions = config.get("max_position_embeddings") or config.get("n_positions") or -1
    limits = [limit for limit in (positions - first_position, stated or 0) if 0 < limit < 1e9]
    pad_ids = [token for token in (config.get("pad_token_id"), pad_id) if isinstance(token, int) and 0 <= token < rows]
    return Bounds(
        vocabulary=rows,
        token_types=config.get("type_vocab_size") or 0,
        first_position=first_position,
        max_tokens=min(limits, default=_WITHOUT_POSITION_TABLE),
        pad_id=pad_ids[0] if pad_ids else 0,
    )
