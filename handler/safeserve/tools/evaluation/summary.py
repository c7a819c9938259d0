"""The figures as sentences and tables, which the terminal and the HTML report both show."""

from collections.abc import Sequence
from typing import NamedTuple

from safeserve.tools.evaluation.measures import Figures
from safeserve.tools.predict.answers import note_on_cuts

_COMPARED = {"against": "Against {model}, version {model_version}", "against_float32": "Against float32"}


class Section(NamedTuple):
    title: str
    text: str = ""
    headings: tuple[str, ...] = ()
    rows: tuple[tuple[str, ...], ...] = ()


def sections(figures: Figures, most: int) -> list[Section]:
    """`most` bounds the rows of each list."""
    coverage = [
        (f"{each['threshold']:.4g}", f"{each['coverage']:.1%}", _share(each["accuracy"]))
        for each in figures["coverage"]
    ]
    classes = [
        (each["label"], f"{each['rows']:,}", *(f"{each[name]:.3f}" for name in ("precision", "recall", "f1")))
        for each in figures["classes"]
    ]
    confusions = [(each["label"], each["predicted"], f"{each['rows']:,}") for each in figures["confusions"]]
    found = [
        Section("{model}, version {model_version}".format_map(figures), _headline(figures)),
        Section("Failed gates", " ".join(figures["failed"])),
        Section("Labels that the model does not have", _unknown(figures["unknown_labels"], most)),
    ]
    for key, title in _COMPARED.items():
        if other := figures.get(key):
            found += _comparison(title.format_map(other), figures, other, most)
    found += [
        _listing("Coverage against accuracy", ("Threshold", "Answered", "Accuracy"), coverage, len(coverage)),
        _listing("Worst classes", ("Label", "Rows", "Precision", "Recall", "F1"), classes[:most], len(classes)),
        _listing(
            "Most frequent confusions",
            ("True label", "Predicted", "Rows"),
            confusions[:most],
            figures["confusion_count"],
        ),
    ]
    return [section for section in found if section.text or section.rows]


def _listing(title: str, headings: tuple[str, ...], rows: Sequence[tuple[str, ...]], count: int) -> Section:
    text = f"These are the first {len(rows):,} of {count:,}." if count > len(rows) else ""
    return Section(title, text, headings, tuple(rows))


def _unknown(rows_by_label: dict[str, int], most: int) -> str:
    if not rows_by_label:
        return ""
    named = [f"{label} ({rows:,})" for label, rows in rows_by_label.items()]
    more = f", and {len(named) - most:,} more" if len(named) > most else ""
    return f"Their rows count as wrong: {', '.join(named[:most])}{more}."


def _headline(figures: Figures) -> str:
    low, high = figures["accuracy_interval"]
    text = (
        f"On {figures['rows']:,} rows of {figures['file']}, in {figures['precision']}, the accuracy is "
        f"{figures['accuracy']:.2%} (95% interval: {low:.1%} to {high:.1%}), the macro F1 is "
        f"{figures['macro_f1']:.4f}, and the calibration error is {figures['calibration_error']:.4f}."
    )
    if answered := figures["answered"]:
        text += (
            f" At the threshold of {answered['threshold']:.4g}, {answered['coverage']:.1%} of the rows are answered, "
            f"and their accuracy is {_share(answered['accuracy'])}."
        )
    if figures["left_out"]:
        text += f" Rows that were left out for lack of a text or a label: {figures['left_out']:,}."
    if figures["truncated"]:
        text += f" {note_on_cuts(figures['truncated'])}"
    return text


def _comparison(title: str, figures: Figures, other: Figures, most: int) -> list[Section]:
    direction = "gain" if other["accuracy_change"] > 0 else "loss"
    verdict = f"The {direction} is more than chance" if other["significant"] else "The difference may be chance"
    text = (
        f"The accuracy goes from {other['accuracy']:.2%} to {figures['accuracy']:.2%}, and the macro F1 from "
        f"{other['macro_f1']:.4f} to {figures['macro_f1']:.4f}. Answers that changed: {other['changed']:,}, of which "
        f"{other['fixed']:,} became right and {other['regressed']:,} became wrong. {verdict} "
        f"(p = {other['p_value']:.2g})."
    )
    classes = [
        (each["label"], f"{each['rows']:,}", f"{each['old_f1']:.3f}", f"{each['f1']:.3f}")
        for each in other["regressed_classes"]
    ]
    rows = [
        (str(each["line"]), " ".join(str(each["text"]).split())[:200], each["label"], each["predicted"])
        for each in other["regressed_rows"]
    ]
    return [
        Section(title, text),
        _listing("Classes that regressed", ("Label", "Rows", "F1 before", "F1 now"), classes[:most], len(classes)),
        _listing(
            "Rows that regressed, surest first",
            ("Line", "Text", "True label", "Predicted"),
            rows[:most],
            other["regressed"],
        ),
    ]


def _share(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.1%}"
