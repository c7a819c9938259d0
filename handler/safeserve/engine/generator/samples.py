"""The reference's logits for made-up prompts, which every probe of a generator compares with."""

import itertools
from collections.abc import Callable

import numpy as np

from safeserve.core.errors import FatalError, RequestError
from safeserve.core.options import SamplingParams
from safeserve.engine import probing
from safeserve.engine.cpu import Cpu
from safeserve.engine.generator.logits import Scores
from safeserve.engine.generator.probe import GeneratorSample
from safeserve.engine.generator.prompts import GenerationTask
from safeserve.engine.generator.runner import default_prefill_tokens

ONE_TOKEN = SamplingParams({"max_new_tokens": 1, "num_beams": 1})
SHORT = [1, 3, 9, 20]  # tokens
# From what an encoder reads and what the decoder does, to the logits after the last so many of the decoder's tokens.
LastLogits = Callable[[list[int], list[int], int], Scores]


class BrokenOutput(FatalError):
    def __str__(self) -> str:
        return "The model's output is not finite for an ordinary text. Its weights probably hold NaN."


def prompt_lengths(task: GenerationTask, device: Cpu) -> list[int]:
    """The last fills a step."""
    step = default_prefill_tokens(device)
    longest = min(task.budgets.max_batch_prefill_tokens, step, task.traits.window or step) - 4
    return [length for length in SHORT if length < longest] + [max(1, longest)]


def take_sample(task: GenerationTask, last_logits: LastLogits, length: int) -> GeneratorSample:
    """Of a made-up prompt with this many tokens."""
    steps = min(probing.ROUNDS + 1, task.budgets.max_total_tokens)
    try:
        prompt = task.prepare(probing.text(length + steps, length), ONE_TOKEN)
    except RequestError as error:
        raise FatalError(f"The tokenizer does not fit the model: an ordinary text {error.message}") from None
    words = itertools.cycle(token % task.vocabulary for token in prompt.source or prompt.ids)
    total = min(length + steps - 1, task.budgets.max_total_tokens)
    ids = [*(prompt.ids if task.seq2seq else []), *itertools.islice(words, total)][:total]
    logits = last_logits(prompt.source, ids, steps)
    if not np.isfinite(logits.max(axis=1)).all():
        raise BrokenOutput
    return GeneratorSample(prompt.source, ids, logits)
