"""Reading operands and attributes, in ways that several families need."""

from planish.errors import UnsupportedError
from planish.frontends.shared.basics import Ints, scalar
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import INTEGERS
from planish.ops.build import axis_of, gather, known_dims, reshape
from planish.ops.checks import expect, require_equal

MICROSOFT = "com.microsoft"  # onnxruntime's own domain


def fixed_integers(name: str, x: Value | Ints) -> list[int]:
    """Read constant integers such as axes, which are attributes in old opsets and operands in new ones."""
    if not isinstance(x, Value):
        return list(x)
    expect(x.dtype in INTEGERS, f"{name} must hold integers, but is {x.type}")
    found = known_dims(x)
    if not all(isinstance(item, int) for item in found):
        message = f"{name} must be constant, because it decides the layout of the result"
        raise UnsupportedError(message, "Make it an initializer of the model.")
    return [item for item in found if isinstance(item, int)]


def fixed_axis(axis: Value, rank: int) -> int:
    return axis_of(fixed_integers("axis", scalar("axis", axis))[0], rank)


def distinct_axes(axes: Value | Ints | None, rank: int) -> list[int]:
    """Read axes that must differ, and count them from the front. None stands for all."""
    found = list(range(rank)) if axes is None else [axis_of(axis, rank) for axis in fixed_integers("axes", axes)]
    expect(len(set(found)) == len(found), f"the axes {found} are not distinct")
    return found


def rows_of(table: Value, numbers: Value) -> Value:
    """Look up ids or positions, of which a negative one does not count from the end."""
    return gather(table, 0, numbers, wraps=False)


def shaped(name: str, x: Value, *shape: Dim) -> Value:
    """An operand that must have this shape, with its sizes spelled so."""
    expect(x.rank == len(shape), f"{name} must have the shape {shape}, but is {x.type}")
    for size, wanted in zip(x.shape, shape):
        require_equal(size, wanted, f"{name} must have the shape {{}}, but has {{}}", shape, x.shape)
    return reshape(x, shape)
