"""Finding a GPU, or saying what is missing."""

import importlib
from typing import Any

from planish.backends.cuda.runtime.machine import Machine
from planish.errors import UnsupportedError

# Ampere, the first with bfloat16 and the oldest that Triton supports.
LEAST_CAPABILITY = 80

_ON_THE_CPU = "To run on the CPU, pass device='cpu'."


def find_machine(number: int | None, capability: int | None = None) -> Machine:
    """Find PyTorch's current GPU, or the one with that number. The interpreter poses as one of any capability."""
    torch, triton = _required("torch"), _required("triton")
    if triton.knobs.runtime.interpret:
        from planish.backends.cuda.runtime.interpreter import Interpreter

        return Interpreter(capability or LEAST_CAPABILITY)
    if torch.version.cuda is None:
        raise UnsupportedError(
            f"device='cuda' needs a PyTorch with CUDA, but {torch.__version__} is built without it.",
            hint=f"Install one as https://pytorch.org/get-started says. {_ON_THE_CPU}",
        )
    if not torch.cuda.is_available():
        raise UnsupportedError(
            "device='cuda' needs an NVIDIA GPU, but PyTorch finds none.",
            hint=f"Install NVIDIA's driver for CUDA {torch.version.cuda}, and check it with nvidia-smi. {_ON_THE_CPU}",
        )
    if number is not None and number >= (count := torch.cuda.device_count()):
        raise UnsupportedError(f"there is no cuda:{number}: the last GPU here is cuda:{count - 1}.")
    from planish.backends.cuda.runtime.gpu import find_gpu

    gpu = find_gpu(torch.cuda.current_device() if number is None else number)
    if gpu.capability < LEAST_CAPABILITY:
        raise UnsupportedError(
            f"{gpu.device} is sm_{gpu.capability}, and Triton needs sm_{LEAST_CAPABILITY} or later.", _ON_THE_CPU
        )
    return gpu


def _required(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        hint = f"Install it: pip install 'planish[cuda]'. {_ON_THE_CPU}"
        raise UnsupportedError(f"device='cuda' needs {name}, which cannot be imported: {error}.", hint) from None
