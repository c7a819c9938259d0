"""Reading only a part of a long text never changes the tokens that are kept."""

import functools
import math

import pytest
import tokenizers
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

import models
from local import Local
from properties import examples
from safeserve.checkpoint.bounds import Bounds
from safeserve.core.errors import RequestError
from safeserve.core.options import EncoderOptions
from safeserve.engine.tokens.tokenizer import Tokenizer

UNIGRAM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
NAMES = {"WordPiece": models.MINILM, "BPE": "FacebookAI/roberta-base", "Unigram": UNIGRAM}
KINDS = [*NAMES, "BPE with digits in threes", "Unigram without words", "BPE without words", "WordPiece in Python"]


@functools.cache
def stock(kind):
    if kind in NAMES:
        return transformers.AutoTokenizer.from_pretrained(NAMES[kind])
    if kind == "WordPiece in Python":
        return transformers.BertTokenizerLegacy(models.downloaded(models.MINILM) / "vocab.txt")
    backend = tokenizers.Tokenizer.from_str(stock(kind.split()[0]).backend_tokenizer.to_str())
    split = tokenizers.pre_tokenizers
    digits = [split.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")] if "digits" in kind else []
    backend.pre_tokenizer = split.Sequence([*digits, split.ByteLevel(False, use_regex=bool(digits))])
    if kind.startswith("Unigram"):  # as Llama's is set up
        backend.pre_tokenizer = split.Metaspace(split=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@functools.cache
def ours(kind):
    return Tokenizer(stock(kind), Bounds(10**6, 0, 0, 4096, 0))


def own_ids(kind, text, side, **cutting):
    tokenizer, parts = stock(kind), [text] if isinstance(text, str) else text
    tokenizer.truncation_side = side
    try:
        return tokenizer(*([each] for each in parts), verbose=False, **cutting)["input_ids"][0]
    finally:
        tokenizer.truncation_side = "right"


PIECES = ["a ", "the card is late. ", " ", "\n", "-", "=-", "x", "un", "7", "12", "日本", "😀", "é", "\u0301", "\u200b"]
CHINESE = "我的卡还没有到。请问什么时候可以收到。"
PIECES += [CHINESE, "ภาษาไทย", "\U0002f800", "<mask>", "[MASK]", "'s"]
COUNTS = st.one_of(st.integers(0, 40), st.integers(0, 12_000))
TEXTS = st.lists(st.tuples(st.sampled_from(PIECES), COUNTS), min_size=1, max_size=4).map(
    lambda runs: "".join(piece * count for piece, count in runs)
)


@pytest.mark.parametrize("kind", KINDS)
@examples(30)
@example(text="-" * 30_001 + " word", limit=128, side="right", strategy="longest_first")
@example(text="word " + "-" * 30_001, limit=128, side="left", strategy="longest_first")
@example(text="7" * 30_001, limit=16, side="left", strategy="longest_first")
@example(text=" " * 8000 + "<mask> a", limit=16, side="right", strategy="longest_first")
@example(text=("a " * 3001, "the card is late. " * 500), limit=16, side="right", strategy="longest_first")
@example(text=("a " * 3001, "the card is late. " * 700), limit=17, side="right", strategy="longest_first")
@example(text=("the card is late. " * 700, "a " * 3001), limit=17, side="left", strategy="longest_first")
@example(text=("the card is late. " * 700, "a " * 3001), limit=16, side="right", strategy="longest_first")
@given(
    text=st.one_of(TEXTS, st.tuples(TEXTS, TEXTS)),
    limit=st.integers(8, 130),
    side=st.sampled_from(["right", "left"]),
    strategy=st.sampled_from(["longest_first", "longest_first", "only_first", "only_second"]),
)
def test_the_tokens_kept_are_the_tokenizers_own(kind, text, limit, side, strategy):
    if kind.endswith("Python"):  # It is a hundred times slower.
        text = text[:6000] if isinstance(text, str) else (text[0][:6000], text[1][:5000])
    whole = own_ids(kind, text, side)
    if not isinstance(text, str):  # The tokenizer builds every pair of pieces that overflow, so there must be few.
        limit += 2 * int(math.sqrt(math.prod(len(own_ids(kind, each, side)) for each in text)) / 100)
    [tokens] = ours(kind)([text], EncoderOptions(max_tokens=limit, side=side, strategy=strategy))
    if isinstance(tokens, RequestError):
        uncut = text[1] if strategy == "only_first" else text[0]
        assert len(own_ids(kind, (uncut, "a"), side)) > limit
    elif len(whole) <= limit:
        assert (tokens.ids, tokens.truncated) == (whole, False)
    else:
        cutting = {"truncation": True if isinstance(text, str) else strategy, "max_length": limit}
        assert (tokens.ids, tokens.truncated) == (own_ids(kind, text, side, **cutting), True)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", KINDS[:5])
@pytest.mark.parametrize(("piece", "most"), [("the card is late. ", 0.1), (CHINESE, 0.1), ("-", 1.3), ("x", 1.3)])
def test_a_long_text_is_tokenized_in_part_or_at_worst_once(monkeypatch, kind, side, piece, most):
    is_one_word = piece == CHINESE or kind.endswith("without words")
    if is_one_word and kind.startswith("Unigram") and side == "left":  # Its end depends on all that went before.
        most = 1.3
    text, read, call = (piece * 200_000)[:200_000], [], type(stock(kind)).__call__

    def counting(self, texts, *arguments, **options):
        read.append(sum(map(len, texts)))
        return call(self, texts, *arguments, **options)

    monkeypatch.setattr(type(stock(kind)), "__call__", counting)
    ours(kind)([text], EncoderOptions(max_tokens=128, side=side))
    assert sum(read) <= most * len(text)


def test_a_refusal_gives_the_true_count_or_says_more_than(tmp_path):
    served = Local(models.save_classifier(tmp_path / "m", id2label={0: "entailment", 1: "other"}))
    for more in ({}, {"candidate_labels": ["a"]}):
        message = served({"inputs": "late " * 1343, "truncate": False, **more}, 400)["message"]
        assert "has more than 64 tokens" in message
    assert "has 102 tokens" in served({"inputs": "late " * 100, "truncate": False}, 400)["message"]
