"""A file's cells of true labels, as the model's own labels. What would be judged by the wrong truth is refused."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from scipy.stats import binomtest

from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.tools.tables.table import listed

Labels = tuple[str, ...]  # a row's, in order; one, unless the model is multi-label

_SEPARATORS = r"[,;|\n]|#(?=\w)"  # doccano writes #, with which a label such as C# may also end
_NUMBER = re.compile(r"(?:label_)?(-?\d{1,8})", re.IGNORECASE)
_BY_NAME = "Give the labels by name, or count as the model does."
_NO_COINCIDENCE = 1e-6


def is_blank(cell: Any) -> bool:
    return cell == [] or not _as_name(cell)


def read(cells: Sequence[Any], labels: Sequence[str], multi_label: bool, model: str) -> list[Labels]:
    known = _any_of(labels)
    written = [_names_in(cell, labels, known, multi_label) for cell in cells]
    if multi_label and _are_flags(written, labels):  # as setfit is trained
        written = [
            [label for label, flag in zip(labels, row, strict=False) if flag in ("1", "True")] for row in written
        ]
    elif not multi_label and (several := next((row for row in written if len(row) != 1), None)) is not None:
        raise FatalError(f"A row has the labels {listed(several)}, and {model} gives exactly one label to a text.")
    counts = Counter(name for row in written for name in row)
    meant = _meanings(counts, labels, model)
    if unknown := [name for name, _ in counts.most_common() if meant[name] not in labels]:
        rows = sum(any(meant[name] not in labels for name in row) for row in written)
        cause = f"{rows:,} of {len(written):,} rows have a label that {model} lacks: {listed(unknown)}"
        if 2 * rows > len(written):
            raise FatalError(f"{cause}. Its labels are {listed(labels)}. Is --label-column the right one?")
        log.warning("%s; they count as wrong", cause)
    return [tuple(sorted({meant[name] for name in row})) for row in written]


def check_numbering(cells: Sequence[Any], truth: Sequence[Labels], predicted: Sequence[Labels], model: str) -> None:
    """Numbers that all fit may still be in another order than the model's. Then its answers show which that is."""
    if not _are_mostly_numbers(Counter(map(_as_name, cells))):
        return
    usual: dict[Labels, Labels] = {}
    for (wanted, got), _ in Counter(zip(truth, predicted, strict=True)).most_common():
        if wanted not in usual and got not in usual.values():
            usual[wanted] = got
    as_written = sum(wanted == got for wanted, got in zip(truth, predicted, strict=True))
    renumbered = sum(usual.get(wanted) == got for wanted, got in zip(truth, predicted, strict=True))
    if 3 * renumbered <= 2 * len(truth) or 4 * (renumbered - as_written) <= len(truth):
        return
    if binomtest(renumbered, renumbered + as_written).pvalue < _NO_COINCIDENCE:
        cell, wanted = next(row for row in zip(cells, truth, strict=True) if usual.get(row[1], row[1]) != row[1])
        raise FatalError(
            f"The file's numbers seem to be shifted or in another order than those of {model}: its {_as_name(cell)} is "
            f"read as {wanted[0]!r}, and the model calls those rows {usual[wanted][0]!r}. The accuracy would be "
            f"{renumbered / len(truth):.0%} in place of {as_written / len(truth):.0%}. {_BY_NAME}"
        )


def check_same(truth: Sequence[Labels], other: Sequence[Labels], other_model: str) -> None:
    for ours, theirs in zip(truth, other, strict=True):
        if {name.casefold() for name in ours} != {name.casefold() for name in theirs}:
            raise FatalError(
                f"The two models would be judged by different truths: a row means {listed(ours)} to the one, and "
                f"{listed(theirs)} to {other_model}, since their lists of labels differ. Give the labels by name."
            )


def _as_name(cell: Any) -> str:
    """pandas writes whole numbers as 1.0 once a column has a gap, and NumPy as 1. in an array."""
    return "" if cell is None else re.sub(r"^(-?\d+)\.0*$", r"\1", str(cell).strip())


def _any_of(labels: Sequence[str]) -> re.Pattern[str]:
    names = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    return re.compile(rf"(?<!\w)(?:{names})(?!\w|#(?!\w))", re.IGNORECASE)


def _names_in(cell: Any, labels: Sequence[str], known: re.Pattern[str], multi_label: bool) -> list[str]:
    if isinstance(cell, str) and cell.strip()[:1] in ("[", "{", "(") and cell not in labels:
        cell = _parsed(cell.strip())
    if isinstance(cell, dict):  # Label Studio's {"choices": [...]}, or spaCy's score for each label
        cell = cell["choices"] if "choices" in cell else [name for name, score in cell.items() if _applies(score)]
    if isinstance(cell, list | tuple | set):
        return list(filter(None, map(_as_name, cell)))
    text = _as_name(cell)
    if known.fullmatch(text) or not (multi_label or re.search(_SEPARATORS, text)):
        return [text]
    if multi_label and re.fullmatch(r"[\d\W]*", text):
        return list(map(_as_name, re.findall(r"-?\d+(?:\.\d*)?", text)))
    # A label may itself hold a separator, so the model's own are looked for first.
    if (found := known.findall(text)) and re.fullmatch(r"""[][\s,;|#/'"]*""", known.sub("", text)):
        return found
    names = re.split(_SEPARATORS, text.strip("[] ")) if multi_label else [text]
    return list(filter(None, (name.strip(" '\"") for name in names)))


def _applies(score: Any) -> bool:
    return score >= 0.5 if isinstance(score, float) else bool(score)


def _parsed(text: str) -> Any:
    """As JSON or Python writes a value. NumPy writes a list without commas, and Python would join its strings."""
    for parse in (json.loads, ast.literal_eval) if not re.search(r"""['"]\s+['"]""", text) else (json.loads,):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def _are_flags(rows: list[list[str]], labels: Sequence[str]) -> bool:
    """For the whole file, since a single [0, 1] could also be the places of two labels."""
    filled = [row for row in rows if row]
    return bool(filled) and all(len(row) == len(labels) and set(row) <= {"0", "1", "True", "False"} for row in filled)


def _meanings(names: Counter[str], labels: Sequence[str], model: str) -> dict[str, str]:
    """Each name in the file as the model's label, where it is one but for its case, or else as it is."""
    folded = Counter(_as_name(label).casefold() for label in labels)
    known = {key: label for label in labels if folded[key := _as_name(label).casefold()] == 1}
    meant = {name: name if name in labels else known.get(name.casefold(), name) for name in names}
    numbers, own = _numbers(names), _numbers(labels)
    if not _are_mostly_numbers(names) or all(meant[name] in labels for name in numbers):
        return meant
    if len(own) < len(labels):
        own = dict(zip(labels, range(len(labels)), strict=True))
        log.warning("the labels are numbers, and are read as places among the model's labels: 0 is %r", labels[0])
    by_number, used = {number: label for label, number in own.items()}, set(numbers.values())
    shifts = {min(by_number) - min(used), max(by_number) - max(used)}
    if not used <= by_number.keys() and any({each + shift for each in used} <= by_number.keys() for shift in shifts):
        shift = min(shifts, key=abs)
        raise FatalError(
            f"The file counts its labels from {min(used)} to {max(used)}, and {model} from {min(by_number)} to "
            f"{max(by_number)}, so they seem to be shifted by {abs(shift)}. {_BY_NAME}"
        )
    return meant | {name: by_number.get(number, name) for name, number in numbers.items()}


def _numbers(names: Iterable[str]) -> dict[str, int]:
    """Of those that are numbers, or are named after one, as LABEL_2 is."""
    return {name: int(number[1]) for name in names if (number := _NUMBER.fullmatch(_as_name(name)))}


def _are_mostly_numbers(names: Counter[str]) -> bool:
    """A few rows may say "unknown"."""
    return 2 * sum(names[name] for name in _numbers(names)) > names.total()
