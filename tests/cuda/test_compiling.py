"""Every kind of kernel through Triton's compiler and NVIDIA's assembler, which need no GPU."""

import re

import pytest
from cuda.catalogue import attention, conv, every_function, lines_and_indexing, matmul, packed_attention, rounded_rows
from cuda.harness import executable_of, sources_of
from engines import graph_of, tensor

from planish.backends.cuda.device import CudaDevice
from planish.backends.cuda.kernels.registry import Tactic
from planish.ir.types import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U64
from planish.ops import BlockMatMul, MatMul
from planish.ops.build import apply, iota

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


@pytest.mark.parametrize(("case", "dtype"), [(matmul, F16), (conv, BF16), (attention, F16), (packed_attention, BF16)])
def test_halves_use_tensor_cores_and_a_pipeline_of_whole_vectors(case, dtype, capability):
    ptx = compiled(capability, *case(dtype))[case.__name__.removeprefix("packed_")]
    assert re.search(rf"{TENSOR_CORES[capability]}\S*\.f32\.{'f16' if dtype == F16 else 'bf16'}", ptx)
    assert "cp.async.cg.shared.global" in ptx


def test_the_largest_tile_fits_in_shared_memory(capability):
    assert TENSOR_CORES[capability] in compiled(capability, *matmul(F16), tactic=1)["matmul"]


@pytest.mark.parametrize("case", [matmul, conv, attention])
def test_float32_uses_no_tf32(case, capability):
    ptx = compiled(capability, *case(F32))[case.__name__]
    assert "fma.rn.f32" in ptx and not re.search(r"\.tf32|mma\.", ptx)


def test_the_tactic_for_tf32_uses_it(capability):
    assert ".tf32" in compiled(capability, MatMul(), tensor(16, 32), tensor(32, 16), tactic=Tactic.TF32)["matmul"]


def test_other_products(capability):
    assert ".s32.s8.s8" in compiled(capability, MatMul(I32), *[tensor(32, 32, dtype=I8)] * 2)["matmul"]
    assert "mul.rn.f64" in compiled(capability, MatMul(), *[tensor(8, 8, dtype=F64)] * 2)["matmul"]
    tables = tensor(8, 16, dtype=U8), tensor(2, 16), tensor(2, 16, dtype=U8)
    assert list(compiled(capability, BlockMatMul(4, 8), tensor(1, 16), *tables)) == ["block_matmul"]


@pytest.mark.parametrize(("dtype", "rotation"), [(I8, 128), (I16, 1)])
def test_rounded_rows(dtype, rotation, capability):
    assert "st.global" in compiled(capability, *rounded_rows(dtype, rotation))["round_rows"]


def test_lines_and_indexing(capability):
    kernels = compiled(capability, *lines_and_indexing(), wide=capability == 90)
    scatters = {"scatter", "scatter_clear", "scatter_bid", "scatter_in_order"}
    assert set(kernels) == {"loop", "reduce", "softmax", "normalize", "scan", *scatters}
    assert "bar.sync" in kernels["scatter_in_order"]
    assert re.search(r"(atom|red)\.global\S*\.max", kernels["scatter_bid"])


@pytest.mark.parametrize("dtype", [BOOL, I8, U64, BF16, F64], ids=str)
def test_every_function(dtype, capability):
    assert "st.global" in compiled(capability, *every_function(dtype))["loop"]


def test_each_lane_of_a_signed_range_gets_its_own_quotient(capability):
    """Triton takes a range that is divided to be positive, and shares one quotient among neighbours."""
    from planish.backends.cuda.runtime.compiling import compile_kernel

    graph = graph_of(lambda x: x + apply("div", iota(4096) - 16, 4), tensor(4096, dtype=I64))
    (source,) = sources_of(executable_of(graph, CudaDevice(capability, None)))
    code = compile_kernel(source, False, capability, 1 << 30).asm["ttir"]
    assert "arith.divui" in code and not re.search(r"arith\.divsi.*xi64", code)
