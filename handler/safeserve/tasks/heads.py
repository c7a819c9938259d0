"""SetFit's heads: any scikit-learn estimator, or a torch module, from model_head.pkl."""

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
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier

from safeserve.core.errors import StartError
from safeserve.diagnostics.catalogue import describe
from safeserve.tasks.task import Scores, sigmoid, softmax


@dataclass(frozen=True)
class Head:
    score: Callable[[NDArray[Any]], Scores]
    classes: list[Any]  # what each column stands for: a label, or an index into the model's labels
    smooth: bool
    warnings: list[str]


class SetFitHead(torch.nn.Module):
    """Receives the pickled state of setfit's torch head. Importing setfit itself takes seconds and datasets."""

    linear: torch.nn.Linear
    temperature: float
    multitarget: bool

    def predict_proba(self, embeddings: torch.Tensor) -> torch.Tensor:
        logits = self.linear(embeddings) / (self.temperature + getattr(self, "eps", 1e-5))
        return logits.sigmoid() if self.multitarget else logits.softmax(dim=-1)


def load_head(path: Path, size: int) -> Head:
    """A trial prediction decides whether a head from another scikit-learn version can serve."""
    notes: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            estimator = _unpickle(path)
            trial = np.random.default_rng(0).normal(size=(8, size)).astype(np.float32) / np.float32(size**0.5)
            score, classes = _scorer(estimator, trial)
            if score(trial).values.shape != (len(trial), len(classes)):
                raise ValueError("it does not give one score per class")
        except Exception as error:
            skew = _version_skew(caught)
            remedy = f"It {skew}; install that version." if skew else "Save the trained model again."
            raise StartError(f"{path} cannot predict ({describe(error).splitlines()[0]}). {remedy}") from None
        if skew := _version_skew(caught):
            notes.append(f"{path.name} {skew}. A trial prediction worked.")
    return Head(score, classes, _is_smooth(estimator), notes)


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
    vars(stand_in)["SetFitHead"] = SetFitHead
    sys.modules.update({"setfit": stand_in, "setfit.modeling": stand_in})
    try:
        return joblib.load(path)
    finally:
        del sys.modules["setfit"], sys.modules["setfit.modeling"]


def _is_smooth(estimator: Any) -> bool:
    if isinstance(estimator, OneVsRestClassifier | MultiOutputClassifier):
        return _is_smooth(estimator.estimator)
    return isinstance(estimator, LogisticRegression | SetFitHead)


def _highest(values: NDArray[Any]) -> Scores:
    return Scores(values, values.argmax(axis=1))


def _scorer(head: Any, trial: NDArray[Any]) -> tuple[Callable[[NDArray[Any]], Scores], list[Any]]:
    if isinstance(head, torch.nn.Module):
        module: Any = head.float().eval().requires_grad_(False)
        columns = module.predict_proba(torch.from_numpy(trial)).shape[1]
        return lambda x: _highest(module.predict_proba(torch.from_numpy(x)).numpy()), list(range(columns))
    predicted = head.predict(trial)
    if predicted.ndim == 2:
        return lambda x: _highest(_per_label(head, x)), list(range(predicted.shape[1]))
    if not hasattr(head, "classes_"):  # a regressor
        return lambda x: _highest(head.predict(x)[:, None]), [0]
    classes = np.asarray(head.classes_)
    if type(head) is LogisticRegression:
        # The usual head. scikit-learn's input checks cost far more than the product itself.
        weights, bias = head.coef_.T.astype(np.float64), head.intercept_

        def linear(x: NDArray[Any]) -> Scores:
            return _highest(_from_margins(x @ weights + bias))

        if np.allclose(linear(trial).values, head.predict_proba(trial), rtol=0, atol=1e-6):
            return linear, classes.tolist()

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
