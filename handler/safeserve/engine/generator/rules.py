"""What may change a row of scores before a token is chosen: penalties, bans, and the cuts of sampling.

Each gives the result of transformers' logits processor for the same setting, and they are applied in its order.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.engine.generator.logits import Scores, best, log_sum_exp

Rule = Callable[[list[int], Scores], None]  # From the sequence so far, it changes the scores in place.
Kept = NDArray[np.bool_]
Shares = NDArray[np.float64]

_TOP_H_CANDIDATES = 100


@dataclass(frozen=True)
class RepetitionPenalty:
    penalty: float
    tokens: list[int] | None = None  # None: those of the sequence so far

    def lowered(self, scores: Scores) -> Scores:
        return np.where(scores < 0, scores * self.penalty, scores / self.penalty)

    def __call__(self, ids: list[int], scores: Scores) -> None:
        seen = _within(self.tokens or ids, scores)
        scores[seen] = self.lowered(scores[seen])


@dataclass(frozen=True)
class Ban:
    banned: Callable[[list[int]], list[int]]  # the tokens that may not follow a sequence

    def __call__(self, ids: list[int], scores: Scores) -> None:
        scores[_within(self.banned(ids), scores)] = -np.inf


def for_config(config: dict[str, Any], source: list[int], start: int, budget: int) -> list[Rule]:
    """`start` is the length of the prompt."""
    ends, get = config.get("eos_token_id") or [], config.get
    rules: list[Rule] = []
    if biases := get("sequence_bias"):
        rules.append(functools.partial(_add_biases, biases))
    if source and (penalty := get("encoder_repetition_penalty", 1)) != 1:
        rules.append(RepetitionPenalty(1 / penalty, source))
    if (penalty := get("repetition_penalty", 1)) != 1:
        rules.append(RepetitionPenalty(penalty))
    if get("frequency_penalty") or get("presence_penalty"):
        rules.append(functools.partial(_charge_uses, start, get("frequency_penalty", 0), get("presence_penalty", 0)))
    if size := get("no_repeat_ngram_size"):
        rules.append(Ban(lambda ids: _ends_of_ngrams(ids, ids, size)))
    if source and (source_size := get("encoder_no_repeat_ngram_size")):
        rules.append(Ban(lambda ids: _ends_of_ngrams(source, ids, source_size)))
    if words := [word for word in get("bad_words_ids", []) if len(word) > 1 or word[0] not in ends]:
        rules.append(Ban(lambda ids: [word[-1] for word in words if _ends_with(ids, word[:-1])]))
    if least := start + config["min_new_tokens"] if "min_new_tokens" in config else get("min_length"):
        rules.append(Ban(lambda ids: ends if len(ids) < least else []))
    if "forced_bos_token_id" in config:
        rules.append(functools.partial(_force, config["forced_bos_token_id"], 1))
    if "forced_eos_token_id" in config:
        rules.append(functools.partial(_force, config["forced_eos_token_id"], start + budget - 1))
    if ends and (decay := get("exponential_decay_length_penalty")):
        rules.append(functools.partial(_hasten_end, ends, start + decay[0], decay[1]))
    if suppressed := get("suppress_tokens"):
        rules.append(Ban(lambda _: suppressed))
    if not_first := get("begin_suppress_tokens"):
        first = 2 if start == 1 and "forced_bos_token_id" in config else start
        rules.append(Ban(lambda ids: not_first if len(ids) == first else []))
    return rules


def _within(tokens: list[int], scores: Scores) -> list[int]:
    """An encoder may read tokens that its decoder cannot write."""
    return [token for token in tokens if token < len(scores)]


def _ends_with(ids: list[int], tail: list[int]) -> bool:
    return not tail or ids[-len(tail) :] == list(tail)


def _ends_of_ngrams(text: list[int], ids: list[int], size: int) -> list[int]:
    """The tokens that would make the end of `ids` one of the text's n-grams."""
    if len(ids) < size - 1:
        return []
    begun = ids[len(ids) - size + 1 :]
    return [text[end] for end in range(size - 1, len(text)) if text[end - size + 1 : end] == begun]


def _add_biases(biases: list[tuple[list[int], float]], ids: list[int], scores: Scores) -> None:
    for tokens, bias in {tuple(tokens): bias for tokens, bias in biases}.items():
        if _ends_with(ids, list(tokens[:-1])):
            scores[tokens[-1]] += bias


def _charge_uses(start: int, each: float, once: float, ids: list[int], scores: Scores) -> None:
    """OpenAI's: each use of a token in the completion costs `each`, and its first use `once` more."""
    for token, count in Counter(ids[start:]).items():
        scores[token] -= count * each + once


def _force(tokens: int | list[int], length: int, ids: list[int], scores: Scores) -> None:
    if len(ids) == length:
        scores[:] = -np.inf
        scores[tokens] = 0


def _hasten_end(ends: list[int], after: int, factor: float, ids: list[int], scores: Scores) -> None:
    if len(ids) > after:
        open_ends = [end for end in ends if np.isfinite(scores[end])]
        scores[open_ends] += np.abs(scores[open_ends]) * (factor ** (len(ids) - after) - 1)


def cut(config: dict[str, Any], scores: Scores) -> Shares:
    """The probabilities to draw from. The likeliest token is always among them, unless typical_p passes it over."""
    shares = np.exp(scores.astype(np.float64) - log_sum_exp(scores))
    for name, keeps in _CUTS.items():
        if (value := config.get(name, 0)) > 0 and (value < 1 or name == "min_p"):
            shares = np.where(keeps(shares / shares.sum(), value), shares, 0)
    return shares / shares.sum()


def _surprises(shares: Shares) -> Shares:
    with np.errstate(divide="ignore"):
        return -np.log(shares)


def _entropies(shares: Shares) -> Shares:
    """Each token's part of the entropy."""
    return shares * np.where(shares > 0, _surprises(shares), 0)


def _top_h(shares: Shares, part: float) -> Kept:
    top = best(shares.astype(np.float32), _TOP_H_CANDIDATES)
    entropies = _entropies(shares[top] / shares[top].sum())
    count = max(1, int((entropies.cumsum() <= part * entropies.sum()).sum()))
    return np.isin(np.arange(len(shares)), top[:count])


def _top_p(shares: Shares, mass: float) -> Kept:
    ascending = np.sort(shares)
    return shares >= ascending[min(int(np.searchsorted(ascending.cumsum(), 1 - mass, side="right")), len(shares) - 1)]


def _typical_p(shares: Shares, mass: float) -> Kept:
    oddness = np.abs(_surprises(shares) - _entropies(shares).sum())
    order = np.argsort(oddness)
    return oddness <= oddness[order[min(int(np.searchsorted(shares[order].cumsum(), mass)), len(shares) - 1)]]


def _at_least(shares: Shares, least: float) -> Kept:
    return shares >= min(least, shares.max())


_CUTS: dict[str, Callable[[Shares, float], Kept]] = {
    "top_h": _top_h,
    "top_p": _top_p,
    "min_p": lambda shares, part: _at_least(shares, part * shares.max()),
    "typical_p": _typical_p,
    "epsilon_cutoff": _at_least,
    "eta_cutoff": lambda shares, eta: _at_least(shares, min(eta, math.sqrt(eta) * math.exp(-_entropies(shares).sum()))),
}
