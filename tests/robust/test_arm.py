"""Whole programs in NEON code, on three threads of the real pool, where qemu-user is installed."""

import ctypes
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from engines import assert_close, build, check, random, tensor, weights
from robust.arm_emulator import EmulatedDevice, Emulator

from planish.backends.cpu.runtime.pool import PoolWord
from planish.backends.cpu.targets import TARGETS
from planish.errors import InputError
from planish.ir.types import BF16, F16, F32, I8, I16, I32, I64, U8
from planish.ops import Attention, BlockMatMul, Conv, MatMul, Normalize, Softmax, WindowAxis
from planish.ops.build import apply, cast, gather, iota, matmul, reduce
from planish.ops.caches import CachedLayer
from planish.ops.interpreter import interpret

QEMU = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
pytestmark = [pytest.mark.linux, pytest.mark.skipif(not QEMU, reason="needs qemu-user")]
# The first has only what every 64-bit Arm processor has.
PROCESSORS = {"aarch64": "cortex-a53", "aarch64-dotprod": "cortex-a76", "aarch64-i8mm": "max"}


@pytest.fixture(scope="module")
def emulator(request, tmp_path_factory):
    target = TARGETS[getattr(request, "param", "aarch64")]
    emulator = Emulator(QEMU, PROCESSORS[target.name], target, tmp_path_factory.mktemp("arm"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("engines.CpuDevice", lambda *_: EmulatedDevice(target, 3, emulator))
        yield emulator
    emulator.close()


def borrowed(file, name):
    """A function from tests/kernels, whose engines the fixture sends to the emulator."""
    return runpy.run_path(str(Path(__file__).parents[1] / "kernels" / f"test_{file}.py"))[name]


def convolution(x, kernel, groups=1, stride=1, sums=None):
    window = tuple(WindowAxis(3, stride, 1, 1, (size - 1) // stride + 1) for size in x.shape[2:])
    return Conv(window, groups, sums)(x, kernel)


def test_matrix_products_on_the_pool(emulator):
    def function(x, y):
        return apply("gelu", matmul(x, weights(70, 83)) + weights(83)), matmul(x, y)

    check(function, tensor("m", 70), tensor(70, "n"), sizes=[{"m": m, "n": m + 2} for m in (0, 1, 7, 150)])
    words = (ctypes.c_int64 * PoolWord.SEATS).from_address(emulator.pool.address)
    assert words[PoolWord.WORKERS] == 2 and words[PoolWord.TEAM] > 1


def test_convolutions(emulator):
    def function(x):
        y = apply("max", convolution(x, weights(18, 3, 3, 3), stride=2), 0)
        return convolution(convolution(y, weights(18, 1, 3, 3), groups=18), weights(10, 9, 3, 3), groups=2)

    check(function, tensor(2, 3, "h", 13), sizes=[{"h": 1}, {"h": 17}])


def test_winograd(emulator):
    engine = check(lambda x: convolution(x, weights(21, 19, 3, 3)), tensor(2, 19, 9, 11))
    assert "winograd" in [step.name for step in engine.steps]


def test_attention(emulator):
    def function(q, k, v, bias):
        return Attention(0.3)(q, k, v, bias, iota(k.shape[1]) <= iota(q.shape[1], 1))

    types = tensor(2, "q", 4, 18), tensor(2, "k", 2, 18), tensor(2, "k", 2, 21), tensor(2, 1, 1, "k")
    check(function, *types, sizes=[{"q": 1, "k": 1}, {"q": 50, "k": 37}])


def test_softmax_norms_and_reductions(emulator):
    def function(x):
        lines = Softmax(1)(x), Softmax(0)(x), Normalize(1, 1e-5)(x)
        return *lines, reduce("add", x, [0]), reduce("max", x, [1])

    check(function, tensor("m", "n"), sizes=[{"m": 1, "n": 1}, {"m": 61, "n": 135}])


def test_functions_and_casts_at_the_edges(emulator):
    def function(x):
        functions = [apply(name, x) for name in ("exp", "log", "erf", "tanh", "sigmoid", "sqrt", "round", "floor")]
        casts = [cast(x, dtype) for dtype in (F16, BF16, I8, U8, I32, I64)]
        return *functions, apply("max", x, 0), *casts, cast(casts[0], F32), cast(casts[1], F16)

    edges = [0, -0.0, 0.5, 1.5, 2.5, -2.5, 1e-7, 6e-5, 65504, 65520, 3e9, -3e9, np.inf, -np.inf, np.nan]
    check(function, tensor("n"), feeds=[[random((103,)) * 4], *([[edge]] for edge in edges)])


def test_a_bad_index_stops_the_run(emulator):
    engine = check(lambda i: gather(weights(9, 5), 0, i), tensor("n", dtype=I64), feeds=[[[8, 0, -1]]])
    with pytest.raises(InputError, match="index 9"):
        engine.run({"x0": [1, 9]})


def test_trees_and_rescoring(emulator):
    borrowed("trees", "test_every_targets_schedule")(emulator.target)
    borrowed("integer_blocks", "test_rescoring_makes_the_leaders_exact")(1000)


def test_attention_over_a_cache(emulator):
    graph = borrowed("cached_attention", "_graph")(CachedLayer(16, 1, 24, 80), 7, F16)
    engine, many = build(graph), borrowed("cached_attention", "_feed")(graph, [70, 9])
    many["x3"] = random(many["x3"].shape, F16)
    for feed in many, {name: x if name in ("x3", "x6") else x[[69]] for name, x in many.items()}:
        assert_close(engine.run(feed)["y0"], interpret(graph, feed)["y0"])


@pytest.mark.parametrize("emulator", ["aarch64-dotprod"], indirect=True)
@pytest.mark.parametrize("op", [BlockMatMul(4, 128, True, 64), BlockMatMul(8, 48, True)], ids=["int4", "int8"])
def test_integer_blocks_of_weights(emulator, op):
    borrowed("integer_blocks", "test_every_schedule_gives_a_row_the_same_bits_in_any_company")(op, emulator.target)


@pytest.mark.parametrize("emulator", ["aarch64-i8mm"], indirect=True)
def test_a_row_of_bfloats_has_the_same_bits_with_a_partner_and_without(emulator):
    x = random((7, 70), BF16)
    x[3, 0] = np.inf
    engine = check(lambda x: MatMul(F32)(x, weights(70, 21, dtype=BF16)), tensor("m", 70, dtype=BF16), feeds=[[x]])
    np.testing.assert_array_equal([engine.run({"x0": row[None]})["y0"][0] for row in x], engine.run({"x0": x})["y0"])


@pytest.mark.parametrize("emulator", PROCESSORS, indirect=True)
def test_narrow_products(emulator):
    others = [] if emulator.target.dots else [(U8, I8), (I16, I16), (BF16, BF16), (F32, F16)]
    pairs = [(I8, I8), *others, *[(U8, I8), (BF16, BF16)] * ("i8mm" in emulator.target.dots)]

    def function(picture, *rows):
        products = [
            MatMul(I32 if a.kind in "iu" else F32)(x, weights(39, 21, dtype=b)) for x, (a, b) in zip(rows, pairs)
        ]
        return *products, convolution(picture, weights(12, 7, 3, 3, dtype=I8), groups=2, sums=I32)

    types = tensor(2, 14, "m", 5, dtype=I8), *(tensor("m", 39, dtype=left) for left, _ in pairs)
    check(function, *types, sizes=[{"m": 1}, {"m": 23}])
