"""Where values come from, and the two bridges between tensors and dimensions."""

import secrets
from dataclasses import dataclass

import numpy as np

from planish.ir import dims
from planish.ir.dims import Dim, Symbol
from planish.ir.graph import Op
from planish.ir.payload import Payload
from planish.ir.types import BOOL, I64, INTEGERS, Array, DType, TensorType
from planish.ops.checks import expect, require

SEED_LIMIT = 2**62


@dataclass(frozen=True)
class Constant(Op):
    payload: Payload

    def infer(self) -> TensorType:
        return TensorType(self.payload.array.dtype, self.payload.array.shape)

    def reference(self) -> Array:
        return self.payload.array


@dataclass(frozen=True)
class ShapeTensor(Op, wire_name="Sizes"):
    """A small integer or boolean tensor whose elements are dimensions: what is left of a shape computation."""

    elements: tuple[Dim, ...]
    shape: tuple[int, ...]
    dtype: DType

    def infer(self) -> TensorType:
        expect(self.dtype in (BOOL, *INTEGERS) and dims.product(self.shape) == len(self.elements), "malformed sizes")
        return TensorType(self.dtype, self.shape)

    def reference(self) -> Array:
        return np.array(self.elements, I64).astype(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ..., size - 1."""

    size: Dim

    def infer(self) -> TensorType:
        require(self.size, "a range cannot have {} elements", self.size)
        return TensorType(I64, (self.size,))

    def reference(self) -> Array:
        return np.arange(dims.evaluate(self.size, {}), dtype=I64)


@dataclass(frozen=True)
class Bind(Op):
    """Give each symbol an element of a tensor, clamped to the symbol's bounds."""

    symbols: tuple[Symbol, ...]

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        expect(x == TensorType(I64, (len(self.symbols),)), f"cannot read {len(self.symbols)} sizes from {x}")
        return ()

    def reference(self, x: Array) -> dict[Symbol, int]:
        return {symbol: min(max(value, symbol.low), symbol.high) for symbol, value in zip(self.symbols, x.tolist())}


@dataclass(frozen=True)
class Seed(Op, wire_name="Draw"):
    """Give a symbol a number that no other draw gives, in this run or another, to seed a hash with.

    If `repeatable`, the n-th run of every engine draws the same numbers.
    """

    symbol: Symbol
    repeatable: bool

    def infer(self) -> tuple[TensorType, ...]:
        expect((self.symbol.low, self.symbol.high) == (0, SEED_LIMIT), "a drawn symbol must allow every number")
        return ()

    def reference(self) -> dict[Symbol, int]:
        return {self.symbol: secrets.randbelow(SEED_LIMIT)}
