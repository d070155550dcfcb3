"""A convolution that only mixes channels moves before an upsampling, which only mixes pixels."""

import math
from functools import cache

import numpy as np

from planish.ir import dims
from planish.ir.dims import Shape
from planish.ir.graph import Graph, Value
from planish.ir.size_hints import likely_size
from planish.ir.types import F32, F64, Array
from planish.ops import Concat, Conv, Elementwise, Gather, WindowAxis
from planish.ops.build import concat, sliced
from planish.ops.folding import array_of, constant
from planish.passes.broadcasts import aligned
from planish.passes.rules import Declined, Outcome, apply_rules, readers, rewrite

# With fewer channels, the products that are saved do not pay for another step.
_FEWEST_CHANNELS = 16
# The sum of a filter's weighted taps is no deeper than this.
_DEEPEST = 8


def move_upsampling(graph: Graph) -> Graph:
    resizes = any(isinstance(node.op, Gather) and node.op.clamps for node in graph.walk())
    return apply_rules(graph, [convolve_before_upsampling]) if resizes else graph


@rewrite(lambda conv, x, weights: conv(x, weights))
def convolve_before_upsampling(conv: Conv, x: Value, weights: Value, result: Value) -> Outcome:
    """conv(concat(up(a), b)) -> up(conv(a)) + conv(b), in a decoder or a feature pyramid."""
    array = array_of(weights)
    if array is None or conv != _pointwise(x) or x.dtype not in (F32, F64):
        return None
    pieces = list(x.operands) if x.op == Concat(1) else [x]
    start = 0
    for number, piece in enumerate(pieces):
        if not isinstance(channels := piece.shape[1], int):
            return None
        small = _before_upsampling(piece)
        if small is not piece and channels >= _FEWEST_CHANNELS:
            if readers(weights) > 1:
                return Declined("the weights have another reader, and would be stored twice")
            own = range(start, start + channels)
            # Shrunk by a power of two, no sum of a huge pixel overflows, which a weight of 0 would turn into NaN.
            gain = 2.0 ** max(math.frexp(np.abs(array[:, own]).sum(axis=1).max(initial=0))[1], 0)
            total = _spelled(_upsampled(piece, small, _mixed(small, array[:, own] / gain)) * gain, result.shape)
            if others := pieces[:number] + pieces[number + 1 :]:
                rest = array[:, [channel for channel in range(array.shape[1]) if channel not in own]]
                total += _spelled(_mixed(concat(others, 1), rest), result.shape)
            return total
        start += channels
    return None


def _pointwise(x: Value) -> Conv:
    return Conv(tuple(WindowAxis(1, 1, 1, 0, size) for size in x.shape[2:]))


def _mixed(x: Value, weights: Array) -> Value:
    return _pointwise(x)(x, constant(weights))


def _spelled(x: Value, shape: Shape) -> Value:
    """Give a value these formulas for its sizes. A concat's pieces may each have their own, which checks make equal."""
    for axis, size in enumerate(shape):
        x = x if x.shape[axis] == size else sliced(x, axis, 0, size)
    return x


def _before_upsampling(y: Value) -> Value:
    """What a value was resized from, if that has at least doubled the pixels; or else the value itself."""
    x = y
    while (source := _resized_from(x, _DEEPEST)) is not None and _pixels(source) < _pixels(x):
        x = source
    return x if 2 * _pixels(x) <= _pixels(y) else y


def _pixels(x: Value) -> int:
    return likely_size(dims.product(x.shape[2:]))


def _resized_from(y: Value, depth: int) -> Value | None:
    """The one value of whose pixels this is a weighted sum, with the same weights in every channel."""
    if isinstance(y.op, Gather):
        return y.operands[0] if y.op.clamps and y.op.axis >= 2 and y.operands[0].rank == y.rank else None
    sources = {_resized_from(term, depth - 1) for term in _terms(y)} if depth else set()
    return sources.pop() if len(sources) == 1 else None


def _terms(y: Value) -> list[Value]:
    """The operands that have channels, if the value is linear in them."""
    function = y.op.function if isinstance(y.op, Elementwise) else None
    places = [place for place, x in enumerate(y.operands) if function and aligned(x.shape, y.rank)[1] != 1]
    is_linear = (function, places) in [("add", [0, 1]), ("mul", [0]), ("mul", [1]), ("where", [1, 2])]
    terms = [y.operands[place] for place in places]
    return terms if is_linear and all(term.shape[:2] == y.shape[:2] and term.rank == y.rank for term in terms) else []


def _upsampled(large: Value, small: Value, instead: Value) -> Value:
    """What made `large` of `small`, done to another value."""

    @cache
    def again(y: Value) -> Value:
        if y is small:
            return instead
        assert y.node
        terms = y.operands[:1] if isinstance(y.op, Gather) else _terms(y)
        return y.node.op(*(again(x) if x in terms else x for x in y.operands))

    return again(large)
