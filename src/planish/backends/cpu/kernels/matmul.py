"""Matrix products, as a GEMM without taps."""

from collections.abc import Iterator
from dataclasses import dataclass

from planish.backends.cpu.kernels.dot_instructions import Dot
from planish.backends.cpu.kernels.few_rows import FewRows
from planish.backends.cpu.kernels.gemm import Blocking, Gemm
from planish.backends.cpu.kernels.integer_blocks import integer_blocks
from planish.backends.cpu.kernels.matrix_gemm import loops_for, tilings_for
from planish.backends.cpu.kernels.matrix_vector import choose_matrix_vector, has_vector
from planish.backends.cpu.kernels.microkernel import Tile
from planish.backends.cpu.kernels.paired.candidates import paired
from planish.backends.cpu.kernels.panels import CopiedPanels, DecodedPanels, Panels
from planish.backends.cpu.kernels.registry import Setting, candidates_for
from planish.backends.cpu.kernels.rows import Rows
from planish.backends.cpu.language import Kernel, times
from planish.backends.cpu.targets import Target
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import F32
from planish.ir.weights import Packing
from planish.lowering.candidates import AsView, Candidate, Choice, Need
from planish.ops import BlockMatMul, Constant, MatMul
from planish.ops.views import fixed

# Those that a quick build tries.
_PROMISING = (1, 3, 4, 9, 10, 11)


@dataclass(frozen=True)
class MatMulKernel:
    tile: Tile
    blocking: Blocking
    prepacked: bool
    depth: Dim  # as the right operand has it, where a constant makes it known

    kind = "gemm"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        left, right = operands
        *outer, height, _ = result.shape
        matrix_axes = 3 if self.prepacked else 2
        left = left.slice(left.rank - 1, 0, self.depth).broadcast((*outer, height, self.depth))
        right = right.broadcast((*outer, *right.shape[-matrix_axes:]))
        # Along an axis on which the right operand stays the same, the left one only has more rows.
        batch = [axis for axis in range(len(outer)) if right.strides[axis] != 0]
        order = [*batch, *(axis for axis in range(result.rank) if axis not in batch)]
        right = right.transpose([*batch, *range(len(outer), right.rank)])
        panels = (Panels if self.prepacked else CopiedPanels)(k, self.tile, right)
        rows = Rows(k, self.tile, left.transpose(order))
        loops_for(self.tile)(k, self.blocking, result.transpose(order), rows, panels, len(batch)).emit()


@dataclass(frozen=True)
class BlockMatMulKernel:
    tile: Tile
    op: BlockMatMul

    kind = "gemm"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        left, codes, scales, zeros = operands
        few = FewRows(self.tile, self.op, fixed(scales.shape)[-2])
        for is_few in k.either(few.most > 0 and times(k.dims(left.shape[:-1])) <= few.most):
            if is_few:
                few.emit(k, result, *operands)
            else:  # each block of rows decodes the weights again
                panels = DecodedPanels(k, self.tile, codes, self.op, scales, zeros)
                Gemm(k, Blocking(blocks="tall"), result, Rows(k, self.tile, left), panels).emit()


def dot_for(node: Node, target: Target) -> Dot:
    left, right = node.inputs
    if isinstance(right.op, Constant):
        depth_axis = -2 if isinstance(node.op, MatMul) else 1
        return Dot.for_weights(
            target, left.dtype, right.op.payload.array, depth_axis, Dot.plain(node.output.dtype).sums
        )
    return Dot.plain(node.output.dtype)


@candidates_for(MatMul)
def _matmul(op: MatMul, node: Node, setting: Setting) -> Iterator[Candidate]:
    (left, right), target = node.inputs, setting.target
    (depth, columns), prepacked = right.shape[-2:], isinstance(right.op, Constant)
    if has_vector(node):
        yield Candidate(choose_matrix_vector(node))
        return
    yield from paired(node, target)
    for tactic, blocking, tile in tilings_for(node, target, dot_for(node, target), depth, 1, columns, adapts=True):
        dot = tile.dot
        need: Need = AsView(dot.right)
        if prepacked:
            need = Packing(
                dot.right, fixed(right.shape), tuple(range(right.rank)), tile.width, right.rank - 2, dot.group
            )
        kernel = MatMulKernel(tile, blocking, prepacked, min(depth, left.shape[-1], key=dims.complexity))
        choice = Choice(kernel, (AsView(dot.left, left.rank - 1), need), dot.sums)
        yield Candidate(choice, tactic, is_promising=tactic in _PROMISING)


@candidates_for(BlockMatMul)
def _block_matmul(op: BlockMatMul, node: Node, setting: Setting) -> list[Candidate]:
    if op.rounds_rows:
        return [Candidate(integer_blocks(op, node, setting.target))]
    left, *weights = node.inputs
    tile = Tile.for_target(setting.target, Dot.plain(F32), node.output.shape[-1])
    packings = (Packing(x.dtype, fixed(x.shape), (0, 1), tile.width) for x in weights)
    return [Candidate(Choice(BlockMatMulKernel(tile, op), (AsView(F32, left.rank - 1), *packings), F32))]
