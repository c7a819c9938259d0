"""Tiny models of the families that run natively, with their real tokenizers, and a way to run them in this process."""

import dataclasses
import functools
import json
import os

import numpy as np
import torch
import transformers

import generators
import models
from local import Local
from safeserve.archives import native_files
from safeserve.cache.prebuilt import NATIVE_FOLDER
from safeserve.checkpoint import identity
from safeserve.checkpoint.folder import inspect
from safeserve.core.modes import Backend
from safeserve.core.settings import Settings
from safeserve.engine.native import reference
from safeserve.engine.native.files import NativeFiles
from safeserve.ipc.messages import Plan

HEADS = ("SequenceClassification", "MaskedLM", "TokenClassification", "QuestionAnswering", "")
_NO_MASKS = tuple(each for each in HEADS if each != "MaskedLM")
_NO_QUESTIONS = tuple(each for each in HEADS if each != "QuestionAnswering")
_CLASSIFIER_AND_BODY = (HEADS[0], "")
_MODERNBERT = {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 8, "pad_token_id": 0}
_DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 32}
_DEBERTA_V3 = {
    "position_buckets": 16,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
_GEMMA = _GROUPED | {"head_dim": 16, "query_pre_attn_scalar": 5, "sliding_window": 8}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
# A row's name is a model_type, with a suffix if that has several shapes. The row says whose tokenizer it takes, what
# differs from the tiny config, and the heads to try.
ENCODERS = {
    "bert": (models.MINILM, {"tie_word_embeddings": False}, HEADS),
    "roberta": ("FacebookAI/roberta-base", {}, HEADS),
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", {}, ("TokenClassification",)),
    "camembert": ("FacebookAI/roberta-base", {}, ("SequenceClassification",)),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", {}, HEADS),
    "distilbert": (models.MINILM, {}, HEADS),
    "electra": (models.MINILM, {"embedding_size": 24}, HEADS),
    "electra:unprojected": (models.MINILM, {"embedding_size": 32, "tie_word_embeddings": False}, HEADS[:2]),
    "albert": (models.MINILM, {"embedding_size": 24, "num_hidden_layers": 3}, HEADS),
    "albert:groups": (models.MINILM, {"num_hidden_groups": 2, "inner_group_num": 2, "hidden_act": "gelu"}, HEADS[:1]),
    "modernbert": (models.MODERNBERT, _MODERNBERT | {"classifier_pooling": "mean"}, HEADS),
    "modernbert:biases": (
        models.MINILM,
        _MODERNBERT | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True),
        HEADS[:1],
    ),
    "deberta-v2": (models.MINILM, _DEBERTA | _DEBERTA_V3, HEADS),
    "deberta-v2:xlarge": (
        models.MINILM,
        _DEBERTA | {"conv_kernel_size": 3, "conv_act": "gelu", "max_relative_positions": 20, "legacy": False},
        HEADS[:2],
    ),
    "deberta-v2:c2p": (models.MINILM, _DEBERTA | {"pos_att_type": "c2p", "type_vocab_size": 2}, HEADS[:1]),
    "nomic_bert": (models.MINILM, {"head_dim": 24}, _NO_QUESTIONS),
    "gte": (models.MINILM, {"type_vocab_size": 2}, _NO_QUESTIONS),
    "gte:stretched": (models.MINILM, {"type_vocab_size": 0, "rope_parameters": generators.LINEAR_ROPE}, ("",)),
    "gemma3_text": (models.MINILM, _GEMMA | {"use_bidirectional_attention": True}, _CLASSIFIER_AND_BODY),
    "gemma3_text:causal": (models.MINILM, _GEMMA, HEADS[:1]),
    "llama": (models.MINILM, _GROUPED | {"pad_token_id": 102}, _NO_MASKS),  # Every text ends with that token.
    "llama:bidirectional": (models.MINILM, _GROUPED | {"is_causal": False}, ("",)),
    "mistral": (models.MINILM, _GROUPED | {"sliding_window": 6, "pad_token_id": 0}, _NO_MASKS),
    "qwen2": (models.SMOLLM, _GROUPED, _NO_MASKS),
    "qwen3": (models.MINILM, _GROUPED | {"head_dim": 40, "pad_token_id": 0}, _NO_MASKS),
}
CASES = [(row, head) for row, (*_, heads) in ENCODERS.items() for head in heads]
TEXTS = [*models.texts(9), "", " It's Zoë <pad> [PAD] 我住在东京 😀 ", " ".join(models.texts(30))]
FITTING = TEXTS[:9]


def save(folder, row, head, dtype=torch.float32, **changes):
    """Its biases and norms are random too, since transformers starts them at values that would hide a mistake."""
    torch.manual_seed(0)
    tokenizer, own, _ = ENCODERS[row]
    labels = dict(enumerate(models.LABELS[: 2 if head == "QuestionAnswering" else 3]))
    given = {"id2label": labels, "vocab_size": _vocabulary(tokenizer), "max_position_embeddings": 202} | own | changes
    config = models.config(row.partition(":")[0], **given)
    model = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or "relative_attention_bias" in name:
            weight.data += (0.1 if weight.ndim == 1 else 1) * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    models.save_tokenizer(folder, tokenizer, model_max_length=config.max_position_embeddings - 2)
    return folder


@functools.cache
def _vocabulary(tokenizer):
    return len(transformers.AutoTokenizer.from_pretrained(tokenizer))


def with_pooling(folder, mode="mean"):
    """Makes a body's folder a sentence-transformers model."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kinds[path]}"}
        for place, path in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    size = json.loads((folder / "config.json").read_text())["hidden_size"]
    (folder / "1_Pooling/config.json").write_text(json.dumps({"embedding_dimension": size, "pooling_mode": mode}))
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


def after_eager(folder, **chosen):
    chosen = {"cache_dir": os.environ["SAFESERVE_CACHE_DIR"]} | chosen
    report = Local(folder, **chosen).startup_report
    assert report.backend, report.obstacles
    return Local(folder, Plan("native", report, timed=True), **chosen)


def on_each_backend(folder):
    """An eager engine records the answers, and then native follows on the kernels and on NumPy."""
    chosen = {"cache_dir": os.environ["SAFESERVE_CACHE_DIR"]}
    report = Local(folder, **chosen).startup_report
    assert report.backend is Backend.KERNELS, report.obstacles
    plans = [Plan("native", dataclasses.replace(report, backend=each)) for each in (Backend.KERNELS, Backend.NUMPY)]
    return [Local(folder, plan, **chosen) for plan in plans]


def assert_numpy_records_the_same(folder, settings):
    """As the stock model did, in an eager engine that has run with these settings."""
    checkpoint = inspect(folder).under(settings)
    files = NativeFiles(checkpoint, identity.take(checkpoint), settings)
    stock, ours = (
        each.as_file({}) for each in (files.cached_answers(Backend.KERNELS), reference.record(checkpoint, settings))
    )
    about = [json.loads(json.dumps(each.about)) for each in (stock, ours)]
    assert [each.pop("proof") for each in about] == ["stock", "numpy"]
    for each in about:  # The stock model notes the type that it was loaded in, and has token types that it ignores.
        each["config"].pop("dtype")
        if not each["bounds"]["token_types"]:
            each.get("encoder", {}).pop("takes_types", None)
    assert about[1] == about[0]
    assert ours.arrays.keys() == stock.arrays.keys()
    for name, expected in stock.arrays.items():
        np.testing.assert_allclose(ours.arrays[name], expected, atol=2e-4, rtol=1e-4, err_msg=name)


def pipeline(task, folder):
    return transformers.pipeline(task, str(folder), device="cpu", dtype=torch.float32)


def asked_of_the_library(folder, head):
    """Bodies, each with the answer of transformers' pipeline. It has none left for questions, so eager stands in."""
    if head == "SequenceClassification":
        library = pipeline("text-classification", folder)
        inputs = [text for text in TEXTS if library.tokenizer(text).input_ids]
        inputs += [{"text": "why", "text_pair": text} for text in FITTING]
        if not getattr(library.model.config, "type_vocab_size", 0):
            library.tokenizer.model_input_names = ["input_ids", "attention_mask"]
        yield {"inputs": inputs, "top_k": None}, library(inputs, top_k=None, truncation=True)
    elif head == "MaskedLM":
        library = pipeline("fill-mask", folder)
        texts = [f"It's my {library.tokenizer.mask_token} , isn't it? {text}" for text in FITTING[:3]]
        yield {"inputs": texts}, library(texts)
    elif head == "TokenClassification":
        library = pipeline("token-classification", folder)
        for strategy in ("none", "simple"):
            yield {"inputs": FITTING, "aggregation_strategy": strategy}, library(FITTING, aggregation_strategy=strategy)
    elif head == "QuestionAnswering":
        body = {"question": "where", "context": " ".join(TEXTS), "top_k": 3}
        yield body, Local(folder)(body)
    else:
        yield {"inputs": FITTING}, pipeline("feature-extraction", folder)(FITTING)
