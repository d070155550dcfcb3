"""The commands and their options."""

import importlib.metadata
import shlex
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from planish.cli.arrays import read_arrays, write_arrays
from planish.cli.building import Building, Verbose, with_building
from planish.cli.contenders import RIVALS, find_rivals, start_planish
from planish.cli.made_inputs import make_feed
from planish.cli.models import check_destination, is_engine, local_path
from planish.cli.padding import unused_masks, zero_padding
from planish.cli.terminal import log, progress, say, say_table
from planish.cli.timing import Arrays, Runner, Timing, race
from planish.errors import InputError, PlanishError
from planish.ir.types import STRING, DType
from planish.options import thread_count
from planish.runtime.engine import Engine, Port

# Rounding does not explain a greater relative error, even in half precision.
_DISAGREEMENT = 1e-2
_PRODUCTS = ("matmul", "blockmatmul", "conv", "winograd")
_USE_PYTHON = "Run this model from Python, with planish.compile or planish.load."

app = typer.Typer(
    help="Compile ONNX and PyTorch models into engines of fused machine code, run them and time them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

Model = Annotated[
    str,
    Argument(
        metavar="MODEL", help="An .onnx or .pt2 model, or a saved engine: a path, or hf://owner/repo[@revision]/path."
    ),
]


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"planish {importlib.metadata.version('planish')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the release.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """The options do their work through their callbacks."""


@app.command()
@with_building
def build(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where the engine goes.")],
    *,
    building: Building,
) -> None:
    """Compile a model and save the engine.

    Given an engine, save it again with code that suits this processor and release.
    """
    options = building.options()
    with progress(), unused_masks() as masks:
        path = local_path(model)
        check_destination(output, path, building.samples or ())
        start = time.perf_counter()
        engine = building.engine(path, options)
        log.info("Saving the engine")
        engine.save(output)
    size, seconds = output.stat().st_size, time.perf_counter() - start
    say(f"Built {output} ({size / 1e6:.1f} MB) in {seconds:.1f} s")
    for role, ports in {"input": engine.inputs, "output": engine.outputs}.items():
        for port in ports:
            _describe(role, port.name, port.dtype, port.shape, _wrapping(port))
    _report_precision(engine, options.get("precision", "f32") != "f32")
    for mask in masks:
        say(f"Hint: --ragged {shlex.quote(mask)} would skip the work on padding in batches of uneven rows.")


@app.command()
@with_building
def run(
    model: Model,
    input: Annotated[Path, Option("--input", "-i", metavar="FILE.npz", help="An array for each input, by name.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.npz", help="Where the outputs go, by name.")],
    *,
    building: Building,
) -> None:
    """Run a model or an engine once, and save its outputs."""
    options = building.options()
    feed = read_arrays(input)
    with progress():
        path = local_path(model)
        check_destination(output, path, [input, *(building.samples or ())])
        engine = building.engine(path, options, feed)
        needed = [port for port in engine.inputs if port.kind == "sequence" and not port.optional]
        unwritable = [port for port in engine.outputs if port.kind == "sequence" or port.dtype == STRING]
        _refuse("an .npz file cannot hold", needed, unwritable)
        log.info("Running")
        results = engine.run(feed)
        if absent := [name for name, result in results.items() if result is None]:
            raise PlanishError(f"an .npz file cannot hold output {absent[0]!r}, which is absent.", _USE_PYTHON)
        write_arrays(output, results)
    say(f"Wrote {output}")
    for name, array in results.items():
        _describe("output", name, array.dtype, array.shape)


@app.command()
@with_building
def bench(
    model: Model,
    against: Annotated[
        list[str] | None, Option(metavar="RIVAL,...", help=f"Time and compare with: {', '.join(RIVALS)}.")
    ] = None,
    rival_model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="The ONNX model for the rivals, if MODEL is an engine.")
    ] = None,
    input: Annotated[
        Path | None, Option("--input", "-i", metavar="FILE.npz", help="By default, the first sample, or made inputs.")
    ] = None,
    rounds: Annotated[int, Option(metavar="N", min=1, help="How many turns each runtime gets.")] = 7,
    *,
    building: Building,
) -> None:
    """Time a model or an engine, alone or beside other runtimes.

    The runtimes take turns, each in a process of its own and with equal threads. "ratio" is a runtime's time over
    planish's, and "error" is the relative L2 distance of planish's outputs from its own.

    Without --input, --shapes and --dims also give the sizes of the inputs that are made, even for an engine.
    """
    options = building.options()
    rivals, threads = find_rivals(against or ()), thread_count(building.threads)
    feed = read_arrays(input) if input else options.get("samples", [None])[0]
    sizes = options.get("shapes", {}), options.get("dims", {})
    with progress(), tempfile.TemporaryDirectory(prefix="planish-") as folder:
        path, saved = local_path(model), Path(folder, "engine")
        theirs = local_path(rival_model) if rival_model else path
        if rivals and is_engine(theirs):
            raise PlanishError(
                f"{rival_model or model!r} is an engine, and holds no ONNX model for {' and '.join(rivals)} to run.",
                hint="Give the model that it was built from with --model.",
            )
        if feed is None and is_engine(path):
            options = {name: value for name, value in options.items() if name not in ("shapes", "dims")}
        feed = _prepare(building.engine(path, options, feed), saved, feed, sizes)
        starters: dict[str, Callable[[], Runner]] = {
            "planish": partial(start_planish, saved, threads, building.plugin or ())
        }
        starters |= {name: partial(start, theirs, threads) for name, start in rivals.items()}
        timings = race(starters, [feed], rounds)
        zero_padding(saved, feed, [timings[name].outputs for name in rivals])
    say(f"Median of {_counted(rounds, 'round')} on {_counted(threads, 'thread')}")
    for name, array in feed.items():
        _describe("input", name, array.dtype, array.shape)
    _report(timings)


def _prepare(engine: Engine, saved: Path, feed: Arrays | None, sizes: tuple[Any, Any]) -> Arrays:
    """Saves the engine for the process that times it, and gives a feed in the very types that rivals insist on."""
    inputs, outputs = (
        [port for port in ports if _wrapping(port) or port.dtype == STRING] for ports in (engine.inputs, engine.outputs)
    )
    _refuse("bench takes only tensors of numbers, and so not", inputs, outputs)
    log.info("Trying the inputs")
    engine.save(saved)
    tried = make_feed(saved, *sizes) if feed is None else feed
    try:
        engine.run(tried)
    except InputError as error:
        if feed is not None:
            raise
        hint = "Give other sizes with --shapes, or real inputs with --input."
        raise InputError(f"the inputs that were made do not fit: {error.message}", hint) from error
    return {port.name: tried[port.name].astype(port.dtype, order="C") for port in engine.inputs}


def _report_precision(engine: Engine, may_be_lowered: bool) -> None:
    if may_be_lowered or engine.accuracy:
        counts = Counter(step.dtype.name for step in engine.steps if step.name in _PRODUCTS)
        say(f"  products: {', '.join(f'{count} in {name}' for name, count in counts.most_common()) or 'none'}")
    for name, error in engine.accuracy.items():
        say(f"  error of {name} on the samples: {error:.1e}")


def _report(timings: Mapping[str, Timing]) -> None:
    ours = timings["planish"]
    errors = {name: ours.error_from(timing) for name, timing in timings.items() if timing is not ours}
    rows = [["", "time", *["ratio", "error"] * bool(errors)]]
    for name, timing in timings.items():
        compared = [f"{timing.ratio_to(ours):.2f}", f"{errors[name]:.1e}" if name in errors else ""]
        rows.append([name, _duration(timing.seconds), *compared * bool(errors)])
    say("")
    say_table(rows)
    for name, error in errors.items():
        if error > _DISAGREEMENT:
            warnings.warn(f"planish and {name} give different outputs.", stacklevel=1)


def _refuse(reason: str, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
    if listed := [
        f"{role} {port.name!r} ({_wrapping(port)}{_type_text(port.dtype, port.shape)})"
        for role, ports in {"input": inputs, "output": outputs}.items()
        for port in ports
    ]:
        raise PlanishError(f"{reason} {' or '.join(listed)}.", _USE_PYTHON)


def _wrapping(port: Port) -> str:
    return "optional " * port.optional + "sequence of " * (port.kind == "sequence")


def _type_text(dtype: DType, shape: Sequence[int | str]) -> str:
    return f"{'string' if dtype == STRING else dtype.name}[{', '.join(map(str, shape))}]"


def _describe(role: str, name: str, dtype: DType, shape: Sequence[int | str], wrapping: str = "") -> None:
    say(f"  {role:6} {name}: {wrapping}{_type_text(dtype, shape)}")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds >= 1e-3 else 4}f} ms"
