"""An encoder's texts as the messages of a chat, which is how sentence-transformers gives them to some models."""

import functools
from collections.abc import Sequence

from safeserve.core.errors import FatalError, Kind, RequestError
from safeserve.core.jobs import ChatMessage, Text
from safeserve.core.options import EncoderOptions
from safeserve.engine.tokens.tokenizer import Encoding, Tokenizer


def as_messages(text: Text, prompt: str) -> list[ChatMessage]:
    by_role = {"user": text} if isinstance(text, str) else {"query": text[0], "document": text[1]}
    by_role = {"system": prompt} | by_role if prompt else by_role
    return [ChatMessage(role=role, content=content) for role, content in by_role.items()]


class MessageTokenizer:
    def __init__(self, plain: Tokenizer, pairs: bool) -> None:
        self._tokenizer, self._pairs = Tokenizer(plain.stock, plain.bounds, special=False), pairs
        texts: list[Text] = [("a", "b"), ("c", "b"), ("a", "c")] if pairs else ["a", "b"]
        try:
            rendered = {self._render(text, "") for text in texts}
        except Exception as error:  # A template may raise anything.
            raise FatalError(f"The model reads its texts through a chat template, which fails: {error}") from None
        if len(rendered) < len(texts):
            roles = "query or document" if pairs else "user"
            raise FatalError(f"The model's chat template leaves out the role {roles}, so the model would not read it.")

    def __call__(self, texts: Sequence[Text], options: EncoderOptions, prompt: str) -> list[Encoding | RequestError]:
        """A text that is cut keeps the template's ending, since the answer is read from its last token."""
        if self._pairs and any(isinstance(text, str) for text in texts):
            raise RequestError(Kind.INVALID_INPUT, "is a single text, and this model takes only a pair.", index=0)
        ending = functools.cache(functools.partial(self._ending, prompt))
        found = self._tokenizer([self._render(text, prompt) for text in texts], options)
        for tokens in found:
            if isinstance(tokens, Encoding) and tokens.truncated and (kept := ending()[-len(tokens.ids) :]):
                tokens.ids[-len(kept) :] = kept
        return found

    def _render(self, text: Text, prompt: str) -> str:
        return self._tokenizer.stock.apply_chat_template(as_messages(text, prompt), tokenize=False)

    def _ending(self, prompt: str) -> list[int]:
        """The last tokens, which are the same for two different texts."""
        rendered = (self._render((each, each) if self._pairs else each, prompt) for each in ("0", "1 2 3 4"))
        first, second = (self._tokenizer.stock(each, add_special_tokens=False)["input_ids"] for each in rendered)
        differing = (place for place, (a, b) in enumerate(zip(first[::-1], second[::-1], strict=False)) if a != b)
        return first[len(first) - next(differing, 0) :]
