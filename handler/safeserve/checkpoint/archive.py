"""What `safeserve package` adds to a model in an archive: a mark with the format, and our own code."""

import re
from pathlib import Path

from safeserve import __version__
from safeserve.core.errors import FatalError
from safeserve.core.files import read_json

FORMAT = 1
MANIFEST = "MAR-INF/MANIFEST.json"  # in a .mar
STAMP = "safeserve-archive.json"  # in a model.tar.gz, where a manifest would take the place of the toolkit's handler
PACKAGE = Path(__file__).parent.parent
_COMMAND_LINE_ONLY = (
    "__main__.py",
    "archives",
    "aws",
    "cli",
    "hosts/address.py",
    "hosts/builtin",
    "hosts/jvm/command.py",
    "hosts/jvm/launcher.py",
    "hosts/local",
    "ray.py",
    "service/snapshot.py",
    "tools/comparison",
    "tools/diagnosis",
    "tools/evaluation",
    "tools/predict",
    "tools/tables",
)


def serving_code() -> list[Path]:
    """The files of safeserve that a server needs, and that an archive carries. They include the built kernels."""
    sources = sorted(path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".c", ".h", ".so"))
    left_out = tuple(str(PACKAGE / each) for each in _COMMAND_LINE_ONLY)
    return [path for path in sources if not str(path).startswith(left_out)]


def mark() -> dict[str, object]:
    return {"safeserve": {"format": FORMAT, "version": __version__}}


def check_format(folder: Path) -> None:
    for name in (MANIFEST, STAMP):
        if (found := read_json(folder / name).get("safeserve", {}).get("format", FORMAT)) != FORMAT:
            raise FatalError(f"The archive has format {found}, and this safeserve reads {FORMAT}. Upgrade safeserve.")


def read_version(folder: Path) -> str | None:
    """The version that the archive gives its model, made fit for a header."""
    for name in (MANIFEST, STAMP):
        if version := read_json(folder / name).get("model", {}).get("modelVersion"):
            return re.sub(r"[^\w.-]", "_", str(version), flags=re.ASCII)[:64]
    return None


def is_packaged(root: Path) -> bool:
    return any("safeserve" in read_json(path) for path in (root / STAMP, root.parent / MANIFEST))
