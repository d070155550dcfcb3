import numpy as np
import pytest
from passes.harness import B, assert_becomes, assert_stays, tensor

from planish.ir.types import BOOL, F16, F32, F64, I8, I64
from planish.ops.build import apply, broadcast, cast, where
from planish.ops.folding import constant

X = tensor(B, 40)


@pytest.mark.parametrize(
    "before, after",
    [
        (lambda x: 1 * x, lambda x: x),
        (lambda x: x / 1, lambda x: x),
        (lambda x: x - 0, lambda x: x),
        (lambda x: x + -0.0, lambda x: x),
        (lambda x: x * constant(np.ones((3, 1, 1), F32)), lambda x: broadcast(x, (3, B, 40))),
        (lambda x: apply("pow", x, 1), lambda x: x),
        (lambda x: apply("pow", x, 2), lambda x: x * x),
        (lambda x: apply("pow", x, 3), lambda x: x * x * x),
        (lambda x: apply("pow", x * x + 1, 0.5), lambda x: apply("sqrt", x * x + 1)),
        (lambda x: apply("pow", x * x + 1, -0.5), lambda x: 1 / apply("sqrt", x * x + 1)),
        (lambda x: where(constant(False), -x, x), lambda x: x),
        (lambda x: where(~(x < 0), x, 2), lambda x: where(x < 0, 2, x)),
        (lambda x: (x < 0) & constant(True), lambda x: x < 0),
        (lambda x: cast(cast(x, F64), F32), lambda x: x),
        (lambda x: cast(cast(x < 0, I64), BOOL), lambda x: x < 0),
        (lambda x: cast(x, I64) + 0, lambda x: cast(x, I64)),
    ],
)
def test_identity(before, after):
    assert_becomes(before, after, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 0,
        lambda x: x - x,
        lambda x: 1 / (x + 0),
        lambda x: 0 - x,
        lambda x: 1 / x,
        lambda x: x * 1.0000001,
        lambda x: x * constant([1] * 39 + [2], F32),
        lambda x: apply("pow", x, 0.5),
        lambda x: apply("pow", 2, x),
        lambda x: where(constant([True, False] * 20), x, -x),
        lambda x: cast(x, I64) & 1,
        lambda x: cast(cast(x, F16), F32),
        lambda x: cast(cast(x, I64), F32),
        lambda x: cast(cast(cast(x * 200, I64), I8), I64),
        lambda x: x + 12582912 + -12582912,
    ],
)
def test_lookalike_stays(function):
    assert_stays(function, X)
