"""A graph for each kind of kernel, to be compiled. A case is a function and the types of its inputs."""

import re
import subprocess
import tempfile

from cuda.harness import window_for
from engines import tensor, weights

from planish.ir.graph import builder
from planish.ir.types import BF16, BOOL, F16, F32, F64, I8, I32, I64, U8, U64
from planish.ops import (
    ArgSort,
    Attention,
    BlockMatMul,
    Conv,
    MatMul,
    Normalize,
    PackedAttention,
    Pool,
    RoundRows,
    Scan,
    Scatter,
    Softmax,
)
from planish.ops.build import apply, cast, gather, iota, reduce
from planish.ops.elementwise import FUNCTIONS
from planish.ops.folding import constant


def spilled_bytes(kernel):
    """A kernel has a stack only for the registers that it lacks, and for a few of libdevice's functions."""
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def matmul(dtype):
    def function(x):
        return cast(MatMul(None if dtype == F32 else F32)(x, weights(256, 256, dtype=dtype)) + weights(256), dtype)

    return function, tensor("n", 256, dtype=dtype)


def conv(dtype):
    def function(x):
        y = Conv(window_for(x, 3, 1, 1, 1, 1), 1, None if dtype == F32 else F32)(x, weights(32, 32, 3, 3, dtype=dtype))
        return Pool("max", window_for(y, 2, 2))(y)

    return function, tensor("n", 32, "h", "w", dtype=dtype)


def attention(dtype, width=32):
    def function(q, bias):
        return Attention(0.125)(q, q, q, bias, iota(q.shape[1]) <= iota(q.shape[1], 1))

    return function, tensor("b", "n", 2, width, dtype=dtype), tensor("b", 1, 1, "n", dtype=dtype)


def masked_attention(width, mask):
    """As a decoder has it, whose layers share a stored mask."""

    def function(q, k, v, given):
        masks = (constant(0, F16), given) if mask == BOOL else (given, constant(True))
        return Attention(0.125, zeroes_masked=True)(q, k, v, *masks)

    return function, *[tensor("b", "n", 4, width, dtype=F16)] * 3, tensor("b", 1, "n", "n", dtype=mask)


def packed_attention(dtype, width=64):
    def function(q, boundaries):
        return PackedAttention(Attention(0.125), 512)(q, q, q, constant(0, dtype), constant(True), boundaries)

    return function, tensor(1, "n", 2, width, dtype=dtype), tensor("b", dtype=I64)


def lines_and_indexing():
    def function(x, i):
        lines = reduce("add", gather(x, 0, i), [1]), Softmax(1)(x), Normalize(1, 1e-5)(x), Scan("max", 0)(x)
        return [*lines, *(Scatter(0, combine)(x, constant(2, F32), i) for combine in (None, "mul"))]

    return function, tensor(4, 40), tensor("n", dtype=I64)


def every_function(dtype):
    def function(a, b):
        for name, meaning in FUNCTIONS.items():
            if dtype in meaning.dtypes and name != "where" and (name, dtype) != ("pow", U64):
                b = cast(apply(name, *[b, a][: meaning.arity]), dtype)
        return cast(cast(b, F16), I32)

    return function, *[tensor(8, dtype=dtype)] * 2


def rounded_rows(dtype, rotation):
    op = RoundRows(dtype, rotation)
    return lambda x: builder().add(op, [x, weights(1500), weights(1500, seed=2)]), tensor("n", 1500)


def _long_lines(x, y):
    return [reduce("add", x, [1]), Softmax(1)(x), Normalize(1, 1e-5)(x), Scan("add", 1)(x), reduce("max", y, [0])]


def _two_types(x):
    y = Normalize(1, 1e-5)(x)
    return MatMul(F32)(cast(y, F16), weights(64, 64, dtype=F16)) + y


def _the_rest(x, i):
    depthwise = Conv(window_for(x, 3), 8)(x, weights(8, 1, 3, 3))
    return [depthwise, ArgSort(1)(x), Scatter(0, "add")(x, constant(2, F32), i)]


CASES = {
    **{f"matmul of {dtype}": matmul(dtype) for dtype in (F16, F32)},
    **{f"convolution of {dtype}": conv(dtype) for dtype in (BF16, F32)},
    "matmul of int8": (MatMul(I32), tensor("n", 256, dtype=I8), tensor(256, 256, dtype=I8)),
    "rounded rows": rounded_rows(I8, 128),
    "matmul of float64": (MatMul(), *[tensor(8, 8, dtype=F64)] * 2),
    "matmul of blocks": (
        BlockMatMul(4, 32),
        *(tensor("n", 256), tensor(128, 256, dtype=U8), tensor(8, 256), tensor(8, 256, dtype=U8)),
    ),
    **{f"causal attention of {width}": attention(F16, width) for width in (64, 80, 128, 256)},
    **{f"attention of {n} under {mask}": masked_attention(n, mask) for n in (64, 80, 128) for mask in (BOOL, F16)},
    **{f"packed attention of {width}": packed_attention(BF16, width) for width in (64, 128)},
    **{f"attention of {dtype}": attention(dtype, 64) for dtype in (F32, F64)},
    "lines and indexing": lines_and_indexing(),
    "wide indices": lines_and_indexing(),
    "long lines": (_long_lines, tensor(2, 100_000), tensor(100_000, 24)),
    "two types": (_two_types, tensor("n", 64)),
    "the rest": (_the_rest, tensor("n", 8, 9, 9), tensor(3, dtype=I64)),
    **{f"functions of {dtype}": every_function(dtype) for dtype in (BOOL, I8, U64, BF16, F32, F64)},
}
