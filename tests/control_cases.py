"""Branches and loops that every device must run. Each takes the `check` of its own harness."""

import numpy as np
from engines import tensor, weights

from planish.ir.types import BOOL, F32, I64
from planish.ops.build import apply, concat, matmul, sliced
from planish.ops.folding import constant
from planish.ops.regions import branch, repeat


def check_uneven_branches(check):
    def function(flag, x):
        outer = apply("tanh", x)
        (y,) = branch(flag, lambda: [concat([outer, x], 0)], lambda: [sliced(outer * 2, 0, 0, x.shape[0] // 2)])
        return y + 1

    x = np.arange(15).reshape(5, 3)
    check(function, tensor(dtype=BOOL), tensor("n", 3), feeds=[[True, x], [False, x], [True, x[:1]], [False, x[:1]]])


def check_a_swapping_loop(check, counts):
    def function(count, a, b):
        outer = apply("sigmoid", a)

        def body(round, going, a, b, collected):
            mixed = apply("tanh", matmul(a, weights(4, 4)) / 9) + outer
            return [count > round + 1, b, mixed, concat([collected, a], 0), b * 2]

        return repeat([count > 0, a, b, constant(np.zeros((0, 4), F32))], body)[1:]

    a, b = np.arange(8).reshape(2, 4), np.ones((2, 4))
    check(function, tensor(dtype=I64), tensor(2, 4), tensor(2, 4), feeds=[[n, a, b] for n in counts])
