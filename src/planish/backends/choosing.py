"""Finding the back end for a device and a target. Nothing of the GPU's is imported unless one is asked for."""

import re
from collections.abc import Sequence

from planish.backends.cpu.device import CpuDevice
from planish.backends.cpu.targets import TARGETS, find_target
from planish.backends.device import Device
from planish.errors import UnsupportedError
from planish.system.processor import this_processor


def find_devices(device: str, target: str | Sequence[str] | None, threads: int) -> list[Device]:
    """Find a device for each target. In front is the best that runs here, or else the first that was named."""
    if not isinstance(target, list | tuple):
        return [find_device(device, target, threads)]  # type: ignore[arg-type]
    if not target or not all(isinstance(name, str) for name in target):
        raise UnsupportedError(f"target must be a name or a list of names, not {target!r}.")
    found = {name: find_device(device, name, threads) for name in target}
    best = next((name for name in [*TARGETS, *found] if name in found and found[name].runs_here), target[0])
    return [found.pop(best), *found.values()]


def find_device(device: str, target: str | None, threads: int) -> Device:
    """Find the device for a target. A GPU's needs no `device`, and no GPU: the engine can then only be saved."""
    if device == "cpu" and _capability(target) is None:
        return CpuDevice(find_target(target), threads)
    number, wanted = None if device == "cpu" else _gpu_number(device), _capability(target)

    from planish.backends.cuda.device import CudaDevice
    from planish.backends.cuda.runtime.finding import LEAST_CAPABILITY, find_machine

    if target is None:
        machine = find_machine(number)
        return CudaDevice(machine.capability, machine)
    if wanted is None or wanted < LEAST_CAPABILITY:
        hint = f"A GPU's targets are 'sm_{LEAST_CAPABILITY}' and later ones, such as 'sm_90'."
        raise UnsupportedError(f"target={target!r} is not supported on a GPU.", hint)
    try:
        machine = find_machine(number, wanted)
    except UnsupportedError:
        return CudaDevice(wanted, None)
    return CudaDevice(wanted, machine if machine.capability == wanted else None)


def device_for_stored(targets: list[str], device: str | None, threads: int) -> tuple[Device, str | None]:
    """Find the device on which a saved engine is to run, and the best of its stored targets that runs there.

    Without a `device`, it stays on the kind that it was built for.
    """
    gpus = {capability: target for target in targets if (capability := _capability(target)) is not None}
    if device is None:
        device = "cuda" if gpus and all(map(_capability, targets)) else "cpu"
    here = find_device(device, None, threads)
    if here.kind == "cuda":  # Triton compiles the stored kernels for whichever GPU it finds
        own: int = here.capability  # type: ignore[attr-defined]
        nearest = min(gpus, key=lambda capability: (capability > own, abs(capability - own)), default=0)
        return here, gpus.get(nearest)
    usable = (name for name, kind in TARGETS.items() if name in targets and this_processor().runs(kind.processor))
    return here, next(usable, None)


def _capability(target: object) -> int | None:
    match = re.fullmatch("sm_([0-9]{2,3})", target) if isinstance(target, str) else None
    return int(match[1]) if match else None


def _gpu_number(device: object) -> int | None:
    """Read the number in "cuda:N", or in a `torch.device`."""
    if not (match := re.fullmatch("cuda(?::([0-9]{1,4}))?", str(device))):
        hint = "The choices are: 'cpu', 'cuda', and 'cuda:N' for one of several GPUs."
        raise UnsupportedError(f"device={device!r} is not supported.", hint)
    return int(match[1]) if match[1] else None
