"""Convolution: as a contraction over taps, unless another algorithm is chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from planish.backends.cpu.kernels.few_outputs import choose_thin, is_thin
from planish.backends.cpu.kernels.gemm import PLANS, Contraction, Plan, Problem, plans_for
from planish.backends.cpu.kernels.matmul import dot_for
from planish.backends.cpu.kernels.microkernel import Tile
from planish.backends.cpu.kernels.panels import CopiedPanels, Panels
from planish.backends.cpu.kernels.registry import tactic_offers, tunes
from planish.backends.cpu.kernels.window import channels_last_offers, choose_depthwise
from planish.backends.cpu.kernels.winograd import SCHEMES, choose_winograd, winograd_tactics
from planish.backends.cpu.language import Kernel
from planish.backends.cpu.targets import Target
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.graph import Node
from planish.ir.program import Packing
from planish.ir.tensors import Load, Position, Tensor
from planish.ir.variants import Layout, Variant
from planish.lowering.backend import AsDense, AsView, Choice, Need
from planish.lowering.layouts import channels_last
from planish.ops import Constant, Conv
from planish.ops.views import fixed
from planish.tuning.combinations import AutoTuneCombination

# By rule, an input with so few channels is read where it lies, whatever its layout.
_FEW_CHANNELS = 4


@dataclass(frozen=True)
class ConvKernel:
    tile: Tile
    plan: Plan
    packed: bool
    op: Conv
    depth: dims.Dim  # as the weights have it, where a constant makes it known

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        groups, weights = self.op.groups, operands[1]
        x = operands[0].slice(1, 0, self.depth * groups)

        def by_group(tensor: Tensor) -> Tensor:
            return tensor.split(1, groups).transpose([1, 0, *range(3, tensor.rank + 1), 2])

        if not self.packed:
            depth = dims.product(weights.shape[1:])
            position = Position((depth * (weights.shape[0] // groups), 1, depth), weights.load.position.offset)
            weights = Tensor((groups, depth, weights.shape[0] // groups), Load(weights.load.buffer, position))
        panels = (Panels if self.packed else CopiedPanels)(k, self.tile, weights)
        Contraction(k, self.tile, self.plan, Problem(by_group(result), by_group(x), panels, 1, self.op.window)).emit()


def _is_depthwise(op: Conv, node: Node) -> bool:
    outputs, depth = node.inputs[1].shape[:2]
    return depth == 1 and outputs == op.groups > 1


def _stays_in_place(node: Node, target: Target) -> bool:
    x = node.inputs[0]
    return x.node is None and dims.provably(_FEW_CHANNELS - x.shape[1]) and not dot_for(node, target).reads_words


def _offers(op: Conv, node: Node, target: Target, sizes: Mapping[Symbol, int]) -> Sequence[AutoTuneCombination]:
    if _is_depthwise(op, node) or is_thin(op, node, target):
        return channels_last_offers(op, node, target, sizes)
    (x, weights), dot = node.inputs, dot_for(node, target)
    outputs, depth, *taps = weights.shape
    packed, last = isinstance(weights.op, Constant), "DHWC" if x.rank == 5 else "HWC"
    direct = plans_for(target, dot, depth, dims.evaluate(dims.product(taps), {}), outputs // op.groups, packed)
    usual, other = f"{last}, LINEAR, {last}", f"LINEAR, LINEAR, {last}"
    if transformed := winograd_tactics(op, node, target, sizes):
        return [AutoTuneCombination(None, usual, some) for some in (transformed[:1], transformed[:1], transformed)]
    if _stays_in_place(node, target):
        return [*tactic_offers((), direct, other)[::2], *tactic_offers((), direct, usual)[::2]]
    offers = tactic_offers((), direct, usual)
    return [*offers, AutoTuneCombination(None, other)] if x.node is None and not dot.reads_words else offers


@tunes(Conv, _offers)
def _conv(op: Conv, node: Node, target: Target, variant: Variant | None) -> Choice:
    if _is_depthwise(op, node):
        return choose_depthwise(op, node)
    if is_thin(op, node, target):
        return choose_thin(op, node)
    if (tactic := variant.tactic if variant else 0) in SCHEMES:
        return choose_winograd(op, node, target, SCHEMES[tactic])
    weights, plan, dot = node.inputs[1], PLANS[tactic], dot_for(node, target)
    outputs, depth, *taps = weights.shape
    packed = isinstance(weights.op, Constant)
    tile = plan.tile(target, dot, depth * dims.product(taps), outputs // op.groups, packed)
    need: Need = AsDense(dot.right, channels_last(weights.rank))
    if packed:
        shape = fixed((op.groups, outputs // op.groups, depth, dims.product(taps)))
        need = Packing(dot.right, shape, (0, 3, 2, 1), tile.width, 1, dot.group)
    in_place = variant.layouts[0] == Layout.LINEAR if variant else _stays_in_place(node, target)
    return Choice(
        ConvKernel(tile, plan, packed, op, depth), (AsView(dot.left, None if in_place else 1), need), dot.sums
    )
