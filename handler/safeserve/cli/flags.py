"""A flag for every setting, and checks for the other flags' values."""

import argparse
import itertools
import math
import re
from collections.abc import Collection
from typing import Any

from safeserve.core import settings
from safeserve.core.settings import FIELDS

_PLACEHOLDERS: dict[type, str] = {bool: "BOOL", int: "N", float: "SECONDS"}
MODEL_HELP = "a model folder, a .mar or .tar.gz (also as s3://...), or a Hugging Face Hub id (owner/name[@revision])"
# The settings that `--help` lists, for a command that runs a model here, and for one that stores them in an archive.
RUNNING = ("task", "trust_remote_code", "device", "compile", "precision", "threads", "max_input_tokens")
DECIDING = (*RUNNING, "threshold", "calibration", "truncate")
STORED = (*DECIDING, "profile", "workers", "max_new_tokens", "max_total_tokens", "request_timeout")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number from 1 up")
    return int(text)


def amount(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be a number above 0")
    return float(text)


def share(text: str) -> float:
    if not 0 <= (value := float(text[:-1]) / 100 if text.endswith("%") else float(text)) <= 1:
        raise argparse.ArgumentTypeError("must be from 0 to 1, or from 0% to 100%")
    return value


def size(text: str) -> int:
    try:
        return settings.size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"must be {error}") from None


def version(text: str) -> str:
    """People also write a version as R535, 12.x or torch==2.1.0."""
    return found[0] if (found := re.search(r"\d+(\.\d+)*(\+\w+)?", text)) else text


def add_settings(parser: argparse.ArgumentParser, shown: Collection[str] = tuple(FIELDS)) -> None:
    """Every setting is accepted, and `--help` lists those that matter to the command."""
    parser.epilog = "A setting such as --precision can also be given as SAFESERVE_PRECISION, or in safeserve.json."
    if len(shown) < len(FIELDS):
        parser.epilog += " The other settings of `safeserve serve --help` are accepted too."
    for heading, fields in itertools.groupby(FIELDS.values(), key=lambda field: field.metadata["heading"]):
        group = parser.add_argument_group(f"settings: {heading}")
        for field in fields:
            flag, text = "--" + field.name.replace("_", "-"), field.metadata["help"]
            is_switch = isinstance(field.default, bool)
            if is_switch or field.default:
                text += f" (default: {str(field.default).lower() if is_switch else field.default})"
            bare: dict[str, Any] = {"nargs": "?", "const": "true"} if is_switch or field.name == "prefix_cache" else {}
            placeholder = _PLACEHOLDERS.get(type(field.default), "VALUE")
            group.add_argument(
                flag, metavar=placeholder, help=text if field.name in shown else argparse.SUPPRESS, **bare
            )


def given(parsed: argparse.Namespace) -> dict[str, str]:
    return {name: value for name in FIELDS if (value := getattr(parsed, name)) is not None}


def add_no_compare(parser: argparse.ArgumentParser) -> None:
    text = "do not compare the answers with those of the model's own library"
    parser.add_argument("--no-compare", dest="compare", action="store_false", help=text)
