"""Where a run's random numbers start from."""

import os
import sys

_BYTES = 7  # the draws of a run count up from the seed, and must stay below their limit


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(_BYTES))


def torch_seed() -> int:
    """Draws from PyTorch's generator, so that `torch.manual_seed` decides it, if the program has imported that."""
    torch = sys.modules.get("torch")
    return fresh_seed() if torch is None else int(torch.randint(256**_BYTES, (), device="cpu"))
