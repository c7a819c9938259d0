"""Keeps a text within a JSON schema or a regular expression, through llguidance, which is an extra."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.core.errors import Kind, RequestError
from safeserve.core.options import Grammar

_KEPT = 32  # compiled grammars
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
        self._stock, self._vocabulary, self.ends = tokenizer, vocabulary, ends
        self._compiled = functools.lru_cache(_KEPT)(self._compile)

    def matcher(self, grammar: Grammar) -> Matcher:
        """Raises RequestError."""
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
            from llguidance import hf
        except ImportError:
            message = "JSON output and grammars need llguidance on the server: pip install llguidance"
            raise RequestError(Kind.INVALID_PARAMETER, message) from None
        try:
            return hf.from_tokenizer(self._stock, max(self._vocabulary, len(self._stock)), self.ends or None)
        except ValueError:
            raise RequestError(Kind.INVALID_PARAMETER, "llguidance cannot work with this model's tokenizer.") from None
