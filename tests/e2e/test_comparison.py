"""`check` and `package` against the model's own library."""

import json
import sys

import numpy as np
import pytest
import torch
from sentence_transformers.sentence_transformer.modules import Dense, Pooling
from sentence_transformers.sparse_encoder.modules import SpladePooling
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

import models
from safeserve.checkpoint.folder import inspect
from safeserve.cli.main import main
from safeserve.core.settings import Settings
from safeserve.tools.comparison.compare import compare
from saved_models import save_setfit
from sentence_models import save, transformer

# It reaches every process, and makes safeserve's own pooling wrong, but only for a long text.
WRONG_POOLING = """
from safeserve.engine.encoder.pooling import Pooling
right = Pooling.__call__
Pooling.__call__ = lambda self, states, batch, *more: right(self, states, batch, *more) + (batch.counts[:, None] > 40)
"""


def embedder(folder):
    save(folder, [transformer(folder), Pooling(32), Dense(32, 8)], prompts={"query": "find: "})


def multi_label(folder):
    targets = np.random.default_rng(0).integers(0, 2, (60, 3))
    save_setfit(folder, [transformer(folder), Pooling(32)], OneVsRestClassifier(LogisticRegression()), targets)


def splade(folder):
    save(folder, [transformer(folder, head="MaskedLM", transformer_task="fill-mask"), SpladePooling()], "SparseEncoder")


def reranker(folder):
    options = {"changes": {"num_labels": 1}, "transformer_task": "sequence-classification"}
    body = transformer(folder, head="SequenceClassification", **options)
    save(folder, [body], "CrossEncoder", activation_fn=torch.nn.Tanh())


KINDS = {
    "embedder": (embedder, "sentence-transformers"),
    "multi-label": (multi_label, "setfit"),
    "splade": (splade, "sentence-transformers"),
    "reranker": (reranker, "sentence-transformers"),
    "classifier": (models.save_classifier, "transformers"),
    "tagger": (lambda folder: models.save_classifier(folder, head="TokenClassification"), "transformers"),
    "masked": (lambda folder: models.save_classifier(folder, head="MaskedLM"), "transformers"),
    "generator": (lambda folder: models.save_generator(folder, "llama"), "transformers"),
}


@pytest.mark.parametrize(
    "kind",
    [kind if kind in ("embedder", "classifier") else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS],
)
def test_each_kind_of_model_matches_its_library(kind, tmp_path):
    write, library = KINDS[kind]
    write(tmp_path / "m")
    found = compare(inspect(tmp_path / "m"), Settings())
    assert (found.library, found.differences, found.skipped) == (library, [], [])
    assert {"short", "long", "non-Latin"} <= set(" ".join(found.compared).split())


@pytest.mark.slow
def test_package_says_that_the_demo_matches_setfit(demo, tmp_path, capsys):
    assert main(["package", str(demo), "-o", str(tmp_path / "demo.mar")]) == 0
    assert "match those of setfit for a long text, a short text, a non-Latin text." in capsys.readouterr().out


def test_a_difference_fails_check_and_package(tmp_path, monkeypatch, capsys):
    embedder(folder := tmp_path / "m")
    (tmp_path / "sitecustomize.py").write_text(WRONG_POOLING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert main(["check", str(folder), "--compile=off", "--json"]) == 1
    [difference] = json.loads(capsys.readouterr().out)["comparison"]["differences"]
    assert difference.startswith("for a long text, the embedding is off by")
    assert main(["package", str(folder), "-o", str(tmp_path / "m.mar")]) == 1
    assert "No archive was written" in capsys.readouterr().err
    assert not (tmp_path / "m.mar").exists()


@pytest.mark.slow
def test_without_the_library_package_says_that_it_did_not_compare(demo, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "setfit", None)
    assert main(["package", str(demo), "-o", str(tmp_path / "demo.mar")]) == 0
    said = f"not compared with those of setfit: it is not installed ({sys.executable} -m pip install setfit)"
    assert said in capsys.readouterr().out


CRASHES = """
import os, sys
if "safeserve.tools.comparison.reference" in sys.orig_argv:
    os.abort()
"""


def test_a_comparison_that_crashes_fails_the_command(tiny, tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(CRASHES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert main(["package", str(tiny), "-o", str(tmp_path / "m.mar"), "--compile=off"]) == 1
    assert "crashed with SIGABRT (Aborted). To go on without it, add --no-compare" in capsys.readouterr().err
    assert not (tmp_path / "m.mar").exists()


def test_the_device_and_the_containers_memory_apply_to_the_comparison(tiny, monkeypatch):
    def note(model):
        raise LookupError(model.settings.device)

    monkeypatch.setattr("safeserve.tools.comparison.compare.Supervisor", note)
    with pytest.raises(LookupError, match="cpu"):
        compare(inspect(tiny), Settings(device="cpu"))
    monkeypatch.setattr("safeserve.core.machine.free_memory", lambda: 10**6)
    assert "do not fit" in compare(inspect(tiny), Settings()).skipped[0]


def test_a_strangers_pickle_is_neither_run_nor_packed(tmp_path, request, capsys):
    models.save_setfit(folder := tmp_path / "m", LogisticRegression())
    (folder / "model_head.pkl").write_bytes(f"\x80\x02cos\nmkdir\n(V{tmp_path}/ran\ntR.".encode("latin-1"))
    request.getfixturevalue("mirror").publish(folder)
    for flags in ([], ["--no-compare"]):
        assert main(["package", "owner/name", "-o", str(tmp_path / "m.mar"), *flags]) == 1
        assert "names os.mkdir" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
