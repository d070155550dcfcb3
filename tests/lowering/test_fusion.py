"""What runs, and what is copied. Every case is also held to the reference."""

import numpy as np
from engines import check, graph_of, program_of, step_names, tensor, weights

from planish.ops import Conv, Normalize, Pool, Scatter, WindowAxis
from planish.ops.build import apply, concat, iota, matmul, reduce, reshape, sliced, transpose

ROWS = [{"n": 1}, {"n": 19}]
PICTURES = [{"h": 5, "w": 9}]


def conv(x, outputs, seed=1):
    window = tuple(WindowAxis(3, 1, 1, 1, size) for size in x.shape[2:])
    return Conv(window)(x, weights(outputs, x.shape[1], 3, 3, seed=seed))


def silu(x):
    return x * apply("sigmoid", x)


def steps(function, *types, sizes=ROWS):
    return step_names(check(function, *types, sizes=sizes))


def test_views_and_arithmetic_are_one_loop():
    def function(x):
        y = transpose(reshape(silu(x + 1), (x.shape[0], 4, 6)), (2, 0, 1))
        return sliced(y, 0, 5, 3, -2) * 2

    assert steps(function, tensor("n", 24)) == ["loop"]


def test_an_epilogue_passes_through_views():
    def function(x):
        heads = reshape(matmul(x, weights(8, 24)), (x.shape[0], 4, 6))
        return silu(reshape(heads, (x.shape[0], 24)) + weights(24))

    assert steps(function, tensor("n", 8)) == ["matmul"]
    assert steps(lambda x: transpose(matmul(x, weights(8, 24)), (1, 0)) + 1, tensor("n", 8)) == ["matmul"]


def test_a_result_that_is_read_twice_is_not_an_epilogue():
    def symmetric(x):
        y = matmul(x, weights(8, 8))
        return y + transpose(y, (1, 0))

    def also_returned(x):
        y = matmul(x, weights(8, 8))
        return [y, silu(y)]

    assert steps(symmetric, tensor(8, 8)) == steps(also_returned, tensor(8, 8)) == ["matmul", "loop"]


def test_each_step_has_a_kind():
    def function(x):
        y = Pool("max", tuple(WindowAxis(2, 1, 1, 0, size - 1) for size in x.shape[2:]))(conv(x, 8))
        return [matmul(y, weights(4, 3)), Scatter(0)(x, x, iota(1))]

    kinds = {step.name: step.kind for step in check(function, tensor(1, 3, 5, 5)).steps}
    assert kinds == {"conv": "gemm", "window": "other", "matmul": "gemm", "loop": "loop", "orderedloop": "other"}


def test_a_broadcast_operand_is_computed_once():
    assert steps(lambda x, y: x + apply("exp", y), tensor("n", 9), tensor(9)) == ["loop", "loop"]


def test_a_reduction_computes_its_operand():
    assert steps(lambda x: apply("sqrt", reduce("add", x * x, [1])), tensor("n", 9)) == ["reduce"]


def test_a_split_copies_nothing():
    def function(x):
        half = x.shape[0] // 2
        top, bottom = sliced(x, 0, 0, half), sliced(x, 0, half, x.shape[0] - half)
        return [matmul(sliced(top, 1, 2, 8), weights(8, 5)), Normalize(1, 1e-5)(bottom)]

    assert steps(function, tensor("n", 12)) == ["matmul", "normalize"]


def test_producers_write_into_a_concat_channels_last():
    def function(x):
        skip = silu(conv(x, 16))
        return conv(concat([skip, silu(conv(sliced(skip, 1, 8, 8), 8))], 1), 16)

    engine = check(function, tensor(2, 3, "h", "w"), sizes=PICTURES)
    assert [(step.name, step.layout) for step in engine.steps] == [("conv", "HWC")] * 2 + [
        ("winograd", "HWC"),
        ("loop", "LINEAR"),
    ]


def test_a_value_in_two_concats_and_an_output():
    def function(x):
        y = silu(x)
        return [concat([y, x, y], 0), concat([concat([x * 2, y], 1), y], 1), y, y, x]

    check(function, tensor("n", 5), sizes=ROWS)


def test_a_long_chain_is_cut_rather_than_grown_without_bound():
    def function(x):
        for _ in range(40):
            x = apply("tanh", x + x * x)
        return x

    assert 1 < len(check(function, tensor("n"), feeds=[[np.linspace(0.1, 2, 11)]]).steps) < 20


def test_a_deep_network_shares_two_buffers_and_one_kernel(tmp_path, monkeypatch):
    def function(x):
        for layer in range(12):
            x = silu(matmul(x, weights(32, 32, seed=layer)) / 6)
        return x

    assert program_of(graph_of(function, tensor("n", 32))).slots == 1 + 1 + 12 + 2
    monkeypatch.setenv("PLANISH_DUMP", str(tmp_path))
    check(function, tensor("n", 32), sizes=ROWS)
    (code,) = tmp_path.glob("*engine.ll")
    assert sum(line.startswith("define") and "MatMul" in line for line in code.read_text().splitlines()) == 1
