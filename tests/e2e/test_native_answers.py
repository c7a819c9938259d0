"""The mode native gives the answers of each model's own library, or does not start."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling

import generators
import models
import natives
import sentence_models
from local import Local
from natives import FITTING, TEXTS, pipeline
from references import assert_close
from safeserve.cache import array_file
from safeserve.checkpoint.folder import inspect
from safeserve.core import extras, machine, tolerances
from safeserve.core.modes import Backend
from safeserve.core.settings import Settings
from safeserve.engine import probing
from safeserve.engine.native import backends
from safeserve.engine.native.answers import Answers
from safeserve.engine.native.kernels import library, panels
from safeserve.engine.native.kernels.library import best_library
from safeserve.engine.native.on_numpy import NumpyOperations, Texts
from safeserve.families import FAMILIES, deberta, mpnet
from safeserve.ipc.messages import NOTHING_STORED, ModelInfo, Plan

pytestmark = pytest.mark.skipif(not best_library(), reason="the kernels do not run on this CPU")


@pytest.mark.parametrize(("family", "head"), natives.CASES)
def test_each_family_gives_transformers_answers(family, head, tmp_path):
    engines = natives.on_each_backend(folder := natives.save(tmp_path / "m", family, head))
    natives.assert_numpy_records_the_same(folder, engines[0].settings)
    for body, expected in natives.asked_of_the_library(folder, head):
        for served in engines:
            assert_close(served(body), expected)


def test_no_family_goes_untested():
    rows = {row.partition(":")[0] for row in natives.ENCODERS}
    assert rows == {kind for kind, family in FAMILIES.items() if family.encodes}
    assert generators.NATIVE.keys() == {kind for kind, family in FAMILIES.items() if family.generates}


@pytest.mark.parametrize("kind", [kind for kind, family in FAMILIES.items() if family.encodes])
def test_no_task_that_transformers_gives_a_family_goes_untested(kind):
    offered = {head for head in natives.HEADS[:-1] if transformers.CONFIG_MAPPING[kind] in _classes_for(head)}
    same_code = [row for row in natives.ENCODERS if FAMILIES[row.partition(":")[0]] is FAMILIES[kind]]
    assert {head for row, head in natives.CASES if row in same_code} == {*offered, ""}


def _classes_for(head):
    return getattr(transformers, f"AutoModelFor{head}")._model_mapping


@pytest.mark.parametrize("row", natives.ENCODERS)
def test_the_rows_weights_are_large_enough_that_each_wrong_attention_fails(row, tmp_path, monkeypatch):
    folder = natives.save(tmp_path / "m", row, natives.ENCODERS[row][2][0])
    plan = Plan("native", dataclasses.replace(Local(folder).startup_report, backend=Backend.NUMPY))
    right, used = NumpyOperations.attention, set()

    def start_with(wrong):
        def attention(ops, query, key, value, texts, options, layer):
            used.update(
                name for name in ("causal", "window", "rotations", "bias", "positions") if getattr(options, name)
            )
            if wrong == "queries":
                query = 0 * query
            elif wrong == "texts":
                texts, options = (
                    Texts(texts.offsets[[0, -1]]),
                    options._replace(rotations=None, bias=None, positions=None),
                )
            elif wrong == "window":
                options = options._replace(window=options.window and options.window + 1)
            elif wrong:
                options = options._replace(**{wrong: None})
            return right(ops, query, key, value, texts, options, layer)

        monkeypatch.setattr(NumpyOperations, "attention", attention)
        return Local(folder, plan)

    start_with(None)
    for wrong in ("queries", "texts", *sorted(used)):
        with pytest.raises(probing.Rejected, match="wrong numbers"):
            start_with(wrong)


@pytest.mark.parametrize(
    ("head", "changes", "body"),
    [
        (
            "SequenceClassification",
            {"id2label": {0: "entailment", 1: "no"}},
            {"inputs": TEXTS, "candidate_labels": "a,b"},
        ),
        ("SequenceClassification", {"id2label": {0: "score"}}, {"query": "where", "texts": FITTING}),
        ("SequenceClassification", {}, {"inputs": TEXTS, "max_length": 9, "truncation_direction": "left"}),
    ],
)
def test_the_other_tasks_answer_as_they_do_in_eager_mode(head, changes, body, tmp_path):
    folder = natives.save(tmp_path / "m", "bert", head, **changes)
    assert_close(natives.serve(folder)(body), Local(folder)(body))


@pytest.mark.parametrize("modes", ["cls", ("mean", "max", "weightedmean", "lasttoken", "mean_sqrt_len_tokens")])
def test_a_sentence_model_with_a_prompt_that_is_not_pooled(modes, tmp_path):
    pooling = Pooling(32, modes, include_prompt=False)
    stages = [Dense(pooling.get_embedding_dimension(), 8), LayerNorm(8), Normalize()]
    modules = [sentence_models.transformer(tmp_path / "m", "mpnet"), pooling, *stages]
    library = sentence_models.save(tmp_path / "m", modules, prompts={"query": "query: "})
    served = natives.serve(tmp_path / "m")
    for name in (None, "query"):
        assert_close(served({"inputs": FITTING, "prompt_name": name}), library.encode(FITTING, prompt_name=name))


def _as_the_first_berts(folder):
    saved = load_file(folder / "model.safetensors")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each
        for name, each in saved.items()
    }
    save_file(old, folder / "model.safetensors", {"format": "pt"})


def _as_a_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("changes", "rewrite"),
    [
        ({"hidden_size": 78, "num_attention_heads": 3, "intermediate_size": 50}, str),
        ({"dtype": torch.bfloat16}, str),
        ({"dtype": torch.float16, "layer_norm_eps": 0.1}, str),
        ({}, _as_the_first_berts),
        ({}, _as_a_pickle),
    ],
)
def test_odd_sizes_and_files(changes, rewrite, tmp_path):
    folder = natives.save(tmp_path / "m", "bert", "SequenceClassification", **changes)
    expected = pipeline("text-classification", folder)(TEXTS, top_k=None, truncation=True)
    rewrite(folder)
    assert_close(natives.serve(folder, threads=3)({"inputs": TEXTS, "top_k": None}), expected)


@pytest.mark.parametrize(("precision", "least"), [("float32", 0.999999), ("int16", 0.99999), ("int8", 0.998)])
def test_minilm_in_each_precision(precision, least, tmp_path):
    library = sentence_models.sentence_transformers.SentenceTransformer(models.MINILM, device="cpu")
    library.save(str(tmp_path / "m"), create_model_card=False)
    served = natives.serve(tmp_path / "m", precision=precision, threads=2)
    assert served.info.precision == precision
    assert (np.array(served({"inputs": TEXTS})) * library.encode(TEXTS)).sum(axis=1).min() > least


@pytest.mark.parametrize(("buckets", "longest"), [(256, 512), (256, 1024), (128, 512), (16, 202)])
def test_debertas_buckets_are_those_of_transformers(buckets, longest):
    stock = transformers.models.deberta_v2.modeling_deberta_v2.make_log_bucket_position
    expected = (stock(torch.arange(-2000, 2001), buckets, longest) + buckets).clamp(0, 2 * buckets - 1)
    config = {"position_buckets": buckets, "max_relative_positions": -1, "max_position_embeddings": longest}
    assert deberta.distance_buckets(config, 2000).tolist() == expected.tolist()


def test_mpnets_buckets_are_those_of_transformers():
    stock = transformers.models.mpnet.modeling_mpnet.MPNetEncoder.relative_position_bucket(torch.arange(-600, 601))
    assert mpnet.distance_buckets(600) == stock.tolist()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "gelu_new"}, "hidden_act"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"model_type": "funnel"}, "funnel"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"model_type": "modernbert", "hidden_activation": "mish"}, "hidden_activation"),
        ({"model_type": "modernbert", "rope_parameters": {"full_attention": {"rope_type": "longrope"}}}, "rope_type"),
        ({"model_type": "deberta-v2", "conv_kernel_size": 5}, "conv_kernel_size"),
        ({"model_type": "deberta-v2", "embedding_size": 16}, "embedding_size"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "nomic_bert", "hidden_act": "mish"}, "hidden_act"),
        ({"model_type": "gte", "rope_scaling": {"type": "ntk", "factor": 8.0}}, "type"),
        ({"model_type": "qwen3", "hidden_act": "silu", "use_sliding_window": True}, "use_sliding_window"),
    ],
)
def test_a_config_that_is_not_implemented_goes_down_the_ladder(tiny, changes, cause):
    checkpoint = inspect(tiny)
    assert backends.why_not(checkpoint, Settings()) is None
    assert cause in backends.why_not(dataclasses.replace(checkpoint, config=checkpoint.config | changes), Settings())


@pytest.mark.parametrize(
    ("device", "precision", "has_kernels", "cause"),
    [
        ("cuda", "int8", True, "no int8"),
        ("cpu", "bfloat16", True, "runs in bfloat16"),
        ("cpu", "float32", False, "AVX2"),
    ],
)
def test_so_does_a_precision_or_a_machine_that_it_has_no_operations_for(
    tiny, device, precision, has_kernels, cause, monkeypatch
):
    if not has_kernels:
        monkeypatch.setattr(machine, "cpu_flags", list)
    with pytest.raises(NotImplementedError, match=cause):
        backends.choose(inspect(tiny), device, ModelInfo("text-classification", precision, "packed", 64))


@pytest.fixture
def recorded(tmp_path):
    folder = natives.save(tmp_path / "m", "bert", "SequenceClassification")
    return folder, natives.record(folder) / "answers.arrays"


def test_wrong_numbers_do_not_pass(recorded, monkeypatch):
    monkeypatch.setitem(library.ACTIVATIONS, "gelu", 0)
    with pytest.raises(probing.Rejected, match="wrong numbers"):
        natives.start(recorded[0])


@pytest.mark.parametrize(("precision", "error"), [("float32", 3e-4), ("int16", 0.01)])
def test_numbers_that_are_far_off_for_their_precision_do_not_pass(recorded, monkeypatch, precision, error):
    """Each error is some ten times or more that of a real model, and well within what bfloat16 is allowed."""
    assert natives.start(recorded[0], precision=precision).info.precision == precision
    right = NumpyOperations.run
    monkeypatch.setattr(NumpyOperations, "run", lambda *given: right(*given) * (1 + error))
    with pytest.raises(probing.Rejected, match="wrong numbers"):
        natives.start(recorded[0], precision=precision)


def test_an_archive_whose_int16_is_too_coarse_serves_in_float32(tmp_path, monkeypatch):
    folder = natives.save(tmp_path / "m", "bert", "SequenceClassification")
    monkeypatch.setattr(panels, "FEW_WEIGHTS", 0)
    monkeypatch.setitem(tolerances.OF_PRECISION, "int16", tolerances.NO_DEVIATION)
    info = natives.serve(folder, precision="auto", compile="native").info
    assert (info.precision, [each.outcome for each in info.precisions]) == ("float32", ["failed"])


def test_with_no_kernels_an_archive_runs_on_numpy_unless_torch_is_there(recorded, monkeypatch):
    expected = Local(recorded[0], compile="off")({"inputs": FITTING})
    monkeypatch.setattr(machine, "cpu_flags", list)
    with pytest.raises(probing.Rejected, match=NOTHING_STORED.cause):
        natives.start(recorded[0])
    monkeypatch.setattr(extras, "has_torch", lambda: False)
    served = natives.start(recorded[0], precision="auto")
    assert served.startup_report.backend is Backend.NUMPY
    assert_close(served({"inputs": FITTING}), expected)


def test_a_fault_in_recording_the_answers_costs_only_the_mode(tiny, monkeypatch):
    monkeypatch.setattr(Answers, "record", lambda *_: 1 / 0)
    served = Local(tiny)
    assert "could not be recorded: ZeroDivisionError" in served.startup_report.obstacles[0].cause
    assert served({"inputs": "my card"})[0]["label"] in models.LABELS


def test_wrong_tokens_do_not_pass(recorded):
    folder, path = recorded
    file = array_file.read(path)
    cased = file.arrays["tokenizer"].tobytes().replace(b'"lowercase":true', b'"lowercase":false')
    array_file.write(path, file.about, file.arrays | {"tokenizer": np.frombuffer(cased, np.uint8)})
    with pytest.raises(probing.Rejected, match="wrong tokens"):
        natives.start(folder, cache_dir=f"{folder}-cache")


@pytest.mark.parametrize("change", ["weights", "max_input_tokens", "task"])
def test_answers_that_were_stored_for_something_else_are_not_used(recorded, change):
    folder, chosen = recorded[0], {"precision": "auto", "compile": "auto"}
    assert natives.start(folder, **chosen).info.layout == "packed"
    if change == "weights":
        natives.save(folder, "bert", "SequenceClassification", initializer_range=0.1)
    else:
        chosen[change] = {"max_input_tokens": 20, "task": "feature-extraction"}[change]
    with pytest.raises(probing.Rejected) as raised:
        natives.start(folder, **chosen)
    assert raised.value.failure == NOTHING_STORED


@pytest.mark.parametrize("flag", ["amx_bf16", "bf16"])
def test_native_is_the_default_where_the_cpu_has_matrix_units_too(tmp_path, monkeypatch, flag):
    flags = machine.cpu_flags()
    monkeypatch.setattr(machine, "cpu_flags", lambda: [*flags, flag])
    monkeypatch.setattr(panels, "FEW_WEIGHTS", 0)
    folder = natives.save(tmp_path / "m", "bert", "SequenceClassification")
    assert natives.after_eager(folder, precision="auto").info.precision == "int16"
