"""Tiny sentence-transformers models of every kind, saved by the library itself."""

import json

import numpy as np
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules as dense

import models

VOCABULARY = 30522


def transformer(folder, family="bert", head="", words=None, changes=None, **options):
    """A Transformer module, whose files are kept beside `folder`."""
    torch.manual_seed(0)
    body = folder.with_name(f"{folder.name}-{family}")
    if family == "t5":
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "vocab_size": VOCABULARY}
        transformers.T5EncoderModel(transformers.T5Config(**sizes)).save_pretrained(body)
    else:
        auto_class = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
        auto_class.from_config(models.config(family, **changes or {})).save_pretrained(body)
    (words or models.tokenizer(48)).save_pretrained(body)
    return dense.Transformer(str(body), **options)


def static(words=None):
    return dense.StaticEmbedding(
        words or models.tokenizer(), np.random.default_rng(0).normal(size=(VOCABULARY, 32)).astype("f")
    )


def save(folder, modules, kind="SentenceTransformer", **options):
    """Returns the model as its library reads it back."""
    getattr(sentence_transformers, kind)(modules=modules, device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return load(folder, kind)


def load(folder, kind="SentenceTransformer"):
    return getattr(sentence_transformers, kind)(str(folder), device="cpu", local_files_only=True)


def to_old_layout(folder, **body):
    """As version 2 wrote a Transformer with mean pooling."""
    entries = json.loads((folder / "modules.json").read_text())
    for entry in entries:
        entry["type"] = "sentence_transformers.models." + entry["type"].rpartition(".")[2]
    (folder / "modules.json").write_text(json.dumps(entries))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 40, "do_lower_case": False} | body))
    (folder / "config_sentence_transformers.json").write_text('{"__version__": {"sentence_transformers": "2.2.2"}}')
    pooling = {"word_embedding_dimension": 32, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


def alone(call, texts, **options):
    """One text at a time, because padding changes the output of some modules."""
    found = [call([text], **options)[0] for text in texts]
    return np.array([each.to_dense().numpy() if isinstance(each, torch.Tensor) else each for each in found])


def from_sparse(reply, size=VOCABULARY):
    vectors = np.zeros((len(reply), size))
    for vector, values in zip(vectors, reply, strict=True):
        vector[[each["index"] for each in values]] = [each["value"] for each in values]
    return vectors
