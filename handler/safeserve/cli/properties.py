"""Print the config.properties that suits safeserve's archives on plain TorchServe."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s > config.properties"


def run(_: argparse.Namespace) -> int:
    print(Path(__file__).with_name("config.properties").read_text(encoding="utf-8"), end="")
    return 0
