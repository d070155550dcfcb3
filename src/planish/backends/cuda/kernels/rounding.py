"""Rows to integers.

for each row:                                               an instance each
    for each piece: centre, scale and rotate it, and keep its greatest magnitudes
    for int16, for each piece: sum the squares
    for each piece: round, and store the codes
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from planish.backends.cuda.elementwise import apply
from planish.backends.cuda.kernels.registry import Sizes, candidates_for
from planish.backends.cuda.writing import KernelWriter, StepWriter, block_for, literal, type_name
from planish.ir import dims
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import F32, I16, I32
from planish.lowering.candidates import Candidate, OpaqueCall
from planish.ops import RoundRows
from planish.ops.rounding import LEAST_STEP, ROW_LENGTH
from planish.ops.views import fixed

_LONGEST_PIECE = 1024


@dataclass(frozen=True)
class RoundRowsKernel:
    op: RoundRows

    name = "round"

    def emit(self, step: StepWriter, result: Tensor, *operands: Tensor) -> None:
        op, rows = self.op, dims.product(result.shape[:-1])
        depth, filled = fixed((operands[-1].shape[0], result.shape[-1]))
        width, least = block_for(filled, _LONGEST_PIECE, op.rotation), literal(LEAST_STEP, F32)
        step.counts_to(rows * filled)
        with step.kernel("round_rows", rows) as k:
            codes, steps, x, means, factors = (k.start_of(each.load) for each in (result, *operands))

            @contextmanager
            def pieces() -> Iterator[tuple[str, str]]:
                with k.loop(str(depth), width) as start:
                    at = k.let(f"{start} + tl.arange(0, {width})")
                    row, mean, factor = (
                        k.let(f"tl.load({each} + {at}, {at} < {depth}, 0.0)")
                        for each in (f"{x} + {k.instance} * {depth}", means, factors)
                    )
                    yield at, _rotated(k, k.let(f"({row} - {mean}) * {factor}"), width, op.rotation)

            # As integers, magnitudes keep their order, and a NaN is the greatest.
            peaks = k.filled([width], 0, I32)
            with pieces() as (_, piece):
                k.do(f"{peaks} = tl.maximum({peaks}, {piece}.to(tl.int32, bitcast=True) & 0x7FFFFFFF)")
            peak = k.let(f"tl.reduce({peaks}, 0, combine_max).to(tl.float32, bitcast=True)")
            size = apply(k, "div", F32, peak, literal(127, F32))
            if op.dtype == I16:  # in units of the peak, where no square overflows
                unit, squares = k.let(f"tl.maximum({peak}, {least})"), k.filled([width], 0, F32)
                with pieces() as (_, piece):
                    part = apply(k, "div", F32, piece, unit)
                    k.do(f"{squares} = {squares} + {part} * {part}")
                length = apply(k, "sqrt", F32, k.let(f"tl.reduce({squares}, 0, combine_add)"))
                size = k.let(f"{length} * {literal(1 / ROW_LENGTH, F32)} * {unit}")
            is_finite = f"{peak} < {literal(math.inf, F32)}"
            size = k.let(f"tl.where({is_finite}, tl.maximum({size}, {least}), {literal(math.nan, F32)})")
            k.do(f"tl.store({steps} + {k.instance}, {size})")
            inverse = apply(k, "div", F32, literal(1, F32), size)
            with pieces() as (at, piece):
                whole = apply(k, "round", F32, k.let(f"tl.where({is_finite}, {piece} * {inverse}, 0.0)"))
                code = f"({whole}.to(tl.int32) + {op.zero}).to({type_name(op.dtype)})"
                k.do(f"tl.store({codes} + {k.instance} * {filled} + {at}, {code}, {at} < {filled})")


def _rotated(k: KernelWriter, x: str, width: int, size: int) -> str:
    """Each stage pairs neighbours, and puts their sums before their differences. The last one restores the order."""
    for _ in range(size.bit_length() - 1):
        pair = k.let(f"tl.split(tl.reshape({x}, [{width // size}, {size // 2}, 2]))")
        both = f"tl.join({pair}[0] + {pair}[1], {pair}[0] - {pair}[1])"
        x = k.let(f"tl.reshape(tl.permute({both}, [0, 2, 1]), [{width}])")
    return x


@candidates_for(RoundRows)
def _round_rows(op: RoundRows, node: Node, sizes: Sizes) -> list[Candidate]:
    return [Candidate(OpaqueCall(RoundRowsKernel(op)))]
