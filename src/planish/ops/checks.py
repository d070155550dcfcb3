"""What shape rules assume: settled now if the bounds allow, else checked on every run."""

from dataclasses import dataclass

from planish.errors import InputError, ModelError
from planish.ir import dims
from planish.ir.dims import Dim, Shape
from planish.ir.graph import Op, builder
from planish.ir.types import DType, TensorType


@dataclass(frozen=True)
class Check(Op):
    """Stop the run unless the condition holds. Each {} in the message shows one of `details`."""

    condition: Dim
    message: str
    details: tuple[Dim | Shape, ...]

    has_effect = True

    def infer(self) -> tuple[TensorType, ...]:
        return ()

    def reference(self) -> tuple[()]:
        if not dims.provably(self.condition):
            raise InputError(self.message.format(*self.details))
        return ()


def require(condition: Dim, message: str, *details: Dim | Shape) -> None:
    """Refuse the model or the run in which a condition fails. `message` is a format: no model's text may be in it."""
    low, high = dims.bounds(condition)
    if high < 0:
        raise ModelError(message.format(*details))
    if low < 0:
        builder().add(Check(condition, message, details), ())


def require_equal(a: Dim, b: Dim, message: str, *details: Dim | Shape) -> Dim:
    """Require two sizes to be equal, and give the simpler spelling. The message shows `details`, or else the two."""
    require(dims.equal(a, b), message, *(details or (a, b)))
    return min(a, b, key=dims.complexity)


def expect(holds: bool, message: str) -> None:
    """Refuse the model unless something holds that is known while building: a rank, a type or a fixed attribute."""
    if not holds:
        raise ModelError(message)


def expect_dtype(allowed: tuple[DType, ...], *operands: TensorType) -> DType:
    found = list(dict.fromkeys(operand.dtype for operand in operands))
    if len(found) != 1:  # a type's name is slow to get
        raise ModelError(f"the operands must have one element type, but have {' and '.join(map(str, found))}")
    if found[0] not in allowed:
        raise ModelError(f"the operation is not defined for {found[0]}")
    return found[0]


def expect_axes(x: TensorType, *axes: int) -> None:
    valid = all(0 <= axis < x.rank for axis in axes) and len(set(axes)) == len(axes)
    expect(valid, f"{list(axes)} are not distinct axes of {x}")


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    message = f"the shapes {' and '.join(['{}'] * len(shapes))} do not broadcast"
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if size != result[axis] and 1 not in (size, result[axis]):
                require(dims.either(_fits(size, result[axis]), dims.equal(result[axis], 1)), message, *shapes)
            result[axis] = dims.broadcast(result[axis], size)
    return tuple(result)


def require_broadcastable(shape: Shape, to: Shape) -> None:
    """Require that a shape broadcasts to another, which stays as it is."""
    expect(len(shape) <= len(to), f"the shape {shape} does not broadcast to {to}")
    for size, wanted in zip(reversed(shape), reversed(to)):
        if size not in (1, wanted):
            require(_fits(size, wanted), "the shape {} does not broadcast to {}", shape, to)


def _fits(size: Dim, wanted: Dim) -> Dim:
    return dims.either(dims.equal(size, wanted), dims.equal(size, 1))


def escaped(text: str) -> str:
    """Make text safe for a check's message, which is a format string."""
    return text.replace("{", "{{").replace("}", "}}")
