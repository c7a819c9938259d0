"""A tokenizer's chat template: the variables that it reads, and the token that ends a turn."""

import contextlib
import functools
import inspect
import re
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import ChatMessage
from safeserve.models import compat

_MARK = "safeserve-reply"


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def render(self, messages: list[ChatMessage], variables: dict[str, Any]) -> str:
        if not getattr(self._tokenizer, "chat_template", None):
            message = 'This model has no chat template, so it cannot take messages. Send "prompt" or "inputs".'
            raise RequestError(Kind.INVALID_INPUT, message)
        if unknown := variables.keys() - self._variables:
            message = "chat_template_kwargs names a variable that the model's chat template does not read."
            raise RequestError(Kind.INVALID_PARAMETER, message, min(unknown))
        try:
            return compat.render_chat(self._tokenizer, messages, variables)
        except Exception as error:  # A template raises to refuse, for instance, two turns by the user in a row.
            message = "The model's chat template refuses these messages."
            raise RequestError(Kind.INVALID_INPUT, message, str(error)) from None

    @functools.cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end the assistant's turn. The model's config often names only the end of a document."""
        tokenizer = self._tokenizer
        found = [tokenizer.eos_token_id]
        with contextlib.suppress(Exception):  # The request meets the same error, and reports it.
            turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
            after = tokenizer.apply_chat_template(turns, tokenize=False).partition(_MARK)[2].lstrip()
            added = tokenizer.added_tokens_decoder
            found += [token for token in added if added[token].special and after.startswith(added[token].content)]
        return [token for token in found if token is not None]

    @functools.cached_property
    def _variables(self) -> set[str]:
        """Without the arguments of apply_chat_template, one of which would replace the template itself."""
        tokenizer = self._tokenizer
        code = " ".join(re.findall(r"\{[{%](.*?)[%}]\}", str(tokenizer.chat_template), re.DOTALL))
        reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        return set(re.findall(r"[^\W\d]\w*", code)) - reserved - set(tokenizer.special_tokens_map)
