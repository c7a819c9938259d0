"""Label every row of a file. If the command is interrupted, the same command goes on where it stopped."""

import argparse
from pathlib import Path

from safeserve.cli import file_flags, flags
from safeserve.core.errors import FatalError
from safeserve.core.log import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL FILE -o OUT [options]"
    file_flags.add(parser, labelled=False)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT", help="its suffix sets its format")
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="run the model on this Ray cluster, or on the one that auto finds"
    )
    flags.add_settings(parser, flags.DECIDING)


def run(parsed: argparse.Namespace) -> int:
    from safeserve.tools.predict.answers import note_on_cuts  # NumPy would slow every other command's start.
    from safeserve.tools.predict.run import Order, label_file

    done = label_file(Order(parsed.model, flags.given(parsed), file_flags.given(parsed), parsed.output, parsed.ray))
    columns, rows = done.columns, f"{done.written:,} {'row' if done.written == 1 else 'rows'}"
    added = ", ".join(columns) if len(columns) <= 8 else f"{', '.join(columns[:3])} and {len(columns) - 3} more"
    pieces = f", one for each piece of the input's {done.rows:,}" if done.written != done.rows else ""
    print(f"Wrote {rows} to {parsed.output}{pieces}, with the new columns {added}.")
    if done.rows and done.failed == done.rows:
        raise FatalError(f"No row has an answer. The column {columns[-1]} says why.")
    if done.failed:
        log.warning("%s", f"rows without an answer: {done.failed:,}; the column {columns[-1]} says why")
    if done.truncated:
        log.warning("%s", note_on_cuts(done.truncated, done.may_split))
    return 0
