"""Tiny models of the families that run natively, with their real tokenizers, and a way to run them in this process."""

import dataclasses
import os

import torch
import transformers

import models
from local import Local
from safeserve.archives import native_files
from safeserve.cache.prebuilt import NATIVE_FOLDER
from safeserve.checkpoint.folder import inspect
from safeserve.core.modes import Backend
from safeserve.core.settings import Settings
from safeserve.ipc.messages import Plan

HEADS = ("SequenceClassification", "MaskedLM", "TokenClassification", "QuestionAnswering", "")
# For each model_type: whose tokenizer it takes, what differs from the tiny config, and the heads to try.
ENCODERS = {
    "bert": (models.MINILM, {"tie_word_embeddings": False}, HEADS),
    "roberta": ("FacebookAI/roberta-base", {}, HEADS),
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", {}, ("TokenClassification",)),
    "camembert": ("FacebookAI/roberta-base", {}, ("SequenceClassification",)),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", {}, HEADS),
    "distilbert": (models.MINILM, {}, HEADS),
    "electra": (models.MINILM, {"embedding_size": 24}, HEADS),
}


def save(folder, family, head, dtype=torch.float32, **changes):
    """Its biases and norms are random too, since transformers starts them at values that would hide a mistake."""
    torch.manual_seed(0)
    tokenizer, own, _ = ENCODERS[family]
    words = transformers.AutoTokenizer.from_pretrained(tokenizer, model_max_length=200)
    labels = dict(enumerate(models.LABELS[: 2 if head == "QuestionAnswering" else 3]))
    config = models.config(
        family, vocab_size=len(words), max_position_embeddings=202, **{"id2label": labels} | own | changes
    )
    model = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or "relative_attention_bias" in name:
            weight.data += (0.1 if weight.ndim == 1 else 1) * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def record(folder, **chosen):
    """Adds what `safeserve package` would add to the folder's archive."""
    settings = Settings(**chosen)
    native_files.export(inspect(folder).under(settings), settings, folder / "code" / NATIVE_FOLDER)
    return folder / "code" / NATIVE_FOLDER


def start(folder, **chosen):
    return Local(folder, Plan("native"), **{"cache_dir": os.environ["SAFESERVE_CACHE_DIR"]} | chosen)


def serve(folder, task="auto", **chosen):
    record(folder, task=task)
    return start(folder, task=task, **chosen)


def on_each_backend(folder):
    """An eager engine records the answers, and then native follows on the kernels and on NumPy."""
    chosen = {"cache_dir": os.environ["SAFESERVE_CACHE_DIR"]}
    report = Local(folder, **chosen).startup_report
    assert report.backend is Backend.KERNELS, report.obstacles
    plans = [Plan("native", dataclasses.replace(report, backend=each)) for each in (Backend.KERNELS, Backend.NUMPY)]
    return [Local(folder, plan, **chosen) for plan in plans]
