"""A compiled model that travels in an archive, and stands in for the compiler on a machine like the one that built it.

code/safeserve-compiled/machine.json     the format, the precision, and what a machine has to match
code/safeserve-compiled/aot-<precision>  as in the cache

It is machine code, so it lies with the hooks, in a folder that is never fetched from the Hub.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

from safeserve.cache.store import Artifact
from safeserve.core.files import key, read_json, write_json
from safeserve.core.modes import AOT

FOLDER = "safeserve-compiled"
NATIVE_FOLDER = "safeserve-native"  # beside it, with what engine/native/files.py describes
ANSWERS = "answers.arrays"  # in that
FORMAT = 2  # Version 1 also held a build of the kernels.
_DESCRIPTION = "machine.json"

Fingerprint = dict[str, str]  # all that a compiled model depends on, by the names that a warning uses


@dataclass(frozen=True)
class Prebuilt:
    folder: Path
    precision: str

    def copy_to(self, folder: Path) -> None:
        """The manifest comes last, since it commits the copy."""
        original, copy = (Artifact(each, AOT, self.precision) for each in (self.folder, folder))
        copy.path.mkdir(parents=True, exist_ok=True)
        for path in sorted(original.path.iterdir(), key=lambda path: path == original.manifest):
            shutil.copyfile(path, copy.path / path.name)

    def export(self, folder: Path, fingerprint: Fingerprint) -> None:
        self.copy_to(folder)
        about = {"needs": fingerprint, "precision": self.precision}
        write_json(folder / _DESCRIPTION, {"format": FORMAT, "sum": key(about), "about": about})


def find(folder: Path, fingerprint: Fingerprint) -> tuple[Prebuilt | None, str | None]:
    """The compiled model, or else why it cannot be used here. Both are None if the archive has none."""
    if not folder.is_dir():
        return None, None
    described = read_json(folder / _DESCRIPTION)
    about = described.get("about", {})
    if described.get("format") not in (1, FORMAT) or described.get("sum") != key(about):
        return None, f"its {_DESCRIPTION} is damaged, or from a later safeserve"
    needs = about["needs"]
    others = [f"{name} {needs.get(name)} (here {own})" for name, own in fingerprint.items() if needs.get(name) != own]
    if others:
        return None, f"it was built for {', '.join(others)}"
    if not Artifact(folder, AOT, about["precision"]).intact():
        return None, "its files are damaged"
    return Prebuilt(folder, about["precision"]), None
