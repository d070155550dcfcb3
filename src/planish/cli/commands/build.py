"""`planish build`: a model becomes an engine file."""

import shlex
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Option

from planish.cli.arrays import files_of
from planish.cli.building import Building, open_engine
from planish.cli.commands.arguments import Model
from planish.cli.models import check_destination, local_path
from planish.cli.padding import unused_mask
from planish.cli.ports import say_accuracy, say_ports
from planish.cli.terminal import log, progress, say
from planish.runtime.engine import Engine

_PRODUCTS = ("matmul", "blockmatmul", "conv", "thin", "winograd")


def build(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where the engine goes.")],
    *,
    building: Building,
) -> None:
    """Compile a model and save the engine.

    Given an engine, save it again with code that suits this processor and release.
    """
    with progress():
        path = local_path(model)
        options = building.options(path)
        check_destination(output, path, files_of(building.samples))
        start = time.perf_counter()
        engine = open_engine(path, options)
        log.info("Saving the engine")
        engine.save(output)
        size, seconds = output.stat().st_size, time.perf_counter() - start
        mask = unused_mask(path, options, engine.inputs)
    say(f"Built {output} ({size / 1e6:.1f} MB) in {seconds:.1f} s")
    say_ports(engine.inputs, engine.outputs)
    _report_precision(engine, options.get("precision", "f32") != "f32")
    if mask:
        say(f"Hint: --ragged {shlex.quote(mask)} would skip the work on padding in batches of uneven rows.")


def _report_precision(engine: Engine, may_be_lowered: bool) -> None:
    if may_be_lowered or engine.accuracy:
        counts = Counter(step.dtype.name for step in engine.steps if step.name in _PRODUCTS)
        say(f"  products: {', '.join(f'{count} in {name}' for name, count in counts.most_common()) or 'none'}")
    say_accuracy(engine.accuracy)
