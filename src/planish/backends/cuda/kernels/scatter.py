"""Scatter: stores that may meet an element twice, and must end as if they had happened in row-major order.

Where the order is of no matter, each update is an atomic operation. A plain store takes three generic loops:

    clear the bid of each element that is met
    bid each update's number for its element, by an atomic maximum
    store the updates whose bids have won

Any other way to combine goes one update at a time:

    for each block of lanes that cannot meet:                   an instance each
        for each update: read, combine, store, and wait for the other lanes
"""

from dataclasses import dataclass, replace

from planish.backends.cuda.kernels.loop import everywhere
from planish.backends.cuda.points import Point
from planish.backends.cuda.writing import Index, StepWriter, block_for
from planish.ir import dims
from planish.ir.tensors import Apply, Load, Position, Store, Tensor, coalesce, dense_strides
from planish.ir.types import F32, F64, I32, I64, U32, U64
from planish.ops import Elementwise

# Order matters to none of these, except for the rounding of a sum of floats.
_ATOMIC = {"add": (I32, I64, U32, U64, F32, F64), "min": (I32, I64), "max": (I32, I64)}
# Four elements for each thread of one warp, whose barrier costs next to nothing.
_IN_ORDER_BLOCK = 128


@dataclass(frozen=True)
class OrderedLoop:
    name = "orderedloop"

    def emit(self, step: StepWriter, result: Tensor, *operands: Tensor) -> None:
        (result,), _ = coalesce([result], range(result.rank))
        assert isinstance(result.expr, Store)
        match result.expr.value:
            case Apply(Elementwise(combiner), dtype, (old, update)) if old == result.load:
                if dtype not in _ATOMIC.get(combiner, ()):
                    return _one_by_one(step, result)
                with everywhere(step, "scatter", result.shape) as point:
                    point.store(result.load, point.evaluate(update).text, by=f"atomic_{combiner}")
            case _:
                _last_wins(step, result)


def _last_wins(step: StepWriter, result: Tensor) -> None:
    """Let each update bid its number for its element, in a table that is laid out like the target."""
    position = replace(result.load.position, offset=0)
    spans = [*zip(result.shape, position.strides), *((lookup.size, lookup.stride) for lookup in position.lookups)]
    bids = Load(step.scratch(I64, 1 + dims.total((size - 1) * stride for size, stride in spans)), position)
    number = Position(dense_strides(result.shape))
    with everywhere(step, "scatter_clear", result.shape) as point:
        point.store(bids, "0")
    with everywhere(step, "scatter_bid", result.shape) as point:
        point.store(bids, point.evaluate(number).text, by="atomic_max")
    with everywhere(step, "scatter", result.shape) as point:
        point.write(result, only=point.k.let(f"{point.evaluate(bids).text} == {point.evaluate(number).text}"))


def _one_by_one(step: StepWriter, result: Tensor) -> None:
    """Take the updates in turn. Lanes lie along the axes on which the target moves by itself, so they never meet."""
    groups = ([axis for axis in range(result.rank) if (result.strides[axis] == 0) == turn] for turn in (True, False))
    (result,), (count, _) = coalesce([result], *groups)
    turns, width = dims.product(result.shape[:count]), dims.product(result.shape[count:])
    block = block_for(width, _IN_ORDER_BLOCK)
    with step.kernel("scatter_in_order", dims.ceildiv(width, block), warps=1) as k:
        across = k.unravel(k.lanes(f"{k.instance} * {block}", block, width), result.shape[count:])
        with k.loop(k.size(turns)) as turn:
            Point(k, [*k.unravel(Index(turn), result.shape[:count]), *across]).write(result)
            k.do("tl.debug_barrier()")  # the thread that reads an element next need not be the one that wrote it
