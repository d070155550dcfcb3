import pytest
from engines import check, step_names, tensor, weights
from generated.guards import Guards

from planish.ops.build import apply, matmul, move_axis

SIZES = [{"b": b, "n": n, "k": k} for b, n, k in [(2, 70, 33), (1, 1, 1), (1, 3, 5000), (2, 4, 0), (1, 0, 3)]]


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (matmul, [("b", "n", "k"), ("k", 1)]),
        (matmul, [("n", "k"), ("b", "k", 1)]),
        (lambda a, b: apply("abs", matmul(a, b)), [("b", 1, "k"), ("b", "k", "n")]),
        (lambda a, b: matmul(a, move_axis(b, 0, 1)), [(1, "k"), ("n", "k")]),
        (lambda a: matmul(a, weights(3, 1)), [("n", 3)]),
    ],
)
def test_a_vector_on_either_side(model, shapes):
    with Guards().everywhere():
        engine = check(model, *(tensor(*shape) for shape in shapes), sizes=SIZES)
    assert step_names(engine) == ["matvec"]
