"""Covers a long text with overlapping windows, each of which repeats the tokens around it: marks, and any question."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from safeserve.core.errors import Kind, RequestError
from safeserve.engine.tokens.tokenizer import Encoding, Tokenizer


@dataclass(frozen=True)
class WindowedText:
    """A text tokenized once. The arrays hold an entry for each of its own tokens."""

    whole: Encoding
    first: int  # how many tokens come before its own
    offsets: NDArray[np.int32]  # [tokens, 2]: where each starts and ends in the text
    words: list[int | None]

    def __len__(self) -> int:
        return len(self.words)

    def room(self, limit: int) -> int:
        return limit - (len(self.whole.ids) - len(self))

    def window(self, span: range) -> Encoding:
        def cut(values: list[int]) -> list[int]:
            own = values[self.first + span.start : self.first + span.stop]
            return values[: self.first] + own + values[self.first + len(self) :]

        return Encoding(cut(self.whole.ids), self.whole.types and cut(self.whole.types))

    def spans(self, limit: int, overlap: int, name: str, most: int) -> list[range]:
        """`name` is the parameter that gave the overlap."""
        if len(self) <= (room := self.room(limit)):
            return [range(len(self))]
        if overlap >= room:
            raise RequestError(Kind.INVALID_PARAMETER, f"{name} must be below {room:,}, a window's tokens.", overlap)
        if len(starts := range(0, len(self) - overlap, room - overlap)) > most:
            message = f"needs more than {most:,} windows (max_windows) of {limit:,} tokens. Split it."
            raise RequestError(Kind.TOO_LARGE, message, index=0)
        return [range(start, min(start + room, len(self))) for start in starts]


def cover(tokenize: Tokenizer, text: str, most_tokens: int, question: str | None = None) -> WindowedText:
    """A text of more than `most_tokens` is read only far enough to show that."""
    text = tokenize.part(text, most_tokens, "right")
    parts = [[text]] if question is None else [[question], [text]]
    encoded = tokenize.stock(*parts, return_attention_mask=False, verbose=False)
    [ids], [types] = encoded["input_ids"], encoded.get("token_type_ids") or [()]
    if isinstance(whole := tokenize.checked(Encoding(ids, types if any(types) else None)), RequestError):
        raise whole
    described = encoded.encodings[0]
    own = [place for place, part in enumerate(described.sequence_ids) if part == len(parts) - 1]
    first, end = (own[0], own[-1] + 1) if own else (len(ids), len(ids))
    offsets = np.array(described.offsets[first:end], dtype=np.int32).reshape(-1, 2)
    return WindowedText(whole, first, offsets, described.word_ids[first:end])
