"""A tokenizer's chat template: the variables that it reads, and the token that ends a turn."""

import contextlib
import inspect
import re
from typing import Any

from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import ChatMessage

_MARK = "safeserve-reply"


class ChatTemplate:
    def __init__(self, tokenizer: Any, variables: list[str], continues_replies: bool) -> None:
        self._tokenizer, self._variables, self._continues_replies = tokenizer, set(variables), continues_replies

    def render(self, messages: list[ChatMessage], variables: dict[str, Any]) -> str:
        if not getattr(self._tokenizer, "chat_template", None):
            message = 'This model has no chat template, so it cannot take messages. Send "prompt" or "inputs".'
            raise RequestError(Kind.INVALID_INPUT, message)
        if unknown := variables.keys() - self._variables:
            message = "chat_template_kwargs names a variable that the model's chat template does not read."
            raise RequestError(Kind.INVALID_PARAMETER, message, min(unknown))
        unfinished = messages[-1]["role"] == "assistant" and self._continues_replies
        ending = {"continue_final_message" if unfinished else "add_generation_prompt": True}
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **ending, **variables)
        except Exception as error:  # A template raises to refuse, for instance, two turns by the user in a row.
            message = "The model's chat template refuses these messages."
            raise RequestError(Kind.INVALID_INPUT, message, str(error)) from None


def end_ids(tokenizer: Any) -> list[int]:
    """The tokens that end the assistant's turn. The model's config often names only the end of a document."""
    found = [tokenizer.eos_token_id]
    with contextlib.suppress(Exception):  # The request meets the same error, and reports it.
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
        after = tokenizer.apply_chat_template(turns, tokenize=False).partition(_MARK)[2].lstrip()
        added = tokenizer.added_tokens_decoder
        found += [token for token in added if added[token].special and after.startswith(added[token].content)]
    return [token for token in found if token is not None]


def variables(tokenizer: Any) -> set[str]:
    """Without the arguments of apply_chat_template, one of which would replace the template itself."""
    code = " ".join(re.findall(r"\{[{%](.*?)[%}]\}", str(tokenizer.chat_template), re.DOTALL))
    reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
    return set(re.findall(r"[^\W\d]\w*", code)) - reserved - set(tokenizer.special_tokens_map)
