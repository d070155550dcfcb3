"""Products of rows that are rounded to bytes with weights of 4 or 8 bits, which are decoded inside the dot product.

A lane is a column, and holds four bytes of its codes. No sum crosses lanes, and a block's integer sum is exact, so one
layout serves a single row at the speed of memory and many rows at that of the dot products, with the same bits.

    for each row and block: rotate, and round to bytes          a first kernel
    for each block of rows and panel of columns:                shared between the threads
        for each strip of rows:
            for each block of the depth: integer sums, scaled into float32
            epilogue
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planish.backends.cpu.halves import widen
from planish.backends.cpu.kernels.microkernel import Strips
from planish.backends.cpu.kernels.rounding import nearest, rotated
from planish.backends.cpu.language import (
    Function,
    Int,
    Kernel,
    Lanes,
    Library,
    Pointer,
    Val,
    Variable,
    ceil_div,
    fma,
    larger,
    select,
    times,
    unravel,
)
from planish.backends.cpu.language.special import dot_quads, dot_signed_quads, dot_small_quads
from planish.backends.cpu.points import Point, cycles
from planish.backends.cpu.targets import Target
from planish.ir import records
from planish.ir.graph import Node
from planish.ir.tensors import Load, Tensor, coalesce
from planish.ir.types import F16, F32, I8, I32, U8, U16, DType, TensorType
from planish.ir.weights import Packing
from planish.lowering.candidates import AsExpression, Choice, Prelude
from planish.ops import BlockMatMul
from planish.ops.folding import array_of
from planish.ops.products import LEAST_ROUNDED
from planish.ops.views import fixed
from planish.system import CACHE_LINE

# How far ahead the codes are fetched.
_AHEAD_BYTES = 4096
# What a core reads from memory in a cycle. It only decides how finely work is shared.
_BYTES_PER_CYCLE = 8


@dataclass(frozen=True)
class Rounded:
    """A rounded row: its bytes, and then for each block its scale and the sum of its bytes."""

    op: BlockMatMul
    depth: int

    name = "round"

    @property
    def blocks(self) -> int:
        return self.depth // self.op.block

    @property
    def size(self) -> int:
        size = self.depth + 8 * self.blocks
        return size + -size % CACHE_LINE

    def scale_and_sum(self, row: Pointer, block: Int) -> tuple[Pointer, Pointer]:
        place = row + (self.depth + 8 * block)
        return place.viewed_as(F32), (place + 4).viewed_as(I32)

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        (x,), op = operands, self.op
        width = max(math.gcd(op.block, 4 * k.target.lanes(F32)), op.rotation)
        rows, turned = k.dims(x.shape[:-1]), k.scratch(F32, op.block)
        tasks = [times(rows), self.blocks]
        for start, stop in k.parallel(times(tasks), op.block // k.target.lanes(F32) * (cycles(x) // 4 + 8)):
            # A step's weights have pushed the vectors that are read here out of every cache.
            for load in dict.fromkeys(records.find(x.expr, Load)):
                if set(load.position.strides[:-1]) == {0} and load.position.strides[-1] == 1:
                    for at in k.loop(self.depth, step=CACHE_LINE // load.dtype.itemsize):
                        (k.start_of(Tensor(x.shape, load)) + at).prefetch(near=True)
            for row, block in k.walk(tasks, start, stop):
                # As integers, magnitudes keep their order, and a NaN is the greatest.
                peaks, index = k.variable(0, I32, width), unravel(row, rows)
                for at in k.loop(op.block, step=width):
                    numbers = Point(k, index, Lanes(block * op.block + at, width)).read(x)
                    turned[Lanes(at, width)] = numbers = rotated(numbers, op.rotation, k.target.lanes(F32))
                    peaks.value = larger(peaks.value, abs(numbers).bits_as(I32))
                peak = peaks.value.fold(larger).bits_as(F32)
                factor, totals = select(peak > LEAST_ROUNDED, 127 / peak, 0), k.variable(0, I32, width)
                place = k.start_of(result) + row * self.size
                for at in k.loop(op.block, step=width):
                    codes = nearest(turned[Lanes(at, width)] * factor)
                    totals.value, codes = totals.value + codes, codes.to(U8)
                    if op.bits == 4:  # four bytes of codes hold the even depths of eight, and above them the odd ones
                        codes = codes.shuffle([i // 8 * 8 + i % 4 * 2 + i // 4 % 2 for i in range(width)])
                    place[Lanes(block * op.block + at, width)] = codes
                scale, total = self.scale_and_sum(place, block)
                scale[0] = select(peak < math.inf, peak / 127, math.nan)
                total[0] = totals.value.fold(Val.__add__)


@dataclass(frozen=True)
class IntegerBlocksKernel:
    rounded: Rounded
    rows: int  # in a tile
    vectors: int
    zero: int | None  # if all blocks have the same
    scales: DType

    name, kind = "blockmatmul", "gemm"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        left, *weights = operands
        (result,), _ = coalesce([result], range(result.rank - 1), [result.rank - 1])
        *outer, columns = k.dims(result.shape)
        rows, width, depth = times(outer), self.vectors * k.target.lanes(F32), self.rounded.depth
        routine = k.library.shared(self, lambda: self._routine(k.library))
        sums, strips = k.scratch(F32, self.rows * width), Strips.of(rows, self.rows)
        blocks = Strips.of(strips.count, max(k.target.l2_bytes // 4 // (self.rounded.size * self.rows), 4))
        tasks = [blocks.count, ceil_div(columns, width)]
        reading = depth * width * self.rounded.op.bits // (8 * _BYTES_PER_CYCLE)
        for start, stop in k.parallel(times(tasks), larger(rows // blocks.count * depth * self.vectors // 8, reading)):
            for block, panel in k.walk(tasks, start, stop):
                panels = [k.start_of(x) + panel * k.dim(x.strides[0]) for x in weights]
                for strip in k.loop(blocks.start(block + 1), blocks.start(block)):
                    top, bottom = strips.start(strip), strips.start(strip + 1)
                    k.call(routine, bottom - top, k.start_of(left) + top * self.rounded.size, sums, *panels)
                    line = k.variable((sums + -panel * width).address)
                    for index in k.walk(outer, top, bottom):
                        for lanes in k.vectors_between(panel, panel + 1, width, columns):
                            Point(k, index, lanes).write(result, Pointer.at(line.value, F32)[Lanes(lanes.start, width)])
                        line.value = line.value + width * F32.itemsize

    def _routine(self, library: Library) -> Function:
        """Multiply a strip of rounded rows by one panel."""
        f, op, lanes = Function(library, "blocks", 6, effort="light"), self.rounded.op, library.target.lanes(F32)
        left, out, codes, scales, zeros = map(Pointer.at, f.parameters[1:], (U8, F32, U8, self.scales, U8))
        width, steps = self.vectors * lanes, op.block * op.bits // 32
        shift = 128 * _is_signed(op, f.target)
        for rows in f.cases(f.parameters[0], range(self.rows, 0, -1)):
            cells = [(r, v) for r in range(rows) for v in range(self.vectors)]
            for r, v in cells:
                out[Lanes(r * width + v * lanes, lanes)] = 0
            # Few rows take several steps side by side, so that no dot product waits for the one before it.
            chains = math.gcd(steps, 1 << max(self.rows // 2 // rows, 1).bit_length() - 1)
            for block in f.loop(self.rounded.blocks):
                columns = [Lanes(block * width + v * lanes, lanes) for v in range(self.vectors)]
                figures = [self.rounded.scale_and_sum(left + r * self.rounded.size, block) for r in range(rows)]
                starts = [shift - (zeros[x].to(I32) if self.zero is None else self.zero) for x in columns]
                sums = [
                    {(r, v): f.variable(0 if chain else figures[r][1][0] * starts[v], I32, lanes) for r, v in cells}
                    for chain in range(chains)
                ]
                for x in [scales] if self.zero is not None else [scales, zeros]:
                    for at in range(0, width, CACHE_LINE // x.dtype.itemsize):
                        (x + ((block + 8) * width + at)).prefetch()
                for step in f.loop(steps, step=chains):
                    first = block * steps + step
                    for chain, own in enumerate(sums):
                        row = left + (first + chain) * (32 // op.bits)
                        self._step(f, own, [row + r * self.rounded.size for r in range(rows)], codes, first + chain)
                for r, v in cells:
                    total, *others = (own[r, v].value for own in sums)
                    place, scale = Lanes(r * width + v * lanes, lanes), widen(scales[columns[v]]) * figures[r][0][0]
                    out[place] = fma(sum(others, total).to(F32), scale, out[place])
        f.finish()
        return f

    def _step(
        self, f: Function, sums: dict[tuple[int, int], Variable], rows: Sequence[Pointer], codes: Pointer, step: Int
    ) -> None:
        """Four bytes of each column's codes."""
        op, target, size = self.rounded.op, f.target, f.target.vector_bytes
        line = codes + step * (self.vectors * size)
        for at in range(0, self.vectors * size, CACHE_LINE):
            (line + (_AHEAD_BYTES + at)).prefetch()
        loaded = [line[Lanes(v * size, size)] for v in range(self.vectors)]
        for half in range(8 // op.bits):
            columns = [(x.bits_as(U16) >> 4).bits_as(U8) if half else x for x in loaded]
            columns = [x & 15 if op.bits == 4 else x ^ 128 if _is_signed(op, target) else x for x in columns]
            for r, row in enumerate(rows):
                quad = (row + 4 * half).viewed_as(I32)[0].spread(size // 4).bits_as(I8)
                for v, column in enumerate(columns):
                    sums[r, v].value = _dot(op, target, sums[r, v].value, column, quad)
            f.keep_order()


def _is_signed(op: BlockMatMul, target: Target) -> bool:
    """Whether codes of 8 bits are taken as signed, since only VNNI multiplies all unsigned bytes without saturating."""
    return op.bits == 8 and "vnni" not in target.dots


def _dot(op: BlockMatMul, target: Target, total: Val, codes: Val, quad: Val) -> Val:
    if "vnni" in target.dots:
        return dot_quads(total, codes, quad)
    if target.vector_bytes < 32:
        return dot_quads(total, codes.bits_as(I8), quad)
    return dot_small_quads(total, codes, quad) if op.bits == 4 else dot_signed_quads(total, codes.bits_as(I8), quad)


def integer_blocks(op: BlockMatMul, node: Node, target: Target) -> Choice:
    x, codes, scales, zeros = node.inputs
    rounded = Rounded(op, fixed(scales.shape)[0] * op.block)
    rows, vectors = (8, 2) if target.vector_bytes == 64 else (4, 2 if target.processor.architecture == "x86_64" else 4)
    figures, points, width = array_of(scales), array_of(zeros), vectors * target.lanes(F32)
    assert figures is not None and points is not None
    with np.errstate(all="ignore"):
        dtype = F16 if (figures.astype(F16) == figures).all() else F32
    zero = int(points.flat[0]) if (points == points.flat[0]).all() else None
    needs = (
        AsExpression(F32),
        Packing(U8, fixed(codes.shape), (0, 1), width, interleave=4),
        Packing(dtype, figures.shape, (0, 1), width),
        Packing(U8, points.shape, (0, 1), width),
    )
    prelude = Prelude(rounded, 1, TensorType(U8, (*x.shape[:-1], rounded.size)))
    return Choice(IntegerBlocksKernel(rounded, rows, vectors, zero, dtype), needs, F32, prelude=prelude)
