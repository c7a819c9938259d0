"""Our log: one line per event, on standard error, which every host collects."""

import contextlib
import datetime
import json
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

log = logging.getLogger("safeserve")
about_model = ContextVar("about_model", default="")  # Where a process has several models, each line names its own.


# A record's extra `fields` follow its message in either format. Its `keys` repeat a part of the message, for JSON.
class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        model = f"{name}: " if (name := about_model.get()) else ""
        fields = "".join(f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
        return f"safeserve: {level}{model}{' '.join(record.getMessage().split())}{fields}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.datetime.fromtimestamp(record.created, datetime.timezone.utc).isoformat(timespec="milliseconds")
        line = {"time": when, "level": record.levelname.lower(), "message": record.getMessage()}
        line |= {"model": name} if (name := about_model.get()) else {}
        return json.dumps(line | getattr(record, "keys", {}) | getattr(record, "fields", {}))


def log_to_stderr() -> None:
    _log_to(sys.stderr, _OneLine())


@contextlib.contextmanager
def json_log() -> Iterator[None]:
    """Within it, what libraries and child processes write to standard error becomes lines of our log too."""
    real, (reading, writing) = os.dup(2), os.pipe()
    _log_to(os.fdopen(real, "w"), _Json())  # It stays, for the command's last error.
    os.dup2(writing, 2)
    os.close(writing)
    (relay := threading.Thread(target=_relay, args=[reading], daemon=True)).start()
    try:
        yield
    finally:
        os.dup2(real, 2)
        relay.join(1)


def _relay(reading: int) -> None:
    with os.fdopen(reading, errors="replace") as lines:
        for line in filter(None, map(str.rstrip, lines)):
            log.warning("%s", line, extra={"keys": {"stream": "stderr"}})


def _log_to(stream: TextIO, formatter: logging.Formatter) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(formatter)
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False
