"""Keeps a text within a JSON schema or a regular expression, through llguidance, which is an extra."""

import copy
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.core.errors import Kind, RequestError
from safeserve.core.options import Grammar
from safeserve.engine.generator.trial import Trial

_KEPT, _REMEMBERED = 32, 256  # compiled grammars, and verdicts
# With free white space, a small model may write nothing else. A keyword that is not implemented must not be ignored.
_JSON = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: Any, vocabulary: int) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary

    def allowed(self) -> NDArray[Any]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._check()
        return np.unpackbits(bits, bitorder="little")[: self._vocabulary].view(bool)

    def completed_by(self, token: int) -> bool:
        """Takes the token, and says whether nothing more may follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().splitlines()[0]
            raise RequestError(
                Kind.INVALID_PARAMETER, "The schema or grammar is invalid, or too costly to follow.", cause
            )


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, ends: list[int]) -> None:
        self._stock, self._vocabulary, self._ends = tokenizer, vocabulary, ends
        self._compiled = functools.lru_cache(_KEPT)(self._compile)
        self._safe: dict[Grammar, bool] = {}
        self._trial: tuple[Grammar, Trial] | None = None

    def is_tried(self, grammar: Grammar, wait: float) -> bool:
        """Compiling can take minutes, or overflow the stack. So each new grammar is tried first, one at a time."""
        if self._trial is None and grammar not in self._safe:
            self._tokenizer  # noqa: B018 (so that the trial does not pay for it)
            self._trial = grammar, Trial(functools.partial(self._compile, grammar))
        if self._trial and grammar not in self._safe and (safe := self._trial[1].ended_well(wait)) is not None:
            self._safe[self._trial[0]], self._trial = safe, None
            if len(self._safe) > _REMEMBERED:
                del self._safe[next(iter(self._safe))]
        return grammar in self._safe

    def check(self, grammar: Grammar) -> None:
        """Raises RequestError."""
        while not self.is_tried(grammar, wait=1):
            pass
        if not self._safe[grammar]:
            raise RequestError(Kind.INVALID_PARAMETER, "The schema or grammar is too costly to follow. Simplify it.")
        self._compiled(grammar)

    def matcher(self, grammar: Grammar) -> Matcher:
        """For one that has been checked."""
        return Matcher(self._compiled(grammar).deep_copy(), self._vocabulary)

    def _compile(self, grammar: Grammar) -> Any:
        tokenizer = self._tokenizer
        from llguidance import LLMatcher, LLParserLimits

        options: Any = _JSON
        try:
            if grammar.kind == "regex":
                source = LLMatcher.grammar_from_regex(grammar.text)
            else:
                source = LLMatcher.grammar_from_json_schema(grammar.text, overrides=options)
        except ValueError as error:
            raise RequestError(Kind.INVALID_PARAMETER, "The schema is invalid.", str(error)) from None
        # The others wait while this runs, so nothing large is worked out in advance.
        limits = LLParserLimits(max_grammar_size=50_000, precompute_large_lexemes=False, verbose_errors=False)
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits)
        Matcher(matcher.deep_copy(), self._vocabulary).allowed()  # Some faults show only at the first token.
        return matcher

    @functools.cached_property
    def _tokenizer(self) -> Any:
        try:
            from llguidance import LLTokenizer
        except ImportError:
            message = "JSON output and grammars need the extra `json` on the server: pip install llguidance"
            raise RequestError(Kind.INVALID_PARAMETER, message) from None
        try:
            if not self._stock.is_fast:
                raise ValueError("it is written in Python")
            backend = copy.copy(self._stock.backend_tokenizer)
            backend.no_padding()
            backend.no_truncation()
            size = max(self._vocabulary, len(self._stock))
            return LLTokenizer(backend.to_str(), n_vocab=size, eos_token=self._ends or None)
        except ValueError:
            raise RequestError(Kind.INVALID_PARAMETER, "llguidance cannot work with this model's tokenizer.") from None
