"""A program: a list of instructions whose arguments are symbolic."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from planish.ir import records
from planish.ir.dims import Dim, Shape, Symbol
from planish.ir.graph import Node, Op
from planish.ir.payload import Payload
from planish.ir.tensors import Buffer, Tensor
from planish.ir.types import DType


@dataclass(frozen=True)
class Launch:
    """Run a kernel. `result` is a Store, whose value is the kernel's epilogue."""

    kernel: Hashable  # a frozen dataclass that only the back end looks into
    operands: tuple[Tensor, ...]
    result: Tensor
    sources: tuple[str, ...]
    node: Node | None = None  # the one that the kernel was chosen for
    tactic: int = 0


@dataclass(frozen=True)
class CallKernel:
    """Run a kernel that takes and fills dense row-major views, and has no epilogue."""

    op: Op
    kernel: Hashable
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Allocate:
    buffer: Buffer
    shape: Shape
    keeps: bool = False  # what the buffer holds already


@records.stored
@dataclass(frozen=True)
class Require:
    condition: Dim
    message: str
    details: tuple[Dim | Shape, ...]
    sources: tuple[str, ...]
    inputs: tuple[str, ...]  # the engine's inputs whose values, and not only shapes, the condition depends on


@dataclass(frozen=True)
class ReadSizes:
    """Bind symbols to the elements of a view, clamped to their bounds."""

    symbols: tuple[Symbol, ...]
    view: Tensor


@dataclass(frozen=True)
class SetSizes:
    """Bind symbols, all at once."""

    symbols: tuple[Symbol, ...]
    sizes: tuple[Dim, ...]


@dataclass(frozen=True)
class DrawNumber:
    symbol: Symbol
    repeatable: bool


@dataclass(frozen=True)
class CallHost:
    """Run an operator in Python, on dense row-major views. It allocates its own results."""

    op: Op
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Swap:
    """Two buffers exchange their memory."""

    first: Buffer
    second: Buffer


@dataclass(frozen=True)
class Branch:
    condition: Tensor
    then: Block
    otherwise: Block


@dataclass(frozen=True)
class Repeat:
    """The condition is read again before each round."""

    condition: Tensor
    body: Block


Work: TypeAlias = Launch | CallKernel | CallHost
Instruction: TypeAlias = Work | Allocate | Require | ReadSizes | SetSizes | DrawNumber | Swap | Branch | Repeat
Block: TypeAlias = tuple[Instruction, ...]


@records.stored
@dataclass(frozen=True)
class Packing:
    """How a constant is laid out for its kernel: reshaped, transposed, then cut into panels.

    Panels turn [*batch, *depth, columns] into [*batch, panels, *depth, panel_width], padded with zeros.
    """

    dtype: DType
    shape: tuple[int, ...]
    order: tuple[int, ...]
    panel_width: int = 0  # 0 for no panels
    batch_axes: int = 0
    # In a panel, so many neighbours along the last axis of the depth lie together within each column.
    interleave: int = 1
    # Before the transposition, each of the last axes is multiplied by one of these matrices, as Winograd's method asks.
    mixes: tuple[tuple[tuple[float, ...], ...], ...] = ()

    @property
    def packed_shape(self) -> tuple[int, ...]:
        mixed = (*self.shape[: len(self.shape) - len(self.mixes)], *map(len, self.mixes))
        shape = [mixed[axis] for axis in self.order]
        if self.panel_width:
            shape.insert(self.batch_axes, -(-shape.pop() // self.panel_width))
            shape[-1] = -(-shape[-1] // self.interleave)
            shape.append(self.panel_width * self.interleave)
        return tuple(shape)


@records.stored
@dataclass(frozen=True)
class Weight:
    payload: Payload
    packing: Packing


@dataclass
class Program:
    inputs: list[Buffer]
    outputs: list[Buffer]
    weights: dict[Weight, Buffer]
    body: Block
    slots: dict[Buffer, int] = field(default_factory=dict)  # inputs, outputs and weights come first, in this order


def blocks_of(instruction: Instruction) -> tuple[Block, ...]:
    match instruction:
        case Branch(_, then, otherwise):
            return then, otherwise
        case Repeat(_, body):
            return (body,)
    return ()


def walk(block: Sequence[Instruction]) -> Iterator[Instruction]:
    for instruction in block:
        yield instruction
        for inner in blocks_of(instruction):
            yield from walk(inner)


def work_of(program: Program) -> list[Work]:
    """The steps that users see, in the order in which they are numbered."""
    return [step for step in walk(program.body) if isinstance(step, Work)]


def buffers_of(instruction: Instruction) -> list[Buffer]:
    """Those that it touches itself, without its blocks."""
    return list(
        records.find(instruction.condition if isinstance(instruction, Branch | Repeat) else instruction, Buffer)
    )
