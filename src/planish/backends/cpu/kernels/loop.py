"""The generic loop, which evaluates any fused expression of elementwise and indexing operators.

for each row and vector of the result, in the order of its memory: evaluate and store

Short rows are taken a tile at a time, and so are those that an operand lies across, whose tile is first transposed.
"""

from dataclasses import dataclass, replace

from planish.backends.cpu.kernels.transposing import crossing_loads, transposer
from planish.backends.cpu.language import Kernel, Lanes, ceil_div, dot, smaller, times
from planish.backends.cpu.points import Point, cycles
from planish.ir import dims
from planish.ir.tensors import Tensor, coalesce, memory_order
from planish.ir.types import F32

# A tile fits the first-level cache many times.
_TILE_ROWS, _TILE_COLUMNS = 32, 128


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
            _emit_tiles(k, _moved(result, result.rank - 1), _TILE_ROWS)
        elif crossed := [axis for axis in range(len(outer)) if crossing_loads(_moved(result, axis), width)]:
            _emit_tiles(k, _moved(result, crossed[-1]), width, transposes=True)
        elif outer and dims.provably(_TILE_COLUMNS - inner):
            _emit_tiles(k, result, _TILE_ROWS)
        else:
            _emit_runs(k, result)


def _moved(result: Tensor, axis: int) -> Tensor:
    """Make an axis the last but one."""
    others = [each for each in range(result.rank) if each != axis]
    return result.transpose([*others[:-1], axis, others[-1]])


def _emit_tiles(k: Kernel, result: Tensor, height: int, transposes: bool = False) -> None:
    width = k.target.lanes(F32)
    *outer, rows, columns = k.dims(result.shape)
    crossing = crossing_loads(result, width) if transposes else []
    tiles = {load: k.scratch(load.dtype, height * _TILE_COLUMNS) for load in crossing}
    counts = [*outer, ceil_div(rows, height), ceil_div(columns, _TILE_COLUMNS)]
    vectors = smaller(rows, height) * ceil_div(smaller(columns, _TILE_COLUMNS), width)
    for start, stop in k.parallel(times(counts), vectors * cycles(result)):
        for *index, down, across in k.walk(counts, start, stop):
            is_narrow = isinstance(columns, int) and columns <= _TILE_COLUMNS
            top, left = down * height, 0 if is_narrow else across * _TILE_COLUMNS
            tall, wide = smaller(rows - top, height), smaller(columns - left, _TILE_COLUMNS)
            for load, tile in tiles.items():
                strides = k.dims(load.position.strides)
                corner = k.start_of(Tensor(result.shape, load)) + dot([*index, top, left], strides)
                k.call(transposer(k.library, load.dtype, _TILE_COLUMNS), corner, strides[-1], tall, wide, tile)
            for row in k.loop(tall):
                for lanes in k.vectors(wide, width):
                    point = Point(k, [*index, top + row], replace(lanes, start=left + lanes.start))
                    whole = Lanes(row * _TILE_COLUMNS + lanes.start, width)
                    point.staged = {load: tile[whole] for load, tile in tiles.items()}
                    point.write(result)


def _emit_runs(k: Kernel, result: Tensor) -> None:
    width = k.target.lanes(F32)
    *rows, columns = k.dims(result.shape)
    vectors = ceil_div(columns, width)
    for start, stop in k.parallel(times(rows) * vectors, cycles(result)):
        for row, first, last in k.runs([*rows, vectors], start, stop):
            for lanes in k.vectors_between(first, last, width, columns):
                Point(k, row, lanes).write(result)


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
