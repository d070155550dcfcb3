import math

import numpy as np
from engines import engine_of, random, tensor, weights

from planish.ops import Softmax
from planish.ops.build import matmul
from planish.ops.host import Determinant


def test_a_profile_counts_each_step_and_leaves_runs_as_they_were():
    def function(x, square):
        return Softmax(1)(matmul(x, weights(32, 64))), Determinant()(square)

    engine = engine_of(function, tensor("m", 32), tensor(3, 3))
    feed = {"x0": random((10, 32)), "x1": random((3, 3))}
    before = engine.run(feed)
    profile = engine.profile(feed)
    assert [entry.step for entry in profile] == engine.steps
    product, softmax, determinant, _ = profile
    assert (product.operations, product.bytes) == (2 * 10 * 32 * 64, 4 * (10 * 32 + 32 * 64 + 10 * 64))
    assert (softmax.operations, softmax.bytes) == (0, 4 * 2 * 10 * 64)
    assert determinant.step.where == "host"
    assert all(entry.calls == 1 and entry.seconds > 0 and 0 < entry.share < math.inf for entry in profile)
    assert len(str(profile).splitlines()) == len(profile) + 2
    np.testing.assert_array_equal(engine.run(feed)["y0"], before["y0"])
