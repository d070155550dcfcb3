"""`compile` and `load`. Only a build imports the compiler itself, which is all behind `building`."""

import gc
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from planish.backends.choosing import device_for_stored, find_device, find_devices
from planish.backends.device import Device
from planish.engine import Engine
from planish.errors import PlanishError, UnsupportedError, warn
from planish.ir.dims import TooManyTerms
from planish.options import BuildOptions, thread_count
from planish.runtime.executable import Executable
from planish.serialization.engine_file import EngineFile, release
from planish.serialization.storing import Draft
from planish.system import trim_heap

# Weights of so many bytes are worth a garbage collection.
_LARGE_BYTES = 1 << 25


@contextmanager
def _within_limits() -> Iterator[None]:
    """What a model or a file is too large for can show at any stage."""
    try:
        yield
    except MemoryError:
        raise PlanishError("there is not enough memory to build or load this engine.") from None
    except RecursionError:
        raise UnsupportedError("the model is nested too deeply to be compiled.") from None
    except TooManyTerms as error:
        raise UnsupportedError(f"{error}.", hint="Fix some of the inputs' sizes in shapes=.") from None


def compile(
    model: Any,
    *,
    samples: Sequence[Any] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, tuple[int, int, int]] | None = None,
    ragged: str | None = None,
    precision: str = "f32",
    tolerance: float | None = None,
    keep_f32: Sequence[str] = (),
    device: str = "cpu",
    target: str | Sequence[str] | None = None,
    threads: int | None = None,
    tune: str = "quick",
    timing_cache: str | os.PathLike[str] | None = None,
    fallback: bool = True,
) -> Engine:
    """Compile a model into an engine for inputs of any size.

    model: an .onnx or .pt2 file's path, a ModelProto or its bytes, an ExportedProgram, or a module with samples.
    samples: real feeds (for PyTorch, also tuples of arguments): the usual sizes, and the data to check accuracy on.
    shapes: fixes, frees or renames an input's dimensions, as in {"x": (1, 3, "h", "w")}.
    dims: the least, usual and greatest value of a named dimension, as in {"batch": (1, 8, 64)}.
    ragged: the input that masks a batch's padding. Nothing is computed for padding, and outputs are zero there.
    precision: "f32" lowers nothing; "bf16", "f16" or "int8"; "auto" takes the fastest mix within the tolerance.
    tolerance: the relative L2 error that each output may have on the samples. For "auto" it is 1e-2 by default.
    keep_f32: patterns for the names of nodes whose precision is never lowered.
    device: "cpu", "cuda" or, say, "cuda:1".
    target: a kind of processor other than this one, or a list of kinds, of which `load` takes the best that fits.
    threads: by default, as many as the affinity mask and the control group's quota allow.
    tune: "off" goes by rules, "quick" measures for some seconds, and "full" tries everything.
    timing_cache: the file that keeps the measurements, in place of the one in the cache folder.
    fallback: whether an operator of PyTorch that has no converter may run in PyTorch.
    """
    from planish.building import build_model

    options = BuildOptions(shapes, dims, ragged, precision, tolerance, keep_f32, tune, fallback)
    if not isinstance(timing_cache, str | os.PathLike | None):
        raise PlanishError(f"timing_cache must be a path, not {timing_cache!r}.")
    devices, draft = find_devices(device, target, thread_count(threads)), Draft(options)
    with _within_limits():
        engine = start(draft, devices[0], build_model(model, samples, devices, draft, timing_cache))
    _sweep(draft)
    return engine


def start(draft: Draft, device: Device, executable: Executable) -> Engine:
    """Make an engine of one of a draft's executables."""
    runner = device.start(executable) if device.runs_here else None
    # Of a file with targets of both kinds, `load` takes the CPU's. A pickle stays on the kind that it ran on.
    unpickle = partial(_unpickle, device="cuda") if runner and device.kind == "cuda" else _unpickle
    return Engine(executable, device, runner, draft.finish(executable, runner), _complete, unpickle)


def _sweep(draft: Draft) -> None:
    """Free the plain weights now. A graph's nodes and values refer to each other, so they wait for the collector."""
    if draft.close() >= _LARGE_BYTES:
        gc.collect()
        trim_heap()


def load(
    path: str | os.PathLike[str], threads: int | None = None, device: str | None = None, rebuild: bool = False
) -> Engine:
    """Open a saved engine. If its code is for another processor or release, it is rebuilt, with a warning.

    The stored code is run as it is, so load only files that you would run as programs. `rebuild=True` ignores it.
    """
    with _within_limits():
        return _open(EngineFile.open(path), thread_count(threads), device, rebuild)


def _open(file: EngineFile, threads: int, device: str | None, rebuild: bool) -> Engine:
    machine, usable = device_for_stored(file.targets, device, threads)
    is_current = not rebuild and file.release == release()
    draft = Draft(file.options, file, keeps_code=is_current)
    if usable and is_current and usable not in file.unbuilt:
        return start(draft, machine, draft.executable(usable))
    if not rebuild:
        built = " and ".join(repr(target) for target in file.targets if target not in file.unbuilt)
        reason = "by another release of planish" if usable and not is_current else f"for {built}"
        warn(f"this engine was built {reason}, so it is being rebuilt. Save it to load it faster.")
    from planish import building

    engine = start(draft, machine, building.rebuild(draft, usable, machine, first=True))
    _sweep(draft)
    return engine


def _complete(file: EngineFile) -> EngineFile:
    """Build the targets that a rebuild has left without code. Only a save pays for them, and none can prevent it."""
    from planish.building import rebuild

    for target in file.unbuilt:
        try:
            with _within_limits():
                rebuild(draft := Draft(file.options, file), target, find_device("cpu", target, thread_count(None)))
                file = draft.finish()
            _sweep(draft)
        except Exception as error:  # whatever it is, the engine's state must not be lost over it
            warn(f"the engine is saved without code for {target!r}, which will be built where it is loaded: {error}")
    return file


def _unpickle(contents: bytes, device: str | None = None) -> Engine:
    """Pickles name this function, so it stays where it is."""
    with _within_limits():
        file = EngineFile.in_zip(io.BytesIO(contents), "the pickled engine")
        return _open(file, thread_count(None), device, False)
