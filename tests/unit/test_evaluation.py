"""The figures and the fits, on scores whose truth is known."""

import contextlib
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.metrics import accuracy_score, f1_score

from safeserve.checkpoint.identity import Identity
from safeserve.core import words
from safeserve.core.errors import FatalError
from safeserve.tools.evaluation import fitting, measures
from safeserve.tools.evaluation.examples import Scored

LABELS = list("abcde")


def scored(scores, truth, multi_label=False):
    if multi_label:
        predicted = [tuple(np.array(LABELS)[row >= 0.5]) for row in scores]
    else:
        predicted = [(LABELS[place],) for place in scores.argmax(axis=1)]
    about, confidence = {"threshold": None}, scores.max(axis=1)
    return Scored(about, Identity(), LABELS, multi_label, scores, confidence, predicted, truth, 0, {})


def simulated(temperature, rows=4000, seed=0, spread=3):
    """The labels are drawn from the logits, which the model reports times the temperature."""
    rng = np.random.default_rng(seed)
    logits = spread * rng.normal(size=(rows, len(LABELS)))
    truth = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return scored(softmax(logits * temperature, axis=1), [(LABELS[place],) for place in truth])


@pytest.mark.parametrize("temperature", [0.05, 1, 3])
def test_the_fit_finds_the_true_temperature_and_holds_on_new_rows(temperature):
    found = fitting.fit_temperature(seen := simulated(temperature))
    assert found == pytest.approx(temperature, rel=0.06)
    threshold = fitting.fit_threshold(fitting.at_temperature(seen, found).confidence, seen.right, 0.9)
    fresh = fitting.at_temperature(simulated(temperature, seed=1), found)
    assert measures.calibration_error(*measures.decisions(fresh)) < 0.03
    assert measures.answered(fresh.confidence, fresh.right, threshold)["accuracy"] == pytest.approx(0.91, abs=0.02)


def test_a_multi_label_fit_finds_it_too():
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(2000, len(LABELS)))
    truth = [tuple(np.array(LABELS)[row]) for row in rng.random(logits.shape) < expit(logits)]
    assert fitting.fit_temperature(scored(expit(logits / 4), truth, True)) == pytest.approx(0.25, rel=0.06)


def test_too_few_rows_and_an_accuracy_out_of_reach_are_said():
    with pytest.raises(FatalError, match="99 labelled rows are too few"):
        fitting.fit_temperature(simulated(1, rows=99))
    with pytest.raises(FatalError, match="It takes 459"):
        fitting.fit_threshold(np.linspace(0, 1, 299), np.ones(299, bool), 0.99)
    with pytest.raises(FatalError, match=r"The best is 4\d\.\d+%"):
        fitting.fit_threshold(np.linspace(0, 1, 1000), np.arange(1000) % 2 == 1, 0.95)


@pytest.mark.parametrize("rows", [100, 300, 1000])
@pytest.mark.parametrize(("spread", "accuracy"), [(3, 0.8), (3, 0.9), (3, 0.95), (6, 0.9), (6, 0.95)])
def test_nine_in_ten_thresholds_reach_their_accuracy_on_new_rows(rows, spread, accuracy):
    """At a temperature of 1, a new row is right as often as its score says."""
    new, reached = simulated(1, 5000, 400, spread), []
    for seed in range(200):
        seen = simulated(1, rows, seed, spread)
        temperature = fitting.fit_temperature(seen)
        with contextlib.suppress(FatalError):
            confidence = fitting.at_temperature(seen, temperature).confidence
            threshold = fitting.fit_threshold(confidence, seen.right, accuracy)
            answered = softmax(np.log(new.scores) / temperature, axis=1).max(axis=1) >= threshold
            reached.append(new.confidence[answered].mean())
    assert sum(each >= accuracy for each in reached) >= 0.9 * len(reached)
    if rows == 1000:  # Refusing everything, or answering almost nothing, would pass too.
        assert len(reached) > 100
        assert np.median(reached) < accuracy + 0.04


def test_many_right_answers_outweigh_modest_scores():
    assert fitting.fit_threshold(np.full(1000, 0.6), np.arange(1000) >= 10, 0.95) == pytest.approx(0.6, abs=1e-5)


def test_easy_negatives_do_not_hide_a_multi_label_models_overconfidence():
    scores = np.tile([0.99, 0.001, 0.001, 0.001, 0.001], (100, 1))
    model = scored(scores, [("a",)] * 50 + [()] * 50, multi_label=True)
    assert measures.measure(model)["calibration_error"] == pytest.approx(0.49)


def test_the_figures_are_those_of_scikit_learn():
    model = simulated(1, rows=300)
    model.truth[:5] = [("unknown",)] * 5
    truth, predicted = ([row[0] for row in rows] for rows in (model.truth, model.predicted))
    figures = measures.measure(model)
    assert figures["accuracy"] == pytest.approx(accuracy_score(truth, predicted))
    assert figures["macro_f1"] == pytest.approx(f1_score(truth, predicted, average="macro"))
    assert figures["classes"][0] == {"label": "unknown", "rows": 5, "precision": 0, "recall": 0, "f1": 0}
    assert figures["coverage"][0]["coverage"] == 1
    assert measures.calibration_error(np.array([0.1, 0.1, 1, 1]), np.array([1, 1, 1, 0], bool)) == pytest.approx(0.7)


@pytest.mark.parametrize(("regressed", "p_value"), [(0, 1), (5, 2 / 2**5), (6, 2 / 2**6)])
def test_a_difference_counts_only_if_chance_would_seldom_give_it(regressed, p_value):
    truth, old = [("a",)] * 50, np.eye(5)[[0] * 50]
    new = np.eye(5)[[1] * regressed + [0] * (50 - regressed)]
    examples = types.SimpleNamespace(lines=range(2, 52), inputs=["a text"] * 50)
    found = measures.compare(scored(new, truth), scored(old, truth), examples)
    assert (found["p_value"], found["significant"]) == (pytest.approx(p_value), p_value < 0.05)
    assert [row["line"] for row in found["regressed_rows"]] == list(range(2, 2 + regressed))


@given(st.text(st.sampled_from("ab ?(\n日é😀"), max_size=20))
def test_words_are_in_order_and_leaving_one_out_removes_nothing_else(text):
    spans = list(words.spans(text))
    assert len(spans) == words.count(text)
    assert [at for span in spans for at in span] == sorted(at for span in spans for at in span)
    for start, end in spans:
        assert text[start:end].strip() == text[start:end] != ""
        assert words.without(text, start, end).replace(" ", "") == (text[:start] + text[end:]).replace(" ", "")
