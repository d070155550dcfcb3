"""What a build meets on its way that its engine does not show, but that the cache has to know."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Notes:
    warnings: list[str] = field(default_factory=list)  # to be given again whenever the engine is reused
    is_reusable: bool = True


_taken: ContextVar[Notes] = ContextVar("notes")


def notes() -> Notes:
    return _taken.get(Notes())


@contextmanager
def taking_notes() -> Iterator[Notes]:
    token = _taken.set(Notes())
    try:
        yield notes()
    finally:
        _taken.reset(token)


def note_users_code() -> None:
    """Say that the engine depends on a user's function. No digest can cover all that one may read."""
    notes().is_reusable = False
