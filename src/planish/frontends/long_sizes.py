"""A size whose formula has grown long gets a symbol of its own.

An operator that uses its operand's size twice doubles the formula, so a chain of them would never finish building.
One that broadcasts adds its operand's size to the formula, and a check of the whole.
"""

from collections.abc import Callable
from functools import reduce

from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Graph, Value, builder
from planish.ops import Bind
from planish.ops.build import GraphBuilder, sliced
from planish.ops.checks import require
from planish.ops.folding import elements_of, sizes

# In characters. What is provable about a formula is only checked at run time about a symbol, so this is generous.
_LONGEST = 1000
_MOST_BROADCAST = 6


def with_short_sizes(x: Value) -> Value:
    for axis, size in enumerate(x.shape):
        if dims.complexity(size) > _LONGEST or len(dims.broadcast_sides(size)) > _MOST_BROADCAST:
            require(dims.SIZE_LIMIT - size, "the size {} is too large", size)
            active = builder()
            assert isinstance(active, GraphBuilder)
            (symbol,) = active.read_sizes(sizes([size]), 1, 0, dims.SIZE_LIMIT)
            x = sliced(x, axis, 0, symbol.dim)
    return x


def chained(combine: Callable[[Value, Value], Value], first: Value, *rest: Value) -> Value:
    """Combine any number of operands from the left."""
    return reduce(lambda a, b: with_short_sizes(combine(a, b)), rest, first)


def broadcast_formulas(graph: Graph) -> dict[Dim, Dim]:
    """Find the broadcast that each such symbol stands for, so that ports can show it in the inputs' own sizes."""
    read = (node for node in graph.nodes if isinstance(node.op, Bind))
    return {
        symbol.dim: formula
        for node in read
        if (elements := elements_of(node.inputs[0])) is not None
        for symbol, formula in zip(node.op.binds, elements.flat)
        if dims.is_broadcast(formula)
    }
