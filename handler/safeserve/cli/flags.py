"""A flag for every setting, and checks for the other flags' values."""

import argparse
import dataclasses
import itertools
import math
import os
import re
from collections.abc import Collection
from typing import Any

from safeserve.core import settings
from safeserve.core.errors import FatalError, RequestError
from safeserve.core.settings import FIELDS
from safeserve.wire.formats import forms
from safeserve.wire.message import Part

_PLACEHOLDERS: dict[type, str] = {bool: "BOOL", int: "N", float: "SECONDS"}
MODEL_HELP = "a model folder, a .mar or .tar.gz (also as s3://...), or a Hugging Face Hub id (owner/name[@revision])"
# The settings that `--help` lists, for a command that runs a model here, and for one that stores them in an archive.
RUNNING = ("task", "trust_remote_code", "device", "compile", "precision", "threads", "max_input_tokens")
READING = (*RUNNING, "parameters", "prompts")
DECIDING = (*READING, "threshold", "calibration", "truncate")
STORED = (*DECIDING, "profile", "workers", "max_new_tokens", "max_total_tokens", "request_timeout")
_ONE_AT_A_TIME = {
    "parameters": (("-p", "--parameter"), "one of them, such as split=paragraph or top_k=3"),
    "prompts": (("--prompt",), "one of them, such as 'query=query: '"),
}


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
            if is_switch or field.default not in (None, 0, "", (), dataclasses.MISSING):
                text += f" (default: {str(field.default).lower() if is_switch else field.default})"
            bare: dict[str, Any] = {"nargs": "?", "const": "true"} if is_switch or field.name == "prefix_cache" else {}
            placeholder = _PLACEHOLDERS.get(type(field.default), "VALUE")
            group.add_argument(
                flag, metavar=placeholder, help=text if field.name in shown else argparse.SUPPRESS, **bare
            )
            if field.name in _ONE_AT_A_TIME:
                names, text = _ONE_AT_A_TIME[field.name]
                text = f"{text}; may be repeated" if field.name in shown else argparse.SUPPRESS
                group.add_argument(*names, action="append", default=[], type=_pair, metavar="NAME=VALUE", help=text)


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError("must be NAME=VALUE, like top_k=3")
    return name, value


def parameter_value(name: str, text: str) -> Any:
    """It is read as it would be in a URL."""
    try:
        return forms.read_value(name, Part(os.fsencode(text)))
    except RequestError:
        raise FatalError(f"The value of the parameter {name} is not text in UTF-8.") from None


def given(parsed: argparse.Namespace) -> dict[str, Any]:
    flags = {name: value for name in FIELDS if (value := getattr(parsed, name)) is not None}
    flags |= settings.checked({name: flags.get(name) for name in _ONE_AT_A_TIME}, lambda name: f"--{name}")
    for flag, pairs in (("--parameter", parsed.parameter), ("--prompt", parsed.prompt)):
        if len(dict(pairs)) < len(pairs):
            raise FatalError(f"A {flag} is given twice.")
    single = {
        "parameters": {name: parameter_value(name, text) for name, text in parsed.parameter},
        "prompts": dict(parsed.prompt),
    }
    return settings.layered(flags, {name: values for name, values in single.items() if values})


def add_no_compare(parser: argparse.ArgumentParser) -> None:
    text = "do not compare the answers with those of the model's own library"
    parser.add_argument("--no-compare", dest="compare", action="store_false", help=text)
