"""A SetFit head that is not linear, and so is run by its own library: a scikit-learn estimator or a torch module."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeserve.core import extras
from safeserve.core.errors import FatalError
from safeserve.diagnostics.catalogue import describe
from safeserve.engine.encoder.activations import sigmoid
from safeserve.engine.tasks.base import softmax
from safeserve.engine.tasks.scores import Scores
from safeserve.engine.tasks.setfit import head_pickle
from safeserve.engine.tasks.setfit.linear_forms import as_linear

_SKEW = re.compile(r"unpickle estimator \S+ from version (\S+) when using version (\S+)\.")
_EXTRAS = {"joblib": "sklearn", "scipy": "sklearn", "sklearn": "sklearn", "torch": "torch"}  # by module

Scorer = Callable[[NDArray[Any]], Scores]


@dataclass(frozen=True)
class Head:
    score: Scorer
    classes: list[Any]  # what each column stands for: a label, an index into the labels, or an output and its class
    warnings: list[str]


def load_head(path: Path, size: int, trusted: bool) -> Head:
    """A trial prediction decides whether a head from another scikit-learn version can serve."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            estimator = head_pickle.load(path, trusted)
            trial = np.random.default_rng(0).normal(size=(32, size)).astype(np.float32)
            linear = as_linear(estimator)  # A compressed pickle has no outline.
            score, classes = (linear, linear.classes) if linear else _scorer(estimator, trial)
            if score(trial).values.shape != (len(trial), len(classes)):
                raise ValueError("it does not give one score per class")
        except FatalError:
            raise
        except Exception as error:
            remedy = _remedy(error, _version_skew(caught))
            raise FatalError(f"{path} cannot predict ({describe(error).splitlines()[0]}). {remedy}") from None
        skew = _version_skew(caught)
    return Head(score, classes, [f"{path.name} {skew}. A trial prediction worked."] if skew else [])


def _remedy(error: Exception, skew: str | None) -> str:
    if skew:
        return f"It {skew}; install that version."
    if isinstance(error, ModuleNotFoundError) and (extra := _EXTRAS.get(str(error.name).partition(".")[0])):
        return extras.remedy(extra)
    if isinstance(error, ModuleNotFoundError):
        return "Install the library that trained it, in the same version."
    return "Save the trained model again."


def _version_skew(caught: list[warnings.WarningMessage]) -> str | None:
    for warning in caught:
        if found := _SKEW.search(str(warning.message)):
            return f"was saved by scikit-learn {found[1]}, and this is {found[2]}"
    return None


def _highest(values: NDArray[Any], predicted: NDArray[Any] | None = None) -> Scores:
    return Scores(values, values.argmax(axis=1), predicted)


def _classes_of_outputs(head: Any) -> list[tuple[int, Any]]:
    """Each output with each of its classes. Empty unless there are several outputs that say more than yes or no."""
    classes = getattr(head, "classes_", None)
    if not isinstance(classes, list) or all(set(each.tolist()) <= {0, 1} for each in classes):
        return []
    return [(output, value) for output, each in enumerate(classes) for value in each.tolist()]


def _scorer(head: Any, trial: NDArray[Any]) -> tuple[Scorer, list[Any]]:
    if hasattr(head, "named_parameters"):
        return _module_scorer(head, trial)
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


def _module_scorer(head: Any, trial: NDArray[Any]) -> tuple[Scorer, list[Any]]:
    import torch

    module = head.float().eval().requires_grad_(False)

    def of_module(x: NDArray[Any]) -> Scores:
        values = module.predict_proba(torch.from_numpy(x)).numpy()
        return _highest(values, values >= 0.5 if getattr(head, "multitarget", False) else None)

    return of_module, list(range(of_module(trial).values.shape[1]))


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
