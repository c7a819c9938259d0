"""calibration.json: a classifier's temperature and threshold, bound to the weights and parameters of their fit."""

import dataclasses
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safeserve.core.errors import FatalError
from safeserve.core.files import key
from safeserve.core.options import ClassifyOptions
from safeserve.core.prompts import Prompts

FILE_NAME = "calibration.json"
VERSION = 2  # The first had no parameters, since none could be set.
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pkl")
_MARK = {"written_by": "safeserve", "version": VERSION}
_CUTS = {"max_length", "truncation", "truncation_direction"}
_REMEDY = "Run `safeserve calibrate` again, or remove the file."


@dataclass(frozen=True)
class Calibration:
    temperature: float
    threshold: float | None
    accuracy: float | None  # what the threshold was chosen for
    rows: int
    weights: str  # what `weights_digest` gave
    parameters: dict[str, Any] = dataclasses.field(default_factory=dict)  # what `parameters_of` gave

    def as_text(self) -> str:
        return json.dumps(_MARK | dataclasses.asdict(self), indent=2) + "\n"

    def check_fits(self, sums: Mapping[Path, str], root: Path) -> None:
        if self.weights != weights_digest(sums):
            raise FatalError(f"{root / FILE_NAME} is stale: it was fitted for other weights or another head. {_REMEDY}")

    def holds_under(self, parameters: Mapping[str, Any]) -> bool:
        """A cut alone leaves the scores of a text that fits as they were, and any other is marked as truncated."""
        return parameters == self.parameters or (not self.parameters and parameters.keys() <= _CUTS)

    def check_holds(self, parameters: Mapping[str, Any]) -> None:
        if not self.holds_under(parameters):
            raise FatalError(
                f"{FILE_NAME} was fitted with {as_flags(self.parameters)}, and the model is to run with "
                f"{as_flags(parameters)}. Give it the same, calibrate it again, or set calibration to false."
            )


def parameters_of(options: ClassifyOptions, prompts: Prompts) -> dict[str, Any]:
    """Those that change what the model reads, where they differ from its library's defaults."""
    prompt = prompts.find(options)
    found = {
        "split": options.split,
        "merge": options.merge,
        "max_length": options.max_tokens,
        "truncation": None if options.strategy == "longest_first" else options.strategy,
        "truncation_direction": options.side,
        "prompt": None if prompt == prompts.default else prompt,
    }
    return {name: value for name, value in found.items() if value is not None}


def as_flags(parameters: Mapping[str, Any]) -> str:
    flags = [word for name, value in parameters.items() for word in ("-p", f"{name}={value}")]
    return f"`{shlex.join(flags)}`" if flags else "no parameters"


def weights_digest(sums: Mapping[Path, str]) -> str:
    """From each file's SHA-256. Names do not count, since an archive may move a file."""
    return key(sorted({digest for path, digest in sums.items() if path.suffix in WEIGHT_SUFFIXES}))


def is_foreign(path: Path) -> bool:
    """Other tools write files of this name too, and a model that has one is served as if it had none."""
    if not path.is_file():
        return False
    content = path.read_bytes()
    try:
        value = json.loads(content)
    except ValueError:  # One of ours may have been cut short.
        return b"safeserve" not in content and not json.dumps(_MARK, indent=2).encode().startswith(content)
    return not isinstance(value, dict) or value.get("written_by") != _MARK["written_by"]


def read(root: Path) -> Calibration | None:
    path = root / FILE_NAME
    if not path.is_file() or is_foreign(path):
        return None
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise FatalError(f"{path} cannot be read as JSON: {error}. {_REMEDY}") from None
    if (version := values.get("version")) == 1:
        values = {"parameters": {}, **values}
    elif version != VERSION:
        raise FatalError(f"{path} has version {version!r}, and this safeserve reads {VERSION}. Upgrade safeserve.")
    names = [field.name for field in dataclasses.fields(Calibration)]
    if odd := values.keys() ^ {*names, *_MARK}:
        raise FatalError(
            f'{path} {"has the unknown" if min(odd) in values else "lacks the"} key "{min(odd)}". {_REMEDY}'
        )
    if not _is_within(values["temperature"], 1e-4, 1e4):
        raise FatalError(f"The temperature in {path} must be a number from 0.0001 to 10,000. {_REMEDY}")
    if values["threshold"] is not None and not _is_within(values["threshold"], 0, 1):
        raise FatalError(f"The threshold in {path} must be a number from 0 to 1, or null. {_REMEDY}")
    if not isinstance(values["parameters"], dict):
        raise FatalError(f"The parameters in {path} must be a JSON object. {_REMEDY}")
    return Calibration(**{name: values[name] for name in names})


def _is_within(value: Any, least: float, most: float) -> bool:
    return type(value) in (int, float) and least <= value <= most
