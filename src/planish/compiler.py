"""`compile` and `load`. Only a build imports the compiler itself, which is all behind `building`."""

import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from planish.backends.choosing import device_for_stored, find_device, find_devices
from planish.backends.device import Device
from planish.cache.digests import fingerprint, release
from planish.cache.members import Member
from planish.cache.store import MAPPED_BYTES, Cache
from planish.engine import Engine
from planish.errors import EngineFileError, PlanishError, TargetDropped, UnsupportedError, warn
from planish.frontends.models import is_pytorch
from planish.frontends.sources import Source, identity_of_path
from planish.interface.calls import host_array
from planish.ir.dims import TooManyTerms
from planish.options import BuildOptions, thread_count
from planish.reuse import built_once
from planish.serialization.engine_file import EngineFile
from planish.serialization.storing import Draft
from planish.system import SYSTEM

P = ParamSpec("P")
T = TypeVar("T")

NO_MEMORY = "there is not enough memory to build or load this engine."


@contextmanager
def within_limits() -> Iterator[None]:
    """What a model or a file is too large for can show at any stage."""
    try:
        yield
    except MemoryError:
        raise PlanishError(NO_MEMORY) from None
    except RecursionError:
        raise UnsupportedError("the model is nested too deeply to be compiled.") from None
    except TooManyTerms as error:
        raise UnsupportedError(f"{error}.", hint="Fix some of the inputs' sizes in shapes=.") from None


def falling_back(door: Callable[P, T]) -> Callable[P, T]:
    """Let a function that chooses a target start over if that one is dropped, which shows only when its code starts."""

    @wraps(door)
    def patient(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return door(*arguments, **keywords)
        except TargetDropped as error:
            warn(error.message)
        return door(*arguments, **keywords)

    return patient


@falling_back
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
    tune: str = "default",
    timing_cache: str | os.PathLike[str] | None = None,
    fallback: bool = True,
    cache: bool = True,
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
    tune: by default, only what no rule can know is timed. "quick" and "full" time kernels too, and "off" nothing.
    timing_cache: the file that keeps the measurements, in place of the one in the cache folder.
    fallback: whether an operator of PyTorch that has no converter may run in PyTorch.
    cache: whether the cache folder is read and written. Weights are written there only if they came from a file.
    """
    options = BuildOptions(shapes, dims, ragged, precision, tolerance, keep_f32, tune, fallback)
    if not isinstance(timing_cache, str | os.PathLike | None):
        raise PlanishError(f"timing_cache must be a path, not {timing_cache!r}.")
    devices, found = find_devices(device, target, thread_count(threads)), Cache.find(cache)
    source = None if is_pytorch(model) else Source.of(model, found.folder if found else None)

    def build() -> EngineFile:
        from planish.building import build_model

        file = build_model(source or model, samples, devices, options, timing_cache, found)
        return file.packed_for(devices[0].target_name)

    def recipe() -> object:
        is_timed = options.times_kernels(devices[0].kind)
        # Unless the precision is lowered, samples only tell the usual sizes.
        seen = fingerprint(samples, elements=options.precision != "f32" or is_timed)
        # Timings choose the kernels. A build that makes their file, or adds to it, is not kept.
        status = os.stat(os.path.expanduser(timing_cache)) if timing_cache and is_timed else None
        timings = status and (status.st_ino, status.st_size, status.st_mtime_ns)
        given = source.identity() if source else identity_of_path(model)
        return given, seen, options, timings, [described(each, options) for each in devices]

    with within_limits():
        file = built_once(found, recipe, build, source.data if source else None)
    return start(file, devices[0], devices[0].target_name, found)


def described(device: Device, options: BuildOptions) -> tuple[str, str]:
    """Say all about a device that a build depends on. Only timings and checks know the very processor."""
    is_particular = options.times_kernels(device.kind) or device.needs_crosscheck
    return device.target_name, device.identity if is_particular else ""


def start(file: EngineFile, device: Device, target: str, cache: Cache | None = None) -> Engine:
    """Make an engine of a file that is packed for a target, and whose members are all at hand."""
    with within_limits():
        executable, runner = file.executable(target), None
        if device.runs_here:
            names = file.packed_members(executable)
            runner = device.start(executable, [file.member(name).read() for name in names])
            if device.kind != "cpu":  # so that the host need not keep a copy
                held = {
                    name: Member(file.member(name).size, partial(host_array, x))
                    for name, x in zip(names, runner.weights)
                }
                file = EngineFile({**file.members, **held})
    # Of a file with targets of both kinds, `load` takes the CPU's. A pickle stays on the kind that it ran on.
    unpickle = partial(_unpickle, device="cuda") if runner and device.kind == "cuda" else _unpickle
    return Engine(executable, device, runner, file, partial(_complete, cache), unpickle)


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    device: str | None = None,
    rebuild: bool = False,
    cache: bool = True,
) -> Engine:
    """Open a saved engine. If its code is for another processor, system or release, it is rebuilt, with a warning.

    The stored code is run as it is, so load only files that you would run as programs. `rebuild=True` ignores it.
    The weights are mapped from a copy in the cache, which processes share. With `cache=False` they are read.
    """
    with within_limits():
        if (file := EngineFile.open(path)).attachments:
            hint = "Open it with planish.generation.load, or with the command `planish generate`."
            raise EngineFileError(f"{os.fspath(path)!r} is a generator.", hint)
        return open_file(file, threads, device, rebuild, cache)


@falling_back
def open_file(file: EngineFile, threads: int | None, device: str | None, rebuild: bool, caches: bool) -> Engine:
    """Make an engine of a saved file, with the options of `load`."""
    machine, usable = device_for_stored(file.targets, device, thread_count(threads))
    cache = Cache.find(caches)
    is_current = not rebuild and (file.release, file.system) == (release(), SYSTEM)
    if usable and is_current and usable not in file.unbuilt:
        shared = cache if file.member_bytes >= MAPPED_BYTES else None
        return start(
            built_once(shared, lambda: (file.identity(), usable), partial(file.packed_for, usable)),
            machine,
            usable,
            cache,
        )
    if not rebuild:
        built = " and ".join(repr(target) for target in file.targets if target not in file.unbuilt)
        reason = "by another release of planish" if usable and not is_current else f"for {built}"
        reason = reason if file.system == SYSTEM else f"on {file.system}"
        warn(f"this engine was built {reason}, so it is being rebuilt. Save it to load it faster.")

    def build() -> EngineFile:
        from planish import building

        draft = Draft(file.options, file, keeps_code=is_current)
        return building.rebuild(draft, usable, machine, cache, first=True).packed_for(machine.target_name)

    def recipe() -> object:
        return file.identity(), usable, is_current, described(machine, file.options)

    return start(built_once(cache, recipe, build), machine, machine.target_name, cache)


def _complete(cache: Cache | None, file: EngineFile) -> EngineFile:
    """Build the targets that a rebuild has left without code. Only a save pays for them, and none can prevent it."""
    from planish.building import rebuild

    for target in file.unbuilt:
        try:
            with within_limits():
                device = find_device("cpu", target, thread_count(None))
                file = rebuild(Draft(file.options, file), target, device, cache)
        except Exception as error:  # whatever it is, the engine's state must not be lost over it
            warn(f"the engine is saved without code for {target!r}, which will be built where it is loaded: {error}")
    return file.packed_for(file.targets[0])


def _unpickle(contents: bytes, device: str | None = None) -> Engine:
    """Pickles name this function, so it stays where it is."""
    with within_limits():
        file = EngineFile.in_zip(io.BytesIO(contents), "the pickled engine")
        return open_file(file, None, device, False, True)
