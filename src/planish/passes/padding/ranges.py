"""What an element of a value can be, given what the mask holds at its token.

What is computed at padded positions is taken to be a number: 0 times it is 0, and minus infinity swallows it.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from planish import ops
from planish.ir import dims
from planish.ir.dims import Dim, Symbol
from planish.ir.graph import Node, Op, Value
from planish.ir.types import BOOL, FLOATS, I32, I64, INTEGERS, ORDERED, Array, DType
from planish.passes.padding.axes import Axes, Blocked, Part, Role, axes_of, no_roles, operand_axes

_DEEPEST = 100  # no mask is so many operators away from its use, but a chain of residuals can be
_LARGEST_CONSTANT = 1 << 20  # reading a larger one would slow the build, and it is no table of biases
_MONOTONIC = ("exp", "log", "sqrt", "floor", "ceil", "round", "tanh", "sigmoid", "erf")
_POLYNOMIAL: dict[str, Callable[..., Any]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    exact: Dim | None = None  # an integer in terms of sizes and of the element's own row and tokens

    @property
    def point(self) -> float | None:
        return self.low if self.low == self.high else None


def anything(dtype: DType) -> Range:
    if dtype in INTEGERS:
        return Range(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Range(0, 1) if dtype == BOOL else Range(-math.inf, math.inf)


def hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*((each.low, each.high) for each in ranges))
    return Range(min(lows), max(highs))


class Ranges:
    """Interval analysis of the graph, where `assumed` says what the mask holds at the token, and at the key."""

    def __init__(self, mask: Value, assumed: Mapping[Role, Range]) -> None:
        self._sizes = {Role.ROW: mask.shape[0], Role.TOKEN: mask.shape[1], Role.KEY: mask.shape[1]}
        self._apart = len(assumed) == 2 and _compared("eq", *assumed.values()).point == 0  # the key is not the token
        self._known = {(mask, axes_of(mask.shape, {0: Role.ROW, 1: role})): held for role, held in assumed.items()}

    def of(self, x: Value, axes: Axes, depth: int = 0) -> Range:
        if (x, axes) not in self._known:
            found = None
            if x.node and x.dtype in ORDERED and 0 not in x.shape and depth < _DEEPEST:
                with np.errstate(all="ignore"):
                    found = self._result(x.node, axes, depth + 1)
            self._known[x, axes] = found or anything(x.dtype)
        return self._known[x, axes]

    def _result(self, node: Node, axes: Axes, depth: int) -> Range | None:
        def operands() -> list[Range]:
            return [self.of(x, own, depth) for x, own in zip(node.inputs, followed(node, axes))]

        match node.op:
            case ops.Constant(payload):
                return self._counted(payload.array, axes) or _of_constant(payload.array, axes)
            case ops.ShapeTensor(elements):
                return _exactly(elements[0]) if len(elements) == 1 else hull(map(_exactly, elements))
            case ops.Iota(size):
                index = self._index(axes[0])
                return Range(0, dims.bounds(size)[1]) if index is None else _exactly(index)
            case ops.Slice() | ops.Concat():
                return hull(operands())
            case ops.View():
                return operands()[0]
            case ops.Gather() as op:
                return self._gathered(node, op.picked_axes(node), axes, depth)
            case ops.Cast(dtype):
                return converted(operands()[0], node.inputs[0].dtype, dtype)
            case ops.Elementwise("eq") if self._apart and self._are_token_and_key(*operands()):
                return Range(0, 0)
            case ops.Elementwise(function) if all(x.dtype in ORDERED for x in node.inputs):
                return applied(function, node.inputs[-1].dtype, operands())
        return None

    def _are_token_and_key(self, a: Range, b: Range) -> bool:
        token, key = (self._position(role) for role in (Role.TOKEN, Role.KEY))
        return a.exact is not None and b.exact is not None and a.exact - b.exact in (token - key, key - token)

    def _position(self, role: Role) -> Dim:
        return Symbol(f"#{role.value}", 0, int(dims.bounds(self._sizes[role])[1]) - 1).dim

    def _index(self, parts: tuple[Part, ...]) -> Dim | None:
        index: Dim = 0
        for role, size in parts:
            if role is None:
                return None
            index = index * size + self._position(role)
        return index if parts else None

    def _counted(self, array: Array, axes: Axes) -> Range | None:
        """An integer constant that rises evenly along rows and tokens, as indices do where the sizes are fixed."""
        if array.dtype not in (I32, I64) or not 1 < array.size <= _LARGEST_CONSTANT:
            return None
        exact: Dim = int(array.flat[0])
        for axis, (size, parts) in enumerate(zip(array.shape, axes)):
            if size > 1:
                steps, index = np.diff(array.astype(object), axis=axis), self._index(parts)
                if index is None or (steps != steps.flat[0]).any():
                    return None
                exact += index * steps.flat[0]
        return _exactly(exact)

    def _gathered(self, node: Node, picked: range, axes: Axes, depth: int) -> Range:
        """Follow a gather to its table, at the element's own row or token if an index spells that out."""
        (table, *indices), axis = node.inputs, picked.start
        table_axes, *index_axes = followed(node, axes)
        present = [part for place in picked for part in axes[place] if part.role]
        spellings = [(part,) for part in present] + list(product(present, present))
        found = list(no_roles(len(indices)))
        for i, (index, own) in enumerate(zip(indices, index_axes)):
            exact = self.of(index, own, depth).exact
            for parts in spellings:
                if exact == self._index(parts) and dims.product(p.size for p in parts) == table.shape[axis + i]:
                    found[i] = parts
        return self.of(table, (*table_axes[:axis], *found, *table_axes[axis + len(indices) :]), depth)


def followed(node: Node, axes: Axes) -> list[Axes]:
    """The axes of the operands. Where the trail of the token is lost they have no roles: any element may be meant."""
    try:
        return operand_axes(node, axes)
    except Blocked:
        return [no_roles(x.rank) for x in node.inputs]


def _exactly(dim: Dim) -> Range:
    return Range(*dims.bounds(dim), dim)


def _between(numbers: Iterable[Any], dtype: DType) -> Range | None:
    """The range of some numbers in a type. None if one is NaN or, for integers, has overflowed."""
    values = [float(np.float64(x).astype(dtype)) if dtype in FLOATS else int(x) for x in numbers]
    limits = anything(dtype)
    if not values or not all(limits.low <= value <= limits.high for value in values):
        return None
    low, high = min(values), max(values)
    return Range(low, high, int(low) if low == high and dtype in (I32, I64) else None)


def _of_constant(array: Array, axes: Axes) -> Range | None:
    walked_together = [axis for axis, parts in enumerate(axes) if [part.role for part in parts] == [Role.TOKEN]]
    if len(walked_together) == 2:
        array = array.diagonal(0, *walked_together)
    return _between([array.min(), array.max()], array.dtype) if array.size <= _LARGEST_CONSTANT else None


def _at_ends(op: Op, dtype: DType, x: Range) -> Range | None:
    ends = op.reference(np.array([x.low, x.high], dtype))
    return _between(ends, ends.dtype)


def converted(x: Range, old: DType, new: DType) -> Range | None:
    if new == BOOL:
        return Range(int(x.low > 0 or x.high < 0), int(x.point != 0))
    if old in FLOATS:
        # NaN becomes the integer 0, wherever the other values lie.
        return _at_ends(ops.Cast(new), old, x) if new in FLOATS or x.point is not None else None
    return x if x.exact is not None and new in (I32, I64) else _between([x.low, x.high], new)


def applied(function: str, dtype: DType, operands: list[Range]) -> Range | None:
    if function == "where":
        flag, *choices = operands
        return hull(choices) if flag.point is None else choices[not flag.point]
    if function in _POLYNOMIAL and operands[0].exact is not None and operands[1].exact is not None:
        exact = _exactly(_POLYNOMIAL[function](operands[0].exact, operands[1].exact))
        return exact if exact.point is None else _between([exact.low], dtype)
    if all(x.point is not None for x in operands):
        result = ops.Elementwise(function).reference(*(np.array([x.low], dtype) for x in operands))
        return _between(result, result.dtype)
    a, b = operands[0], operands[-1]
    match function:
        case "add" | "sub" | "mul":
            corners = [_POLYNOMIAL[function](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
            numbers = [x for x in corners if not math.isnan(x)]
            return _between([*numbers, 0] if function == "mul" and len(numbers) < 4 else numbers, dtype)
        case "div" if a.point == 0:
            return a
        case "div" if dtype in FLOATS and (b.low > 0 or b.high < 0):
            return _between([x / y for x in (a.low, a.high) for y in (b.low, b.high)], dtype)
        case "min" | "max" | "and" | "or" if function in ("min", "max") or dtype == BOOL:
            choose = min if function in ("min", "and") else max
            return Range(choose(a.low, b.low), choose(a.high, b.high))
        case "not" if dtype == BOOL:
            return Range(1 - a.high, 1 - a.low)
        case "abs":
            return _between([max(a.low, -a.high, 0), max(a.high, -a.low)], dtype)
        case "neg":
            return _between([-a.low, -a.high], dtype)
        case "eq" | "lt" | "le":
            return _compared(function, a, b)
    return _at_ends(ops.Elementwise(function), dtype, a) if function in _MONOTONIC else None


def _compared(function: str, a: Range, b: Range) -> Range:
    if a.exact is not None and b.exact is not None:
        a, b = _exactly(a.exact - b.exact), Range(0, 0)
    if function == "eq":
        return Range(int(a.point is not None and a.point == b.point), int(a.low <= b.high and b.low <= a.high))
    holds = operator.lt if function == "lt" else operator.le
    return Range(int(holds(a.high, b.low)), int(holds(a.low, b.high)))
