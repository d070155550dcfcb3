"""A gather whose indices merely count is a view."""

from dataclasses import dataclass

import numpy as np

from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ops import Elementwise, Gather, Iota, Reshape, Slice
from planish.ops.build import broadcast, reshape, sliced
from planish.ops.folding import array_of, elements_of
from planish.passes.broadcasts import aligned, unexpanded
from planish.passes.rules import Declined, Outcome, rewrite


@dataclass(frozen=True)
class _Count:
    """The elements start, start + 1, and so on, in row-major order."""

    start: Dim
    size: Dim


@rewrite(lambda gather: gather(...))
def gather_as_view(gather: Gather, result: Value) -> Outcome:
    """x[i + arange(n)] -> x[i : i + n], for each of the indices."""
    x, *given = result.operands
    indices = [unexpanded(index) for index in given]
    counts = [count for index in indices if (count := _count_in(index))]
    if len(counts) < len(indices):
        return None
    rank = result.rank - x.rank + len(indices)
    shapes = [aligned(index.shape, rank) for index in indices]
    walked = [axis for shape in shapes for axis, size in enumerate(shape) if size != 1]
    if walked != sorted(set(walked)):
        return Declined("the indices do not walk separate axes in order")

    cuts = []
    for axis, count in enumerate(counts, gather.axis):
        length, start = x.shape[axis], count.start
        if gather.wraps and not gather.clamps and dims.provably(-start - count.size):
            start += length
        elif not dims.provably(start):
            return Declined("the indices may be negative")
        least, most = dims.bounds(dims.both(start, length - start - count.size))
        # A slice checks its range as the gather did, but also where a broadcast to nothing left no index to check.
        checks_alike = not gather.clamps and (indices == given or dims.provably(length - 1))
        if least < 0 and (most < 0 or not checks_alike):
            return Declined("the indices may leave the axis")
        cuts.append((axis, start, count.size))

    picked = [dims.product(sizes) for sizes in zip(*shapes)]
    shape = (*x.shape[: gather.axis], *picked, *x.shape[gather.axis + len(indices) :])
    for cut in cuts:
        x = sliced(x, *cut)
    return broadcast(reshape(x, shape), result.shape)


def _count_in(index: Value, depth: int = 6) -> _Count | None:
    size = index.type.size
    if size == 1 and (known := elements_of(index)) is not None:
        return _Count(known.flat[0], 1)
    if (array := array_of(index)) is not None:
        counts = array.size > 0 and np.all(np.diff(array.ravel().astype(np.int64)) == 1)
        return _Count(int(array.flat[0]), array.size) if counts else None
    match index.op if depth else None:
        case Iota():
            return _Count(0, size)
        case Reshape():
            return _count_in(index.operands[0], depth - 1)
        case Slice(_, start, length, 1) if length == size and (whole := _count_in(index.operands[0], depth - 1)):
            return _Count(whole.start + start, size)
        case Elementwise("add"):
            a, b = (_count_in(operand, depth - 1) for operand in index.operands)
            if a and b and 1 in (a.size, b.size):
                return _Count(a.start + b.start, size)
    return None
