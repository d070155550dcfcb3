"""Reading operands and attributes, and small phrases that several families use."""

from collections.abc import Collection, Iterable, Sequence
from typing import TypeAlias

from planish.errors import UnsupportedError
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import F32, FLOATS, HALVES, INTEGERS
from planish.ops.build import apply, axis_of, cast, dims_of, iota, known, known_dims, narrow, reshape, settled
from planish.ops.checks import expect, require

Ints: TypeAlias = Sequence[int]
MICROSOFT = "com.microsoft"  # onnxruntime's own domain


def expect_choice(name: str, value: str, choices: Collection[str]) -> None:
    expect(value in choices, f"{name} is {value!r}, but must be one of {', '.join(choices)}")


def expect_rank(name: str, x: Value, least: int) -> None:
    expect(x.rank >= least, f"{name} must have at least {least} axes, but is {x.type}")


def expect_floats(x: Value) -> None:
    expect(x.dtype in FLOATS, f"the operation is not defined for {x.dtype}")


def scalar(name: str, x: Value) -> Value:
    """Exporters write both [] and [1] where the specification asks for one number."""
    require(dims.equal(x.type.size, 1), f"{name} must be one number, but has the shape {{}}", x.shape)
    return reshape(x, ())


def integers(name: str, x: Value) -> list[Dim]:
    """An operand's elements, be they constant, computed from shapes, or known only at run time."""
    expect(x.dtype in INTEGERS, f"{name} must hold integers, but is {x.type}")
    return dims_of(x)


def integer(name: str, x: Value) -> Dim:
    return integers(name, scalar(name, x))[0]


def size_list(name: str, x: Value) -> list[Dim]:
    """Like `integers`, for those that must not be negative."""
    listed = integers(name, x)
    for size in listed:
        require(size, f"{name} must not be negative, but is {{}}", tuple(listed))
    return dims_of(x, low=0)  # once more, so that run-time ones carry the bound that was just checked


def fixed_integers(name: str, x: Value | Ints) -> list[int]:
    """Axes and the like, which are attributes in old opsets and operands in new ones."""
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
    """Counted from the front. None stands for all."""
    found = list(range(rank)) if axes is None else [axis_of(axis, rank) for axis in fixed_integers("axes", axes)]
    expect(len(set(found)) == len(found), f"the axes {found} are not distinct")
    return found


def from_front(position: Dim, length: Dim) -> Dim:
    """A negative position counts from the end."""
    return position if known(position) else settled(dims.select(position, position, position + length))


def positions(x: Value, axis: int) -> Value:
    """Each element's index on an axis, in a shape that broadcasts against x."""
    return iota(x.shape[axis], x.rank - 1 - axis_of(axis, x.rank))


def along(vector: Value, axis: int, rank: int) -> Value:
    """Shape a vector so that it broadcasts along one axis of a tensor."""
    return reshape(vector, (vector.type.size, *[1] * (rank - 1 - axis)))


def without_axes(x: Value, axes: Iterable[int]) -> Value:
    dropped = {axis_of(axis, x.rank) for axis in axes}
    return reshape(x, (size for axis, size in enumerate(x.shape) if axis not in dropped))


def pick(x: Value, axis: int, position: Dim) -> Value:
    """One position of an axis, which disappears."""
    return without_axes(narrow(x, axis, position, 1), [axis])


def flip(x: Value, axis: int) -> Value:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def widen(x: Value) -> Value:
    """Half-precision steps inside one operator would overflow, or round many times where the source rounds once."""
    return cast(x, F32) if x.dtype in HALVES else x


def is_nan(x: Value) -> Value:
    return ~apply("eq", x, x)
