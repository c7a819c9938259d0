"""As much of transformers' fast tokenizer as the tasks use, on the tokenizers library alone."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import tokenizers

from safeserve.core.jobs import ChatMessage
from safeserve.engine.tokens import tokenizer_json
from safeserve.engine.tokens.messages import as_messages

# What transformers' clean_up_tokenization_spaces does, in its order.
_CLEAN_UPS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_COPIED = ("truncation_side", "all_special_ids", "unk_token_id", "cls_token_id", "mask_token_id")
_CHAT: list[ChatMessage] = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": ' Is "Zoë" <here> & well?\n'},
    {"role": "assistant", "content": "Yes, she "},
    {"role": "user", "content": "Why?"},
]


def describe(stock: Any, chats: bool) -> tuple[bytes, dict[str, Any]]:
    """The arguments of a PlainTokenizer that does what this one of transformers' does. Raises NotImplementedError."""
    if not stock.is_fast:
        raise NotImplementedError("it needs a fast tokenizer, and this model's is written in Python")
    backend, spaced = stock.backend_tokenizer, stock("it ' s so . do n't , a ?", verbose=False)["input_ids"]
    about = {name: getattr(stock, name) for name in _COPIED} | {
        "all_special_ids": sorted(stock.all_special_ids),
        "gives_types": "token_type_ids" in stock("a"),
        "splits_special_tokens": bool(getattr(backend, "encode_special_tokens", False)),
        "cleans_up": stock.decode(spaced) != backend.decode(spaced, skip_special_tokens=False),
    }
    if chats and (template := getattr(stock, "chat_template", None)):
        template = template.get("default") if isinstance(template, dict) else template
        about |= {"chat_template": template, "special_tokens": stock.special_tokens_map}
        _check_chats(stock, about)
    return backend.to_str().encode(), about


def _check_chats(stock: Any, about: dict[str, Any]) -> None:
    """Now, and not against stored texts, since a template may write today's date."""

    def outcome(render: Callable[[], str]) -> str | None:
        try:
            return render()
        except Exception:  # A template may refuse these messages.
            return None

    continues = "continue_final_message" in inspect.signature(stock.apply_chat_template).parameters
    cases = [(messages, {"add_generation_prompt": True}) for messages in (_CHAT[1:2], _CHAT[:2], _CHAT[1:])]
    cases += [(_CHAT[1:3], {"continue_final_message": True})] if continues else []
    cases += [(as_messages(text, prompt), {}) for text in ("Why?", ("Why?", " So. ")) for prompt in ("", "Judge.")]
    for messages, ending in cases:
        theirs = functools.partial(stock.apply_chat_template, messages, tokenize=False, **ending)
        variables = {"add_generation_prompt": "add_generation_prompt" in ending}
        ours = functools.partial(_render_chat, about, messages, "continue_final_message" in ending, variables)
        if outcome(ours) != outcome(theirs):
            raise NotImplementedError("it would not render this model's chat template as transformers does")


def _render_chat(
    about: dict[str, Any], messages: list[ChatMessage], unfinished: bool, variables: dict[str, Any]
) -> str:
    from safeserve.engine.tokens import plain_chat  # Most encoders have no need of Jinja.

    return plain_chat.render(about["chat_template"], messages, unfinished, about["special_tokens"] | variables)


class _Encoded(dict[str, Any]):
    encodings: list[Any]


class PlainTokenizer:
    is_fast = True
    backend_tokenizer: Any
    truncation_side: str

    def __init__(self, saved: bytes, about: dict[str, Any]) -> None:
        if tokenizer_json.OLD:
            tokenizer_json.suit_installed_version(described := json.loads(saved))
            saved = json.dumps(described).encode()
        self.backend_tokenizer = backend = tokenizers.Tokenizer.from_buffer(saved)
        backend.no_padding()
        backend.no_truncation()
        if about["splits_special_tokens"]:
            backend.encode_special_tokens = True
        self._about, self.chat_template = about, about.get("chat_template")
        vars(self).update({name: about[name] for name in _COPIED})

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def __call__(
        self,
        texts: str | list[str],
        seconds: list[str] | None = None,
        *,
        add_special_tokens: bool = True,
        return_attention_mask: bool = False,
        verbose: bool = False,
    ) -> _Encoded:
        """It never cuts, never gives a mask, and never warns."""
        backend = self.backend_tokenizer
        if isinstance(texts, str):
            return _Encoded(input_ids=backend.encode(texts, add_special_tokens=add_special_tokens).ids)
        inputs = list(zip(texts, seconds, strict=True)) if seconds else texts
        encodings = backend.encode_batch(inputs, add_special_tokens=add_special_tokens)
        encoded = _Encoded(input_ids=[each.ids for each in encodings])
        if self._about["gives_types"]:
            encoded["token_type_ids"] = [each.type_ids for each in encodings]
        encoded.encodings = encodings
        return encoded

    @property
    def mask_token(self) -> str:
        return self.backend_tokenizer.id_to_token(self._about["mask_token_id"])

    def num_special_tokens_to_add(self, pair: bool = False) -> int:
        return self.backend_tokenizer.num_special_tokens_to_add(pair)

    def convert_ids_to_tokens(self, ids: list[int]) -> list[str]:
        return list(map(self.backend_tokenizer.id_to_token, ids))

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        decoder = self.backend_tokenizer.decoder
        return " ".join(tokens) if decoder is None else decoder.decode(tokens)

    def decode(
        self, ids: list[int], skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool = True
    ) -> str:
        text = self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
        for spaced in _CLEAN_UPS if clean_up_tokenization_spaces and self._about["cleans_up"] else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def apply_chat_template(
        self,
        messages: list[ChatMessage],
        tokenize: bool,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """It never tokenizes."""
        variables["add_generation_prompt"] = add_generation_prompt
        return _render_chat(self._about, messages, continue_final_message, variables)
