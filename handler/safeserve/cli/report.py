"""Progress while the ladder is climbed, and its table at the end."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from safeserve.core.log import log
from safeserve.supervisor.supervisor import Status
from safeserve.tools.diagnosis.doctor import Checkup

_EVERY = 15.0


class StartReporter:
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


class ServerProgress(StartReporter):
    """Also prints the ladder whenever it has settled anew."""

    _shown: list[tuple[str, str]] | None = None

    def __call__(self, status: Status) -> None:
        super().__call__(status)
        outcomes = [(attempt["mode"], attempt["outcome"]) for attempt in status["attempts"]]
        if status["settled"] and outcomes != self._shown:
            self._shown = outcomes
            print_ladder(status, to_stderr=True)


def _console(to_stderr: bool = False) -> Console:
    terminal = (sys.stderr if to_stderr else sys.stdout).isatty()
    return Console(stderr=to_stderr, width=None if terminal else 120, markup=False, highlight=False, emoji=False)


def print_checkup(checkup: Checkup, paste: list[str]) -> None:
    table, reasons = Table(f"Mode on {checkup.device}", "Verdict", box=box.SIMPLE_HEAD), dict[str, list[str]]()
    for each in checkup.verdicts:
        good, bad = ("works", "fails") if each.ran else ("should work", "cannot work")
        verdict = good if each.works else bad
        if each.repair:
            verdict += f" with {each.repair}"
        table.add_row(each.mode, Text(verdict, "green" if each.works else "red"))
        if each.failure:
            reasons.setdefault(str(each.failure), []).append(each.mode)
    _console().print(table)
    for reason, names in reasons.items():
        print(f"{', '.join(names)}: {reason}\n")
    for warning in checkup.warnings:
        print(f"Warning: {warning}\n")
    if paste:
        print("To paste:", *paste, sep="\n  ")


def print_ladder(status: Status, to_stderr: bool = False) -> None:
    console = _console(to_stderr)
    table = Table("Mode", "Outcome", "Speed-up", "Cause and remedy", box=box.SIMPLE_HEAD)
    table.columns[0].overflow = table.columns[3].overflow = "fold"
    attempts = {attempt["mode"]: attempt for attempt in status["attempts"]}
    for mode in status["ladder"]:
        if (attempt := attempts.get(mode)) is None:
            table.add_row(mode, "not needed", style="dim")
            continue
        cached = " (cached)" if attempt["cached"] else ""
        outcome = Text(attempt["outcome"] + cached, "red" if attempt["cause"] else "green")
        speedup = f"{attempt['speedup']:.2f}x" if attempt["speedup"] else ""
        table.add_row(
            mode, outcome, speedup, "\n".join(filter(None, (attempt["cause"], attempt["remedy"], attempt["repair"])))
        )
    console.print(table)
    if budgets := status["budgets"]:
        size = f"up to {budgets['max_total_tokens']:,} tokens"
    else:
        counts = {"labels": len(status["labels"]), "dimensions": status["dimensions"]}
        size = "".join(f"{count} {name}, " for name, count in counts.items() if count)
        size += f"up to {status['max_tokens']:,} tokens"
    summary = (
        f"{status['task']}, {size}: {status['mode']} on {status['device']}, {status['precision']}, {status['layout']}"
    )
    console.print(summary, soft_wrap=True)


def print_stack(stack: dict[str, Any]) -> None:
    width = max(map(len, stack))
    for name, value in stack.items():
        if isinstance(value, dict):
            value = [f"{path} ({version})" for path, version in value.items()]
        if name != "ptxas_variable" and (value or name in ("torch", "gpu", "triton", "cc", "cxx", "python_headers")):
            shown = " ".join(value) if isinstance(value, list | tuple) else "yes" if value is True else value or "none"
            print(f"  {name:{width}}  {shown}")


def print_section(title: str, text: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    console = _console()
    console.print(Text(_printable(title), "bold"), soft_wrap=True)
    if text:
        console.print(text + "\n")
    if rows:
        table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*map(_printable, row))
        console.print(table)


def _printable(text: str) -> str:
    """A user's text must not reach the terminal as an escape sequence."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
