"""What the command says and does about padding."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from planish.cli.timing import Arrays
from planish.runtime.engine_file import EngineFile


def unused_mask(engine: Path) -> str | None:
    """The input with which --ragged would have saved work."""
    from planish.passes.padding import would_gain

    return would_gain(EngineFile.open(engine).graph()[0])


def zero_padding(engine: Path, feed: Arrays, results: Sequence[list[Arrays]]) -> None:
    """Make other runtimes' outputs comparable with those of an engine that gives zeros for padding."""
    file = EngineFile.open(engine)
    convention = file.executable(file.targets[0]).convention
    if convention and (unpadding := convention.unpadding):
        for outputs in (outputs for runs in results for outputs in runs):
            for name in outputs.keys() & unpadding.outputs:
                np.asarray(outputs[name])[feed[unpadding.mask] == 0] = 0
