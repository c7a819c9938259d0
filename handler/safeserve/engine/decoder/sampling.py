"""From the checkpoint's and the caller's parameters to the choice of each token."""

import random
import sys
from collections import Counter
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.options import SamplingParams
from safeserve.engine.decoder.logits import Logits

_SHAPING = ("temperature", "top_k", "top_p", "typical_p", "min_p")
_TOKEN_IDS = (
    *("eos_token_id", "stop_token_ids", "pad_token_id", "bad_words_ids"),
    *("forced_bos_token_id", "decoder_start_token_id"),
)
_TOP_K = 50  # transformers' default
_COLDEST = 1e-5  # Below this temperature, sampling is greedy.


def _ids(value: Any) -> list[int]:
    """However deeply it nests them."""
    if isinstance(value, list | tuple):
        return [token for each in value for token in _ids(each)]
    return [] if value is None else [value]


def checked_defaults(
    stated: dict[str, Any], tokenizer: Any, rows: int, seq2seq: bool, warnings: list[str]
) -> dict[str, Any]:
    """The checkpoint's generation config, with no id in it that the model lacks."""
    config = {name: value for name, value in stated.items() if value is not None}
    # GPT-2's config says 50256 for these at any vocabulary size, so the tokenizer's own stand in.
    for name, others in (
        ("bos_token_id", [tokenizer.bos_token_id, tokenizer.cls_token_id]),
        ("eos_token_id", [tokenizer.eos_token_id, tokenizer.sep_token_id]),
        ("pad_token_id", [tokenizer.pad_token_id]),
    ):
        given = _ids(config.pop(name, None))
        usable = [token for token in given if 0 <= token < rows]
        if len(usable) < len(given):
            usable = usable or [token for token in _ids(others) if token < rows][:1]
            instead = f"{usable[0]} is used" if usable else "it is left out"
            warnings.append(f"{name} is {stated[name]}, and the embedding has {rows:,} rows, so {instead}.")
        if usable:
            config[name] = usable if name == "eos_token_id" else usable[0]
    if seq2seq:
        config.setdefault("decoder_start_token_id", config.get("bos_token_id", -1))
    else:
        config.pop("decoder_start_token_id", None)
        config.pop("min_length", None)  # It counts the prompt, so it belongs to some other prompt.
    for name in ("decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id", "bad_words_ids"):
        if outside := [token for token in _ids(config.get(name)) if not 0 <= token < rows]:
            raise FatalError(
                f"{name} holds {outside[0]}, and the embedding has {rows:,} rows. Correct generation_config.json."
            )
    for name in ("suppress_tokens", "begin_suppress_tokens"):
        config[name] = [token for token in config.get(name, []) if 0 <= token < rows]
    return config


def merge(defaults: dict[str, Any], options: SamplingParams, rows: int) -> dict[str, Any]:
    asked = options.config
    if "decoder_start_token_id" in asked and "decoder_start_token_id" not in defaults:
        raise RequestError(Kind.INVALID_PARAMETER, "decoder_start_token_id needs an encoder-decoder. Leave it out.")
    for name in _TOKEN_IDS:
        if outside := [token for token in _ids(asked.get(name)) if token >= rows]:
            message = f"{name} must hold ids below {rows:,}, the size of the model's vocabulary."
            raise RequestError(Kind.INVALID_PARAMETER, message, outside[0])
    config = defaults | asked
    if more := config.pop("stop_token_ids", None):
        config["eos_token_id"] = list(dict.fromkeys([*config.get("eos_token_id", []), *more]))
    beams_asked = asked.get("num_beams", 1) > 1
    # Whoever shapes the distribution means to draw from it.
    implied = not beams_asked and (config.get("do_sample", False) or any(name in asked for name in _SHAPING))
    config["do_sample"] = asked.get("do_sample", implied) and config.get("temperature", 1) >= _COLDEST
    if config["do_sample"]:
        if beams_asked:
            raise RequestError(Kind.INVALID_PARAMETER, "num_beams and do_sample cannot be combined. Send one of them.")
        config["num_beams"] = 1
    if 1 < (beams := config.get("num_beams", 1)) < options.count:
        raise RequestError(Kind.INVALID_PARAMETER, f"num_return_sequences cannot exceed {beams} beams.", options.count)
    return config


class Sampler:
    """Chooses among a sequence's best tokens. It takes the whole row only for rules that could lift another."""

    def __init__(self, config: dict[str, Any], source: list[int], start: int, budget: int, seed: str) -> None:
        self._config, self._start, self._seed = config, start, seed
        self.rules = _rules(config, source, start, budget)
        self._warpers = _warpers(config) if config["do_sample"] else None
        self._wanted = (config.get("top_k", _TOP_K) or sys.maxsize) if config["do_sample"] else 1

    def adjust(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """[beams, length] and [beams, vocabulary]. Changes `scores` in place."""
        for rule in self.rules:
            scores = rule(ids, scores)
        return scores

    def choose(self, ids: list[int], logits: Logits, allowed: NDArray[Any] | None = None) -> tuple[int, float]:
        """The token, and its log-probability before any rule. `allowed` is a grammar's."""
        tokens, values = self._candidates(ids, logits, allowed)
        token = int(tokens[self._draw(values, len(ids) - self._start)])
        known = logits.values[logits.tokens == token]
        return token, float(known[0] if len(known) else logits.on_device[token]) - logits.total

    def _candidates(
        self, ids: list[int], logits: Logits, allowed: NDArray[Any] | None
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """The best tokens that the rules leave, in order, and their scores."""
        if (found := self._among_the_best(ids, logits, allowed)) is not None:
            return found
        scores = self.adjust(torch.tensor([ids]), logits.whole()[None])[0].numpy()
        if allowed is not None:  # The grammar outranks any rule that would leave it no token.
            scores = np.where(
                allowed, scores if np.isfinite(scores[allowed]).any() else logits.whole().numpy(), -np.inf
            )
        if self._wanted == 1:
            return scores.argmax(0, keepdims=True), scores.max(0, keepdims=True)
        values, tokens = torch.from_numpy(scores).topk(min(self._wanted, len(scores)))
        return tokens.numpy(), values.numpy()

    def _among_the_best(
        self, ids: list[int], logits: Logits, allowed: NDArray[Any] | None
    ) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """These rules only lower scores. So a token that is still as good as the last one beats all the others."""
        tokens, values = logits.tokens, logits.values
        kept = np.ones(len(tokens), dtype=bool) if allowed is None else allowed[tokens]
        for rule in self.rules:
            if isinstance(rule, _LeastLength):
                for token in rule.banned(len(ids)):
                    kept &= tokens != token
            elif isinstance(rule, transformers.RepetitionPenaltyLogitsProcessor) and rule.penalty > 1:
                lowered = np.where(values < 0, values * rule.penalty, values / rule.penalty)
                values = np.where(np.isin(tokens, ids), lowered, values)
            else:
                return None
        [places] = np.nonzero(kept & (values >= logits.values[-1]))
        best = places[np.argsort(-values[places], kind="stable")[: self._wanted]]
        return (tokens[best], values[best]) if len(best) == self._wanted else None

    def _draw(self, scores: NDArray[Any], position: int) -> int:
        if self._warpers is None or not np.isfinite(scores[0]):
            return 0
        values = torch.from_numpy(scores - scores[0])[None] / self._config.get("temperature", 1.0)
        for warp in self._warpers:
            values = warp(None, values)
        cumulative = values[0].double().softmax(0).cumsum(0)
        # Each draw depends on the seed and the position alone, so a sequence can be resumed anywhere.
        draw = random.Random(f"{self._seed}:{position}").random()
        return min(int(torch.searchsorted(cumulative, draw * cumulative[-1], right=True)), len(scores) - 1)


def _rules(config: dict[str, Any], source: list[int], start: int, budget: int) -> list[Any]:
    """Mostly transformers' own processors, in the order that generate() applies them."""
    eos, get, rules = config.get("eos_token_id"), config.get, []
    encoded = torch.tensor([source])
    if bias := get("sequence_bias"):
        rules.append(transformers.SequenceBiasLogitsProcessor(bias))
    if source and (penalty := get("encoder_repetition_penalty", 1)) != 1:
        expanded = encoded.expand(get("num_beams", 1), -1)
        rules.append(transformers.EncoderRepetitionPenaltyLogitsProcessor(float(penalty), expanded))
    if (penalty := get("repetition_penalty", 1)) != 1:
        rules.append(transformers.RepetitionPenaltyLogitsProcessor(float(penalty)))
    if get("frequency_penalty") or get("presence_penalty"):
        rules.append(_CountPenalty(start, get("frequency_penalty", 0), get("presence_penalty", 0)))
    if size := get("no_repeat_ngram_size"):
        rules.append(transformers.NoRepeatNGramLogitsProcessor(size))
    if source and (size := get("encoder_no_repeat_ngram_size")):
        rules.append(transformers.EncoderNoRepeatNGramLogitsProcessor(size, encoded))
    if words := [word for word in get("bad_words_ids", []) if word not in ([token] for token in eos or [])]:
        rules.append(transformers.NoBadWordsLogitsProcessor(words, eos))
    if eos and (least := start + config["min_new_tokens"] if "min_new_tokens" in config else get("min_length")):
        rules.append(_LeastLength(least, eos))
    if "forced_bos_token_id" in config:
        rules.append(transformers.ForcedBOSTokenLogitsProcessor(config["forced_bos_token_id"]))
    if "forced_eos_token_id" in config:
        rules.append(transformers.ForcedEOSTokenLogitsProcessor(start + budget, config["forced_eos_token_id"]))
    if eos and (decay := get("exponential_decay_length_penalty")):
        rules.append(transformers.ExponentialDecayLengthPenalty(decay, eos, start))
    if tokens := get("suppress_tokens"):
        rules.append(transformers.SuppressTokensLogitsProcessor(tokens))
    if tokens := get("begin_suppress_tokens"):
        first = 2 if start == 1 and "forced_bos_token_id" in config else start
        rules.append(transformers.SuppressTokensAtBeginLogitsProcessor(tokens, first))
    return rules


def _warpers(config: dict[str, Any]) -> list[Any]:
    names = {
        "top_h": "TopHLogitsWarper",
        "top_p": "TopPLogitsWarper",
        "min_p": "MinPLogitsWarper",
        "typical_p": "TypicalLogitsWarper",
        "epsilon_cutoff": "EpsilonLogitsWarper",
        "eta_cutoff": "EtaLogitsWarper",
    }
    wanted = {
        key: name for key, name in names.items() if config.get(key, 0) > 0 and (config[key] < 1 or key == "min_p")
    }
    if missing := [key for key, name in wanted.items() if not hasattr(transformers, name)]:
        raise RequestError(Kind.INVALID_PARAMETER, f"{missing[0]} needs a newer transformers than this server has.")
    return [getattr(transformers, name)(float(config[key])) for key, name in wanted.items()]


class _LeastLength:
    """transformers' own searches the whole vocabulary for the end tokens at every step."""

    def __init__(self, least: int, ends: list[int]) -> None:
        self._least, self._ends = least, ends

    def banned(self, length: int) -> list[int]:
        return self._ends if length < self._least else []

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[:, [end for end in self.banned(ids.shape[1]) if end < scores.shape[1]]] = -torch.inf
        return scores


class _CountPenalty:
    """OpenAI's: each use of a token in the completion costs `each`, and its first use `once` more."""

    def __init__(self, start: int, each: float, once: float) -> None:
        self._start, self._each, self._once = start, each, once

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for row, written in zip(scores, ids[:, self._start :].tolist(), strict=True):
            if counts := Counter(written):
                row[list(counts)] -= torch.tensor(list(counts.values())) * self._each + self._once
        return scores
