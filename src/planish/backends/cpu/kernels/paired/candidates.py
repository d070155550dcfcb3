"""When a product is paired, and what its kernel then needs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from planish.backends.cpu.kernels.chains import is_deep
from planish.backends.cpu.kernels.dot_instructions import Dot
from planish.backends.cpu.kernels.gemm import Blocking, Gemm, blockings_for
from planish.backends.cpu.kernels.paired.balance import applied, balance_of, crossed_sums
from planish.backends.cpu.kernels.paired.rows import FloatRows, ShortRows
from planish.backends.cpu.kernels.paired.tile import GROUP, PairedTile
from planish.backends.cpu.kernels.panels import Panels
from planish.backends.cpu.kernels.window import image_layouts
from planish.backends.cpu.language import Kernel
from planish.backends.cpu.targets import Target
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import F32, I16, I32, I64, Array
from planish.ir.weights import Packing, Weight
from planish.lowering.candidates import AsView, Candidate, Choice
from planish.lowering.layouts import channels_last
from planish.ops import Constant, Conv, WindowAxis
from planish.ops.views import fixed

_DOTS = Dot.plain(F32), Dot(I16, I16, I32, 2)
# With fewer words of depth, columns or both together, copying and correcting the rows takes what pairing saves.
_LEAST_WORDS, _LEAST_COLUMNS, _LEAST_SIZE = 48, 64, 8192
# The rows of a tile, by its vectors. Three steps of a panel stay in registers, and a pair needs four more.
_ROWS = {3: 6, 2: 8}
# Weights in int16 must leave the rows half of the range.
_LEAST_ROOM = 1 << 14
# Added to the tactic of the blocking.
_TACTICS = 20
# The blockings that a quick build tries.
_PROMISING = (1, 3, 10)

# The factors of the weights' packing, and the arrays that the rows take.
_Prepared = tuple[tuple[bytes, ...], list[Array]]


@dataclass(frozen=True)
class PairedKernel:
    tile: PairedTile
    blocking: Blocking
    channels: int
    window: tuple[WindowAxis, ...] | None  # of a convolution

    kind = "gemm"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        x, weights, *further = operands
        if self.window is not None:
            result, x = (each.transpose(channels_last(each.rank)) for each in (result, x))
        x, kind = x.slice(x.rank - 1, 0, self.channels), FloatRows if x.dtype == F32 else ShortRows
        rows = kind(k, self.tile, x, self.window or (), *map(k.start_of, further))
        Gemm(k, self.blocking, result, rows, Panels(k, self.tile, weights)).emit()


def paired_dot(node: Node, target: Target) -> Dot | None:
    """None unless a matmul or a convolution is of the kind and size for it. Its weights have the last word."""
    x, weights = node.inputs
    dot = next((d for d in _DOTS if (d.left, d.right, d.sums) == (x.dtype, weights.dtype, node.output.dtype)), None)
    if not (dot and target.has_adders and isinstance(weights.op, Constant)):
        return None
    if node.op.groups > 1 if isinstance(node.op, Conv) else weights.rank != 2:
        return None
    columns, channels, taps = _sizes(node)
    words = channels * taps // dot.group
    is_large = words >= _LEAST_WORDS and columns >= _LEAST_COLUMNS and words * columns >= _LEAST_SIZE
    is_whole = channels % (dot.group * (GROUP if taps > 1 else 1)) == 0
    return dot if is_large and is_whole and not is_deep(channels * taps) else None


def _sizes(node: Node) -> tuple[int, int, int]:
    first, second, *taps = fixed(node.inputs[1].shape)
    return (first, second, math.prod(taps)) if isinstance(node.op, Conv) else (second, first, 1)


def paired(node: Node, target: Target) -> Iterator[Candidate]:
    if not (dot := paired_dot(node, target)):
        return
    (x, weights), (columns, channels, taps) = node.inputs, _sizes(node)
    assert isinstance(weights.op, Constant)
    window, tile = node.op.window if isinstance(node.op, Conv) else None, _tile(target, dot, columns)
    shape, order = ((channels, columns), (0, 1)) if window is None else ((columns, channels, taps), (2, 1, 0))
    matrix = weights.op.payload.array.reshape(shape).transpose(order).reshape(-1, columns)
    if not (prepared := (_floats if dot.left == F32 else _shorts)(matrix, -columns % tile.width)):
        return
    packing = Packing(dot.right, shape, order, tile.width, interleave=dot.group, factors=prepared[0])
    needs = AsView(dot.left, x.rank - 1 if window is None else 1), packing
    further = tuple(map(Weight.of, prepared[1]))
    for tactic, blocking in blockings_for(target, dot, len(matrix), 1, columns, True, adapts=window is None).items():
        if not blocking.vectors:
            choice = Choice(PairedKernel(tile, blocking, channels, window), needs, dot.sums, further)
            layouts = () if window is None else image_layouts(node)
            method = "pairing" if dot.left == F32 else ""
            yield Candidate(choice, _TACTICS + tactic, layouts, window is None and tactic in _PROMISING, method)


def _floats(matrix: Array, padding: int) -> _Prepared | None:
    if not (balance := balance_of(matrix)):
        return None
    by_column = (np.pad(each, (0, padding)) for each in (balance.crossed, 1 / balance.columns))
    factors = applied(balance.depths).tobytes(), applied(balance.columns).tobytes()
    return factors, [*by_column, 1 / balance.depths, np.array([1 / (len(matrix) * balance.unit**2)], F32)]


def _shorts(matrix: Array, padding: int) -> _Prepared | None:
    if (room := np.iinfo(I16).max - max(int(matrix.max()), -int(matrix.min()))) < _LEAST_ROOM:
        return None
    crossed = crossed_sums(matrix[0::2], I64) + crossed_sums(matrix[1::2], I64)
    return (), [np.pad(crossed, (0, padding)).astype(I32), np.array([room], I32)]


def _tile(target: Target, dot: Dot, columns: int) -> PairedTile:
    """Two vectors, unless that would leave one alone in the last panel and three would not."""
    lanes = target.lanes(F32)
    vectors = 3 if -(-columns // lanes) % 6 in (3, 5) else 2
    return PairedTile(dot, _ROWS[vectors], vectors, lanes, False)
