"""The heads that are linear, read from their saved attributes as the version that saved them meant them.

A head may be the real object or its outline, so nothing here calls a method or reads a property.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.engine.tasks.setfit.linear_head import LinearHead

_LOGISTIC = ("LogisticRegression", "LogisticRegressionCV")
# Their scores are a softmax of their margins: their own, or ours where they give no probabilities.
_OF_MARGINS = (
    *("LinearSVC", "RidgeClassifier", "RidgeClassifierCV", "Perceptron", "PassiveAggressiveClassifier"),
    "LinearDiscriminantAnalysis",
)
_SGD_LINKS = {
    **dict.fromkeys(("log", "log_loss"), "normalised-sigmoid"),
    **dict.fromkeys(("hinge", "squared_hinge", "perceptron"), "softmax"),
}


def as_linear(head: Any) -> LinearHead | None:
    try:
        if type(head).__name__ == "SetFitHead":
            return _of_torch(head)
        if type(head).__name__ in ("OneVsRestClassifier", "MultiOutputClassifier"):
            return _of_parts(head)
        return _of_estimator(head)
    except (AttributeError, KeyError, TypeError, ValueError):  # It was never fitted, or its weights are sparse.
        return None


def _of_torch(head: Any) -> LinearHead:
    parameters, divisor = head._modules["linear"]._parameters, head.temperature + getattr(head, "eps", 1e-5)
    weight = np.array(parameters["weight"].tolist()) / divisor
    bias = np.zeros(len(weight)) if parameters["bias"] is None else np.array(parameters["bias"].tolist()) / divisor
    link = "sigmoid" if getattr(head, "multitarget", False) else "softmax"
    return LinearHead(weight, bias, link, list(range(len(weight))))


def _of_estimator(head: Any) -> LinearHead | None:
    if (link := _link(head)) is None:
        return None
    if (binarizer := vars(head).get("_label_binarizer")) is not None:  # A ridge classifier may have several labels.
        return _of_binarizer(binarizer, _margins(head), link)
    return _linear(_margins(head), link, head.classes_.tolist())


def _of_parts(head: Any) -> LinearHead | None:
    """One estimator for each class or label."""
    parts = head.estimators_
    if not all(_link(part) and len(_margins(part)) == 1 for part in parts):
        return None
    rows, have_probabilities = np.vstack([_margins(part) for part in parts]), all(map(_has_probabilities, parts))
    if type(head).__name__ == "OneVsRestClassifier":
        return _of_binarizer(head.label_binarizer_, rows, "normalised-sigmoid" if have_probabilities else "softmax")
    if have_probabilities and all(part.classes_.tolist() == [0, 1] for part in parts):
        return _linear(rows, "sigmoid", list(range(len(rows))))
    return None


def _of_binarizer(binarizer: Any, rows: NDArray[Any], link: str) -> LinearHead:
    if binarizer.y_type_.startswith("multilabel"):
        return _linear(rows, "sigmoid", list(range(len(rows))))
    return _linear(rows, link, binarizer.classes_.tolist())


def _link(head: Any) -> str | None:
    """How an estimator's margins become scores. None for one that is not linear."""
    kind = type(head).__name__
    if kind in _LOGISTIC:
        return "normalised-sigmoid" if _fits_each_class_apart(head) else "softmax"
    if kind == "SGDClassifier":
        return _SGD_LINKS.get(head.loss)
    if kind == "SVC":  # With more classes it votes, and with probabilities it has fitted a curve.
        return "softmax" if head.kernel == "linear" and len(head.classes_) == 2 and not len(head._probA) else None
    return "softmax" if kind in _OF_MARGINS else None


def _has_probabilities(head: Any) -> bool:
    return type(head).__name__ in (*_LOGISTIC, "LinearDiscriminantAnalysis") or _link(head) == "normalised-sigmoid"


def _fits_each_class_apart(head: Any) -> bool:
    scheme = getattr(head, "multi_class", "")
    before_1_6 = scheme == "auto" or getattr(head, "_sklearn_version", "").startswith("1.5.")
    by_its_solver = head.solver == "liblinear" or (before_1_6 and head.solver == "newton-cholesky")
    return scheme == "ovr" or (scheme != "multinomial" and by_its_solver)


def _margins(head: Any) -> NDArray[Any]:
    """[margins, size + 1]: the weights, and then the bias."""
    coefficients = head.dual_coef_ @ head.support_vectors_ if type(head).__name__ == "SVC" else head.coef_
    weight = np.atleast_2d(np.asarray(coefficients, np.float64))
    rows = np.column_stack([weight, np.broadcast_to(head.intercept_, len(weight))])
    # A multinomial regression of two classes gives the first class the second's margin, negated.
    return 2 * rows if getattr(head, "multi_class", "") == "multinomial" and len(rows) == 1 else rows


def _linear(rows: NDArray[Any], link: str, classes: list[Any]) -> LinearHead:
    if len(rows) == 1 and len(classes) == 2:  # one margin, for the second class
        rows, link = np.vstack([0 * rows, rows]), "softmax"
    if len(rows) != len(classes):
        raise ValueError("it has no one margin for each class")
    return LinearHead(rows[:, :-1], rows[:, -1], link, classes)
