"""Label every row of a file. If the command is interrupted, the same command goes on where it stopped."""

import argparse
import os
from pathlib import Path

from safeserve.cli import file_flags, flags
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.wire.formats import forms
from safeserve.wire.message import Part


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL FILE -o OUT [options]"
    file_flags.add(parser, labelled=False)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT", help="its suffix sets its format")
    text = "a request's parameter, such as top_k=3 or attributions=true; may be repeated"
    parser.add_argument("-p", "--parameter", action="append", default=[], type=_pair, metavar="NAME=VALUE", help=text)
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="run the model on this Ray cluster, or on the one that auto finds"
    )
    flags.add_settings(parser, flags.DECIDING)


def run(parsed: argparse.Namespace) -> int:
    from safeserve.tools.predict.run import Order, label_file  # NumPy would slow every other command's start.

    parameters = {name: forms.read_value(name, Part(os.fsencode(value))) for name, value in parsed.parameter}
    if len(parameters) < len(parsed.parameter):
        raise FatalError("A --parameter is given twice.")
    order = Order(parsed.model, flags.given(parsed), parameters, file_flags.given(parsed), parsed.output, parsed.ray)
    rows, failed, columns = label_file(order)
    added = ", ".join(columns) if len(columns) <= 8 else f"{', '.join(columns[:3])} and {len(columns) - 3} more"
    print(f"Wrote {rows:,} {'row' if rows == 1 else 'rows'} to {parsed.output}, with the new columns {added}.")
    if rows and failed == rows:
        raise FatalError(f"No row has an answer. The column {columns[-1]} says why.")
    if failed:
        log.warning("%s", f"rows without an answer: {failed:,}; the column {columns[-1]} says why")
    return 0


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError("must be like top_k=3")
    return name, value
