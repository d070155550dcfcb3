"""The commands and their options."""

import importlib.metadata
import shlex
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from planish import compiler
from planish.cli.arrays import read_arrays, write_arrays
from planish.cli.contenders import RIVALS, find_rivals, start_planish
from planish.cli.made_inputs import make_feed
from planish.cli.models import check_destination, is_engine, local_path
from planish.cli.padding import unused_mask, zero_padding
from planish.cli.syntax import parse_dims, parse_shapes
from planish.cli.terminal import be_verbose, log, progress, say, say_table
from planish.cli.timing import Arrays, Runner, Timing, race
from planish.errors import InputError, PlanishError
from planish.ir.types import STRING, DType
from planish.options import thread_count
from planish.runtime.engine import Engine, Port

# Rounding does not explain a greater relative error, even in half precision.
_DISAGREEMENT = 1e-2
_USE_PYTHON = "Run this model from Python, with planish.compile or planish.load."

app = typer.Typer(
    help="Compile ONNX models into engines of fused machine code, run them and time them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

Model = Annotated[
    str, Argument(metavar="MODEL", help="An ONNX model or a saved engine: a path, or hf://owner/repo[@revision]/path.")
]
Shapes = Annotated[
    list[str] | None,
    Option(metavar="INPUT:AxB,...", help="Fix, free or rename the dimensions of inputs, as in image:1x3xhxw."),
]
Dims = Annotated[
    list[str] | None,
    Option(metavar="NAME:A:B:C,...", help="The least, usual and greatest size of dimensions, as in batch:1:8:64."),
]
Samples = Annotated[
    list[Path] | None, Option(metavar="FILE.npz", help="Real inputs, of the usual sizes. Repeat it for several feeds.")
]
Mask = Annotated[
    str | None, Option(metavar="INPUT", help="The padding mask. Nothing is computed for padding; outputs are 0 there.")
]
Threads = Annotated[int | None, Option(metavar="N", help="By default, as many as this process may use.")]
Target = Annotated[str | None, Option(metavar="NAME", help="Another kind of processor, such as x86-64-v3 or aarch64.")]
Precision = Annotated[str | None, Option(metavar="NAME", help="The arithmetic to use: f32, the default.")]
Tune = Annotated[str | None, Option(metavar="LEVEL", help="off, quick (the default) or full.")]
Verbose = Annotated[
    bool, Option("--verbose", "-v", callback=be_verbose, help="List the stages, and give errors their traceback.")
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
def build(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where the engine goes.")],
    shapes: Shapes = None,
    dims: Dims = None,
    samples: Samples = None,
    ragged: Mask = None,
    threads: Threads = None,
    target: Target = None,
    precision: Precision = None,
    tune: Tune = None,
    verbose: Verbose = False,
) -> None:
    """Compile a model and save the engine.

    Given an engine, save it again with code that suits this processor and release.
    """
    options = _build_options(shapes, dims, samples, ragged=ragged, target=target, precision=precision, tune=tune)
    with progress():
        path = local_path(model)
        check_destination(output, path, samples or ())
        start = time.perf_counter()
        engine = _engine_for(path, threads, options)
        log.info("Saving the engine")
        engine.save(output)
        mask = None if ragged or is_engine(path) else unused_mask(output)
    size, seconds = output.stat().st_size, time.perf_counter() - start
    say(f"Built {output} ({size / 1e6:.1f} MB) in {seconds:.1f} s")
    for role, ports in {"input": engine.inputs, "output": engine.outputs}.items():
        for port in ports:
            _describe(role, port.name, port.dtype, port.shape, _wrapping(port))
    if mask is not None:
        say(f"Hint: --ragged {shlex.quote(mask)} would skip the work on padding in batches of uneven rows.")


@app.command()
def run(
    model: Model,
    input: Annotated[Path, Option("--input", "-i", metavar="FILE.npz", help="An array for each input, by name.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.npz", help="Where the outputs go, by name.")],
    shapes: Shapes = None,
    dims: Dims = None,
    samples: Samples = None,
    ragged: Mask = None,
    threads: Threads = None,
    target: Target = None,
    precision: Precision = None,
    tune: Tune = None,
    verbose: Verbose = False,
) -> None:
    """Run a model or an engine once, and save its outputs."""
    options = _build_options(shapes, dims, samples, ragged=ragged, target=target, precision=precision, tune=tune)
    feed = read_arrays(input)
    with progress():
        path = local_path(model)
        check_destination(output, path, [input, *(samples or ())])
        engine = _engine_for(path, threads, options, feed)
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
    shapes: Shapes = None,
    dims: Dims = None,
    samples: Samples = None,
    ragged: Mask = None,
    threads: Threads = None,
    target: Target = None,
    precision: Precision = None,
    tune: Tune = None,
    verbose: Verbose = False,
) -> None:
    """Time a model or an engine, alone or beside other runtimes.

    The runtimes take turns, each in a process of its own and with equal threads. "ratio" is a runtime's time over
    planish's, and "error" is the relative L2 distance of planish's outputs from its own.

    Without --input, --shapes and --dims also give the sizes of the inputs that are made, even for an engine.
    """
    options = _build_options(shapes, dims, samples, ragged=ragged, target=target, precision=precision, tune=tune)
    rivals, threads = find_rivals(against or ()), thread_count(threads)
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
        feed = _prepare(_engine_for(path, threads, options, feed), saved, feed, sizes)
        starters: dict[str, Callable[[], Runner]] = {"planish": partial(start_planish, saved, threads)}
        starters |= {name: partial(start, theirs, threads) for name, start in rivals.items()}
        timings = race(starters, [feed], rounds)
        zero_padding(saved, feed, [timings[name].outputs for name in rivals])
    say(f"Median of {_counted(rounds, 'round')} on {_counted(threads, 'thread')}")
    for name, array in feed.items():
        _describe("input", name, array.dtype, array.shape)
    _report(timings)


def _build_options(
    shapes: list[str] | None, dims: list[str] | None, samples: list[Path] | None, **choices: str | None
) -> dict[str, Any]:
    """Only those that were given, so that `compile` alone knows the defaults."""
    options: dict[str, Any] = {
        "shapes": parse_shapes(shapes) if shapes else None,
        "dims": parse_dims(dims) if dims else None,
        "samples": [read_arrays(path) for path in samples] if samples else None,
    }
    return {name: value for name, value in (options | choices).items() if value is not None}


def _engine_for(path: Path, threads: int | None, options: Mapping[str, Any], feed: Arrays | None = None) -> Engine:
    """A model is built for the sizes of the feed that it is about to run, unless there are samples."""
    if is_engine(path):
        if options:
            flags = ", ".join(f"--{name}" for name in options)
            raise PlanishError(f"{str(path)!r} is built already, so {flags} cannot change it.", "Build from its model.")
        log.info("Loading the engine")
        return compiler.load(path, threads)
    if feed is None or "samples" in options:
        return compiler.compile(path, threads=threads, **options)
    try:
        return compiler.compile(path, threads=threads, samples=[feed], **options)
    except InputError as error:  # the user gave an input, and knows of no sample
        raise InputError(error.message.removeprefix("in samples[0], "), error.hint) from error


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
