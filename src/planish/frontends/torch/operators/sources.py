"""Tensors made from sizes and numbers, numbers read from tensors, copies, and assertions."""

import re
from typing import Any

import numpy as np

from planish.errors import UnsupportedError
from planish.frontends.shared.random import between, normal, uniform
from planish.frontends.torch import scalars
from planish.frontends.torch.operators.common import Dims, Operand, filled, require_shares
from planish.frontends.torch.registry import Site, aten
from planish.frontends.torch.scalars import Real, Scalar, compute
from planish.frontends.torch.tensors import Complex, converted
from planish.ir import dims
from planish.ir.dims import Dim, Polynomial
from planish.ir.graph import Value
from planish.ir.types import BOOL, F64, FLOATS, I64, DType, working_dtype
from planish.ops import ArgSort
from planish.ops.build import cast, iota
from planish.ops.checks import escaped, require
from planish.ops.folding import SMALL, constant

aten("clone alias detach lift_fresh_copy")(lambda x: x)
aten("_local_scalar_dense")(scalars.number_in)
aten("sym_size.int")(lambda x, axis: (x.parts.shape[:-1] if isinstance(x, Complex) else x.shape)[axis])
aten("sym_numel")(lambda x: dims.product(x.parts.shape[:-1] if isinstance(x, Complex) else x.shape))


@aten("_to_copy scalar_tensor")
def to_copy(x: Operand, *, result: DType) -> Value:
    return converted(x, result)


@aten("full")
def full(size: Dims, fill: Operand, *, result: DType) -> Value:
    return filled(size, fill, result)


@aten("full_like fill.Scalar fill.Tensor copy")
def full_like(x: Value, fill: Operand, non_blocking: bool = False, *, result: DType) -> Value:
    return filled(x.shape, fill, result)


@aten("empty.memory_format empty_strided empty_permuted")
def empty(size: Dims, layout: Any = None, *, result: DType) -> Value:
    return filled(size, 0, result)


@aten("arange.start_step")
def arange(start: Scalar, end: Scalar, step: Scalar, *, result: DType) -> Value:
    whole = not any(isinstance(number, float | Real) for number in (start, end, step))
    if not whole and result not in FLOATS:
        raise UnsupportedError("it counts integers in steps that are floats")
    span = compute("sub", end, start)
    count = compute("neg", compute("floordiv", compute("neg", span), step)) if whole else None
    count = count if whole else compute("ceil", compute("truediv", span, step))
    assert isinstance(count, int | Polynomial)
    require(count, "a range cannot have {} elements", count)
    steps = cast(
        constant(np.arange(count)) if isinstance(count, int) and count <= SMALL else iota(count), I64 if whole else F64
    )
    steps = steps if step == 1 else steps * converted(step, steps.dtype)
    return steps if start == 0 else steps + converted(start, steps.dtype)


@aten("_assert_scalar")
def assert_scalar(holds: Scalar, message: str, *, site: Site) -> None:
    """The message speaks of PyTorch's symbols, so their values follow it."""
    names = [name for name in dict.fromkeys(re.findall(r"\w+", message)) if name in site.symbols]
    values = "".join(f", {'and' if number else 'where'} {name} = {{}}" for number, name in enumerate(names))
    require(scalars.condition_of(holds), escaped(message) + values, *map(site.symbols.__getitem__, names))


@aten("_assert_async _assert_async.msg")
def assert_tensor(holds: Value, message: str = "an assertion of the model fails") -> None:
    scalars.demand(scalars.number_in(holds), message)


@aten("sym_constrain_range sym_constrain_range_for_size")
def constrain_range(size: Dim, *, min: int | None = None, max: int | None = None) -> None:
    if min is not None:
        require(size - min, "{} is less than the model allows, which is {}", size, min)
    if max is not None:
        require(max - size, "{} is more than the model allows, which is {}", size, max)


@aten("_assert_tensor_metadata")
def assert_metadata(*_: Any) -> None:
    """Element types are settled when building."""


def _number(given: Scalar) -> float:
    if not isinstance(given, int | float):
        raise UnsupportedError("its distribution is known only at run time")
    return given


def _shape(like: Value | Dims) -> tuple[Dim, ...]:
    return like.shape if isinstance(like, Value) else tuple(like)


@aten("rand rand_like uniform")
def rand(like: Value | Dims, low: Scalar = 0.0, high: Scalar = 1.0, *, result: DType) -> Value:
    return between(_shape(like), result, _number(low), _number(high), None)


@aten("randn randn_like normal_functional")
def randn(like: Value | Dims, mean: Scalar = 0.0, deviation: Scalar = 1.0, *, result: DType) -> Value:
    return normal(_shape(like), result, _number(mean), _number(deviation), None)


@aten("randperm")
def randperm(count: Dim) -> Value:
    return ArgSort(0)(uniform((count,), F64, None))


@aten("bernoulli bernoulli.p")
def bernoulli(x: Value, chance: Scalar | None = None) -> Value:
    chances = converted(x if chance is None else chance, F64)
    require_shares(chances, "a probability")
    return uniform(x.shape, F64, None) < chances


@aten("native_dropout")
def dropout(x: Value, chance: Scalar, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, filled(x.shape, True, BOOL)
    chance = _number(chance)
    kept = uniform(x.shape, x.dtype, None) >= chance
    return cast(x, working_dtype(x.dtype)) * cast(kept, working_dtype(x.dtype)) * (
        0 if chance == 1 else 1 / (1 - chance)
    ), kept
