"""Parses the command line, and turns a StartError into one line and an exit code."""

import argparse
import sys

from safeserve import __version__
from safeserve.cli import check, deploy, doctor, explain, loadtest, package, push, serve, teardown
from safeserve.core.errors import StartError
from safeserve.core.log import log, log_to_stderr


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="safeserve", description="Serve a SetFit or transformers text model.")
    parser.add_argument("--version", action="version", version=f"safeserve {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in (serve, check, doctor, explain, package, push, deploy, teardown, loadtest):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    parsed = parser.parse_args(arguments)
    if "run" not in parsed:
        parser.print_help(sys.stderr)
        return 2
    log_to_stderr()
    try:
        return parsed.run(parsed)
    except StartError as error:
        log.error("%s", error)
        return 1
    except KeyboardInterrupt:
        return 130
