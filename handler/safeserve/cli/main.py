"""Parses the command line, and turns a FatalError into one line and an exit code."""

import argparse
import contextlib
import errno
import importlib
import io
import os
import select
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from safeserve import __version__
from safeserve.core import imports
from safeserve.core.errors import FatalError
from safeserve.core.log import log, log_to_stderr

_COMMANDS = (
    *("serve", "predict", "eval", "calibrate", "check", "doctor", "explain", "package", "properties"),
    *("push", "versions", "deploy", "teardown", "loadtest"),
)


class _Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="safeserve", description="Serve a SetFit or transformers text model.")
    parser.add_argument("--version", action="version", version=f"safeserve {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    arguments = sys.argv[1:] if arguments is None else arguments
    named = [name for name in _COMMANDS if [name] == arguments[:1]]  # The others' imports would slow its start.
    for name in named or _COMMANDS:
        with imports.quickly():
            command = importlib.import_module(f"safeserve.cli.{name}")
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    parsed, left_over = parser.parse_known_args(arguments)
    if left_over and "models" in parsed and not any(each.startswith("-") for each in left_over):
        parsed.models += left_over  # argparse takes only the first run of them, where flags stand between.
    elif left_over:
        parser.error(f"unrecognized arguments: {' '.join(left_over)}")
    if "run" not in parsed:
        parser.print_help(sys.stderr)
        return 2
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A report may quote a log that the terminal's charset cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _unwinding_on_signals():
            code = parsed.run(parsed)
        print(end="", flush=True)  # A closed pipe fails here, and not at exit, where nothing can catch it.
        return code
    except FatalError as error:
        log.error("%s", error)
        return 1
    except KeyboardInterrupt as interrupt:
        return 128 + getattr(interrupt, "number", signal.SIGINT)
    except OSError as error:
        if not isinstance(error, BrokenPipeError) or not _reader_left():
            log.error("%s", _explained(error))
            return 1
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        return 141  # What a shell reports for SIGPIPE.


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP end a command as Ctrl-C does, so that it removes its copies and undoes what it has begun."""

    def interrupt(number: int, _: object) -> None:
        raise _Signalled(number)

    with contextlib.ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL and threading.current_thread() is threading.main_thread():
                restore.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def _explained(error: OSError) -> str:
    """Such an error is the machine's and not ours, so a traceback would help nobody."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return str(error)
    in_tmpdir = Path(error.filename2 or error.filename or tempfile.gettempdir()).is_relative_to(tempfile.gettempdir())
    return f"{error}. Free some space{', or point TMPDIR at a larger disk' if in_tmpdir else ' there'}."


def _reader_left() -> bool:
    """Tells `safeserve ... | head` from a broken socket, which raises the same error."""
    output = select.poll()
    output.register(sys.stdout, select.POLLERR | select.POLLHUP)
    return bool(output.poll(0))
