"""Patterns: arithmetic over named holes, matched against a value and the nodes behind it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, TypeAlias, get_args

import numpy as np

from planish.ir.graph import Op, Value
from planish.ir.types import FLOATS, Array
from planish.ops import Elementwise, MatMul
from planish.ops.elementwise import FUNCTIONS
from planish.ops.folding import array_of

Part: TypeAlias = "Pattern | float"


@dataclass(frozen=True)
class Match:
    holes: dict[str, Any] = field(default_factory=dict)
    covered: tuple[Value, ...] = ()  # the results of the operators that the pattern spells out, the root first

    def filling(self, name: str, content: object) -> Iterator[Match]:
        """Yield the match with a hole filled, unless it holds something else already."""
        if name not in self.holes:
            yield Match({**self.holes, name: content}, self.covered)
        elif self.holes[name] is content or (isinstance(content, Op | float) and self.holes[name] == content):
            yield self


def _operator(function: str, swapped: bool = False) -> Callable[[Pattern, Part], Pattern]:
    return lambda self, other: call(function, other, self) if swapped else call(function, self, other)


class Pattern:
    def matches(self, value: Value, so_far: Match) -> Iterator[Match]:
        """Every way in which the value fits."""
        raise NotImplementedError

    def may_start_with(self, kind: type[Op]) -> bool:
        return True

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __pow__, __and__ = _operator("pow"), _operator("and")

    def __invert__(self) -> Pattern:
        return call("not", self)

    def __matmul__(self, other: Pattern) -> Pattern:
        return _Applied(MatMul(), (self, other))

    def __or__(self, other: Pattern) -> Pattern:
        """Either spelling."""
        return _Either(self, other)


@dataclass(frozen=True)
class Hole(Pattern):
    """Takes any `Value`, a constant's `Array`, a one-element constant as a `float`, or, when called, an operator."""

    name: str
    kind: Any

    def matches(self, value: Value, so_far: Match) -> Iterator[Match]:
        kinds = (self.kind, *get_args(self.kind))  # a hole that only one spelling has may be None
        content = value if Value in kinds else array_of(value) if Array in kinds else scalar_of(value)
        if content is not None:
            yield from so_far.filling(self.name, content)

    def __call__(self, *operands: Part | EllipsisType) -> Pattern:
        """Apply an operator to patterns. `...` stands for any operands."""
        return _Applied(self, _patterns(*(part for part in operands if not isinstance(part, EllipsisType))))


@dataclass(frozen=True)
class Number(Pattern):
    """A constant filled with one number, give or take so many roundings."""

    number: float
    roundings: int = 0

    def matches(self, value: Value, so_far: Match) -> Iterator[Match]:
        if is_filled_with(value, self.number, self.roundings):
            yield so_far


@dataclass(frozen=True)
class _Applied(Pattern):
    op: Op | Hole
    operands: tuple[Pattern, ...]

    def may_start_with(self, kind: type[Op]) -> bool:
        return issubclass(kind, self.op.kind if isinstance(self.op, Hole) else type(self.op))

    def matches(self, value: Value, so_far: Match) -> Iterator[Match]:
        op, wanted = value.op, self.op
        if not (isinstance(op, wanted.kind) if isinstance(wanted, Hole) else op == wanted):
            return
        if self.operands and len(self.operands) != len(value.operands):
            return
        commutes = isinstance(op, Elementwise) and FUNCTIONS[op.function].commutes
        so_far = Match(so_far.holes, (*so_far.covered, value))
        for match in so_far.filling(wanted.name, op) if isinstance(wanted, Hole) else [so_far]:
            for operands in [value.operands, value.operands[::-1]][: 1 + commutes]:
                yield from _match_all(self.operands, operands, match)


@dataclass(frozen=True)
class _Either(Pattern):
    first: Pattern
    second: Pattern

    def may_start_with(self, kind: type[Op]) -> bool:
        return self.first.may_start_with(kind) or self.second.may_start_with(kind)

    def matches(self, value: Value, so_far: Match) -> Iterator[Match]:
        yield from self.first.matches(value, so_far)
        yield from self.second.matches(value, so_far)


def call(function: str, *operands: Part) -> Pattern:
    """An elementwise function that Python has no operator for."""
    return _Applied(Elementwise(function), _patterns(*operands))


def _patterns(*parts: Part) -> tuple[Pattern, ...]:
    return tuple(part if isinstance(part, Pattern) else Number(part) for part in parts)


def _match_all(patterns: tuple[Pattern, ...], values: tuple[Value, ...], so_far: Match) -> Iterator[Match]:
    if not patterns:
        yield so_far
        return
    for match in patterns[0].matches(values[0], so_far):
        yield from _match_all(patterns[1:], values[1:], match)


def scalar_of(value: Value) -> float | None:
    """The number in a floating-point constant of one element."""
    array = array_of(value)
    return float(array.flat[0]) if array is not None and array.size == 1 and array.dtype in FLOATS else None


def is_filled_with(value: Value, number: float, roundings: int = 0) -> bool:
    array = array_of(value)
    if array is None or not array.size:
        return False
    first = array.flat[0]
    slack = roundings * abs(float(np.spacing(first))) if roundings and array.dtype in FLOATS else 0
    return abs(float(first) - number) <= slack and bool(np.all(array == first))
