"""A model from the Hub runs no code of its own choosing, and an ordinary one needs no flag."""

import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile

import joblib
import numpy as np
import pytest
import torch
from setfit import SetFitHead
from sklearn import (
    calibration,
    discriminant_analysis,
    ensemble,
    linear_model,
    metrics,
    model_selection,
    multiclass,
    multioutput,
    naive_bayes,
    neighbors,
    neural_network,
    pipeline,
    preprocessing,
    svm,
)
from sklearn.gaussian_process import kernels

import models
from local import Classifier
from safeserve.checkpoint import hub
from safeserve.checkpoint.folder import inspect
from safeserve.core.errors import FatalError
from safeserve.core.settings import Settings
from safeserve.service.hooks import find_hooks

TEXTS = models.texts(12)
Logistic = linear_model.LogisticRegression


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("setfit") / "m"
    return folder, models.save_setfit(folder, Logistic())


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "m")


def fetched(mirror, folder):
    mirror.publish(folder)
    return hub.download("owner/name")


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def in_a_storage(call):
    saved = io.BytesIO()
    torch.save(call, saved, _use_new_zipfile_serialization=False)
    return Calls(torch.storage._load_from_bytes, saved.getvalue())


def in_an_array(call):
    array = np.empty(1, object)
    array[0] = call
    return array


HIDING_PLACES = {
    "plainly": lambda call: call,
    "in an array of objects": in_an_array,
    "in a torch storage": in_a_storage,
    "in a pickle of its own": lambda call: Calls(pickle.loads, pickle.dumps(call)),
    "behind a function of NumPy's": lambda call: Calls(np.savetxt, f"{call.call[1][0]}", [1]),
}


@pytest.mark.parametrize("hide", HIDING_PLACES.values(), ids=HIDING_PLACES)
def test_a_head_that_calls_a_function_needs_the_flag(mirror, folder, tmp_path, hide):
    head, proof = joblib.load(folder / "model_head.pkl"), tmp_path / "ran"
    head.extra_ = hide(Calls(os.mkdir, str(proof)))
    joblib.dump(head, folder / "model_head.pkl")
    snapshot = fetched(mirror, folder)
    with pytest.raises(FatalError, match=r"model_head.pkl names .* trust_remote_code"):
        Classifier(snapshot)
    assert not proof.exists()
    assert Classifier(snapshot, trust_remote_code=True).info.labels == models.LABELS
    assert proof.exists()


def test_setfit_itself_is_not_given_the_pickle(mirror, folder, tmp_path):
    """It loads the body where its config has a key that we do not know."""
    models.edit_json(folder / "config_setfit.json", from_the_future=True)
    joblib.dump(Calls(os.mkdir, str(tmp_path / "ran")), folder / "model_head.pkl")
    with pytest.raises(FatalError, match="trust_remote_code"):
        Classifier(fetched(mirror, folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps(Calls(np.ndarray, (1,), "O", bytes(8))),
        b"\x80\x02csklearn.pipeline\nPipeline\nN}X\x01\x00\x00\x00aK\x01s\x86b.",  # sets an attribute of the class
    ],
    ids=["objects out of bytes", "a changed class"],
)
def test_a_listed_name_cannot_be_turned_against_us(mirror, folder, content):
    (folder / "model_head.pkl").write_bytes(content)
    with pytest.raises(FatalError, match=r"not a class or a function|alters a class"):
        Classifier(fetched(mirror, folder))
    assert not hasattr(pipeline.Pipeline, "a")


def stack_that_saves_an_array(proof):
    stack = ensemble.StackingClassifier([])
    vars(stack).update(estimators_=[np.array(["text"])], stack_method_=["tofile"], final_estimator_=Logistic())
    return Calls(metrics.check_scoring(Logistic()), stack, str(proof), 0)


def chain_that_saves_an_array(_):
    chain = multioutput.ClassifierChain(Logistic())
    vars(chain).update(estimators_=[np.array(["text"])], chain_method_="tofile")
    return chain


def kernel_that_is_called(_):
    return Calls(kernels.RBF(), np.ones((1, 1)))


@pytest.mark.parametrize("make", [stack_that_saves_an_array, chain_that_saves_an_array, kernel_that_is_called])
def test_a_head_cannot_choose_what_its_parts_call(mirror, folder, tmp_path, make):
    (folder / "model_head.pkl").write_bytes(pickle.dumps(make(tmp_path / "written")))
    with pytest.raises(FatalError, match="could run code of the model's choosing"):
        Classifier(fetched(mirror, folder))
    assert not (tmp_path / "written").exists()


LINEAR = [
    (Logistic(), "names"),
    (Logistic(), "binary"),
    (linear_model.LogisticRegressionCV(Cs=2, cv=2), "index"),
    (linear_model.RidgeClassifier(), "names"),
    (linear_model.RidgeClassifier(), "binary"),
    (linear_model.RidgeClassifier(), "multi"),
    (linear_model.SGDClassifier(random_state=0), "index"),
    (linear_model.SGDClassifier("log_loss", alpha=1, random_state=0), "index"),
    (linear_model.Perceptron(), "index"),
    (discriminant_analysis.LinearDiscriminantAnalysis(), "index"),
    (svm.LinearSVC(fit_intercept=False), "index"),
    (svm.SVC(kernel="linear"), "binary"),
    (multiclass.OneVsRestClassifier(svm.LinearSVC()), "index"),
    (multiclass.OneVsRestClassifier(Logistic()), "binary"),
    (multiclass.OneVsRestClassifier(Logistic()), "index"),
    (multiclass.OneVsRestClassifier(Logistic()), "multi"),
    (multioutput.MultiOutputClassifier(Logistic()), "multi"),
]
OTHERS = [
    (calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2), "index"),
    (ensemble.RandomForestClassifier(3), "names"),
    (ensemble.GradientBoostingClassifier(n_estimators=3), "index"),
    (ensemble.HistGradientBoostingClassifier(max_iter=3), "binary"),
    (ensemble.VotingClassifier([("a", Logistic()), ("b", naive_bayes.GaussianNB())], voting="soft"), "index"),
    (linear_model.SGDClassifier("modified_huber"), "index"),
    (model_selection.GridSearchCV(Logistic(), {"C": [1, 2]}, cv=2), "index"),
    (model_selection.RandomizedSearchCV(svm.SVC(), {"C": [1, 2]}, n_iter=2, cv=2, scoring="accuracy"), "index"),
    (multioutput.ClassifierChain(Logistic()), "multi"),
    (neighbors.KNeighborsClassifier(algorithm="kd_tree"), "index"),
    (neural_network.MLPClassifier(4, max_iter=3), "index"),
    (pipeline.make_pipeline(preprocessing.StandardScaler(), svm.SVC()), "index"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("head", "kind"), LINEAR + OTHERS, ids=lambda each: type(each).__name__.replace("str", ""))
def test_an_ordinary_head_needs_no_flag_and_a_linear_one_no_library(tmp_path, head, kind):
    from safeserve.engine.tasks.setfit import head_pickle
    from safeserve.engine.tasks.setfit.linear_forms import as_linear
    from safeserve.engine.tasks.setfit.other_head import load_head

    rng, index = np.random.default_rng(0), np.arange(60) % 3
    names = np.array(models.LABELS, dtype=object)[index]
    targets = {"index": index, "binary": index % 2, "names": names, "multi": rng.integers(0, 2, (60, 3))}[kind]
    vectors, new = rng.normal(size=(2, 60, 8)).astype(np.float32)
    joblib.dump(head.fit(vectors, targets), path := tmp_path / "model_head.pkl")
    linear = as_linear(head_pickle.outline(path))
    assert (linear is not None) == ((head, kind) in LINEAR)
    loaded = load_head(path, 8, trusted=False)
    scores, classes = (linear(new), linear.classes) if linear else (loaded.score(new), loaded.classes)
    np.testing.assert_array_equal(
        scores.predicted if kind == "multi" else np.array(classes)[scores.best], head.predict(new)
    )
    if hasattr(head, "predict_proba"):
        expected = head.predict_proba(new)
        np.testing.assert_allclose(
            scores.values, np.array(expected)[..., 1].T if type(expected) is list else expected, atol=1e-5
        )


WITHOUT_SCIKIT_LEARN = """
import json, sys
from pathlib import Path
sys.modules.update(dict.fromkeys(["sklearn", "joblib", "scipy", "setfit"]))
from local import Classifier
print(json.dumps(Classifier(Path(sys.argv[1])).scores(sys.argv[2:]).tolist()))
"""


def test_a_linear_head_is_served_where_scikit_learn_is_not_installed(saved):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    scores = subprocess.check_output([sys.executable, "-c", WITHOUT_SCIKIT_LEARN, saved[0], *TEXTS], env=env)
    np.testing.assert_allclose(json.loads(scores), saved[1].predict_proba(TEXTS, as_numpy=True), atol=1e-4)


class OwnHead(SetFitHead):
    pass


@pytest.mark.parametrize("kind", [SetFitHead, OwnHead])
def test_a_torch_head_that_was_saved_on_a_gpu_is_served_on_a_cpu(request, tmp_path, monkeypatch, kind):
    reference = models.save_setfit(folder := tmp_path / "m", kind(32, 3, temperature=0.5, device="cpu"))
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        joblib.dump(reference.model_head, folder / "model_head.pkl")
    assert b"cuda:0" in (folder / "model_head.pkl").read_bytes()
    engine = Classifier(fetched(request.getfixturevalue("mirror"), folder) if kind is SetFitHead else folder)
    np.testing.assert_allclose(engine.scores(TEXTS), reference.predict_proba(TEXTS, as_numpy=True), atol=1e-4)


def test_a_users_own_folder_may_hold_any_head(saved, folder):
    joblib.dump(joblib.load(folder / "model_head.pkl"), folder / "model_head.pkl", compress=3)
    np.testing.assert_allclose(
        Classifier(folder).scores(TEXTS), saved[1].predict_proba(TEXTS, as_numpy=True), atol=1e-4
    )


def test_code_that_another_program_has_fetched_is_not_run_and_its_settings_expose_nobody(mirror, folder, tmp_path):
    (folder / "safeserve.json").write_text('{"prefix_cache": true, "cache_size": "1kB", "max_texts": 5}')
    snapshot = fetched(mirror, folder)
    (snapshot / "code").mkdir()
    (snapshot / "code/hooks.py").write_text("def input_fn(body, kind): ...")
    (tmp_path / "link").symlink_to(snapshot)  # as a host sees it
    for place in (snapshot, tmp_path / "link"):
        assert (find_hooks(inspect(place).code), inspect(place).chosen({})) == (None, {"max_texts": 5})


def test_a_config_cannot_fetch_a_kernel(folder):
    models.edit_json(folder / "config.json", attn_implementation="someone/kernel")
    with pytest.raises(FatalError, match="code of someone/kernel"):
        inspect(folder).under(Settings())


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("1_Pooling/router_config.json", {"types": {"a": "joblib.numpy_pickle"}}),
        ("1_Pooling/wordembedding_config.json", {"tokenizer_class": "sentence_transformers.util.torch"}),
    ],
)
def test_a_module_cannot_name_another_librarys_loader(folder, name, config):
    (folder / name).write_text(json.dumps(config))
    assert inspect(folder).handover.needs_trust


def test_weights_in_the_format_that_old_torch_cannot_restrict_are_refused(folder):
    (folder / "model.safetensors").unlink()
    with tarfile.open(folder / "pytorch_model.bin", "w") as weights:
        weights.add(folder / "config.json", "storages")
    with pytest.raises(FatalError, match="is a tar archive"):
        inspect(folder)
