"""Branches and loops. Their regions read outer values and symbols freely."""

from collections.abc import Sequence
from dataclasses import dataclass

from planish.ir import dims
from planish.ir.dims import Dim, Symbol
from planish.ir.graph import Graph, Op
from planish.ir.types import BOOL, TensorType
from planish.ops.checks import expect

_FLAG = TensorType(BOOL, ())


def sizes_taken(
    symbols: Sequence[Symbol], declared: Sequence[TensorType], actual: Sequence[TensorType]
) -> dict[Symbol, Dim]:
    """What each of the symbols, standing in the declared types, becomes when values of the actual types arrive."""
    expect(len(declared) == len(actual), f"expected {len(declared)} values, but got {len(actual)}")
    taken: dict[Symbol, Dim] = {}
    for wanted, got in zip(declared, actual):
        message = f"expected {wanted}, but got {got}"
        expect((wanted.dtype, wanted.rank) == (got.dtype, got.rank), message)
        for size, given in zip(wanted.shape, got.shape):
            atom = dims.as_atom(size)
            free = isinstance(atom, Symbol) and atom in symbols
            expect((taken.setdefault(atom, given) if isinstance(atom, Symbol) and free else size) == given, message)
    return taken


@dataclass(frozen=True)
class If(Op):
    """Run one of two regions, which have no inputs. Where their sizes differ, `results` has one of `symbols`."""

    then: Graph
    otherwise: Graph
    results: tuple[TensorType, ...]
    symbols: tuple[Symbol, ...]

    def infer(self, condition: TensorType) -> tuple[TensorType, ...]:
        expect(condition == _FLAG, f"a condition must be a boolean scalar, not {condition}")
        for branch in (self.then, self.otherwise):
            sizes_taken(self.symbols, self.results, [value.type for value in branch.outputs])
        return self.results


@dataclass(frozen=True)
class While(Op):
    """Feed the body its own outputs for as long as the first of them, a boolean scalar, is true.

    The operands are the first state, so the body may never run. A size that changes on the way is one of `symbols`
    in the body's inputs, and keeps its last value after the loop.
    """

    body: Graph
    symbols: tuple[Symbol, ...]

    def infer(self, *first: TensorType) -> tuple[TensorType, ...]:
        state = tuple(value.type for value in self.body.inputs)
        expect(state[:1] == (_FLAG,), "a loop's state must begin with a boolean scalar")
        sizes_taken(self.symbols, state, first)
        sizes_taken(self.symbols, state, [value.type for value in self.body.outputs])
        return state
