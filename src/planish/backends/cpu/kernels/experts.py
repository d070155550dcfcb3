"""Products in which each row chooses its matrix, as in a mixture of experts.

for each panel of columns:                                  shared between the threads
    for each matrix that some rows have chosen, and strip of those:
        microkernel, which finds the rows through a table of addresses
        epilogue
"""

from dataclasses import dataclass

from planish.backends.cpu.kernels.dot_instructions import Dot
from planish.backends.cpu.kernels.microkernel import Strips, Tile
from planish.backends.cpu.kernels.registry import Setting, candidates_for
from planish.backends.cpu.language import Int, Kernel, Lanes, Val, clamp, dot, smaller, times, unravel
from planish.backends.cpu.points import Point
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import F32, I64
from planish.ir.weights import Packing
from planish.lowering.candidates import AsDense, AsView, Candidate, Choice
from planish.ops import ExpertMatMul
from planish.ops.views import fixed


@dataclass(frozen=True)
class ExpertsKernel:
    tile: Tile

    kind = "gemm"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        (x, weights, choices), tile = operands, self.tile
        *outer, columns = k.dims(result.shape)
        rows, (experts, panels, depth, _) = times(outer), k.dims(weights.shape)
        ends, numbers, table = k.scratch(I64, experts), k.scratch(I64, rows), k.scratch(I64, rows)
        sums = k.scratch(F32, tile.rows * tile.width)

        def choice(row: Int) -> Val:
            return clamp(k.start_of(choices)[row], 0, experts - 1)

        for start, stop in k.parallel(panels, (rows + 4 * smaller(rows, experts)) * depth * tile.vectors // 2):
            # Sort the rows by counting. Each expert's start moves on to its end as its rows are listed.
            for expert in k.loop(experts):
                ends[expert] = 0
            for row in k.loop(rows):
                ends[choice(row)] = ends[choice(row)] + 1
            total = k.variable(0)
            for expert in k.loop(experts):
                ends[expert], total.value = total.value, total.value + ends[expert]
            for row in k.loop(rows):
                place = ends[choice(row)]
                numbers[place], ends[choice(row)] = row, place + 1
                table[place] = (k.start_of(x) + dot(unravel(row, outer), k.dims(x.strides[:-1]))).address
            total.value = 0
            for expert in k.loop(experts):
                first, total.value = total.value, ends[expert]
                with k.when(ends[expert] > first):
                    strips = Strips.of(ends[expert] - first, tile.rows)
                    for panel, strip in ((p, s) for p in k.loop(stop, start) for s in k.loop(strips.count)):
                        top, bottom = first + strips.start(strip), first + strips.start(strip + 1)
                        own = k.start_of(weights) + (expert * panels + panel) * depth * tile.width
                        tile.multiply(
                            k, rows=bottom - top, table=table + top, depth=depth, panels=own, out=sums,
                            out_stride=tile.width, upcoming=own + depth * tile.width, pace=tile.pace(strips.count),
                        )  # fmt: skip
                        for listed in k.loop(bottom, top):
                            for lanes in k.vectors_between(panel, panel + 1, tile.width, columns):
                                core = sums[Lanes((listed - top) * tile.width, tile.width)]
                                Point(k, unravel(numbers[listed], outer), lanes).write(result, core)


@candidates_for(ExpertMatMul)
def _experts(op: ExpertMatMul, node: Node, setting: Setting) -> list[Candidate]:
    x, weights, choices = node.inputs
    tile = Tile.for_target(setting.target, Dot(F32, weights.dtype, F32), weights.shape[2])
    packing = Packing(weights.dtype, fixed(weights.shape), (0, 1, 2), tile.width, batch_axes=1)
    needs = AsView(F32, x.rank - 1), packing, AsDense(I64, tuple(range(choices.rank)))
    return [Candidate(Choice(ExpertsKernel(tile), needs, F32))]
