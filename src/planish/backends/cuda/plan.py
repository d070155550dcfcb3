"""A plan: what a program becomes on a GPU, and what its executable holds as code.

Kernels are given no address and no size. They read both from the *frame*, a table of 64-bit words on the GPU: first an
address for each slot, then the sizes. So one captured CUDA graph serves other tensors, and nearby sizes too.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from planish.ir import records
from planish.ir.dims import Dim, Shape, Symbol
from planish.ir.types import DType
from planish.serialization.codec import Decoder, Encoder


class Spare:
    """The slots that follow the program's own, counted from the end of all."""

    NULL, FAULTS, SCRATCH = range(-3, 0)
    COUNT = 3


@records.stored
@dataclass(frozen=True)
class GpuImport:
    """One of Triton's modules, or something in it."""

    module: str
    attribute: str


@records.stored
@dataclass(frozen=True)
class GpuFunction:
    """A plugin's Triton function, with what its global names stand for."""

    name: str
    text: str
    names: tuple[tuple[str, GpuFunction | GpuImport | float | None], ...]


@records.stored
@dataclass(frozen=True)
class GpuSource:
    """A Triton function of the frame, some 64-bit integers, and the type to compute indices in."""

    name: str
    text: str
    integers: int
    warps: int
    stages: int
    callee: GpuFunction | None = None


@records.stored
@dataclass(frozen=True)
class GpuLaunch:
    step: int
    source: int
    grid: Shape
    stretches: bool  # whether it may be started with more programs than it needs
    integers: tuple[int, ...]


@records.stored
@dataclass(frozen=True)
class GpuView:
    slot: int
    offset: Dim
    dtype: DType
    shape: Shape
    strides: Shape


@records.stored
@dataclass(frozen=True)
class GpuLibraryCall:
    """One of PyTorch's routines. The address of what it makes becomes the second integer of the epilogue."""

    step: int
    routine: str
    settings: tuple[float, ...]
    operands: tuple[GpuView, ...]
    epilogue: GpuLaunch


@records.stored
@dataclass(frozen=True)
class GpuStretch:
    """Work whose sizes are all known when it starts, so that the host need not wait for any of it."""

    checks: tuple[int, ...]
    allocations: tuple[tuple[int, Dim], ...]  # slots, and the bytes that they need
    words: tuple[tuple[int, Dim], ...]  # the sizes that its kernels read
    extents: tuple[Dim, ...]  # what their indices count up to
    work: tuple[GpuLaunch | GpuLibraryCall, ...]


@records.stored
@dataclass(frozen=True)
class GpuRead:
    symbols: tuple[Symbol, ...]
    view: GpuView


@records.stored
@dataclass(frozen=True)
class GpuSet:
    symbols: tuple[Symbol, ...]
    sizes: tuple[Dim, ...]


@records.stored
@dataclass(frozen=True)
class GpuDraw:
    symbol: Symbol
    repeatable: bool


@records.stored
@dataclass(frozen=True)
class GpuHostStep:
    step: int
    call: int


@records.stored
@dataclass(frozen=True)
class GpuSwap:
    first: int
    second: int


@records.stored
@dataclass(frozen=True)
class GpuBranch:
    condition: GpuView
    then: Orders
    otherwise: Orders


@records.stored
@dataclass(frozen=True)
class GpuRepeat:
    condition: GpuView
    body: Orders


Order: TypeAlias = GpuStretch | GpuRead | GpuSet | GpuDraw | GpuHostStep | GpuSwap | GpuBranch | GpuRepeat
Orders: TypeAlias = tuple[Order, ...]


@records.stored
@dataclass(frozen=True)
class GpuPlan:
    sources: tuple[GpuSource, ...]
    slots: int  # with the spare ones
    words: int
    body: Orders

    def to_bytes(self) -> bytes:
        return json.dumps(Encoder(_no_arrays).encode(self), separators=(",", ":")).encode()

    @staticmethod
    def from_bytes(code: bytes) -> GpuPlan:
        plan: GpuPlan = Decoder(_no_arrays).decode(json.loads(code))
        return plan


def _no_arrays(*array: object) -> NoReturn:
    raise AssertionError("a plan holds no arrays")
