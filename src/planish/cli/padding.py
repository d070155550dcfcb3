"""What the command says and does about padding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from planish.cli.timing import Arrays
from planish.compiler import mask_hints
from planish.runtime.engine_file import EngineFile


@contextmanager
def unused_masks() -> Iterator[list[str]]:
    """Collects the input with which --ragged would have saved work in a build meanwhile."""
    masks: list[str] = []
    listening = mask_hints.set(masks)
    try:
        yield masks
    finally:
        mask_hints.reset(listening)


def zero_padding(engine: Path, feed: Arrays, results: Sequence[list[Arrays]]) -> None:
    """Make other runtimes' outputs comparable with those of an engine that gives zeros for padding."""
    file = EngineFile.open(engine)
    convention = file.executable(file.targets[0]).convention
    if convention and (unpadding := convention.unpadding):
        for outputs in (outputs for runs in results for outputs in runs):
            for name in outputs.keys() & unpadding.outputs:
                np.asarray(outputs[name])[feed[unpadding.mask] == 0] = 0
