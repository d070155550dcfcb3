"""The cases of `RoundRows` that each device must pass."""

import numpy as np
from engines import graph_of, random, tensor

from planish.ir.graph import builder
from planish.ir.types import I8, I16, I32, U8
from planish.ops import RoundRows
from planish.ops.folding import constant
from planish.ops.interpreter import interpret

CASES = [
    (RoundRows(U8, 128), 1150),
    (RoundRows(I8, 32), 96),
    (RoundRows(I8, 4), 7),
    (RoundRows(U8), 1),
    (RoundRows(I16, 64), 1089),
    (RoundRows(I16), 3),
]


def rounding(op, depth):
    means, factors = random((depth,), seed=2) * 1e-30, random((depth,), seed=1) / 128
    return graph_of(lambda x: builder().add(op, [x, constant(means), constant(factors)]), tensor(2, "n", depth))


def assert_rounds(engine, depth):
    """A step may differ in its last bits, and so now and then a code by one."""
    x = random((2, 4, depth)) * np.float32([1, 1e-30, 1e36, 0, 1e-42, 1, 1, 1]).reshape(2, 4, 1)
    x[1, 1, -1], x[1, 2, 0] = np.nan, -np.inf
    (codes, steps), (wanted, wanted_steps) = engine.run({"x0": x}).values(), interpret(engine.graph, {"x0": x}).values()
    np.testing.assert_allclose(steps, wanted_steps, 1e-5)
    assert np.isnan(steps.ravel()).tolist() == [False] * 5 + [True, True, False]
    misses = np.abs(codes.astype(I32) - wanted)[np.isfinite(steps[..., 0])]
    assert misses.max() <= 1 and misses.mean() < 0.01
    assert engine.run({"x0": x[:, :0]})["y0"].shape == (2, 0, codes.shape[2])
