"""Each kind of saved model gets its own library's answer in eager mode, or a refusal that says why."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers.sentence_transformer.modules import CNN, Dense, Pooling, Router
from sentence_transformers.sparse_encoder.modules import SpladePooling
from sklearn.linear_model import LogisticRegression

import models
from local import Local
from safeserve.core.errors import FatalError
from saved_models import TEXTS, assert_like_setfit, close, each_case, save_only_sentencepiece, save_setfit
from sentence_models import alone, load, save, static, transformer


@each_case
def test_in_eager_mode(check, tmp_path):
    check(tmp_path / "m", Local)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "m"


def save_with_cnn(folder, **options):
    return save(folder, [transformer(folder, **options), CNN(32, 4), Pooling(12)])


def test_the_library_keeps_our_limits_and_one_text_does_not_change_another(folder):
    words = models.tokenizer(48)
    words.padding_side = words.init_kwargs["padding_side"] = "left"  # which moves BERT's positions
    reference, ask = save_with_cnn(folder, words=words), Local(folder)
    assert ask.info.layout_reason == "modules.json lists the module CNN, so sentence-transformers runs it"
    texts = models.texts(40)
    assert not np.allclose(reference.encode(texts), alone(reference.encode, texts), atol=0.01)
    close(ask({"inputs": texts}), alone(reference.encode, texts))
    assert [bool(ask.send({"inputs": "a " * words}).warning) for words in (46, 47, 900_000)] == [False, True, True]
    assert "the limit is 48" in ask({"inputs": "a " * 47, "truncate": False}, 400)["message"]
    assert "truncation_direction" in ask({"inputs": "a", "truncation_direction": "left"}, 400)["message"]
    reference.max_seq_length = 9
    close(ask({"inputs": texts, "max_length": 9}), alone(reference.encode, texts))
    close(Local(folder, max_input_tokens=9)({"inputs": texts}), alone(reference.encode, texts))
    assert ask.beats


def test_the_library_is_kept_inside_the_models_tables(folder):
    words = models.tokenizer(512)
    words.add_tokens(["zzzz"])
    save_with_cnn(folder, family="roberta", words=words)
    ask = Local(folder)
    assert ask.info.max_tokens == 62
    assert len(ask({"inputs": ["a " * 100]})) == 1
    assert "inputs[1] needs row 30,522" in ask({"inputs": ["a", "a zzzz"]}, 400)["message"]


def test_a_router_takes_the_route_of_the_prompts_name(folder):
    router = Router.for_query_document([static()], [transformer(folder), Pooling(32)])
    reference, ask = save(folder, [router]), Local(folder)
    close(ask({"inputs": TEXTS}), reference.encode(TEXTS))
    close(ask({"inputs": TEXTS[:8], "prompt_name": "query"}), reference.encode_query(TEXTS[:8]))
    assert any("query_0_StaticEmbedding" in str(path) for path in ask.startup_report.identity.sums)


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("config_setfit.json", "setfit"),
        ("config_sentence_transformers.json", "sentence-transformers"),
        ("2_Dense/config.json", "sentence-transformers"),
    ],
)
def test_an_unknown_key_goes_to_the_library_or_is_refused_with_the_pip_line(folder, monkeypatch, name, package):
    modules = [transformer(folder), Pooling(32), Dense(32, 16)]
    reference = save_setfit(folder, modules, LogisticRegression(), np.arange(60) % 3)
    models.edit_json(folder / name, from_the_future=1)
    ask = Local(folder)
    assert (ask.info.layout, ask.info.layout_reason) == (
        "library",
        f"{name} sets from_the_future, so {package} runs it",
    )
    assert_like_setfit(ask, reference)
    monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
    with pytest.raises(FatalError, match=f"{name} sets from_the_future.*Run: .* -m pip install {package}$"):
        Local(folder)


def _without_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["encoder.layer.1.output.dense.weight"]
    save_file(weights, folder / "model.safetensors")


def _with_its_own_module(folder):
    entries = json.loads((folder / "modules.json").read_text())
    entries[0]["type"] = "custom_st.Transformer"
    (folder / "modules.json").write_text(json.dumps(entries))


def _edit_model_config(**changes):
    return lambda folder: models.edit_json(folder / "config_sentence_transformers.json", **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_without_a_weight, "such as encoder.layer.1.output.dense.weight. They would be random"),
        (_with_its_own_module, "custom_st.Transformer.*set trust_remote_code"),
        (_edit_model_config(__version__={"sentence_transformers": "99.1.0"}), r"sentence-transformers>=99\.1"),
        (_edit_model_config(model_type="MultiVectorEncoder"), "has model_type MultiVectorEncoder"),
        (lambda folder: (folder / "1_CNN/model.safetensors").write_bytes(b""), "model.safetensors is truncated"),
        (lambda folder: models.edit_json(folder / "2_Pooling/config.json", novel=1), "cannot load it either.*novel"),
    ],
)
def test_what_the_library_would_get_wrong_is_refused_by_name(folder, damage, message):
    save_with_cnn(folder)
    damage(folder)
    with pytest.raises(FatalError, match=message):
        Local(folder)


def test_a_missing_sentencepiece_is_named(folder, monkeypatch):
    save_only_sentencepiece(folder)
    (folder / "spm.model").write_bytes(b"as unreadable as it is without the package")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(FatalError, match=r"spm\.model is a sentencepiece tokenizer\. Run: pip install sentencepiece"):
        Local(folder)


def test_a_sparse_model_in_csv_and_as_the_masked_model_that_it_is(folder):
    body = transformer(folder, head="MaskedLM", transformer_task="fill-mask")
    expected = save(folder, [body, SpladePooling()], "SparseEncoder", max_active_dims=2).encode("card").coalesce()
    header, *rows = Local(folder).send({"inputs": "card"}, accept="text/csv").body.decode().split()
    assert header == "input,index,value"
    assert [int(row.split(",")[1]) for row in rows] == expected.indices()[0].tolist()
    assert len(Local(folder, task="fill-mask")({"inputs": "my [MASK]"})) == 5


def test_bart_embeds_with_its_decoder(folder):
    models.save_entailment(folder)
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
    close(Local(folder)({"inputs": "my card"}), transformers.pipeline("feature-extraction", str(folder))("my card"))


def test_max_input_tokens_limits_an_encoder(folder):
    reference = save(folder, [transformer(folder), Pooling(32)])
    reference.max_seq_length = 7
    close(Local(folder, max_input_tokens=7)({"inputs": TEXTS}), reference.encode(TEXTS))
    assert "the model reads 48" in Local(folder, max_input_tokens=99).info.warnings[0]
    assert load(folder).max_seq_length == 48


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({"guidance_scale": 2.0}, "refused"),
        ({"token_healing": True}, "refused"),
        ({"my_own_note": 1}, "warned"),
        ({"guidance_scale": 1.0, "cache_implementation": "static"}, "served"),
    ],
)
def test_a_key_of_the_generation_config_is_never_ignored(folder, changes, outcome):
    torch.manual_seed(0)
    models.edit_json(
        models.save_generator(folder, "gpt2") / "generation_config.json", _from_model_config=None, **changes
    )
    name = next(iter(changes))
    if outcome == "refused":
        with pytest.raises(FatalError, match=f"generation_config.json sets {name}"):
            Local(folder)
    else:
        assert [name in each for each in Local(folder).info.warnings] == [True] * (outcome == "warned")
