"""The product of two tiles, which matmul, convolution and attention share."""

from __future__ import annotations

from dataclasses import dataclass, replace

from planish.backends.cuda.writing import Kernel, block_for, type_name, working_dtype
from planish.ir.dims import Dim
from planish.ir.types import F32, HALVES, I8, I32, INTEGERS, U8, DType

# The smallest side that tensor cores take.
LEAST_SIDE = 16


@dataclass(frozen=True)
class Arithmetic:
    factors: DType
    sums: DType
    tf32: bool = False

    @staticmethod
    def of(result: DType, a: DType, b: DType) -> Arithmetic:
        """The narrowest factors that hold both operands exactly."""
        if result in INTEGERS:
            sums = I32 if result.itemsize < 4 else result
            return Arithmetic(I8 if a == b == I8 else sums, sums)
        halves = [half for half in HALVES if half in (a, b) and {a, b} <= {half, I8, U8}]
        return Arithmetic(halves[0] if halves else working_dtype(result), working_dtype(result))

    @property
    def has_dot(self) -> bool:
        return self.factors in (*HALVES, F32, I8)

    def multiply(self, k: Kernel, a: str, b: str, total: str) -> None:
        """total += a @ b. Unless told otherwise, Triton would round float32 factors to TF32."""
        if self.has_dot:
            precision = f", input_precision={'tf32' if self.tf32 else 'ieee'!r}" * (self.factors == F32)
            k.do(f"{total} = dot({a}, {b}, {total}{precision}, out_dtype={type_name(self.sums)})")
        else:
            k.do(f"{total} = {total} + tl.reduce({a}[:, :, None] * {b}[None, :, :], 1, combine_add)")


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def fitted(self, rows: Dim, columns: Dim, depth: Dim, arithmetic: Arithmetic) -> Tile:
        """No larger than the problem."""
        tile = replace(
            self,
            rows=block_for(rows, self.rows, LEAST_SIDE),
            columns=block_for(columns, self.columns, LEAST_SIDE),
            depth=block_for(depth, self.depth, 2 * LEAST_SIDE if arithmetic.factors == I8 else LEAST_SIDE),
        )
        return tile if tile.rows >= 128 and tile.columns >= 64 else replace(tile, warps=4)
