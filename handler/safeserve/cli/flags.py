"""A flag for every setting."""

import argparse

from safeserve.core.settings import FIELDS

MODEL_HELP = "a model folder, a .mar or .tar.gz, or a Hugging Face Hub id"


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
