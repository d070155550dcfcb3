"""The generic loop, which evaluates any fused expression of elementwise and indexing operators.

for each tile of the result, in the order of its memory:            shared between the threads
    transpose the tile of each operand that lies across the rows
    for each row and vector: evaluate and store
"""

from collections.abc import Sequence
from dataclasses import dataclass

from planish.backends.cpu.kernels.transposing import crossing_loads, transposer
from planish.backends.cpu.language import Int, Kernel, Lanes, ceil_div, dot, larger, smaller, times
from planish.backends.cpu.points import Point, cycles
from planish.ir import dims
from planish.ir.tensors import Load, Tensor, coalesce, memory_order
from planish.ir.types import F32

# A tile is a piece of one row, or as many short rows as fit. Finding its place takes a few divisions.
_TILE_VECTORS = 64
# Where rows share their cache lines, a tile has this many columns, so that it stays in the first-level cache.
_SHARED_COLUMNS = 128


@dataclass(frozen=True)
class Loop:
    """Follows the order in which the result lies in memory."""

    name, kind = "loop", "loop"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        width = k.target.lanes(F32)
        (result,), _ = coalesce([result], memory_order(range(result.rank), result.strides))
        *outer, inner = result.shape
        if outer and dims.provably(width // 4 - inner) and not dims.provably(inner - outer[-1]):
            # Mostly empty vectors are worse than strided ones.
            return _emit_tiles(k, _as_rows(result, len(outer)), width // 4, _SHARED_COLUMNS // width)
        for axis in reversed(range(len(outer))):
            if crossing := crossing_loads(turned := _as_rows(result, axis), width):
                return _emit_tiles(k, turned, width, _SHARED_COLUMNS // width, crossing)
        height = larger(_TILE_VECTORS // ceil_div(k.dim(inner), width), 1) if outer else 1
        _emit_tiles(k, result if outer else result.broadcast((1, inner)), height, _TILE_VECTORS)


def _as_rows(result: Tensor, axis: int) -> Tensor:
    """Make an axis the last but one."""
    others = [each for each in range(result.rank) if each != axis]
    return result.transpose([*others[:-1], axis, others[-1]])


def _emit_tiles(k: Kernel, result: Tensor, height: Int, length: int, crossing: Sequence[Load] = ()) -> None:
    """A tile has up to `height` rows of up to `length` vectors."""
    width = k.target.lanes(F32)
    *outer, rows, columns = k.dims(result.shape)
    vectors, pitch = ceil_div(columns, width), length * width
    tiles = {load: k.scratch(load.dtype, height * pitch) for load in crossing}
    counts = [*outer, ceil_div(rows, height), ceil_div(vectors, length)]
    for start, stop in k.parallel(times(counts), smaller(rows, height) * smaller(vectors, length) * cycles(result)):
        for *index, down, across in k.walk(counts, start, stop):
            top, first = down * height, 0 if isinstance(vectors, int) and vectors <= length else across * length
            tall = 1 if 1 in (x for x in (rows, height) if isinstance(x, int)) else smaller(rows - top, height)
            for load, tile in tiles.items():
                strides, left = k.dims(load.position.strides), first * width
                corner = k.start_of(Tensor(result.shape, load)) + dot([*index, top, left], strides)
                wide = smaller(columns - left, pitch)
                k.call(transposer(k.library, load.dtype, pitch), corner, strides[-1], tall, wide, tile)
            for row in k.loop(tall):
                for lanes in k.vectors_between(first, smaller(first + length, vectors), width, columns):
                    point = Point(k, [*index, top + row], lanes)
                    for load, tile in tiles.items():
                        point.staged[load] = tile[Lanes(row * pitch + lanes.start - first * width, width)]
                    point.write(result)


@dataclass(frozen=True)
class OrderedLoop:
    """One thread, in row-major order. A vector is stored as a whole only if its elements are neighbours."""

    name = "orderedloop"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        (result,), _ = coalesce([result], range(result.rank))
        target = Tensor(result.shape, result.load)
        independent = target.strides[-1] == 1 and all(p.strides[-1] == 0 for p in target.positions[1:])
        width, lookups = k.target.lanes(F32), target.load.position.lookups
        may_be_neighbours = any(x.stride == 1 for x in lookups) and not dims.provably(width // 2 - result.shape[-1])
        *rows, columns = k.dims(result.shape)
        for _ in k.parallel(1, times([*rows, columns]) * cycles(result)):
            for row in k.grid(rows):
                for lanes in k.vectors(columns, width if independent or may_be_neighbours else 1):
                    point, is_sure = Point(k, row, lanes), independent or lanes.width == 1
                    for is_whole in [True] if is_sure else point.either_neighbours(target.load.position):
                        if is_whole:
                            point.write(result)
                        else:
                            for lane in k.loop(width if lanes.count is None else lanes.count):
                                Point(k, row, Lanes(lanes.start + lane, 1)).write(result)
