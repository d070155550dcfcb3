"""A node by itself, at fixed sizes: what is checked and timed in its place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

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


@dataclass(frozen=True)
class Problem:
    graph: Graph
    node: Node
    scale: float = 1.0  # how many times as much work the real node is

    @property
    def text(self) -> str:
        """Equal for nodes that would take equally long."""
        operands = [(str(x.type), isinstance(x.op, ops.Constant)) for x in self.node.inputs]
        return f"{type(self.node.op).__name__} {_spelled(self.node.op)} {operands}"

    @property
    def operations(self) -> int:
        return dims.evaluate(operations(self.node), {})


def _spelled(item: object) -> str:
    if isinstance(item, Symbol):  # their numbers differ from one node to the next
        return f"{item.low}..{item.high}"
    if parts := item if isinstance(item, tuple) else tuple(records.fields(item).values()):
        return f"({', '.join(map(_spelled, parts))})"
    array = getattr(item, "array", None)
    return repr(item if array is None else (array.dtype, array.shape, array.tobytes()))


def problem_of(node: Node, sizes: Mapping[Symbol, int], most_operations: int) -> Problem:
    """A large product is cut down along its rows, beyond which its speed no longer changes."""
    known = {symbol: size for symbol, size in sizes.items() if symbol not in node.op.binds}
    op, types = records.replace(
        (node.op, tuple(x.type for x in node.inputs)), Polynomial, partial(dims.substitute, values=known)
    )
    whole = problem = _problem(node, *_unpacked(op, types))
    while problem.operations > most_operations and (smaller := _halved(problem.node)):
        problem = _problem(node, *smaller)
    return replace(problem, scale=whole.operations / problem.operations) if problem is not whole else whole


def _problem(original: Node, op: Op, types: Sequence[TensorType]) -> Problem:
    """Only a built-in operator's constants stay so: a plugin's could be folded, and its kernels do not care."""
    with (building := GraphBuilder()) as graph:
        operands = [
            x.op()
            if isinstance(x.op, ops.Constant) and x.type == type and not isinstance(op, Configurable) and number
            else graph.add_input(str(number), type)
            for number, (x, type) in enumerate(zip(original.inputs, types))
        ]
        if isinstance(op, ops.Attention):  # masks cost every tactic the same
            operands[3:] = constant(0, types[0].dtype), constant(True, BOOL)
        results = building.add(op, operands)
        for number, y in enumerate(results):
            graph.add_output(str(number), move_axis(y, 1, -1) if isinstance(op, ops.Conv) else y)
    assert results[0].node
    return Problem(graph, results[0].node)


def _unpacked(op: Op, types: Sequence[TensorType]) -> tuple[Op, Sequence[TensorType]]:
    """Packed sequences are timed as a batch of equally long ones."""
    if isinstance(op, ops.PackedAttention):
        batch = max(fixed(types[5].shape)[0] - 1, 1)
        op, types = (
            op.attention,
            [x.with_shape(batch, max(fixed(x.shape)[1] // batch, 1), *x.shape[2:]) for x in types[:3]],
        )
    return op, types[:3] if isinstance(op, ops.Attention) else types


def _halved(node: Node) -> tuple[Op, list[TensorType]] | None:
    op, types = node.op, [x.type for x in node.inputs]
    shape = list(fixed(types[0].shape))
    if isinstance(op, ops.Attention) and shape[0] > 1:
        return op, [x.with_shape(shape[0] // 2, *x.shape[1:]) for x in types[:3]]
    if isinstance(op, ops.Conv) and shape[0] == 1 and shape[2] >= 32:
        slide, shape[2] = op.window[0], shape[2] // 2
        outputs = fixed((slide.outputs,))[0] - (fixed(types[0].shape)[2] - shape[2]) // slide.stride
        if outputs < 1:
            return None
        op = replace(op, window=(replace(slide, outputs=outputs), *op.window[1:]))
    elif isinstance(op, ops.Conv) and shape[0] > 1:
        shape[0] //= 2
    elif isinstance(op, ops.MatMul | ops.BlockMatMul) and types[1].rank == 2 and np.prod(shape[:-1]) >= 512:
        shape[int(np.argmax(shape[:-1]))] //= 2
    else:
        return None
    return op, [types[0].with_shape(*shape), *types[1:]]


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


def operand_numbers(problem: Problem) -> list[int]:
    """Which of the node's operands each input of the problem's graph stands for."""
    return list(map(int, problem.graph.input_names))


def sized(value: Value, sizes: Mapping[Symbol, int]) -> TensorType:
    return value.type.with_shape(*(max(dims.evaluate(size, sizes), 0) for size in value.shape))
