"""Operators that can run in several variants, and the conversions that a variant needs around it."""

from planish.ir.dims import Dim, Shape
from planish.ir.graph import Value
from planish.ir.types import DType
from planish.ir.variants import Layout, Variant
from planish.ops.build import cast, concat, full, move_axis, reshape, sliced
from planish.ops.folding import Opaque


class Configurable(Opaque):
    """An operator with variants, of which the tuner picks one. It never runs: `configured` builds its replacement."""

    label: str  # for messages
    variants: tuple[Variant, ...]  # the first is the default, and the one that the others must agree with
    usual: tuple[Dim, ...]  # a guess for each symbol that it binds

    def configured(self, variant: Variant, *operands: Value) -> tuple[Value, ...]:
        """Build a variant, which takes and gives values of the node's own types, and binds the same symbols."""
        raise NotImplementedError


class Configured(Opaque):
    """What does the work of a Configurable, on dense tensors that are in the variant's forms already."""

    label: str
    variant: Variant


def to_form(x: Value, dtype: DType, layout: Layout) -> Value:
    """The tensor whose row-major order is the layout."""
    x = cast(x, dtype)
    if layout == Layout.LINEAR:
        return x
    axis, block = x.rank - layout.least_rank, layout.block
    before, channels, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    blocks = (channels + block - 1) // block
    if (missing := blocks * block - channels) != 0:
        x = concat([x, full((*before, missing, *after), 0, dtype)], axis)
    if not layout.is_blocked:
        return move_axis(x, axis, -1)
    return move_axis(reshape(x, (*before, blocks, block, *after)), axis + 1, -1)


def form_shape(shape: Shape, layout: Layout) -> Shape:
    if layout == Layout.LINEAR:
        return shape
    axis, block = len(shape) - layout.least_rank, layout.block
    before, blocks, after = shape[:axis], (shape[axis] + block - 1) // block, shape[axis + 1 :]
    return (*before, blocks, *after, block) if layout.is_blocked else (*before, *after, blocks * block)


def from_form(x: Value, dtype: DType, layout: Layout, shape: Shape) -> Value:
    """The inverse of `to_form`, for a tensor of that type and shape."""
    if layout != Layout.LINEAR:
        axis, block = len(shape) - layout.least_rank, layout.block
        if layout.is_blocked:
            x = reshape(move_axis(x, -1, axis + 1), (*shape[:axis], x.shape[axis] * block, *shape[axis + 1 :]))
        else:
            x = move_axis(x, -1, axis)
        x = sliced(x, axis, 0, shape[axis])
    return cast(x, dtype)
