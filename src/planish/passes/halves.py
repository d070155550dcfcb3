"""Keeping in float32 what lies between the nodes of a model in float16 or bfloat16, as onnxruntime does on a CPU.

Models count on it: the squares in a spelled-out norm pass 65504 long before its result does. Halves remain where the
model stores or gives them, where it casts to them and straight back, and as the factors of products on a device that
multiplies them.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from planish import ops
from planish.ir.graph import Graph, Node, Op, Value
from planish.ir.rewrite import rebuild
from planish.ir.types import F32, HALVES, DType
from planish.ops.build import GraphBuilder, cast

# These only move numbers, so halves can take the same way beside the wide ones, for whoever wants halves.
_MOVES = (ops.Reshape, ops.Transpose, ops.Slice, ops.Broadcast, ops.Concat, ops.Gather)
_COMPUTING = (ops.Elementwise, ops.Reduce, ops.Scan, ops.Pool, ops.Softmax, ops.Normalize, ops.Scatter, ops.ArgSort)
_PRODUCTS = (ops.MatMul, ops.Conv)
_ATTENTION = (ops.Attention, ops.PackedAttention)
_EXACT = {None, "where", "min", "max", "neg", "abs", "eq", "lt", "le", "floor", "ceil", "round"}


def widen_halves(graph: Graph, factors: Collection[DType]) -> Graph:
    """`factors` are the halves that the device multiplies as they are."""
    nodes = {node for node in graph.walk() if any(x.dtype in HALVES for x in (*node.inputs, *node.outputs))}
    if not nodes:
        return graph
    unrounded: dict[Value, Value] = {}

    def wide(x: Value) -> Value:
        return unrounded[x] if x in unrounded else cast(x, F32) if x.dtype in HALVES else x

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        op, has_wide = node.op, any(x in unrounded for x in inputs)
        if node not in nodes:
            return None
        if isinstance(op, ops.Cast):
            if not (isinstance(source := node.inputs[0].op, ops.Cast) and source.is_explicit):
                inputs = (unrounded.get(inputs[0], inputs[0]),)
            if op.dtype not in HALVES:
                return [op(*inputs)]
            result = cast(inputs[0], F32)
        elif isinstance(op, _PRODUCTS) and inputs[0].dtype in factors:
            result = replace(op, sums=F32)(*inputs)
        elif isinstance(op, _ATTENTION) and inputs[0].dtype in factors:
            return [op(*inputs[:3], unrounded.get(inputs[3], inputs[3]), *inputs[4:])]
        elif isinstance(op, _PRODUCTS) and op.sums:
            return None
        elif isinstance(op, (*_MOVES, *_COMPUTING, *_PRODUCTS, *_ATTENTION)) and (has_wide or not _is_exact(op)):
            result = op(*map(wide, inputs))
        else:
            return None
        if node.output.dtype not in HALVES:
            return [result]
        rounded = op(*inputs) if isinstance(op, (*_MOVES, ops.Cast)) else cast(result, node.output.dtype)
        # An equal constant may be another node's too, which does not stand for this one's further bits.
        if not isinstance(rounded.op, ops.Constant):
            unrounded[rounded] = result
        return [rounded]

    return rebuild(graph, GraphBuilder(), visit)


def _is_exact(op: Op) -> bool:
    """Whether it makes halves of halves without rounding."""
    match op:
        case ops.Elementwise(function) | ops.Reduce(function) | ops.Scan(function) | ops.Pool(function):
            return function in _EXACT
        case ops.Scatter():
            return op.combine in _EXACT
    return isinstance(op, (*_MOVES, ops.ArgSort))
