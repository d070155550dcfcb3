"""A program: instructions over numbered slots of memory, whose sizes are symbolic.

It is the same for every device, and an engine file stores it. It holds no graph, weight or kernel: a step is only a
number, under which a back end keeps its code.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from planish.ir import records
from planish.ir.caching import cached_property
from planish.ir.dims import Dim, Shape, Symbol
from planish.ir.graph import Op
from planish.ir.tensors import Buffer, Tensor
from planish.ir.types import STRING, Array, DType, TensorType

# A "loop" only copies or works element by element, and a "gemm" is a matmul or a convolution that mixes channels.
StepKind: TypeAlias = Literal["loop", "gemm", "other"]


@records.stored
class Step:
    """One kernel launch or host call of an engine, as users see it."""

    name: str  # only for display, since a plugin may have any
    where: str  # "native", "gpu" or "host"
    nodes: tuple[str, ...]  # the names of the model's nodes whose work it does
    dtype: DType
    layout: str  # of its result: "LINEAR", or "HWC" or "DHWC" for channels last
    tactic: int
    kind: StepKind = "other"


@records.stored
class Cost:
    """The arithmetic and the memory traffic of one call of a step."""

    operations: Dim
    weight_bytes: Dim
    other_bytes: Dim


class Instruction:
    """One item of a block."""


Block: TypeAlias = tuple[Instruction, ...]


@dataclass(frozen=True)
class RunStep(Instruction):
    """Do the work of the step with this number."""

    step: int
    reads: tuple[int, ...]  # slots
    results: tuple[tuple[int, TensorType], ...]  # each with its slot


@records.stored
class Launch(RunStep):
    """Run a step's code on the device."""


@records.stored
class CallHost(RunStep):
    """Run an operator in Python, on dense row-major views. It allocates its own results."""

    op: Op
    operands: tuple[Tensor, ...]
    is_plugin: bool  # and so works on the device's own memory


@records.stored
class Allocate(Instruction):
    """Make a buffer's slot large enough."""

    buffer: Buffer
    shape: Shape
    keeps: bool = False  # what the buffer holds already


@records.stored
class Require(Instruction):
    """End the run with a message if the condition is negative."""

    condition: Dim
    message: str
    details: tuple[Dim | Shape, ...]
    sources: tuple[str, ...]
    inputs: tuple[str, ...]  # the engine's inputs whose values, and not only shapes, the condition depends on


@records.stored
class ReadSizes(Instruction):
    """Bind symbols to the elements of a view, clamped to their bounds."""

    symbols: tuple[Symbol, ...]
    view: Tensor


@records.stored
class SetSizes(Instruction):
    """Bind symbols, all at once."""

    symbols: tuple[Symbol, ...]
    sizes: tuple[Dim, ...]


@records.stored
class NextSeed(Instruction):
    """Bind a symbol to the run's next seed for random numbers."""

    symbol: Symbol
    repeatable: bool  # whether it follows from the number of the run alone


@records.stored
class Swap(Instruction):
    """Exchange the memory of two buffers."""

    first: Buffer
    second: Buffer


@records.stored
class Branch(Instruction):
    """Run one of two blocks."""

    condition: Tensor
    then: Block
    otherwise: Block


@records.stored
class Repeat(Instruction):
    """Run a block for as long as the condition holds, which is read again before each round."""

    condition: Tensor
    body: Block


@records.stored
class Program:
    """A block of instructions with its steps. Its slots are the inputs, outputs and weights, and then temporaries."""

    symbols: tuple[Symbol, ...]
    slots: int
    ports: int  # the number of inputs and outputs
    body: Block
    steps: tuple[Step, ...]
    costs: tuple[Cost, ...]  # of each step
    strings: tuple[str, ...] = ()  # the constant ones, with which each run's table begins
    compares_strings: bool = True  # with each other, in native code

    @cached_property
    def string_numbers(self) -> dict[str, int]:
        return {text: number for number, text in enumerate(self.strings)}

    @cached_property
    def string_array(self) -> Array:
        return np.array(self.strings, STRING)

    @cached_property
    def checks(self) -> list[Require]:
        return [each for each in walk(self.body) if isinstance(each, Require)]

    @cached_property
    def host_calls(self) -> dict[int, CallHost]:
        """The calls of Python, by the numbers of their steps."""
        return {each.step: each for each in walk(self.body) if isinstance(each, CallHost)}

    @cached_property
    def takes_seeds(self) -> bool:
        return any(isinstance(each, NextSeed) for each in walk(self.body))


def blocks_of(instruction: Instruction) -> tuple[Block, ...]:
    match instruction:
        case Branch(_, then, otherwise):
            return then, otherwise
        case Repeat(_, body):
            return (body,)
    return ()


def with_blocks(instruction: Instruction, change: Callable[[Block], Block]) -> Instruction:
    """Pass an instruction's own blocks through `change`."""
    if isinstance(instruction, Branch | Repeat):
        return type(instruction)(instruction.condition, *map(change, blocks_of(instruction)))
    return instruction


def walk(block: Sequence[Instruction]) -> Iterator[Instruction]:
    """Go through every instruction, in the order in which steps are numbered."""
    for instruction in block:
        yield instruction
        for inner in blocks_of(instruction):
            yield from walk(inner)


def buffers_of(instruction: Instruction) -> list[Buffer]:
    """List the buffers that an instruction touches itself, without its blocks."""
    return list(
        records.find(instruction.condition if isinstance(instruction, Branch | Repeat) else instruction, Buffer)
    )
