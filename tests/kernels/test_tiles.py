"""AMX's schedules, which run on its twin wherever the processor lacks it."""

import re

import numpy as np
import pytest
from engines import ALL_SCHEDULES, assert_close, candidates_of, check_variants, engine_of, graph_of, tensor
from generated.guards import Guards

from planish.backends.cpu.device import CpuDevice
from planish.backends.cpu.kernels.matrix_tile import MatrixTile
from planish.backends.cpu.targets import find_target
from planish.codegen import Build, Trial
from planish.ir.types import BF16, F32, I8, I32, U8
from planish.ops import Conv, MatMul, WindowAxis
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.system import allocate

(TILES,) = (each for each in ALL_SCHEDULES if each.has_tiles)


def values(shape, dtype, seed=0):
    """Over the whole range of a byte, and from the start of a cache line."""
    rng = np.random.default_rng([seed, *shape])
    array = np.ndarray(shape, dtype, allocate(int(np.prod(shape)) * dtype.itemsize))
    array[...] = rng.normal(size=shape) if dtype == BF16 else rng.integers(0, 256, shape).astype(dtype)
    return array


def product(depth, columns, right):
    return lambda x: MatMul(F32 if right == BF16 else I32)(x, constant(values((depth, columns), right)))


def uses_tiles(graph):
    node = next(node for node in graph.nodes if isinstance(node.op, MatMul | Conv))
    return isinstance(candidates_of(node, TILES)[0].choice.kernel.tile, MatrixTile)


def check_on_tiles(graph, arrays):
    """Between guard pages, and with the same bits for any number of threads."""
    assert uses_tiles(graph)
    with Guards().everywhere():
        trials = [Trial(Build(graph, CpuDevice(TILES, threads)).of(graph)) for threads in (1, 5)]
        for x in arrays:
            alone, shared = (trial.run({"x0": x})["y0"] for trial in trials)
            assert_close(alone, interpret(graph, {"x0": x})["y0"], message=str(x.shape))
            np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize(
    ("left", "right", "depth", "columns"),
    [
        (U8, I8, 128, 70),
        (I8, I8, 67, 16),
        (U8, U8, 189, 33),
        (I8, U8, 64, 32),
        (BF16, BF16, 96, 40),
        (BF16, BF16, 33, 97),
    ],
)
def test_a_matmul(left, right, depth, columns):
    graph = graph_of(product(depth, columns, right), tensor("m", depth, dtype=left))
    check_on_tiles(graph, [values((rows, depth), left) for rows in (0, 1, 16, 17, 32, 48, 63, 300)])


@pytest.mark.parametrize(("left", "right", "channels", "taps"), [(U8, I8, 19, 3), (BF16, BF16, 9, 3), (U8, I8, 64, 1)])
def test_a_strided_and_padded_convolution_in_groups(left, right, channels, taps):
    def function(x):
        window = WindowAxis(taps, 1, 1, 1, x.shape[2] + 3 - taps), WindowAxis(taps, 2, 1, 0, 16)
        return Conv(window, 2, F32 if left == BF16 else I32)(x, constant(values((600, channels, taps, taps), right)))

    graph = graph_of(function, tensor(2, 2 * channels, "h", 33, dtype=left))
    check_on_tiles(graph, [values((2, 2 * channels, height, 33), left) for height in (1, 5)])


def test_integers_have_the_bits_of_the_vector_tile_which_stays_a_tactic():
    def wanted(candidate):
        return candidate.tactic in (0, 11, 12, 13)

    outputs = check_variants(product(200, 50, I8), tensor(270, 200, dtype=U8), target=TILES, wanted=wanted)
    first, *others = outputs.values()
    assert len(others) == 3 and all(np.array_equal(first, other) for other in others)


def test_a_row_of_bfloats_has_the_same_bits_in_any_batch_and_by_any_tactic():
    x, function = values((70, 96), BF16), product(96, 40, BF16)
    engine = engine_of(function, tensor("m", 96, dtype=BF16), target=TILES)
    np.testing.assert_array_equal(engine.run({"x0": x})["y0"][37:38], engine.run({"x0": x[37:38]})["y0"])
    first, *others = check_variants(function, tensor("m", 96, dtype=BF16), sizes=[{"m": 270}], target=TILES).values()
    assert others and all(np.array_equal(first, other) for other in others)


def test_an_infinity_stays_in_its_row_and_its_column():
    x, right = np.ones((20, 35), BF16), np.ones((35, 64), BF16)
    x[3, 0] = right[0, 32] = right[34, 5] = np.inf
    engine = engine_of(lambda x: MatMul(F32)(x, constant(right)), tensor("m", 35, dtype=BF16), target=TILES)
    np.testing.assert_array_equal(engine.run({"x0": x})["y0"], (x[:, :, None] * right).astype(F32).sum(1))


def test_bfloats_are_added_as_the_manual_says():
    """Even and odd depths apart, and without denormals."""
    x = np.zeros((3, 32), BF16)
    x[0, :3], x[1, :3], x[2, 0] = (2**24, 1, -(2**24)), (2**24, -(2**24), 1), 2.0**-130
    function = lambda x: MatMul(F32)(x, constant(np.ones((32, 16), BF16)))  # noqa: E731
    assert engine_of(function, tensor(3, 32, dtype=BF16), target=TILES).run({"x0": x})["y0"][:, 0].tolist() == [1, 0, 0]


@pytest.mark.parametrize(("rows", "depth", "columns"), [(2, 64, 64), ("m", 31, 64), ("m", 64, 15), ("m", 262_176, 16)])
def test_what_stays_on_vectors(rows, depth, columns):
    assert not uses_tiles(graph_of(product(depth, columns, BF16), tensor(rows, depth, dtype=BF16)))


@pytest.mark.parametrize(("left", "right", "instruction"), [(U8, I8, "tdpbusd"), (BF16, BF16, "tdpbf16ps")])
def test_the_real_instructions(left, right, instruction, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANISH_DUMP", str(tmp_path))
    engine_of(product(128, 64, right), tensor("m", 128, dtype=left), target=find_target("x86-64-v4-amx", "linux"))
    (assembly,) = tmp_path.glob("*engine.s")
    functions = [each.split(".Lfunc_end")[0] for each in re.split(r"\n(?=\w+:)", assembly.read_text())]
    (routine,) = (each for each in functions if instruction in each)
    counts = [routine.count(name) for name in (instruction, "tileloadd", "tilezero", "tilestored", "ldtilecfg")]
    assert counts == [4 + 2, 4 + 3, 4 + 2, 4 + 2, 0]  # for two heights of strip
    (kernel,) = (each for each in functions if each.startswith("MatMulKernel"))
    assert (kernel.count("ldtilecfg"), kernel.count("tilerelease"), kernel.count("twin")) == (1, 1, 0)
