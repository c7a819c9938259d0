"""The `library` layout: sentence-transformers itself tokenizes and runs the model, within safeserve's bounds."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from safeserve.checkpoint import bounds
from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.saved_keys import CROSS, SPARSE
from safeserve.core import prompts
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Text
from safeserve.core.layouts import LIBRARY
from safeserve.core.options import EncoderOptions
from safeserve.core.settings import Settings
from safeserve.engine.encoder import activations
from safeserve.engine.encoder.base import DirectEncoder, with_prompt
from safeserve.engine.stock import libraries as library
from safeserve.engine.stock import pretrained
from safeserve.engine.tokens import long_texts
from safeserve.engine.tokens.tokenizer import Encoding, LibraryCall, too_long

# Characters for each token of the limit. The library's work on a pair grows with the product of its lengths.
_LONGEST_OF_A_PAIR = 256


class LibraryEncoder(DirectEncoder):
    layout = LIBRARY
    shared_up_to = 0  # Texts of up to so many tokens share a call, once a probe has shown that this changes nothing.

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        assert checkpoint.sentence and checkpoint.handover
        self.model, self.warnings = library.load(checkpoint).float(), []
        self.kind = checkpoint.sentence.kind
        self.reason = f"{checkpoint.handover.reason}, so {checkpoint.handover.package} runs it"
        if self.kind == CROSS:
            self.config = self.model.config.to_dict() if self.model.config else {}
            self.activation = activations.of_module(self.model.activation_fn)
        self.routed = hasattr(self.model[0], "sub_modules")
        self._takes_limits = hasattr(self.model, "preprocess")  # from version 5.4 on

        # The library lets a text run past RoBERTa's positions, and sets no limit at all for some modules.
        self._limit = settings.max_input_tokens or bounds.DEFAULT_LONGEST
        self._side, lengths = "right", []
        for module in self.model.modules():
            if (network := getattr(module, "auto_model", None)) is not None:
                config, first = network.config.to_dict(), pretrained.first_position(network)
                self._limit = min(self._limit, bounds.own_limit(config, first, None) or self._limit)
                own = bounds.own_limit(config, first, module.max_seq_length) or self._limit
                module.max_seq_length = bounds.longest_text(own, settings.max_input_tokens, self.warnings)
                self._side = module.tokenizer.truncation_side
                lengths.append(module.max_seq_length)
        self.max_tokens = max(lengths, default=self._limit)
        self.size = self._call([("Ready?", "Yes.") if self.kind == CROSS else "Ready?"], {}).shape[1]

    def tokenize(
        self, texts: Sequence[Text], options: EncoderOptions, prompt: str = ""
    ) -> list[Encoding | RequestError]:
        if options.side not in (None, self._side):
            message = f"This model's own library cuts texts on the {self._side}. Leave truncation_direction out."
            raise RequestError(Kind.INVALID_PARAMETER, message)
        arguments: dict[str, Any] = {"prompt": prompt} if hasattr(self.model, "prompts") else {}
        if (route := prompts.route(options)) and hasattr(self.model, "encode_query"):
            arguments["task"] = route  # as encode_query and encode_document do
        return [self._tokenize_one(text, options, arguments) for text in texts]

    def _tokenize_one(self, text: Text, options: EncoderOptions, arguments: dict[str, Any]) -> Encoding | RequestError:
        if isinstance(text, str) == (self.kind == CROSS):
            wanted = "a pair of texts" if self.kind == CROSS else "one text"
            return RequestError(Kind.INVALID_INPUT, f"must be {wanted} for this model.", index=0)
        sent, text = text, self._shortened(text, arguments)
        if not isinstance(text, str) and min(map(len, text)) > _LONGEST_OF_A_PAIR * self._limit:
            message = "has two texts that are too long for this model's library to cut. Shorten one."
            return RequestError(Kind.TEXT_TOO_LONG, message, index=0)
        ids, limit = self._ids(text, arguments), min(options.max_tokens or self._limit, self._limit)
        whole = self._count_uncut(text, arguments)
        if min(len(ids), limit) < whole and not options.truncate:
            return too_long(whole if text == sent else None, min(len(ids), limit))
        if self._takes_limits and whole > min(len(ids), limit):
            limit = min(len(ids), limit)
            if len(ids) > limit or options.strategy != "longest_first":
                arguments = _with_limits(arguments, max_length=limit, truncation=options.strategy)
                ids = self._ids(text, arguments)
        if len(ids) > limit:
            message = f"has more than {limit:,} tokens, and this model cannot cut it to that. Shorten it."
            return RequestError(Kind.TEXT_TOO_LONG, message, index=0)
        return Encoding(ids or [0], None, truncated=whole > len(ids), call=LibraryCall(text, arguments))

    def _shortened(self, text: Text, arguments: dict[str, Any]) -> Text:
        def count(each: str, _: int = 0) -> int:
            return self._count_uncut(("", each) if self.kind == CROSS else each, arguments)

        def shorten(each: str, most: int) -> str:
            return long_texts.at_end_of_word(each, most, self._side, count)

        if isinstance(text, str):
            return shorten(text, self._limit)
        return long_texts.in_same_order(text, self._limit, shorten, count)

    def _count_uncut(self, text: Text, arguments: dict[str, Any]) -> int:
        if self._takes_limits:
            return len(self._ids(text, _with_limits(arguments, truncation=False, max_length=None)))
        if hasattr(self.model[0], "auto_model"):
            prompted = with_prompt(text, arguments.get("prompt", ""))
            return len(self.model.tokenizer(prompted.strip() if isinstance(prompted, str) else [prompted]).input_ids)
        return len(self._ids(text, arguments))

    def _ids(self, text: Text, arguments: dict[str, Any]) -> list[int]:
        """Without any padding. A module such as BoW has none at all."""
        if self._takes_limits:
            features = self.model.preprocess([text], **arguments)
        else:
            features = self.model.tokenize([with_prompt(text, arguments.get("prompt", ""))])
        if (ids := features.get("input_ids")) is None:
            return []
        return (ids[features["attention_mask"].bool()] if "attention_mask" in features else ids).flatten().tolist()

    def run(self, texts: list[Encoding]) -> list[NDArray[Any]]:
        groups: dict[object, list[tuple[int, LibraryCall]]] = {}
        for place, text in enumerate(texts):
            assert text.call
            # In a group, no text is twice as long as another, which bounds the padding.
            alike = (repr(text.call.arguments), len(text.ids).bit_length())
            groups.setdefault(alike if len(text.ids) <= self.shared_up_to else place, []).append((place, text.call))
        found: dict[int, NDArray[Any]] = {}
        for group in groups.values():
            places, calls = zip(*group, strict=True)
            vectors = self._call([call.text for call in calls], calls[0].arguments)
            found.update(zip(places, vectors[:, None], strict=True))
        return [found[place] for place in range(len(texts))]

    def _call(self, texts: list[Text], arguments: dict[str, Any]) -> NDArray[Any]:
        """[texts, size]. A cross-encoder gives its logits."""
        arguments = arguments | {"batch_size": len(texts), "show_progress_bar": False, "convert_to_tensor": True}
        if self.kind == CROSS:
            output = self.model.predict(texts, activation_fn=torch.nn.Identity(), **arguments)
        elif self.kind == SPARSE:
            output = self.model.encode(texts, convert_to_sparse_tensor=False, **arguments)
        else:
            output = self.model.encode(texts, **arguments)
        return output.reshape(len(texts), -1).to("cpu", torch.float32).numpy()


def _with_limits(arguments: dict[str, Any], **limits: Any) -> dict[str, Any]:
    return arguments | {"processing_kwargs": {"text": limits}}
