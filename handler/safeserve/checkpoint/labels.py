"""A classifier's labels: one for each row of its head."""

from pathlib import Path
from typing import Any

from safeserve.checkpoint.files import read_config
from safeserve.core.errors import FatalError

MAP_FILE = "index_to_name.json"  # TorchServe's


def find_labels(root: Path, config: dict[str, Any], rows: int | None, prefer_map: bool) -> list[str]:
    """Placeholders like LABEL_0 give way to the map file, and to the head's own count."""
    source, labels = root / "config.json", _in_order(root / "config.json", config.get("id2label") or {})
    unnamed = all(label == f"LABEL_{row}" for row, label in enumerate(labels))
    if (unnamed or prefer_map) and (root / MAP_FILE).exists():
        source, labels = root / MAP_FILE, _read_map(root / MAP_FILE)
    elif unnamed:
        return [f"LABEL_{row}" for row in range(rows or len(labels) or config.get("num_labels") or 2)]
    if rows and rows != len(labels):
        raise FatalError(f"{source} has {len(labels)} labels, and the head has {rows}. List one for each, from 0.")
    return labels


def _read_map(path: Path) -> list[str]:
    names = read_config(path)
    listed = names.get("label_list")
    if isinstance(listed, str):  # "[O, B-PER, I-PER]"
        listed = [name.strip(" '\"") for name in listed.strip("[] ").split(",")]
    if isinstance(listed, list):
        return list(map(str, listed))
    # An entry may be a list, as ["n01440764", "tench"] is, of which the last is the name.
    return _in_order(path, {key: name[-1] if name and isinstance(name, list) else name for key, name in names.items()})


def _in_order(path: Path, names: Any) -> list[str]:
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        raise FatalError(f'{path} must number its labels from 0 without gaps, as in {{"0": "no", "1": "yes"}}.')
    return [str(names[str(row)]) for row in range(len(names))]
