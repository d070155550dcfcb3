"""Reading arguments, and small phrases that several families use."""

from collections.abc import Sequence
from typing import TypeAlias

from planish.errors import UnsupportedError
from planish.frontends.shared.basics import refuse_any
from planish.frontends.torch.scalars import Scalar
from planish.frontends.torch.tensors import converted
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import DType
from planish.ops.build import axis_of, broadcast, reshape, transpose

Dims: TypeAlias = Sequence[Dim]
Operand: TypeAlias = Value | Scalar


def lifted(x: Value) -> Value:
    """PyTorch lets a tensor without axes have the axis 0 or -1."""
    return x if x.rank else reshape(x, [1])


def axes_in(x: Value, axes: int | Sequence[int] | None) -> list[int]:
    """Counted from the front. None, and no axes, stand for all."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return sorted({axis_of(axis, x.rank) for axis in listed}) if x.rank else []


def fixed(what: str, given: Dim | Dims, count: int = 0) -> list[int]:
    """A single number stands for `count` of them."""
    listed = list(given) if isinstance(given, Sequence) else [given]
    numbers = [item for item in listed if isinstance(item, int)]
    if len(numbers) < len(listed):
        raise UnsupportedError(f"{what} must be known when building")
    return numbers * count if count and len(numbers) == 1 else numbers


def filled(shape: Dims, fill: Operand, dtype: DType) -> Value:
    return broadcast(converted(fill, dtype), shape)


def require_shares(x: Value, what: str) -> None:
    refuse_any(~((x >= 0) & (x <= 1)), f"{what} must be between 0 and 1")


def untransposed(x: Value, order: Sequence[int]) -> Value:
    """Undoes `transpose` with this order."""
    return transpose(x, map(order.index, range(x.rank)))
