"""Proves the mode native against the stock model's stored answers: first the token ids, and then the numbers."""

import json
import time
from typing import Any, NamedTuple

from safeserve.core.errors import Failure
from safeserve.core.jobs import Text
from safeserve.core.options import EncoderOptions
from safeserve.core.tolerances import Deviation
from safeserve.diagnostics import remedies
from safeserve.engine import probing
from safeserve.engine.encoder.samples import compare, usual_length
from safeserve.engine.native.answers import Answers
from safeserve.engine.native.encoder import NativeRunner
from safeserve.models.tokenizer import Encoding, Tokenizer

PRECISIONS = ("float32", "int16", "int8")
AWKWARD_TEXTS: list[Text] = [
    "",
    "  Spaces\taround,\nand CAPITALS.  ",
    "It's Zoë's café; don't we know ' it ' ? İstanbul, STRASSE, ﬁne\u00a0½\u200b",
    "Меня зовут Алексей, 我住在东京 😀 وأعمل هنا",
    "a [SEP] b [MASK] <mask> </s> <pad> [UNK]",
    "https://example.com/a_b?c=1 " + "x" * 120,
    ("When does it come?", "It has NOT come, and nobody at the office knows why not."),
]
_CUT_AT = 12  # tokens


class Proven(NamedTuple):
    deviation: Deviation
    slowest_step: float


def trace(tokenizer: Tokenizer, text: Text) -> list[Any]:
    """All that the tasks take from a tokenizer, for one text, in the form that JSON gives back."""
    stock, found = tokenizer.stock, []
    for options in (EncoderOptions(), EncoderOptions(max_tokens=_CUT_AT)):
        [tokens] = tokenizer([text], options)
        found.append([tokens.ids, tokens.types] if isinstance(tokens, Encoding) else tokens.message)
    encoding = stock(*([each] for each in ([text] if isinstance(text, str) else text)), verbose=False).encodings[0]
    words = stock.convert_tokens_to_string(stock.convert_ids_to_tokens(encoding.ids))
    decoded = [stock.decode(encoding.ids, skip_special_tokens=skip) for skip in (False, True)]
    return json.loads(json.dumps([found, encoding.offsets, encoding.word_ids, words, decoded]))


def prove(runner: NativeRunner, answers: Answers, allowed: Deviation, thorough: bool) -> Proven:
    """Raises Rejected. Without `thorough`, it leaves out the longest text, since requests are waiting."""
    tokenizer = runner.encoder.tokenizer
    # Only token-level tasks use more than the ids, and versions of the tokenizers library differ in those details.
    parts = None if runner.encoder.per_token else 1
    same = all(trace(tokenizer, text)[:parts] == expected[:parts] for text, expected in answers.tokenized)
    for text, expected, _ in answers.samples:
        [tokens] = tokenizer([text], EncoderOptions(max_tokens=len(expected.ids)))
        same = same and isinstance(tokens, Encoding) and (tokens.ids, tokens.types) == (expected.ids, expected.types)
    if not same:
        cause = "wrong tokens: its tokenizer differs from the stock model's"
        raise probing.Rejected(Failure(cause, remedies.LEAVE_OUT, lasting=True))

    *short, longest = answers.samples
    scale, deviations, slowest = usual_length(answers.samples), [], 0.0
    for samples in [short[-1:], [*short, longest] if thorough else short]:
        started = time.perf_counter()
        found = runner([each.tokens for each in samples])
        slowest = max(slowest, time.perf_counter() - started)
        deviations.append(compare(runner.task, found, samples, scale, allowed))
    return Proven(Deviation(*map(max, zip(*deviations, strict=True))), slowest)
