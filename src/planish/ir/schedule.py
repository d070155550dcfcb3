"""A program before it is stored: its steps still have their kernels, expressions and nodes."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from planish.ir.dims import Dim, Shape
from planish.ir.graph import Node
from planish.ir.program import Block, Instruction, Program
from planish.ir.tensors import Buffer, Tensor
from planish.ir.weights import Weight


@dataclass(frozen=True)
class Work(Instruction):
    """What a step computes.

    A kernel with an epilogue has one result, a Store of that epilogue, and one for a whole loop has a Store for each
    step of the body. Any other step fills dense row-major views.
    """

    kernel: Hashable | None  # a frozen dataclass that only the back end looks into, or None for a host step
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    sources: tuple[str, ...]
    node: Node | None = None  # the one that it was chosen for, which a generic loop lacks
    tactic: int = 0
    operations: Dim = 0  # if it has no node to count them


@dataclass
class Schedule:
    """What the stages of lowering work on. Each step is a `Work`, and each value has a buffer to itself."""

    inputs: list[Buffer]
    outputs: list[Buffer]
    weights: dict[Weight, Buffer]
    body: Block
    slots: dict[Buffer, int] = field(default_factory=dict)
    strings: dict[str, int] = field(default_factory=dict)  # the numbers of the constant ones


@dataclass(frozen=True)
class Lowered:
    """What a back end generates code from."""

    program: Program
    work: tuple[Work, ...]  # of each step
    weights: tuple[Weight, ...]
    output_shapes: tuple[Shape, ...]
