"""Picking elements by their positions, and positions by their elements."""

from planish.frontends.shared.basics import is_nan, positions
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import BOOL, FLOATS, I64
from planish.ops import ArgSort, Scan, Scatter
from planish.ops.build import apply, axis_of, cast, concat, dims_of, full, gather, iota, reduce, reshape, sliced, where
from planish.ops.checks import expect
from planish.ops.folding import constant
from planish.ops.reductions import Combiner
from planish.ops.regions import for_each


def element_indices(x: Value, indices: Value, axis: int) -> list[Value]:
    expect(indices.rank == x.rank, f"the indices {indices.type} and the data {x.type} differ in rank")
    return [indices if other == axis_of(axis, x.rank) else positions(indices, other) for other in range(x.rank)]


def gather_elements(x: Value, indices: Value, *, axis: int = 0, wraps: bool = True) -> Value:
    return gather(x, 0, *element_indices(x, indices, axis), wraps=wraps)


def true_positions(flags: Value) -> Value:
    """Where a boolean vector is true. Each such position is written to its rank, and the others to a spare slot."""
    (length,), counts = flags.shape, cast(flags, I64)
    (found,) = dims_of(reduce("add", counts, [0]), low=0)
    slots = where(flags, Scan("add", 0)(counts) - 1, found)
    return sliced(Scatter(0)(full([found + 1], 0, I64), iota(length), slots), 0, 0, found)


def non_zero(x: Value) -> Value:
    flat = true_positions(reshape(cast(x, BOOL), [x.type.size]))
    flat = reshape(flat, (1, *flat.shape))
    rows = []
    for size in reversed(x.shape[1:]):
        rows.append(apply("rem", flat, size))
        flat = flat / size
    return concat([flat, *reversed(rows)], 0) if x.rank else sliced(flat, 0, 0, 0)


def matches(x: Value, extreme: Value) -> Value:
    """Which elements are the given minimum or maximum. That is NaN as soon as one element is."""
    equal = apply("eq", x, extreme)
    return equal | is_nan(x) if x.dtype in FLOATS else equal


def position_of(combiner: Combiner, x: Value, axis: int, last: int = 0) -> Value:
    hits = matches(x, reduce(combiner, x, [axis]))
    return reduce("max" if last else "min", where(hits, positions(x, axis), 0 if last else x.shape[axis]), [axis])


def top(x: Value, count: Dim, axis: int, largest: bool) -> tuple[Value, Value]:
    indices = ArgSort(axis, largest, count)(x)
    return gather_elements(x, indices, axis=axis), indices


def bit_length(size: Dim) -> Dim:
    most = int(dims.bounds(size)[1]).bit_length()
    return dims_of(reduce("add", cast((constant(1, I64) << iota(most)) <= size, I64), [0]), 0, most)[0]


def insertion_points(ordered: Value, wanted: Value, right: bool) -> Value:
    """A binary search of all elements at once, whose steps double as bits of the result from the highest down."""
    bits = bit_length(length := ordered.shape[-1])

    def narrow_down(turn: Dim, found: Value) -> list[Value]:
        further = found + (constant(1, I64) << (bits - 1 - turn))
        at = apply("min", further, length) - 1
        seen = gather(ordered, 0, at) if ordered.rank == 1 else gather_elements(ordered, at, axis=-1)
        passes = ~(seen > wanted if right else seen >= wanted)  # NaN goes to the end
        return [where(passes & (further <= length), further, found)]

    return for_each(bits, [full(wanted.shape, 0, I64)], narrow_down)[0]
