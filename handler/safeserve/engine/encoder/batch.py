"""The token ids of one forward pass, and where each text lies in it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.bounds import Bounds
from safeserve.engine.tokens.tokenizer import Encoding

IDS, TYPES, POSITIONS, SEGMENTS = range(4)


class Batch(NamedTuple):
    """A place counts tokens with the rows laid end to end."""

    grid: NDArray[Any]  # [4, rows, width]: ids, token types, positions, and the text's number from 1 (0: padding)
    starts: NDArray[Any]  # [texts]: the place where each begins
    counts: NDArray[Any]  # [texts]: how many of its tokens are picked
    picks: NDArray[Any]  # the places of the picked tokens, text by text

    def by_text(self, vectors: NDArray[Any], per_token: bool) -> list[NDArray[Any]]:
        """[picks, size] or [1, size] for each text."""
        if not np.isfinite(vectors).all():
            raise FloatingPointError("the model's output is not finite")
        return np.split(vectors, self.counts.cumsum()[:-1]) if per_token else list(vectors[:, None])


def lay_out(members: Sequence[Sequence[Encoding]], rows: int, width: int, bounds: Bounds) -> Batch:
    """`members` has the texts of each row that is not empty."""
    grid = np.zeros((4, rows * width), dtype=np.int64)
    grid[IDS], grid[POSITIONS] = bounds.pad_id, bounds.first_position
    steps, starts, picks = np.arange(width), [], []
    for row, texts in enumerate(members):
        start = row * width
        for text in texts:
            length = len(text.ids)
            starts.append(start)
            picks.append(start + (steps[:length] if text.picks is None else steps[list(text.picks)]))
            cells = grid[:, start : start + length]
            cells[IDS] = text.ids
            cells[POSITIONS] += steps[:length]
            if bounds.first_position and bounds.first_position - 1 in text.ids:
                cells[POSITIONS] = _positions_around_padding(cells[IDS], bounds.first_position - 1)
            cells[SEGMENTS] = len(starts)
            if text.types:
                cells[TYPES] = text.types
            start += length
    return Batch(grid.reshape(4, rows, width), np.array(starts), np.array(list(map(len, picks))), np.concatenate(picks))


def _positions_around_padding(ids: NDArray[Any], pad_id: int) -> NDArray[Any]:
    """RoBERTa and its kin do not count a padding token, even one that a caller has typed."""
    counted = ids != pad_id
    return pad_id + np.cumsum(counted) * counted
