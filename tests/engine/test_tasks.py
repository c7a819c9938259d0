"""Each kind of model gives its own library's numbers, through the engine's real start and scheduler."""

import json

import joblib
import numpy as np
import pytest
import transformers
from sentence_transformers.sentence_transformer.modules import Dense, Normalize
from setfit import SetFitHead, SetFitModel
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

import models
from answers import assert_right
from local import Classifier, Local
from safeserve.core import machine
from safeserve.core.errors import FatalError, Kind
from safeserve.core.options import ClassifyOptions
from safeserve.engine.device import Device
from safeserve.engine.native.kernels import panels

TEXTS = [*models.texts(24), "", "   ", "word " * 400, "Ünïcödé 😀 مرحبا"]


@pytest.mark.parametrize(
    ("head", "targets"),
    [
        (LogisticRegression(), "index"),
        (LogisticRegression(), "binary"),
        (LogisticRegression(), "gaps"),
        (LogisticRegression(), "names"),
        (OneVsRestClassifier(LogisticRegression()), "index"),
        (RandomForestClassifier(10, random_state=0), "index"),
        (KNeighborsClassifier(3), "names"),
        (BaggingClassifier(LogisticRegression(), 4, random_state=0), "index"),
        (make_pipeline(StandardScaler(), LogisticRegression()), "index"),
        (SetFitHead(32, 3, temperature=0.7, device="cpu"), None),
    ],
    ids=lambda value: type(value).__name__ if hasattr(value, "predict") else str(value),
)
def test_single_label_heads_match_setfit(tmp_path, head, targets):
    reference = models.save_setfit(tmp_path / "m", head, targets)
    engine = Classifier(tmp_path / "m")
    assert engine.info.layout == "padded"
    np.testing.assert_allclose(engine.scores(TEXTS), reference.predict_proba(TEXTS, as_numpy=True), atol=1e-4)
    assert engine.best(TEXTS) == list(reference.predict(TEXTS))


@pytest.mark.parametrize("head", [LinearSVC(), RidgeClassifier(), SVC(), SVC(decision_function_shape="ovo")], ids=repr)
def test_a_head_without_probabilities_gives_its_own_label(tmp_path, head):
    reference = models.save_setfit(tmp_path / "m", head)
    engine = Classifier(tmp_path / "m")
    assert engine.best(TEXTS) == reference.predict(TEXTS)
    np.testing.assert_allclose(engine.scores(TEXTS).sum(axis=1), 1, atol=1e-5)


@pytest.mark.parametrize(
    "head",
    [
        OneVsRestClassifier(LogisticRegression()),
        MultiOutputClassifier(LogisticRegression()),
        ClassifierChain(LogisticRegression()),
        SetFitHead(32, 3, multitarget=True, device="cpu"),
    ],
    ids=lambda head: type(head).__name__,
)
def test_multi_label_heads_score_each_label(tmp_path, head):
    reference = models.save_setfit(tmp_path / "m", head, "multi")
    expected, engine = reference.predict_proba(TEXTS, as_numpy=True), Classifier(tmp_path / "m")
    assert engine.info.labels == models.LABELS
    np.testing.assert_allclose(engine.scores(TEXTS), expected[..., 1] if expected.ndim == 3 else expected, atol=1e-4)


@pytest.mark.parametrize(
    "shape",
    [
        *({"pooling": mode} for mode in ("cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")),
        {"pooling": ("mean", "cls")},
        {"stages": [Dense(32, 16), Normalize()]},
        {"normalize_embeddings": True},
        {"family": "mpnet"},
        {"family": "roberta"},
    ],
    ids=lambda shape: str(next(iter(shape.items())))[:32],
)
def test_bodies_and_pooling_match_setfit(tmp_path, shape):
    reference = models.save_setfit(tmp_path / "m", LogisticRegression(C=0.1), **shape)
    engine = Classifier(tmp_path / "m")
    assert engine.info.layout == "padded"
    np.testing.assert_allclose(engine.scores(TEXTS), reference.predict_proba(TEXTS, as_numpy=True), atol=1e-4)


def test_a_folder_in_setfit_1_0s_layout(tmp_path):
    folder = tmp_path / "m"
    models.save_setfit(folder, LogisticRegression(), pooling="cls")
    kinds = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]  # the last has no folder
    modules = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (path, kind) in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": false}')
    pooling = {"word_embedding_dimension": 32, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    engine = Classifier(folder)
    assert engine.info.max_tokens == 20
    expected = SetFitModel.from_pretrained(str(folder)).predict_proba(TEXTS, as_numpy=True)
    np.testing.assert_allclose(engine.scores(TEXTS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("bert", {}, "padded"),
        ("bert", {"problem_type": "multi_label_classification"}, "padded"),
        ("bert", {"id2label": {0: "score"}}, "padded"),
        ("bert", {"id2label": {0: "score"}, "problem_type": "regression"}, "padded"),
        ("distilbert", {}, "padded"),
        ("roberta", {}, "padded"),
        ("mpnet", {}, "padded"),
        ("electra", {}, "padded"),
        ("albert", {}, "padded"),
        ("deberta-v2", {"pooler_hidden_size": 32}, "padded"),
        ("gpt2", {"pad_token_id": 0}, "padded"),
        ("gpt2", {}, "single"),
    ],
)
def test_classifiers_match_the_pipeline(tmp_path, family, changes, layout):
    folder = models.save_classifier(tmp_path / "m", family, limit=60, **changes)
    engine = Classifier(folder)
    assert engine.info.layout == layout
    for text, prediction in zip(TEXTS, engine(TEXTS, ClassifyOptions()).predictions, strict=True):
        assert_right(folder, text, dict(zip(("label", "score"), prediction.scores[0], strict=True)), 1e-4)


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    """66 position rows, of which the first two are padding's, and a tokenizer that states no limit."""
    folder = models.save_classifier(tmp_path_factory.mktemp("m") / "m", "roberta", max_position_embeddings=66)
    models.edit_json(folder / "tokenizer_config.json", model_max_length=None)
    return Classifier(folder)


@pytest.mark.parametrize("count", [63, 64, 65, 66, 972])
def test_roberta_takes_two_fewer_than_its_positions(roberta, count):
    result = roberta(["a " * (count - 2)])
    assert (result.input_tokens, result.predictions[0].truncated) == (min(count, 64), count > 64)


def test_a_long_text_is_refused_when_truncate_is_off(roberta):
    error = roberta(["fine", "a " * 70], ClassifyOptions(truncate=False))
    assert (error.kind, error.index) == (Kind.TEXT_TOO_LONG, 1)
    assert "72 tokens" in error.message
    assert "limit is 64" in error.message


def test_an_added_token_without_a_row_is_refused_before_the_forward_pass(tmp_path):
    folder = models.save_classifier(tmp_path / "m")
    words = models.tokenizer()
    words.add_tokens(["zorblax"])
    words.save_pretrained(folder)
    engine = Classifier(folder)
    assert "1 added tokens have no embedding row" in engine.info.warnings[0]
    error = engine(["fine", "a zorblax"])
    assert (error.kind, error.index) == (Kind.INVALID_INPUT, 1)
    assert "30,522" in error.message


def test_another_models_tokenizer_fails_the_start(tmp_path):
    with pytest.raises(FatalError, match=r"30,522 tokens.*21,128 rows"):
        Classifier(models.save_classifier(tmp_path / "m", vocab_size=21128))


def test_a_head_from_another_scikit_learn_is_tried_and_named(tmp_path):
    models.save_setfit(tmp_path / "m", KNeighborsClassifier())
    path = tmp_path / "m/model_head.pkl"
    head = joblib.load(path)

    def save_as_older():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sklearn.base.__version__", "1.2.2")
            joblib.dump(head, path)

    save_as_older()
    assert "saved by scikit-learn 1.2.2, and this is" in Classifier(tmp_path / "m").info.warnings[0]
    del head.classes_
    save_as_older()
    with pytest.raises(FatalError, match=r"cannot predict.*scikit-learn 1\.2\.2, and this is"):
        Classifier(tmp_path / "m")


def test_a_tiny_model_stays_in_float32(tiny, monkeypatch):
    monkeypatch.setattr(Device, "lower_precisions", lambda _: ["bfloat16"])
    assert Classifier(tiny, precision="auto").info.precision == "float32"


def test_auto_keeps_float32_where_rounding_would_change_the_scores(tmp_path, monkeypatch):
    folder = models.save_classifier(tmp_path / "m", initializer_range=2.0)
    monkeypatch.setattr(machine, "cpu_flags", lambda: ["amx_bf16"])
    monkeypatch.setattr(panels, "FEW_WEIGHTS", 0)
    info = Classifier(folder, precision="auto").info
    assert (info.precision, info.precisions[0].outcome) == ("float32", "failed")
    assert "more than precision=auto would accept" in Classifier(folder, precision="bfloat16").info.warnings[0]


def test_function_to_apply(tiny):
    logits = transformers.pipeline("text-classification", str(tiny))("my card", function_to_apply="none")[0]
    [(label, score)] = Classifier(tiny)(["my card"], ClassifyOptions(function="none")).predictions[0].scores
    assert (label, score) == (logits["label"], pytest.approx(logits["score"], abs=1e-4))


def test_the_load_tests_check_would_notice_an_answer_for_another_text(tiny):
    texts = models.texts(40)
    answers = Local(tiny)({"inputs": texts})
    for text, own, other in zip(texts, answers, answers[1:], strict=False):
        assert_right(tiny, text, own)
        with pytest.raises(AssertionError):
            assert_right(tiny, text, other)


@pytest.mark.parametrize(
    ("head", "labels", "body"),
    [
        ("SequenceClassification", "ab", {"inputs": ["my card", "late"], "top_k": 2, "attributions": True}),
        ("SequenceClassification", ("entailment", "no"), {"inputs": "my card", "candidate_labels": "a,b"}),
        ("TokenClassification", "ab", {"inputs": "my card is late", "aggregation_strategy": "simple"}),
        ("QuestionAnswering", "ab", {"question": "where", "context": "my card is late", "top_k": 2}),
        ("MaskedLM", "ab", {"inputs": "my [MASK]"}),
        ("", "ab", {"inputs": ["my card"]}),
    ],
)
def test_a_caller_in_this_process_gets_the_very_values_that_json_would_give(tmp_path, head, labels, body):
    served = Local(models.save_classifier(tmp_path / "m", head=head, id2label=dict(enumerate(labels))))
    assert repr(served.send(body, route={"wants_value": True}).value) == repr(served(body))
