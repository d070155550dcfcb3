"""Finding the back end for a device and a target."""

from planish.backends.cpu import CpuDevice
from planish.backends.cpu.targets import TARGETS, find_target
from planish.backends.device import Device
from planish.errors import UnsupportedError
from planish.runtime.system import this_processor


def find_device(device: str, target: str | None, threads: int, precision: str = "f32") -> Device:
    if device != "cpu":
        raise UnsupportedError(f"device={device!r} is not supported.", hint="The choices are: 'cpu'.")
    return CpuDevice(find_target(target), threads)


def device_for_stored(targets: list[str], device: str | None, threads: int) -> tuple[Device, str | None]:
    """The device on which a saved engine is to run, and the best of its stored targets that runs there, if any."""
    here = find_device(device or "cpu", None, threads)
    usable = (name for name, kind in TARGETS.items() if name in targets and this_processor().runs(kind.processor))
    return here, next(usable, None)
