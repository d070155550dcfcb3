"""Sorting, by PyTorch's stable radix sort."""

from dataclasses import dataclass

from planish.backends.cuda.kernels.loop import finish
from planish.backends.cuda.kernels.registry import candidates_for
from planish.backends.cuda.writing import Script
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import BOOL, I64, U8, U16, U32
from planish.lowering.candidates import AsView, Candidate, Choice
from planish.ops import ArgSort


@dataclass(frozen=True)
class SortKernel:
    op: ArgSort

    def emit(self, script: Script, result: Tensor, *operands: Tensor) -> None:
        finish(script, result, script.library("argsort", (self.op.axis, self.op.descending), operands, I64))


@candidates_for(ArgSort)
def _sort(op: ArgSort, node: Node) -> list[Candidate]:
    dtype = node.inputs[0].dtype
    return [
        Candidate(
            Choice(SortKernel(op), (AsView(U8 if dtype == BOOL else I64 if dtype in (U16, U32) else dtype),), I64)
        )
    ]
