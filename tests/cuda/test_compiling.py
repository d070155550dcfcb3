"""Every kind of kernel through Triton's compiler and NVIDIA's assembler, which need no GPU."""

import re

import pytest
from cuda.harness import executable_of, sources_of, window_for
from engines import graph_of, tensor, weights

from planish.backends.cuda.device import CudaDevice
from planish.backends.cuda.kernels.registry import Tactic
from planish.ir.types import BF16, BOOL, F16, F32, F64, I8, I32, I64, U8, U64
from planish.ops import Attention, BlockMatMul, Conv, MatMul, Normalize, PackedAttention, Pool, Scan, Scatter, Softmax
from planish.ops.build import apply, cast, gather, iota, reduce
from planish.ops.elementwise import FUNCTIONS
from planish.ops.folding import constant

TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async"}
# What the smallest supported GPU has.
SHARED_BYTES = 99 << 10

pytestmark = pytest.mark.parametrize("capability", [80, 90])


def compiled(capability, function, *types, tactic=0, wide=False):
    """By name. No pipeline is shortened to fit."""
    from planish.backends.cuda.runtime.compiling import compile_kernel

    executable = executable_of(graph_of(function, *types), CudaDevice(capability, None), tactic, tf32=True)
    kernels = {source.name: compile_kernel(source, wide, capability, 1 << 30) for source in sources_of(executable)}
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES for kernel in kernels.values())
    return {name: kernel.asm["ptx"] for name, kernel in kernels.items()}


def matmul(dtype):
    def function(x):
        return cast(MatMul(None if dtype == F32 else F32)(x, weights(256, 256, dtype=dtype)) + weights(256), dtype)

    return "matmul", function, tensor("n", 256, dtype=dtype)


def conv(dtype):
    def function(x):
        y = Conv(window_for(x, 3, 1, 1, 1, 1), 1, None if dtype == F32 else F32)(x, weights(32, 32, 3, 3, dtype=dtype))
        return Pool("max", window_for(y, 2, 2))(y)

    return "conv", function, tensor("n", 32, "h", "w", dtype=dtype)


def attention(dtype):
    def function(q, bias):
        return Attention(0.125)(q, q, q, bias, iota(q.shape[1]) <= iota(q.shape[1], 1))

    return "attention", function, tensor("b", "n", 2, 32, dtype=dtype), tensor("b", 1, 1, "n", dtype=dtype)


def packed_attention(dtype):
    def function(q, boundaries):
        return PackedAttention(Attention(0.125), 512)(q, q, q, constant(0, dtype), constant(True), boundaries)

    return "attention", function, tensor(1, "n", 2, 64, dtype=dtype), tensor("b", dtype=I64)


@pytest.mark.parametrize(("case", "dtype"), [(matmul, F16), (conv, BF16), (attention, F16), (packed_attention, BF16)])
def test_halves_use_tensor_cores_and_a_pipeline_of_whole_vectors(case, dtype, capability):
    name, *graph = case(dtype)
    ptx = compiled(capability, *graph)[name]
    assert re.search(rf"{TENSOR_CORES[capability]}\S*\.f32\.{'f16' if dtype == F16 else 'bf16'}", ptx)
    assert "cp.async.cg.shared.global" in ptx


def test_the_largest_tile_fits_in_shared_memory(capability):
    assert TENSOR_CORES[capability] in compiled(capability, *matmul(F16)[1:], tactic=1)["matmul"]


@pytest.mark.parametrize("case", [matmul, conv, attention])
def test_float32_uses_no_tf32(case, capability):
    name, *graph = case(F32)
    ptx = compiled(capability, *graph)[name]
    assert "fma.rn.f32" in ptx and not re.search(r"\.tf32|mma\.", ptx)


def test_the_tactic_for_tf32_uses_it(capability):
    assert ".tf32" in compiled(capability, MatMul(), tensor(16, 32), tensor(32, 16), tactic=Tactic.TF32)["matmul"]


def test_other_products(capability):
    assert ".s32.s8.s8" in compiled(capability, MatMul(I32), *[tensor(32, 32, dtype=I8)] * 2)["matmul"]
    assert "mul.rn.f64" in compiled(capability, MatMul(), *[tensor(8, 8, dtype=F64)] * 2)["matmul"]
    tables = tensor(8, 16, dtype=U8), tensor(2, 16), tensor(2, 16, dtype=U8)
    assert list(compiled(capability, BlockMatMul(4, 8), tensor(1, 16), *tables)) == ["block_matmul"]


def test_lines_and_indexing(capability):
    def function(x, i):
        lines = reduce("add", gather(x, 0, i), [1]), Softmax(1)(x), Normalize(1, 1e-5)(x), Scan("max", 0)(x)
        return [*lines, *(Scatter(0, combine)(x, constant(2, F32), i) for combine in (None, "mul"))]

    kernels = compiled(capability, function, tensor(4, 40), tensor("n", dtype=I64), wide=capability == 90)
    scatters = {"scatter", "scatter_clear", "scatter_bid", "scatter_in_order"}
    assert set(kernels) == {"loop", "reduce", "softmax", "normalize", "scan", *scatters}
    assert "bar.sync" in kernels["scatter_in_order"]
    assert re.search(r"(atom|red)\.global\S*\.max", kernels["scatter_bid"])


@pytest.mark.parametrize("dtype", [BOOL, I8, U64, BF16, F64], ids=str)
def test_every_function(dtype, capability):
    def function(a, b):
        for name, meaning in FUNCTIONS.items():
            if dtype in meaning.dtypes and name != "where" and (name, dtype) != ("pow", U64):
                b = cast(apply(name, *[b, a][: meaning.arity]), dtype)
        return cast(cast(b, F16), I32)

    assert "st.global" in compiled(capability, function, *[tensor(8, dtype=dtype)] * 2)["loop"]


def test_each_lane_of_a_signed_range_gets_its_own_quotient(capability):
    """Triton takes a range that is divided to be positive, and shares one quotient among neighbours."""
    from planish.backends.cuda.runtime.compiling import compile_kernel

    graph = graph_of(lambda x: x + apply("div", iota(4096) - 16, 4), tensor(4096, dtype=I64))
    (source,) = sources_of(executable_of(graph, CudaDevice(capability, None)))
    code = compile_kernel(source, False, capability, 1 << 30).asm["ttir"]
    assert "arith.divui" in code and not re.search(r"arith\.divsi.*xi64", code)
