"""Finding the back end for a device and a target. Nothing of the GPU's is imported unless one is asked for."""

import re

from planish.backends.cpu import CpuDevice
from planish.backends.cpu.targets import TARGETS, find_target
from planish.backends.device import Device
from planish.errors import UnsupportedError
from planish.runtime.system import this_processor


def find_device(device: str, target: str | None, threads: int, precision: str = "f32") -> Device:
    """A GPU's target needs no `device`, and no GPU: the engine can then only be saved."""
    if device == "cpu" and _capability(target) is None:
        return CpuDevice(find_target(target), threads)
    number, wanted = None if device == "cpu" else _gpu_number(device), _capability(target)

    from planish.backends.cuda import CudaDevice
    from planish.backends.cuda.finding import LEAST_CAPABILITY, find_machine

    # Only a search that measures its error may take TF32.
    tf32 = precision == "auto"
    if target is None:
        machine = find_machine(number)
        return CudaDevice(machine.capability, machine, tf32)
    if wanted is None or wanted < LEAST_CAPABILITY:
        hint = f"A GPU's targets are 'sm_{LEAST_CAPABILITY}' and later ones, such as 'sm_90'."
        raise UnsupportedError(f"target={target!r} is not supported on a GPU.", hint)
    try:
        machine = find_machine(number, wanted)
    except UnsupportedError:
        return CudaDevice(wanted, None, tf32)
    return CudaDevice(wanted, machine if machine.capability == wanted else None, tf32)


def device_for_stored(targets: list[str], device: str | None, threads: int) -> tuple[Device, str | None]:
    """The device on which a saved engine is to run, and the best of its stored targets that runs there, if any.

    Without a `device`, it stays on the kind that it was built for.
    """
    gpus = [target for target in targets if _capability(target) is not None]
    if device is None:
        device = "cuda" if gpus and gpus == list(targets) else "cpu"
    here = find_device(device, None, threads)
    if here.kind == "cuda":  # Triton compiles the stored kernels for whichever GPU it finds
        return here, next(iter(gpus), None)
    usable = (name for name, kind in TARGETS.items() if name in targets and this_processor().runs(kind.processor))
    return here, next(usable, None)


def _capability(target: object) -> int | None:
    match = re.fullmatch("sm_([0-9]{2,3})", target) if isinstance(target, str) else None
    return int(match[1]) if match else None


def _gpu_number(device: object) -> int | None:
    """A `torch.device` is spelled in the same way."""
    if not (match := re.fullmatch("cuda(?::([0-9]{1,4}))?", str(device))):
        hint = "The choices are: 'cpu', 'cuda', and 'cuda:N' for one of several GPUs."
        raise UnsupportedError(f"device={device!r} is not supported.", hint)
    return int(match[1]) if match[1] else None
