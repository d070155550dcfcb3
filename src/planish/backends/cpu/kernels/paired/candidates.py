"""When a product is paired, and what its kernel then needs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from planish.backends.cpu.kernels.chains import is_deep
from planish.backends.cpu.kernels.dot_instructions import Dot
from planish.backends.cpu.kernels.gemm import Blocking, Gemm, blockings_for
from planish.backends.cpu.kernels.paired.balance import applied, balance_of
from planish.backends.cpu.kernels.paired.rows import PairedRows
from planish.backends.cpu.kernels.paired.tile import GROUP, PairedTile
from planish.backends.cpu.kernels.panels import Panels
from planish.backends.cpu.kernels.window import image_layouts
from planish.backends.cpu.language import Kernel
from planish.backends.cpu.targets import Target
from planish.ir.graph import Node
from planish.ir.payload import Payload
from planish.ir.tensors import Tensor
from planish.ir.types import F32, Array
from planish.ir.weights import Packing, Weight
from planish.lowering.candidates import AsView, Candidate, Choice
from planish.lowering.layouts import channels_last
from planish.ops import Constant, Conv, WindowAxis
from planish.ops.views import fixed

# With less, copying and correcting the rows takes what pairing saves.
_LEAST_DEPTH, _LEAST_COLUMNS = 64, 96
# The rows of a tile, by its vectors. Three steps of a panel stay in registers, and a pair needs four more.
_ROWS = {3: 6, 2: 8}
# Added to the tactic of the blocking.
_TACTICS = 20


@dataclass(frozen=True)
class PairedKernel:
    tile: PairedTile
    blocking: Blocking
    channels: int
    window: tuple[WindowAxis, ...] | None  # of a convolution

    kind = "gemm"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        x, weights, *factors = operands
        if self.window is not None:
            result, x = (each.transpose(channels_last(each.rank)) for each in (result, x))
        rows = PairedRows(k, self.tile, x.slice(x.rank - 1, 0, self.channels), self.window or (), *factors)
        Gemm(k, self.blocking, result, rows, Panels(k, self.tile, weights)).emit()


def may_pair(node: Node, target: Target) -> bool:
    """Whether a matmul or a convolution is of the kind and size for it. Its weights have the last word."""
    x, weights = node.inputs
    if not (target.has_adders and isinstance(weights.op, Constant)):
        return False
    if not x.dtype == weights.dtype == node.output.dtype == F32:
        return False
    if node.op.groups > 1 if isinstance(node.op, Conv) else weights.rank != 2:
        return False
    columns, channels, taps = _sizes(node)
    is_large = columns >= _LEAST_COLUMNS and channels * taps >= _LEAST_DEPTH
    return is_large and not is_deep(channels * taps) and (taps == 1 or channels % GROUP == 0)


def _sizes(node: Node) -> tuple[int, int, int]:
    first, second, *taps = fixed(node.inputs[1].shape)
    return (first, second, int(np.prod(taps))) if isinstance(node.op, Conv) else (second, first, 1)


def paired(node: Node, target: Target) -> Iterator[Candidate]:
    if not may_pair(node, target):
        return
    (x, weights), (columns, channels, taps) = node.inputs, _sizes(node)
    depth = channels * taps
    assert isinstance(weights.op, Constant)
    window = node.op.window if isinstance(node.op, Conv) else None
    shape, order = ((depth, columns), (0, 1)) if window is None else ((columns, channels, taps), (2, 1, 0))
    if not (balance := balance_of(weights.op.payload.array.reshape(shape).transpose(order).reshape(depth, columns))):
        return
    tile = _tile(target, columns)
    factors = applied(balance.depths).tobytes(), applied(balance.columns).tobytes()
    needs = AsView(F32, x.rank - 1 if window is None else 1), Packing(F32, shape, order, tile.width, factors=factors)
    further = (
        _weight(np.append(1 / balance.depths, 1 / (depth * balance.unit**2))),
        _weight(np.pad([balance.crossed, 1 / balance.columns], [(0, 0), (0, -columns % tile.width)])),
    )
    for tactic, blocking in blockings_for(target, tile.dot, depth, 1, columns, True, adapts=window is None).items():
        if not blocking.vectors:
            choice = Choice(PairedKernel(tile, blocking, channels, window), needs, F32, further)
            layouts = () if window is None else image_layouts(node)
            yield Candidate(choice, _TACTICS + tactic, layouts, method="pairing")


def _tile(target: Target, columns: int) -> PairedTile:
    """Two vectors, unless that would leave one alone in the last panel and three would not."""
    lanes = target.lanes(F32)
    vectors = 3 if -(-columns // lanes) % 6 in (3, 5) else 2
    return PairedTile(Dot.plain(F32), _ROWS[vectors], vectors, lanes, False)


def _weight(array: Array) -> Weight:
    return Weight(Payload(array.astype(F32)), Packing(F32, array.shape, tuple(range(array.ndim))))
