"""Full-sized models in the test's own process."""

import shutil

import joblib
import numpy as np
import pytest
import torch
from setfit import SetFitModel
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import models
import references
from answers import assert_right
from local import Classifier, Local
from safeserve.archives.source import open_model
from safeserve.checkpoint import identity
from safeserve.checkpoint.folder import inspect
from safeserve.core import machine
from safeserve.core.options import ClassifyOptions

TEXTS = [*models.texts(24), "", "   ", "word " * 400, "Ünïcödé 😀 مرحبا"]


def test_a_real_classifier_from_the_hub():
    with open_model(models.SST2) as source:
        engine = Classifier(source.checkpoint.root, cache_dir="/proc/none")
        texts = ["A wonderful film.", "Dull, and far too long.", "It was all right " * 200]
        predictions = engine(texts, ClassifyOptions()).predictions
        assert [each.truncated for each in predictions] == [False, False, True]
        references.assert_manual_holds(Local(source.checkpoint.root, cache_dir="/proc/none"), models.SST2)
        for text, prediction in zip(texts, predictions, strict=True):
            assert_right(
                source.checkpoint.root, text, dict(zip(("label", "score"), prediction.scores[0], strict=True)), 1e-4
            )


@pytest.mark.parametrize(("head", "chosen"), [(LogisticRegression(), "bfloat16"), (KNeighborsClassifier(), "float32")])
def test_auto_lowers_precision_only_where_the_head_is_smooth(demo, tmp_path, monkeypatch, head, chosen):
    folder = shutil.copytree(demo, tmp_path / "m")
    reference = SetFitModel.from_pretrained(str(folder))
    reference.model_head = head.fit(reference.encode(models.texts(20)), [0, 1] * 10)
    joblib.dump(head, folder / "model_head.pkl")
    monkeypatch.setattr(machine, "cpu_flags", lambda: ["amx_bf16"])
    engine = Classifier(folder, precision="auto")
    assert engine.info.precision == chosen
    assert engine.scheduler._runner.task.encoder.model.dtype == getattr(torch, chosen)
    tolerance = 0.02 if chosen == "bfloat16" else 1e-5  # a rejected cast must leave no rounding behind
    np.testing.assert_allclose(engine.scores(TEXTS[:8]), reference.predict_proba(TEXTS[:8]), atol=tolerance)


def test_the_version_follows_every_file_that_an_answer_depends_on_and_no_other(demo, tmp_path):
    def version():
        return identity.take(inspect(folder)).version

    folder = shutil.copytree(demo, tmp_path / "copy")
    (folder / "eval_results.json").write_text("{}")
    seen = {version()}
    assert seen == {identity.take(inspect(demo)).version}
    names = ("model_head.pkl", "tokenizer.json", "config_setfit.json", "1_Pooling/config.json", "model.safetensors")
    for name in names:
        with (folder / name).open("ab") as file:
            file.write(b" ")
        seen.add(version())
    assert len(seen) == 1 + len(names)
