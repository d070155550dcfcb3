"""Stores that may meet an element twice, and must end as if they had happened in row-major order."""

from dataclasses import dataclass, replace

from planish.backends.cuda.kernels.loop import everywhere
from planish.backends.cuda.points import Point
from planish.backends.cuda.writing import Index, Script, block_for
from planish.ir import dims
from planish.ir.tensors import Apply, Load, Position, Store, Tensor, coalesce, dense_strides
from planish.ir.types import F32, F64, I32, I64, U32, U64
from planish.ops import Elementwise

# Order matters to none of these, except for the rounding of a sum of floats.
_ATOMIC = {"add": (I32, I64, U32, U64, F32, F64), "min": (I32, I64), "max": (I32, I64)}


@dataclass(frozen=True)
class OrderedLoop:
    def emit(self, script: Script, result: Tensor, *operands: Tensor) -> None:
        (result,), _ = coalesce([result], range(result.rank))
        assert isinstance(result.expr, Store)
        match result.expr.value:
            case Apply(Elementwise(combiner), dtype, (old, update)) if old == result.load:
                if dtype not in _ATOMIC.get(combiner, ()):
                    return _one_by_one(script, result)
                with everywhere(script, "scatter", result.shape) as point:
                    point.store(result.load, point.evaluate(update).text, by=f"atomic_{combiner}")
            case _:
                _last_wins(script, result)


def _last_wins(script: Script, result: Tensor) -> None:
    """Each update bids its number for its element, in a table that is laid out like the target."""
    position = replace(result.load.position, offset=0)
    spans = [*zip(result.shape, position.strides), *((lookup.size, lookup.stride) for lookup in position.lookups)]
    bids = Load(script.scratch(I64, 1 + dims.total((size - 1) * stride for size, stride in spans)), position)
    number = Position(dense_strides(result.shape))
    with everywhere(script, "scatter_clear", result.shape) as point:
        point.store(bids, "0")
    with everywhere(script, "scatter_bid", result.shape) as point:
        point.store(bids, point.evaluate(number).text, by="atomic_max")
    with everywhere(script, "scatter", result.shape) as point:
        point.write(result, only=point.k.let(f"{point.evaluate(bids).text} == {point.evaluate(number).text}"))


def _one_by_one(script: Script, result: Tensor) -> None:
    """Lanes lie along the axes on which the target moves by itself, so no two of them ever meet."""
    groups = ([axis for axis in range(result.rank) if (result.strides[axis] == 0) == turn] for turn in (True, False))
    (result,), (count, _) = coalesce([result], *groups)
    turns, width = dims.product(result.shape[:count]), dims.product(result.shape[count:])
    block = block_for(width, 128)
    with script.kernel("scatter_in_order", dims.ceildiv(width, block), warps=1) as k:
        across = k.unravel(k.lanes(f"{k.program} * {block}", block, width), result.shape[count:])
        with k.loop(k.size(turns)) as turn:
            Point(k, [*k.unravel(Index(turn), result.shape[:count]), *across]).write(result)
            k.do("tl.debug_barrier()")  # the thread that reads an element next need not be the one that wrote it
