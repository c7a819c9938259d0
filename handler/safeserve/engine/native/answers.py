"""What the reference answered to the probe, and what else a start without it needs to know.

The reference is the stock model, or without torch the family on NumPy. Its answers are recorded once, and are kept in
an array file, in the cache and in archives.
"""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from safeserve.cache.array_file import ArrayFile, Arrays
from safeserve.checkpoint.bounds import Bounds
from safeserve.checkpoint.budgets import Positions
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import Failure
from safeserve.core.jobs import Text
from safeserve.core.modes import STOCK_PROOF
from safeserve.core.options import EncoderOptions
from safeserve.diagnostics import remedies
from safeserve.engine.encoder.probe import EncoderSample
from safeserve.engine.generator.probe import GeneratorSample
from safeserve.engine.generator.prompts import GeneratorTraits
from safeserve.engine.probing import Rejected
from safeserve.engine.tasks.base import Task
from safeserve.engine.tasks.setfit.linear_head import LinearHead
from safeserve.engine.tokens import plain_tokenizer
from safeserve.engine.tokens.plain_tokenizer import PlainTokenizer
from safeserve.engine.tokens.tokenizer import Encoding, Tokenizer

FORMAT = 2
_AWKWARD_TEXTS: list[Text] = [
    "",
    "  Spaces\taround,\nand CAPITALS.  ",
    "It's Zoë's café; don't we know ' it ' ? İstanbul, STRASSE, ﬁne\u00a0½\u200b",
    "Меня зовут Алексей, 我住在东京 😀 وأعمل هنا",
    "a [SEP] b [MASK] <mask> </s> <pad> [UNK]",
    "https://example.com/a_b?c=1 " + "x" * 120,
    ("When does it come?", "It has NOT come, and nobody at the office knows why not."),
]
_CUT_AT = 12  # tokens
_SIZES = ("num_hidden_layers", "num_attention_heads", "hidden_size", "max_position_embeddings")
_PLAIN = ("config", "warnings", "about_tokenizer", "tokenized", "precision", "proof")

About = dict[str, Any]


@dataclass(frozen=True)
class EncoderAnswers:
    takes_types: bool
    size: int  # of an output vector
    per_token: bool
    samples: list[EncoderSample]
    head: LinearHead | None  # SetFit's, if it is linear

    @classmethod
    def of(cls, task: Task[Any], takes_types: bool, samples: list[EncoderSample]) -> "EncoderAnswers":
        encoder, head = task.encoder, getattr(task, "head", None)
        linear = head if isinstance(head, LinearHead) else None
        return cls(takes_types, encoder.size, encoder.per_token, samples, linear)

    def stored(self) -> tuple[About, Arrays]:
        about = {
            "encoder": {"takes_types": self.takes_types, "size": self.size, "per_token": self.per_token},
            "samples": [[text, tokens.ids, tokens.types, tokens.picks] for text, tokens, _ in self.samples],
            "head": self.head and [self.head.link, self.head.classes],
        }
        arrays = {f"vectors.{place}": each.vectors for place, each in enumerate(self.samples)}
        return about, arrays | ({"head.weight": self.head.weight, "head.bias": self.head.bias} if self.head else {})

    @classmethod
    def read(cls, about: About, arrays: Arrays) -> "EncoderAnswers":
        samples = [
            EncoderSample(_text(text), Encoding(ids, types, picks=picks), arrays[f"vectors.{place}"])
            for place, (text, ids, types, picks) in enumerate(about["samples"])
        ]
        head = about["head"] and LinearHead(arrays["head.weight"], arrays["head.bias"], *about["head"])
        return cls(**about["encoder"], samples=samples, head=head)


@dataclass(frozen=True)
class GeneratorAnswers:
    traits: GeneratorTraits
    samples: list[GeneratorSample]

    def stored(self) -> tuple[About, Arrays]:
        about = {"generator": dataclasses.asdict(self.traits), "samples": [each.ids for each in self.samples]}
        return about, {f"logits.{place}": each.logits for place, each in enumerate(self.samples)}

    @classmethod
    def read(cls, about: About, arrays: Arrays) -> "GeneratorAnswers":
        traits = GeneratorTraits(**about["generator"] | {"target": Positions(*about["generator"]["target"])})
        samples = [GeneratorSample([], ids, arrays[f"logits.{place}"]) for place, ids in enumerate(about["samples"])]
        return cls(traits, samples)


@dataclass(frozen=True)
class Answers:
    config: dict[str, Any]  # transformers' own, since config.json may leave a value to its class's default
    bounds: Bounds
    warnings: list[str]
    tokenizer: bytes
    about_tokenizer: About
    tokenized: list[tuple[Text, list[Any]]]  # awkward texts, and the trace of each
    precision: str  # what `auto` tries first on the kernels
    outputs: EncoderAnswers | GeneratorAnswers
    proof: str

    @classmethod
    def record(
        cls,
        config: Any,
        stock: Tokenizer,
        chats: bool,
        warnings: list[str],
        precision: str,
        outputs: EncoderAnswers | GeneratorAnswers,
        proof: str = STOCK_PROOF,
    ) -> "Answers":
        """`config` is the stock model's. Raises NotImplementedError for a tokenizer that native cannot stand in for."""
        saved, about = plain_tokenizer.describe(stock.stock, chats)
        tokenized = [(text, _trace(stock, text)) for text in _AWKWARD_TEXTS]
        return cls(resolved(config), stock.bounds, list(warnings), saved, about, tokenized, precision, outputs, proof)

    def proven_tokenizer(self) -> Tokenizer:
        """Raises Rejected unless it gives the stock tokenizer's ids."""
        tokenizer = Tokenizer(PlainTokenizer(self.tokenizer, self.about_tokenizer), self.bounds)
        encoder = self.outputs if isinstance(self.outputs, EncoderAnswers) else None
        # Versions of the tokenizers library differ in the other details, which most encoders never use.
        parts = 1 if encoder and not encoder.per_token else None
        same = all(_trace(tokenizer, text)[:parts] == expected[:parts] for text, expected in self.tokenized)
        for text, expected, _ in encoder.samples if encoder else ():
            [found] = tokenizer([text], EncoderOptions(max_tokens=len(expected.ids)))
            same = same and isinstance(found, Encoding) and (found.ids, found.types) == (expected.ids, expected.types)
        if not same:
            cause = "wrong tokens: its tokenizer differs from transformers'"
            raise Rejected(Failure(cause, remedies.LEAVE_OUT, lasting=True))
        return tokenizer

    def as_file(self, subject: About) -> ArrayFile:
        about, arrays = self.outputs.stored()
        about |= {name: getattr(self, name) for name in _PLAIN}
        about |= {"subject": {"format": FORMAT, **subject}, "bounds": dataclasses.asdict(self.bounds)}
        return ArrayFile(about, arrays | {"tokenizer": np.frombuffer(self.tokenizer, dtype=np.uint8)})

    @classmethod
    def from_file(cls, file: ArrayFile, subject: About, checkpoint: Checkpoint) -> "Answers | None":
        """None if they were recorded for something else, or by a later safeserve."""
        about: About = {"proof": STOCK_PROOF} | file.about
        arrays = file.arrays
        if about.get("subject") == {"format": 1, **subject}:
            about = _from_format_1(about, checkpoint)
        elif about.get("subject") != {"format": FORMAT, **subject}:
            return None
        return cls(
            **{name: about[name] for name in _PLAIN if name != "tokenized"},
            bounds=Bounds(**about["bounds"]),
            tokenizer=arrays["tokenizer"].tobytes(),
            tokenized=[(_text(text), trace) for text, trace in about["tokenized"]],
            outputs=(GeneratorAnswers if "generator" in about else EncoderAnswers).read(about, arrays),
        )


def resolved(config: Any) -> dict[str, Any]:
    """transformers' config object, as plain values."""
    values = json.loads(config.to_json_string(use_diff=False)) | {name: getattr(config, name) for name in _SIZES}
    return {key: value for key, value in values.items() if not key.startswith("_")}  # One is a local path.


def _from_format_1(about: About, checkpoint: Checkpoint) -> About:
    """It had only BERT and its kin, and a few of their sizes in place of the config."""
    encoder, saved = dict(about["architecture"]), checkpoint.config
    sizes = {
        "num_hidden_layers": encoder.pop("layers"),
        "num_attention_heads": encoder.pop("heads"),
        "layer_norm_eps": encoder.pop("epsilon"),
        "hidden_size": saved.get("hidden_size", saved.get("dim", 768)),
    }
    return about | {"config": saved | sizes, "encoder": encoder}


def _trace(tokenizer: Tokenizer, text: Text) -> list[Any]:
    """All that the tasks take from a tokenizer, for one text, in the form that JSON gives back."""
    stock, found = tokenizer.stock, []
    for options in (EncoderOptions(), EncoderOptions(max_tokens=_CUT_AT)):
        [tokens] = tokenizer([text], options)
        found.append([tokens.ids, tokens.types] if isinstance(tokens, Encoding) else tokens.message)
    encoding = stock(*([each] for each in ([text] if isinstance(text, str) else text)), verbose=False).encodings[0]
    pieces = stock.convert_ids_to_tokens(encoding.ids)
    words = stock.convert_tokens_to_string(pieces) if stock.backend_tokenizer.decoder else " ".join(pieces)
    decoded = [stock.decode(encoding.ids, skip_special_tokens=skip) for skip in (False, True)]
    return json.loads(json.dumps([found, encoding.offsets, encoding.word_ids, words, decoded]))


def _text(stored: str | list[str]) -> Text:
    return stored if isinstance(stored, str) else (stored[0], stored[1])
