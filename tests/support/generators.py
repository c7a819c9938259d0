"""A generator's engine in the test's own process, and what each way of running one has to do."""

import dataclasses
import functools
import os

import torch
import transformers

import models
from local import Engine
from safeserve.core.errors import RequestError
from safeserve.core.jobs import Job
from safeserve.core.options import SamplingParams
from safeserve.ipc.messages import Plan

PROMPTS = models.texts(10, longest=14)


def job(*texts, resume=(), **parameters):
    own = {name: parameters.pop(name) for name in list(parameters) if name in SamplingParams.__dataclass_fields__}
    copies = SamplingParams(parameters, **own).copies()
    return Job([text for text in texts for _ in copies], copies * len(texts), resume)


class Generator(Engine):
    @functools.cached_property
    def reference(self):
        return models.Reference(self.folder)

    def __call__(self, text, **parameters):
        outcome = self.run([job(text, **parameters)])[0]
        return outcome if isinstance(outcome, RequestError) else outcome.predictions[0]

    def assert_like_generate(self, prompt, completion, **parameters):
        self.reference.compare(prompt, [token.id for token in completion.tokens], completion.text, **parameters)


LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0}
NATIVE = {
    "gpt2": {},
    "llama": {"rope_parameters": LINEAR_ROPE, "attention_bias": True},
    "mistral": {"sliding_window": 24},
    "qwen2": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 32,
        }
    },
    "qwen3": {"head_dim": 80},
}


def save_native(folder, family, **changes):
    """It has 128 positions. Its biases and norms are random too, since their first values would hide a mistake."""
    models.save_generator(folder, family, **{"max_position_embeddings": 128} | NATIVE[family] | changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for weight in (each for each in model.parameters() if each.ndim == 1):
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def native(folder, backend=None, **chosen):
    """On the backend that an eager engine chooses, unless one is named."""
    chosen = {
        "max_batch_prefill_tokens": 24,
        "max_batch_total_tokens": 600,
        "cache_dir": os.environ["SAFESERVE_CACHE_DIR"],
    } | chosen
    report = Generator(folder, **chosen).startup_report
    return Generator(folder, Plan("native", dataclasses.replace(report, backend=backend or report.backend)), **chosen)


def assert_greedy_alone_together_and_reused(engine):
    shared = " ".join(PROMPTS[:7])
    prompts = [*PROMPTS[:6], *(f"{shared} {each}" for each in PROMPTS[7:])]
    done = engine.run([job(text, max_new_tokens=12, cache_key="k") for text in prompts], 2)
    for place, text in enumerate(prompts):
        engine.assert_like_generate(text, done[place].predictions[0], max_new_tokens=12)
    for text in (prompts[0], f"{shared} why"):
        engine.assert_like_generate(text, alone := engine(text, max_new_tokens=12, cache_key="k"), max_new_tokens=12)
    assert alone.cached_tokens >= 32
