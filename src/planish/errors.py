"""Every failure that a user can cause, warnings, and the log of progress."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from planish.notes import notes

# The long stages announce themselves at the level INFO. The command shows that as its progress.
log = logging.getLogger("planish")


def warn(message: str) -> None:
    """Issue a warning that points at the user's own call, however deep within planish it arises."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "planish":
        frame, level = frame.f_back, level + 1
    notes().warnings.append(message)
    warnings.warn(message, stacklevel=level)


class PlanishError(Exception):
    """Says where and what; `hint` says what to do next."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message, self.hint = message, hint

    def __str__(self) -> str:
        return f"{self.message}\n  {self.hint}" if self.hint else self.message


@contextmanager
def prefixing(place: str, kind: type[PlanishError] = PlanishError) -> Iterator[None]:
    """Put a text that says where in front of the message of an error that arises inside."""
    try:
        yield
    except kind as error:
        raise type(error)(place + error.message, error.hint) from error.__cause__


class ModelError(PlanishError):
    """The model cannot be read, contradicts itself, or contradicts the options it is built with."""


class UnsupportedError(PlanishError):
    """The model or option is valid, but planish cannot compile it."""


class TargetDropped(UnsupportedError):
    """This machine turns out not to run a target's code. The process will not choose that target again."""


class InputError(PlanishError):
    """A feed does not fit the engine."""


class EngineFileError(PlanishError):
    """An engine file cannot be read or written."""


class PluginError(PlanishError):
    """A user-defined operator is missing or misbehaves."""


class AccuracyError(PlanishError):
    """An engine misses the tolerance that it was asked to keep, or on a GPU does not give the CPU's answers."""
