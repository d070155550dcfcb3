"""Rules that move broadcasts towards the outputs, so that what is repeated is computed once."""

from dataclasses import replace

from planish.ir.dims import Shape
from planish.ir.graph import Value
from planish.ops import Broadcast, Pointwise, Reshape, Slice, Transpose
from planish.ops.build import broadcast, reshape
from planish.passes.rules import Outcome, rewrite


def aligned(shape: Shape, rank: int) -> Shape:
    """Give a shape the leading ones that broadcasting to a rank implies."""
    return (1,) * (rank - len(shape)) + shape


def unbroadcast(x: Value) -> Value:
    return x.operands[0] if isinstance(x.op, Broadcast) else x


def unexpanded(x: Value) -> Value:
    """`x` with 1 for the size of each axis that is known to repeat. What may broadcast only at run time still does."""
    source = unbroadcast(x)
    sizes = x.shape[x.rank - source.rank :]
    return x if source is x else broadcast(source, (1 if own == 1 else size for own, size in zip(source.shape, sizes)))


@rewrite(lambda x, inner, outer: outer(inner(x)))
def merge_broadcasts(x: Value, inner: Broadcast, outer: Broadcast) -> Outcome:
    return outer(x)


@rewrite(lambda x, expand: expand(x))
def broadcast_of_nothing(x: Value, expand: Broadcast) -> Outcome:
    """broadcast(x) -> reshape(x), if it only adds axes of size 1."""
    return reshape(x, expand.shape) if aligned(x.shape, len(expand.shape)) == expand.shape else None


@rewrite(lambda function: function(...))
def compute_before_broadcast(function: Pointwise, result: Value) -> Outcome:
    """f(broadcast(x), y) -> broadcast(f(x, y))"""
    operands = tuple(map(unexpanded, result.operands))
    return broadcast(function(*operands), result.shape) if operands != result.operands else None


@rewrite(lambda x, expand, turn: turn(expand(x)))
def transpose_before_broadcast(x: Value, expand: Broadcast, turn: Transpose, result: Value) -> Outcome:
    return broadcast(turn(reshape(x, aligned(x.shape, result.rank))), result.shape)


@rewrite(lambda x, expand, view: view(expand(x)))
def reshape_before_broadcast(x: Value, expand: Broadcast, view: Reshape) -> Outcome:
    """reshape(broadcast(x)) -> broadcast(reshape(x)), if the reshape only adds or drops axes of size 1."""
    if [size for size in expand.shape if size != 1] != [size for size in view.shape if size != 1]:
        return None
    own = (own for own, size in zip(aligned(x.shape, len(expand.shape)), expand.shape) if size != 1)
    return broadcast(reshape(x, [1 if size == 1 else next(own) for size in view.shape]), view.shape)


@rewrite(lambda x, expand, cut: cut(expand(x)))
def slice_before_broadcast(x: Value, expand: Broadcast, cut: Slice, result: Value) -> Outcome:
    length = aligned(x.shape, result.rank)[cut.axis]
    if length == 1:
        return broadcast(x, result.shape)
    if length == expand.shape[cut.axis]:
        return broadcast(replace(cut, axis=cut.axis - (result.rank - x.rank))(x), result.shape)
    return None
