import itertools

import numpy as np
import pytest
from engines import graph_of, tensor

from planish.ir.types import F32
from planish.ir.variants import Variant
from planish.ops import Softmax
from planish.tuning.choice import choose
from planish.tuning.pbqp import cheapest

LINEAR, HWC = (Variant((F32, F32), (layout, layout)) for layout in ("LINEAR", "HWC"))


@pytest.mark.parametrize(("length", "wanted"), [(1, LINEAR), (2, LINEAR), (3, HWC)])
def test_a_layout_is_taken_once_enough_neighbours_share_its_conversions(length, wanted):
    def chain(x):
        for _ in range(length):
            x = Softmax(1)(x) * 2
        return x

    graph = graph_of(chain, tensor(1, 8, 4, 4))
    seconds = {node: {LINEAR: 10.0, HWC: 9.0} for node in graph.nodes if isinstance(node.op, Softmax)}
    assert list(choose(graph, seconds, lambda value, made, wanted: 1.25).values()) == [wanted] * length


@pytest.mark.parametrize("seed", range(20))
def test_residual_blocks_are_solved_exactly_and_tangles_validly(seed):
    rng = np.random.default_rng(seed)
    own = {node: rng.random(3) for node in range(7)}
    residual = [*itertools.pairwise(range(7)), (0, 3), (3, 6), (4, 6), (0, 1)]
    shared = [(a, b, rng.random((3, 3))) for a, b in residual]

    def cost(choice):
        return sum(own[n][choice[n]] for n in own) + sum(matrix[choice[a], choice[b]] for a, b, matrix in shared)

    assert cost(cheapest(own, shared)) == pytest.approx(min(map(cost, itertools.product(range(3), repeat=7))))
    agreement = [(a, b, 100 * (1 - np.eye(3))) for a, b in itertools.combinations(own, 2)]
    assert len(set(cheapest(own, agreement).values())) == 1
