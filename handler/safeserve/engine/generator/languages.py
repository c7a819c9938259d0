"""The source and target language of a model that translates between many, such as M2M100, NLLB and mBART."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from safeserve.core.errors import FatalError, Kind, RequestError

# M2M100's __fr__, NLLB's fra_Latn and mBART's fr_XX.
_LANGUAGE_TOKEN = re.compile(r"__([a-z_A-Z]{2,12})__|([a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2})")


class Languages:
    def __init__(self, tokenizer: Any, task: str) -> None:
        """A task like translation_en_to_fr names the defaults."""
        self._tokenizer = tokenizer
        self._ids: dict[str, int] = {}
        if hasattr(tokenizer, "src_lang"):
            for token in [*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()]:
                if found := _LANGUAGE_TOKEN.fullmatch(token):
                    self._ids[found[1] or found[2]] = tokenizer.convert_tokens_to_ids(token)
            self._ids |= getattr(tokenizer, "lang_code_to_id", {})
        self._source: str | None = None
        self._target: str | None = None
        if self._ids and (named := re.fullmatch(r"translation_(.+)_to_(.+)", task)):
            try:
                self._source, self._target = self._code("src_lang", named[1]), self._code("tgt_lang", named[2])
            except RequestError as error:
                raise FatalError(f"The task is set to {task}. {error.reply}") from None

    def target_id(self, asked: str | None) -> int | None:
        """The token that has to come first."""
        code = self._code("tgt_lang", asked) if asked else self._target
        return self._ids[code] if code else None

    @contextlib.contextmanager
    def reading(self, asked: str | None) -> Iterator[None]:
        """Inside it, the tokenizer marks texts with this language."""
        if (code := self._code("src_lang", asked) if asked else self._source) is None:
            yield
            return
        usual, self._tokenizer.src_lang = self._tokenizer.src_lang, code
        try:
            yield
        finally:
            self._tokenizer.src_lang = usual

    def _code(self, parameter: str, asked: str) -> str:
        """In any case of letters. The part before the underscore is enough where only one code has it."""
        if not self._ids:
            raise RequestError(Kind.INVALID_PARAMETER, f"This model has no language codes. Leave {parameter} out.")
        matches = [code for code in self._ids if asked.lower() in (code.lower(), code.partition("_")[0])]
        if len(matches) != 1:
            examples = ", ".join(matches or sorted(self._ids, key=lambda code: code[:2] != asked[:2].lower())[:8])
            message = f"{parameter} must be one of the model's {len(self._ids)} language codes, such as {examples}."
            raise RequestError(Kind.INVALID_PARAMETER, message, asked)
        return matches[0]
