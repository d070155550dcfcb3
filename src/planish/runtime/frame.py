"""The frame: the 64-bit words through which Python and native code share all the state of one run."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from planish.ir import records
from planish.ir.dims import Symbol
from planish.ir.graph import Graph
from planish.ir.program import Program


class Status(IntEnum):
    """Why native code has returned."""

    DONE = 0
    NEEDS_MEMORY = 1  # AMOUNT bytes in the slot SUBJECT
    NEEDS_MORE_MEMORY = 2  # the same, without losing what is there
    NEEDS_SCRATCH = 3  # AMOUNT bytes per thread
    HOST_STEP = 4  # the one numbered SUBJECT
    BREATHER = 5
    FAILED_CHECK = 6  # the one numbered SUBJECT
    BAD_INDEX = 7  # AMOUNT is the index, and FAULT - 1 the number of its fault


class Word:
    """The places of the frame's first words."""

    RESUME, SUBJECT, AMOUNT, FAULT, TICK, FRESH_DRAW, REPEATABLE_DRAW = range(7)
    LAUNCH, POOL, THREADS, SCRATCH, SCRATCH_PER_THREAD, TIMES = range(7, 13)
    COUNT = 13


@records.stored
@dataclass(frozen=True)
class FrameLayout:
    """After the first words come the symbols, and then each slot's address and capacity in bytes."""

    symbols: tuple[Symbol, ...]
    slots: int

    @staticmethod
    def of(graph: Graph, program: Program) -> FrameLayout:
        given = records.symbols_in(tuple(value.type for value in graph.inputs))
        symbols = sorted(given.union(*(node.op.binds for node in graph.walk())), key=lambda symbol: symbol.name)
        return FrameLayout(tuple(symbols), max(program.slots.values(), default=-1) + 1)

    @cached_property
    def _symbol_words(self) -> dict[Symbol, int]:
        return {symbol: word for word, symbol in enumerate(self.symbols, Word.COUNT)}

    def symbol(self, symbol: Symbol) -> int:
        return self._symbol_words[symbol]

    def address(self, slot: int) -> int:
        return Word.COUNT + len(self.symbols) + 2 * slot

    def capacity(self, slot: int) -> int:
        return self.address(slot) + 1

    @property
    def size(self) -> int:
        return self.address(self.slots)
