"""The options of a build, and their checks."""

import json
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from planish.errors import PlanishError, UnsupportedError
from planish.system import usable_cores

MOST_THREADS = 1024
_CHOICES = {"precision": ["f32", "bf16", "f16", "int8", "auto"], "tune": ["off", "default", "quick", "full"]}


@dataclass(frozen=True)
class BuildOptions:
    """The keywords of `compile` that say what to build, on whichever machine. An engine file keeps them.

    The front ends check `shapes` and `dims`, since that takes the model.
    """

    shapes: Mapping[str, Sequence[int | str]] | None = None
    dims: Mapping[str, tuple[int, int, int]] | None = None
    ragged: str | None = None
    precision: str = "f32"
    tolerance: float | None = None
    keep_f32: Sequence[str] = ()
    tune: str = "default"
    fallback: bool = True

    def __post_init__(self) -> None:
        for option, choices in _CHOICES.items():
            if (value := getattr(self, option)) not in choices:
                hint = f"The choices are: {', '.join(map(repr, choices))}."
                raise UnsupportedError(f"{option}={value!r} is not supported.", hint)
        tolerance: Any = self.tolerance
        is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
        if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
            raise PlanishError(f"tolerance must be a finite number that is not negative, not {tolerance!r}.")
        patterns: Any = (
            [self.keep_f32] if isinstance(self.keep_f32, str) else () if self.keep_f32 is None else self.keep_f32
        )
        if not isinstance(patterns, list | tuple | set) or not all(isinstance(each, str) for each in patterns):
            raise PlanishError(f"keep_f32 must be a list of patterns for the names of nodes, not {self.keep_f32!r}.")
        object.__setattr__(self, "keep_f32", tuple(sorted(patterns)))
        object.__setattr__(self, "tolerance", None if tolerance is None else float(tolerance))
        object.__setattr__(self, "fallback", bool(self.fallback))

    def times_kernels(self, kind: str) -> bool:
        """Whether built-in kernels are timed on a kind of device. No rule knows a GPU's speeds, which "auto" needs."""
        return self.tune in ("quick", "full") or (self.tune == "default" and self.precision == "auto" and kind != "cpu")

    def as_json(self) -> dict[str, Any]:
        """Keywords that make equal options, in JSON's own types."""

        def plain(item: Any) -> Any:
            return dict(item) if isinstance(item, Mapping) else list(item) if isinstance(item, Sequence) else int(item)

        keywords: dict[str, Any] = json.loads(json.dumps(vars(self), default=plain))
        return keywords


def thread_count(threads: int | None) -> int:
    if threads is None:
        return min(usable_cores(), MOST_THREADS)
    if not isinstance(threads, numbers.Integral) or not 1 <= threads <= MOST_THREADS:
        raise threads_error(threads)
    return int(threads)


def threads_error(threads: object) -> PlanishError:
    return PlanishError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}.")


def without(keywords: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in names}
