"""Direct convolution with so few output channels that a GEMM's tile would be mostly empty.

Its loops are those of `window`, with vectors along the input's channels, whose lanes are added up at the end.
"""

from dataclasses import dataclass

from planish.backends.cpu.kernels.chains import is_deep
from planish.backends.cpu.kernels.window import Sweep, WindowKernel
from planish.backends.cpu.language import Int, Kernel, Lanes, Val
from planish.backends.cpu.targets import Target
from planish.ir import dims
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import F32
from planish.lowering.candidates import AsDense, AsView, Choice
from planish.lowering.layouts import channels_last
from planish.ops import Conv

# In steps of a tile: a product here has two loads, and adding up the lanes takes several steps.
_PER_PRODUCT, _PER_OUTPUT = 2, 16


@dataclass(frozen=True)
class ThinKernel(WindowKernel):
    name, kind = "thin", "gemm"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        order = channels_last(result.rank)
        _SummingSweep(k, self, result.transpose(order), operands[0].transpose(order), operands[1]).emit()


class _SummingSweep(Sweep):
    def compute(self, batch: Int, corner: list[Int], lanes: Lanes, inside: bool) -> None:
        for output in self.k.loop(self.width if lanes.count is None else lanes.count):
            totals = self.fresh_totals()
            for channels in self.k.vectors(self.channels, self.width):
                self.combine(totals, batch, corner, channels, inside, lanes.start + output)
            for pixel, total in enumerate(totals):
                self.totals[pixel * self.width + output] = total.value.fold(Val.__add__)


def is_thin(op: Conv, node: Node, target: Target) -> bool:
    x, weights = node.inputs
    outputs, channels, taps = *weights.shape[:2], dims.product(weights.shape[2:])
    if (x.dtype, weights.dtype, op.groups) != (F32, F32, 1) or x.shape[1] != channels:
        return False
    if not (isinstance(outputs, int) and isinstance(channels, int) and isinstance(taps, int)):
        return False
    vectors = -(-channels // target.lanes(F32))
    if is_deep(taps * vectors):  # a tile cuts such sums into chains
        return False
    return 0 < outputs * (_PER_PRODUCT * taps * vectors + _PER_OUTPUT) < taps * channels


def choose_thin(op: Conv, node: Node) -> Choice:
    return Choice(ThinKernel("add", op.window), (AsView(F32, 1), AsDense(F32, channels_last(node.output.rank))), F32)
