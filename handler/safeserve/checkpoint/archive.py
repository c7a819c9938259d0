"""The mark that `safeserve package` leaves in an archive."""

import re
from pathlib import Path

from safeserve import __version__
from safeserve.cache.store import read_json
from safeserve.core.errors import StartError

FORMAT = 1
MANIFEST = "MAR-INF/MANIFEST.json"  # in a .mar
STAMP = "safeserve-archive.json"  # in a model.tar.gz, where a manifest would take the place of the toolkit's handler
SOURCES = (".py", ".c", ".h")  # of our own code, which an archive carries


def mark() -> dict[str, object]:
    return {"safeserve": {"format": FORMAT, "version": __version__}}


def check_format(folder: Path) -> None:
    for name in (MANIFEST, STAMP):
        if (found := read_json(folder / name).get("safeserve", {}).get("format", FORMAT)) != FORMAT:
            raise StartError(f"The archive has format {found}, and this safeserve reads {FORMAT}. Upgrade safeserve.")


def read_version(folder: Path) -> str | None:
    """The version that the archive gives its model, made fit for a header."""
    for name in (MANIFEST, STAMP):
        if version := read_json(folder / name).get("model", {}).get("modelVersion"):
            return re.sub(r"[^\w.-]", "_", str(version), flags=re.ASCII)[:64]
    return None


def is_packaged(root: Path) -> bool:
    return any("safeserve" in read_json(path) for path in (root / STAMP, root.parent / MANIFEST))
