"""Our log: one line per event, on standard error, which every host collects."""

import logging
import sys
from contextvars import ContextVar

log = logging.getLogger("safeserve")
about_model = ContextVar("about_model", default="")  # Where a process has several models, each line names its own.


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        model = f"{name}: " if (name := about_model.get()) else ""
        return f"safeserve: {level}{model}{' '.join(record.getMessage().split())}"


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_OneLine())
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False
