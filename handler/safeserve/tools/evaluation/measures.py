"""The figures of one model, and of one against another. They are plain values, which `--json` prints as they are."""

import statistics
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

from safeserve.tools.evaluation.examples import Examples, Scored
from safeserve.tools.evaluation.truth import Labels

Figures = dict[str, Any]
BINS = 15
CHANCE = 0.05  # A difference that chance would give more often than this is not called real.
_COVERAGES = (1.0, 0.95, 0.9, 0.8, 0.7, 0.5, 0.25)
_MOST_LISTED = 20


def measure(scored: Scored) -> Figures:
    labels = sorted({label for rows in (scored.truth, scored.predicted) for row in rows for label in row})
    truth, predicted = (scored.indicators(rows, labels) for rows in (scored.truth, scored.predicted))
    # One class at a time, since a matrix with a single column would be read as two classes.
    by_class = [
        precision_recall_fscore_support(wanted, got, labels=[True], zero_division=0)
        for wanted, got in zip(truth.T, predicted.T, strict=True)
    ]
    classes = [
        {
            "label": label,
            "rows": int(rows[0]),
            "precision": float(precision[0]),
            "recall": float(recall[0]),
            "f1": float(f1[0]),
        }
        for label, (precision, recall, f1, rows) in zip(labels, by_class, strict=False)
    ]
    right, threshold = scored.right, scored.about["threshold"]
    interval = binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")
    pairs = Counter(pair for pair in zip(scored.truth, scored.predicted, strict=True) if pair[0] != pair[1])
    known = set(scored.labels)
    unknown = Counter(label for row in scored.truth for label in row if label not in known)
    return {
        **scored.about,
        "rows": len(right),
        "truncated": scored.truncated,
        "accuracy": float(accuracy_score(*(list(map(_joined, rows)) for rows in (scored.truth, scored.predicted)))),
        "accuracy_interval": [float(interval.low), float(interval.high)],
        "macro_f1": statistics.fmean(float(f1[0]) for _, _, f1, _ in by_class) if classes else 1.0,
        "calibration_error": calibration_error(*decisions(scored)),
        "answered": None if threshold is None else answered(scored.confidence, right, threshold),
        "coverage": _coverage(scored.confidence, right),
        "classes": sorted(classes, key=lambda each: (each["f1"], -each["rows"])),
        "unknown_labels": dict(unknown.most_common()),
        "confusion_count": len(pairs),
        "confusions": [
            {"label": _joined(wanted), "predicted": _joined(got), "rows": count}
            for (wanted, got), count in sorted(pairs.items(), key=lambda item: (-item[1], item[0]))[:_MOST_LISTED]
        ],
    }


def decisions(scored: Scored) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Each row's top score, and whether that label is right.

    Over all of a multi-label model's labels, the many that plainly do not apply would hide any error.
    """
    if not scored.multi_label:
        return scored.confidence, scored.right
    best = scored.scores.argmax(axis=1)
    return scored.confidence, scored.indicators(scored.truth)[np.arange(len(best)), best]


def reliability(confidence: NDArray[Any], right: NDArray[np.bool_]) -> NDArray[Any]:
    """[bins, 3]: the count, the mean score and the accuracy of each range of scores that has any."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return np.array(
        [[(bins == at).sum(), confidence[bins == at].mean(), right[bins == at].mean()] for at in np.unique(bins)]
    )


def calibration_error(confidence: NDArray[Any], right: NDArray[np.bool_]) -> float:
    """The expected calibration error: the mean distance between a score and how often such scores are right."""
    counts, scores, accuracies = reliability(confidence, right).T
    return float(np.average(np.abs(scores - accuracies), weights=counts))


def answered(confidence: NDArray[Any], right: NDArray[np.bool_], threshold: float) -> Figures:
    sure = confidence >= threshold
    accuracy = float(right[sure].mean()) if sure.any() else None
    return {"threshold": float(threshold), "coverage": float(sure.mean()), "accuracy": accuracy}


def compare(new: Scored, old: Scored, examples: Examples) -> Figures:
    """Only the rows that one has right and the other wrong tell them apart. That is McNemar's exact test."""
    fixed, regressed = np.flatnonzero(new.right & ~old.right), np.flatnonzero(old.right & ~new.right)
    differing = len(fixed) + len(regressed)
    p_value = float(binomtest(len(fixed), differing).pvalue) if differing else 1.0
    before, after = measure(old), {each["label"]: each["f1"] for each in measure(new)["classes"]}
    changes = [
        {"label": each["label"], "rows": each["rows"], "old_f1": each["f1"], "f1": after.get(each["label"], 0.0)}
        for each in before["classes"]
    ]
    worse = [each for each in changes if each["f1"] < each["old_f1"]]
    surest = sorted(regressed.tolist(), key=lambda row: -new.confidence[row])[:_MOST_LISTED]
    return {
        **old.about,
        **{name: before[name] for name in ("accuracy", "macro_f1", "calibration_error", "truncated")},
        "accuracy_change": (len(fixed) - len(regressed)) / len(new.truth),
        "changed": sum(ours != theirs for ours, theirs in zip(new.predicted, old.predicted, strict=True)),
        "fixed": len(fixed),
        "regressed": len(regressed),
        "p_value": p_value,
        "significant": p_value < CHANCE,
        "regressed_classes": sorted(worse, key=lambda each: each["f1"] - each["old_f1"]),
        "regressed_rows": [
            {
                "line": examples.lines[row],
                "text": examples.inputs[row],
                "label": _joined(new.truth[row]),
                "predicted": _joined(new.predicted[row]),
            }
            for row in surest
        ],
    }


def _coverage(confidence: NDArray[Any], right: NDArray[np.bool_]) -> list[Figures]:
    """At the thresholds that matter for this model, whose scores may all be low or all be high."""
    thresholds = np.quantile(confidence, 1 - np.array(_COVERAGES), method="lower")
    return [answered(confidence, right, threshold) for threshold in np.unique(thresholds)]


def _joined(labels: Labels) -> str:
    return ", ".join(labels) or "(none)"
