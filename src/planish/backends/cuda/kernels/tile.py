"""The product of two tiles, which matmul, convolution and attention share."""

from __future__ import annotations

from dataclasses import dataclass, replace

from planish.backends.cuda.writing import WARPS, KernelWriter, block_for, type_name
from planish.ir.dims import Dim
from planish.ir.types import F32, HALVES, I8, I32, INTEGERS, U8, DType, working_dtype

# The smallest side that tensor cores take.
LEAST_SIDE = 16
# A tile with fewer rows or columns than these has too little work for more than the usual warps.
_LARGE_ROWS, _LARGE_COLUMNS = 128, 64


@dataclass(frozen=True)
class Arithmetic:
    """The types in which tiles are multiplied and summed."""

    factors: DType
    sums: DType
    tf32: bool = False

    @staticmethod
    def of(result: DType, a: DType, b: DType) -> Arithmetic:
        """Choose the narrowest factors that hold both operands exactly."""
        if result in INTEGERS:
            sums = I32 if result.itemsize < 4 else result
            return Arithmetic(I8 if a == b == I8 else sums, sums)
        halves = [half for half in HALVES if half in (a, b) and {a, b} <= {half, I8, U8}]
        return Arithmetic(halves[0] if halves else working_dtype(result), working_dtype(result))

    @property
    def has_dot(self) -> bool:
        return self.factors in (*HALVES, F32, I8)

    def multiply(self, k: KernelWriter, a: str, b: str, total: str) -> None:
        """Add a @ b to `total`. Unless told otherwise, Triton would round float32 factors to TF32."""
        if self.has_dot:
            precision = f", input_precision={'tf32' if self.tf32 else 'ieee'!r}" if self.factors == F32 else ""
            k.do(f"{total} = dot({a}, {b}, {total}{precision}, out_dtype={type_name(self.sums)})")
        else:
            k.do(f"{total} = {total} + tl.reduce({a}[:, :, None] * {b}[None, :, :], 1, combine_add)")


@dataclass(frozen=True)
class Tile:
    """The part of a product that one instance computes at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int  # of the pipeline that loads tiles ahead

    def fitted(self, rows: Dim, columns: Dim, depth: Dim, arithmetic: Arithmetic) -> Tile:
        """Shrink it to the problem, as far as tensor cores allow. For bytes they take twice the depth."""
        tile = replace(
            self,
            rows=block_for(rows, self.rows, LEAST_SIDE),
            columns=block_for(columns, self.columns, LEAST_SIDE),
            depth=block_for(depth, self.depth, 2 * LEAST_SIDE if arithmetic.factors == I8 else LEAST_SIDE),
        )
        return tile if tile.rows >= _LARGE_ROWS and tile.columns >= _LARGE_COLUMNS else replace(tile, warps=WARPS)
