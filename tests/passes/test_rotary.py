import pytest
from passes.harness import B, T, nodes_of, optimized, tensor

from planish.ops import Concat
from planish.ops.build import concat, sliced


@pytest.mark.parametrize(
    "upper, lower, sines, copies",
    [((3, 3), (0, 3), 6, 0), ((0, 3), (3, 3), 6, 1), ((2, 4), (0, 2), 6, 1), ((3, 3), (0, 3), 1, 1)],
)
def test_only_swapped_halves_become_a_view(upper, lower, sines, copies):
    def turned(x, cos, sin):
        return x * cos + concat([-sliced(x, 3, *upper), sliced(x, 3, *lower)], 3) * sin

    assert len(nodes_of(optimized(turned, tensor(B, 2, T, 6), tensor(T, 6), tensor(T, sines)), Concat)) == copies
