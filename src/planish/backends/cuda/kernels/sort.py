"""Sorting, by PyTorch's stable radix sort.

sort, and keep the indices
run the epilogue on them, as a generic loop
"""

from dataclasses import dataclass

from planish.backends.cuda.kernels.loop import Loop
from planish.backends.cuda.kernels.registry import Sizes, candidates_for
from planish.backends.cuda.writing import StepWriter
from planish.ir import records
from planish.ir.graph import Node
from planish.ir.tensors import Accumulator, Tensor
from planish.ir.types import BOOL, I64, U8, U16, U32
from planish.lowering.candidates import AsView, Candidate, Choice
from planish.ops import ArgSort


@dataclass(frozen=True)
class SortKernel:
    op: ArgSort

    name = "sort"

    def emit(self, step: StepWriter, result: Tensor, *operands: Tensor) -> None:
        axis, count = self.op.axis, self.op.count if isinstance(self.op.count, int) else 0
        made = step.library("argsort", (axis, self.op.descending, count), operands, I64)
        # A count that is known only at run time cuts the whole order.
        order = Tensor.dense(made, result.shape if count else operands[0].shape)
        Loop().emit(step, records.replace(result, Accumulator, lambda _: order.expr))


@candidates_for(ArgSort)
def _sort(op: ArgSort, node: Node, sizes: Sizes) -> list[Candidate]:
    dtype = node.inputs[0].dtype
    sortable = U8 if dtype == BOOL else I64 if dtype in (U16, U32) else dtype
    return [Candidate(Choice(SortKernel(op), (AsView(sortable),), I64))]
