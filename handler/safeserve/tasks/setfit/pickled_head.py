"""SetFit's pickled heads: any scikit-learn estimator, or a torch module. A linear one becomes plain tensors."""

import contextlib
import importlib
import sys
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import sklearn
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression

from safeserve.core.errors import FatalError
from safeserve.diagnostics.catalogue import describe
from safeserve.encoders.activations import sigmoid
from safeserve.tasks.base import softmax
from safeserve.tasks.scores import Scores
from safeserve.tasks.setfit.linear_head import LINKS, Linear

Scorer = Callable[[NDArray[Any]], Scores]


@dataclass(frozen=True)
class Head:
    score: Scorer
    classes: list[Any]  # what each column stands for: a label, an index into the labels, or an output and its class
    warnings: list[str]


def _torch_head() -> Any:
    """A scikit-learn head needs no torch."""
    return importlib.import_module("safeserve.tasks.setfit.torch_head")


def _is_module(head: Any) -> bool:
    return hasattr(head, "named_parameters")


def load_head(path: Path, size: int) -> Head:
    """A trial prediction decides whether a head from another scikit-learn version can serve."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            estimator = _unpickle(path)
            # Short vectors, as a body that normalises gives, and long ones.
            trial = np.random.default_rng(0).normal(size=(32, size)) * np.resize([size**-0.5, 1], 32)[:, None]
            trial = trial.astype(np.float32)
            # Versions differ in how they read the same logistic regression, so the one that saved it has to count.
            score: Scorer
            if _version_skew(caught) and (logistic := _as_saved(estimator)):
                score, classes = logistic, logistic.classes
            else:
                score, classes = _scorer(estimator, trial)
                score = _as_linear(estimator, classes, score(trial), trial) or score
            if score(trial).values.shape != (len(trial), len(classes)):
                raise ValueError("it does not give one score per class")
        except Exception as error:
            skew = _version_skew(caught)
            remedy = f"It {skew}; install that version." if skew else "Save the trained model again."
            raise FatalError(f"{path} cannot predict ({describe(error).splitlines()[0]}). {remedy}") from None
        skew = _version_skew(caught)
    return Head(score, classes, [f"{path.name} {skew}. A trial prediction worked."] if skew else [])


def _version_skew(caught: list[warnings.WarningMessage]) -> str | None:
    for warning in caught:
        if "Trying to unpickle estimator" in (text := str(warning.message)):
            saved = text.partition("from version ")[2].split()[0]
            return f"was saved by scikit-learn {saved}, and this is {sklearn.__version__}"
    return None


def _unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(64)
    if b"setfit.modeling" not in start or b"SetFitHead" not in start or "setfit" in sys.modules:
        return joblib.load(path)
    stand_in = types.ModuleType("setfit.modeling")
    vars(stand_in)["SetFitHead"] = _torch_head().SetFitHead
    sys.modules.update({"setfit": stand_in, "setfit.modeling": stand_in})
    try:
        return joblib.load(path)
    finally:
        del sys.modules["setfit"], sys.modules["setfit.modeling"]


def _linear(head: Any, link: str, classes: list[Any]) -> Linear:
    """Raises AttributeError or ValueError for a head that has no such weights."""
    if _is_module(head):
        divisor = _torch_head().divisor(head)
        weight, bias = (each.detach().numpy() / divisor for each in (head.linear.weight, head.linear.bias))
    else:
        parts = getattr(head, "estimators_", [head])
        weight = np.vstack([part.coef_ * _gain(part) for part in parts])
        bias = np.hstack(
            [np.broadcast_to(part.intercept_ * _gain(part), len(np.atleast_2d(part.coef_))) for part in parts]
        )
    rows = np.column_stack([weight, bias]).astype(np.float64)
    if len(rows) == 1 and len(classes) == 2:  # one margin, for the second class
        rows = np.vstack([0 * rows, rows])
    if len(rows) != len(classes):
        raise ValueError("it has no one margin for each class")
    return Linear(rows[:, :-1], rows[:, -1], link, classes)


def _gain(part: Any) -> int:
    """A multinomial regression of two classes gives the first class the second's margin, negated."""
    return 2 if getattr(part, "multi_class", "") == "multinomial" and len(part.coef_) == 1 else 1


def _as_linear(head: Any, classes: list[Any], expected: Scores, trial: NDArray[Any]) -> Linear | None:
    """Only if it gives the original's own scores and choices."""
    for link in LINKS:
        with contextlib.suppress(AttributeError, ValueError, TypeError):
            got = (linear := _linear(head, link, classes))(trial)
            # Where scores round to a tie, the margins may choose better than the scores do.
            same = (
                expected.values[np.arange(len(trial)), got.best]
                == expected.values[np.arange(len(trial)), expected.best]
            )
            if (
                same.all()
                and _same_outputs(got, expected)
                and np.allclose(got.values, expected.values, rtol=0, atol=1e-5)
            ):
                return linear
    return None


def _same_outputs(one: Scores, other: Scores) -> bool:
    if one.predicted is None or other.predicted is None:
        return one.predicted is other.predicted
    return np.array_equal(one.predicted, other.predicted)


def _as_saved(head: Any) -> Linear | None:
    """A logistic regression, or one for each class or label, read from its attributes alone."""
    kind, parts = type(head).__name__, getattr(head, "estimators_", [head])
    if kind not in ("LogisticRegression", "OneVsRestClassifier", "MultiOutputClassifier"):
        return None
    if not all(type(part) is LogisticRegression for part in parts):
        return None
    if _classes_of_outputs(head):
        return None
    if kind == "MultiOutputClassifier" or getattr(head, "multilabel_", False):
        return _linear(head, "sigmoid", list(range(len(parts))))
    classes, scheme = head.classes_.tolist(), getattr(head, "multi_class", "")
    apart = kind != "LogisticRegression" or scheme == "ovr" or head.solver == "liblinear"
    apart = apart or (scheme == "auto" and head.solver == "newton-cholesky")  # "auto" was the default until 1.5
    return _linear(head, "normalised-sigmoid" if apart and len(classes) > 2 else "softmax", classes)


def _highest(values: NDArray[Any], predicted: NDArray[Any] | None = None) -> Scores:
    return Scores(values, values.argmax(axis=1), predicted)


def _classes_of_outputs(head: Any) -> list[tuple[int, Any]]:
    """Each output with each of its classes. Empty unless there are several outputs that say more than yes or no."""
    classes = getattr(head, "classes_", None)
    if not isinstance(classes, list) or all(set(each.tolist()) <= {0, 1} for each in classes):
        return []
    return [(output, value) for output, each in enumerate(classes) for value in each.tolist()]


def _scorer(head: Any, trial: NDArray[Any]) -> tuple[Scorer, list[Any]]:
    if _is_module(head):
        probabilities = _torch_head().probabilities(head)

        def of_module(x: NDArray[Any]) -> Scores:
            values = probabilities(x)
            return _highest(values, values >= 0.5 if getattr(head, "multitarget", False) else None)

        return of_module, list(range(of_module(trial).values.shape[1]))
    if columns := _classes_of_outputs(head):
        return lambda x: _per_output(head, columns, x), columns
    if (predicted := head.predict(trial)).ndim == 2:
        classifies = hasattr(head, "classes_")

        def multi_label(x: NDArray[Any]) -> Scores:
            return _highest(_per_label(head, x), head.predict(x) != 0 if classifies else None)

        return multi_label, list(range(predicted.shape[1]))
    if not hasattr(head, "classes_"):  # a regressor
        return lambda x: _highest(head.predict(x)[:, None]), [0]
    classes = np.asarray(head.classes_)

    def general(x: NDArray[Any]) -> Scores:
        picked = head.predict(x)[:, None] == classes
        if hasattr(head, "predict_proba"):
            values = head.predict_proba(x)
        elif hasattr(head, "decision_function") and getattr(head, "decision_function_shape", "") != "ovo":
            values = _from_margins(head.decision_function(x).reshape(len(x), -1))
        else:
            values = picked.astype(float)
        return Scores(values, picked.argmax(axis=1))

    return general, classes.tolist()


def _from_margins(margins: NDArray[Any]) -> NDArray[Any]:
    """A two-class model gives one margin, for its second class."""
    return softmax(np.hstack([np.zeros_like(margins), margins]) if margins.shape[1] == 1 else margins)


def _per_label(head: Any, x: NDArray[Any]) -> NDArray[Any]:
    """Each label's own probability, for a multi-label head."""
    if not hasattr(head, "predict_proba"):
        return sigmoid(head.decision_function(x)) if hasattr(head, "decision_function") else head.predict(x) * 1.0
    values = head.predict_proba(x)
    if not isinstance(values, list):
        return values
    # One [texts, classes] array per label. A label that training never saw change has a single class.
    pairs = zip(values, head.classes_, strict=True)
    return np.stack([each[:, np.asarray(classes) != 0].sum(axis=1) for each, classes in pairs], axis=1)


def _per_output(head: Any, columns: list[tuple[int, Any]], x: NDArray[Any]) -> Scores:
    """A head that has no probability for each class of each output gives 1 to the class that it predicts."""
    predicted = head.predict(x)
    values = head.predict_proba(x) if hasattr(head, "predict_proba") else None
    if isinstance(values, list):
        return _highest(np.hstack(values), predicted)
    return _highest(np.stack([predicted[:, output] == value for output, value in columns], axis=1) * 1.0, predicted)
