"""A compiled model that travels in an archive, and stands in for the compiler on a machine like the one that built it.

code/safeserve-compiled/machine.json     the format, the precision, and what a machine has to match
code/safeserve-compiled/verdicts.json    as in the cache
code/safeserve-compiled/aot-<precision>  as in the cache

It is machine code, so it lies with the hooks, in a folder that is never fetched from the Hub.
"""

import json
import shutil
from pathlib import Path

from safeserve.core.cache import Artifact, Verdicts, read_json
from safeserve.core.modes import AOT

FOLDER = "safeserve-compiled"
FORMAT = 1
_DESCRIPTION = "machine.json"

Fingerprint = dict[str, str]  # all that a compiled model depends on, by the names that a warning uses


def export(cache_folder: Path, fingerprint: Fingerprint, precision: str, target: Path) -> None:
    copy_artifact(cache_folder, target, precision)
    copy_verdicts(cache_folder, target)
    described = {"format": FORMAT, "precision": precision, "needs": fingerprint}
    (target / _DESCRIPTION).write_text(json.dumps(described, indent=2) + "\n")


def why_unusable(source: Path, fingerprint: Fingerprint) -> str | None:
    described = read_json(source / _DESCRIPTION)
    if described.get("format") != FORMAT or not isinstance(needs := described.get("needs"), dict):
        return f"its {_DESCRIPTION} is damaged, or from a later safeserve"
    others = [
        f"{name} {needs.get(name)} (here {ours})" for name, ours in fingerprint.items() if needs.get(name) != ours
    ]
    if others:
        return f"it was built for {', '.join(others)}"
    return None if Artifact(source, AOT, precision_of(source)).intact() else "its files are damaged"


def precision_of(source: Path) -> str:
    return str(read_json(source / _DESCRIPTION).get("precision"))


def copy_artifact(source: Path, target: Path, precision: str) -> None:
    """The manifest comes last, since it commits the copy."""
    original, copy = (Artifact(each, AOT, precision) for each in (source, target))
    copy.path.mkdir(parents=True, exist_ok=True)
    for path in sorted(original.path.iterdir(), key=lambda path: path == original.manifest):
        shutil.copyfile(path, copy.path / path.name)


def copy_verdicts(source: Path, target: Path) -> None:
    """The kernel, and the choice of precision. What failed on one machine may work on another."""
    theirs, ours = Verdicts(source).read(), Verdicts(target).read()
    for name in sorted({"kernel", "precision"} & theirs.keys() - ours.keys()):
        Verdicts(target).write(name, theirs[name])
