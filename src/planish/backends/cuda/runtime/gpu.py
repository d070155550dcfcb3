"""A real GPU: the only code here that Triton's interpreter does not run."""

import ctypes
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from subprocess import CalledProcessError

import torch
import triton

from planish.backends.cuda.runtime.code import TritonSource
from planish.backends.cuda.runtime.compiling import compile_kernel, shared_bytes
from planish.backends.cuda.runtime.machine import Job, Launcher, TorchTensor
from planish.errors import UnsupportedError
from planish.ir.types import Array

# A generous bound on what the host spends on one timed launch, in the GPU's cycles.
_CYCLES_PER_LAUNCH = 200_000
# PyTorch supports one capture at a time.
_CAPTURING = threading.Lock()
_NON_BLOCKING = 1  # the driver's flag for a stream that does not wait for the default one


def _private_stream(device: torch.device) -> torch.cuda.Stream:
    """Make a stream that no other thread can be working on, unlike the 32 that `torch.cuda.Stream` hands out in turn.

    It is never destroyed, since PyTorch knows cuBLAS's workspaces by its address.
    """
    handle = ctypes.c_void_p()
    torch.cuda.current_stream(device).query()  # makes the device's context current in a new thread
    if code := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise UnsupportedError(f"NVIDIA's driver cannot make a stream on {device}: error {code}.")
    return torch.cuda.ExternalStream(handle.value, device)


@cache
def find_gpu(number: int) -> "Gpu":
    return Gpu(number)


class Gpu:
    """The `Machine` that is a GPU."""

    def __init__(self, number: int) -> None:
        facts = torch.cuda.get_device_properties(number)
        self.device = torch.device("cuda", number)
        self.capability: int = 10 * facts.major + facts.minor
        self.identity = f"{facts.name} with Triton {triton.__version__} and PyTorch {torch.__version__}"
        # The clock is in kilohertz and the bus in bits, and there are two transfers in a cycle.
        clock, bus = (getattr(facts, name, math.nan) for name in ("memory_clock_rate", "memory_bus_width"))
        self.bytes_per_second: float = clock * 1e3 * bus / 4
        self._shared_bytes = getattr(facts, "shared_memory_per_block_optin", shared_bytes(self.capability))
        self._cache_bytes = facts.L2_cache_size
        self._loaded: dict[tuple[TritonSource, bool], Launcher] = {}

    @contextmanager
    def turn(self) -> Iterator[int]:
        with torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                raise UnsupportedError(
                    "an engine cannot run while its stream is being captured.",
                    hint="It replays CUDA graphs of its own, so call it outside of yours.",
                )
            yield self.stream()

    def stream(self) -> int:
        handle: int = torch.cuda.current_stream(self.device).cuda_stream
        return handle

    def load(self, source: TritonSource, index64: bool) -> Launcher:
        if (source, index64) not in self._loaded:
            kernel = compile_kernel(source, index64, self.capability, self._shared_bytes)
            try:
                kernel[1, 1, 1]  # loads the code now, since that cannot happen inside a capture
            except (RuntimeError, OSError, AssertionError, CalledProcessError) as error:
                raise UnsupportedError(
                    f"Triton cannot load a kernel on {self.device}: {error}",
                    hint="It needs NVIDIA's driver, a C compiler such as gcc, and Python's header files.",
                ) from error
            # Triton's launcher takes a place holder for each constexpr.
            # The first thread's kernel stays: Triton unloads one that is dropped, and a capture may hold it by now.
            self._loaded.setdefault(
                (source, index64), lambda grid, frame, integers: kernel[(*grid, 1, 1)[:3]](frame, *integers, 0)
            )
        return self._loaded[source, index64]

    def upload(self, place: TorchTensor, array: Array) -> None:
        """Copy through pinned memory, which PyTorch keeps out of use until the copy from it is done."""
        staged = torch.empty(place.shape, dtype=place.dtype, device="cpu", pin_memory=True)
        staged.numpy()[...] = array
        place.copy_(staged, non_blocking=True)

    def borrow(self, tensor: TorchTensor) -> None:
        tensor.record_stream(torch.cuda.current_stream(self.device))

    def recorder(self) -> Callable[[Job], Job]:
        """Capture on a stream of our own. `torch.cuda.graph` would also stop the GPU and empty its caches."""
        side = cache(lambda: _private_stream(self.device))
        latest = None  # its pool of memory serves the next graph too, and lasts only as long as one of its graphs

        def record(job: Job) -> Job:
            nonlocal latest
            # For real, on the caller's stream. Nothing ever runs on the other, so cuBLAS's workspace for that one comes
            # from the graphs' own pool, and stays theirs when PyTorch drops it, as it does whenever a graph is freed.
            job()
            graph = torch.cuda.CUDAGraph()
            with _CAPTURING, torch.cuda.stream(side()):
                # The job only launches. What else happens meanwhile, such as a garbage collection, is no error.
                graph.capture_begin(pool=latest.pool() if latest else None, capture_error_mode="relaxed")
                try:
                    job()
                except BaseException as error:
                    with suppress(RuntimeError):
                        graph.capture_end()
                    if isinstance(error, torch.OutOfMemoryError):  # PyTorch frees no cached memory during a capture
                        return job
                    raise
                graph.capture_end()
            latest = graph
            replay: Job = graph.replay
            return replay

        return record

    def hold_back(self, launches: int, cold: bool) -> None:
        if cold:
            torch.zeros(2 * self._cache_bytes, dtype=torch.uint8, device=self.device)
        torch.cuda._sleep(launches * _CYCLES_PER_LAUNCH)

    def timed(self, job: Job) -> Callable[[], float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        job()
        end.record()

        def seconds() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

        return seconds

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()
