"""Checking an engine's results against an oracle's, and finding the node at which they begin to differ."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from planish.engine import Engine
from planish.numerics import Difference
from planish.verify.made_inputs import InputMaker
from planish.verify.report import Divergence, Outcome, Report, Reproduction

__all__ = ["Difference", "Divergence", "Outcome", "Report", "Reproduction", "check"]


def check(
    engine: Engine,
    model: Any = None,
    feeds: Sequence[Mapping[str, Any]] = (),
    *,
    against: str = "reference",
    tolerance: float | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, tuple[int, int, int]] | None = None,
    timing_cache: str | os.PathLike[str] | None = None,
    cache: bool = True,
) -> Report:
    """Run feeds on an engine and on an oracle, and compare the results. The engine's state is left as it is.

    model: what the engine was built from: an ONNX model or a .pt2 file. Without it, the engine's own graph is run.
    feeds: by default one is made, whose sizes `shapes` and `dims` can set.
    against: "reference" (plain NumPy), "onnxruntime" or "torch".
    tolerance: the relative L2 error that each output may have. By default it suits the engine's precision.
    timing_cache, cache: as for `compile`, for the builds that look for a fault.
    """
    from planish.verify.comparison import Comparison  # the whole compiler, which the other commands can do without

    comparison = Comparison(engine, model, against, tolerance, timing_cache, cache)
    outcomes = comparison.outcomes(feeds, InputMaker(engine, model, shapes or {}, dims or {}))
    return Report(against, comparison.standard.tolerance, outcomes, comparison)
