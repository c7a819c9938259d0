"""Progress while the ladder is climbed, and its table at the end."""

import sys
import time

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from safeserve.core.log import log
from safeserve.supervisor.supervisor import Status

_EVERY = 15.0


class Progress:
    """Plain lines, so that it reads the same in a terminal and in a container's log."""

    def __init__(self) -> None:
        self._activity: str | None = None
        self._since = self._said_at = time.monotonic()

    def __call__(self, status: Status) -> None:
        activity = (
            "loading the model" if status["task"] is None else status["trying"] and f"working on {status['trying']}"
        )
        now = time.monotonic()
        if activity != self._activity:
            self._activity, self._since, self._said_at = activity, now, now
        elif activity and now - self._said_at >= _EVERY:
            self._said_at = now
            log.info("still %s (%.0f s)", activity, now - self._since)


def print_ladder(status: Status, to_stderr: bool = False) -> None:
    terminal = (sys.stderr if to_stderr else sys.stdout).isatty()
    console = Console(stderr=to_stderr, width=None if terminal else 120, markup=False, highlight=False, emoji=False)
    table = Table("Mode", "Outcome", "Speed-up", "Cause and remedy", box=box.SIMPLE_HEAD)
    table.columns[0].overflow = table.columns[3].overflow = "fold"
    attempts = {attempt["mode"]: attempt for attempt in status["attempts"]}
    for mode in status["ladder"]:
        if (attempt := attempts.get(mode)) is None:
            table.add_row(mode, "not needed", style="dim")
            continue
        outcome = Text(attempt["outcome"] + " (cached)" * attempt["cached"], "red" if attempt["cause"] else "green")
        speedup = f"{attempt['speedup']:.2f}x" if attempt["speedup"] else ""
        table.add_row(mode, outcome, speedup, "\n".join(filter(None, (attempt["cause"], attempt["remedy"]))))
    console.print(table)
    if budgets := status["budgets"]:
        size = f"up to {budgets['max_total_tokens']:,} tokens"
    else:
        size = f"{len(status['labels'])} labels, up to {status['max_tokens']:,} tokens"
    summary = (
        f"{status['task']}, {size}: {status['mode']} on {status['device']}, {status['precision']}, {status['layout']}"
    )
    console.print(summary, soft_wrap=True)


def print_stack(stack: dict[str, object]) -> None:
    width = max(map(len, stack))
    for name, value in stack.items():
        if value or name in ("gpu", "triton", "cc", "cxx", "python_headers"):
            shown = " ".join(value) if isinstance(value, list | tuple) else "yes" if value is True else value or "none"
            print(f"  {name:{width}}  {shown}")
