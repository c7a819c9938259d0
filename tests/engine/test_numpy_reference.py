"""With no stock model to contradict it, the NumPy reference refuses what transformers would run otherwise."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import generators
import natives
from local import Local
from safeserve.core import extras
from safeserve.core.errors import FatalError
from safeserve.engine.native import reference
from safeserve.families import FAMILIES

# The last two matter only to the KV cache, and the generators' families know them.
HARMLESS = {"dtype", "gradient_checkpointing", "init_std", "layer_types", "sliding_window"}


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_key_of_the_installed_config_class_has_been_considered(kind):
    assert reference.unknown_keys(transformers.CONFIG_MAPPING[kind]()) == []


def changed(folder, config, weights):
    """A weight of None is removed."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    saved = load_file(folder / "model.safetensors") | weights
    save_file(
        {name: each for name, each in saved.items() if each is not None}, folder / "model.safetensors", {"format": "pt"}
    )
    return folder


@pytest.mark.parametrize("has_torch", [True, False])
@pytest.mark.parametrize(
    ("row", "head", "config", "weights", "cause"),
    [
        ("bert", "", {}, {"encoder.layer.1.output.dense.bias": None}, "output.dense.bias"),
        ("bert", "", {}, {"embeddings.LayerNorm.bias": None}, "LayerNorm.bias"),
        ("bert", "", {"max_position_embeddings": 300}, {}, "position"),
        ("bert", "", {"type_vocab_size": 3}, {}, "type"),
        ("bert", "MaskedLM", {}, {"cls.predictions.decoder.weight": None}, "decoder.weight"),
        ("bert", "", {"intermediate_size": 48}, {}, "another shape"),
        ("bert", "SequenceClassification", {}, {"classifier.bias": torch.ones(1)}, "classifier.bias"),
        ("deberta-v2", "", {"position_buckets": 8}, {}, "rel_embeddings"),
        ("llama", "", {"num_hidden_layers": 1}, {}, "no place"),
        ("llama", "", {}, {"layers.0.self_attn.q_proj.bias": torch.ones(32)}, "no place"),
        ("llama", "", {"mlp_bias": True}, {}, "proj.bias"),
        ("qwen3", "", {"model_type": "llama"}, {}, "no place"),
        ("modernbert", "", {"norm_bias": True}, {}, "norm.bias"),
        ("albert:groups", "", {"inner_group_num": 1}, {}, "no place"),
        ("bert", "", {}, {"embeddings.LayerNorm.bias": torch.full((32,), torch.nan)}, "NaN|not finite"),
    ],
)
def test_weights_that_do_not_fit_their_config(row, head, config, weights, cause, has_torch, tmp_path, monkeypatch):
    folder = changed(natives.save(tmp_path / "m", row, head), config, weights)
    monkeypatch.setattr(extras, "has_torch", lambda: has_torch)
    with pytest.raises(FatalError, match=cause):
        Local(folder)


def test_a_key_that_a_later_transformers_adds_is_refused_once_it_is_set(tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "has_torch", lambda: False)
    monkeypatch.setattr(FAMILIES["bert"], "followed", "type_vocab_size")
    assert Local(natives.save(tmp_path / "usual", "bert", "")).info.proof == "numpy"
    with pytest.raises(extras.MissingExtra, match="layer_norm_eps"):
        Local(natives.save(tmp_path / "set", "bert", "", layer_norm_eps=0.1))


@pytest.mark.parametrize(
    "config",
    [
        {"quantization_config": {"quant_method": "bitnet"}},
        {"transformers_weights": "model.safetensors"},
        {"layer_types": ["sliding_attention"] * 2},
    ],
)
def test_a_key_that_no_config_class_declares_is_refused_too(config, tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "has_torch", lambda: False)
    with pytest.raises(extras.MissingExtra, match=next(iter(config))):
        Local(changed(natives.save(tmp_path / "m", "llama", ""), config, {}))


def test_every_key_that_transformers_looks_for_as_it_loads_has_been_considered():
    source = Path(transformers.modeling_utils.__file__).read_text()
    looked_for = set(re.findall(r'(?:get|has)attr\((?:\w+\.)?config, "([a-z]\w*)"', source))
    assert looked_for & set(reference.LOADING_KEYS)
    assert {key for key in looked_for - set(reference.LOADING_KEYS) if not FAMILIES["bert"].knows(key)} <= HARMLESS


def test_the_length_that_rotary_positions_were_trained_on_may_stand_apart_from_them(tmp_path):
    folder = changed(generators.save_native(tmp_path / "m", "qwen2"), {"original_max_position_embeddings": 8}, {})
    natives.assert_numpy_records_the_same(folder, generators.native(folder).settings)


def test_a_generators_defaults_may_lie_in_its_config(tmp_path):
    folder = changed(generators.save_native(tmp_path / "m", "gpt2"), {"no_repeat_ngram_size": 2, "top_k": 7}, {})
    (folder / "generation_config.json").unlink()
    engine = generators.native(folder)
    assert engine.scheduler._task.traits.defaults["no_repeat_ngram_size"] == 2
    natives.assert_numpy_records_the_same(folder, engine.settings)
