"""safeserve's lists of modules and keys against the installed libraries, and random models against their answers."""

import importlib
import inspect
import pkgutil
import random
import re
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import sentence_transformers
import setfit
import torch
import transformers
from sentence_transformers.base.modules import Module
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules as dense
from sentence_transformers.sparse_encoder import modules as sparse
from sklearn.linear_model import LogisticRegression

import models
from local import Local
from safeserve.checkpoint import saved_keys
from safeserve.engine.metadata import generation_keys
from saved_models import close, save_setfit
from sentence_models import alone, from_sparse, save, static, transformer


def _module_classes():
    for package in ("base", "sentence_transformer", "sparse_encoder", "cross_encoder"):
        folder = importlib.import_module(f"sentence_transformers.{package}.modules")
        for found in pkgutil.iter_modules(folder.__path__, f"{folder.__name__}."):
            for _, each in inspect.getmembers(importlib.import_module(found.name), inspect.isclass):
                if issubclass(each, Module) and not inspect.isabstract(each):
                    yield each


def test_every_module_of_the_library_is_listed_with_all_its_keys():
    classes = set(_module_classes())
    listed = {*saved_keys.MODULES, *saved_keys.TRANSFORMERS, *saved_keys.LIBRARY_MODULES}
    assert {each.__name__ for each in classes} == listed - {"Asym"}
    for each in classes:
        keys = {*each.config_keys, *getattr(each, "config_key_renames", ())}
        if each.__name__ in saved_keys.TRANSFORMERS:
            assert keys <= saved_keys.transformer_keys(saved_keys.DENSE).keys()
        elif each.__name__ in saved_keys.MODULES:
            assert keys <= saved_keys.MODULES[each.__name__].keys(), each


def test_every_key_that_the_library_saves_or_reads_for_a_whole_model_is_listed():
    found = set()
    for kind in saved_keys.PIPELINES:
        for each in getattr(sentence_transformers, kind).__mro__:
            for name in {"_get_model_config", "_parse_model_config", "_load_config_modules"} & vars(each).keys():
                source = inspect.getsource(vars(each)[name])
                found |= set(re.findall(r'(?<!module_)config(?:\[|\.get\()"(\w+)"', source))
                found |= set(re.findall(r'"(\w+)":', source)) if name == "_get_model_config" else set()
    assert found - {"sentence_transformers", "transformers", "pytorch"} == saved_keys.MODEL.keys()


def test_every_key_that_setfit_saves_is_listed():
    body = sentence_transformers.SentenceTransformer(modules=[static()])
    saved = {
        name for kind in (setfit.SetFitModel, setfit.PolarityModel) for name in kind(model_body=body).attributes_to_save
    }
    assert saved == saved_keys.SETFIT.keys() - {"multi_target_strategy"}


def test_every_key_of_a_generation_config_is_listed():
    listed = {
        *generation_keys.IMPLEMENTED,
        *generation_keys.HARMLESS,
        *generation_keys.LEFT_TO_THE_CALLER,
        *generation_keys.REFUSED,
    }
    assert vars(transformers.GenerationConfig()).keys() - listed == set()


def test_the_pipelines_read_no_config_key_that_we_do_not():
    """The model's own class reads all the others, and safeserve runs that class."""
    implemented = {"id2label", "label2id", "num_labels", "problem_type", "prefix", "architectures", "eos_token_id"}
    # function_to_apply counts only for a model without labels, and the others are methods and sizes.
    harmless = {"function_to_apply", "dtype", "vocab_size", "get_text_config", "to_diff_dict", "update", "json"}
    names = ["__init__", "base", "text_classification", "token_classification", "zero_shot_classification"]
    names += ["feature_extraction", "fill_mask", "text_generation"]
    source = "".join((Path(transformers.__file__).parent / f"pipelines/{name}.py").read_text() for name in names)
    read = set(re.findall(r'\bconfig(?:\.|, ")([a-z]\w+)', source))
    assert read - implemented - harmless == {"custom_pipelines"}  # That one gets a warning.


TEXTS = [*models.texts(5), "", " Hi THERE [SEP] you\n", "word " * 99, "Ünïcödé 😀 我住在东京"]
PAIRS = [[TEXTS[place - 1], text] for place, text in enumerate(TEXTS)]
POOLINGS = dense.Pooling.POOLING_MODES
ACTIVATIONS = (torch.nn.Tanh, torch.nn.Identity, torch.nn.GELU, torch.nn.PReLU, torch.nn.Sigmoid)


def _random_transformer(rng, folder, head="", **options):
    family = rng.choice(["bert", "bert", "roberta", "mpnet", "distilbert"] + ([] if head else ["t5", "gpt2"]))
    words = models.tokenizer(rng.choice([20, 48]))
    words.truncation_side = words.init_kwargs["truncation_side"] = rng.choice(["right", "right", "left"])
    rare = [
        {"do_lower_case": True},
        {"unpad_inputs": False},
        {"query_length": 6},
        {"processing_kwargs": {"text": {"max_length": 12}}},
        {"processing_kwargs": {"text": {"truncation": True}}},
    ]
    options |= rng.choice(rare) if rng.random() < 0.3 else {}
    if rng.random() < 0.1:
        words.chat_template = "{% for m in messages %}{{ m.role }} says {{ m.content }} {% endfor %}end"
    changes = {"num_labels": rng.choice([1, 2])} if head == "SequenceClassification" else {}
    return transformer(folder, family, head, words, changes, **options)


def _random_stages(rng, size):
    stages = []
    for kind in rng.choices(["Dense", "Dense", "Normalize", "LayerNorm", "Dropout"], k=rng.randrange(4)):
        if kind == "Dense":
            options = {"bias": rng.random() < 0.7, "use_residual": rng.random() < 0.3}
            stages.append(
                dense.Dense(
                    size, size := rng.choice([16, 32]), activation_function=rng.choice(ACTIVATIONS)(), **options
                )
            )
        else:
            stages.append(dense.LayerNorm(size) if kind == "LayerNorm" else getattr(dense, kind)())
        for weight in stages[-1].parameters():
            torch.nn.init.normal_(weight, std=0.3)
    return stages, size


def _random_dense(rng, folder):
    """The modules, and the size of their vectors."""
    if rng.random() < 0.15:
        first, size = [static()], 32
    else:
        rare = [
            dense.CNN(32, 16, [1, 3]),
            dense.Dense(32, 32, module_input_name="token_embeddings"),
            dense.Normalize("token_embeddings"),
        ]
        between = [rng.choice(rare)] if rng.random() < 0.2 else []
        modes = tuple(rng.sample(POOLINGS, rng.choice([1, 1, 2])))
        pooling = dense.Pooling(32, modes, include_prompt=rng.random() < 0.6)
        first, size = [_random_transformer(rng, folder), *between, pooling], 32 * len(modes)
    stages, size = _random_stages(rng, size)
    return first + stages, size


def _random_prompts(rng):
    prompts = {"query": "Find this: ", "other": "about "}
    return rng.choice([{}, {"prompts": prompts}, {"prompts": prompts, "default_prompt_name": "other"}])


def _embedder(rng, folder):
    options = {"truncate_dim": rng.choice([None, None, 8]), "similarity_fn_name": rng.choice(saved_keys.SIMILARITIES)}
    reference = save(folder, _random_dense(rng, folder)[0], **options, **_random_prompts(rng))
    expected = alone(reference.encode, TEXTS[:5] + TEXTS[6:])
    yield {"inputs": TEXTS[:5] + TEXTS[6:]}, np.array, expected
    yield {"inputs": TEXTS[:5], "prompt_name": "query"}, np.array, alone(reference.encode_query, TEXTS[:5])
    yield (
        {"source_sentence": TEXTS[0], "sentences": TEXTS[1:5]},
        np.array,
        reference.similarity(expected[:1], expected[1:5])[0],
    )


def _setfit(rng, folder):
    options = {"truncate_dim": rng.choice([None, 8]), **_random_prompts(rng)}
    save_setfit(folder, _random_dense(rng, folder)[0], LogisticRegression(C=0.1), np.arange(30) % 3, **options)
    models.edit_json(folder / "config_setfit.json", normalize_embeddings=rng.random() < 0.5)
    expected = alone(setfit.SetFitModel.from_pretrained(str(folder)).predict_proba, TEXTS, as_numpy=True)
    yield (
        {"inputs": TEXTS, "return_all_scores": True},
        lambda reply: [[each["score"] for each in text] for text in reply],
        expected,
    )


def _sparse(rng, folder):
    if rng.random() < 0.7:
        pooling = sparse.SpladePooling(rng.choice(["max", "sum"]), rng.choice(["relu", "log1p_relu"]))
        modules = [_random_transformer(rng, folder, "MaskedLM", transformer_task="fill-mask"), pooling]
    else:
        modules, size = _random_dense(rng, folder)
        modules.append(sparse.SparseAutoEncoder(size, 64, k=8, k_aux=8))
    reference = save(folder, modules, "SparseEncoder", max_active_dims=rng.choice([None, 5]), **_random_prompts(rng))
    expected = alone(reference.encode, TEXTS[:5] + TEXTS[6:])
    yield {"inputs": TEXTS[:5] + TEXTS[6:]}, lambda reply: from_sparse(reply, expected.shape[1]), expected


def _cross_encoder(rng, folder):
    if (draw := rng.random()) < 0.6:
        modules = [
            _random_transformer(rng, folder, "SequenceClassification", transformer_task="sequence-classification")
        ]
    elif draw < 0.8:
        modules = [
            transformer(folder, "gpt2", "CausalLM", transformer_task="text-generation"),
            LogitScore(7, rng.choice([None, 8])),
        ]
    else:
        stages, size = _random_stages(rng, 32)
        modules = [transformer(folder), dense.Pooling(32), *stages, dense.Dense(size, 1, module_output_name="scores")]
    reference = save(folder, modules, "CrossEncoder", activation_fn=rng.choice(ACTIVATIONS)(), **_random_prompts(rng))
    expected = alone(reference.predict, PAIRS).reshape(len(PAIRS), -1)[:, -1]
    yield {"text_pairs": PAIRS}, lambda reply: reply["scores"], expected


@pytest.mark.parametrize("seed", range(min(400, hypothesis.settings.default.max_examples * 4 // 5)))
def test_a_random_model_gets_its_librarys_answer(seed, tmp_path):
    rng, folder = random.Random(seed), tmp_path / "m"
    torch.manual_seed(seed)
    requests = list([_embedder, _setfit, _sparse, _cross_encoder][seed % 4](rng, folder))
    ask = Local(folder, max_reply_bytes=10**8)
    for body, read, expected in requests:
        close(read(ask(body)), expected)
