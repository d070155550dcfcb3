"""A node by itself, at fixed sizes: what is checked and timed in its place."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from planish import ops
from planish.ir import dims, records
from planish.ir.axes import Link, Summed
from planish.ir.dims import Dim, Polynomial, Symbol
from planish.ir.graph import Graph, Node, Op, Value
from planish.ir.text import format_graph
from planish.ir.types import FLOATS, Array, TensorType
from planish.ops.build import GraphBuilder, move_axis
from planish.ops.folding import constant
from planish.ops.variants import Configurable, form_shape, from_form, to_form
from planish.ops.views import fixed
from planish.tuning.choice import Form

# Of a problem's tensors together. The reference holds them in float64, and each variant its own weights.
_MOST_ELEMENTS = 6_000_000
# Fewer rows or columns than half of this would reuse a product's other factor too little to reach its full speed.
_FEWEST_HALVED = 512
# So many columns fill the tiles of most targets.
_WHOLE_TILES = 48
# A row of fewer results would be mostly border.
_FEWEST_WINDOWS = 16

# An operator with the types of its operands.
_Sketch: TypeAlias = tuple[Op, list[TensorType]]


@dataclass(frozen=True)
class Problem:
    graph: Graph
    node: Node
    temporaries: Dim = 0  # see StandIn
    scale: float = 1.0  # how many times as much work the real node is

    @property
    def text(self) -> str:
        """A description that is equal for nodes that would take equally long."""
        op, operands = self.node.op, [(str(x.type), type(x.op).__name__) for x in self.node.inputs]
        return f"{type(op).__name__} {_spelled(op)} {operands}"

    @property
    def operand_numbers(self) -> list[int]:
        """Which of the node's operands each input of the graph stands for."""
        return list(map(int, self.graph.input_names))

    @property
    def operations(self) -> int:
        return dims.evaluate(self.node.operations, {})

    @property
    def elements(self) -> int:
        sizes = (x.type.size for x in (*self.node.inputs, *self.node.outputs))
        return dims.evaluate(dims.total(sizes) + self.temporaries, {})


def _spelled(item: object) -> str:
    if isinstance(item, Symbol):  # their numbers differ from one node to the next
        return f"{item.low}..{item.high}"
    if isinstance(item, ops.WindowAxis):  # dilation and padding only change which addresses are read
        return f"{item.taps} by {item.stride}"
    if parts := item if isinstance(item, tuple) else tuple(records.fields(item).values()):
        return f"({', '.join(map(_spelled, parts))})"
    array = getattr(item, "array", None)
    return repr(item if array is None else (array.dtype, array.shape, array.tobytes()))


def problem_of(node: Node, sizes: Mapping[Symbol, int], most_operations: int) -> Problem | None:
    """The node alone at these sizes, cut down to where its speed no longer changes. None if it stays too large."""
    known = {symbol: size for symbol, size in sizes.items() if symbol not in node.op.binds}
    links = node.axis_map.operands if node.axis_map else [()] * len(node.inputs)
    sketch = node.op, tuple(map(_fitted, (x.type for x in node.inputs), links))
    whole = problem = _problem(node, *records.replace(sketch, Polynomial, partial(dims.substitute, values=known)))
    if isinstance(node.op, Configurable):
        return whole
    while problem.operations > most_operations or problem.elements > _MOST_ELEMENTS:
        if not (smaller := _halved(problem.node)):
            if problem.operations > 8 * most_operations or problem.elements > 2 * _MOST_ELEMENTS:
                return None
            break
        problem = _problem(node, *smaller)
    return whole if problem is whole else replace(problem, scale=whole.operations / max(problem.operations, 1))


def _fitted(x: TensorType, links: Sequence[Link]) -> TensorType:
    """Give the summed axes the size that the weights need, which a guess would miss."""
    summed = {axis: link.size for axis, link in enumerate(links) if isinstance(link, Summed)}
    return x.with_shape(*(summed.get(axis, size) for axis, size in enumerate(x.shape)))


def _problem(original: Node, op: Op, types: Sequence[TensorType]) -> Problem:
    """Build a node's stand-in. A plugin's constants become inputs, so that nothing is folded."""
    op, given, temporaries = op.stand_in(*types)
    has_channels_last = isinstance(op, ops.Windowed)  # as an earlier step leaves them, and a later one wants them

    def operand(number: int, x: Value, type: TensorType | Array) -> Value:
        if not isinstance(type, TensorType):
            return constant(type)
        if isinstance(x.op, ops.Constant) and not isinstance(op, Configurable) and number:
            array = x.op.payload.array
            return constant(array if x.type == type else array[tuple(map(slice, fixed(type.shape)))])
        if has_channels_last and x.node and not number:
            batch, channels, *others = type.shape
            return move_axis(graph.add_input(str(number), type.with_shape(batch, *others, channels)), -1, 1)
        return graph.add_input(str(number), type)

    with (building := GraphBuilder()) as graph:
        results = building.add(op, list(map(operand, range(len(given)), original.inputs, given)))
        for number, y in enumerate(results):
            graph.add_output(str(number), move_axis(y, 1, -1) if has_channels_last else y)
    assert results[0].node
    return Problem(graph, results[0].node, temporaries)


def _halved(node: Node) -> _Sketch | None:
    """Drop about half of the work, along the axis of the result that matters least to its speed."""
    if not node.axis_map:
        return None
    shape, mixed, links = fixed(node.output.shape), node.axis_map.mixed, node.axis_map.operands
    # For each operand, its sizes along the axes of the result that it does not broadcast to.
    along = [
        {a: n for a, n in zip(own, fixed(x.shape)) if isinstance(a, int) and n > 1}
        for x, own in zip(node.inputs, links)
    ]

    def cut(axis: int, kept: int, of: int) -> _Sketch:
        return node.op, [
            _resized(x.type, own.index(axis), sizes[axis] // of * kept) if axis in sizes else x.type
            for x, own, sizes in zip(node.inputs, links, along)
        ]

    if isinstance(node.op, ops.Windowed):
        return cut(0, shape[0] // 2, shape[0]) if shape[0] > 1 else _cropped(node.op, *(x.type for x in node.inputs))
    factors = along[: node.op.factors or 1]
    for axis in sorted(range(len(shape)), key=mixed.__contains__):
        if all(axis in sizes for sizes in factors):  # nothing is reused along it, as along a batch or a head
            groups = min(sizes[axis] for sizes in along if axis in sizes)
            return cut(axis, groups // 2, groups)
    for sizes in factors:
        free = [axis for axis in sizes if axis not in mixed]
        if math.prod(shape[axis] for axis in free) >= _FEWEST_HALVED:
            step = _WHOLE_TILES if free[0] == len(shape) - 1 else 1
            return cut(free[0], shape[free[0]] // (2 * step) * step, shape[free[0]])
    return None


def _cropped(op: Any, x: TensorType, *others: TensorType) -> _Sketch | None:
    """Halve the longest axis under a window."""
    sizes = fixed(x.shape[2:])
    axis = int(np.argmax(sizes))
    along, size = op.window[axis], sizes[axis]
    dropped = (size - size // 2) // along.stride
    outputs = along.outputs - dropped
    if outputs < _FEWEST_WINDOWS or outputs > 3 * dropped:  # then most of them come from the padding
        return None
    window = (*op.window[:axis], replace(along, outputs=outputs), *op.window[axis + 1 :])
    return replace(op, window=window), [_resized(x, 2 + axis, size // 2), *others]


def _resized(x: TensorType, axis: int, size: Dim) -> TensorType:
    return x.with_shape(*dims.shape_with(x.shape, axis, size))


def conversion_of(type: TensorType, made: Form, wanted: Form) -> Graph:
    with GraphBuilder() as graph:
        x = graph.add_input("0", TensorType(made[0], form_shape(type.shape, made[1])))
        graph.add_output("0", to_form(from_form(x, type.dtype, made[1], type.shape), *wanted))
    return graph


def text_of(graphs: Sequence[Graph]) -> str:
    return "\n".join(format_graph(graph, sources=False) for graph in graphs)


def made_up(type: TensorType, varied: bool = True) -> Array:
    """Make up an array. Unless they may be `varied`, integers are 1, which is a valid token, mask and length."""
    shape, generator = fixed(type.shape), np.random.default_rng(0)
    if type.dtype in FLOATS:
        return np.asarray(generator.standard_normal(shape, np.float32)).astype(type.dtype, copy=False)
    if varied and type.dtype.kind in "iu":
        return np.asarray(generator.integers(0 if type.dtype.kind == "u" else -100, 100, shape)).astype(type.dtype)
    return np.full(shape, "" if type.dtype.kind == "O" else 1, type.dtype)


def sized(value: Value, sizes: Mapping[Symbol, int]) -> TensorType:
    return value.type.with_shape(*(max(dims.evaluate(size, sizes), 0) for size in value.shape))
