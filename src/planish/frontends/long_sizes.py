"""A size whose formula has grown long gets a symbol of its own.

An operator that uses its operand's size twice doubles the formula, so a chain of them would never finish building.
One that broadcasts adds its operand's size to the formula, and a check of the whole.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce

from planish.ir import dims
from planish.ir.convention import shown
from planish.ir.dims import Dim, Shape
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
        if dims.complexity(size) > _LONGEST or len(list(_broadcast_sizes(size, {}))) > _MOST_BROADCAST:
            require(dims.SIZE_LIMIT - size, "the size {} is too large", size)
            active = builder()
            assert isinstance(active, GraphBuilder)
            (symbol,) = active.read_sizes(sizes([size]), 1, 0, dims.SIZE_LIMIT)
            x = sliced(x, axis, 0, symbol.dim)
    return x


def chained(combine: Callable[[Value, Value], Value], *operands: Value) -> Value:
    """Combine any number of operands from the left."""
    return reduce(lambda a, b: with_short_sizes(combine(a, b)), operands)


def spelled_out(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, tuple[int | str, ...]]:
    """The shapes as users see them, with a broadcast that has a symbol in terms of the inputs' own sizes again."""
    read = (node for node in graph.nodes if isinstance(node.op, Bind))
    formulas = {
        symbol.dim: formula
        for node in read
        if (elements := elements_of(node.inputs[0])) is not None
        for symbol, formula in zip(node.op.binds, elements.flat)
        if dims.is_broadcast(formula)
    }

    def text(size: Dim) -> int | str:
        if list(_broadcast_sizes(size, {})) == (parts := list(_broadcast_sizes(size, formulas))):
            return shown(size)
        return f"broadcast({', '.join(sorted(str(shown(part)) for part in parts))})"

    return {name: tuple(map(text, shape)) for name, shape in shapes.items()}


def _broadcast_sizes(size: Dim, formulas: Mapping[Dim, Dim]) -> Iterator[Dim]:
    """Those that the size is a broadcast of, or else the size itself."""
    pending, seen = [size], {size}
    while pending:
        size = pending.pop()
        match dims.as_atom(formulas.get(size, size)):
            case dims.Call("broadcast", left, right):
                pending += [side for side in (left, right) if side not in seen]
                seen |= {left, right}
            case _:
                yield size
