"""Dimensions: canonical integer expressions over symbols that know their bounds.

A `Dim` is a Python int where it is fixed and a `Polynomial` otherwise, and arithmetic moves between the two by itself.
`==` compares spellings, so True proves equality while False proves nothing. Order is asked through `provably`.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Literal, TypeAlias

from planish.ir.caching import cached_property

# No size or run-time operand of a size lies beyond this, so sums of them never overflow 64 bits.
SIZE_LIMIT = 2**48
# Each factor such as n + 1 doubles the terms of a product.
_MOST_TERMS = 512
# A model's tensors have few different shapes.
_REMEMBERED_PRODUCTS = 256

Bounds: TypeAlias = tuple[float, float]
Function: TypeAlias = Literal["floordiv", "min", "max", "broadcast"]


class TooManyTerms(OverflowError):
    pass


@dataclass(frozen=True)
class Symbol:
    """An integer that is known only at run time. Within a graph, its name identifies it."""

    name: str
    low: int = 0
    high: int = SIZE_LIMIT
    serial: int | None = None  # counts the symbols that come from data, in the order in which they were made

    @staticmethod
    def from_data(serial: int, low: int = 0, high: int = SIZE_LIMIT) -> Symbol:
        return Symbol(f"#{serial}", low, high, serial)

    @property
    def origin(self) -> Literal["input", "data"]:
        """Whether it is a dimension that users see on an input, or follows from what tensors hold."""
        return "input" if self.serial is None else "data"

    @property
    def dim(self) -> Dim:
        return _from_atom(self)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name if self.name.isidentifier() else repr(self.name)


@dataclass(frozen=True)
class Call:
    """What a polynomial cannot say. Made only by `//`, `minimum`, `maximum` and `broadcast`."""

    function: Function
    left: Dim
    right: Dim

    @cached_property
    def _text(self) -> str:
        return f"{self.function}({self.left}, {self.right})"

    def __str__(self) -> str:
        return self._text


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True, repr=False)
class Polynomial:
    """A sum of products of atoms, highest degree first. Never constant."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        if not is_dim(other):
            return NotImplemented
        return self if other == 0 else _collect([*self.terms, *terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):  # the common case, in which the terms keep their order
            return self if other == 1 else Polynomial(tuple((m, a * other) for m, a in self.terms)) if other else 0
        if not is_dim(other):
            return NotImplemented
        return _times(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is known only at run time")

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        """Every symbol and call in it, with those inside calls."""
        outer = frozenset(atom for monomial, _ in self.terms for atom in monomial)
        return outer.union(*(atoms(atom.left, atom.right) for atom in outer if isinstance(atom, Call)))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(atom for atom in self.atoms if isinstance(atom, Symbol))

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in self.terms:
            factors = map(str, monomial if monomial and abs(factor) == 1 else (abs(factor), *monomial))
            text += (" - " if factor < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else "-" + text[3:]


Dim: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Dim, ...]


def is_dim(value: object) -> bool:
    return isinstance(value, int | Polynomial)


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Polynomial) else (((), dim),) if dim else ()


def symbols(*dims: Dim) -> frozenset[Symbol]:
    return frozenset().union(*(dim.symbols for dim in dims if isinstance(dim, Polynomial)))


def atoms(*dims: Dim) -> frozenset[Atom]:
    return frozenset().union(*(dim.atoms for dim in dims if isinstance(dim, Polynomial)))


def as_atom(dim: Dim) -> Atom | None:
    match terms(dim):
        case [([atom], 1)]:
            return atom
    return None


def is_broadcast(dim: Dim) -> bool:
    return isinstance(atom := as_atom(dim), Call) and atom.function == "broadcast"


def broadcast_sides(size: Dim, formulas: Mapping[Dim, Dim] | None = None) -> list[Dim]:
    """List the sizes that one is a broadcast of, or else itself. `formulas` has what some symbols stand for."""
    pending, seen, sides = [size], {size}, []
    while pending:
        size = pending.pop()
        match as_atom(formulas.get(size, size) if formulas else size):
            case Call("broadcast", left, right):
                pending += [side for side in (left, right) if side not in seen]
                seen |= {left, right}
            case _:
                sides.append(size)
    return sides


def shape_with(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """The shape with these sizes in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def complexity(dim: Dim) -> int:
    """The length of a formula, for choosing between two spellings of one size."""
    return 0 if isinstance(dim, int) else len(str(dim))


@lru_cache(_REMEMBERED_PRODUCTS)
def _times(left: Dim, right: Dim) -> Dim:
    result = _collect((tuple(sorted(m + n, key=str)), a * b) for m, a in terms(left) for n, b in terms(right))
    if len(terms(result)) > _MOST_TERMS:
        raise TooManyTerms(f"the formula of a size has more than {_MOST_TERMS} terms")
    return result


def product(dims: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, dims, 1)


def total(dims: Iterable[Dim]) -> Dim:
    return _collect(term for dim in dims for term in terms(dim))


def _collect(pairs: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, factor in pairs:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return sums.get((), 0)
    return Polynomial(tuple(sorted(kept, key=lambda term: (-len(term[0]), [str(atom) for atom in term[0]]))))


def _from_atom(atom: Atom) -> Dim:
    low, high = _atom_bounds(atom)
    return int(low) if low == high else Polynomial((((atom,), 1),))


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial q with q * divisor == dividend, if there is one."""
    if divisor == 0:
        return None
    lead, lead_factor = terms(divisor)[0]
    quotient: Dim = 0
    while dividend != 0:
        monomial, factor = terms(dividend)[0]
        if factor % lead_factor or Counter(lead) - Counter(monomial):
            return None
        step = _collect([(tuple((Counter(monomial) - Counter(lead)).elements()), factor // lead_factor)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def floordiv(dividend: Dim, divisor: Dim) -> Dim:
    """Divide and round down. Whoever divides checks the divisor: for 0 the result is some harmless number."""
    if isinstance(divisor, Polynomial):
        exact = exact_quotient(dividend, divisor)
        return _from_atom(Call("floordiv", dividend, divisor)) if exact is None else exact
    if divisor <= 0:
        return floordiv(-dividend, -divisor) if divisor else 0
    if isinstance(dividend, int):
        return dividend // divisor
    whole = _collect((m, f // divisor) for m, f in dividend.terms if not m or f % divisor == 0)
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    constant = dict(rest.terms).get((), 0)
    common = math.gcd(divisor, *(factor for monomial, factor in rest.terms if monomial))
    if common > 1:
        return whole + floordiv(_collect((m, f // common) for m, f in rest.terms), divisor // common)
    match as_atom(rest - constant):
        case Call("floordiv", inner, int(first)):
            return whole + floordiv(inner + constant * first, first * divisor)
    return whole + _from_atom(Call("floordiv", rest, divisor))


def ceildiv(dividend: Dim, divisor: Dim) -> Dim:
    """Divide by a positive divisor, and round up."""
    exact = exact_quotient(dividend, divisor)
    return floordiv(dividend + divisor - 1, divisor) if exact is None else exact


def minimum(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return a if high <= 0 else b if low >= 0 else _from_atom(Call("min", *sorted((a, b), key=str)))


def maximum(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return b if high <= 0 else a if low >= 0 else _from_atom(Call("max", *sorted((a, b), key=str)))


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two broadcast to. The caller checks that they are equal unless one is 1."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for one, other in sorted([(a, b), (b, a)], key=lambda pair: complexity(pair[0])):
        if never_broadcasts(one, other):
            return one
    return _from_atom(Call("broadcast", *sorted((a, b), key=str)))


def never_broadcasts(size: Dim, other: Dim) -> bool:
    """Whether `size` can be 1 only when `other` is 1 too."""
    low, high = bounds(size)
    if size == other or not low <= 1 <= high:
        return True
    match as_atom(size):
        case Symbol() as symbol:
            return substitute(other, {symbol: 1}) == 1
        case Call("broadcast", left, right):
            return never_broadcasts(left, other) or never_broadcasts(right, other)
        case Call("min", left, right):
            return never_broadcasts(left, other) and never_broadcasts(right, other)
    return False


def call(function: Function, left: Dim, right: Dim) -> Dim:
    if function == "broadcast" and isinstance(left, int) and isinstance(right, int):
        return _ON_INTEGERS[function](left, right)
    return {"floordiv": floordiv, "min": minimum, "max": maximum, "broadcast": broadcast}[function](left, right)


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if isinstance(dim, int) or dim.symbols.isdisjoint(values):
        return dim

    def atom_value(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return values.get(atom, atom.dim)
        return call(atom.function, substitute(atom.left, values), substitute(atom.right, values))

    return total(factor * product(map(atom_value, monomial)) for monomial, factor in dim.terms)


def evaluate(dim: Dim, values: Mapping[Symbol, int]) -> int:
    return dim if isinstance(dim, int) else Evaluator(values)[dim]


class Evaluator(dict[Dim, int]):
    """Gives the value of any dimension for fixed values of the symbols, and computes each only once."""

    def __init__(self, values: Mapping[Symbol, int]) -> None:
        self._values = values

    def __missing__(self, dim: Dim) -> int:
        self[dim] = sum([factor * math.prod(map(self._atom, monomial)) for monomial, factor in terms(dim)])
        return self[dim]

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple([self[size] for size in shape])

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return self._values[atom]
        return _ON_INTEGERS[atom.function](self[atom.left], self[atom.right])


_ON_INTEGERS: dict[Function, Callable[[int, int], int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
}


def bounds(dim: Dim) -> Bounds:
    """The least and the greatest value that `dim` can have; not always the tightest."""
    return _bounds(dim, 3)


@lru_cache(maxsize=1 << 14)
def _bounds(dim: Dim, depth: int) -> Bounds:
    if isinstance(dim, int):
        return dim, dim
    low: float = 0
    high: float = 0
    for monomial, factor in dim.terms:
        span: Bounds = (factor, factor)
        for atom in monomial:
            corners = [x * y for x in span for y in _atom_bounds(atom)]
            span = min(corners), max(corners)
        low, high = low + span[0], high + span[1]
    # Intervals forget that the two n in n - min(n, 8) are one number. Opening a call brings them together again.
    for monomial, factor in dim.terms if depth else ():
        if len(monomial) == 1 and isinstance(monomial[0], Call) and not _is_wide_broadcast(monomial[0]):
            inner_low, inner_high = _opened_bounds(dim - _collect([(monomial, factor)]), factor, monomial[0], depth - 1)
            low, high = max(low, inner_low), min(high, inner_high)
    return low, high


def _is_wide_broadcast(atom: Call) -> bool:
    """Whether it broadcasts three sizes or more. Opening that takes long, and proves next to nothing."""
    return atom.function == "broadcast" and any(is_broadcast(side) for side in (atom.left, atom.right))


def _opened_bounds(rest: Dim, factor: int, atom: Call, depth: int) -> Bounds:
    """Bounds of rest + factor * atom."""
    if atom.function == "floordiv":
        if not isinstance(atom.right, int):
            return -math.inf, math.inf
        low, high = _bounds(rest * atom.right + factor * atom.left, depth)
        lost = -factor * (atom.right - 1)
        return -(-(low + min(lost, 0)) // atom.right), (high + max(lost, 0)) // atom.right
    lows, highs = zip(*(_bounds(rest + factor * side, depth) for side in (atom.left, atom.right)))
    if atom.function == "broadcast":
        return min(lows), max(highs)
    pick = min if (atom.function == "min") == (factor > 0) else max
    return pick(lows), pick(highs)


@lru_cache(maxsize=1 << 12)
def _atom_bounds(atom: Atom) -> Bounds:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    if atom.function != "floordiv" or isinstance(atom.right, int):
        return _opened_bounds(0, 1, atom, 2)
    (low, high), (least, _) = bounds(atom.left), bounds(atom.right)
    reach = max(-low, high)
    return (0 if low >= 0 and least >= 0 else -reach), reach


# A condition is a Dim too: its margin, which is negative exactly where the condition fails.


def at_least(a: Dim, b: Dim) -> Dim:
    return a - b


def equal(a: Dim, b: Dim) -> Dim:
    return minimum(a - b, b - a)


def negation(condition: Dim) -> Dim:
    return -1 - condition


def either(a: Dim, b: Dim) -> Dim:
    # Where a + b >= -1, one being negative leaves the other at 0 or more.
    return 0 if provably(a + b + 1) else maximum(a, b)


def both(a: Dim, b: Dim) -> Dim:
    return minimum(a, b)


def reduced(condition: Dim) -> Dim:
    """The same condition with no common factor. Among integers, 2n - 1 >= 0 says that n - 1 >= 0."""
    common = math.gcd(*(factor for monomial, factor in terms(condition) if monomial))
    return floordiv(condition, common) if common > 1 else condition


def provably(condition: Dim) -> bool:
    return bounds(condition)[0] >= 0


def indicator(condition: Dim) -> Dim:
    """1 where the condition holds, else 0."""
    return clamp(condition + 1, 0, 1)


def select(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    return if_false + indicator(condition) * (if_true - if_false)


def settle(dim: Dim, holds: Callable[[Dim], bool]) -> Dim:
    """Resolve each min and max whose order is told by `holds`, which may know more conditions than bounds do."""
    if isinstance(dim, int):
        return dim

    def atom_value(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return atom.dim
        left, right = settle(atom.left, holds), settle(atom.right, holds)
        if atom.function in ("min", "max"):
            for lesser, greater in ((left, right), (right, left)):
                if holds(greater - lesser):
                    return lesser if atom.function == "min" else greater
        return call(atom.function, left, right)

    return total(factor * product(map(atom_value, monomial)) for monomial, factor in dim.terms)
