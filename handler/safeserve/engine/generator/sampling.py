"""From the checkpoint's and the caller's parameters to the choice of each token."""

import random
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.options import SamplingParams
from safeserve.engine.generator import rules
from safeserve.engine.generator.logits import Ids, Logits, Scores, best

_SHAPING = {"temperature": 1, "top_k": 0, "top_p": 1, "typical_p": 1, "min_p": 0}  # with the values that do nothing
_TOKEN_IDS = (
    *("eos_token_id", "stop_token_ids", "pad_token_id", "bad_words_ids"),
    *("forced_bos_token_id", "decoder_start_token_id"),
)
_ABOUT_TOKENS = ("_token_id", "suppress_tokens", "bad_words_ids")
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
    if options.rules_of == "tgi":  # It takes no way of decoding from the checkpoint.
        defaults = {name: value for name, value in defaults.items() if name.endswith(_ABOUT_TOKENS)}
    if options.rules_of != "transformers":
        defaults = {"top_k": 0} | defaults
    config = defaults | asked
    if more := config.pop("stop_token_ids", None):
        config["eos_token_id"] = list(dict.fromkeys([*config.get("eos_token_id", []), *more]))
    beams_asked = asked.get("num_beams", 1) > 1
    # Whoever shapes the distribution means to draw from it.
    implied = not beams_asked and (config.get("do_sample", False) or any(name in asked for name in _SHAPING))
    wanted = asked.get("do_sample", implied)
    if options.rules_of == "tgi":
        wanted = asked.get("do_sample") or any(asked.get(name, idle) != idle for name, idle in _SHAPING.items())
    config["do_sample"] = wanted and config.get("temperature", 1) >= _COLDEST
    if config["do_sample"]:
        if beams_asked:
            raise RequestError(Kind.INVALID_PARAMETER, "num_beams and do_sample cannot be combined. Send one of them.")
        config["num_beams"] = 1
    if (beams := config.get("num_beams", 1)) > 1 and options.alternatives is not None:
        raise RequestError(Kind.INVALID_PARAMETER, "A beam search has no log-probabilities. Send num_beams as 1.")
    if 1 < beams < options.count:
        raise RequestError(Kind.INVALID_PARAMETER, f"num_return_sequences cannot exceed {beams} beams.", options.count)
    return config


class Sampler:
    """Chooses among a sequence's best tokens. It takes the whole row only for rules that could lift another."""

    def __init__(self, config: dict[str, Any], source: list[int], start: int, budget: int, seed: str) -> None:
        self._config, self._start, self._seed = config, start, seed
        self._rules = rules.for_config(config, source, start, budget)
        self._wanted = (config.get("top_k", _TOP_K) or sys.maxsize) if config["do_sample"] else 1

    def adjust(self, ids: list[int], scores: Scores) -> Scores:
        """Changes `scores` in place."""
        for rule in self._rules:
            rule(ids, scores)
        return scores

    def choose(self, ids: list[int], logits: Logits, allowed: NDArray[np.bool_] | None = None) -> tuple[int, float]:
        """The token, and its log-probability before any rule. `allowed` is a grammar's."""
        tokens, values = self._among_the_best(ids, logits, allowed) or self._among_all(ids, logits, allowed)
        token = int(tokens[self._draw(values, len(ids) - self._start)])
        known = logits.values[logits.tokens == token]
        return token, float(known[0] if len(known) else logits.whole()[token]) - logits.total

    def _among_the_best(
        self, ids: list[int], logits: Logits, allowed: NDArray[np.bool_] | None
    ) -> tuple[Ids, Scores] | None:
        """These rules only lower scores. So a token that is still as good as the last one beats all the others."""
        tokens, values = logits.tokens, logits.values
        kept = np.ones(len(tokens), dtype=bool) if allowed is None else allowed[tokens]
        for rule in self._rules:
            if isinstance(rule, rules.Ban):
                kept &= ~np.isin(tokens, rule.banned(ids))
            elif isinstance(rule, rules.RepetitionPenalty) and rule.penalty > 1:
                values = np.where(np.isin(tokens, rule.tokens or ids), rule.lowered(values), values)
            else:
                return None
        [places] = np.nonzero(kept & (values >= logits.values[-1]))
        chosen = places[np.argsort(-values[places], kind="stable")[: self._wanted]]
        return (tokens[chosen], values[chosen]) if len(chosen) == self._wanted else None

    def _among_all(self, ids: list[int], logits: Logits, allowed: NDArray[np.bool_] | None) -> tuple[Ids, Scores]:
        scores = self.adjust(ids, logits.whole())
        if allowed is not None:  # The grammar outranks any rule that would leave it no token.
            scores = np.where(allowed, scores if np.isfinite(scores[allowed]).any() else logits.whole(), -np.inf)
        if self._wanted >= len(scores):  # A draw needs no order, and sorting them all would take longer than the step.
            return np.arange(len(scores)), scores
        tokens = scores.argmax(0, keepdims=True) if self._wanted == 1 else best(scores, self._wanted)
        return tokens, scores[tokens]

    def _draw(self, scores: Scores, position: int) -> int:
        if not self._config["do_sample"] or not np.isfinite(top := scores.max()):
            return 0
        cumulative = rules.cut(self._config, (scores - top) / self._config.get("temperature", 1.0)).cumsum()
        # Each draw depends on the seed and the position alone, so a sequence can be resumed anywhere.
        draw = random.Random(f"{self._seed}:{position}").random()
        return min(int(np.searchsorted(cumulative, draw * cumulative[-1], side="right")), len(scores) - 1)
