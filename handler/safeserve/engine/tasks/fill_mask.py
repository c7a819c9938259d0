"""Fill-mask. Only the masked tokens reach the head, which is as large as the vocabulary."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.jobs import (
    Candidate,
    MaskCandidates,
    Text,
    expect,
)
from safeserve.core.options import EncoderOptions, FillMaskOptions
from safeserve.core.settings import Settings
from safeserve.engine.encoder.base import Encoder
from safeserve.engine.tasks.base import TokenizedInput, round_score, softmax
from safeserve.engine.tasks.per_token import PerTokenTask
from safeserve.engine.tokens import windows
from safeserve.engine.tokens.tokenizer import too_long

_ANY_MASK = re.compile(r"\[MASK]|<mask>")
_MOST_CANDIDATES = 2000  # for one text; each is decoded as a whole sequence


@dataclass(frozen=True)
class _Masked(TokenizedInput[FillMaskOptions]):
    targets: list[int]  # the token ids to choose from; empty for all


class FillMask(PerTokenTask[_Masked]):
    trial = ("The model is [MASK].", FillMaskOptions())

    def __init__(self, checkpoint: Checkpoint, settings: Settings, encoder: Encoder) -> None:
        super().__init__(checkpoint, settings, encoder)
        # They are the same for all of a request's texts.
        self._targets = functools.lru_cache(maxsize=8)(self._find_targets)
        if self.tokenizer.stock.mask_token_id is None:
            raise FatalError(f"The tokenizer in {checkpoint.tokenizer} has no mask_token. Save the model's own.")

    def probabilities(self, vectors: NDArray[Any]) -> NDArray[Any]:
        return softmax(vectors)

    def tokenize_one(self, text: Text, options: EncoderOptions) -> _Masked:
        """A long text is cut to one window around its masks."""
        text, options = expect(str, text), expect(FillMaskOptions, options)
        tokenizer, limit = self.tokenizer.stock, self.tokenizer.limit(options)
        mask, most = tokenizer.mask_token, limit * self.most_windows
        covered = windows.cover(self.tokenizer, text if mask in text else _ANY_MASK.sub(lambda _: mask, text), most)
        masks = (np.flatnonzero(np.array(covered.whole.ids) == tokenizer.mask_token_id) - covered.first).tolist()
        room, targets = covered.room(limit), self._targets(options.targets)
        if len(covered) > most:
            raise RequestError(Kind.TOO_LARGE, f"has more than {most:,} tokens (max_windows). Shorten it.", index=0)
        if not masks:
            raise RequestError(Kind.INVALID_INPUT, f"has no {mask} to fill.", index=0)
        if len(covered) > room and not options.truncate:
            raise too_long(len(covered.whole.ids), limit)
        if masks[-1] - masks[0] >= room:
            raise RequestError(Kind.TEXT_TOO_LONG, f"has masks more than {room:,} tokens apart. Split it.", index=0)
        if len(masks) * min(options.top_k, len(targets) or options.top_k) > _MOST_CANDIDATES:
            message = f"asks for more than {_MOST_CANDIDATES:,} candidates. Lower top_k, or send fewer masks."
            raise RequestError(Kind.TOO_LARGE, message, index=0)
        start = max(0, min((masks[0] + masks[-1] - room) // 2 + 1, len(covered) - room))
        window = covered.window(range(start, min(start + room, len(covered))))
        picks = [covered.first + place - start for place in masks]
        return _Masked(options, [window._replace(picks=picks, truncated=len(covered) > room)], targets)

    def _find_targets(self, words: tuple[str, ...]) -> list[int]:
        """A word that is not in the vocabulary stands for its first token."""
        tokenizer, ids = self.tokenizer.stock, set()
        for word in words:
            known = tokenizer.backend_tokenizer.token_to_id(word)
            found = [known] if known is not None else tokenizer(word[:256], add_special_tokens=False)["input_ids"]
            if not found or found[0] >= self.tokenizer.bounds.vocabulary:
                raise RequestError(Kind.INVALID_PARAMETER, "targets holds a word that the model cannot give.", word)
            ids.add(found[0])
        return sorted(ids)

    def predict(self, tokenized: _Masked, logits: list[NDArray[Any]]) -> MaskCandidates:
        [window], tokenizer = tokenized.windows, self.tokenizer.stock
        lone = len(window.picked) == 1
        found = []
        for place, chances in zip(window.picked, softmax(logits[0]), strict=True):
            # Rows that only pad the vocabulary have no token.
            choices = np.array(tokenized.targets) if tokenized.targets else np.arange(min(len(chances), len(tokenizer)))
            count = min(tokenized.options.top_k, len(choices))
            choices = choices[np.argpartition(-chances[choices], count - 1)[:count]]
            candidates: list[Candidate] = []
            for token in sorted(choices.tolist(), key=lambda each: -chances[each]):
                filled = [*window.ids[:place], token, *window.ids[place + 1 :]]
                candidates.append(
                    {
                        "score": round_score(chances[token]),
                        "token": token,
                        "token_str": tokenizer.decode([token]),
                        "sequence": tokenizer.decode(filled, skip_special_tokens=lone),
                    }
                )
            found.append(candidates)
        return MaskCandidates(found, tokenized.truncated)
