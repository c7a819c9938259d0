"""The arguments of the commands that read a file of rows."""

import argparse
from pathlib import Path

from safeserve.cli import flags
from safeserve.tools.predict.texts import FileOptions
from safeserve.tools.tables.formats import SUFFIXES
from safeserve.tools.tables.table import Reading


def add(parser: argparse.ArgumentParser, labelled: bool, model_help: str = flags.MODEL_HELP) -> None:
    parser.add_argument("model", metavar="MODEL", help=model_help)
    parser.add_argument("file", type=Path, metavar="FILE", help=f"a {SUFFIXES} file; text may be gzipped")
    group = parser.add_argument_group("reading the file")
    group.add_argument("--text-column", metavar="NAME", help="the texts (default: text or inputs; or question)")
    group.add_argument("--pair-column", metavar="NAME", help="the second texts (default: text_pair; or context)")
    if labelled:
        group.add_argument(
            "--label-column", metavar="NAME", help="the true labels (default: label, category or the like)"
        )
    group.add_argument(
        "--encoding", default="utf-8", metavar="NAME", help="such as cp1252, for a file without a byte-order mark"
    )
    group.add_argument("--sheet", metavar="NAME", help="of a workbook, if several have texts")
    group.add_argument("--delimiter", type=_character, metavar="C", help="if it is not a comma, semicolon, tab or bar")
    text = 'whether " encloses a cell, or is a character like any other (default: it encloses, unless that is in doubt)'
    group.add_argument("--quotes", action=argparse.BooleanOptionalAction, help=text)


def given(parsed: argparse.Namespace) -> FileOptions:
    reading = Reading(
        parsed.encoding, parsed.delimiter, parsed.quotes is not False, parsed.quotes is True, parsed.sheet
    )
    return FileOptions(parsed.file, reading, parsed.text_column, parsed.pair_column)


def _character(text: str) -> str:
    character = "\t" if text in ("tab", "\\t") else text
    if len(character) != 1 or character in ' "\r\n':
        raise argparse.ArgumentTypeError("must be tab, or one character other than a space or a quote")
    return character
