"""Figures as they are printed."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds >= 1e-3 else 4}f} ms"


def size_text(size: int | None) -> str:
    if size is None:
        return "unknown"
    unit, scale = next((pair for pair in [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)] if size >= pair[1]), ("", 0))
    return f"{size / scale:.1f} {unit}" if unit else f"{size} B"


def some_of(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
