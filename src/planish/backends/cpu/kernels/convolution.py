"""The choice of a convolution's method, and the direct one as a GEMM over taps."""

from collections.abc import Iterator
from dataclasses import dataclass

from planish.backends.cpu.kernels.few_channels import choose_few_channels, has_few_channels
from planish.backends.cpu.kernels.few_outputs import choose_thin, is_thin
from planish.backends.cpu.kernels.gemm import Blocking
from planish.backends.cpu.kernels.matmul import dot_for
from planish.backends.cpu.kernels.matrix_gemm import loops_for, tilings_for
from planish.backends.cpu.kernels.merged_taps import with_merged_taps
from planish.backends.cpu.kernels.microkernel import Tile
from planish.backends.cpu.kernels.paired.candidates import paired
from planish.backends.cpu.kernels.panels import CopiedPanels, Panels
from planish.backends.cpu.kernels.registry import Setting, candidates_for
from planish.backends.cpu.kernels.rows import Rows
from planish.backends.cpu.kernels.window import choose_window, has_small_groups, image_layouts
from planish.backends.cpu.kernels.winograd import methods_by_cost, winograd
from planish.backends.cpu.language import Kernel
from planish.backends.cpu.targets import Target
from planish.ir import dims
from planish.ir.graph import Node
from planish.ir.tensors import Load, Position, Tensor
from planish.ir.variants import Layout
from planish.ir.weights import Packing
from planish.lowering.candidates import AsDense, AsView, Candidate, Choice, Need
from planish.lowering.layouts import channels_last
from planish.ops import Constant, Conv
from planish.ops.views import fixed

# By rule, an input with so few channels is read where it lies, whatever its layout.
_FEW_CHANNELS = 4


@dataclass(frozen=True)
class ConvKernel:
    tile: Tile
    blocking: Blocking
    prepacked: bool
    op: Conv
    depth: dims.Dim  # as the weights have it, where a constant makes it known

    kind = "gemm"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        groups, weights = self.op.groups, operands[1]
        x = operands[0].slice(1, 0, self.depth * groups)

        def by_group(tensor: Tensor) -> Tensor:
            return tensor.split(1, groups).transpose([1, 0, *range(3, tensor.rank + 1), 2])

        if not self.prepacked:
            depth = dims.product(weights.shape[1:])
            position = Position((depth * (weights.shape[0] // groups), 1, depth), weights.load.position.offset)
            weights = Tensor((groups, depth, weights.shape[0] // groups), Load(weights.load.buffer, position))
        panels = (Panels if self.prepacked else CopiedPanels)(k, self.tile, weights)
        rows = Rows(k, self.tile, by_group(x), self.op.window)
        loops_for(self.tile)(k, self.blocking, by_group(result), rows, panels, 1).emit()


@candidates_for(Conv)
def _conv(op: Conv, node: Node, setting: Setting) -> Iterator[Candidate]:
    if has_few_channels(op, node, setting.target):
        yield Candidate(choose_few_channels(op, node), 0, image_layouts(node))
    elif has_small_groups(op, node, setting.target):
        yield Candidate(choose_window(op, node), 0, image_layouts(node))
    elif is_thin(op, node, setting.target):
        yield Candidate(choose_thin(op, node), 0, image_layouts(node))
    else:
        for points in methods_by_cost(op, node, setting):
            yield from winograd(op, node, setting.target, points) if points else _direct(op, node, setting.target)


def _direct(op: Conv, node: Node, target: Target) -> Iterator[Candidate]:
    (x, weights), vectors, layouts = node.inputs, dot_for(node, target), image_layouts(node)
    (outputs, depth), taps = weights.shape[:2], dims.evaluate(dims.product(weights.shape[2:]), {})
    columns, prepacked = outputs // op.groups, isinstance(weights.op, Constant)
    yield from paired(node, target)
    # An input of the graph may be read where it lies, or first be converted to channels last.
    in_place = [False] if x.node or vectors.reads_words else [False, True]
    for stays in in_place[::-1] if dims.provably(_FEW_CHANNELS - x.shape[1]) else in_place:
        for tactic, blocking, tile in tilings_for(node, target, vectors, depth, taps, columns):
            dot = tile.dot
            need: Need = AsDense(dot.right, channels_last(weights.rank))
            if prepacked:
                need = Packing(
                    dot.right, fixed((op.groups, columns, depth, taps)), (0, 3, 2, 1), tile.width, 1, dot.group
                )
            kernel = ConvKernel(tile, blocking, prepacked, op, depth)
            choice = Choice(kernel, (AsView(dot.left, None if stays else 1), need), dot.sums)
            choice = choice if stays and depth != 1 else with_merged_taps(choice, node)
            yield Candidate(choice, tactic, (Layout.LINEAR, *layouts[1:]) if stays else layouts)
