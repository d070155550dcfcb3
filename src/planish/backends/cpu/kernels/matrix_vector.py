"""A matrix times a vector, as a sum of products. It reads the matrix once, where it lies, and needs no panel."""

from dataclasses import dataclass

from planish.backends.cpu.kernels.reductions import ReduceKernel
from planish.backends.cpu.language import Kernel
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Node
from planish.ir.tensors import Apply, Tensor
from planish.ir.types import F32, F64
from planish.lowering.candidates import AsView, Choice
from planish.ops import Constant, Elementwise, Reduce


@dataclass(frozen=True)
class MatrixVectorKernel:
    depth: Dim

    name, kind = "matvec", "gemm"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        *outer, rows, columns = result.shape
        left, right = (x.slice(x.rank - back, 0, self.depth) for x, back in zip(operands, (1, 2)))
        if columns == 1:
            shape, axis, factors = (*outer, rows, self.depth), len(outer) + 1, (left, _turned(right))
        else:
            shape, axis, factors = (*outer, self.depth, columns), len(outer), (right, _turned(left))
        products = Apply(Elementwise("mul"), left.dtype, tuple(x.broadcast(shape).expr for x in factors))
        ReduceKernel(Reduce("add", (axis,))).emit(k, result, Tensor(shape, products))


def _turned(x: Tensor) -> Tensor:
    return x.transpose([*range(x.rank - 2), x.rank - 1, x.rank - 2])


def has_vector(node: Node) -> bool:
    """One column would leave a tile nearly empty, and one row cannot repay the copy of a matrix into panels."""
    (left, right), y = node.inputs, node.output
    if not (left.dtype == right.dtype == y.dtype and y.dtype in (F32, F64)):
        return False
    meets_one_row = y.shape[-2] == 1 and dims.product(y.shape[:-2]) == dims.product(right.shape[:-2])
    return y.shape[-1] == 1 or (meets_one_row and not isinstance(right.op, Constant))


def choose_matrix_vector(node: Node) -> Choice:
    (left, right), dtype = node.inputs, node.output.dtype
    depth = min(right.shape[-2], left.shape[-1], key=dims.complexity)
    # A product by weights may become part of a recurrence, whose tiles read along the depth.
    along = left.rank - 1 if isinstance(right.op, Constant) else None
    return Choice(MatrixVectorKernel(depth), (AsView(dtype, along), AsView(dtype)), dtype)
