"""All that the command prints: results on stdout; progress, warnings and errors on stderr."""

import json
import logging
import sys
import traceback
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from planish.errors import PlanishError, log


def printable(text: str) -> str:
    """Escape control characters. Names come from models, and a terminal would obey those."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def say(line: str) -> None:
    print(printable(line))


def say_table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> None:
    """Print columns set right, except those numbered in `left`. Nothing is cut to fit, so a pipe gets it all."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        cells = (cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        say("   ".join(cells).rstrip())


def say_json(report: Any) -> None:
    """Print JSON in plain ASCII, with null for the numbers that it does not have."""
    finite = json.loads(json.dumps(report), parse_constant=lambda _: None)
    print(json.dumps(finite, indent=2))


def be_verbose(wanted: bool) -> None:
    if wanted:
        log.setLevel(logging.DEBUG)


def is_verbose() -> bool:
    return log.level == logging.DEBUG


def _complain(text: str) -> None:
    print(*map(printable, text.rstrip().split("\n")), sep="\n", file=sys.stderr)


def _explained(error: Exception) -> str:
    if isinstance(error, PlanishError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory."
    return f"{type(error).__name__}: {error}\n  This is a fault in planish. Please report it, with --verbose."


@contextmanager
def reporting() -> Iterator[None]:
    """Make one line of a warning, and one message and the exit status 1 of an error."""
    level = log.level
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {' '.join(str(message).split())}")
            yield
    except Exception as error:
        if is_verbose():
            _complain(traceback.format_exc())
        _complain(f"error: {_explained(error)}")
        raise SystemExit(1) from None
    finally:
        log.setLevel(level)


class _Stages(logging.Handler):
    def __init__(self, display: Progress) -> None:
        super().__init__(logging.INFO)
        self._display, self._task = display, display.add_task("")

    def emit(self, record: logging.LogRecord) -> None:
        if is_verbose():
            _complain(record.getMessage())
        self._display.update(self._task, description=printable(record.getMessage()), refresh=True)


@contextmanager
def progress() -> Iterator[None]:
    """Show the stage last logged on a terminal, in a line that vanishes at the end."""
    display = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,  # rarely, since benchmarks run beneath it
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
    log.addHandler(stages := _Stages(display))
    try:
        if not display.disable:
            display.start()
        yield
    finally:
        log.removeHandler(stages)
        if not display.disable:
            display.stop()
