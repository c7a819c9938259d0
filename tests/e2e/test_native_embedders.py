"""Today's embedders and rerankers in the mode native: their real weights, their outliers, and how they are saved."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

import models
import natives
import references
import sentence_models
from local import Local
from references import assert_close
from safeserve.checkpoint.folder import inspect
from safeserve.core.errors import FatalError
from safeserve.engine.native.kernels.library import best_library
from safeserve.families import why_not_native
from sentence_models import alone

pytestmark = pytest.mark.skipif(not best_library(), reason="the kernels do not run on this CPU")
TEXTS = [*models.texts(8), " It's Zoë [SEP] 我住在东京 😀 ", " ".join(models.texts(30))]
PAIRS = [[TEXTS[place - 1], text] for place, text in enumerate(TEXTS)]
PROSE = [references.SHORT, references.FOREIGN, references.LONG, *references.LONG.split(". ")[:12], *TEXTS[:8]]
RERANKING = (
    "judge {% for each in messages if each.role == 'system' %}{{ each.content }}{% else %}relevance{% endfor %}\n"
    "{% for each in messages if each.role != 'system' %}{{ each.role }}: {{ each.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}never{% endif %}[SEP] the answer is"
)


def least_cosine(found, expected):
    found = np.array(found)
    return ((found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)).min()


def on_kernels(folder, **chosen):
    """By the way of a first start, with the precision that it chooses."""
    return natives.after_eager(folder, **{"precision": "auto", "compile": "native"} | chosen)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pooling"), [(models.MODERNBERT, "mean"), (models.SMOLLM, "lasttoken")])
def test_a_real_body_embeds_in_int16_as_its_library_does(name, pooling, tmp_path):
    folder = natives.with_pooling(shutil.copytree(models.downloaded(name), tmp_path / "m"), pooling)
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 600}')
    library = sentence_models.load(folder).float()
    served = on_kernels(folder, cache_dir=str(tmp_path / "cache"))
    assert served.info.precision == "int16"
    assert least_cosine(served({"inputs": PROSE}), alone(library.encode, PROSE)) > 0.99999


@pytest.mark.slow
def test_the_real_modernbert_gives_each_token_its_vector_in_float32(tmp_path):
    folder = models.downloaded(models.MODERNBERT)
    served = on_kernels(folder, task="feature-extraction", cache_dir=str(tmp_path / "cache"))
    assert served.info.precision == "float32"
    pipeline = transformers.pipeline("feature-extraction", str(folder), device="cpu")
    for text in PROSE[3:9]:
        assert least_cosine(np.reshape(served({"inputs": text}), (-1, 768)), np.array(pipeline(text)[0])) > 0.999999


@pytest.mark.slow
def test_the_real_deberta_classifies_zero_shot_in_int16_as_the_pipeline_does(tmp_path):
    folder, labels = models.downloaded(models.DEBERTA), ["travel", "a person's name", "banking"]
    served = on_kernels(folder, cache_dir=str(tmp_path / "cache"))
    assert served.info.precision == "int16"
    pipeline = transformers.pipeline("zero-shot-classification", str(folder), device="cpu")
    for text in PROSE[:3]:
        assert_close(served({"inputs": text, "candidate_labels": labels}), pipeline(text, labels), 2e-3)


def _plant_outlier(folder, size):
    """As in real models, one neuron of an early MLP fires for the first token alone, and writes to one channel."""
    model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    layer, words, peaks = model.layers[0], model.get_input_embeddings().weight, []
    words[:, 0], words[101, 0] = 0, 20 * words.std()
    layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[7] = layer.mlp.down_proj.weight[:, 0] = 0
    layer.mlp.down_proj.weight[7, 0] = 1
    for each in (layer.mlp.gate_proj, layer.mlp.up_proj):
        each.weight[0] = torch.eye(len(words[0]))[0]
    last = getattr(layer, "post_feedforward_layernorm", None)  # Gemma's outliers come from this norm's gains.
    (last or layer.mlp).register_forward_hook(lambda *given: peaks.append(given[2].max()))
    model(torch.tensor([[101, 2000, 102]]))
    if last:
        last.weight[7] = (1 + last.weight[7]) * size / peaks[0] - 1
    else:
        layer.mlp.up_proj.weight[0] *= size / peaks[0]
    model(torch.tensor([[101, 2000, 102]]))
    assert peaks[1] == pytest.approx(size, rel=0.01)
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("row", "size"), [("gemma3_text", 800_000), ("qwen3", 70_000), ("nomic_bert", 7_400), ("gte", 7_400)]
)
def test_planted_outliers_cost_int16_no_accuracy(row, size, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "initializer_range": 0.04}
    _plant_outlier(folder := natives.with_pooling(natives.save(tmp_path / "m", row, "", **sizes)), size)
    served = on_kernels(folder)
    assert served.info.precision == "int16"
    assert least_cosine(served({"inputs": TEXTS}), alone(sentence_models.load(folder).encode, TEXTS)) > 0.99999


def _transformer(folder, row, head="", template=None, **options):
    body = natives.save(folder.with_name("body"), row, head)
    if template:
        (body / "chat_template.jinja").write_text(template)
    return Transformer(str(body), max_seq_length=40, **options)


@pytest.mark.parametrize(
    ("row", "pooling", "template"),
    [
        ("qwen3", "lasttoken", None),
        ("qwen3", "lasttoken", RERANKING),
        ("gemma3_text", "mean", None),
        ("gte", "cls", None),
    ],
)
def test_an_embedder_with_prompts_as_its_library_saves_it(row, pooling, template, tmp_path):
    modules = [_transformer(tmp_path / "m", row, template=template), Pooling(32, pooling), Dense(32, 8), Normalize()]
    library = sentence_models.save(tmp_path / "m", modules, prompts={"query": "Instruct: find\nQuery:"})
    for served in (Local(tmp_path / "m"), *natives.on_each_backend(tmp_path / "m")):
        for name in (None, "query"):
            assert_close(served({"inputs": TEXTS, "prompt_name": name}), alone(library.encode, TEXTS, prompt_name=name))


@pytest.mark.parametrize(("row", "no", "default"), [("qwen3", 2053, "query"), ("llama", None, None)])
def test_a_language_model_that_reranks_as_its_library_saves_it(row, no, default, tmp_path):
    body = _transformer(tmp_path / "m", row, "CausalLM", RERANKING, transformer_task="text-generation")
    prompts = {"prompts": {"query": "the policy"}, "default_prompt_name": default}
    library = sentence_models.save(tmp_path / "m", [body, LogitScore(2748, no)], "CrossEncoder", **prompts)
    for served in (Local(tmp_path / "m"), *natives.on_each_backend(tmp_path / "m")):
        assert_close(served({"text_pairs": PAIRS})["scores"], alone(library.predict, PAIRS))
        ranks = served({"query": "why", "texts": [TEXTS[-1], "a fee"]})
        assert [each["index"] for each in ranks if "truncated" in each] == [0]
        assert "pair" in served({"inputs": "a"}, 400)["message"]


def test_a_reranker_scores_after_an_exported_mode_has_let_go_of_the_model(tmp_path):
    body = _transformer(tmp_path / "m", "qwen3", "CausalLM", RERANKING, transformer_task="text-generation")
    library = sentence_models.save(tmp_path / "m", [body, LogitScore(2748, 2053)], "CrossEncoder")
    served = Local(tmp_path / "m")
    del served.scheduler._runner.task.encoder.model
    assert_close(served({"text_pairs": PAIRS})["scores"], alone(library.predict, PAIRS))


def test_a_template_that_drops_the_document_is_refused_and_one_that_asks_for_the_task_goes_to_the_library(tmp_path):
    body = _transformer(tmp_path / "m", "qwen3", "CausalLM", RERANKING, transformer_task="text-generation")
    sentence_models.save(tmp_path / "m", [body, LogitScore(2748, 2053)], "CrossEncoder")
    (tmp_path / "m/chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(FatalError, match="leaves out the role query or document"):
        Local(tmp_path / "m")
    (tmp_path / "m/chat_template.jinja").write_text("{{ task }}" + RERANKING)
    assert "modality_config" in inspect(tmp_path / "m").handover.reason


@pytest.mark.parametrize("row", ["nomic_bert", "gte"])
def test_both_namings_of_the_weights_and_an_auto_map_that_is_not_trusted(row, tmp_path):
    folder = natives.save(tmp_path / "m", row, "SequenceClassification")
    expected = transformers.pipeline("text-classification", str(folder))(TEXTS, truncation=True)
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    models.edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    assert any("encoder.layer" in name for name in inspect(folder).weights.shapes)
    assert_close(on_kernels(folder)({"inputs": TEXTS}), expected)
    renamed = transformers.AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=False)
    save_file({name: each.clone() for name, each in renamed.state_dict().items()}, folder / "model.safetensors")
    assert_close(on_kernels(folder)({"inputs": TEXTS}), expected)
    assert "trust_remote_code is set" in why_not_native(dataclasses.replace(inspect(folder), trusted=True))


@pytest.mark.parametrize(
    ("row", "key", "harmless", "value"),
    [
        ("nomic_bert", "rotary_emb_base", 1000, 10_000),
        ("nomic_bert", "n_head", 2, 4),
        ("nomic_bert", "moe_every_n_layers", 0, 2),
        ("gte", "logn_attention_scale", False, True),
    ],
)
def test_a_value_that_only_the_models_own_code_would_follow_is_refused(row, key, harmless, value, tmp_path):
    folder = natives.with_pooling(natives.save(tmp_path / "m", row, "", num_attention_heads=2))
    models.edit_json(folder / "config.json", auto_map={"AutoModel": "own.Model"}, **{key: harmless})
    assert Local(folder).startup_report.backend
    models.edit_json(folder / "config.json", **{key: value})
    with pytest.raises(FatalError, match=f"sets {key}, which transformers would ignore.*trust_remote_code"):
        Local(folder)


def test_nomic_reads_its_whole_saved_length_unless_it_would_stretch_its_positions(tmp_path):
    folder, texts = natives.with_pooling(natives.save(tmp_path / "m", "nomic_bert", "")), [" ".join(models.texts(90))]
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 700}')
    expected = alone(sentence_models.load(folder).encode, texts)
    for served in (Local(folder), *natives.on_each_backend(folder)):
        assert served.info.max_tokens == 700
        assert_close(served({"inputs": texts}), expected)
    models.edit_json(folder / "config.json", rotary_scaling_factor=2)
    assert Local(folder).info.max_tokens == 202
