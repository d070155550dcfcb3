"""Writing the text of one Triton kernel. Only numbers and this package's own words get into it, never a model's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from planish.backends.cuda.plan import GpuFunction, GpuSource
from planish.ir import dims
from planish.ir.dims import Dim, Shape
from planish.ir.tensors import Buffer, IndexFault, Load, Tensor
from planish.ir.types import BOOL, F32, FLOATS, HALVES, I8, I64, NUMBERS, STRING, U8, DType

# Addresses of slots are multiples of this, which is also the most bytes that a thread reads at once.
ALIGNMENT = 16


def stored_dtype(dtype: DType) -> DType:
    """What an element is in memory. Triton need not know the types that are only moved around."""
    return dtype if dtype in NUMBERS else I64 if dtype == STRING else I8 if dtype == BOOL else U8


def working_dtype(dtype: DType) -> DType:
    return F32 if dtype in HALVES else dtype


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{stored_dtype(dtype).name}"


def from_bits(bits: bytes, dtype: DType) -> str:
    if dtype == BOOL:
        return f"tl.full((), {int(any(bits))}, tl.int1)"
    whole = f"tl.full((), {int.from_bytes(bits, 'little', signed=True)}, tl.int{8 * len(bits)})"
    return f"{whole}.to({type_name(dtype)}, bitcast=True)"


def literal(number: float, dtype: DType) -> str:
    """Triton would round a Python float to float32, and drop the sign of a zero."""
    if dtype not in FLOATS and dtype != BOOL:
        return f"tl.full((), {int(number)}, {type_name(dtype)})"
    with np.errstate(over="ignore"):
        return from_bits(np.array(number, dtype).tobytes(), dtype)


def block_for(size: Dim, most: int, least: int = 1) -> int:
    """The smallest power of two that covers the size, within limits."""
    return max(least, 1 << (max(int(min(dims.bounds(size)[1], most)), 1) - 1).bit_length())


@dataclass(frozen=True)
class Index:
    """Lanes in which one of the masks is false hold no valid index."""

    text: str
    masks: frozenset[str] = frozenset()

    @property
    def mask(self) -> str:
        return " & ".join(sorted(self.masks)) or "True"


class Script(Protocol):
    """Where a kernel's generator puts the launches that make up its step."""

    faults: Buffer

    def kernel(
        self,
        name: str,
        programs: Dim,
        warps: int = 4,
        stages: int = 1,
        grid: Shape | None = None,
        callee: GpuFunction | None = None,
    ) -> AbstractContextManager[Kernel]:
        """A plugin's kernel has a `callee`, and is started with exactly its `grid`."""

    def scratch(self, dtype: DType, size: Dim) -> Buffer:
        """Memory that lasts for this step."""

    def library(self, routine: str, settings: Sequence[float], operands: Sequence[Tensor], dtype: DType) -> Buffer:
        """Call one of PyTorch's routines. Only the next kernel can read what it makes."""

    def slot(self, buffer: Buffer) -> int: ...

    def word(self, size: Dim) -> int:
        """The place in the frame that holds a size."""

    def counts_to(self, *sizes: Dim) -> None:
        """Indices must be wide enough for these."""

    def fault_number(self, fault: IndexFault) -> int: ...


class Kernel:
    """Buffers and fixed offsets are arguments, so that layers of equal shape have equal text, and compile once."""

    def __init__(self, script: Script, programs: Dim) -> None:
        self.script = script
        self.integers: list[int] = []
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._depth = 1
        self._serial = itertools.count()
        self._hoisted: dict[str, str] = {}
        self._pointers: dict[tuple[Buffer, int], str] = {}
        self.program = self.let("tl.program_id(0).to(INDEX)")
        if not isinstance(programs, int):
            self.leave_if(f"{self.program} >= {self.size(programs)}")

    def source(self, name: str, warps: int, stages: int, callee: GpuFunction | None) -> GpuSource:
        parameters = ["frame", *(f"a{i}" for i in range(len(self.integers))), "INDEX: tl.constexpr"]
        text = "\n".join([f"def {name}({', '.join(parameters)}):", *self._prologue, *self._lines, ""])
        return GpuSource(name, text, len(self.integers), warps, stages, callee)

    def do(self, statement: str) -> None:
        self._lines.append("    " * self._depth + statement)

    def let(self, expression: str) -> str:
        name = f"v{next(self._serial)}"
        self.do(f"{name} = {expression}")
        return name

    def leave_if(self, condition: str) -> None:
        self.do(f"if {condition}:")
        self.do("    return")

    @contextmanager
    def loop(self, stop: str, step: int = 1) -> Iterator[str]:
        name = f"i{next(self._serial)}"
        self.do(f"for {name} in range(0, {stop}, {step}):")
        self._depth += 1
        yield self.let(f"tl.cast({name}, INDEX)")  # under a fixed bound it would count in 32 bits
        self._depth -= 1

    def number(self, size: Dim) -> str:
        """A size as a value, in 64 bits."""
        if isinstance(size, int):
            return literal((size + 2**63) % 2**64 - 2**63, I64)
        return self._hoist(f"tl.load(frame + {self.script.word(size)})")

    def size(self, size: Dim) -> str:
        """A size to index with. Its fixed factor is spelled out, from which Triton learns what is aligned."""
        self.script.counts_to(size)
        if isinstance(size, int):
            return str(size) if abs(size) < 2**31 else self.number(size)
        factor = math.gcd(ALIGNMENT, *(factor for _, factor in size.terms))
        return self._hoist(f"{self.number(size // factor)}.to(INDEX)" + f" * {factor}" * (factor > 1))

    def start_of(self, load: Load) -> str:
        offset = load.position.offset
        fixed = dict(dims.terms(offset)).get((), 0)
        return self.pointer(load.buffer, fixed) + f" + {self.size(offset - fixed)}" * (offset != fixed)

    def pointer(self, buffer: Buffer, offset: int = 0) -> str:
        if (buffer, offset) not in self._pointers:
            dtype = stored_dtype(buffer.dtype)
            slot, skipped = f"a{len(self.integers)}", f"a{len(self.integers) + 1}"
            self.integers += [self.script.slot(buffer), offset * dtype.itemsize]
            address = f"(tl.load(frame + {slot}) + {skipped}).to(tl.pointer_type({type_name(dtype)}))"
            aligned = math.gcd(ALIGNMENT, offset * dtype.itemsize)
            self._pointers[buffer, offset] = self._hoist(f"tl.multiple_of({address}, {aligned})")
        return self._pointers[buffer, offset]

    def lanes(self, start: str, count: int, stop: Dim | str, place: str = "") -> Index:
        """`count` indices from `start`, a multiple of it. `place` is a subscript that gives them their axis."""
        at = self.let(f"{start} + tl.arange(0, {count}).to(INDEX){place}")
        if isinstance(stop, int) and stop % count == 0:
            self.script.counts_to(stop)
            return Index(at)
        return Index(at, frozenset([self.let(f"{at} < {stop if isinstance(stop, str) else self.size(stop)}")]))

    def unravel(self, flat: Index, shape: Shape) -> list[Index]:
        """The index on each axis, in row-major order."""
        rest, indices = flat.text, []
        for size in map(self.size, reversed(shape[1:])):
            indices.append(self.let(f"{rest} % {size}"))
            rest = self.let(f"{rest} // {size}")
        return [Index(text, flat.masks) for text in [rest, *reversed(indices)][: len(shape)]]

    def filled(self, shape: Sequence[int], number: float, dtype: DType) -> str:
        return self.let(f"tl.broadcast_to({literal(number, dtype)}, {list(shape)})")

    def _hoist(self, expression: str) -> str:
        if expression not in self._hoisted:
            self._hoisted[expression] = name = f"h{len(self._hoisted)}"
            self._prologue.append(f"    {name} = {expression}")
        return self._hoisted[expression]
