"""Our log: one line per event, on standard error, which every host collects."""

import logging
import sys

log = logging.getLogger("safeserve")


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        return f"safeserve: {level}{' '.join(record.getMessage().split())}"


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_OneLine())
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False
