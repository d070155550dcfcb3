"""The vocabulary in which front ends and passes write graphs. Axes here may count from the end."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from planish.errors import UnsupportedError
from planish.ir import dims
from planish.ir.dims import SIZE_LIMIT, Dim, Polynomial, Symbol
from planish.ir.graph import Builder, Graph, Node, Op, Operand, Value, builder
from planish.ir.rewrite import Visitor, rebuild
from planish.ir.types import BOOL, F32, I64, DType
from planish.ops.checks import Check, expect
from planish.ops.elementwise import Cast, Elementwise
from planish.ops.folding import array_of, constant, elements_of, fold, sizes
from planish.ops.indexing import Gather
from planish.ops.products import MatMul
from planish.ops.reductions import Combiner, Reduce
from planish.ops.sources import Bind, Iota, ShapeTensor
from planish.ops.views import Broadcast, Concat, Reshape, Slice, Transpose

# Each element of a list of sizes becomes a symbol.
_MOST_SIZES = 1 << 16


class GraphBuilder(Builder):
    """The builder that folds constants and shape computations as nodes arrive: `with GraphBuilder() as graph:`."""

    def __init__(self, graph: Graph | None = None) -> None:
        super().__init__(graph or Graph())
        # Conditions that bounds cannot show, but without which no run gets this far: checks, and sizes of tensors.
        self._facts: set[Dim] = set()
        self._read: dict[tuple[Value, int, int], tuple[Symbol, ...]] = {}

    def add(self, op: Op, operands: Sequence[Value]) -> tuple[Value, ...]:
        if isinstance(op, Check) and self.knows(op.condition):
            return ()
        results = super().add(op, operands)
        learned = [op.condition] if isinstance(op, Check) else [size for value in results for size in value.shape]
        self._facts.update(dims.reduced(fact) for fact in learned if not dims.provably(fact))
        return results

    def read_sizes(self, x: Value, count: int, low: int, high: int) -> tuple[Symbol, ...]:
        """Bind a tensor's elements to symbols. A second read gives the same ones, so that equal sizes look equal."""
        if (x, low, high) not in self._read:
            symbols = self._read[x, low, high] = tuple(self.fresh_symbol(low, high) for _ in range(count))
            self.add(Bind(symbols), [reshape(cast(x, I64), [count])])
        return self._read[x, low, high]

    def knows(self, condition: Dim) -> bool:
        if condition in self._facts or dims.provably(condition):
            return True
        condition = dims.reduced(condition)
        atoms = dims.atoms(condition)
        return any(dims.provably(condition - fact) for fact in self._facts if dims.atoms(fact) <= atoms)

    @contextmanager
    def region(self) -> Iterator[Graph]:
        outer = self._facts, self._read
        self._facts, self._read = set(self._facts), dict(self._read)
        try:
            with super().region() as graph:
                yield graph
        finally:
            self._facts, self._read = outer

    def simplify(self, node: Node) -> Value | None:
        if isinstance(op := node.op, ShapeTensor) and (elements := tuple(map(settled, op.elements))) != op.elements:
            return sizes(np.array(elements, object).reshape(op.shape), op.dtype)
        return fold(node)

    def arithmetic(self, function: str, *operands: Operand) -> Value:
        return apply(function, *operands)


def replace_nodes(graph: Graph, nodes: Iterable[Node], build: Visitor) -> Graph:
    """Rebuild a graph with what `build` makes of these nodes. Without any, give the graph itself."""
    if not (chosen := set(nodes)):
        return graph
    return rebuild(graph, GraphBuilder(), lambda node, inputs: build(node, inputs) if node in chosen else None)


def known(condition: Dim) -> bool:
    """Whether a condition follows from bounds, or from what the graph so far has established."""
    active = builder()
    return active.knows(condition) if isinstance(active, GraphBuilder) else dims.provably(condition)


def settled(dim: Dim) -> Dim:
    """Simplify a dimension by the minima and maxima that the graph so far has decided."""
    return dims.settle(dim, known)


def as_value(operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Value):
        return operand
    return cast(sizes(operand), dtype) if isinstance(operand, Polynomial) else constant(operand, dtype)


def apply(function: str, *operands: Operand) -> Value:
    """Apply an elementwise function. Numbers and dimensions take the type of the other operands."""
    flags = [as_value(operands[0], BOOL)] if function == "where" else []
    rest = operands[len(flags) :]
    dtype = next((x.dtype for x in rest if isinstance(x, Value)), I64 if all(map(dims.is_dim, rest)) else F32)
    return Elementwise(function)(*flags, *(as_value(operand, dtype) for operand in rest))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return apply("where", condition, if_true, if_false)


def cast(x: Value, dtype: DType) -> Value:
    return Cast(dtype)(x)


def axis_of(axis: int, rank: int) -> int:
    expect(-rank <= axis < rank, f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    return Reshape(tuple(shape))(x)


def transpose(x: Value, order: Iterable[int]) -> Value:
    return Transpose(tuple(axis_of(axis, x.rank) for axis in order))(x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_of(destination, x.rank), order.pop(axis_of(source, x.rank)))
    return transpose(x, order)


def broadcast(x: Value, shape: Iterable[Dim]) -> Value:
    return Broadcast(tuple(shape))(x)


def full(shape: Iterable[Dim], number: float, dtype: DType) -> Value:
    return broadcast(constant(number, dtype), shape)


def sliced(x: Value, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Value:
    return Slice(axis_of(axis, x.rank), start, size, step)(x)


def concat(pieces: Sequence[Value], axis: int) -> Value:
    expect(bool(pieces), "there is nothing to concatenate")
    return Concat(axis_of(axis, pieces[0].rank))(*pieces)


def gather(x: Value, axis: int, *indices: Value, clamps: bool = False, wraps: bool = True) -> Value:
    return Gather(axis_of(axis, x.rank), clamps, wraps)(x, *indices)


def iota(size: Dim, trailing_axes: int = 0) -> Value:
    """0 to size - 1, followed by axes of size 1 so that it broadcasts along the one wanted."""
    return reshape(Iota(size)(), (size, *[1] * trailing_axes))


def reduce(combiner: Combiner, x: Value, axes: Iterable[int], keep_axes: bool = True) -> Value:
    chosen = tuple(sorted({axis_of(axis, x.rank) for axis in axes}))
    result = Reduce(combiner, chosen)(x)
    return result if keep_axes else reshape(result, (size for axis, size in enumerate(x.shape) if axis not in chosen))


def matmul(a: Value, b: Value) -> Value:
    return MatMul()(a, b)


def known_dims(x: Value) -> list[Dim | None]:
    """The elements of an integer tensor as dimensions, with None for those that depend on data."""
    found: list[Dim | None] = []
    pending = [x]
    while pending:
        x = pending.pop()
        if (elements := elements_of(x)) is not None:
            found += elements.flat
        elif (array := array_of(x)) is not None:
            found += map(int, array.flat)
        elif not isinstance(count := x.type.size, int):
            raise UnsupportedError(f"a list of sizes needs a length that is known when building, not {count}")
        elif x.op == Concat(0):
            pending += reversed(x.operands)
        elif count > _MOST_SIZES:
            raise UnsupportedError(f"a list of {count} sizes is too long")
        else:
            found += [None] * count
    return found


def dims_of(x: Value, low: int = -SIZE_LIMIT, high: int = SIZE_LIMIT) -> list[Dim]:
    """The elements of an integer tensor as dimensions. Those that depend on data are clamped into fresh symbols."""
    found = known_dims(x)
    if None not in found:
        return [dim for dim in found if dim is not None]
    active = builder()
    assert isinstance(active, GraphBuilder)
    symbols = active.read_sizes(x, len(found), low, high)
    return [symbol.dim if dim is None else dim for symbol, dim in zip(symbols, found)]
