"""Records the stock model's answers for the mode native. Only this part of that mode needs torch."""

import dataclasses
import functools
from typing import Any

from safeserve.checkpoint.identity import Identity
from safeserve.core import tolerances
from safeserve.encoders.network import NetworkEncoder
from safeserve.engine import probing
from safeserve.engine.encoder.model import EncoderModel
from safeserve.engine.encoder.probe import take_sample
from safeserve.engine.encoder.samples import LONGEST_PROBED, SHORT
from safeserve.engine.interface import Setup
from safeserve.engine.modes import Eager
from safeserve.engine.native import probe, startup, tokenizer
from safeserve.engine.native.answers import Answers, Architecture
from safeserve.engine.native.files import NativeFiles
from safeserve.ipc.messages import ModelInfo
from safeserve.tasks.base import Task
from safeserve.tasks.setfit.linear_head import Linear

_DISTILBERTS_EPSILON = 1e-12  # It ignores any in its config.


def architecture_of(encoder: NetworkEncoder) -> Architecture:
    config = encoder.model.config
    epsilon = _DISTILBERTS_EPSILON if config.model_type == "distilbert" else config.layer_norm_eps
    sizes = config.num_hidden_layers, config.num_attention_heads
    return Architecture(*sizes, epsilon, encoder.takes_types, encoder.size, encoder.per_token)


def record(task: Task[Any], subject: dict[str, Any], precision: str) -> Answers:
    """The task's model has to be the stock one still, in float32."""
    encoder, head = task.encoder, getattr(task, "head", None)
    assert isinstance(encoder, NetworkEncoder)
    saved, about_tokenizer = tokenizer.describe(encoder.tokenizer.stock)
    return Answers(
        subject=subject,
        architecture=architecture_of(encoder),
        bounds=encoder.tokenizer.bounds,
        warnings=list(encoder.warnings),
        tokenizer=saved,
        about_tokenizer=about_tokenizer,
        samples=[take_sample(task, min(length, encoder.max_tokens), 0) for length in (0, *SHORT, LONGEST_PROBED)],
        tokenized=[(text, probe.trace(encoder.tokenizer, text)) for text in probe.AWKWARD_TEXTS],
        head=head if isinstance(head, Linear) else None,
        precision=precision,
    )


def prepare(setup: Setup, stock: EncoderModel, info: ModelInfo, found: Identity) -> None:
    """Fills the cache for a native engine, if that gives the stock model's answers and is faster than eager."""
    files = NativeFiles(setup.checkpoint, found, setup.settings)
    answers = record(stock.task, files.subject, info.precision)
    runner = startup.load(setup.checkpoint, setup.settings, answers, info.precision, files, lambda: None, threads=1)
    probe.prove(runner, answers, tolerances.widened(info.precision, info.rounding), thorough=False)

    stock.adopt(info)
    eager, texts = stock.runner(Eager(stock.network)), [each.tokens for each in answers.samples[:-1]]
    works = [[texts[len(texts) // 2]], texts]
    before, after = ([functools.partial(rival, work) for work in works] for rival in (eager, runner))
    speedup = probing.require_faster(before, after)
    files.keep_answers(dataclasses.replace(answers, speedup=speedup))
