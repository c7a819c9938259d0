"""A flag for every setting, and checks for the other flags' values."""

import argparse
import math

from safeserve.core.settings import FIELDS

MODEL_HELP = "a model folder, a .mar or .tar.gz (also as s3://...), or a Hugging Face Hub id"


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


def add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings", "Each can also be set as SAFESERVE_<NAME>, or in safeserve.json.")
    for name, field in FIELDS.items():
        flag, text = "--" + name.replace("_", "-"), field.metadata["help"]
        if isinstance(field.default, bool):
            group.add_argument(flag, nargs="?", const="true", metavar="BOOL", help=f"{text} (default: {field.default})")
        else:
            default = f" (default: {field.default})" if field.default else ""
            group.add_argument(flag, metavar="VALUE", help=text + default)


def given(parsed: argparse.Namespace) -> dict[str, str]:
    return {name: value for name in FIELDS if (value := getattr(parsed, name)) is not None}
