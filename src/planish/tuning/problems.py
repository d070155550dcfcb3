"""A node by itself, at fixed sizes: what is checked and timed in its place."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from planish import ops
from planish.ir import dims, records
from planish.ir.dims import Polynomial, Symbol
from planish.ir.graph import Graph, Node, Op, Value
from planish.ir.text import format_graph
from planish.ir.types import BOOL, FLOATS, Array, TensorType
from planish.ops.build import GraphBuilder, move_axis
from planish.ops.folding import constant
from planish.ops.operations import operations
from planish.ops.variants import Configurable, form_shape, from_form, to_form
from planish.ops.views import fixed
from planish.tuning.choice import Form

# Of a problem's tensors together. The reference holds them in float64, and each variant its own weights.
_MOST_ELEMENTS = 6_000_000

# An operator with the types of its operands.
_Sketch: TypeAlias = tuple[Op, list[TensorType]]


@dataclass(frozen=True)
class Problem:
    graph: Graph
    node: Node
    scale: float = 1.0  # how many times as much work the real node is

    @property
    def text(self) -> str:
        """Equal for nodes that would take equally long."""
        op, operands = self.node.op, [(str(x.type), type(x.op).__name__) for x in self.node.inputs]
        # Dilation and padding only change which addresses are read.
        settings = (op.groups, op.sums, *(slide.stride for slide in op.window)) if isinstance(op, ops.Conv) else op
        return f"{type(op).__name__} {_spelled(settings)} {operands}"

    @property
    def operand_numbers(self) -> list[int]:
        """Which of the node's operands each input of the graph stands for."""
        return list(map(int, self.graph.input_names))

    @property
    def operations(self) -> int:
        return dims.evaluate(operations(self.node), {})

    @property
    def elements(self) -> int:
        node = self.node
        sizes = [x.type.size for x in (*node.inputs, *node.outputs)]
        if isinstance(node.op, ops.Attention):  # the reference stores the scores
            sizes.append(dims.product(node.inputs[0].shape[:3]) * node.inputs[1].shape[1])
        return dims.evaluate(dims.total(sizes), {})


def _spelled(item: object) -> str:
    if isinstance(item, Symbol):  # their numbers differ from one node to the next
        return f"{item.low}..{item.high}"
    if parts := item if isinstance(item, tuple) else tuple(records.fields(item).values()):
        return f"({', '.join(map(_spelled, parts))})"
    array = getattr(item, "array", None)
    return repr(item if array is None else (array.dtype, array.shape, array.tobytes()))


def problem_of(node: Node, sizes: Mapping[Symbol, int], most_operations: int) -> Problem | None:
    """A large product is cut down to where its speed no longer changes. None if it stays too large to try."""
    known = {symbol: size for symbol, size in sizes.items() if symbol not in node.op.binds}
    op, types = records.replace(
        (node.op, tuple(x.type for x in node.inputs)), Polynomial, partial(dims.substitute, values=known)
    )
    whole = problem = _problem(node, *_stand_in(op, list(types)))
    if isinstance(op, Configurable):
        return whole
    while problem.operations > most_operations or problem.elements > _MOST_ELEMENTS:
        if not (smaller := _halved(problem.node)):
            if problem.operations > 8 * most_operations or problem.elements > 2 * _MOST_ELEMENTS:
                return None
            break
        problem = _problem(node, *smaller)
    return whole if problem is whole else replace(problem, scale=whole.operations / max(problem.operations, 1))


def _problem(original: Node, op: Op, types: Sequence[TensorType]) -> Problem:
    """Only a built-in operator's constants stay so: a plugin's could be folded, and its kernels do not care."""

    def operand(number: int, x: Value, type: TensorType) -> Value:
        if isinstance(x.op, ops.Constant) and not isinstance(op, Configurable) and number:
            array = x.op.payload.array
            return constant(array if x.type == type else array[tuple(map(slice, fixed(type.shape)))])
        if isinstance(op, ops.Conv) and x.node and not number:  # which an earlier step leaves with its channels last
            batch, channels, *others = type.shape
            return move_axis(graph.add_input(str(number), type.with_shape(batch, *others, channels)), -1, 1)
        return graph.add_input(str(number), type)

    with (building := GraphBuilder()) as graph:
        operands = list(map(operand, range(len(types)), original.inputs, types))
        if isinstance(op, ops.Attention):  # masks cost every tactic the same
            operands[3:] = constant(0, types[0].dtype), constant(True, BOOL)
        results = building.add(op, operands)
        for number, y in enumerate(results):
            graph.add_output(str(number), move_axis(y, 1, -1) if isinstance(op, ops.Conv) else y)
    assert results[0].node
    return Problem(graph, results[0].node)


def _stand_in(op: Op, types: list[TensorType]) -> _Sketch:
    """Packed sequences are timed as a batch of equally long ones, and a guessed depth gives way to the weights'."""
    if isinstance(op, ops.PackedAttention):
        batch = max(fixed(types[5].shape)[0] - 1, 1)
        length = max(fixed(types[0].shape)[1] // batch, 1)
        return op.attention, [x.with_shape(batch, length, *x.shape[2:]) for x in types[:3]]
    if isinstance(op, ops.MatMul):
        types[0] = _resized(types[0], types[0].rank - 1, types[1].shape[-2])
    if isinstance(op, ops.BlockMatMul):
        types[0] = _resized(types[0], types[0].rank - 1, types[2].shape[0] * op.block)
    if isinstance(op, ops.Conv):
        types[0] = _resized(types[0], 1, types[1].shape[1] * op.groups)
    return op, types[:3] if isinstance(op, ops.Attention) else types


def _resized(x: TensorType, axis: int, size: dims.Dim) -> TensorType:
    return x.with_shape(*x.shape[:axis], size, *x.shape[axis + 1 :])


def _halved(node: Node) -> _Sketch | None:
    """About half of the work, by the axis that matters least to its speed."""
    op, types = node.op, [x.type for x in node.inputs]
    match op:
        case ops.Attention():
            return _halved_attention(op, *types[:3])
        case ops.Conv():
            return _halved_conv(op, *types)
        case ops.MatMul() | ops.BlockMatMul():
            return _halved_product(op, *types)
    return None


def _halved_attention(op: Op, q: TensorType, keys: TensorType, values: TensorType) -> _Sketch | None:
    (batch, queries, heads, _), key_heads = fixed(q.shape), fixed(keys.shape)[2]
    if batch > 1:
        return op, [_resized(x, 0, batch // 2) for x in (q, keys, values)]
    if key_heads > 1:
        kept = key_heads // 2
        return op, [_resized(q, 2, heads // key_heads * kept), _resized(keys, 2, kept), _resized(values, 2, kept)]
    return (op, [_resized(q, 1, queries // 2), keys, values]) if queries >= 256 else None


def _halved_conv(op: ops.Conv, x: TensorType, weights: TensorType) -> _Sketch | None:
    batch, _, *sizes = fixed(x.shape)
    if batch > 1:
        return op, [_resized(x, 0, batch // 2), weights]
    axis = int(np.argmax(sizes))
    slide, size = op.window[axis], sizes[axis]
    dropped = (size - size // 2) // slide.stride
    outputs = dims.evaluate(slide.outputs, {}) - dropped
    if outputs < 16 or outputs > 3 * dropped:  # then most of them come from the padding
        return None
    window = (*op.window[:axis], replace(slide, outputs=outputs), *op.window[axis + 1 :])
    return replace(op, window=window), [_resized(x, 2 + axis, size // 2), weights]


def _halved_product(op: Op, x: TensorType, y: TensorType, *tables: TensorType) -> _Sketch | None:
    """Weights in blocks come with `tables` that have the same columns."""
    a, b = fixed(x.shape), fixed(y.shape)
    for back in range(3, y.rank + 1):  # the batch axes on which the right operand changes
        if (size := b[-back]) > 1:
            shared = back <= x.rank and a[-back] > 1
            return op, [_resized(x, x.rank - back, size // 2) if shared else x, _resized(y, y.rank - back, size // 2)]
    if math.prod(a[:-1]) >= 512:
        axis = int(np.argmax(a[:-1]))
        return op, [_resized(x, axis, a[axis] // 2), y, *tables]
    if b[-1] < 768:
        return None
    return op, [x, *(_resized(each, each.rank - 1, b[-1] // 96 * 48) for each in (y, *tables))]


def conversion_of(type: TensorType, made: Form, wanted: Form) -> Graph:
    with GraphBuilder() as graph:
        x = graph.add_input("0", TensorType(made[0], form_shape(type.shape, made[1])))
        graph.add_output("0", to_form(from_form(x, type.dtype, made[1], type.shape), *wanted))
    return graph


def text_of(graphs: Sequence[Graph]) -> str:
    return "\n".join(format_graph(graph, sources=False) for graph in graphs)


def made_up(type: TensorType, varied: bool = True) -> Array:
    """Unless they may be `varied`, integers are 1, which is a valid token, mask and length."""
    shape, generator = fixed(type.shape), np.random.default_rng(0)
    if type.dtype in FLOATS:
        return np.asarray(generator.standard_normal(shape, np.float32)).astype(type.dtype, copy=False)
    if varied and type.dtype.kind in "iu":
        return np.asarray(generator.integers(0 if type.dtype.kind == "u" else -100, 100, shape)).astype(type.dtype)
    return np.full(shape, "" if type.dtype.kind == "O" else 1, type.dtype)


def sized(value: Value, sizes: Mapping[Symbol, int]) -> TensorType:
    return value.type.with_shape(*(max(dims.evaluate(size, sizes), 0) for size in value.shape))
